"""The one evaluator, for any function from queries to scores."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from tkg_jax.data.graph import ENTITY_SIDES, OBJECT, RELATION, SUBJECT, TIME, Graph, Side, orient
from tkg_jax.data.shapes import choose_shapes, cut_snapshots
from tkg_jax.errors import require
from tkg_jax.evaluation.metrics import Evaluation
from tkg_jax.evaluation.protocol import Protocol, Queries, Scorer
from tkg_jax.evaluation.ranks import rank_answers
from tkg_jax.history.expand import dense_rows
from tkg_jax.history.index import FOREVER, HistoryIndex, Slices
from tkg_jax.progress import Report, divide, ignore_progress

_MAX_SHAPES = 3
_MAX_BATCH = 2048
# A CPU is fastest while a batch's scores stay in its cache.
_CPU_SCORES, _ACCELERATOR_SCORES = 2**21, 2**26


class Batch(NamedTuple):
    rows: Int[np.ndarray, " queries"]
    """Positions in the split. The first `size` are real; the padding repeats the last of them."""
    size: int


class Evaluator:
    """Prepares a split's batches and filters once. Call it with a scorer to get an `Evaluation`."""

    def __init__(
        self,
        graph: Graph,
        protocol: Protocol = Protocol(),
        *,
        relations: bool = False,
        batch_size: int | None = None,
    ) -> None:
        self.graph, self.protocol = graph, protocol
        self.sides: tuple[Side, ...] = (*ENTITY_SIDES, "relation") if relations else ENTITY_SIDES
        self._facts = graph.split(protocol.split)
        self._horizons = protocol.horizons(graph)
        self._batches = _padded_batches(self._facts[:, TIME], batch_size or _batch_size(len(graph.entities)))
        self._filters = {side: self._filter(side) for side in self.sides}
        if protocol.history is None:
            self._repeated = HistoryIndex(graph.train).is_repeated(self._facts, FOREVER)
        else:
            self._repeated = HistoryIndex(graph.facts).is_repeated(self._facts, self._horizons)

    def __call__(self, scorer: Scorer, report: Report = ignore_progress) -> Evaluation:
        ranks = {side: self._rank(scorer, side, part) for side, part in divide(report, self.sides)}
        return Evaluation(self.protocol, self.graph.fingerprint, self._facts, ranks, self._repeated)

    def batches(self, side: Side) -> Iterator[tuple[Batch, Queries]]:
        facts = orient(self._facts, side)
        for batch in self._batches:
            rows, first = facts[batch.rows], batch.rows[0]
            time, horizon = int(facts[first, TIME]), int(self._horizons[first])
            yield batch, Queries(side, rows[:, SUBJECT], rows[:, RELATION], time, horizon)

    def _rank(self, scorer: Scorer, side: Side, report: Report) -> np.ndarray:
        answer, width = orient(self._facts, side)[:, OBJECT], self.graph.sizes(side)[2]
        known, (start, count) = self._filters[side]
        pending = []
        for (rows, _), queries in self.batches(side):
            scores = scorer(queries)
            expected = len(rows), width
            require(jnp.shape(scores) == expected, f"The scorer must return {expected}, not {jnp.shape(scores)}.")
            removed = dense_rows(known, Slices(np.take(start, rows), np.take(count, rows)), width)
            pending.append(rank_answers(scores, answer[rows], removed))
            # Stay one batch ahead of the device, so that it is never idle and scores do not pile up.
            pending[max(len(pending) - 2, 0)].block_until_ready()
            report(len(pending) / len(self._batches))

        ranks = np.empty(len(answer), np.float32)
        for (rows, size), result in zip(self._batches, jax.device_get(pending), strict=True):
            ranks[rows[:size]] = result[:size]
        require(
            not np.isnan(ranks).any(),
            f"The model gave NaN or infinite scores to {np.isnan(ranks).sum()} {side} queries. "
            f"If it diverged, train it with a lower learning rate.",
        )
        return ranks

    def _filter(self, side: Side) -> tuple[jax.Array, Slices]:
        """The true answers of each query, as slices of one array."""
        index = HistoryIndex(orient(self.graph.facts, side))
        subject, relation, _, time = orient(self._facts, side).T
        timeline, first, stop = {
            "time-aware": (index.occurrences, time, time + 1),
            "static": (index.vocabulary, 0, FOREVER),
            "raw": (index.vocabulary, 0, 0),
        }[self.protocol.filter]
        return jnp.asarray(timeline.answers), timeline.between(subject, relation, first, stop)


def _batch_size(entities: int) -> int:
    scores = _CPU_SCORES if jax.default_backend() == "cpu" else _ACCELERATOR_SCORES
    return int(np.clip(scores // entities // 8 * 8, 8, _MAX_BATCH))


def _padded_batches(times: Int[np.ndarray, " facts"], batch_size: int) -> list[Batch]:
    cuts = cut_snapshots(times, batch_size)
    shapes, shape_of = choose_shapes(np.array([[len(rows)] for rows in cuts]), [1], _MAX_SHAPES)
    return [
        Batch(np.pad(rows, (0, shapes[shape][0] - len(rows)), mode="edge"), len(rows))
        for rows, shape in zip(cuts, shape_of, strict=True)
    ]
