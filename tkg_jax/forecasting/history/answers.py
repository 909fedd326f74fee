"""The views of a query's earlier answers: `Vocabulary` says which they are, and `Answers` also when they came."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from tkg_jax._util.sharding import by_entity
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts
from tkg_jax.data.index import Ids, Slices, Timeline, first_occurrences, in_time_order, repeats
from tkg_jax.forecasting.history.counts import DecayedCounts, Past
from tkg_jax.forecasting.history.view import Index, View, lengthened, round_up
from tkg_jax.slices import expand

_GATHER_COST = 150
"""The cost of a logit that is computed alone, relative to one inside a matrix product."""
_SOFTMAX_COST = 0.2
"""The cost of one softmax entry, relative to computing its logit."""


class AnswerTables(NamedTuple):
    """Each answer of each query once, sorted by query and first time."""

    answer: Int[ArrayLike, " index"]
    counts: DecayedCounts | None


class AnswerQueries(NamedTuple):
    """Queries that share a time, with the place of their earlier answers in the tables."""

    subject: Int[ArrayLike, " queries"]
    relation: Int[ArrayLike, " queries"]
    time: Int[ArrayLike, ""]
    cutoff: Int[ArrayLike, ""]
    relations: Int[ArrayLike, " relations"]
    """The distinct relations, for work that is done once for each."""
    slot: Int[ArrayLike, " queries"]
    """Each query's place in `relations`."""
    subjects: Int[ArrayLike, " subjects"]
    subject_slot: Int[ArrayLike, " queries"]
    earlier: Slices


class AnswerShape(NamedTuple):
    queries: int
    relations: int
    subjects: int
    empty_rows: int
    """The number of queries without an earlier answer."""
    ones: int
    """The number of earlier answers, summed over the queries."""


class HistoryColumns(NamedTuple):
    """The multi-hot matrix of each query's earlier answers, as a list of its ones.

    Attributes:
        row: the query of each entry.
        column: its answer.
        valid: false for padding.
        empty_rows: the queries without history, padded with any number past the last query.
    """

    row: Int[Array, " ones"]
    column: Int[Array, " ones"]
    valid: Bool[Array, " ones"]
    empty_rows: Int[Array, " empty"]

    def written(self, matrix: Shaped[Array, "queries answers"], values: ArrayLike) -> Shaped[Array, "queries answers"]:
        """Return the matrix with these values written where the history has its ones."""
        return matrix.at[self.row, jnp.where(self.valid, self.column, matrix.shape[1])].set(values, mode="drop")


class SnapshotQueries(NamedTuple):
    """Queries (subject, `relations[slot]`, ?, time). A relation that many share is projected only once."""

    subject: Int[ArrayLike, " queries"]
    slot: Int[ArrayLike, " queries"]
    relations: Int[ArrayLike, " relations"]
    time: Int[ArrayLike, ""]
    columns: HistoryColumns | None = None
    """The history as a list of its ones. With it the loss skips most of the copy logits."""
    subjects: Int[ArrayLike, " subjects"] | None = None
    """The distinct subjects. With them, one that many queries share is projected only once too."""
    subject_slot: Int[ArrayLike, " queries"] | None = None
    """Each query's place in `subjects`."""

    @property
    def relation(self) -> Int[Array, " queries"]:
        return jnp.asarray(self.relations)[self.slot]

    def history(self, answers: int) -> Bool[Array, "queries answers"]:
        """Return the dense history matrix that `columns` lists."""
        assert self.columns is not None
        return by_entity(self.columns.written(jnp.zeros((jnp.size(self.subject), answers), bool), True), axis=1)


class EarlierAnswers(NamedTuple):
    """What the view `Answers` reads. Compiled code pays only for the parts that it uses.

    Attributes:
        subject: each query's subject.
        relation: each query's relation.
        time: the time that they share.
        cutoff: only facts before this time were read.
        seen: the history matrix: whether an entity has answered the query before.
        relations: the distinct relations, for work that is done once for each.
        slot: each query's place in `relations`.
        subjects: the distinct subjects, likewise.
        subject_slot: each query's place in `subjects`.
        columns: the ones of `seen`, as a list.
        counts: the table from which `past` is read.
        key: the place of each of the `columns` in `counts`.
    """

    subject: Int[Array, " queries"]
    relation: Int[Array, " queries"]
    time: Int[Array, ""]
    cutoff: Int[Array, ""]
    seen: Bool[Array, "queries answers"]
    relations: Int[Array, " relations"]
    slot: Int[Array, " queries"]
    subjects: Int[Array, " subjects"]
    subject_slot: Int[Array, " queries"]
    columns: HistoryColumns
    counts: DecayedCounts
    key: Int[Array, " ones"]

    @property
    def past(self) -> Past:
        """The counts and ages of each of the `columns`."""
        return self.counts.before(self.key, self.cutoff)

    @property
    def age(self) -> Float[Array, "queries answers"]:
        """The steps from an answer's last time to the cutoff: at least 1, and infinite if it is not `seen`."""
        return self.columns.written(jnp.full(self.seen.shape, jnp.inf), self.past.age)


class AnswerIndex(Index):
    def __init__(self, facts: Facts, with_counts: bool) -> None:
        facts = in_time_order(facts, [SUBJECT, RELATION])
        firsts, first_of = first_occurrences(facts, [SUBJECT, RELATION, OBJECT])
        self._firsts = Timeline(firsts)
        self._relations = int(facts[:, RELATION].max()) + 1
        self._longest_first = np.sort(self._firsts.lengths())[::-1]
        counts = DecayedCounts.build(first_of, facts[:, TIME]) if with_counts else None
        self.tables = AnswerTables(self._firsts.answers, counts)

    def padded_tables(self) -> AnswerTables:
        answer, counts = self.tables
        return AnswerTables(lengthened(answer), counts and counts.padded())

    def queries(self, subject: Ids, relation: Ids, time: int, cutoff: int) -> AnswerQueries:
        asked = super().queries(subject, relation, time, cutoff)
        relations, slot = np.unique(relation, return_inverse=True)
        subjects, subject_slot = np.unique(subject, return_inverse=True)
        earlier = self._firsts.before(subject, relation, asked.cutoff)
        return AnswerQueries._make([*asked, relations, slot, subjects, subject_slot, earlier])

    def needs(self, located: AnswerQueries) -> AnswerShape:
        lengths = np.asarray(located.earlier.length)
        relations, subjects = np.size(located.relations), np.size(located.subjects)
        return AnswerShape(len(lengths), relations, subjects, np.sum(lengths == 0), max(np.sum(lengths), 1))

    def capacity(self, queries: int) -> AnswerShape:
        ones = round_up(self._longest_first[:queries].sum())
        return AnswerShape(queries, min(queries, self._relations), queries, queries, ones)


@dataclass(frozen=True)
class Vocabulary(View):
    """CyGNet's historical vocabulary: the entities that have answered each query. It reads `SnapshotQueries`."""

    answers: int

    axis_of: ClassVar = {"relations": "relations", "subjects": "subjects"}
    entries_of: ClassVar = {"earlier": "ones"}

    def index(self, facts: Facts, names: Sequence[str]) -> AnswerIndex:
        return AnswerIndex(facts, with_counts=False)

    def read(self, tables: AnswerTables, located: AnswerQueries, shape: AnswerShape) -> SnapshotQueries:
        subject, _, time, _, relations, slot, subjects, subject_slot, earlier = jax.tree.map(jnp.asarray, located)
        row, position, valid = expand(earlier, shape.ones)
        # Padded queries look empty too, but they come last, so it is they that get cut.
        (empty_rows,) = jnp.nonzero(earlier.length == 0, size=shape.empty_rows, fill_value=shape.queries)
        columns = HistoryColumns(row, jnp.asarray(tables.answer)[position], valid, empty_rows)
        return SnapshotQueries(subject, slot, relations, time, columns, subjects, subject_slot)

    def costs(self, answers: int) -> tuple[float, ...]:
        return _SOFTMAX_COST * answers, 2 * answers, answers, answers, _GATHER_COST

    def evidence(
        self, fact: Int[np.ndarray, " 4"], meetings: Facts, times: Int[np.ndarray, " snapshots"]
    ) -> Bool[np.ndarray, " facts"]:
        return repeats(fact, meetings)


@dataclass(frozen=True)
class Answers(Vocabulary):
    """The earlier answers to each query's (subject, relation). `query` gets `EarlierAnswers`, and `encode` None.

    Attributes:
        answers: how many candidates there are.
    """

    def index(self, facts: Facts, names: Sequence[str]) -> AnswerIndex:
        return AnswerIndex(facts, with_counts=True)

    def read(self, tables: AnswerTables, located: AnswerQueries, shape: AnswerShape) -> EarlierAnswers:  # type: ignore[override]
        queries, key = super().read(tables, located, shape), expand(located.earlier, shape.ones).position
        relation, cutoff = jnp.asarray(located.relation), jnp.asarray(located.cutoff)
        seen = queries.history(self.answers)
        assert tables.counts is not None
        return EarlierAnswers(
            **queries._asdict(), relation=relation, cutoff=cutoff, seen=seen, counts=tables.counts, key=key
        )

    def costs(self, answers: int) -> tuple[float, ...]:
        return answers, answers, 0, answers, _GATHER_COST
