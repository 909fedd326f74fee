"""What an evaluation asks, and what it lets a model know."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from jaxtyping import Int

from tkg_jax._util.errors import require, require_choice
from tkg_jax._util.settings import Filter, History
from tkg_jax.data.graph import ENTITY_SIDES, TIME, Graph, Side
from tkg_jax.data.index import FOREVER, HistoryIndex, Ids, Timeline

AnyHistory = Literal[History, "online"]
"""Under `online`, a model has the single-step history, and has also learned from it."""


class Queries(NamedTuple):
    """Queries (subject, relation, ?, time) that share their time, in the columns of `orient(facts, side)`."""

    side: Side
    subject: Int[np.ndarray, " queries"]
    relation: Int[np.ndarray, " queries"]
    time: int
    """Under `Evaluator(mixed_times=True)`, an array with each query's own."""
    horizon: int
    """The history cutoff: a forecaster may use the facts before this time, and no others. An array if `time` is."""

    def directed(self, relations: int) -> Int[np.ndarray, " queries"]:
        """Return the queries' relations, or for subject queries their inverses, as `with_inverses` numbers them."""
        require_choice("side", self.side, ENTITY_SIDES)
        return self.relation + relations * (self.side == "subject")


Scorer = Callable[[Queries], Any]
"""Scores every candidate answer, as a matrix of [queries, answers] or as `ShortLists`. Higher is better."""


@dataclass(frozen=True)
class Protocol:
    """The rules of an evaluation, which `docs/evaluation.md` explains. `history` is None if a model reads none."""

    split: str = "test"
    filter: Filter = "time-aware"
    history: AnyHistory | None = "single-step"
    exclude_self: bool = False
    """Filter out the query's own entity, unless it is the answer."""
    rivals: Literal["all", "listed"] = "all"
    """Whether answers are ranked among all entities or among given candidates. The evaluator sets this."""

    def __post_init__(self) -> None:
        require_choice("split", self.split, ("valid", "test"))
        require_choice("filter", self.filter, get_args(Filter))
        if self.history is not None:
            require_choice("history", self.history, get_args(AnyHistory))

    def cutoffs(self, graph: Graph) -> Int[np.ndarray, " facts"]:
        """Return the time at which the history of each fact of the split ends."""
        times = graph.split(self.split)[:, TIME]
        if self.history in (None, "single-step", "online"):
            return times
        require_chronological(graph)
        first_hidden = graph.valid[:, TIME] if self.history == "train-only" else times
        return np.full_like(times, first_hidden.min())

    def true_answers(self, index: HistoryIndex) -> Timeline:
        """Return each query's true answers. The filter removes the ones whose times lie in the `filtered_span`."""
        return index.occurrences if self.filter == "time-aware" else index.vocabulary

    def filtered_span(self, time: Ids | int) -> tuple[Ids | int, Ids | int]:
        return {"time-aware": (time, time + 1), "static": (0, FOREVER), "raw": (0, 0)}[self.filter]


def require_chronological(graph: Graph) -> None:
    require(
        graph.is_chronological,
        f"The splits of {graph.name} overlap in time, so a forecaster would learn from the future. "
        f"Use data whose splits follow each other, such as icews14s, or a completion model.",
    )
