"""What the training loop and the evaluator need of a family of models."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, TypeVar

from jaxtyping import PyTree

from tkg_jax.data.graph import Graph
from tkg_jax.evaluation.protocol import Scorer
from tkg_jax.progress import Report
from tkg_jax.settings import Settings
from tkg_jax.steps.optimizers import TrainState

SettingsT = TypeVar("SettingsT", bound=Settings)


class Method(ABC, Generic[SettingsT]):
    """A model bound to its data. It keeps nothing that changes: an epoch depends on its arguments alone."""

    forecasts: ClassVar[bool] = True
    """Whether it reads a history, and so needs splits that follow each other in time."""

    def __init__(self, model: str, graph: Graph, settings: SettingsT) -> None:
        self.model, self.graph, self.settings = model, graph, settings

    @classmethod
    @abstractmethod
    def choose_settings(cls, model: str, graph: Graph, changes: Mapping[str, Any]) -> SettingsT:
        """The defaults for this model and data, with the user's changes."""

    @property
    def predicts_relations(self) -> bool:
        return False

    @abstractmethod
    def init(self) -> TrainState:
        """The state before the first epoch. Must work under `jax.eval_shape`."""

    @abstractmethod
    def train_epoch(self, state: TrainState, epoch: int, report: Report) -> tuple[TrainState, dict[str, float]]:
        """Consume the state. Return the next, and entries for the log: at least `loss` and `devices`."""

    @abstractmethod
    def scorer(self, params: PyTree) -> Scorer: ...

    def prepare(self) -> None:
        """Called before training, and before anything is written: refuse here what cannot be trained."""
