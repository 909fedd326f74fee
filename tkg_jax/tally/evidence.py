"""The evidence for queries on one graph: it indexes the facts, counts the rules, and draws the training batches."""

import math
import threading
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from tkg_jax._util.errors import require
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts, Graph, distinct_rows, with_inverses
from tkg_jax.data.index import Timeline, pack
from tkg_jax.evaluation.protocol import Queries
from tkg_jax.forecasting.history.qualifiers import groups_by_name
from tkg_jax.tally import columns as col
from tkg_jax.tally.added import Candidates, ColumnQueries, TallyColumns, added_names, checked_columns
from tkg_jax.tally.columns import CANDIDATES, WIDTHS, TallyBatch, Ties
from tkg_jax.tally.counting import count_evidence, empty_pool
from tkg_jax.tally.index import (
    END,
    ID,
    UNKNOWN,
    QueryRows,
    Rows,
    TallyQuery,
    answer_times,
    build_index,
    copy_nearest,
    nearest,
    query_rows,
    strengths,
    tie_breakers,
)
from tkg_jax.tally.rules import ALL_FOLDS, FOLDS, Rules, count_rules
from tkg_jax.tally.scales import unit_of_time
from tkg_jax.tally.streams import count_stream, empty_marks, stream_of

_RULE_EXAMPLES = 300_000
_CYCLES = {"day": 7, "month": 12, "minute": 24 * 60}
"""A week, a year and a day, in the calendar's unit."""
_WITHOUT_HISTORY = 0.1
"""The earliest share of the training facts, which a forecaster is not asked about."""
_STALE_SHARE, _MAX_STALENESS = 0.15, 32
"""The share of a forecaster's training queries whose history ends early, and the most units of time that it loses."""


class Evidence(NamedTuple):
    evidence: Float[np.ndarray, "queries 1+candidates columns"]
    candidates: Int[np.ndarray, "queries candidates"]
    """Entities' ids, and -1 as padding."""
    width: Int[np.ndarray, " queries"]
    """The first of `WIDTHS` that is twice the number of partners that still hold under the asked relation."""


class EvidenceCounter:
    """Counts the evidence for queries on a graph. Several threads may use it at once.

    Args:
        graph: the data. A forecast reads all of its facts before the query's cutoff.
        completes: read the training and the observed facts on both sides of a query's time, as completion does.
        training: the facts from which rules are counted and training queries drawn. By default the training split.
        without: a kind of evidence to leave out.
        ties: what orders the facts of one time.
        added: the classes of the columns to add.
        span: the shortest and the longest scale. With others than the usual ones, the graph is read as a stream.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        completes: bool = False,
        training: Facts | None = None,
        without: str = "nothing",
        ties: Ties = "names",
        added: Sequence[type[TallyColumns]] = (),
        span: tuple[float, float] = col.USUAL_SPAN,
    ) -> None:
        self.graph, self.completes, self._without = graph, completes, without
        training = graph.train if training is None else training
        self.training = training[distinct_rows(training)]
        # Either way the training facts come first, so their ids are their places.
        read = np.vstack([self.training, graph.observed if completes else graph.facts])
        self.facts = read[np.sort(distinct_rows(read))]
        rows = np.column_stack(
            [self.facts[:, :TIME], *self.interval_of(self.facts[:, TIME]), np.arange(len(self.facts))]
        )
        rows = rows.astype(np.int32)
        group = np.arange(len(graph.entities), dtype=np.int32) if without == "names" else groups_by_name(graph.entities)
        self._own = rows[: len(self.training)]
        counts = np.ones(len(rows)) if without == "counts" else graph.occurrences.counts_of(self.facts)
        strength, unit = strengths(counts, counts[: len(self.training)]), unit_of_time(self._own)
        order = tie_breakers(rows, graph.entities, graph.relations, ties)
        is_stream, relations = span != col.USUAL_SPAN, len(graph.relations)
        forecasts_stream = is_stream and not completes
        since = answer_times(rows, self._own, len(group), forecasts_stream)
        self.index = build_index(
            rows, order, strength, group, relations, unit, self._cycle(), completes, forecasts_stream, since
        )
        self._stream = stream_of(self.index, *span) if is_stream else None
        self._fold_ends = np.quantile(self._own[:, TIME], np.arange(1, FOLDS) / FOLDS)
        self.rules: Rules = self._count_rules()
        self._of_thread = threading.local()
        self.columns = *col.NAMES, *added_names(added, graph), *(col.STREAM_NAMES if is_stream else ())
        self._added = [columns(graph, self.facts) for columns in added]

    def interval_of(self, time: Int[np.ndarray, " n"]) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"]]:
        """Return the start and end that a graph's times stand for. An unknown start is taken to be the end."""
        calendar = self.graph.calendar
        if calendar.is_ordered:
            return time, np.full_like(time, UNKNOWN)
        start, end = self._ends[time].T
        return np.where(start == UNKNOWN, end, start), end

    def queries(
        self,
        subject: Int[np.ndarray, " queries"],
        relation: Int[np.ndarray, " queries"],
        time: Int[np.ndarray, " queries"] | int,
        cutoff: Int[np.ndarray, " queries"] | int | None = None,
    ) -> QueryRows:
        """Return queries (subject, relation, ?, time). A forecast's history ends at `cutoff`, or else at its time."""
        start, end = self.interval_of(np.asarray(time))
        cutoff = start if self.completes or cutoff is None else np.minimum(cutoff, start)
        return query_rows(subject=subject, relation=relation, time=start, end=end, cutoff=cutoff, fold=ALL_FOLDS)

    def ask(self, queries: Queries) -> QueryRows:
        """Return an evaluator's queries in the form that `count` takes."""
        return self.queries(queries.subject, queries.directed(self.index.relations), queries.time, queries.horizon)

    def count(self, queries: QueryRows, candidates: int = CANDIDATES) -> Evidence:
        """Return the evidence for each query's likeliest `candidates`."""
        for part, size in ("subject", len(self.graph.entities)), ("relation", 2 * self.index.relations):
            is_known = (queries[part] >= 0) & (queries[part] < size)  # Compiled code checks no index.
            require(is_known.all(), f"A query has a {part} that {self.graph.name} lacks. Use ids from 0 to {size - 1}.")
        if not hasattr(self._of_thread, "pool"):
            self._of_thread.pool, self._of_thread.marks = empty_pool(self.index), empty_marks(self.index)
        evidence = np.zeros((len(queries), 1 + candidates, len(self.columns)), np.float32)
        listed, holding = np.full((len(queries), candidates), UNKNOWN, np.int32), np.zeros(len(queries), np.int32)
        count_evidence(self.index, self.rules, self._of_thread.pool, queries.copy(), evidence, listed, holding)
        evidence[..., col.COLUMNS_OF.get(self._without, [])] = 0
        if self._added:
            added = self.added_columns(queries, listed)
            evidence[:, 1:, col.COLUMNS : col.COLUMNS + added.shape[-1]] = added
        if self._stream:
            further = evidence[:, 1:, -len(col.STREAM_NAMES) :]
            count_stream(self.index, self._stream, self._of_thread.marks, queries.copy(), listed, further)
            further[..., col.STREAM_COLUMNS_OF.get(self._without, [])] = 0
        return Evidence(evidence, listed, np.take(WIDTHS, np.searchsorted(WIDTHS, 2 * holding), mode="clip"))

    def added_columns(
        self, queries: QueryRows, candidates: Candidates
    ) -> Float[np.ndarray, "queries candidates added"]:
        left_out = np.where(queries["hidden"][:, None] == UNKNOWN, UNKNOWN, self.facts[queries["hidden"]])
        fields = {field: queries[field].copy() for field in ("subject", "relation", "time", "cutoff")}
        asked = ColumnQueries(**fields, left_out=left_out, nearest_facts=partial(self.look_up, queries))
        return np.dstack([checked_columns(columns, asked, candidates) for columns in self._added])

    def look_up(
        self, queries: QueryRows, entities: Int[np.ndarray, "queries *n"], most: int
    ) -> Int[np.ndarray, "queries *n most 4"]:
        """Return up to `most` facts of each entity that its query may read, inverses included, and then -1 as padding.

        The latest before the cutoff comes first. In completion, half are the earliest from the query's time on.
        """
        entities, count = np.asarray(entities), len(self.graph.entities)
        require(
            entities.shape[:1] == queries.shape and entities.dtype.kind in "iu",
            f"nearest_facts takes ids with a row for each of the {len(queries)} queries, "
            f"not {entities.dtype} of shape {list(entities.shape)}.",
        )
        is_known = (entities >= UNKNOWN) & (entities < count)  # Compiled code checks no index.
        require(is_known.all() and most > 0, f"nearest_facts takes ids from -1 to {count - 1}, and a count above 0.")
        ids = entities.reshape(len(queries), math.prod(entities.shape[1:])).astype(np.int32, order="C")
        facts = np.full((*ids.shape, most, END), UNKNOWN, np.int32)
        copy_nearest(self.index, queries.copy(), ids, facts)
        return facts.reshape(*entities.shape, most, END)

    def facts_of(self, entity: int) -> Rows:
        """Return the facts whose subject is this entity, inverses included."""
        first, rows = self.index.by_subject
        return rows[first[entity] : first[entity + 1]]

    def nearest_facts(self, entity: int, query: TallyQuery, most: int) -> Rows:
        """Return up to `most` facts of the entity that the query may read, the nearest first."""
        by_subject, found = self.index.by_subject, np.empty(most + 1, np.int64)
        rows = by_subject.rows[nearest(by_subject, int(entity), query, most, self.completes, found)]
        return rows[np.argsort(np.abs(rows[:, TIME] - query.cutoff), kind="stable")]

    def training_batch(self, rng: np.random.Generator, size: int) -> TallyBatch:
        """Return the evidence and the labels that `tally_step` takes, for randomly drawn training facts."""
        return self.batch_of(rng.choice(self._askable, size), rng.random(size) < 0.5, rng)

    def batch_of(
        self, ids: Int[np.ndarray, " queries"], inverted: Bool[np.ndarray, " queries"], rng: np.random.Generator
    ) -> TallyBatch:
        """Return a batch that asks for these of `facts`. No query reads its own fact, or rules counted on it."""
        examples = with_inverses(self.index.facts[ids], self.index.relations)[np.arange(len(ids)) + len(ids) * inverted]
        subject, relation, answer, time, end, _ = examples.T
        cutoff, hidden = time, np.where(self.completes, ids, UNKNOWN)
        if not self.completes:
            longest = np.minimum(_MAX_STALENESS * self.index.unit, time // 2).astype(int)
            cutoff = time - rng.integers(longest + 1) * (rng.random(len(ids)) < _STALE_SHARE)
        fold = self._fold(examples)
        queries = query_rows(
            subject=subject, relation=relation, time=time, end=end, cutoff=cutoff, fold=fold, hidden=hidden
        )
        evidence, candidates, width = self.count(queries)
        for row in np.flatnonzero(width > CANDIDATES):
            evidence[row], candidates[row] = self._sample_of_long_list(queries[[row]], width[row], answer[row], rng)
        return evidence, self._labels(examples, candidates)

    def _sample_of_long_list(
        self, query: QueryRows, width: int, answer: int, rng: np.random.Generator
    ) -> tuple[Float[np.ndarray, "1+candidates columns"], Int[np.ndarray, " candidates"]]:
        """Return a sample of a hub's list, with the answer if it is listed. Its head would hold only true answers."""
        (evidence,), (candidates,), _ = self.count(query, width)
        kept = np.argsort(rng.random(width) + (candidates == UNKNOWN) - (candidates == answer))[:CANDIDATES]
        return evidence[np.append(0, 1 + kept)], candidates[kept]

    def _labels(self, examples: Rows, candidates: Int[np.ndarray, "queries candidates"]) -> np.ndarray:
        time = self.facts[examples[:, ID], TIME]
        true = self._true_answers.between(examples[:, SUBJECT], examples[:, RELATION], time, time + 1)
        query, position = true.entries()
        listed = pack(np.arange(len(examples))[:, None], candidates.clip(min=0))
        is_true = np.isin(listed, pack(query, self._true_answers.answers[position])) & (candidates != UNKNOWN)
        return np.where(candidates == examples[:, [OBJECT]], 1, -1 * is_true).astype(np.int8)

    def _count_rules(self) -> Rules:
        drawn = np.random.default_rng(0).permutation(len(self._own))[: _RULE_EXAMPLES // 2]
        examples = with_inverses(self._own[drawn], self.index.relations)
        examples = examples[np.argsort(examples[:, RELATION], kind="stable")]
        return count_rules(self.index, examples, self._fold(examples))

    def _fold(self, examples: Rows) -> Int[np.ndarray, " examples"]:
        is_training = examples[:, ID] < len(self.training)
        return np.where(is_training, np.searchsorted(self._fold_ends, examples[:, TIME]), ALL_FOLDS)

    def _cycle(self) -> int:
        calendar = self.graph.calendar
        if not calendar.is_ordered:
            return 0
        steps, rest = divmod(_CYCLES.get(calendar.unit, 0), calendar.stride)
        return steps if steps > 1 and not rest else 0

    @cached_property
    def _ends(self) -> Int[np.ndarray, "times 2"]:
        calendar = self.graph.calendar
        assert not calendar.is_ordered
        return np.array([calendar.ends_of(time) for time in range(calendar.bucket_times.stop)])

    @cached_property
    def _askable(self) -> Int[np.ndarray, " facts"]:
        time = self._own[:, TIME]
        first = time.min() if self.completes else min(np.quantile(time, _WITHOUT_HISTORY) + 1, time.max())
        return np.flatnonzero(time >= first)

    @cached_property
    def _true_answers(self) -> Timeline:
        rows = with_inverses(self.index.facts, self.index.relations)
        rows[:, TIME] = np.tile(self.facts[:, TIME], 2)
        return Timeline(rows[:, :END])
