"""Scoring queries: the scorer compares a short list of candidates, and all other entities form the tail."""

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Float, Int, PyTree

from tkg_jax._util.compiler import jit
from tkg_jax.data.graph import OBJECT, SUBJECT
from tkg_jax.data.index import Slices, first_times
from tkg_jax.data.shapes import pad
from tkg_jax.evaluation.shortlists import ShortLists, Tail
from tkg_jax.tally.columns import CANDIDATES, WIDTHS
from tkg_jax.tally.evidence import EvidenceCounter
from tkg_jax.tally.index import QueryRows
from tkg_jax.tally.network import tally_step
from tkg_jax.tally.threads import in_threads

_ROWS = 64 * CANDIDATES
"""The number of candidates in one call to the device, whatever the length of a list."""
_UNSURE = 0.1
"""The tail's probability above which a query in a stream gets a longer list, since the tail ignores recency."""

_tally_step = jit(tally_step, static_argnames="scorer")


class ShortLister:
    """Scores queries by log probabilities, which sum to 1 over the entities that are known at the cutoff.

    So a name that first appears later changes no earlier forecast. In completion all entities are known.
    """

    def __init__(self, counter: EvidenceCounter, scorer: nn.Module, params: PyTree) -> None:
        self.counter, self.scorer, self.params = counter, scorer, params
        facts = np.bincount(counter.training[:, [SUBJECT, OBJECT]].ravel(), minlength=len(counter.graph.entities))
        self._weights = np.sqrt(1 + facts)
        self._listed_weight = 1 + self._weights.max()
        self._tail = Tail(np.log(self._weights))
        first = np.where(counter.completes, -1, first_times(counter.facts, [SUBJECT, OBJECT], len(self._weights)))
        order = np.argsort(first, kind="stable")
        self._first_times, self._totals = first[order], np.append(1, np.cumsum(self._weights[order]))

    def __call__(self, queries: QueryRows) -> ShortLists:
        """Score every entity. A hub, whose list turns out too short, is scored again with a longer one."""
        distinct, row = np.unique(queries, return_inverse=True)
        start, length, offset = np.zeros((3, len(distinct)))
        entities: list[np.ndarray] = []
        scores, waiting = [], np.arange(len(distinct))
        for width in WIDTHS:
            candidates, log_probabilities, log_tail, needed = self._score(distinct[waiting], width)
            is_listed = candidates >= 0
            length[waiting] = is_listed.sum(axis=1)
            start[waiting] = sum(len(ids) for ids in entities) + length[waiting].cumsum() - length[waiting]
            cutoffs = distinct["cutoff"][waiting]
            log_probabilities, offset[waiting] = self._with_tail(candidates, log_probabilities, log_tail, cutoffs)
            entities.append(candidates[is_listed])
            scores.append(log_probabilities[is_listed])
            if self.counter.index.forecasts_stream:
                needed = np.maximum(needed, WIDTHS[1] * (log_tail > np.log(_UNSURE)))
            if not len(waiting := waiting[needed > width]):
                break
        query, position = Slices(start[row].astype(int), length[row].astype(int)).entries()
        entity, score = (np.concatenate(parts)[position] for parts in (entities, scores))
        return ShortLists(query, entity, score, offset[row], self._tail)

    def _with_tail(
        self,
        candidates: Int[np.ndarray, "queries width"],
        log_probabilities: Float[np.ndarray, "queries width"],
        log_tail: Float[np.ndarray, " queries"],
        cutoffs: Int[np.ndarray, " queries"],
    ) -> tuple[Float[np.ndarray, "queries width"], Float[np.ndarray, " queries"]]:
        """Spread the tail's probability over the entities. Return the candidates' scores, and the tail's offset.

        A candidate takes a larger share than any unlisted entity. So the tail, which knows nothing of the query, cannot
        overtake the list, even on a graph where the network far overrates it.
        """
        gains = np.where(candidates >= 0, self._listed_weight - self._weights[candidates], 0)
        total = self._totals[np.searchsorted(self._first_times, cutoffs)]
        offset = log_tail - np.log(total + gains.sum(axis=1))
        return np.logaddexp(log_probabilities, offset[:, None] + np.log(self._listed_weight)), offset

    def _score(
        self, queries: QueryRows, width: int
    ) -> tuple[Int[np.ndarray, "queries width"], Float[np.ndarray, "queries width"], np.ndarray, np.ndarray]:
        size = _ROWS // width

        def score(first: int) -> tuple[np.ndarray, ...]:
            evidence, candidates, needed = self.counter.count(queries[first : first + size], width)
            with jax.default_matmul_precision("highest"):
                listed, tail, _ = jax.device_get(_tally_step(self.params, pad(evidence, size), scorer=self.scorer))
            return candidates, listed[: len(evidence)], tail[: len(evidence)], needed

        parts = zip(*in_threads(score, range(0, len(queries), size)), strict=True)
        candidates, listed, tail, needed = map(np.concatenate, parts)
        return candidates, listed, tail, needed
