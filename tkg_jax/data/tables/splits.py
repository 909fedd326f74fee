"""From events to a graph with three splits."""

import numpy as np

from tkg_jax.data.graph import TIME, Facts, Graph, distinct_rows
from tkg_jax.data.tables.events import Events
from tkg_jax.data.tables.periods import step_at
from tkg_jax.errors import TkgError, require


class TooLittleToSplit(TkgError):
    """The events were read, and can still be inspected."""


def split_events(events: Events, name: str) -> Graph:
    reading = events.reading
    shares = reading.valid_share or events.layout.held_share, reading.test_share or events.layout.held_share
    require(sum(shares) < 1, "--valid-share and --test-share leave nothing to train on. Lower them.")
    if reading.split == "random":
        splits = _split_at_random(events, shares)
    else:
        facts, dates = events.facts_of(events.spans), (reading.valid_from, reading.test_from)
        valid, test = (None if date is None else step_at(events.calendar, date, exact=False) for date in dates)
        splits = split_in_time(facts, shares, valid, test)
    train, valid_facts, test_facts = splits
    return Graph(
        events.entities,
        events.relations,
        train,
        valid_facts,
        test_facts,
        events.calendar,
        name,
        rows=events.rows,
        reading=reading.changes,
    )


def split_in_time(
    facts: Facts, shares: tuple[float, float], valid_from: int | None = None, test_from: int | None = None
) -> list[Facts]:
    """A split begins after the period that holds its quantile, as in TGB, unless its first step is given."""
    time = facts[:, TIME]
    times = np.unique(time)
    if len(times) < 3:
        raise TooLittleToSplit(
            f"The facts lie in {len(times)} periods, and a split in time needs three. "
            f"Add data, or use a shorter --period or --split random."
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


def _split_at_random(events: Events, shares: tuple[float, float]) -> list[Facts]:
    """Rows are dealt out before they are expanded or mirrored, or a test fact's twin would be trained on."""
    spans = events.spans
    pairs = np.sort(spans[:, [0, 2]], axis=1) if events.reading.mirror else spans[:, [0, 2]]
    _, row = np.unique(np.column_stack([pairs, spans[:, [1, 3, 4]]]), axis=0, return_inverse=True)
    count = row.max() + 1
    valid, test = (max(round(share * count), 1) for share in shares)
    part = np.searchsorted([count - valid - test, count - test], np.random.default_rng(0).permutation(count), "right")
    splits = [events.facts_of(spans[part[row] == number]) for number in range(3)]
    # Where intervals overlap, a fact stays in the first split that has it.
    is_first = np.zeros(sum(map(len, splits)), bool)
    is_first[distinct_rows(np.vstack(splits))] = True
    firsts = np.split(is_first, np.cumsum([len(split) for split in splits[:2]]))
    splits = [split[first] for split, first in zip(splits, firsts, strict=True)]
    if not all(map(len, splits)):
        raise TooLittleToSplit(f"{count} different rows are too few for three splits. Add data.")
    return splits
