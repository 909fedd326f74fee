"""What a forecaster makes of the period that follows a cutoff."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

from tkg_jax._util.errors import require
from tkg_jax.data.graph import OBJECT, Side, orient
from tkg_jax.data.index import Timeline
from tkg_jax.evaluation.batches import default_batch_size
from tkg_jax.evaluation.protocol import Queries
from tkg_jax.prediction.events.activity import Activity, Triples
from tkg_jax.prediction.known import strike_answers
from tkg_jax.runs.run import Run

Pairs = Int[np.ndarray, "queries 2"]
"""Rows of (entity, relation)."""

_BATCH = 64
_NO_COUNT = 0.1
"""Added before the logarithm. Below it, the size of a count says little."""


class Outlook:
    def __init__(self, run: Run, cutoff: int) -> None:
        self._run, self.cutoff = run, cutoff
        self.entities, self.relations = len(run.graph.entities), len(run.graph.relations)
        self.activity = Activity(run.graph, cutoff)

    def best_answers(
        self, queries: Pairs, count: int, *, new: bool = False, side: Side = "object"
    ) -> tuple[Triples, Float[np.ndarray, " facts"]]:
        """Each query's likeliest facts, and the model's log probability of each. `new` leaves out past facts."""
        count, triples, scores = min(count, self.entities), [], []
        past = Timeline(orient(self.activity.past, side))
        for first, rows in self._rows(queries, side):
            asked = queries[first : first + len(rows)]
            if new:
                strike_answers(rows, past, past.before(asked[:, 0], asked[:, 1], self.cutoff))
            answers = np.argpartition(-rows, count - 1, axis=1)[:, :count]
            triples.append(np.column_stack([asked.repeat(count, axis=0), answers.ravel()]))
            scores.append(np.take_along_axis(rows, answers, axis=1).ravel())
        found, score = np.vstack(triples), np.concatenate(scores)
        is_left = score > -np.inf
        return (found if side == "object" else found[:, ::-1])[is_left], score[is_left]

    def log_probabilities(self, triples: Triples) -> Float[np.ndarray, " facts"]:
        """Of each object, given that its subject acts under its relation."""
        queries, row = np.unique(triples[:, :OBJECT], axis=0, return_inverse=True)
        scores = np.empty(len(triples))
        for first, rows in self._rows(queries, "object"):
            own = (row >= first) & (row < first + len(rows))
            scores[own] = rows[row[own] - first, triples[own, OBJECT]]
        return scores

    def features(
        self, triples: Triples, log_probabilities: Float[np.ndarray, " facts"]
    ) -> Float[np.ndarray, "facts _"]:
        counts = np.log(self.activity.counts(triples) + _NO_COUNT)
        return np.column_stack([log_probabilities, np.exp(log_probabilities), counts])

    def _rows(self, queries: Pairs, side: Side) -> Iterator[tuple[int, Float[np.ndarray, "batch entities"]]]:
        size = min(_BATCH, default_batch_size(self.entities))
        for first in range(0, len(queries), size):
            # Padded by repeats, so that one shape serves all.
            entity, relation = np.resize(batch := queries[first : first + size], (size, 2)).astype(np.int32).T
            rows = np.array(self._run.scorer(Queries(side, entity, relation, self.cutoff, self.cutoff)))
            require(np.isfinite(rows).all(), "The model gave NaN or infinite scores. Train it again, more slowly.")
            yield first, rows[: len(batch)]
