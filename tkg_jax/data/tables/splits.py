"""Splitting facts for training, validation and testing, in time or at random."""

from dataclasses import replace

import numpy as np
from jaxtyping import Int

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.reading import Reading
from tkg_jax.data.calendar import Calendar, IntervalCalendar
from tkg_jax.data.graph import MAX_IDS, MAX_TIMES, OBJECT, SPLITS, SUBJECT, TIME, Facts, Graph
from tkg_jax.data.tables.facts import TableFacts
from tkg_jax.data.tables.layouts import HELD_SHARE, held_share
from tkg_jax.data.tables.periods import step_at

FROM_INTERVALS = "an interval, which gives a fact in each of its periods"
"""The note by which a graph remembers that its facts came from intervals."""


class TooLittleToSplit(TkgError):
    """There are too few facts for three splits. They can still be inspected."""


def split_events(events: TableFacts, name: str) -> Graph:
    """Return the graph of some tables' facts, split as their options say."""
    reading, shares = events.reading, _shares(events.reading, held_share(events.tables[0].table.cells.path))
    if reading.split == "random":
        part = _deal(_overlapping(events.spans, events.spans[:, 3], events.spans[:, 4]), shares)
        splits = _require_all([events.facts_of(events.spans[part == number]) for number in range(3)], len(part))
    else:
        splits = split_in_time(events.facts_of(events.spans), shares, *_first_steps(reading, events.calendar))
    train, valid, test = splits
    intervals = int(np.sum(events.spans[:, 3] < events.spans[:, 4]))
    return Graph(
        events.entities,
        events.relations,
        train,
        valid,
        test,
        events.calendar,
        name,
        notes={FROM_INTERVALS: intervals} if intervals else {},
        rows=events.rows,
        reading=reading.changes,
        kinds=events.kinds,
        open_triples=np.unique(events.open_since[:, :TIME], axis=0),
        open_since=events.open_since,
        known_ends=events.ends if len(events.open_since) else events.ends[:0],
        occurrences=events.occurrences,
    )


def split_anew(graph: Graph, reading: Reading) -> Graph:
    """Return the graph with the same facts in other splits."""
    facts, shares = graph.facts[np.lexsort(graph.facts.T)], _shares(reading, HELD_SHARE)
    if reading.split == "random":
        part = _deal(twin_groups(facts, graph.calendar, FROM_INTERVALS in graph.notes), shares)
        splits = _require_all([facts[part == number] for number in range(3)], len(facts))
    elif graph.calendar.is_ordered:
        splits = split_in_time(facts, shares, *_first_steps(reading, graph.calendar))
    else:
        raise TkgError(f"The times of {graph.name} are intervals, which have no order. Use --split random.")
    train, valid, test = splits
    options = {**graph.reading, **reading.changes}
    return replace(graph, train=train, valid=valid, test=test, observed=facts[:0], reading=options)


def _shares(reading: Reading, default: float) -> tuple[float, float]:
    shares = reading.valid_share or default, reading.test_share or default
    require(sum(shares) < 1, "--valid-share and --test-share leave nothing to train on. Lower them.")
    return shares


def _first_steps(reading: Reading, calendar: Calendar) -> list[int | None]:
    dates = reading.valid_from, reading.test_from
    return [None if date is None else step_at(calendar, date, exact=False) for date in dates]


def split_in_time(
    facts: Facts, shares: tuple[float, float], valid_from: int | None = None, test_from: int | None = None
) -> list[Facts]:
    """Return three splits in the order of time.

    A split begins after the period that holds its quantile, as in TGB, unless its first step is given.
    """
    time = facts[:, TIME]
    times = np.unique(time)
    if len(times) < 3:
        raise TooLittleToSplit(
            f"The facts lie in {len(times)} periods, and a split in time needs three. "
            f"Add data, or use a finer --time-column or a shorter --period. A completion model can take --split random."
        )
    valid, test = np.searchsorted(times, np.quantile(time, [1 - sum(shares), 1 - shares[1]]), side="right")
    last = len(times) - 1 if test_from is None else np.searchsorted(times, test_from)
    valid = max(min(valid, last - 1), 1) if valid_from is None else np.searchsorted(times, valid_from)
    test = min(max(test, valid + 1), last) if test_from is None else last
    require(
        0 < valid < test < len(times),
        "--valid-from and --test-from leave a split without facts. Choose dates in order, inside the data.",
    )
    part = np.searchsorted(times[np.array([valid, test])], time, side="right")
    return [facts[part == number] for number in range(3)]


def hold_out_at_random(facts: Facts, calendar: Calendar | IntervalCalendar, share: float) -> tuple[Facts, Facts]:
    """Return the facts that stay, and about `share` of them that are held out, in whole `twin_groups`."""
    groups = twin_groups(facts, calendar)
    is_held = np.random.default_rng(0).permutation(groups.max() + 1)[groups] < share * (groups.max() + 1)
    return facts[~is_held], facts[is_held]


def with_observed_beside_twins(graph: Graph) -> Graph:
    """Move each observed fact into the random splits: to the split of its twins, or else to training."""
    splits = [graph.split(name) for name in SPLITS]
    groups = twin_groups(graph.facts, graph.calendar, FROM_INTERVALS in graph.notes)
    *earlier, observed = np.split(groups, np.cumsum([len(split) for split in splits]))
    part = np.select([np.isin(observed, earlier[2]), np.isin(observed, earlier[1])], [2, 1], 0)
    train, valid, test = (np.vstack([split, graph.observed[part == n]]) for n, split in enumerate(splits))
    return replace(graph, train=train, valid=valid, test=test, observed=graph.observed[:0])


def twin_groups(
    facts: Facts, calendar: Calendar | IntervalCalendar, lasting: bool = False
) -> Int[np.ndarray, " facts"]:
    """Number the groups of twins: facts between the same two entities at the same time, which give each other away.

    If the facts are `lasting` ones, expanded from intervals, those of consecutive periods are twins too.
    """
    first, last = calendar.periods_of(facts[:, TIME]).T
    return _overlapping(facts, first, last + lasting)


def _overlapping(
    rows: Int[np.ndarray, "rows columns"], first: Int[np.ndarray, " rows"], last: Int[np.ndarray, " rows"]
) -> Int[np.ndarray, " rows"]:
    """Give one number to rows that join the same two entities, in either direction, and whose steps overlap."""
    low, high = np.sort(rows[:, [SUBJECT, OBJECT]], axis=1).astype(np.int64).T
    _, pair = np.unique(low * MAX_IDS + high, return_inverse=True)
    # Each pair gets its own stretch of one long time line.
    first, last = (pair * 2 * MAX_TIMES + steps for steps in (first, last))
    order = np.argsort(first)
    begins_group = first[order][1:] > np.maximum.accumulate(last[order])[:-1]
    groups = np.zeros(len(rows), np.int64)
    groups[order[1:]] = np.cumsum(begins_group)
    return groups


def _deal(groups: Int[np.ndarray, " rows"], shares: tuple[float, float]) -> Int[np.ndarray, " rows"]:
    """Return each row's split, from 0 to 2, by a fixed random choice among the groups."""
    count = groups.max() + 1
    valid, test = (max(round(share * count), 1) for share in shares)
    order = np.random.default_rng(0).permutation(count)
    return np.searchsorted([count - valid - test, count - test], order, "right")[groups]


def _require_all(splits: list[Facts], rows: int) -> list[Facts]:
    if not all(map(len, splits)):
        raise TooLittleToSplit(
            f"{rows:,} rows are too few for three splits, since all facts between two entities at one time stay "
            f"together. Add data, or use a shorter --period."
        )
    return splits
