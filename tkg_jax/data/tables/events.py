"""From tables to facts, with an account of every row."""

import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from tkg_jax.data.calendar import Calendar
from tkg_jax.data.cells import Cells
from tkg_jax.data.graph import MAX_IDS, Facts, distinct_rows, orient
from tkg_jax.data.tables.dates import DAY, PRECISIONS, UNKNOWN, BadDate, Moments, at_nearest_midnight, parse_times
from tkg_jax.data.tables.formats import Table, TableData, TableReader
from tkg_jax.data.tables.layouts import Layout
from tkg_jax.data.tables.periods import Period, calendar_from, parse_period, steps_of
from tkg_jax.errors import TkgWarning, require
from tkg_jax.reading import ROLES, Reading

MAX_EXPANDED = 50_000_000
"""The limit on the facts that intervals become."""

Spans = Int[np.ndarray, "rows 5"]
"""Rows of (subject, relation, object, first step, last step). A point is a span of one step."""


@dataclass(frozen=True)
class Events:
    """A graph that has not been split."""

    entities: tuple[str, ...]
    relations: tuple[str, ...]
    spans: Spans
    """Distinct and sorted, so that the order of the rows makes no difference."""
    calendar: Calendar
    layout: Layout
    reading: Reading
    rows: dict[str, Any]
    """`read`, `kept`, and `dropped` by reason."""

    def facts_of(self, spans: Spans) -> Facts:
        """A fact for each step of each span, in the order of time."""
        lengths = spans[:, 4] - spans[:, 3] + 1
        facts = np.repeat(spans[:, :4], lengths, axis=0)
        facts[:, 3] += np.arange(len(facts)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        facts = np.vstack([facts, orient(facts, "subject")]) if self.reading.mirror else facts
        return facts[distinct_rows(facts[:, [3, 0, 1, 2]])]


def read_events(data: Sequence[TableData], reading: Reading, calendar: Calendar | None = None) -> Events:
    """Read tables as one, onto a calendar of their own unless one is given."""
    period = None if reading.period is None else parse_period(str(reading.period))
    unit = (calendar or period or Period("day")).unit
    dropped: Counter[str] = Counter()
    tables = [_filled(t, dropped) for part in data for t in TableReader(reading, clock=unit == "minute").read(part)]
    read = dropped.total() + sum(len(table.cells.frame) for table in tables)
    date_format = "step" if unit == "step" else reading.date_format
    columns = [[_TimeColumn(table, role, date_format) for role in table.cells.frame.columns[3:]] for table in tables]
    label = ", ".join(str(table.cells.path) for table in tables[:3])
    reasons = "".join(f", {count:,} with a {reason}" for reason, count in (+dropped).items() if "blank" in reason)
    nothing = f"{label} holds no complete fact: it has {read:,} rows{reasons}. Check the columns."
    require(any(column.known.any() for table in columns for column in table), nothing)
    calendar = calendar or _choose_calendar(columns, period)

    entities, relations = _names(tables, "subject", "object"), _names(tables, "relation")
    times = np.vstack(
        [np.column_stack([table[i].steps(calendar, len(table) == 1) for i in (0, -1)]) for table in columns]
    )
    ids = [_ids(tables, role, names) for role, names in zip(ROLES, (entities, relations, entities), strict=False)]
    spans = _closed(np.column_stack([*ids, times]).astype(np.int32), dropped)
    require(len(spans), nothing)
    distinct = distinct_rows(spans[:, [3, 4, 0, 1, 2]])
    dropped["repeats a fact within its period"] = len(spans) - len(distinct)
    spans = spans[distinct]
    expanded = np.sum(spans[:, 4] - spans[:, 3], dtype=np.int64)
    require(
        expanded <= MAX_EXPANDED,
        f"The intervals cover {expanded:,} periods, past the limit of {MAX_EXPANDED:,}. Use a longer --period.",
    )
    rows = {"read": read, "kept": len(spans), "dropped": dict(sorted((+dropped).items()))}
    return Events(tuple(entities), tuple(relations), spans, calendar, tables[0].layout, reading, rows)


def _filled(table: Table, dropped: Counter[str]) -> Table:
    blank = table.cells.frame == ""
    keep = ~blank.all(axis=1).to_numpy()
    dropped["repeats the header"] += table.repeated_headers
    for role in ROLES[:3]:
        dropped[f"blank {role}"] += int(np.sum(keep & blank[role]))
        keep = keep & ~blank[role].to_numpy()
    return table._replace(cells=Cells(table.cells.path, table.cells.frame[keep], table.cells.unit))


@contextmanager
def blaming(cells: Cells, role: str) -> Iterator[None]:
    """Turn a bad date into an error that names its first line."""
    try:
        yield
    except BadDate as error:
        line = cells.frame.index[cells.frame[role] == error.text][0]
        raise cells.error(line, str(error), "Correct it, or say how to read it with --date-format") from None


class _TimeColumn:
    def __init__(self, table: Table, role: str, date_format: str | None) -> None:
        self._cells, self._role = table.cells, role
        self._codes, texts = pd.factorize(table.cells.frame[role])
        self._texts = texts.tolist()
        with blaming(self._cells, role):
            moments = parse_times(self._texts, date_format, month_first=table.layout.month_first)
        self.moments: Moments = at_nearest_midnight(moments) if table.layout.local_midnights else moments
        self.known = self.moments.value != UNKNOWN

    def steps(self, calendar: Calendar, exact: bool) -> Int[np.ndarray, " rows"]:
        with blaming(self._cells, self._role):
            return steps_of(self._texts, self.moments, calendar, exact=exact)[self._codes]


def _choose_calendar(columns: list[list[_TimeColumn]], period: Period | None) -> Calendar:
    value, precision = np.hstack([np.array(column.moments)[:, column.known] for table in columns for column in table])
    # Intervals mix years with days as a matter of course. Among points, a lone year is more likely a mistake.
    own = precision.max() if any(len(table) == 2 for table in columns) else precision.min()
    own_period = Period(PRECISIONS[max(own, DAY)])  # type: ignore[arg-type]
    require(
        period is None or own_period.unit != "step" or period.unit == "step",
        "These times are step numbers, so --period must be a number of steps. If they are dates, give --date-format.",
    )
    return calendar_from(
        int(value[(precision == len(PRECISIONS) - 1) == (own_period.unit == "step")].min()), period or own_period
    )


def _names(tables: Sequence[Table], *roles: str) -> pd.Index:
    names = set().union(*(table.cells.frame[role].unique() for table in tables for role in roles))
    require(len(names) <= MAX_IDS, f"There are over {MAX_IDS:,} different {roles[0]}s, the limit. Check the columns.")
    ordered = sorted(names)
    _warn_of_lookalikes(ordered)
    return pd.Index(ordered, dtype=object)


def _warn_of_lookalikes(names: Sequence[str]) -> None:
    """They may be two things or a slip, and only the user knows."""
    first: dict[str, str] = {}
    keys = (" ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".") for name in names)
    pairs = [(first[key], name) for key, name in zip(keys, names, strict=True) if first.setdefault(key, name) != name]
    if pairs:
        warnings.warn(
            f"{len(pairs):,} of the names differ from another only in case, spacing or a full stop, such as "
            f"{pairs[0][0]!r} and {pairs[0][1]!r}. They stay apart: spell them alike if they are the same.",
            TkgWarning,
            stacklevel=1,
        )


def _ids(tables: Sequence[Table], role: str, names: pd.Index) -> Int[np.ndarray, " rows"]:
    columns = (table.cells.frame[role].cat for table in tables)
    return np.concatenate([names.get_indexer(column.categories).astype(np.int32)[column.codes] for column in columns])


def _closed(spans: Spans, dropped: Counter[str]) -> Spans:
    """Without a start, a fact is known only at its end. Without an end, it holds until the data ends."""
    start, end = spans[:, 3].copy(), spans[:, 4].copy()
    undated, reversed_ = (start < 0) & (end < 0), (start > end) & (end >= 0)
    dropped["blank time"], dropped["ends before it starts"] = int(undated.sum()), int(reversed_.sum())
    keep = ~(undated | reversed_)
    spans[:, 3], spans[:, 4] = np.where(start < 0, end, start), np.where(end < 0, spans[keep, 3:].max(initial=0), end)
    return spans[keep]
