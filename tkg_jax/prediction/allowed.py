"""Which answers a query may get, and the best of them."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from tkg_jax._util.compiler import jit
from tkg_jax._util.errors import require
from tkg_jax._util.sharding import partitioned
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, orient
from tkg_jax.data.index import FOREVER, Timeline, pack
from tkg_jax.evaluation.protocol import Queries
from tkg_jax.evaluation.shortlists import ShortLists, Tail
from tkg_jax.runs.run import Run

_NEVER = np.iinfo(np.int32).max


class Masks(NamedTuple):
    possible: Bool[np.ndarray, "queries answers"]
    """Probabilities sum to 1 over these."""
    listed: Bool[np.ndarray, "queries answers"]
    """Those of them that the user wants to see."""


class AllowedAnswers:
    """A relation joins only the kinds that it has joined, and an entity to itself only if it has done so to any.

    Only facts that a query may know decide this: those before a forecaster's cutoff, or else the training facts.
    A name that comes after training is no forecaster's answer before its first fact.
    With `seen_only`, an entity or a relation takes no part until it has had a fact.
    """

    def __init__(self, run: Run, *, seen_only: bool = False) -> None:
        self._task, self._graph = run.task, run.graph
        graph = run.graph
        facts = graph.facts if run.forecasts else run.task.training_facts
        kinds, self._kind_of = np.unique(np.array(graph.kinds or [""] * len(graph.entities)), return_inverse=True)
        entities, relations = len(graph.entities), len(graph.relations)

        loops = facts[facts[:, SUBJECT] == facts[:, OBJECT]]
        self._first_loop = _first_times(relations, loops[:, RELATION], loops[:, TIME])
        self._first_of_kind = {
            end: _first_times(
                (relations, len(kinds)), (facts[:, RELATION], self._kind_of[facts[:, end]]), facts[:, TIME]
            )
            for end in ((SUBJECT, OBJECT) if graph.kinds else ())
        }
        self._first_of_entity, self._first_of_relation = np.full(entities, -1), np.full(relations, -1)
        of_entity = _first_times(entities, facts[:, [SUBJECT, OBJECT]].ravel(), facts[:, TIME].repeat(2))
        of_relation = _first_times(relations, facts[:, RELATION], facts[:, TIME])
        if seen_only:
            self._first_of_entity, self._first_of_relation = of_entity, of_relation
        trained_until = graph.train[:, TIME].max() if run.forecasts else FOREVER
        self._entity_answers_after, self._relation_answers_after = (
            np.where(seen_only | ((first > trained_until) & (first < _NEVER)), first, -1)
            for first in (of_entity, of_relation)
        )
        self._tail_by_kind = lru_cache(maxsize=1)(self._split_tail)
        self._timeline = cache(lambda side: Timeline(orient(graph.facts, side)))

    def is_seen(self, triples: Any, cutoff: int) -> Bool[np.ndarray, "*shape"]:
        """`triples` holds three arrays that broadcast: subjects, relations and objects."""
        has_subject, has_object = (self._first_of_entity[triples[end]] < cutoff for end in (SUBJECT, OBJECT))
        return has_subject & (self._first_of_relation[triples[RELATION]] < cutoff) & has_object

    def is_possible(self, triples: Any, cutoff: int) -> Bool[np.ndarray, "*shape"]:
        """`triples` as for `is_seen`."""
        cutoff = cutoff if self._task.forecasts else FOREVER
        relation = triples[RELATION]
        possible = (triples[SUBJECT] != triples[OBJECT]) | (self._first_loop[relation] < cutoff)
        possible &= self.is_seen(triples, cutoff)
        for end, first in self._first_of_kind.items():
            has_had = first < cutoff
            is_unused = ~has_had.any(axis=1, keepdims=True)
            possible &= (has_had | is_unused)[relation, self._kind_of[triples[end]]]
        return possible

    def best(
        self,
        scores: Any,
        queries: Queries,
        top: int,
        *,
        new: bool,
        among: Int[np.ndarray, " candidates"] | None = None,
        normalise: bool = False,
    ) -> dict[str, Any]:
        """The `top_answers` among the allowed ones. With `new`, those that are known already are not listed.

        If `among` is given, no others are listed.
        """
        known = self._known(queries) if new else (np.zeros(0, int), np.zeros(0, int))
        if isinstance(scores, ShortLists):
            best = self._best_of_short_lists(scores, queries, top, known, among)
            return best | {"score": best["score"] - self.log_totals(scores, queries)[:, None]} if normalise else best
        answers = np.arange(scores.shape[1])
        possible = self._possible(queries, answers)
        listed = possible.copy() if among is None else possible & np.isin(answers, among)
        listed[known] = False
        return top_answers(scores, top, Masks(possible, listed), normalise=normalise)

    def log_totals(self, scores: Any, queries: Queries) -> Float[np.ndarray, " queries"]:
        """For log probabilities: that of all possible answers to each query, or 0 if it has none."""
        if not isinstance(scores, ShortLists):
            return _log_totals(np, np.asarray(scores), self._possible(queries, np.arange(scores.shape[1])))
        # First as if all were in the tail, and then with what the listed entities gain.
        count, tail, own = len(scores.offset), scores.tail, queries.subject
        in_tail = np.zeros(count)
        for kind, (entities, mass) in enumerate(self._tail_by_kind(tail, queries.horizon)):
            is_barred = ~self._possible(queries, own[:, None])[:, 0] & (self._kind_of[own] == kind)
            is_barred &= self._entity_answers_after[own] < queries.horizon  # Or it is not in the mass.
            in_tail += (mass - np.exp(tail.scores[own]) * is_barred) * self._possible(queries, entities[:2]).any(axis=1)
        of_entries = queries._replace(subject=own[scores.query], relation=queries.relation[scores.query])
        gains = np.exp(scores.score) - np.exp(scores.offset[scores.query] + tail.scores[scores.entity])
        gains *= self._possible(of_entries, scores.entity[:, None])[:, 0]
        totals = np.exp(scores.offset) * in_tail + np.bincount(scores.query, gains, count)
        return np.log(np.where(totals > 0, totals, 1))

    def _best_of_short_lists(
        self,
        scores: ShortLists,
        queries: Queries,
        top: int,
        known: tuple[np.ndarray, np.ndarray],
        among: Int[np.ndarray, " candidates"] | None,
    ) -> dict[str, Any]:
        """Among the listed entities, and enough of the tail's first of each kind."""
        enough = top + 1 + np.bincount(scores.query, minlength=1).max() + np.bincount(known[0], minlength=1).max()
        heads = np.concatenate([entities[:enough] for entities, _ in self._tail_by_kind(scores.tail, queries.horizon)])
        answers, is_first = scores.columns(heads if among is None else among, queries.subject)
        rows = np.arange(len(answers))[:, None]
        possible = self._possible(queries, answers) & is_first
        listed = possible & ~np.isin(pack(rows, answers), pack(*known))
        if among is not None:
            listed &= np.isin(answers, among)
        best = top_answers(scores.at(rows, answers), top, Masks(possible, listed))
        return best | {"id": np.take_along_axis(answers, best["id"], axis=1)}

    def _split_tail(self, tail: Tail, cutoff: int) -> list[tuple[Int[np.ndarray, " members"], float]]:
        return tail.by_group(np.where(self._entity_answers_after < cutoff, self._kind_of, -1))

    def _possible(self, queries: Queries, answers: np.ndarray) -> Bool[np.ndarray, "queries answers"]:
        oriented = queries.subject[:, None], queries.relation[:, None], answers
        # Each orientation swaps at most two columns, so it is its own inverse.
        columns = orient(np.arange(4)[None], queries.side)[0, :TIME]
        after = self._relation_answers_after if queries.side == "relation" else self._entity_answers_after
        is_possible = self.is_possible([oriented[column] for column in columns], queries.horizon)
        return is_possible & (after[answers] < queries.horizon)

    def _known(self, queries: Queries) -> tuple[np.ndarray, np.ndarray]:
        """Each known answer's query, and the answer."""
        timeline = self._timeline(queries.side)
        query, position = timeline.between(queries.subject, queries.relation, *self._known_times(queries)).entries()
        return query, timeline.answers[position]

    def _known_times(self, queries: Queries) -> tuple[int, int]:
        if self._task.forecasts:
            return 0, queries.time
        # A static model is asked about no time in particular, and a bucket of years is no fact's time.
        is_timed = self._task.reads_time and self._graph.calendar.is_ordered
        return (queries.time, queries.time + 1) if is_timed else (0, FOREVER)


def _first_times(shape: Any, index: Any, times: Int[np.ndarray, " facts"]) -> Int[np.ndarray, "*shape"]:
    first = np.full(shape, _NEVER, times.dtype)
    np.minimum.at(first, index, times)
    return first


def top_answers(
    scores: Float[ArrayLike, "queries answers"],
    top: int,
    masks: Masks,
    *,
    normalise: bool = False,
) -> dict[str, Any]:
    """The one way from a scorer's rows to answers: the `id` and `score` of each query's best.

    Ties go in the order of the ids. Where a query has too few answers, the rest score minus infinity.
    `normalise` takes the scores for log probabilities, and makes those of the possible answers sum to 1.
    """
    # Scores on the host stay there: a run that meets new names every day would compile this every day.
    select = _select if isinstance(scores, np.ndarray) else _select_compiled
    return select(scores, masks, top, normalise)


def _select(scores: Any, masks: Masks, top: int, normalise: bool) -> dict[str, Any]:
    xp: Any = np if isinstance(scores, np.ndarray) else jnp
    if normalise:
        scores = scores - _log_totals(xp, scores, masks.possible)[:, None]
    scores = xp.where(masks.listed, scores, -np.inf)
    top = min(top, scores.shape[1])
    ids = np.argsort(-scores, axis=1, kind="stable")[:, :top] if xp is np else jax.lax.top_k(scores, top)[1]
    return {"id": ids, "score": xp.take_along_axis(scores, ids, axis=1)}


def _log_totals(xp: Any, scores: Any, possible: Any) -> Float[np.ndarray, " queries"]:
    has_answer = possible.any(axis=1)
    scores = xp.where(possible, scores, -np.inf)
    highest = xp.where(has_answer, scores.max(axis=1), 0)
    return highest + xp.log(xp.exp(scores - highest[:, None]).sum(axis=1) + ~has_answer)


_select_compiled = jit(partitioned(axis=None)(_select), static_argnames=("top", "normalise"))


def is_answer(scores: Float[np.ndarray, " answers"]) -> Bool[np.ndarray, " answers"]:
    """Which of the scores from `top_answers` belong to an answer."""
    require((scores < np.inf).all(), "The model gave NaN or infinite scores. Train it again, more slowly.")
    return scores > -np.inf
