"""How often and how lately a fact and its parts have happened."""

import numpy as np
from jaxtyping import Bool, Float, Int

from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Graph, distinct_rows
from tkg_jax.data.index import pack

Triples = Int[np.ndarray, "facts 3"]
Pairs = Int[np.ndarray, "queries 2"]
"""Rows of (entity, relation)."""

WHOLE, QUERY = (SUBJECT, RELATION, OBJECT), (SUBJECT, RELATION)
PARTS: tuple[tuple[int, ...], ...] = WHOLE, QUERY, (RELATION, OBJECT), (SUBJECT, OBJECT), (SUBJECT,), (RELATION,)
_SCALES = np.array([0.5, 2, 7, 30, 120, 10_000])
"""In snapshots. A fact counts exp(-age / scale), where the latest snapshot's age is 0. Saved fits rest on these."""
_IS_SHORT_SCALE = _SCALES <= 30


class _Groups:
    """Facts, grouped by their values in some columns."""

    def __init__(self, facts: Int[np.ndarray, "facts columns"], columns: tuple[int, ...]) -> None:
        self._keys: list[tuple[int, np.ndarray]] = []
        self.of_fact = np.zeros(len(facts), np.int64)
        for column in columns:
            keys, first, self.of_fact = np.unique(
                pack(self.of_fact, facts[:, column]), return_index=True, return_inverse=True
            )
            self._keys.append((column, keys))
        self.triples: Triples = facts[first, :TIME]
        """One of each group."""

    def find(self, triples: Triples) -> Int[np.ndarray, " facts"]:
        """Each triple's group, or -1 if it has none."""
        found = np.zeros(len(triples), np.int64)
        for column, keys in self._keys:
            wanted = pack(found, triples[:, column])
            place = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
            found = np.where(keys[place] == wanted, place, -1)
        return found


class Activity:
    """Of the facts before a cutoff, and of no others. Periods without a fact do not count."""

    def __init__(self, graph: Graph, cutoff: int) -> None:
        past = graph.facts[graph.facts[:, TIME] < cutoff]
        past = past[distinct_rows(past)]
        times, snapshot = np.unique(past[:, TIME], return_inverse=True)
        self._snapshots = len(times)
        weights = np.exp((snapshot[:, None] + 1 - self._snapshots) / _SCALES)
        self._groups = {part: _Groups(past, part) for part in PARTS}
        self._counts = {
            part: np.column_stack([np.bincount(groups.of_fact, scale) for scale in weights.T])
            for part, groups in self._groups.items()
        }

    def counts(self, triples: Triples) -> Float[np.ndarray, "facts parts*scales"]:
        """For each of the `PARTS`, the decayed counts of the past facts that share it."""
        return np.hstack([self._counts_of(triples, part) for part in PARTS])

    def recent_counts(self, triples: Triples, part: tuple[int, ...]) -> Float[np.ndarray, " facts"]:
        return self._counts_of(triples, part)[:, _IS_SHORT_SCALE].sum(axis=1)

    def busiest_queries(self, part: tuple[int, ...] = QUERY) -> Pairs:
        """The (subject, relation) of each group of past facts, the busiest of late first."""
        recent = self._counts[part][:, _IS_SHORT_SCALE].sum(axis=1)
        return self._groups[part].triples[np.argsort(-recent, kind="stable"), :OBJECT]

    def likely_queries(self, count: int) -> Pairs:
        """The busiest queries, and those of the most regular facts, whose subjects may do little else."""
        return np.unique(np.vstack([self.busiest_queries(part)[:count] for part in (QUERY, WHOLE)]), axis=0)

    def most_frequent(self, top: int) -> Triples:
        groups = self._groups[WHOLE]
        return groups.triples[np.argsort(-np.bincount(groups.of_fact), kind="stable")[:top]]

    def frequency(self, triples: Triples) -> Float[np.ndarray, " facts"]:
        """The share of past snapshots that hold each triple."""
        groups = self._groups[WHOLE]
        found = groups.find(triples)
        return np.bincount(groups.of_fact)[found] * (found >= 0) / self._snapshots

    def _counts_of(self, triples: Triples, part: tuple[int, ...]) -> Float[np.ndarray, "facts scales"]:
        found = self._groups[part].find(triples)
        return self._counts[part][found] * (found >= 0)[:, None]


def among(triples: Triples, facts: Int[np.ndarray, "others columns"]) -> Bool[np.ndarray, " facts"]:
    return _Groups(facts, WHOLE).find(triples) >= 0 if len(facts) else np.zeros(len(triples), bool)
