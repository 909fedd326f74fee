"""A limit on the edges that a query reads, however busy its subject has been.

A subject's edges stand in a list, which only grows. When a snapshot would take it past the limit, a new list begins
with the strongest edges so far. The edges before any cutoff are thus a slice of one list, and the lists together are
at most a few times as long as the history.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from tkg_jax.data.graph import MAX_IDS, SUBJECT, TIME, Facts
from tkg_jax.data.index import Ids, Timeline, pack
from tkg_jax.forecasting.history.counts import SCALES, DecayedCounts

_PAST_ENTITIES = 2 * MAX_IDS
"""The id of the first list that is no subject's first. Spare entities stay below it too."""
_KEPT_SHARE = 0.75
"""Of the limit. The rest is room for new edges, until the next list."""


class _Stretch(NamedTuple):
    """One list."""

    since: int
    edge: Int[np.ndarray, " entries"]
    time: Int[np.ndarray, " entries"]
    """When each edge joined it."""


class EdgeLists:
    """An entry per list and edge, sorted by list and time. A subject's first list has the subject's id."""

    def __init__(
        self, facts: Facts, edges: Facts, edge_of: Int[np.ndarray, " facts"], counts: DecayedCounts, limit: int
    ) -> None:
        """`facts` and their distinct `edges` are sorted by subject and time. A limit of 0 is none."""
        degree = np.bincount(edges[:, SUBJECT])
        is_hub = degree > (limit or np.inf)
        small = np.flatnonzero(~is_hub[edges[:, SUBJECT]])
        entries = [np.column_stack([edges[small, SUBJECT], small, edges[small, TIME]])]
        later: list[tuple[int, int, int, int]] = []
        strengths, bounds = _Strengths(counts), np.append(0, np.cumsum(np.bincount(facts[:, SUBJECT])))
        for hub in np.flatnonzero(is_hub).tolist():
            own = slice(bounds[hub], bounds[hub + 1])
            times = np.ascontiguousarray(facts[own, TIME])
            for number, stretch in enumerate(_stretches(edge_of[own], times, strengths, limit)):
                name = _PAST_ENTITIES + len(later) if number else hub
                entries.append(np.column_stack([np.full(len(stretch.edge), name), stretch.edge, stretch.time]))
                if number:
                    later.append((hub, 0, name, stretch.since))
        joined = np.concatenate(entries).astype(np.int32)
        self.list, self.edge, self.time = joined[np.argsort(joined[:, 0], kind="stable")].T
        self._later = Timeline(np.array(later, np.int32)) if later else None

    def current(self, subject: Ids, cutoff: int) -> Ids:
        """Each subject's last list that began before the cutoff."""
        if self._later is None:
            return subject
        start, length = self._later.before(subject, np.zeros_like(subject), cutoff)
        return np.where(length, self._later.answers[np.add(start, length) - 1], subject)


class _Strengths:
    """An edge is strong if it is frequent or recent: its log counts, summed over the scales."""

    def __init__(self, counts: DecayedCounts) -> None:
        start, self._times, self._running = map(np.asarray, counts[:3])
        self._events = pack(np.repeat(np.arange(len(start) - 1), np.diff(start)), self._times)

    def strongest(self, edges: Int[np.ndarray, " edges"], time: int, count: int) -> Int[np.ndarray, " count"]:
        """Just after the snapshot of this time."""
        last = np.searchsorted(self._events, pack(edges, time), side="right") - 1
        decayed = self._running[last] * np.exp((self._times[last] - time)[:, None] / SCALES)
        return edges[np.argsort(-np.log1p(decayed).sum(axis=1), kind="stable")[:count]]


def _stretches(
    edge: Int[np.ndarray, " facts"], time: Int[np.ndarray, " facts"], strengths: _Strengths, limit: int
) -> Iterator[_Stretch]:
    """The lists of one subject, from its facts in time order."""
    kept, since, first = edge[:0], 0, 0
    while True:
        room = limit - len(kept)
        arrivals = first + _first_arrivals(edge[first:], kept, room + 1)
        overflows_at = time[arrivals[room]] if len(arrivals) > room else np.inf
        arrivals = arrivals[time[arrivals] < overflows_at]
        yield _Stretch(since, np.append(kept, edge[arrivals]), np.append(np.full(len(kept), since), time[arrivals]))
        if overflows_at == np.inf:
            return
        since, stop = int(overflows_at), int(np.searchsorted(time, overflows_at, side="right"))
        kept = strengths.strongest(np.union1d(kept, edge[first:stop]), since, max(int(_KEPT_SHARE * limit), 1))
        first = stop


def _first_arrivals(edge: Int[np.ndarray, " facts"], kept: Int[np.ndarray, " kept"], wanted: int) -> Ids:
    """Where edges that are not kept first occur: at least `wanted` of them, or all. It reads little further."""
    reach = wanted
    while True:
        reach *= 4
        distinct, position = np.unique(edge[:reach], return_index=True)
        arrivals = np.sort(position[~np.isin(distinct, kept)])
        if len(arrivals) >= wanted or reach >= len(edge):
            return arrivals
