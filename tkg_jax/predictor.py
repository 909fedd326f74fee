"""A model with its weights, which scores queries and explains its answers. Further abilities are subclasses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from tkg_jax._util.errors import TkgError
from tkg_jax.data.graph import ENTITY_SIDES, Facts, Side
from tkg_jax.evaluation.evaluator import Evaluator
from tkg_jax.evaluation.protocol import Protocol, Queries, Scorer
from tkg_jax.evaluation.scores import as_array
from tkg_jax.tasks import Task

if TYPE_CHECKING:
    import pandas as pd


class Effects(NamedTuple):
    """How far an answer's score falls without each of some facts and rules. The largest fall comes first."""

    facts: Facts
    of_facts: Float[np.ndarray, " facts"]
    rules: list[str]
    of_rules: Float[np.ndarray, " rules"]
    note: str
    """The reason why few or no facts and rules are listed, if there is one."""


@dataclass(frozen=True)
class Explanation:
    """What the score of one answer rests on."""

    meetings: Facts
    """The facts between the answer and the query's entity that the model reads."""
    copy: float | None = None
    """The share of the answer's score that is copied from the history, for a model that can tell."""
    chains: Mapping[str, list[Facts]] = field(default_factory=dict)
    """Further support by its kind, such as paths through a third entity."""
    effects: Effects | None = None


class Predictor(ABC):
    """Answers queries on one graph. It needs no trainer, and changes no weights."""

    sides: tuple[Side, ...] = ENTITY_SIDES
    """The parts of a fact that `score` can be asked for."""

    def __init__(self, task: Task) -> None:
        self.task, self.model, self.graph = task, task.model, task.graph

    @abstractmethod
    def score(self, queries: Queries) -> Any:
        """Score every answer to each of some queries that share their time. This method is a `Scorer`."""

    @abstractmethod
    def explain(self, facts: Facts, side: Side, horizon: int) -> list[Explanation]:
        """Explain each fact as the answer to a query for this side, by the history before the horizon."""

    def evaluator(self, protocol: Protocol, **options: Any) -> Evaluator:
        """Return an evaluator whose batches suit `score`. The options are those of `Evaluator`."""
        return Evaluator(self.graph, protocol, **options)

    def score_at_own_times(self, queries: Queries) -> Float[Array, "queries answers"]:
        """Score queries that may each have their own time, and return one matrix."""
        if not np.ndim(queries.time):
            return as_array(self.score(queries))
        moments, scores = np.column_stack(np.broadcast_arrays(queries.time, queries.horizon)), np.zeros((), np.float32)
        for time, cutoff in np.unique(moments, axis=0).tolist():
            # Each call gets all the queries, so that one compiled shape serves every time.
            is_own = (moments == (time, cutoff)).all(axis=1, keepdims=True)
            scores = np.where(is_own, self.score(queries._replace(time=time, horizon=cutoff)), scores)
        return as_array(scores)

    def score_columns(
        self, best: Float[np.ndarray, "queries top"], log_total: Callable[[], Float[np.ndarray, " queries"]]
    ) -> dict[str, Float[np.ndarray, "queries top"]]:
        """Return the best answers' score columns. `log_total` gives the log-sum-exp over all possible answers."""
        return {"score": best}


class MixesTimes(Predictor):
    """A predictor whose `score` takes a time for each query, and not only one for all."""

    def evaluator(self, protocol: Protocol, **options: Any) -> Evaluator:
        return Evaluator(self.graph, protocol, mixed_times=True, **options)

    def score_at_own_times(self, queries: Queries) -> Float[Array, "queries answers"]:
        return as_array(self.score(queries))


class GivesProbabilities(Predictor):
    """A predictor whose scores are the log probabilities of a query's answers."""

    def score_columns(
        self, best: Float[np.ndarray, "queries top"], log_total: Callable[[], Float[np.ndarray, " queries"]]
    ) -> dict[str, Float[np.ndarray, "queries top"]]:
        score = best - log_total()[:, None]
        return {"score": score, "probability": np.exp(score)}


class Ability(Predictor):
    """Something that only some predictors can do."""

    refusal: ClassVar[str]
    """What to tell the user of a model that cannot."""

    @classmethod
    def of(cls, predictor: Predictor) -> Self:
        """Return the predictor if it has this ability, and refuse it otherwise."""
        if not isinstance(predictor, cls):
            raise TkgError(f"{predictor.model} {cls.refusal}")
        return predictor


class ScoresTimes(Ability):
    refusal = "cannot say when. Leave --times out, or use a completion model such as tcomplex."

    @abstractmethod
    def score_times(self, triples: Int[np.ndarray, "facts 3"]) -> Float[ArrayLike, "facts times"]:
        """Score each triple at each of the graph's times."""


class HasEmbeddings(Ability):
    refusal = "has no embeddings. Train another model, such as echo."

    @abstractmethod
    def entity_vectors(self, time: int | None) -> Float[Array, "entities features"]:
        """Return the entities' vectors as the model sees them at a time, or with None at the latest."""

    @abstractmethod
    def relation_vectors(self) -> Float[Array, "rows features"]:
        """Return the vectors of the graph's relations, followed by those of any inverses."""

    def _lacks(self, kind: str) -> TkgError:
        return TkgError(f"{self.model} has no embeddings of {kind}. Train another model, such as echo.")


class HasRules(Ability):
    refusal = "has no rules. Train tally or tally-completion."

    @abstractmethod
    def strongest_rules(self, relation: int | None) -> "pd.DataFrame":
        """Return the rules that predict a relation, or with None any relation, the strongest first."""


class LearnsOnline(Ability):
    refusal = "takes no steps of gradient, so it cannot learn online. Use single-step history."
    default_rate_share: ClassVar[float] = 0.1
    """The online learning rate, as a share of the one that the model was trained with."""

    @abstractmethod
    def online_scorer(self, rate: float | None) -> Scorer:
        """Return a scorer for queries in time order, which first learns from all earlier snapshots since training."""
