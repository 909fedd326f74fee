"""Turning rows with names and times into facts with ids and steps."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from tkg_jax._util.reading import KIND_ROLES, Reading
from tkg_jax.data.calendar import Calendar
from tkg_jax.data.graph import Facts, distinct_rows, orient
from tkg_jax.data.index import pack, unpack
from tkg_jax.data.occurrences import Occurrences
from tkg_jax.data.tables import account
from tkg_jax.data.tables.columns import FactTable, label_of, require_names
from tkg_jax.data.tables.counts import count_occurrences
from tkg_jax.data.tables.times import DatedTable, DateRange

MAX_EXPANDED = 50_000_000
"""The most facts that intervals may add."""
Spans = Int[np.ndarray, "rows 5"]
"""Rows of (subject, relation, object, first step, last step). A point is a span of one step."""
Names = tuple[str, ...]
Ids = Int[np.ndarray, " rows"]


@dataclass(frozen=True)
class TableFacts:
    """The facts that some tables hold, before they are split or join a graph."""

    entities: tuple[str, ...]
    kinds: tuple[str, ...]
    relations: tuple[str, ...]
    spans: Spans
    """The distinct rows, sorted so that their order in the tables makes no difference."""
    intervals: Spans
    """The rows that have a start and an end, with -1 where either is blank. With `mirror`, also their reverses."""
    occurrences: Occurrences
    tables: Sequence[DatedTable]
    """The tables that were read, with the rows that were kept."""
    calendar: Calendar
    reading: Reading
    rows: dict[str, Any]
    """The number of rows `read`, `kept`, and `dropped` by reason."""

    @property
    def open_since(self) -> Facts:
        """The first fact of each interval without an end."""
        return self.intervals[self.intervals[:, 4] < 0, :4]

    @property
    def ends(self) -> Facts:
        """The last fact of each interval with an end."""
        return self.intervals[self.intervals[:, 4] >= 0][:, [0, 1, 2, 4]]

    def facts_of(self, spans: Spans) -> Facts:
        """Return a fact for each step of each span, in the order of time."""
        lengths = spans[:, 4] - spans[:, 3] + 1
        if lengths.max(initial=1) == 1 and not self.reading.mirror:
            return spans[:, :4]  # Points are in order already.
        facts = np.repeat(spans[:, :4], lengths, axis=0)
        facts[:, 3] += np.arange(len(facts)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        facts = np.vstack([facts, orient(facts, "subject")]) if self.reading.mirror else facts
        return facts[distinct_rows(facts[:, [3, 0, 1, 2]])]

    def date_ranges(self) -> list[DateRange]:
        """Return the dates that each table with rows covers."""
        filled = (table for table in self.tables if len(table.known_times.value))
        return [table.date_range(self.reading, self.calendar, self.spans[:, 4].max()) for table in filled]

    def place_of(self, step: int) -> str:
        """Return the file, the line and the text of the first time that lies in this step."""
        for dated in self.tables:
            for row, side in np.argwhere(dated.steps(self.calendar) == step)[:1]:
                cells, column = dated.table.cells, dated.columns[-side]
                return f"{cells.place(cells.frame.index[row])}: {column.texts[column.codes[row]]!r}"
        raise ValueError(f"No row lies in step {step}.")


def facts_in(
    dated: Sequence[DatedTable], calendar: Calendar, reading: Reading, dropped: Counter[str], history_end: int
) -> TableFacts:
    """Turn the tables' rows into ids and steps, and merge the repeated ones. `dropped` counts the rows lost so far."""
    tables = [part.table for part in dated]
    steps = np.vstack([part.steps(calendar) for part in dated])
    entities, kinds, subject, object_ = _number_entities(tables)
    relations, (relation,) = _number_texts(tables, "relations", ["relation"])
    spans = np.column_stack([subject, relation, object_, steps])
    intervals = _intervals(dated, spans, reading)
    every_row = _closed(spans, history_end)
    spans = _merged(every_row, dropped)
    occurrences = count_occurrences(dated, every_row, calendar, reading, dropped)
    rows = {"read": len(spans) + dropped.total(), "kept": len(spans), "dropped": dict(sorted((+dropped).items()))}
    return TableFacts(entities, kinds, relations, spans, intervals, occurrences, dated, calendar, reading, rows)


def _intervals(dated: Sequence[DatedTable], spans: Spans, reading: Reading) -> Spans:
    sizes = [len(part.table.cells.frame) for part in dated]
    rows = spans[np.repeat([len(part.columns) == 2 for part in dated], sizes)]
    rows = np.vstack([rows, rows[:, [2, 1, 0, 3, 4]]]) if reading.mirror else rows
    return rows[distinct_rows(rows + 1)]


def _closed(spans: Spans, history_end: int) -> Spans:
    """Fill in unknown starts and ends, in place.

    Without a start, a fact is known only at its end. Without an end, it holds until the data or the history ends.
    """
    start, end = spans[:, 3], spans[:, 4]
    np.copyto(start, end, where=start < 0)
    end[end < 0] = spans[:, 3:].max(initial=history_end)
    return spans


def _merged(spans: Spans, dropped: Counter[str]) -> Spans:
    """Return the distinct spans, and count the repeated ones in `dropped`."""
    subject, relation, object_, start, end = spans.T
    # Points all have the length 0, which leaves the sort's key short.
    distinct = distinct_rows(np.stack([start, end - start, subject, relation, object_]).T)
    dropped[account.REPEATED] = len(spans) - len(distinct)
    return spans[distinct]


def _number_entities(tables: Sequence[FactTable]) -> tuple[Names, Names, Ids, Ids]:
    """Return the entities' names and kinds, sorted by kind and name, and the ids of each row's subject and object."""
    names, (subject, object_) = _number_texts(tables, "entities", ["subject", "object"])
    if "subject_kind" not in tables[0].cells.frame:
        return names, (), subject, object_
    kinds, kind_ids = _number_texts(tables, "kinds", KIND_ROLES)
    ids, pairs = pd.factorize(pack(np.concatenate(kind_ids), np.concatenate([subject, object_])), sort=True)
    require_names(label_of(tables), "entities", len(pairs))
    subject, object_ = np.split(ids.astype(np.int32), 2)
    kind, name = unpack(pairs)
    return tuple(names[i] for i in name), tuple(kinds[i] for i in kind), subject, object_


def _number_texts(tables: Sequence[FactTable], what: str, roles: Sequence[str]) -> tuple[Names, list[Ids]]:
    """Return the sorted texts of these columns, and for each column the position of each row's text among them."""
    texts = set().union(*(table.cells.frame[role].unique() for table in tables for role in roles))
    require_names(label_of(tables), what, len(texts))
    names = pd.Index(sorted(texts), dtype=object)

    def ids(column: pd.Series) -> Ids:
        return names.get_indexer(column.cat.categories).astype(np.int32)[column.cat.codes]

    return tuple(names), [np.concatenate([ids(table.cells.frame[role]) for table in tables]) for role in roles]
