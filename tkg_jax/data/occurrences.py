"""How often each fact occurred in its period, or with what weight."""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool, Float, Int

from tkg_jax._util.errors import require

Rows = Int[np.ndarray, "rows 5"]
"""Rows of (subject, relation, object, time, offset). The offset says when in its period the row's date lies."""
_TIME, _OFFSET = 3, 4
_TIME_FIRST = [_TIME, 0, 1, 2]


@dataclass(frozen=True, eq=False)
class Occurrences:
    """Facts with their dates and weights. A fact that is not listed occurred once, as its period began.

    They are keyed by the fact, so they stay right however a graph's facts are split. The dates within a period let two
    files add up where they continue each other, and not where they overlap.
    """

    rows: Rows = field(default_factory=lambda: np.zeros((0, 5), np.int32))
    weights: Float[np.ndarray, " rows"] = field(default_factory=lambda: np.zeros(0))
    """The number of a table's rows with that fact and date, or the sum of their weights."""

    def __post_init__(self) -> None:
        vars(self).update(rows=np.asarray(self.rows, np.int32), weights=np.asarray(self.weights, np.float64))
        require(self.rows.shape == (len(self.weights), 5), "Give one weight for each row of five integers.")

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def facts(self) -> Int[np.ndarray, "rows 4"]:
        return self.rows[:, :_OFFSET]

    @property
    def moments(self) -> Int[np.ndarray, " rows"]:
        return moment_of(self.rows[:, _TIME], self.rows[:, _OFFSET])

    def keeping(self, rows: Bool[np.ndarray, " rows"]) -> "Occurrences":
        return Occurrences(self.rows[rows], self.weights[rows])

    def beside(self, other: "Occurrences") -> "Occurrences":
        return Occurrences(np.vstack([self.rows, other.rows]), np.append(self.weights, other.weights))

    def merged(self, combine: np.ufunc) -> "Occurrences":
        """One row for each fact and date, in the order of time. The order of the given rows makes no difference."""
        keys = sort_keys(self.rows[:, [*_TIME_FIRST, _OFFSET]])
        # The last digits of a sum depend on the order of its terms.
        order = np.lexsort((self.weights, keys)) if np.any(self.weights % 1) else np.argsort(keys)
        firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        return Occurrences(self.rows[order[firsts]], combine.reduceat(self.weights[order], firsts))

    def shortened(self) -> "Occurrences":
        """Merged rows, without those that go without saying."""
        first = self._begins_a_fact()
        is_alone = first & np.roll(first, -1)
        return self.keeping(~(is_alone & (self.weights == 1) & (self.rows[:, _OFFSET] == 0)))

    def in_full(self, facts: Int[np.ndarray, "facts 4"]) -> "Occurrences":
        """The rows of these facts, with those that go without saying."""
        own, wanted = _shared_keys(self.facts, facts)
        unlisted = np.pad(facts[~np.isin(wanted, own)], [(0, 0), (0, 1)])
        return self.keeping(np.isin(own, wanted)).beside(Occurrences(unlisted, np.ones(len(unlisted))))

    def counts(self) -> tuple[Int[np.ndarray, "counted 4"], Float[np.ndarray, " counted"]]:
        """Of merged rows: the facts whose count is not 1, in the order of time, and their counts."""
        firsts = np.flatnonzero(self._begins_a_fact())
        totals = np.add.reduceat(self.weights, firsts)
        return self.facts[firsts[totals != 1]], totals[totals != 1]

    def counts_of(self, facts: Int[np.ndarray, "facts 4"]) -> Float[np.ndarray, " facts"]:
        """How often each of these facts occurred in its period, or the sum of its weights."""
        counted, counts = self.counts()
        if not len(counted):
            return np.ones(len(facts))
        own, wanted = _shared_keys(counted, facts)
        place = np.searchsorted(own, wanted).clip(max=len(own) - 1)
        return np.where(own[place] == wanted, counts[place], 1)

    def weights_of(self, other: "Occurrences") -> Float[np.ndarray, " others"]:
        """Return the weight that each fact and date of `other` has here, or NaN if it is not listed."""
        own, wanted = np.split(sort_keys(np.vstack([self.rows, other.rows])), [len(self)])
        by_key = np.full(len(self) + len(other), np.nan)
        ranks = np.unique(np.append(own, wanted), return_inverse=True)[1]
        by_key[ranks[: len(self)]] = self.weights
        return by_key[ranks[len(self) :]]

    def _begins_a_fact(self) -> Bool[np.ndarray, " rows"]:
        return np.asarray(np.diff(self.facts, axis=0, prepend=-1).any(axis=1))


def moment_of(time: np.ndarray, offset: np.ndarray | int) -> Int[np.ndarray, "*n"]:
    """A period and an offset as one number, which keeps their order."""
    return time.astype(np.int64) << 32 | offset


def period_and_offset(moment: int) -> tuple[int, int]:
    """Take a number from `moment_of` apart."""
    return divmod(moment, 1 << 32)


def sort_keys(rows: Int[np.ndarray, "rows columns"]) -> Int[np.ndarray, " rows"]:
    """A number for each row of ids. The numbers compare as the rows do."""
    key = np.zeros(len(rows), np.int64)
    for column in rows.T:
        size = int(column.max(initial=0)) + 1
        if (int(key.max(initial=0)) + 1) * size >= 2**63:
            key = np.unique(key, return_inverse=True)[1]
        key = key * size + column
    return key


def _shared_keys(some: Int[np.ndarray, "some 4"], others: Int[np.ndarray, "others 4"]) -> list[np.ndarray]:
    return np.split(sort_keys(np.vstack([some, others])[:, _TIME_FIRST]), [len(some)])
