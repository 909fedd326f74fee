"""Candidate events for the snapshot that follows a cutoff, and what is known of them."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from tkg_jax.data.graph import OBJECT, Side
from tkg_jax.evaluation.batches import default_batch_size
from tkg_jax.evaluation.protocol import Queries
from tkg_jax.evaluation.shortlists import ShortLists
from tkg_jax.prediction.activity import Activity, Pairs, Triples
from tkg_jax.prediction.allowed import AllowedAnswers, is_answer
from tkg_jax.runs.run import Run

_BATCH = 64
_NO_COUNT = 0.1
"""Added before the logarithm. Below it, the size of a count says little."""


class Candidates:
    def __init__(self, run: Run, cutoff: int) -> None:
        self._scorer, self.cutoff = run.scorer, cutoff
        self.entities, self.relations = len(run.graph.entities), len(run.graph.relations)
        self.activity, self.allowed = Activity(run.graph, cutoff), run.cached(AllowedAnswers)

    def best_answers(
        self, queries: Pairs, count: int, *, new: bool = False, side: Side = "object"
    ) -> tuple[Triples, Float[np.ndarray, " facts"]]:
        """Each query's likeliest facts, and the model's log probability of each. `new` leaves out past facts."""
        bests = [
            self.allowed.best(self._scorer(batch), batch, count, new=new) for batch in self._batches(queries, side)
        ]
        answers, scores = (np.vstack([best[name] for best in bests])[: len(queries)] for name in ("id", "score"))
        triples = np.column_stack([queries.repeat(answers.shape[1], axis=0), answers.ravel()])
        kept = is_answer(scores.ravel())
        return (triples if side == "object" else triples[:, ::-1])[kept], scores.ravel()[kept]

    def log_probabilities(self, triples: Triples) -> Float[np.ndarray, " facts"]:
        """Of each object, given that its subject acts under its relation."""
        queries, row = np.unique(triples[:, :OBJECT], axis=0, return_inverse=True)
        scores, first = np.empty(len(triples)), 0
        for batch in self._batches(queries, "object"):
            rows, own = self._scorer(batch), (row >= first) & (row < first + len(batch.subject))
            entries = row[own] - first, triples[own, OBJECT]
            scores[own] = rows.at(*entries) if isinstance(rows, ShortLists) else np.asarray(rows)[entries]
            first += len(batch.subject)
        return np.where(is_answer(scores), scores, np.log(np.finfo(float).tiny))

    def features(
        self, triples: Triples, log_probabilities: Float[np.ndarray, " facts"]
    ) -> Float[np.ndarray, "facts features"]:
        counts = np.log(self.activity.counts(triples) + _NO_COUNT)
        return np.column_stack([log_probabilities, np.exp(log_probabilities), counts])

    def _batches(self, queries: Pairs, side: Side) -> Iterator[Queries]:
        """The last is padded by repeats, so that one shape serves all."""
        size = min(_BATCH, default_batch_size(self.entities))
        for first in range(0, len(queries), size):
            entity, relation = np.resize(queries[first : first + size], (size, 2)).astype(np.int32).T
            yield Queries(side, entity, relation, self.cutoff, self.cutoff)
