"""How often and how lately a fact and its parts have happened."""

import numpy as np
from jaxtyping import Bool, Float, Int

from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts
from tkg_jax.data.index import in_time_order, pack
from tkg_jax.evaluation.scores import largest

Triples = Int[np.ndarray, "facts 3"]
Pairs = Int[np.ndarray, "queries 2"]
"""Rows of (entity, relation)."""
Part = tuple[int, ...]
"""Columns of a fact."""

WHOLE, QUERY = (SUBJECT, RELATION, OBJECT), (SUBJECT, RELATION)
PARTS: tuple[Part, ...] = WHOLE, QUERY, (RELATION, OBJECT), (SUBJECT, OBJECT), (SUBJECT,), (RELATION,)
_SCALES = np.array([0.5, 2, 7, 30, 120, 10_000])
"""A fact counts exp(-age / scale), where its age is in snapshots, from 0 for the latest. Saved fits rest on these."""
COUNTS = len(PARTS) * len(_SCALES)
ONE_IN_EACH = 1 / -np.expm1(-1 / _SCALES[:-1])
"""The counts of a fact that is in every snapshot, at all scales but the last."""
_SHORT_SCALES = slice(np.sum(_SCALES <= 30))


class Groups:
    """Facts, grouped by their values in some columns."""

    def __init__(self, facts: Int[np.ndarray, "facts columns"], columns: Part) -> None:
        self._keys: list[tuple[int, np.ndarray]] = []
        self.of_fact = np.zeros(len(facts), np.int64)
        for column in columns:
            keys, first, self.of_fact = np.unique(
                pack(self.of_fact, facts[:, column]), return_index=True, return_inverse=True
            )
            self._keys.append((column, keys))
        self.triples: Triples = facts[first, :TIME]
        """One triple from each group, in sorted order."""

    def find(self, triples: Triples) -> Int[np.ndarray, " facts"]:
        """Return each triple's group, or -1 if it has none."""
        found = np.zeros(len(triples), np.int64)
        for column, keys in self._keys:
            wanted = pack(found, triples[:, column])
            place = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
            found = np.where(keys[place] == wanted, place, -1)
        return found

    def count(self, facts: slice, weights: Float[np.ndarray, " facts"] | None = None) -> Float[np.ndarray, " groups+1"]:
        """Count some of the facts by group. A last count of 0 is added, for the group -1."""
        return np.bincount(self.of_fact[facts], weights, len(self.triples) + 1)


class GroupedHistory:
    """The distinct facts in the order of time, grouped once for all cutoffs. A snapshot is a period with facts."""

    def __init__(self, facts: Facts) -> None:
        self.facts = in_time_order(facts, [])
        self.times, self.of_fact, self.sizes = np.unique(self.facts[:, TIME], return_inverse=True, return_counts=True)
        self._starts = np.append(0, self.sizes.cumsum())
        self.groups = {part: Groups(self.facts, part) for part in PARTS}
        self._latest: Activity | None = None

    def count_before(self, time: int) -> int:
        """Return the number of snapshots before a time."""
        return int(np.searchsorted(self.times, time))

    def rows(self, first: int, stop: int) -> slice:
        """Return the rows of `facts` that belong to a range of snapshots, which go by their numbers."""
        return slice(self._starts[first], self._starts[stop])

    def between(self, first: int, last: int) -> Facts:
        """Return the facts from the first of these periods through the last."""
        return self.facts[self.rows(self.count_before(first), self.count_before(last + 1))]

    def activity(self, cutoff: int) -> "Activity":
        """Count the facts before a cutoff, going on from the previous call if its cutoff was no later."""
        count = self.count_before(cutoff)
        goes_on = self._latest is not None and self._latest.snapshots <= count
        self._latest = Activity(self, count, self._latest if goes_on else None)
        return self._latest


class Activity:
    """The decayed counts of the facts in the first so many snapshots."""

    def __init__(self, history: GroupedHistory, snapshots: int, earlier: "Activity | None") -> None:
        self._groups, self.snapshots = history.groups, snapshots
        first = earlier.snapshots if earlier else 0
        rows = history.rows(first, snapshots)
        weights = np.exp((history.of_fact[rows] + 1 - snapshots) / _SCALES[:, None])
        decay = np.exp((first - snapshots) / _SCALES[:, None])
        self._counts: dict[Part, Float[np.ndarray, "scales groups+1"]] = {}
        self._totals: dict[Part, Float[np.ndarray, " groups+1"]] = {}
        for part, groups in self._groups.items():
            counts = decay * earlier._counts[part] if earlier else np.zeros((len(_SCALES), len(groups.triples) + 1))
            for of_scale, added in zip(counts, weights, strict=True):
                np.add.at(of_scale, groups.of_fact[rows], added)
            self._counts[part] = counts
            self._totals[part] = groups.count(rows) + (earlier._totals[part] if earlier else 0)

    def counts(self, triples: Triples) -> Float[np.ndarray, "facts parts*scales"]:
        """Return the decayed counts of the past facts that share each of the `PARTS` with each triple."""
        return np.vstack([self._counts[part][:, self._groups[part].find(triples)] for part in PARTS]).T

    def recent_counts(self, triples: Triples, part: Part) -> Float[np.ndarray, " facts"]:
        return self._recent(part)[self._groups[part].find(triples)]

    def seen(self, part: Part) -> Triples:
        """Return one triple of each group that has a past fact."""
        return self._groups[part].triples[self._totals[part][:-1] > 0]

    def likely_queries(self, count: int, relation: int | None = None) -> Pairs:
        """Return the busiest queries, and those of the most regular facts, whose subjects may do little else."""
        busiest = []
        for part in QUERY, WHOLE:
            triples, is_wanted = self._groups[part].triples, self._totals[part][:-1] > 0
            if relation is not None:
                is_wanted &= triples[:, RELATION] == relation
            groups = np.flatnonzero(is_wanted)
            busiest.append(triples[groups[largest(self._recent(part)[groups], count)], :OBJECT])
        return np.unique(np.vstack(busiest), axis=0)

    def is_new(self, triples: Triples) -> Bool[np.ndarray, " facts"]:
        return self._totals[WHOLE][self._groups[WHOLE].find(triples)] == 0

    def _recent(self, part: Part) -> Float[np.ndarray, " groups+1"]:
        # Rounded, so that ties do not depend on the steps in which the counts were decayed.
        return self._counts[part][_SHORT_SCALES].sum(axis=0).astype(np.float32)
