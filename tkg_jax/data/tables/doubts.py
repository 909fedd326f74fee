"""Signs that a table was read otherwise than its owner meant. Each is the text of a warning."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int

from tkg_jax._util.reading import ROLES, Reading
from tkg_jax.data.calendar import Calendar
from tkg_jax.data.strays import find_stray
from tkg_jax.data.tables.columns import Table
from tkg_jax.data.tables.dates import MONTH, PRECISIONS, STEP, YEAR, BadDate, parse_times
from tkg_jax.data.tables.layouts import normal
from tkg_jax.data.tables.periods import end_of
from tkg_jax.data.tables.suspects import SERIAL_DAYS
from tkg_jax.data.tables.times import Dated, place_of

_ABOUT_TIME = re.compile(r"\b(date|time|day|week|month|start|when)|(date|time|day|month)\b")


def doubts_about_columns(dated: Dated, reading: Reading) -> Iterator[str]:
    header, label, (value, precision) = dated.table.header, dated.table.cells.path, dated.known
    if any(map(str.isdecimal, reading.columns.values())) and _has_fact_for_header(dated.table):
        yield f"{label}: the header {str(header.names)[:200]} looks like a fact. If it is one, add --no-header."
    if "relation" not in header.positions and not reading.implied_relation and header.unused:
        yield (
            f"{label} has no relation column, so every fact has the relation {header.layout.implied_relation!r}. "
            f"If one of {header.unused[:8]} holds it, name it with --relation-column; else give --implied-relation."
        )
    if not len(value):
        return
    if header.layout.month_first and not reading.date_format:
        yield from _doubts_about_order(dated)
    finer = [name for name in header.unused if _ABOUT_TIME.search(normal(name))]
    is_unchosen = "time" in header.positions and reading.time_column is None and reading.period is None
    if finer and is_unchosen and precision.min() in (MONTH, YEAR):
        taken = header.names[header.positions["time"]]
        yield (
            f"{label}: the times are whole {PRECISIONS[precision.min()]}s, from the column {taken!r}, "
            f"and {' or '.join(map(repr, finer))} may be finer. Choose with --time-column, "
            f"after joining any parts of a date into one column."
        )
    are_steps = precision.min() == STEP
    if are_steps and not reading.date_format and int(value.min()) in SERIAL_DAYS and int(value.max()) in SERIAL_DAYS:
        yield (
            f"{label}: times such as {value[0]} are read as steps, but look like the day numbers that a spreadsheet "
            f"saves for dates. Choose with --date-format excel or --date-format step."
        )


def _has_fact_for_header(table: Table) -> bool:
    """A column's name hardly occurs in the column itself."""
    names = {role: table.header.names[position].strip() for role, position in table.header.positions.items()}
    return any((table.cells.frame[role] == name).any() for role in ROLES[:3] if (name := names.get(role)))


def _doubts_about_order(dated: Dated) -> Iterator[str]:
    """ICEWS writes `3/2/2017` for March. Another spelling shows that a program has saved the file, in its own order."""
    try:
        parse_times(dated.columns[0].texts)
    except BadDate as tie:
        if not re.fullmatch(r"[1-9]\d?/[1-9]\d?/\d{4}", tie.text):
            yield f"{dated.table.cells.path}: {tie}, and is read month first. {tie.remedy} to settle it."


def doubts_about_times(tables: Sequence[Dated], steps: Int[np.ndarray, " times"], calendar: Calendar) -> Iterator[str]:
    if found := find_stray(steps, calendar):
        stray, rest = found
        first, last = calendar.label(rest[0]), calendar.label(rest[-1])
        bounds = [f"--first-date={first}"] if steps.min() < rest[0] else []
        if steps.max() > rest[-1]:
            bounds.append(f"--last-date={end_of(rest[-1], calendar)}")
        yield (
            f"{place_of(stray, tables, calendar)} lies far from the other times, {first} to {last}, and stretches them "
            f"to {steps.max() - steps.min() + 1:,} periods. Correct it, or add {' '.join(bounds)}."
        )
