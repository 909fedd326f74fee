"""From events to a graph with three splits."""

from dataclasses import replace

import numpy as np
from jaxtyping import Int

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.reading import Reading
from tkg_jax.data.calendar import Calendar
from tkg_jax.data.graph import TIME, Facts, Graph, distinct_rows
from tkg_jax.data.tables.events import Events
from tkg_jax.data.tables.layouts import USUAL, Layout
from tkg_jax.data.tables.periods import step_at


class TooLittleToSplit(TkgError):
    """The events were read, and can still be inspected."""


def split_events(events: Events, name: str) -> Graph:
    reading, shares = events.reading, _shares(events.reading, events.layout)
    if reading.split == "random":
        splits = _split_at_random(events, shares)
    else:
        splits = split_in_time(events.facts_of(events.spans), shares, *_first_steps(reading, events.calendar))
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
        kinds=events.kinds,
        open_triples=events.open_triples,
    )


def split_anew(graph: Graph, reading: Reading) -> Graph:
    """The same facts in other splits. Repeated rows are kept, and stay together."""
    facts, shares = graph.facts[np.lexsort(graph.facts.T)], _shares(reading, USUAL)
    if reading.split == "random":
        part = _deal(facts, shares)
        splits = _require_all([facts[part == number] for number in range(3)], len(facts))
    elif isinstance(graph.calendar, Calendar):
        splits = split_in_time(facts, shares, *_first_steps(reading, graph.calendar))
    else:
        raise TkgError(f"The times of {graph.name} are intervals, which have no order. Use --split random.")
    train, valid, test = splits
    options = {**graph.reading, **reading.changes}
    return replace(graph, train=train, valid=valid, test=test, observed=facts[:0], reading=options)


def _shares(reading: Reading, layout: Layout) -> tuple[float, float]:
    shares = reading.valid_share or layout.held_share, reading.test_share or layout.held_share
    require(sum(shares) < 1, "--valid-share and --test-share leave nothing to train on. Lower them.")
    return shares


def _first_steps(reading: Reading, calendar: Calendar) -> list[int | None]:
    dates = reading.valid_from, reading.test_from
    return [None if date is None else step_at(calendar, date, exact=False) for date in dates]


def split_in_time(
    facts: Facts, shares: tuple[float, float], valid_from: int | None = None, test_from: int | None = None
) -> list[Facts]:
    """A split begins after the period that holds its quantile, as in TGB, unless its first step is given."""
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


def _split_at_random(events: Events, shares: tuple[float, float]) -> list[Facts]:
    """Rows are dealt out before they are expanded or mirrored, or a test fact's twin would be trained on."""
    spans = events.spans
    pairs = np.sort(spans[:, [0, 2]], axis=1) if events.reading.mirror else spans[:, [0, 2]]
    part = _deal(np.column_stack([pairs, spans[:, [1, 3, 4]]]), shares)
    splits = [events.facts_of(spans[part == number]) for number in range(3)]
    # Where intervals overlap, a fact stays in the first split that has it.
    is_first = np.zeros(sum(map(len, splits)), bool)
    is_first[distinct_rows(np.vstack(splits))] = True
    firsts = np.split(is_first, np.cumsum([len(split) for split in splits[:2]]))
    return _require_all([split[first] for split, first in zip(splits, firsts, strict=True)], len(spans))


def _deal(rows: Int[np.ndarray, "rows columns"], shares: tuple[float, float]) -> Int[np.ndarray, " rows"]:
    """Each row's split, from 0 to 2, by a fixed random choice. Equal rows get the same."""
    _, row = np.unique(rows, axis=0, return_inverse=True)
    count = row.max() + 1
    valid, test = (max(round(share * count), 1) for share in shares)
    order = np.random.default_rng(0).permutation(count)
    return np.searchsorted([count - valid - test, count - test], order, "right")[row]


def _require_all(splits: list[Facts], rows: int) -> list[Facts]:
    if not all(map(len, splits)):
        raise TooLittleToSplit(f"{rows} rows are too few for three splits. Add data.")
    return splits
