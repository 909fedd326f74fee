"""Indexes of facts: which answers a query has had and since when, and when two entities have met."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from tkg_jax.data.graph import MAX_TIMES, OBJECT, RELATION, SUBJECT, TIME, Facts, distinct_rows
from tkg_jax.data.occurrences import sort_keys

if TYPE_CHECKING:
    from jaxtyping import ArrayLike  # Importing it imports JAX.

Ids = Int[np.ndarray, " queries"]

FOREVER = MAX_TIMES
"""A time after every fact."""


class Slices(NamedTuple):
    """Query i owns `values[start[i] : start[i] + length[i]]` of some array.

    Attributes:
        start: `[queries]`, the position of its first entry.
        length: `[queries]`, its number of entries.
    """

    start: 'Int[ArrayLike, " queries"]'
    length: 'Int[ArrayLike, " queries"]'

    def entries(self) -> tuple[Int[np.ndarray, " entries"], Int[np.ndarray, " entries"]]:
        """Return each entry's query and position, on the host."""
        start, length = map(np.asarray, self)
        query = np.repeat(np.arange(len(length)), length)
        return query, np.arange(len(query)) + (start + length - length.cumsum())[query]


class Timeline:
    """Facts sorted by (subject, relation, time), so that any span of a query's past is a slice.

    Look-ups keep no state, so they may come in any order of time.

    Attributes:
        answers: `[facts]`, their objects, in that order.
        times: `[facts]`, their times.
    """

    def __init__(self, facts: Facts) -> None:
        self._queries, group = np.unique(pack(facts[:, SUBJECT], facts[:, RELATION]), return_inverse=True)
        keys = pack(group, facts[:, TIME])
        order = np.argsort(keys, kind="stable")
        self._keys = keys[order]
        self.answers = facts[order, OBJECT].astype(np.int32)
        self.times = facts[order, TIME].astype(np.int32)

    def between(self, subject: Ids, relation: Ids, first: Ids | int, stop: Ids | int) -> Slices:
        """Return the entries of `answers` and `times` with first <= time < stop."""
        queries = pack(subject, relation)
        group = np.searchsorted(self._queries, queries)
        known = np.searchsorted(self._queries, queries, side="right") > group
        start, end = (np.searchsorted(self._keys, pack(group, np.clip(t, 0, FOREVER))) for t in (first, stop))
        return Slices(start.astype(np.int32), np.where(known, end - start, 0).astype(np.int32))

    def before(self, subject: Ids, relation: Ids, time: Ids | int) -> Slices:
        """Return the entries of each query's whole past."""
        return self.between(subject, relation, 0, time)

    def lengths(self) -> Int[np.ndarray, " distinct"]:
        """Return how many entries each (subject, relation) has."""
        return np.bincount(self._keys >> 32)


class HistoryIndex:
    """The history of oriented facts (see `orient`), sparse.

    `vocabulary` holds each answer of a query once, at its first time; `occurrences` holds every time.
    """

    def __init__(self, facts: Facts) -> None:
        facts = facts[distinct_rows(facts)]
        changed = np.diff(facts, axis=0, prepend=-1) != 0
        self._firsts = facts[changed[:, :TIME].any(axis=1)]
        self.vocabulary = Timeline(self._firsts)
        self.occurrences = Timeline(facts)

    def is_repeated(self, facts: Facts, before: Ids | int) -> Bool[np.ndarray, " facts"]:
        """Tell whether each fact's answer is in its query's history."""
        rows = np.concatenate([self._firsts, facts])
        _, query = np.unique(pack(rows[:, SUBJECT], rows[:, RELATION]), return_inverse=True)
        known, asked = np.split(pack(query, rows[:, OBJECT]), [len(self._firsts)])
        found = np.searchsorted(known, asked).clip(max=len(known) - 1)
        return (known[found] == asked) & (self._firsts[found, TIME] < before)


class Meetings:
    """Facts, indexed by their two entities."""

    def __init__(self, facts: Facts) -> None:
        self._timeline = Timeline(facts[distinct_rows(facts)][:, [SUBJECT, OBJECT, RELATION, TIME]])

    def before(self, fact: Int[np.ndarray, " 4"]) -> Facts:
        """Return the earlier facts between a fact's entities: its repeats and then the others, each latest first."""
        subject, _, object_, time = fact.tolist()
        directions = dict.fromkeys([(subject, object_), (object_, subject)])
        found = np.vstack([self._directed(*ends, time) for ends in directions])
        is_other = (found[:, :TIME] != fact[:TIME]).any(axis=1)
        return found[np.lexsort((-found[:, TIME], is_other))]

    def _directed(self, subject: int, object_: int, time: int) -> Facts:
        _, position = self._timeline.before(np.array([subject]), np.array([object_]), time).entries()
        relations, times = self._timeline.answers[position], self._timeline.times[position]
        return np.column_stack(np.broadcast_arrays(subject, relations, object_, times))


def in_time_order(facts: Facts, within: list[int]) -> Facts:
    """Return the distinct facts, sorted by these columns, then by time, then by the other columns."""
    others = [column for column in (SUBJECT, RELATION, OBJECT) if column not in within]
    return facts[distinct_rows(facts[:, [*within, TIME, *others]])]


def first_occurrences(facts: Facts, columns: list[int]) -> tuple[Facts, Int[np.ndarray, " facts"]]:
    """Return the first row with each value of the columns, in the given order, and each row's place among those."""
    _, first, group = np.unique(sort_keys(facts[:, columns]), return_index=True, return_inverse=True)
    return facts[np.sort(first)], np.argsort(np.argsort(first))[group].astype(np.int32)


def first_times(facts: Facts, columns: list[int], ids: int) -> Int[np.ndarray, " ids"]:
    """Return the time at which each id first stands in one of these columns, or `FOREVER` if it never does."""
    first, times = np.full(ids, FOREVER, np.int32), facts[:, TIME].astype(np.int32)
    for column in columns:
        np.minimum.at(first, facts[:, column], times)
    return first


def pack(high: Ids, low: Ids | int) -> Ids:
    """Return one sortable key from two ids. It needs 64 bits, so it never goes to the device."""
    return np.asarray(high, np.int64) << 32 | low


def unpack(keys: Ids) -> tuple[Ids, Ids]:
    return keys >> 32, keys & 0xFFFFFFFF


def repeats(fact: Int[np.ndarray, " 4"], facts: Facts) -> Bool[np.ndarray, " facts"]:
    """Tell which of the facts are this one, at any time."""
    return (facts[:, :TIME] == fact[:TIME]).all(axis=1)
