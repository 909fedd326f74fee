"""The baseline of a backtest: the facts that have been most frequent of late."""

from collections import deque

import numpy as np
from jaxtyping import Bool, Float, Int

from tkg_jax.evaluation.scores import largest
from tkg_jax.events.activity import WHOLE, GroupedHistory, Triples

HALF_LIVES = np.array([np.inf, 90, 30, 14, 7, 3, 1])
"""The half-lives to choose from, in snapshots. Among equally good ones, the first is taken."""
_JUDGED = 100
"""A half-life is chosen on so many of the latest snapshots."""
_ROUNDING = 1e-6
"""Counts that differ by less than this share may come to tie once they are rounded."""


class Frequency:
    """Lists facts by their decayed counts, under the half-life whose lists would have had the most hits of late.

    A fact's probability is its decayed share of the snapshots, scaled by how far those lists came true.

    Args:
        history: all snapshots. Only those before the cutoff are read.
        is_wanted: which of the history's distinct triples may be listed.
        top: the length of a list.
        cutoff: the first period to be forecast.
    """

    def __init__(self, history: GroupedHistory, is_wanted: Bool[np.ndarray, " triples"], top: int, cutoff: int) -> None:
        self._history, self._groups, self._top = history, history.groups[WHOLE], top
        self._is_wanted = np.append(is_wanted, False)
        self._snapshots = max(history.count_before(cutoff) - _JUDGED, 0)
        rows, ages = history.rows(0, self._snapshots), np.arange(self._snapshots)[::-1]
        weights = 0.5 ** (ages / HALF_LIVES[:, None])
        self._counts = np.array([self._groups.count(rows, own[history.of_fact[rows]]) for own in weights], float)
        self._totals = weights.sum(axis=1)
        self._contenders = [np.flatnonzero(self._is_wanted & (self._counts[0] > 0))] * len(HALF_LIVES)
        self._record: deque[Float[np.ndarray, "2 half_lives"]] = deque([np.zeros((2, len(HALF_LIVES)))], _JUDGED)
        self.advance(cutoff)

    def advance(self, cutoff: int) -> None:
        """Read on to a later cutoff."""
        decay = 0.5 ** (1 / HALF_LIVES)
        for snapshot in range(self._snapshots, self._history.count_before(cutoff)):
            happened = self._groups.of_fact[self._history.rows(snapshot, snapshot + 1)]
            lists = [self._list(number) for number in range(len(HALF_LIVES))]
            hits = [np.isin(listed, happened).sum() for listed in lists]
            expected = [self._shares(number, listed).sum() for number, listed in enumerate(lists)]
            self._record.append(np.array([hits, expected]))
            self._counts *= decay[:, None]
            self._counts[:, happened] += 1
            self._contenders = [np.union1d(own, happened[self._is_wanted[happened]]) for own in self._contenders]
            self._totals, self._snapshots = decay * self._totals + 1, snapshot + 1
        hits, expected = np.sum(self._record, axis=0)
        self._best = int(np.argmax(hits))
        self._scale = (hits[self._best] + 1) / (expected[self._best] + 1)

    def likeliest(self) -> Triples:
        return self._groups.triples[self._list(self._best)]

    def probabilities(self, triples: Triples) -> Float[np.ndarray, " facts"]:
        """Return each fact's probability in a period that has any fact."""
        return (self._scale * self._shares(self._best, self._groups.find(triples))).clip(max=1)

    def _list(self, half_life: int) -> Int[np.ndarray, " listed"]:
        """Return the top facts. All counts decay alike, so one that is below them contends again only if it happens."""
        contenders = self._contenders[half_life]
        counts = self._counts[half_life, contenders]
        best = largest(counts.astype(np.float32), self._top)  # Rounded, so that ties do not depend on steps of decay.
        self._contenders[half_life] = contenders[counts >= (1 - _ROUNDING) * counts[best].min(initial=np.inf)]
        return contenders[best]

    def _shares(self, half_life: int, groups: Int[np.ndarray, " facts"]) -> Float[np.ndarray, " facts"]:
        return self._counts[half_life, groups] / max(self._totals[half_life], 1)
