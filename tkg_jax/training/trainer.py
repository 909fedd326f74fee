"""What the training loop needs of a family of models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, ClassVar, Generic, Literal, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, PyTree

from tkg_jax._util.progress import Report, divide, ignore_progress
from tkg_jax._util.settings import Settings
from tkg_jax.data.graph import Graph
from tkg_jax.evaluation.evaluator import Evaluator
from tkg_jax.evaluation.metrics import Evaluation
from tkg_jax.predictor import Predictor
from tkg_jax.tasks import Forecasting, Task
from tkg_jax.training import devices
from tkg_jax.training.devices import Steps, copy_to_devices, run_steps
from tkg_jax.training.sharing import BuiltOnce
from tkg_jax.training.step import Hyperparameters, TrainState

SettingsT = TypeVar("SettingsT", bound=Settings)
Figures = dict[str, float]
"""Numbers for the log, by name."""
Newcomers = Literal["mean", "constant"]
"""What the row of a newly observed name starts as: the mean of the old rows, or zero."""
IsNewcomer = Mapping[str, Bool[np.ndarray, " ids"]]
"""Marks the `entities` and the `relations` that some weights were not trained with."""


class Trainer(ABC, Generic[SettingsT]):
    """A model bound to its data. It keeps nothing that changes: an epoch depends on its arguments alone.

    A subclass defines `choose_settings`, `init` and `predictor`. A model with gradients also defines `steps` and
    `end_epoch`, and any other `train_epoch`.
    """

    task_type: ClassVar[type[Task]] = Forecasting
    first_epoch: ClassVar[int] = 1
    """The number of the first epoch. If it is 0, the starting weights are validated too, and may be the best epoch."""
    newcomers: Newcomers | Mapping[str, Any] = "mean"
    """One rule for all arrays, or a tree of rules with the keys of the weights' top levels."""
    shards_entities: bool = False
    """Whether several devices each hold a slice of the entities' tables, and not the whole state."""

    def __init__(self, model: str, graph: Graph, settings: SettingsT) -> None:
        self.model, self.graph, self.settings = model, graph, settings
        self.task = self.task_type(model, graph, holds_out=settings.train_on == "train")
        self.facts_per_epoch: float = len(self.task.training_facts)
        self.shared = BuiltOnce()

    # Before training.

    @classmethod
    @abstractmethod
    def choose_settings(cls, model: str, graph: Graph, changes: Mapping[str, Any]) -> SettingsT:
        """Return the defaults for this model and data, with the user's changes."""

    def warn_of_unread(self, changes: Mapping[str, Any]) -> None:
        """Warn of those of a new run's settings that the user gave and that will have no effect."""

    def prepare(self) -> None:
        """Refuse what cannot be trained, before anything is written."""

    def batch_bytes(self) -> tuple[int, str]:
        """Estimate what a step holds on a device beside the state, and say how to make that less."""
        return 0, ""

    # The state.

    @abstractmethod
    def init(self, params: PyTree = None) -> TrainState:
        """Return the state before the first epoch, from any given weights. This must work under `jax.eval_shape`."""

    def shapes(self) -> TrainState:
        """Return the shapes and types of the state's arrays."""
        return jax.eval_shape(self.init)

    @property
    def table_devices(self) -> Sequence[jax.Device]:
        """The devices over which the entities' tables are spread. Their hosts take part in validating and saving."""
        return devices.in_use() if self.shards_entities else devices.local_in_use()[:1]

    # An epoch.

    def steps(self, state: TrainState, epoch: int) -> list[Steps]:
        """Return the epoch's steps: those of each network that is trained on its own."""
        return []

    def end_epoch(self, results: Sequence[tuple[PyTree, Figures]]) -> tuple[TrainState, Figures]:
        """Make the next state, and the entries for the log, of the states and sums that the `steps` returned."""
        raise NotImplementedError

    def train_epoch(self, state: TrainState, epoch: int, report: Report) -> tuple[TrainState, Figures]:
        """Consume the state. Return the next, and entries for the log: at least the `loss`."""
        results = [run_steps([steps], of_steps)[0] for steps, of_steps in divide(report, self.steps(state, epoch))]
        return self.end_epoch(results)

    # After an epoch.

    @abstractmethod
    def predictor(self, params: PyTree, is_newcomer: IsNewcomer | None = None) -> Predictor:
        """Return the model with these weights, ready to answer."""

    def validate(self, params: PyTree, report: Report = ignore_progress) -> Evaluation:
        """Rank the validation split, by the protocol under which training chooses its best epoch."""
        self.shared.once(("ranking", devices.in_use()), lambda: None)  # Wait for `compile_validation`, if it runs.
        predictor = self.predictor(params)
        return self._evaluator(predictor)(predictor.score, report)

    # For subclasses.

    def _evaluator(self, predictor: Predictor) -> Evaluator:
        protocol = self.task.validation_protocol(self.settings)
        build = partial(predictor.evaluator, protocol, sample=getattr(self.settings, "validation_facts", None))
        return self.shared.once(("evaluator", devices.in_use()), build)

    def _steps(
        self,
        function: Callable[..., Any],
        static: dict[str, Any],
        state: PyTree,
        data: PyTree,
        plans: Iterable[PyTree],
        length: int,
        updates: int | None = None,
    ) -> Steps:
        """Complete the fields of `Steps`. A schedule counts the epoch's `updates`, which by default are its steps."""
        total_steps = np.int32(self.settings.epochs * (length if updates is None else updates))
        entities = len(self.graph.entities) if self.shards_entities else None
        hyperparameters = Hyperparameters(self._step_settings, total_steps)
        return Steps(function, static, state, data, plans, hyperparameters, length, entities)

    @cached_property
    def _step_settings(self) -> SettingsT:
        return self.settings.for_steps()

    def _on_devices(self, data: PyTree) -> PyTree:
        return copy_to_devices(data, self.shards_entities)


def compile_validation(trainer: Trainer, params: PyTree, device: jax.Device | None) -> None:
    """Compile all that `validate` will need, in a thread of its own. Any error is left for `validate` to raise."""

    def warm_up() -> None:
        predictor = trainer.predictor(params)
        trainer._evaluator(predictor).warm_up(predictor.score)

    with devices.only_on(device), suppress(Exception):
        trainer.shared.once(("ranking", devices.in_use()), warm_up)
