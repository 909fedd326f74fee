"""The one evaluator, for any function from queries to scores."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from tkg_jax.data.graph import ENTITY_SIDES, OBJECT, Graph, Side, orient
from tkg_jax.errors import require
from tkg_jax.evaluation.batches import default_batch_size, make_batches
from tkg_jax.evaluation.metrics import Evaluation
from tkg_jax.evaluation.protocol import Protocol, Queries, Scorer
from tkg_jax.evaluation.ranks import rank_answers
from tkg_jax.history.expand import dense_rows
from tkg_jax.history.index import FOREVER, HistoryIndex, Slices, Timeline
from tkg_jax.progress import Report, divide, ignore_progress

_RANKED_AT_ONCE = 64_000_000
"""Scores. Queries with many answers would otherwise copy their row for each."""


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
        ranks = {side: self._rank(scorer, side, part) for side, part in divide(report, self.sides)}
        return Evaluation(self.protocol, self.graph.fingerprint, self._facts, ranks, self._repeated)

    def _rank(self, scorer: Scorer, side: Side, report: Report) -> Float[np.ndarray, " facts"]:
        answer, batches = orient(self._facts, side)[:, OBJECT], self.batches[side]
        timeline = self._true_answers[side]
        true_answers = jax.device_put(timeline.answers)
        pending = []
        for queries, facts, row in batches:
            scores, expected = scorer(queries), (len(queries.subject), self.graph.sizes(side)[2])
            require(jnp.shape(scores) == expected, f"The scorer must return {expected}, not {jnp.shape(scores)}.")
            pending.append(_rank_batch(scores, row, answer[facts], true_answers, self._removed(timeline, queries)))
            # Stay one batch ahead of the device, so that it is never idle and scores do not pile up.
            pending[max(len(pending) - 2, 0)].block_until_ready()
            report(len(pending) / len(batches))

        ranks = np.empty(len(answer), np.float32)
        for batch, result in zip(batches, jax.device_get(pending), strict=True):
            ranks[batch.facts] = result
        require(
            not np.isnan(ranks).any(),
            f"The model gave NaN or infinite scores to {np.isnan(ranks).sum()} {side} queries. "
            f"If it diverged, train it with a lower learning rate.",
        )
        return ranks

    def _removed(self, true_answers: Timeline, queries: Queries) -> Slices:
        spans = {"time-aware": (queries.time, queries.time + 1), "static": (0, FOREVER), "raw": (0, 0)}
        return true_answers.between(queries.subject, queries.relation, *spans[self.protocol.filter])


@jax.jit
def _rank_batch(
    scores: Float[Array, "queries answers"],
    row: Int[ArrayLike, " facts"],
    answer: Int[ArrayLike, " facts"],
    true_answers: Int[Array, " index"],
    removed: Slices,
) -> Float[Array, " facts"]:
    filters = dense_rows(true_answers, removed, scores.shape[1])
    chunk = max(_RANKED_AT_ONCE // scores.shape[1], 1)
    if jnp.size(row) <= chunk:
        return rank_answers(scores[row], answer, filters[row])

    def rank(fact: tuple[Array, Array]) -> Float[Array, ""]:
        return rank_answers(scores[fact[0], None], fact[1][None], filters[fact[0], None])[0]

    return jax.lax.map(rank, (row, answer), batch_size=chunk)
