"""Finding a table's header, and in it the columns that hold the facts."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.reading import COLUMN_ROLES, ROLES, Reading, flag
from tkg_jax.data.tables.dates import MARKER, is_time
from tkg_jax.data.tables.layouts import USUAL, Layout, gdelt_names, layouts_for, normalised

DATE_PARTS = "month", "day"
"""Columns that complete the date in a column called `year`."""
TOP_LINES = 100
"""The number of lines in which the header is looked for."""

_LONGEST_NAME = 100
"""A message cuts a longer cell, which is hardly the name of a column."""

_Found = dict[str, list[int]]
"""The columns that could serve each role."""


class Candidate(NamedTuple):
    """One of a table's first lines, split by one separator."""

    line: int
    separator: str
    cells: Sequence[str]
    is_comment: bool = False
    """Whether the line begins with `# ` or `% `. Such a line may name the columns, but is no fact."""


class Header(NamedTuple):
    """Where a table's rows begin, and which columns hold the parts of a fact."""

    layout: Layout
    positions: dict[str, int]
    """The column of each role, from 0. An implied relation has none."""
    names: Sequence[str]
    """The names of all columns. They are blank if the table has no header."""
    lines_above: int
    """The number of lines before the first row of data."""
    separator: str
    facts_above: Sequence[int] = ()
    """The lines above the header that look like facts, as when a file was sorted together with its header."""

    @property
    def time_positions(self) -> list[int]:
        return _time_positions(self.positions)

    @property
    def unused(self) -> list[str]:
        return [name for position, name in enumerate(self.names) if name and position not in self.positions.values()]


class _Miss(NamedTuple):
    """A candidate that lacks some of a layout's columns."""

    row: Candidate
    names: Sequence[str]
    found: _Found
    layout: Layout


def find_header(label: str, candidates: Iterable[Candidate], reading: Reading, *, partial: bool, clock: bool) -> Header:
    """Return the first candidate that names the columns of a fact.

    A `partial` table, of queries, needs only two of them. `clock` asks for times of day where there is a choice.
    """
    is_numbered = reading.no_header or any(map(str.isdecimal, reading.columns.values()))
    rejected: list[Candidate] = []
    misses: list[_Miss] = []
    for candidate in candidates:
        if not any(map(str.strip, candidate.cells)) or (candidate.is_comment and is_numbered):
            continue
        implicit = _implicit_names(candidate.cells, reading)
        names = implicit or candidate.cells
        spelled = list(map(normalised, names))
        for layout in layouts_for(spelled):
            found = _find_columns(spelled, layout, reading, clock)
            enough = not _lacking(found, layout, reading) or (partial and layout is USUAL and len(found) >= 2)
            if enough and found.keys() >= reading.columns.keys() and len(names) >= len(set(reading.columns.values())):
                positions = _settled(label, names, found)
                above = (other for other in rejected if other.separator == candidate.separator and not other.is_comment)
                facts_above = [other.line for other in above if _is_fact(other.cells, positions, reading)]
                lines_above = candidate.line - 1 if implicit else candidate.line
                return Header(layout, positions, names, lines_above, candidate.separator, facts_above)
            misses.append(_Miss(candidate, names if any(names) else candidate.cells, found, layout))
        rejected.append(candidate)
    require(rejected, f"{label} is empty. Give a table with a header and rows.")
    raise _no_header(label, _likeliest_header(misses), reading)


def _likeliest_header(misses: Sequence[_Miss]) -> _Miss:
    """Return the line that comes closest to naming the columns, among those split as most of the table is."""
    separator_of = {row.line: row.separator for row, *_ in reversed(misses) if len(row.cells) > 1}
    separators = [separator for separator, _ in Counter(separator_of.values()).most_common(1)]

    def closeness(miss: _Miss) -> tuple[bool, int, int]:
        # In a line with a date, one match such as `end` is more likely a cell of data than a column's name.
        is_chance = len(miss.found) == 1 and any(cell.strip()[:1].isdecimal() for cell in miss.names)
        return miss.row.separator in separators, len(miss.found) - is_chance, len(miss.names)

    return max(misses, key=closeness)


def _no_header(label: str, miss: _Miss, reading: Reading) -> TkgError:
    """Return the refusal that lists a line's cells, and the options that would name the missing columns."""
    _, cells, found, layout = miss
    lacking = [role for role in reading.columns if role not in found] or _lacking(found, layout, reading)
    flags, hint = ", ".join(flag(f"{role}_column") for role in lacking), ""
    if lacking[0] in reading.columns:
        hint = "".join(f" Did you mean {name}?" for name in get_close_matches(reading.columns[lacking[0]], cells, 1))
    elif lacking == ["relation"]:
        hint = " If all facts have one relation, give it as --implied-relation."
    return TkgError(
        f"{label} has no {' or '.join(lacking)} column among {[cell[:_LONGEST_NAME] for cell in cells]}. Name it with "
        f"{flags}; without a header, by number and with --no-header.{hint}"
    )


def _implicit_names(cells: Sequence[str], reading: Reading) -> list[str] | None:
    """Return names for the columns if this row is the first fact, or None if it may be a header."""
    numbered = {role: int(given) - 1 for role, given in reading.columns.items() if given.isdecimal()}
    # pandas writes the columns' own numbers where a frame has no names.
    is_range = any(list(map(str.strip, cells)) == [str(first + n) for n in range(len(cells))] for first in (0, 1))
    times = [cells[position].strip() for position in _time_positions(numbered) if position < len(cells)]
    # A first fact may have a blank or impossible date, but a column's name has a letter.
    is_unnamed = any(
        is_time(t, reading.date_format) or MARKER.fullmatch(t) or not re.match(r".*[^\W\d]", t) for t in times
    )
    is_fact = numbered.keys() >= {"subject", "object"} and is_unnamed and not is_range
    return gdelt_names(cells) or ([""] * len(cells) if reading.no_header or is_fact else None)


def _time_positions(positions: Mapping[str, int]) -> list[int]:
    return [positions[role] for role in ROLES[3:] if role in positions]


def _is_fact(cells: Sequence[str], positions: Mapping[str, int], reading: Reading) -> bool:
    return (
        max(positions.values()) < len(cells)
        and all(cells[positions[role]].strip() for role in ROLES[:3] if role in positions)
        and any(is_time(cells[position].strip(), reading.date_format) for position in _time_positions(positions))
    )


def _find_columns(names: Sequence[str], layout: Layout, reading: Reading, clock: bool) -> _Found:
    """Return the columns that could serve each role: those that the user named, or else those of the layout."""
    found = {}
    for role, given in reading.columns.items():
        found[role] = [i for i, name in enumerate(names) if name == normalised(given)]
        if not found[role] and given.isdecimal() and 1 <= int(given) <= len(names):
            found[role] = [int(given) - 1]
    taken = {position for positions in found.values() for position in positions}
    usual = dict(layout.columns)
    if clock and layout.clock and layout.clock in names:
        usual["time"] = (layout.clock,)
    for role in usual.keys() - found.keys() - _ruled_out(reading):
        found[role] = [i for i, name in enumerate(names) if name in usual[role] and i not in taken]
    if not (found.get("start") and found.get("end")) and found.get("time"):
        found |= {"start": [], "end": []}
    parts = {part: [i for i, name in enumerate(names) if name == part and i not in taken] for part in DATE_PARTS}
    is_year = {names[i] for i in found.get("time", ())} - {"day"} == {"year"}
    if is_year and parts["month"] and not (reading.time_column or reading.date_format):
        found |= parts | {"time": [i for i in found["time"] if names[i] == "year"]}
    return {role: found[role] for role in (*COLUMN_ROLES, *DATE_PARTS) if found.get(role)}


def _ruled_out(reading: Reading) -> set[str]:
    """Return the roles that the user's options leave no use for."""
    roles = {"relation"} if reading.implied_relation else set()
    if "time" in reading.columns:
        return roles | {"start", "end"}
    return roles | {"time"} if reading.columns.keys() & {"start", "end"} else roles


def _lacking(found: _Found, layout: Layout, reading: Reading) -> list[str]:
    """Return the roles that a fact needs and that have no column."""
    who = ("subject", "object") if reading.implied_relation or layout.implied_relation else ROLES[:3]
    when = ("start", "end") if found.keys() & {"start", "end"} else ("time",)
    return [role for role in (*who, *when) if role not in found]


def _settled(label: str, names: Sequence[str], found: _Found) -> dict[str, int]:
    """Return the one column of each role, and refuse a role that has several."""
    require(
        not found.keys() >= {"time", "start"},
        f"{label} has a time, and also a start and an end. Choose with --time-column or --start-column.",
    )
    for role, positions in found.items():
        columns = " and ".join(f"{names[position]!r} (number {position + 1})" for position in positions)
        option = flag(f"{'time' if role in DATE_PARTS else role}_column")
        require(len(positions) == 1, f"In {label}, {columns} could each be the {role}. Choose with {option}.")
    return {role: positions[0] for role, positions in found.items()}
