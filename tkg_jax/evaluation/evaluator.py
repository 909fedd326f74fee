"""The one evaluator, for any function from queries to scores."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tkg_jax.data.graph import ENTITY_SIDES, OBJECT, Graph, Side, orient
from tkg_jax.errors import require
from tkg_jax.evaluation.batches import default_batch_size, make_batches
from tkg_jax.evaluation.metrics import Evaluation
from tkg_jax.evaluation.protocol import Protocol, Queries, Scorer
from tkg_jax.evaluation.ranks import Standing, count_rivals
from tkg_jax.history.expand import dense_rows
from tkg_jax.history.index import FOREVER, HistoryIndex, Slices, Timeline
from tkg_jax.progress import Report, divide, ignore_progress

_RANKED_AT_ONCE = 64_000_000
"""Scores. Queries with many answers would otherwise copy their row for each."""


class _Outcome(NamedTuple):
    rank: Float[Array | np.ndarray, " facts"]
    is_tied: Bool[Array | np.ndarray, " facts"]
    self_first: Bool[Array | np.ndarray, " facts"]


class Evaluator:
    """Prepares a split's batches and filters once. Call it with a scorer to get an `Evaluation`."""

    def __init__(
        self, graph: Graph, protocol: Protocol = Protocol(), *, relations: bool = False, batch_size: int | None = None
    ) -> None:
        self.graph, self.protocol = graph, protocol
        self.sides: tuple[Side, ...] = (*ENTITY_SIDES, "relation") if relations else ENTITY_SIDES
        self._facts, horizons = graph.split(protocol.split), protocol.horizons(graph)
        size = batch_size or default_batch_size(len(graph.entities))
        self.batches = {side: make_batches(side, orient(self._facts, side), horizons, size) for side in self.sides}

        indexes = {side: HistoryIndex(orient(graph.facts, side)) for side in self.sides}
        self._true_answers = {
            side: index.occurrences if protocol.filter == "time-aware" else index.vocabulary
            for side, index in indexes.items()
        }
        if protocol.history is None:
            self._repeated = HistoryIndex(graph.train).is_repeated(self._facts, FOREVER)
        else:
            self._repeated = indexes["object"].is_repeated(self._facts, horizons)

    def __call__(self, scorer: Scorer, report: Report = ignore_progress) -> Evaluation:
        outcomes = {side: self._rank(scorer, side, part) for side, part in divide(report, self.sides)}
        ranks = {side: np.asarray(outcome.rank) for side, outcome in outcomes.items()}
        self_first = float(np.mean([outcomes[side].self_first for side in ENTITY_SIDES]))
        tied = float(np.mean([outcomes[side].is_tied for side in ENTITY_SIDES]))
        return Evaluation(self.protocol, self.graph.fingerprint, self._facts, ranks, self._repeated, self_first, tied)

    def _rank(self, scorer: Scorer, side: Side, report: Report) -> _Outcome:
        answer, batches = orient(self._facts, side)[:, OBJECT], self.batches[side]
        timeline = self._true_answers[side]
        true_answers = jax.device_put(timeline.answers)
        pending = []
        for queries, facts, row in batches:
            scores, expected = scorer(queries), (len(queries.subject), self.graph.sizes(side)[2])
            require(jnp.shape(scores) == expected, f"The scorer must return {expected}, not {jnp.shape(scores)}.")
            own = queries.subject if side in ENTITY_SIDES else np.full_like(queries.subject, -1)
            removed, exclude_self = self._removed(timeline, queries), self.protocol.exclude_self
            pending.append(_rank_batch(scores, own, row, answer[facts], true_answers, removed, exclude_self))
            # Stay one batch ahead of the device, so that it is never idle and scores do not pile up.
            pending[max(len(pending) - 2, 0)].rank.block_until_ready()
            report(len(pending) / len(batches))

        # Padding repeats facts, so take each fact's first place in the batches.
        _, place = np.unique(np.concatenate([batch.facts for batch in batches]), return_index=True)
        outcome = jax.tree.map(lambda *parts: np.concatenate(parts)[place], *jax.device_get(pending))
        failed = np.isnan(outcome.rank).sum()
        require(
            not failed,
            f"The model gave NaN or infinite scores to {failed} {side} queries. "
            f"If it diverged, train it with a lower learning rate.",
        )
        return outcome

    def _removed(self, true_answers: Timeline, queries: Queries) -> Slices:
        spans = {"time-aware": (queries.time, queries.time + 1), "static": (0, FOREVER), "raw": (0, 0)}
        return true_answers.between(queries.subject, queries.relation, *spans[self.protocol.filter])


@jax.jit
def _rank_batch(
    scores: Float[Array, "queries answers"],
    own: Int[ArrayLike, " queries"],
    row: Int[Array, " facts"],
    answer: Int[Array, " facts"],
    true_answers: Int[Array, " index"],
    removed: Slices,
    exclude_self: Bool[ArrayLike, ""],
) -> _Outcome:
    """`own` is the column of each query's own entity, or -1 where the answers are relations."""
    is_filtered = dense_rows(true_answers, removed, scores.shape[1])
    is_own = jnp.arange(scores.shape[1]) == jnp.asarray(own)[:, None]
    standing = _count_in_chunks(scores, row, answer, is_filtered | (is_own & exclude_self))

    own_score = jnp.where(is_own & ~is_filtered, scores, -jnp.inf).max(axis=1)
    best_other = jnp.where(is_own | is_filtered, -jnp.inf, scores).max(axis=1)
    self_first = own_score[row] > jnp.maximum(best_other[row], scores[row, answer])
    return _Outcome(standing.rank, standing.tied > 0, self_first)


def _count_in_chunks(
    scores: Float[Array, "queries answers"],
    row: Int[Array, " facts"],
    answer: Int[Array, " facts"],
    removed: Bool[Array, "queries answers"],
) -> Standing:
    chunk = max(_RANKED_AT_ONCE // scores.shape[1], 1)
    if len(row) <= chunk:
        return count_rivals(scores[row], answer, removed[row])

    def count_one(fact: tuple[Array, Array]) -> Standing:
        row, answer = fact
        return jax.tree.map(jnp.squeeze, count_rivals(scores[row, None], answer[None], removed[row, None]))

    return jax.lax.map(count_one, (row, answer), batch_size=chunk)
