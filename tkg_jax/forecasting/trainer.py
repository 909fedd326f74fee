"""Training any `Forecaster`: its settings, its batches, and an epoch of steps for each of its modules."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import PyTree

from tkg_jax._util.errors import require
from tkg_jax.data.graph import TIME, Graph, Side
from tkg_jax.forecasting.batches import Batches
from tkg_jax.forecasting.forecaster import ForecasterSettings
from tkg_jax.forecasting.networks import Histories, Networks, forecaster_class, joined, of_side, step_bytes
from tkg_jax.forecasting.predictor import ForecasterPredictor
from tkg_jax.forecasting.scoring import start
from tkg_jax.forecasting.step import Carry, optimizer_of, train_steps
from tkg_jax.training import devices
from tkg_jax.training.devices import Steps
from tkg_jax.training.sharing import shared_on_devices
from tkg_jax.training.step import Hyperparameters, TrainState
from tkg_jax.training.trainer import Figures, IsNewcomer, Trainer

_MIN_SNAPSHOTS = 3


class ForecasterTrainer(Trainer[ForecasterSettings]):
    def __init__(self, model: str, graph: Graph, settings: ForecasterSettings) -> None:
        super().__init__(model, graph, settings)
        self.networks = Networks(model, graph, settings)
        self.newcomers, self.shards_entities = self.networks.model.newcomers, self.networks.model.shards_entities

    @classmethod
    def choose_settings(cls, model: str, graph: Graph, changes: Mapping[str, Any]) -> ForecasterSettings:
        forecaster = forecaster_class(model)
        settings = forecaster.settings.updated(**{**forecaster.defaults_for(graph), **changes})
        require(
            settings.optimizer != "same", "Only a generator takes the optimizer 'same'. Choose another, such as own."
        )
        require(
            settings.optimizer != "own" or settings.schedule == "constant",
            f"The optimizer of {model} has its own schedule. To use another, also set optimizer, such as adam.",
        )
        return settings

    def prepare(self) -> None:
        # Validation and testing read snapshots that training does not.
        self.networks.require_memory_to_score(self.histories, self.networks.model.view().remedy)

    def batch_bytes(self) -> tuple[int, str]:
        largest = max(
            step_bytes(self.networks.by_side[side], batches.index, batches.largest.view, batches.answers)
            for side, (batches, _) in self._training.items()
        )
        return largest, self.networks.model.view().remedy

    def init(self, params: PyTree = None) -> TrainState:
        if params is None:
            return self.networks.init()
        states = {}
        for side, module in self.networks.by_side.items():
            own = of_side(params, side)
            states[side] = TrainState(own, optimizer_of(module, Hyperparameters(self.settings, 1)).init(own))
        return joined(states)

    def shapes(self) -> TrainState:
        return self.networks.shapes()

    def steps(self, state: TrainState, epoch: int) -> list[Steps]:
        steps = []
        for side, module in self.networks.by_side.items():
            batches, tables = self._training[side]
            own = TrainState(of_side(state.params, side), of_side(state.optimizer, side))
            carry = Carry(own, start(own.params, self.settings.for_steps(), module) if module.carries_state() else None)
            plan, static = batches.epoch(self.settings.seed, epoch), dict(model=module, shapes=batches.shapes)
            steps.append(
                self._steps(train_steps, static, carry, tables, [plan], batches.steps)._replace(unmapped=("shape_of",))
            )
        return steps

    def end_epoch(self, results: Sequence[tuple[Carry, Figures]]) -> tuple[TrainState, Figures]:
        states = {side: carry.trained for side, (carry, _) in zip(self.networks.by_side, results, strict=True)}
        facts, means = sum(batches.facts for batches, _ in self._training.values()), {"loss": 0.0}
        for _, sums in results:
            means |= {name: means.get(name, 0.0) + summed / facts for name, summed in sums.items()}
        return joined(states), means

    def predictor(self, params: PyTree, is_newcomer: IsNewcomer | None = None) -> ForecasterPredictor:
        return ForecasterPredictor(self.task, self.networks, self.histories, params, is_newcomer or {})

    @shared_on_devices
    def histories(self) -> Histories:
        """Each module's index of all facts, which scoring reads."""
        return self.networks.index_histories()

    @shared_on_devices
    def _training(self) -> dict[Side | None, tuple[Batches, PyTree]]:
        """Each module's batches, and its view's tables on the devices. Both hold the training facts alone."""
        snapshots = len(np.unique(self.task.training_facts[:, TIME]))
        require(
            snapshots >= _MIN_SNAPSHOTS or not self.networks.model.batching().skip_first,
            f"The training facts of {self.graph.name} lie at {snapshots} distinct times, too short a history: "
            f"{self.model} needs {_MIN_SNAPSHOTS}. Use a shorter --period or a longer training split, "
            f"or --model recurrency.",
        )
        training = {}
        for side, module in self.networks.by_side.items():
            facts = self.networks.directed(self.task.training_facts, side)
            index = module.view().index(facts, self.graph.entities)
            shares = 1 if self.shards_entities else devices.count()
            training[side] = Batches(facts, module, index, shares, padded=False), self._on_devices(index.tables)
        for sides in self.networks.alike:
            Batches.pad_alike([training[side][0] for side in sides])
        return training
