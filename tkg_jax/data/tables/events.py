"""From tables to facts, with an account of every row."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.reading import NOBODY, ROLES, Reading
from tkg_jax.data.calendar import Calendar
from tkg_jax.data.cells import Cells
from tkg_jax.data.graph import Facts, Graph, distinct_rows, orient
from tkg_jax.data.tables import account
from tkg_jax.data.tables.columns import Table, require_names
from tkg_jax.data.tables.doubts import doubts_about_columns, doubts_about_times
from tkg_jax.data.tables.formats import TableData, TableReader
from tkg_jax.data.tables.layouts import Layout
from tkg_jax.data.tables.periods import Period, parse_period
from tkg_jax.data.tables.suspects import doubts_about_names
from tkg_jax.data.tables.times import Dated, choose_calendar, place_of

MAX_EXPANDED = 50_000_000
"""The limit on the facts that intervals become."""

Spans = Int[np.ndarray, "rows 5"]
"""Rows of (subject, relation, object, first step, last step). A point is a span of one step."""

_TAG = re.compile(r"#[a-z]\w*(?: ?\+\w+)*", re.IGNORECASE)
"""As in the row that the Humanitarian Exchange Language puts below a header: `#date+start`."""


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
    doubts: list[str]
    """What the user is to be warned of."""
    place_of: Callable[[int], str]
    """The file, line and text of a time in the given step."""

    def facts_of(self, spans: Spans) -> Facts:
        """A fact for each step of each span, in the order of time."""
        lengths = spans[:, 4] - spans[:, 3] + 1
        if lengths.max(initial=1) == 1 and not self.reading.mirror:
            return spans[:, :4]  # Points are in order already.
        facts = np.repeat(spans[:, :4], lengths, axis=0)
        facts[:, 3] += np.arange(len(facts)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        facts = np.vstack([facts, orient(facts, "subject")]) if self.reading.mirror else facts
        return facts[distinct_rows(facts[:, [3, 0, 1, 2]])]


def read_events(data: Sequence[TableData], reading: Reading, joining: Graph | None = None) -> Events:
    """Read tables as one. Events that are `joining` a graph take its calendar, and may be none at all."""
    calendar = joining.calendar if joining and isinstance(joining.calendar, Calendar) else None
    period = None if reading.period is None else parse_period(str(reading.period))
    unit = (calendar or period or Period("day")).unit
    reader = TableReader(reading, clock=unit == "minute")
    date_format = "step" if unit == "step" else reading.date_format
    dropped: Counter[str] = Counter()
    filled = [_filled(table, reading, dropped) for part in data for table in reader.read(part)]
    dated = [Dated.of(table, date_format).in_range(reading, calendar, dropped) for table in filled]
    tables = [part.table for part in dated]
    label = ", ".join(str(table.cells.path) for table in tables[:3]) + " and more" * (len(tables) > 3)
    if calendar is None:
        # Without any time, no row is kept, and any calendar will do.
        calendar = choose_calendar(dated, period) if any(len(part.known.value) for part in dated) else Calendar()

    entities, relations = _names(label, tables, "entities"), _names(label, tables, "relations")
    ids = [_ids(tables, role, names) for role, names in zip(ROLES, (entities, relations, entities), strict=False)]
    steps = np.vstack([part.steps(calendar) for part in dated])
    spans = _merged(_closed(np.column_stack([*ids, steps]), dropped), dropped)
    rows = {"read": len(spans) + dropped.total(), "kept": len(spans), "dropped": dict(sorted((+dropped).items()))}
    if not (len(spans) or joining):
        remedy = account.remedy_for(+dropped, reading)
        raise TkgError(f"{label} holds no complete fact. {account.describe_rows(rows)}. {remedy}")

    points = [steps[:, 0], steps[:, 1]] if any(len(part.columns) == 2 for part in dated) else [steps[:, 0]]
    strays = list(doubts_about_times(dated, np.concatenate([times[times >= 0] for times in points]), calendar))
    expanded = np.sum(spans[:, 4] - spans[:, 3], dtype=np.int64)
    require(
        expanded <= MAX_EXPANDED,
        f"The intervals of {label} cover {expanded:,} periods, past the limit of {MAX_EXPANDED:,}. "
        + " ".join(["Use a longer --period, or fewer dates.", *strays]),
    )
    place_of_name = partial(_place_of_name, tables)
    doubts = [
        *account.doubts_about_rows(label, rows, reading),
        *next(filter(None, (list(doubts_about_columns(part, reading)) for part in dated)), []),
        *strays,
        *doubts_about_names(entities.tolist(), joining.entities if joining else (), place_of_name),
        *doubts_about_names(relations.tolist(), joining.relations if joining else (), place_of_name),
    ]
    names, locate = (tuple(entities), tuple(relations)), partial(place_of, tables=dated, calendar=calendar)
    return Events(*names, spans, calendar, tables[0].header.layout, reading, rows, doubts, locate)


def _filled(table: Table, reading: Reading, dropped: Counter[str]) -> Table:
    """The rows that name both actors and the relation."""
    dropped[account.HEADER] += table.repeated_headers
    dropped[account.ABOVE] += table.header.facts_above
    if reading.keep_one_sided:
        table = _with_nobody(table)
    frame = table.cells.frame
    reasons = {account.TAGS: _holds_tags(table)} | {
        f"blank {role}": (frame[role] == "").to_numpy() for role in ROLES[:3]
    }
    keep = np.ones(len(frame), bool)
    for reason, applies in reasons.items():
        dropped[reason] += int(np.sum(keep & applies))
        keep &= ~applies
    return table.keeping(keep)


def _holds_tags(table: Table) -> Bool[np.ndarray, " rows"]:
    """A name may begin with `#`, but no time is a tag."""
    frame = table.cells.frame
    tags = [frame[role].isin(list(filter(_TAG.fullmatch, frame[role].cat.categories))) for role in frame.columns[3:]]
    return np.logical_or.reduce(tags)


def _with_nobody(table: Table) -> Table:
    frame = table.cells.frame.copy()
    is_one_sided = (frame["subject"] == "") != (frame["object"] == "")
    for role in "subject", "object":
        names = frame[role] if NOBODY in frame[role].cat.categories else frame[role].cat.add_categories([NOBODY])
        frame[role] = names.mask(is_one_sided & (names == ""), NOBODY)
    return table._replace(cells=Cells(table.cells.path, frame, table.cells.unit))


def _names(label: str, tables: Sequence[Table], kind: str) -> pd.Index:
    roles = ("subject", "object") if kind == "entities" else ("relation",)
    names = set().union(*(table.cells.frame[role].unique() for table in tables for role in roles))
    require_names(label, kind, len(names))
    return pd.Index(sorted(names), dtype=object)


def _place_of_name(tables: Sequence[Table], name: str) -> str:
    rows = ((table.cells, (table.cells.frame[list(ROLES[:3])] == name).any(axis=1)) for table in tables)
    return next(cells.place(has_name.idxmax()) for cells, has_name in rows if has_name.any())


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


def _merged(spans: Spans, dropped: Counter[str]) -> Spans:
    subject, relation, object_, start, end = spans.T
    # Points all have the length 0, which leaves the sort's key short.
    distinct = distinct_rows(np.stack([start, end - start, subject, relation, object_]).T)
    dropped[account.REPEATED] = len(spans) - len(distinct)
    return spans[distinct]
