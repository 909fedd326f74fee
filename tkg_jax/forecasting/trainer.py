"""The host side of every `Forecaster`."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from tkg_jax._util.compiler import jit
from tkg_jax._util.errors import require, require_choice
from tkg_jax._util.progress import Report, divide
from tkg_jax._util.sharding import shard
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts, Graph, Side, orient, with_inverses
from tkg_jax.data.index import FOREVER
from tkg_jax.evaluation.batches import default_batch_size
from tkg_jax.evaluation.protocol import Queries, Scorer
from tkg_jax.forecasting.batches import Batches
from tkg_jax.forecasting.fitting import first_weights
from tkg_jax.forecasting.forecaster import Forecaster, ForecasterSettings
from tkg_jax.forecasting.history.view import Index, Shape, round_up
from tkg_jax.forecasting.online import OnlineReader
from tkg_jax.forecasting.padding import padded_weights, unpadded_scores, unpadded_shapes
from tkg_jax.forecasting.registry import FORECASTERS
from tkg_jax.forecasting.scoring import History, Reader, start
from tkg_jax.forecasting.step import Carry, optimizer_of, train_steps
from tkg_jax.training import devices
from tkg_jax.training.step import Pace, TrainState
from tkg_jax.training.trainer import Trainer

_MIN_SNAPSHOTS = 3
_LOGIT_COPIES = 4
"""A step holds its logits, their softmax, and a gradient for each."""
_FLOAT_BYTES = 4
_ONLINE_SHARE = 0.1
"""Of the run's learning rate."""


class ForecasterTrainer(Trainer[ForecasterSettings]):
    """If the model has `sides`, its parameters and optimizer states are dictionaries by side."""

    gives_log_probabilities = True

    def __init__(self, model: str, graph: Graph, settings: ForecasterSettings) -> None:
        super().__init__(model, graph, settings)
        entities, relations = len(graph.entities), len(graph.relations)
        both = _forecaster(model)(entities, 2 * relations, settings.for_compiling(), features=graph.features)
        self._for_both_sides = both
        by_side: dict[Side | None, Forecaster] = {
            side: both.clone(relations=relations, side=side) for side in both.sides()
        }
        self.modules = by_side or {None: both}
        self.newcomers, self.shards_entities = both.newcomers, both.shards_entities
        is_growing = len(graph.observed) > 0
        self._padding = round_up(entities) - entities if is_growing and both.ignores_spare_entities else 0

    @classmethod
    def choose_settings(cls, model: str, graph: Graph, changes: Mapping[str, Any]) -> ForecasterSettings:
        forecaster = _forecaster(model)
        settings = forecaster.settings.updated(**{**forecaster.defaults_for(graph), **changes})
        require(
            settings.optimizer != "same", "Only a generator takes the optimizer 'same'. Choose another, such as own."
        )
        require(
            settings.optimizer != "own" or settings.schedule == "constant",
            f"The optimizer of {model} has its own schedule. To use another, also set optimizer, such as adam.",
        )
        return settings

    @property
    def predicts_relations(self) -> bool:
        return "relation" in self.modules

    def init(self) -> TrainState:
        key, states = jax.random.key(self.settings.seed), {}
        for number, (side, module) in enumerate(self.modules.items()):
            states[side] = _init(jax.random.fold_in(key, number) if side else key, self.settings.rates(), module)
        return _joined(states)

    def shapes(self) -> TrainState:
        """Tracing the model for each new number of entities would take most of an `observe`, and stay in memory."""
        if not self._padding:
            return super().shapes()
        return unpadded_shapes(self._shapes_with(self._padding), self._shapes_with(self._padding + 1), self._padding)

    def _shapes_with(self, padding: int) -> TrainState:
        padded = {side: module.clone(entities=module.entities + padding) for side, module in self.modules.items()}
        arguments = jax.random.key(0), self.settings.rates()
        return _joined(
            {side: jax.eval_shape(partial(_init, model=module), *arguments) for side, module in padded.items()}
        )

    def steps(self, state: TrainState, epoch: int) -> list[devices.Steps]:
        loops = []
        for side, module in self.modules.items():
            batches, tables = self._training[side]
            own = TrainState(_of(state.params, side), _of(state.optimizer, side))
            carry = Carry(own, start(own.params, module) if module.carries_state() else None)
            schedule = self._placed(batches.epoch(self.settings.seed, epoch))
            pace = self._on_each(Pace(np.int32(self.settings.epochs * batches.steps), self.settings.rates()))
            static = dict(model=module, shapes=batches.shapes)
            entities = len(self.graph.entities) if self.shards_entities else None
            loops.append(devices.Steps(train_steps, carry, (schedule, tables, pace), batches.steps, static, entities))
        return loops

    def _placed(self, shares: PyTree) -> PyTree:
        """Where the entities are sharded, there is one share of the queries, and every device gets it."""
        if self.shards_entities:
            return devices.whole_on_each(jax.tree.map(lambda stacked: stacked[0], shares))
        return devices.place(shares)

    def _on_each(self, tree: PyTree) -> PyTree:
        return devices.whole_on_each(tree) if self.shards_entities else devices.replicate(tree)

    def train_epoch(self, state: TrainState, epoch: int, report: Report) -> tuple[TrainState, dict[str, float]]:
        results = [devices.run_steps(steps, of_side) for steps, of_side in divide(report, self.steps(state, epoch))]
        states = {side: carry.trained for side, (carry, _) in zip(self.modules, results, strict=True)}
        facts, means = sum(batches.facts for batches, _ in self._training.values()), {"loss": 0.0}
        for _, sums in results:
            means |= {name: means.get(name, 0.0) + summed / facts for name, summed in sums.items()}
        return _joined(states), means | {"devices": jax.device_count()}

    def scorer(self, params: PyTree) -> Scorer:
        return self._scorer(self._readers(params), "log_probabilities")

    def online_scorer(self, params: PyTree, rate: float | None) -> Scorer:
        rate = _ONLINE_SHARE * self.settings.learning_rate if rate is None else rate
        settings = self.settings.updated(optimizer="adam", schedule="constant").for_compiling()
        last_trained, readers = int(self.graph.train[:, TIME].max()), {}
        for side, module in self.modules.items():
            # Without padded entities, which would take a share of the gradient.
            facts = self._directed(self.graph.facts, side)
            history = History(module, facts, self.graph.entities)
            own, known_since = _of(params, side), self._known_since(module)
            readers[side] = OnlineReader(module, own, history, facts, last_trained, settings, rate, known_since)
        return self._scorer(readers, "log_probabilities")

    def copy_shares(self, params: PyTree) -> Scorer | None:
        return self._scorer(self._readers(params), "explain") if self._for_both_sides.defines("explain") else None

    def evidence(self, fact: Int[np.ndarray, " 4"], meetings: Facts) -> Bool[np.ndarray, " facts"]:
        return self._for_both_sides.view().evidence(fact, meetings, self._times)

    def explanations(self, facts: Facts, side: Side) -> dict[str, list[list[Facts]]]:
        if None not in self.modules:
            return {}
        history, relations = self._histories[None], len(self.graph.relations)
        directed = with_inverses(facts, relations)[len(facts) :] if side == "subject" else facts
        found = self._for_both_sides.view().explanations(history.index, history.tables, directed)
        return {
            kind: [[_undirected(chain, relations) for chain in chains if side != "relation"] for chains in by_fact]
            for kind, by_fact in found.items()
        }

    def entity_vectors(self, params: PyTree, time: int | None) -> Float[Array, "entities features"]:
        side, module = next(iter(self.modules.items()))
        if not module.defines("entity_vectors"):
            return super().entity_vectors(params, time)
        cutoff = self.graph.num_times if time is None else min(time + 1, self.graph.num_times)
        encoded = self._reader(params, side).encoded(cutoff)
        return module.bind(_of(params, side)).entity_vectors(encoded)[: module.entities]

    def relation_vectors(self, params: PyTree) -> Float[Array, "rows features"]:
        side, module = next(iter(self.modules.items()))
        if not module.defines("relation_vectors"):
            return super().relation_vectors(params)
        return module.bind(_of(params, side)).relation_vectors()

    def batch_bytes(self) -> tuple[int, str]:
        largest = max(
            _step_bytes(self.modules[side], batches.index, batches.shapes[0].view, batches.answers)
            for side, (batches, _) in self._training.items()
        )
        return largest, self._for_both_sides.view().remedy

    def prepare(self) -> None:
        """Validation and testing read snapshots that training does not."""
        self._require_memory_to_score(self._for_both_sides.view().remedy)

    def prepare_history(self) -> None:
        self._require_memory_to_score("Use fewer relations, or a larger device.")

    def _require_memory_to_score(self, remedy: str) -> None:
        """Scoring makes room for the busiest entity or snapshot, however busy it has become."""
        largest_snapshot = int(np.bincount(self.graph.facts[:, TIME]).max())
        queries, available = min(default_batch_size(len(self.graph.entities)), largest_snapshot), devices.memory_bytes()
        needed = max(
            _step_bytes(self.modules[side], history.index, history.index.room(queries), self.modules[side].answers)
            for side, history in self._histories.items()
        )
        require(
            needed < available,
            f"Scoring this history needs about {needed / 1e9:.1f} GB, and the device has {available / 1e9:.1f} GB. "
            f"{remedy}",
        )

    def _readers(self, params: PyTree) -> dict[Side | None, Reader]:
        return {side: self._reader(params, side) for side in self.modules}

    def _scorer(self, readers: Mapping[Side | None, Reader], method: str) -> Scorer:
        def score(queries: Queries) -> Float[Array, "queries answers"]:
            if None in readers:
                reader, relation = readers[None], queries.directed(len(self.graph.relations))
            else:
                require_choice("side", queries.side, self._for_both_sides.sides())
                reader, relation = readers[queries.side], queries.relation
            scores = reader.read(method, queries.subject, relation, queries.time, queries.horizon)
            if scores.shape[1] > self.graph.sizes(queries.side)[2]:
                return cast(Array, unpadded_scores(scores, len(self.graph.entities)))
            return scores

        return score

    def _reader(self, params: PyTree, side: Side | None) -> Reader:
        module, own = self.modules[side], _of(params, side)
        if self._padding:
            module = module.clone(entities=module.entities + self._padding)
            own = padded_weights(own, _of(self._shapes_with(self._padding).params, side))
        if self.shards_entities:  # Over this host's devices, since the others may not be scoring.
            own = shard(own, module.entities, jax.local_devices())
        return Reader(module, own, self._histories[side], self._known_since(module))

    def _known_since(self, module: Forecaster) -> Int[np.ndarray, " answers"] | None:
        """Return the time of each newcomer's first fact, and -1 for the other answers. None if there are only those."""
        kind, columns = ("relations", [RELATION]) if module.side == "relation" else ("entities", [SUBJECT, OBJECT])
        is_newcomer = self.is_newcomer.get(kind, np.zeros(len(getattr(self.graph, kind)), bool))
        if len(is_newcomer) == module.answers and not is_newcomer.any():
            return None
        facts, first = self.graph.facts, np.full(module.answers, FOREVER, np.int32)  # Padding never has a fact.
        np.minimum.at(first, facts[:, columns], facts[:, [TIME]])
        first[np.flatnonzero(~is_newcomer)] = -1
        return first

    def _directed(self, facts: Facts, side: Side | None) -> Facts:
        return orient(facts, side) if side else with_inverses(facts, len(self.graph.relations))

    @cached_property
    def _training(self) -> dict[Side | None, tuple[Batches, PyTree]]:
        """Built from the training split alone."""
        snapshots = len(np.unique(self.training_facts[:, TIME]))
        require(
            snapshots >= _MIN_SNAPSHOTS or not self._for_both_sides.batching().skip_first,
            f"The training facts of {self.graph.name} lie at {snapshots} distinct times, too short a history: "
            f"{self.model} needs {_MIN_SNAPSHOTS}. Use a shorter --period or a longer training split, "
            f"or --model recurrency.",
        )
        training = {}
        for side, module in self.modules.items():
            facts = self._directed(self.training_facts, side)
            index = module.view().index(facts, self.graph.entities)
            shares = 1 if self.shards_entities else jax.device_count()
            training[side] = Batches(facts, module, index, shares), self._on_each(index.tables)
            index.release_tables()
        return training

    @cached_property
    def _histories(self) -> dict[Side | None, History]:
        facts, names = self.graph.facts, self.graph.entities + ("",) * self._padding
        return {side: History(module, self._directed(facts, side), names) for side, module in self.modules.items()}

    @cached_property
    def _times(self) -> Int[np.ndarray, " snapshots"]:
        return np.unique(self.graph.facts[:, TIME])


def _forecaster(model: str) -> type[Forecaster]:
    return cast(type[Forecaster], FORECASTERS[model])


def _undirected(facts: Facts, relations: int) -> Facts:
    """Each inverse fact as the fact that it stands for."""
    turned = facts[:, [OBJECT, RELATION, SUBJECT, TIME]]
    turned[:, RELATION] -= relations
    return np.where(facts[:, [RELATION]] < relations, facts, turned)


def _of(tree: PyTree, side: Side | None) -> PyTree:
    return tree[side] if side else tree


def _joined(states: dict[Side | None, TrainState]) -> TrainState:
    if None in states:
        return states[None]
    params = {side: state.params for side, state in states.items()}
    return TrainState(params, {side: state.optimizer for side, state in states.items()})


def _step_bytes(model: Forecaster, index: Index, shape: Shape, answers: int) -> int:
    """Roughly the arrays that a step and its gradient hold at once, on one device."""
    logits = _LOGIT_COPIES * shape.queries * answers // (jax.device_count() if model.shards_entities else 1)
    return _FLOAT_BYTES * (logits + model.held_floats(shape, index.rows_read(shape)))


@partial(jit, static_argnames="model")
def _init(key: Array, rates: dict[str, float], model: Forecaster) -> TrainState:
    params = first_weights(model, key)
    return TrainState(params, optimizer_of(model, Pace(1, rates)).init(params))
