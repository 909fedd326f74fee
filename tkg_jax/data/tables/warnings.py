"""Warnings about tables that were read as written, but may hold a slip."""

import re
import shlex
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from tkg_jax._util.errors import counted
from tkg_jax._util.reading import ROLES, Reading
from tkg_jax.data.graph import Graph
from tkg_jax.data.outliers import find_outlier
from tkg_jax.data.spelling import plain_spelling
from tkg_jax.data.tables.account import warnings_about_rows
from tkg_jax.data.tables.columns import FactTable, label_of, listed_in
from tkg_jax.data.tables.dates import MONTH, PRECISIONS, STEP, YEAR
from tkg_jax.data.tables.facts import TableFacts
from tkg_jax.data.tables.layouts import normalised
from tkg_jax.data.tables.names import is_marker
from tkg_jax.data.tables.periods import end_of
from tkg_jax.data.tables.times import DatedTable

_ABOUT_TIME = re.compile(r"\b(date|time|day|week|month|start|when)|(date|time|day|month)\b")
_PADDED = re.compile(r"0*(\d+?)(?:\.0+)?")
_SHOWN = 5
_MANY_STEPS, _STEPS_PER_TIME = 10_000, 100
"""Step numbers look like seconds if they span this many steps, and this many for each time that occurs."""


def warnings_about(events: TableFacts, joining: Graph | None = None) -> Iterator[str]:
    """Yield all warnings about tables that were read, alone or for `joining` a graph."""
    tables, reading = [part.table for part in events.tables], events.reading
    yield from warnings_about_rows(label_of(tables), events.rows, reading)
    yield from next(filter(None, (list(_warnings_about_columns(part, reading)) for part in events.tables)), [])
    yield from warnings_about_times(events)
    for part in "entities", "relations":
        known = getattr(joining, part, ())
        yield from _warnings_about_names(getattr(events, part), known, reading, partial(_place_of_name, tables))


def _place_of_name(tables: Sequence[FactTable], name: str) -> str:
    rows = ((table.cells, (table.cells.frame[list(ROLES[:3])] == name).any(axis=1)) for table in tables)
    return next(cells.place(has_name.idxmax()) for cells, has_name in rows if has_name.any())


def _warnings_about_columns(dated: DatedTable, reading: Reading) -> Iterator[str]:
    """Yield warnings about unused columns that may hold the relation or a finer time, and about sparse steps."""
    header, label, (value, precision) = dated.table.header, dated.table.cells.path, dated.known_times
    if "relation" not in header.positions and not reading.implied_relation and header.unused:
        yield (
            f"{label} has no relation column, so every fact has the relation {header.layout.implied_relation!r}. "
            f"If one of {header.unused[:8]} holds it, name it with --relation-column; else give --implied-relation."
        )
    if not len(value):
        return
    finer = [name for name in header.unused if _ABOUT_TIME.search(normalised(name))]
    is_unchosen = "time" in header.positions and reading.time_column is None and reading.period is None
    if finer and is_unchosen and precision.min() in (MONTH, YEAR):
        taken = header.names[header.positions["time"]]
        yield (
            f"{label}: the times are whole {PRECISIONS[precision.min()]}s, from the column {taken!r}, "
            f"and {' or '.join(map(repr, finer))} may be finer. Choose with --time-column."
        )
    are_steps = precision.min() == STEP
    span = int(np.ptp(value)) + 1
    is_sparse = span > max(_MANY_STEPS, _STEPS_PER_TIME * len(value))
    if are_steps and is_sparse and not (reading.date_format or reading.period):
        yield (
            f"{label}: {counted(len(dated.table.cells.frame), 'fact')} lie in {span:,} steps. If the times count "
            f"seconds, add --date-format seconds and a --period; else --date-format step."
        )


def warnings_about_times(events: TableFacts) -> Iterator[str]:
    """Yield a warning if some times lie far from the rest."""
    calendar = events.calendar
    steps = np.vstack([part.steps(calendar) for part in events.tables])
    times = steps.ravel() if any(len(part.columns) == 2 for part in events.tables) else steps[:, 0]
    times = times[times >= 0]
    if found := find_outlier(times, calendar):
        outlier, rest = found
        first, last = calendar.label(rest[0]), calendar.label(rest[-1])
        bounds = [f"--first-date={first}"] if times.min() < rest[0] else []
        if times.max() > rest[-1]:
            bounds.append(f"--last-date={end_of(rest[-1], calendar)}")
        start, end = np.where(steps[:, 0] < 0, steps[:, 1], steps[:, 0]), steps[:, 1]
        outside = int(np.sum((start > rest[-1]) | ((end >= 0) & (end < rest[0]))))
        yield (
            f"{events.place_of(outlier)} lies far from the other times, {first} to {last}, and stretches them "
            f"to {np.ptp(times) + 1:,} periods. If it is a slip, correct it, or drop {counted(outside, 'row')} "
            f"with {' '.join(bounds)}."
        )


def _warnings_about_names(
    names: Sequence[str], known: Sequence[str], reading: Reading, place_of: Callable[[str], str]
) -> Iterator[str]:
    """Yield warnings about rare markers for a blank, and about names that look alike.

    `known` are the names of the run that these are about to join. `place_of` returns a name's file and line.
    """
    accepted = reading.texts_of("as_name")
    if markers := [name for name in names if is_marker(name) and name not in accepted][:_SHOWN]:
        flags = dict.fromkeys(f"--missing={shlex.quote(part)}" for name in markers for part in listed_in(name))
        yield (
            f"{place_of(markers[0])}: {', '.join(map(repr, markers))} may mark a missing value, but count as names. "
            f"To make them blanks, add {' '.join(flags)}."
        )
    yield from warnings_about_spellings(names, known, place_of)


def warnings_about_spellings(
    names: Sequence[str], known: Sequence[str], place_of: Callable[[str], str]
) -> Iterator[str]:
    """Yield warnings about names that differ only in case, in a full stop or in zeros."""
    stripped = ". A spreadsheet strips leading zeros: if one has saved this file, use the file as it was published"
    for key, difference, remedy in [
        (_plainly, "case, character width or a full stop", ": spell them alike if they are the same"),
        (_as_number, "zeros", stripped),
    ]:
        first = {key(name): name for name in known}
        if pairs := [(other, name) for name in names if (other := first.setdefault(key(name), name)) != name]:
            yield (
                f"{place_of(pairs[0][1])}: {len(pairs):,} of the names differ from another only in {difference}, "
                f"such as {pairs[0][0]!r} and {pairs[0][1]!r}. They stay apart{remedy}."
            )


def _plainly(name: str) -> str:
    return unicodedata.normalize("NFKC", plain_spelling(name)).casefold().rstrip(".")


def _as_number(name: str) -> str:
    return match[1] if (match := _PADDED.fullmatch(name)) else name
