"""What the training loop and the evaluator need of a family of models."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.progress import Report
from tkg_jax._util.settings import Settings
from tkg_jax.data.graph import SPLITS, TIME, Facts, Graph, Side
from tkg_jax.data.index import repeats
from tkg_jax.evaluation.evaluator import Evaluator
from tkg_jax.evaluation.protocol import Protocol, Scorer
from tkg_jax.evaluation.times import TimeScorer
from tkg_jax.training.devices import Steps
from tkg_jax.training.step import TrainState

SettingsT = TypeVar("SettingsT", bound=Settings)
Newcomers = Literal["mean", "constant"]
"""What the row of a newly observed name starts as: the mean of the old rows, or zero."""


class Explanation(NamedTuple):
    """An effect is how far the answer's score falls without that fact or rule. The largest comes first."""

    facts: Facts
    fact_effects: Float[np.ndarray, " facts"]
    count: int  # type: ignore[assignment]
    """Those facts, and the further ones between the two entities that were read but not tried."""
    rules: list[str]
    rule_effects: Float[np.ndarray, " rules"]
    copy: float
    """The share of its probability that the answer would lose without any fact between the two entities."""
    note: str


class Trainer(ABC, Generic[SettingsT]):
    """A model bound to its data. It keeps nothing that changes: an epoch depends on its arguments alone."""

    forecasts: ClassVar[bool] = True
    """Whether it reads a history, and so needs splits that follow each other in time."""
    fits_at_once: ClassVar[bool] = False
    """Whether one epoch learns all that it can from a set of facts."""
    gives_log_probabilities: ClassVar[bool] = False
    counts_evidence: ClassVar[bool] = False
    """Whether it scores from counted facts alone. It then answers for any name and time, and can `explain`."""
    first_epoch: ClassVar[int] = 1
    """With 0, the starting weights are validated and kept as an epoch, so the best epoch is never worse than they."""
    newcomers: Newcomers = "mean"
    is_newcomer: Mapping[str, Bool[np.ndarray, " ids"]] = {}
    """Which `entities` and `relations` the weights were not trained with. Whoever gives them rows sets this."""
    reads_time: bool = True
    """Whether a score depends on the query's time."""
    shards_entities: bool = False
    """Whether several devices each hold a slice of the entities' tables, and not the whole state."""

    def __init__(self, model: str, graph: Graph, settings: SettingsT) -> None:
        self.model, self.graph, self.settings = model, graph, settings

    # Every trainer defines these four.

    @classmethod
    @abstractmethod
    def choose_settings(cls, model: str, graph: Graph, changes: Mapping[str, Any]) -> SettingsT:
        """The defaults for this model and data, with the user's changes."""

    @abstractmethod
    def init(self) -> TrainState:
        """The state before the first epoch. Must work under `jax.eval_shape`."""

    @abstractmethod
    def train_epoch(self, state: TrainState, epoch: int, report: Report) -> tuple[TrainState, dict[str, float]]:
        """Consume the state. Return the next, and entries for the log: at least `loss` and `devices`."""

    @abstractmethod
    def scorer(self, params: PyTree) -> Scorer:
        """Scores every answer to a batch of queries."""

    # For training and ranking.

    def warn_of_unread(self, changes: Mapping[str, Any]) -> None:
        """Called for a new run, with the settings that the user gave: warn of those that will have no effect."""

    def prepare(self) -> None:
        """Called before training, and before anything is written: refuse here what cannot be trained."""

    def prepare_history(self) -> None:
        """Called before new events are saved: refuse here a history that cannot be scored."""

    def batch_bytes(self) -> tuple[int, str]:
        """Roughly what a step holds on a device beside the state, and how to make that less."""
        return 0, ""

    @property
    def is_sharded(self) -> bool:
        """Its state then has `Sharded` tables, and all hosts take part in validating and saving."""
        return self.shards_entities and jax.device_count() > 1

    def shapes(self) -> TrainState:
        """Of the arrays of `init`."""
        return jax.eval_shape(self.init)

    def steps(self, state: TrainState, epoch: int) -> list[Steps]:
        """The compiled loops that `train_epoch` runs."""
        return []

    @cached_property
    def training_facts(self) -> Facts:
        """No observed fact is among them, or a backtest would read what it forecasts."""
        graph = self.graph
        return np.vstack([graph.split(split) for split in SPLITS]) if self.settings.train_on == "all" else graph.train

    def validation_protocol(self) -> Protocol:
        settings = self.settings
        history = settings.validation_history if self.forecasts else None
        return Protocol("valid", settings.validation_filter, history, settings.validation_exclude_self)

    def evaluator(self, protocol: Protocol, **options: Any) -> Evaluator:
        return Evaluator(self.graph, protocol, mixed_times=self.ranks_mixed_times, **options)

    def validator(self) -> Evaluator:
        """The one by which training chooses its best epoch."""
        return self.evaluator(self.validation_protocol())

    @property
    def ranks_mixed_times(self) -> bool:
        """Whether its scorer takes a time for each query."""
        return False

    @property
    def predicts_relations(self) -> bool:
        return False

    def require_held_out(self) -> None:
        require(
            self.settings.train_on == "train",
            "This run has trained on all facts, so none is held out. Use the run that it was finished from.",
        )

    # For answers and explanations, which not every model can give.

    @property
    def last_fitted_time(self) -> int:
        """Of any fact that the weights are fitted on. They have seen no observed fact."""
        return int(self.training_facts[:, TIME].max())

    def online_scorer(self, params: PyTree, rate: float | None) -> Scorer:
        """For queries in time order. Before it scores one, it learns from all earlier snapshots since training."""
        raise TkgError(f"{self.model} takes no steps of gradient, so it cannot learn online. Use single-step history.")

    def time_scorer(self, params: PyTree) -> TimeScorer:
        raise TkgError(f"{self.model} cannot say when. Leave --times out, or use a completion model such as tcomplex.")

    def copy_shares(self, params: PyTree) -> Scorer | None:
        """How much of each answer's score is copied from the history, from 0 to 1. None without a copy mode."""
        return None

    def evidence(self, fact: Int[np.ndarray, " 4"], meetings: Facts) -> Bool[np.ndarray, " facts"]:
        """Which of the earlier facts between a forecast's two entities stand behind it."""
        return repeats(fact, meetings)

    def explanations(self, facts: Facts, side: Side) -> dict[str, list[list[Facts]]]:
        """The model's own columns for `--explain`. Each has, for each answered fact, some chains of facts."""
        return {}

    def explain(self, params: PyTree, facts: Facts, side: Side) -> list[Explanation]:
        """For each answered fact, what its score rests on. Only for a model that `counts_evidence`."""
        raise NotImplementedError

    def entity_vectors(self, params: PyTree, time: int | None) -> Float[Array, "entities features"]:
        """As the model sees them at a time; None is the latest."""
        raise TkgError(f"{self.model} has no embeddings. Train another model, such as echo.")

    def relation_vectors(self, params: PyTree) -> Float[Array, "rows features"]:
        """The graph's relations come first, and any inverses after them."""
        raise TkgError(f"{self.model} has no embeddings of relations. Train another model, such as echo.")
