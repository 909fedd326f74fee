"""The one evaluator, for any function from queries to scores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from tkg_jax._util.compiler import one_ahead
from tkg_jax._util.errors import require
from tkg_jax._util.progress import Report, ignore_progress
from tkg_jax.data.graph import ENTITY_SIDES, MAX_IDS, OBJECT, SUBJECT, Facts, Graph, Side, orient
from tkg_jax.data.index import FOREVER, HistoryIndex, first_times
from tkg_jax.evaluation.batches import QueryBatch, choose_shape, default_batch_size, make_batches
from tkg_jax.evaluation.candidates import CandidateLists, Candidates, as_matrix
from tkg_jax.evaluation.metrics import Evaluation
from tkg_jax.evaluation.precision import average_precision, object_pairs
from tkg_jax.evaluation.protocol import Protocol, Queries, Scorer
from tkg_jax.evaluation.ranks import Question, RankCounts, mean_rank
from tkg_jax.evaluation.scores import NO_ANSWER, DenseScores, Eligible, Scores
from tkg_jax.slices import room_for


class _Filter(NamedTuple):
    """What ranking among all entities needs for the batches of one side."""

    true_answers: jax.Array
    one_group: Int[np.ndarray, " answers"]
    """The group of each answer, for `Eligible`."""
    questions: list[Question]
    room: int
    """The most filtered answers that a batch has, rounded up so that the sides and the splits share one program."""


class Evaluator:
    """Prepares a split's batches and filters once. Call it with a scorer to get an `Evaluation`.

    The scorer gets its queries in time order, so it may learn from one snapshot before the next.

    Args:
        graph: the data. The filter knows all of its facts.
        protocol: the split, the filter and the history.
        relations: also ask for each fact's relation.
        batch_size: the most queries in a batch. By default it suits the device.
        mixed_times: fill each batch with queries of any time, for a scorer that takes `queries.time` and
            `queries.horizon` as arrays. Where snapshots are small, this is several times quicker.
        sides: which of `object` and `subject` to ask for. By default both, or those that have candidates.
        candidates: for each side, a row of ids per fact of the split, filled up with -1. Only these are ranked.
        sample: rank at most so many of the split's facts, always the same ones.
        top_answers: also find each query's best-scored candidate, for the table of ranks.
        precision: also measure DyGLib's average precision, from the scores of the object queries.
    """

    def __init__(
        self,
        graph: Graph,
        protocol: Protocol = Protocol(),
        *,
        relations: bool = False,
        batch_size: int | None = None,
        mixed_times: bool = False,
        sides: Sequence[Side] | None = None,
        candidates: Candidates | None = None,
        sample: int | None = None,
        top_answers: bool = False,
        precision: bool = False,
    ) -> None:
        require(not (sample and candidates), "Candidates are given for a whole split. Leave the sample out.")
        self._lists = {
            side: CandidateLists(graph, protocol, side, listed) for side, listed in (candidates or {}).items()
        }
        self.graph, self.protocol = graph, replace(protocol, rivals="listed" if candidates else "all")
        entity_sides = tuple(sides or self._lists or ENTITY_SIDES)
        self.sides: tuple[Side, ...] = (*entity_sides, "relation") if relations else entity_sides
        self._finds_top = top_answers
        require(
            not precision or ("object" in self.sides and not sample),
            "The average precision needs all queries for objects. Give candidates for those too, and no sample.",
        )
        self._pairs = object_pairs(graph, protocol.split) if precision else None
        facts = graph.split(protocol.split)
        ranked = np.sort(np.random.default_rng(0).permutation(len(facts))[:sample])
        self.facts, self._cutoffs = facts[ranked], protocol.cutoffs(graph)[ranked]
        self._batch_size = batch_size or default_batch_size(len(graph.entities))
        self.batches = self._make_batches(mixed_times)
        self.order = _in_time_order(self.batches)

        self._indexes = {side: HistoryIndex(orient(graph.facts, side)) for side in {"object", *self.sides}}
        self._filters = self._make_filters(self.batches)
        if protocol.history is None or not graph.is_chronological:
            self._repeated = HistoryIndex(graph.train).is_repeated(self.facts, FOREVER)
            self._unseen = _has_unseen_entity(self.facts, graph.train, FOREVER, len(graph.entities))
        else:
            self._repeated = self._indexes["object"].is_repeated(self.facts, self._cutoffs)
            self._unseen = _has_unseen_entity(self.facts, graph.facts, self._cutoffs, len(graph.entities))

    def __call__(self, scorer: Scorer, report: Report = ignore_progress) -> Evaluation:
        of_pairs = np.zeros((len(self.facts), 2))

        def rank(side: Side, number: int) -> RankCounts:
            if self._pairs is None or side != "object":
                return self.rank_batch(scorer, side, number)
            queries, facts, row = self.batches[side][number]
            scores = Scores.of(scorer(queries))
            counts = self.rank_batch(lambda _: scores, side, number)
            of_pairs[facts] = scores.at(row[:, None], self._pairs[facts])
            return counts

        counts = _rank_all(self.batches, rank, report)
        for side, of_side in counts.items():
            require(
                of_side.is_finite.all(),
                f"The model gave NaN or infinite scores to {np.sum(~of_side.is_finite)} {side} queries. "
                f"If it diverged, train it with a lower learning rate.",
            )
        precision = None if self._pairs is None else average_precision(of_pairs)
        return replace(self._evaluation(counts), average_precision=precision)

    def warm_up(self, scorer: Scorer) -> None:
        """Compile what a call will need, by ranking one batch of each side.

        Any thread may call this, with a scorer that no other is using. The scores may be those of untrained weights.
        """
        jax.block_until_ready([self.rank_batch(scorer, side, 0) for side in self.sides])

    def of_scores(self, scores: Mapping[Side, Float[ArrayLike, "facts columns"]]) -> Evaluation:
        """Rank by given scores, with a row per fact. `tkg_jax.evaluate_scores` describes them."""
        matrices = {side: self._checked_scores(side, scores[side]) for side in self.sides}
        batches = self._make_batches(True, facts_per_row=1)  # Two facts with one query may have different rows.
        filters = self._make_filters(batches)

        def rank(side: Side, number: int) -> RankCounts:
            facts = batches[side][number].facts
            rows = DenseScores(matrices[side][facts])
            if side not in self._lists:
                return self._rank_among_all(rows, filters[side], number)
            answers, competes = self._lists[side].of(facts)
            places = np.broadcast_to(np.arange(answers.shape[1]), answers.shape)
            return self._rank_among_listed(rows, np.arange(len(facts)), places, answers, competes)

        counts = _rank_all(batches, rank, ignore_progress)
        for side, of_side in counts.items():
            failed = np.flatnonzero(~of_side.is_finite)
            require(
                not len(failed),
                f"The {side} scores have NaN or an infinity in {len(failed):,} rows, such as {failed[:3].tolist()}. "
                f"Give finite numbers; a very low one rules a candidate out.",
            )
        return self._evaluation(counts)

    def rank_batch(self, scorer: Scorer, side: Side, number: int) -> RankCounts:
        """Score and rank `batches[side][number]`, without waiting for the device."""
        queries, facts, row = self.batches[side][number]
        with jax.profiler.TraceAnnotation("score"):
            scores, expected = Scores.of(scorer(queries)), (len(queries.subject), self.graph.sizes(side)[2])
        require(scores.shape == expected, f"The scorer must return {expected}, not {scores.shape}.")
        with jax.profiler.TraceAnnotation("rank"):
            if side not in self._lists:
                return self._rank_among_all(scores, self._filters[side], number)
            answers, competes = self._lists[side].of(facts)
            return self._rank_among_listed(scores, row, answers, answers, competes)

    def _make_batches(self, mixed_times: bool, **options: int) -> dict[Side, list[QueryBatch]]:
        """Cut each side's facts in a shape that objects and subjects share, in validation and in the test."""
        batches: dict[Side, list[QueryBatch]] = {}
        for group in ENTITY_SIDES, ("relation",):
            if sides := [side for side in self.sides if side in group]:
                held_out = [orient(facts, side) for facts in (self.graph.valid, self.graph.test) for side in sides]
                shape = choose_shape(held_out, self._batch_size, mixed_times, **options)
                batches |= {side: make_batches(side, orient(self.facts, side), self._cutoffs, shape) for side in sides}
        return batches

    def _make_filters(self, batches: Mapping[Side, list[QueryBatch]]) -> dict[Side, _Filter]:
        filters = {side: self._filter(side, of_side) for side, of_side in batches.items()}
        room = max(filter_.room for filter_ in filters.values())
        return {side: filter_._replace(room=room) for side, filter_ in filters.items()}

    def _rank_among_all(self, scores: Scores, filter_: _Filter, number: int) -> RankCounts:
        question = filter_.questions[number]
        counts = scores.rank(question, filter_.true_answers, filter_.room)
        if not self._finds_top:
            return counts
        row, answer, own, removed, exclude_self = question
        query, position = removed.entries()
        barred = own if exclude_self else np.full_like(own, NO_ANSWER)
        eligible = Eligible(filter_.one_group, np.ones((len(own), 1), bool), barred)
        best, of_best = scores.without((query, np.asarray(filter_.true_answers)[position])).top(1, eligible)
        return counts._replace(top=np.where(scores.at(row, answer) >= of_best[row, 0], answer, best[row, 0]))

    def _rank_among_listed(
        self,
        scores: Scores,
        row: Int[np.ndarray, " facts"],
        columns: Int[np.ndarray, "facts listed"],
        answers: Int[np.ndarray, "facts listed"],
        competes: Bool[np.ndarray, "facts listed"],
    ) -> RankCounts:
        """Rank the first of each fact's `answers`, whose scores are in these columns. The earlier one wins the top."""
        counts = scores.rank_among(row, columns, competes)
        if not self._finds_top:
            return counts
        takes_part = competes | (np.arange(columns.shape[1]) == 0)
        best = np.where(takes_part, scores.at(row[:, None], columns.clip(min=0)), -np.inf).argmax(axis=1)
        return counts._replace(top=answers[np.arange(len(row)), best])

    def _checked_scores(self, side: Side, scores: ArrayLike) -> Float[np.ndarray, "facts columns"]:
        matrix = as_matrix(scores, f"{side} scores")
        if side in self._lists:
            width, columns = self._lists[side].width, "the answer's score before its candidates'"
        else:
            width, columns = self.graph.sizes(side)[2], "a column per entity"
        require(
            matrix.shape == (len(self.facts), width),
            f"The {side} scores have shape {matrix.shape}. "
            f"Give {(len(self.facts), width)}: a row per {self.protocol.split} fact, and {columns}.",
        )
        return matrix

    def _evaluation(self, counts: Mapping[Side, RankCounts]) -> Evaluation:
        ranks = {side: mean_rank(of_side.higher, of_side.tied) for side, of_side in counts.items()}
        of_entities = [of_side for side, of_side in counts.items() if side in ENTITY_SIDES]
        self_first = float(np.mean([of_side.self_first for of_side in of_entities]))
        tied = float(np.mean([of_side.tied > 0 for of_side in of_entities]))
        top = {side: np.asarray(of_side.top, np.int32) for side, of_side in counts.items() if self._finds_top}
        figures: dict[str, Any] = dict(self_first=self_first, tied=tied, unseen=self._unseen, top=top, graph=self.graph)
        return Evaluation(self.protocol, self.graph.facts_fingerprint, self.facts, ranks, self._repeated, **figures)

    def _filter(self, side: Side, batches: list[QueryBatch]) -> _Filter:
        true_answers = self.protocol.true_answers(self._indexes[side])
        answer, questions = orient(self.facts, side)[:, OBJECT], []
        for queries, facts, row in batches:
            span = self.protocol.filtered_span(queries.time)
            removed = true_answers.between(queries.subject, queries.relation, *span)
            questions.append(Question(row, answer[facts], _own_columns(queries), removed, self.protocol.exclude_self))
        room = max(room_for(question.removed) for question in questions)
        one_group = np.zeros(self.graph.sizes(side)[2], np.int8)
        return _Filter(jax.device_put(true_answers.answers), one_group, questions, room)


def _has_unseen_entity(
    facts: Facts, known: Facts, cutoffs: Int[np.ndarray, " facts"] | int, entities: int
) -> Bool[np.ndarray, " facts"]:
    """Return whether each fact's subject or object is in none of the `known` facts before its cutoff."""
    return first_times(known, [SUBJECT, OBJECT], entities)[facts[:, [SUBJECT, OBJECT]]].max(axis=1) >= cutoffs


def _in_time_order(batches: Mapping[Side, list[QueryBatch]]) -> list[tuple[Side, int]]:
    """List all sides' batches of a time before those of the next, so that a forecaster encodes each history once."""
    order = [(side, number) for side in batches for number in range(len(batches[side]))]
    return sorted(order, key=lambda step: np.min(batches[step[0]][step[1]].queries.time))


def _rank_all(
    batches: Mapping[Side, list[QueryBatch]], rank: Callable[[Side, int], RankCounts], report: Report
) -> dict[Side, RankCounts]:
    order = _in_time_order(batches)
    pending: dict[Side, list[RankCounts]] = {side: [] for side in batches}
    results = one_ahead(rank(side, number) for side, number in order)
    for done, ((side, _), counts) in enumerate(zip(order, results, strict=True), 1):
        pending[side].append(counts)
        report(done / len(order))
    return {side: _by_fact(batches[side], pending[side]) for side in batches}


def _by_fact(batches: list[QueryBatch], counts: list[RankCounts]) -> RankCounts:
    """Join the batches' counts in the order of the split, without the facts that padding repeats."""
    _, place = np.unique(np.concatenate([batch.facts for batch in batches]), return_index=True)
    return jax.tree.map(lambda *parts: np.concatenate(parts)[place], *jax.device_get(counts))


def _own_columns(queries: Queries) -> np.ndarray:
    return queries.subject if queries.side in ENTITY_SIDES else np.full_like(queries.subject, MAX_IDS)
