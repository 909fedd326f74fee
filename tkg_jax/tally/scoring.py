"""Scoring with Tally: a short list for each query, and the other entities by their activity."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree

from tkg_jax._util.compiler import jit
from tkg_jax.data.graph import OBJECT, SUBJECT, TIME
from tkg_jax.data.index import FOREVER, Slices
from tkg_jax.data.shapes import pad
from tkg_jax.evaluation.protocol import Queries
from tkg_jax.evaluation.shortlists import ShortLists, Tail
from tkg_jax.tally.evidence import CANDIDATES, WIDTHS
from tkg_jax.tally.network import tally_step

if TYPE_CHECKING:
    from tkg_jax.tally.counter import Counter
    from tkg_jax.tally.index import QueryRows

_ROWS = 64 * CANDIDATES
"""Candidates in one call to the device, whatever the width."""

_tally_step = jit(tally_step)

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_threads(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """The results in order. All cores work a few items ahead of the caller."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ahead: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(cores, "tkg-jax-count") as threads:
        for item in items:
            ahead.append(threads.submit(work, item))
            if len(ahead) > cores:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)


class Ranker:
    """A counter with weights. Its scores are log probabilities, which sum to 1 over the entities known at the cutoff.

    So a name that first appears later changes no earlier forecast. In completion all entities are known.
    """

    def __init__(self, counter: "Counter", params: PyTree) -> None:
        self.counter, self.params = counter, params
        facts = np.bincount(counter.training[:, [SUBJECT, OBJECT]].ravel(), minlength=len(counter.graph.entities))
        self._weights = np.sqrt(1 + facts)
        self._listed_weight = 1 + self._weights.max()
        self._tail = Tail(np.log(self._weights))
        first = np.full(len(self._weights), -1 if counter.completes else FOREVER)
        for end in SUBJECT, OBJECT:
            np.minimum.at(first, counter.facts[:, end], counter.facts[:, TIME].astype(first.dtype))
        order = np.argsort(first, kind="stable")
        self._first_times, self._totals = first[order], np.append(1, np.cumsum(self._weights[order]))

    def score(self, queries: Queries) -> ShortLists:
        """This method is a `Scorer`."""
        relation = queries.directed(self.counter.index.relations)
        return self(self.counter.queries(queries.subject, relation, queries.time, queries.horizon))

    def __call__(self, queries: "QueryRows") -> ShortLists:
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
        """Spread the tail's probability over the entities. Returns the candidates' scores, and the tail's offset.

        A candidate takes a larger share than any unlisted entity. So the tail, which knows nothing of the query, cannot
        overtake the list, even on a graph where the network far overrates it.
        """
        gains = np.where(candidates >= 0, self._listed_weight - self._weights[candidates], 0)
        total = self._totals[np.searchsorted(self._first_times, cutoffs)]
        offset = log_tail - np.log(total + gains.sum(axis=1))
        return np.logaddexp(log_probabilities, offset[:, None] + np.log(self._listed_weight)), offset

    def _score(
        self, queries: "QueryRows", width: int
    ) -> tuple[Int[np.ndarray, "queries width"], Float[np.ndarray, "queries width"], np.ndarray, np.ndarray]:
        size = _ROWS // width

        def score(first: int) -> tuple[np.ndarray, ...]:
            evidence, candidates, needed = self.counter.count(queries[first : first + size], width)
            with jax.default_matmul_precision("highest"):
                listed, tail, _ = jax.device_get(_tally_step(self.params, pad(evidence, size)))
            return candidates, listed[: len(evidence)], tail[: len(evidence)], needed

        parts = zip(*in_threads(score, range(0, len(queries), size)), strict=True)
        candidates, listed, tail, needed = map(np.concatenate, parts)
        return candidates, listed, tail, needed
