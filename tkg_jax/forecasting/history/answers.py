"""The view of a query's earlier answers: as a list with their times, or as a dense matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, Facts
from tkg_jax.data.index import Ids, Slices, Timeline, first_occurrences, in_time_order, repeats
from tkg_jax.evaluation.expand import expand
from tkg_jax.forecasting.history.counts import DecayedCounts, Past
from tkg_jax.forecasting.history.view import Index, View, lengthened, round_up

_GATHER_COST = 150
"""A logit computed alone costs about this many inside a matrix product."""


class AnswerTables(NamedTuple):
    """Each answer of each query once, sorted by query and first time."""

    answer: Int[ArrayLike, " index"]
    counts: DecayedCounts


class AnswerQueries(NamedTuple):
    """Queries that share a time, with the place of their earlier answers in the tables."""

    subject: Int[ArrayLike, " queries"]
    relation: Int[ArrayLike, " queries"]
    time: Int[ArrayLike, ""]
    cutoff: Int[ArrayLike, ""]
    relations: Int[ArrayLike, " relations"]
    """The distinct ones, for work that is done once per relation."""
    slot: Int[ArrayLike, " queries"]
    """Each query's place in `relations`."""
    earlier: Slices


class AnswerShape(NamedTuple):
    queries: int
    relations: int
    empty_rows: int
    """Queries without an earlier answer."""
    ones: int
    """Earlier answers, over all queries."""


class HistoryColumns(NamedTuple):
    """The history matrix as a list of its ones. Padding has `valid` false."""

    row: Int[Array, " ones"]
    column: Int[Array, " ones"]
    valid: Bool[Array, " ones"]
    empty_rows: Int[Array, " empty"]
    """The queries without history, padded with any number past the last query."""

    def written(self, matrix: Shaped[Array, "queries answers"], values: ArrayLike) -> Shaped[Array, "queries answers"]:
        """The matrix with these values at the ones."""
        return matrix.at[self.row, jnp.where(self.valid, self.column, matrix.shape[1])].set(values, mode="drop")


class EarlierAnswers(NamedTuple):
    """What the view `Answers` reads. Compiled code pays only for the parts that it uses."""

    subject: Int[Array, " queries"]
    relation: Int[Array, " queries"]
    time: Int[Array, ""]
    cutoff: Int[Array, ""]
    seen: Bool[Array, "queries answers"]
    """The history matrix: whether this has answered the query before."""
    relations: Int[Array, " relations"]
    slot: Int[Array, " queries"]
    columns: HistoryColumns
    counts: DecayedCounts
    key: Int[Array, " ones"]
    """Of each of the `columns`, in `counts`."""

    @property
    def past(self) -> Past:
        """The counts and ages of each of the `columns`."""
        return self.counts.before(self.key, self.cutoff)

    @property
    def age(self) -> Float[Array, "queries answers"]:
        """Steps from an answer's last time to the cutoff: at least 1, and infinite if it is not `seen`."""
        return self.columns.written(jnp.full(self.seen.shape, jnp.inf), self.past.age)


class AnswerIndex(Index):
    def __init__(self, facts: Facts) -> None:
        facts = in_time_order(facts, [SUBJECT, RELATION])
        firsts, first_of = first_occurrences(facts, [SUBJECT, RELATION, OBJECT])
        self._firsts = Timeline(firsts)
        self._relations = int(facts[:, RELATION].max()) + 1
        self._longest_first = np.sort(self._firsts.lengths())[::-1]
        self.tables = AnswerTables(self._firsts.answers, DecayedCounts.build(first_of, facts[:, -1]))

    def padded_tables(self) -> AnswerTables:
        return AnswerTables(lengthened(self.tables.answer), self.tables.counts.padded())

    def queries(self, subject: Ids, relation: Ids, time: int, cutoff: int) -> AnswerQueries:
        asked = super().queries(subject, relation, time, cutoff)
        relations, slot = np.unique(relation, return_inverse=True)
        return AnswerQueries._make([*asked, relations, slot, self._firsts.before(subject, relation, asked.cutoff)])

    def needs(self, located: AnswerQueries) -> AnswerShape:
        lengths = np.asarray(located.earlier.length)
        return AnswerShape(len(lengths), np.size(located.relations), np.sum(lengths == 0), max(np.sum(lengths), 1))

    def room(self, queries: int) -> AnswerShape:
        ones = round_up(self._longest_first[:queries].sum())
        return AnswerShape(queries, min(queries, self._relations), queries, ones)


@dataclass(frozen=True)
class Answers(View):
    """The earlier answers to each query's (subject, relation). `query` gets `EarlierAnswers`, and `encode` None."""

    answers: int
    """How many candidates there are."""

    axis_of: ClassVar = {"relations": "relations"}
    entries_of: ClassVar = {"earlier": "ones"}

    def index(self, facts: Facts, names: Sequence[str]) -> AnswerIndex:
        return AnswerIndex(facts)

    def read(self, tables: AnswerTables, located: AnswerQueries, shape: AnswerShape) -> EarlierAnswers:
        subject, relation, time, cutoff, relations, slot, earlier = jax.tree.map(jnp.asarray, located)
        row, position, valid = expand(earlier, shape.ones)
        # Padded queries look empty too, but they come last, so it is they that get cut.
        (empty_rows,) = jnp.nonzero(earlier.length == 0, size=shape.empty_rows, fill_value=shape.queries)
        columns = HistoryColumns(row, jnp.asarray(tables.answer)[position], valid, empty_rows)
        seen = columns.written(jnp.zeros((shape.queries, self.answers), bool), True)
        return EarlierAnswers(subject, relation, time, cutoff, seen, relations, slot, columns, tables.counts, position)

    def costs(self, answers: int) -> tuple[float, ...]:
        return answers, answers, answers, _GATHER_COST

    def evidence(
        self, fact: Int[np.ndarray, " 4"], meetings: Facts, times: Int[np.ndarray, " snapshots"]
    ) -> Bool[np.ndarray, " facts"]:
        return repeats(fact, meetings)
