"""How often each fact occurred in its period, or with what weight."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from tkg_jax._util.errors import require

Rows = Int[np.ndarray, "rows 5"]
"""Rows of (subject, relation, object, time, offset). The offset says when in its period the row's date lies."""
_TIME, _OFFSET = 3, 4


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

    def concatenated(self, *others: "Occurrences") -> "Occurrences":
        parts = self, *others
        return Occurrences(np.vstack([part.rows for part in parts]), np.hstack([part.weights for part in parts]))

    def merged(self, combine: np.ufunc) -> "Occurrences":
        """Return one row for each fact and date, in the order of time.

        The order of the given rows makes no difference.
        """
        keys = sort_keys(self.rows[:, [_TIME, 0, 1, 2, _OFFSET]])
        # The last digits of a sum depend on the order of its terms.
        order = np.lexsort((self.weights, keys)) if np.any(self.weights % 1) else np.argsort(keys)
        firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        return Occurrences(self.rows[order[firsts]], combine.reduceat(self.weights[order], firsts))

    def without_defaults(self) -> "Occurrences":
        """Leave out of merged rows the facts that occurred once, as their period began, which is the default."""
        first = self._begins_a_fact()
        is_alone = first & np.roll(first, -1)
        return self.keeping(~(is_alone & (self.weights == 1) & (self.rows[:, _OFFSET] == 0)))

    def in_full(self, facts: Int[np.ndarray, "facts 4"]) -> "Occurrences":
        """Return the rows of these facts, including those that `without_defaults` leaves out."""
        unlisted = np.pad(facts[~is_among(self.facts, facts)], [(0, 0), (0, 1)])
        return self.keeping(is_among(facts, self.facts)).concatenated(Occurrences(unlisted, np.ones(len(unlisted))))

    def counts(self) -> tuple[Int[np.ndarray, "counted 4"], Float[np.ndarray, " counted"]]:
        """Return the facts whose count is not 1, in the order of time, and their counts. The rows must be merged."""
        firsts = np.flatnonzero(self._begins_a_fact())
        totals = np.add.reduceat(self.weights, firsts)
        return self.facts[firsts[totals != 1]], totals[totals != 1]

    def counts_of(self, facts: Int[np.ndarray, "facts 4"]) -> Float[np.ndarray, " facts"]:
        """Return how often each of these facts occurred in its period, or the sum of its weights."""
        counted, counts = self.counts()
        return np.append(counts, 1)[_positions(counted, facts)]

    def weights_of(self, other: "Occurrences") -> Float[np.ndarray, " others"]:
        """Return the weight that each fact and date of `other` has here, or NaN if it is not listed."""
        return np.append(self.weights, np.nan)[_positions(self.rows, other.rows)]

    def is_unclear_after(self, known: "Occurrences") -> Bool[np.ndarray, " rows"]:
        """Tell which rows of a second delivery may either repeat the `known` ones or add to them.

        Those are its known facts on a date for which it neither holds all known rows nor merely repeats some.
        """
        earlier = known.weights_of(self)
        lacks_some = known.moments[~(self.weights_of(known) >= known.weights)]
        brings_some = self.moments[earlier != self.weights]
        return ~np.isnan(earlier) & np.isin(self.moments, np.intersect1d(lacks_some, brings_some))

    def _begins_a_fact(self) -> Bool[np.ndarray, " rows"]:
        return np.asarray(np.diff(self.facts, axis=0, prepend=-1).any(axis=1))


def moment_of(time: np.ndarray, offset: np.ndarray | int) -> Int[np.ndarray, "*n"]:
    """Return a period and an offset as one number, which keeps their order."""
    return time.astype(np.int64) << 32 | offset


def period_and_offset(moment: int) -> tuple[int, int]:
    """Take a number from `moment_of` apart."""
    return divmod(moment, 1 << 32)


def sort_keys(rows: Int[np.ndarray, "rows columns"]) -> Int[np.ndarray, " rows"]:
    """Return a number for each row of ids. The numbers compare as the rows do."""
    key = np.zeros(len(rows), np.int64)
    for column in rows.T:
        size = int(column.max(initial=0)) + 1
        if (int(key.max(initial=0)) + 1) * size >= 2**63:
            key = np.unique(key, return_inverse=True)[1]
        key = key * size + column
    return key


def is_among(
    known: Int[np.ndarray, "known columns"], rows: Int[np.ndarray, "rows columns"]
) -> Bool[np.ndarray, " rows"]:
    """Tell which rows of ids are among the known ones."""
    keys = sort_keys(np.vstack([known, rows]))
    return np.isin(keys[len(known) :], keys[: len(known)])


def _positions(
    known: Int[np.ndarray, "known columns"], rows: Int[np.ndarray, "rows columns"]
) -> Int[np.ndarray, " rows"]:
    """Return each row's position among the known ones, which are distinct, or -1."""
    if not len(known):
        return np.full(len(rows), -1)
    keys = sort_keys(np.vstack([known, rows]))
    return pd.Index(keys[: len(known)]).get_indexer(pd.Index(keys[len(known) :]))
