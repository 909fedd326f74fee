"""Which columns of a table hold the facts."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tkg_jax.errors import TkgError, require
from tkg_jax.reading import ROLES, Reading


@dataclass(frozen=True)
class Layout:
    name: str
    columns: Mapping[str, tuple[str, ...]]
    """The header names that may serve each role."""
    missing: str = ""
    """What stands for a blank cell."""
    month_first: bool = False
    stray_quotes: bool = False
    """In its tab-separated files, a quote need not be closed."""
    local_midnights: bool = False
    held_share: float = 0.1
    """Of validation, and of the test."""


def _named(*names: str) -> dict[str, tuple[str, ...]]:
    return {role: tuple(name.split("|")) for role, name in zip(ROLES, names, strict=False)}


USUAL = Layout(
    "plain",
    _named(
        "subject|head|source",
        "relation|predicate|relation type",
        "object|tail|target",
        "time|date|timestamp|datetime|year",
        "start|start date|start time",
        "end|end date|end time",
    ),
)
GDELT = Layout("GDELT", _named("actor1name", "eventcode", "actor2name", "sqldate"), stray_quotes=True)
KNOWN = (
    Layout(
        "ICEWS", _named("source name", "event text", "target name", "event date"), month_first=True, stray_quotes=True
    ),
    Layout(
        "POLECAT", _named("actor name", "event type", "recipient name", "event date"), missing="None", stray_quotes=True
    ),
    Layout("ACLED", _named("actor1", "event type", "actor2", "event date")),
    Layout("TGB", _named("head", "relation type", "tail", "date|ts|timestamp"), local_midnights=True, held_share=0.15),
    GDELT,
)
_GDELT_WIDTHS, _GDELT_CLOCK = (57, 58, 61), 59


class Header(NamedTuple):
    layout: Layout
    positions: dict[str, int]
    """The column of each role."""
    cells: Sequence[str]
    lines_above: int
    """The lines before the first row of data."""
    separator: str


def find_header(
    label: str, candidates: Iterable[tuple[int, str, Sequence[str]]], reading: Reading, *, partial: bool, clock: bool
) -> Header:
    """The first of the (line, separator, cells) that names the fact's columns.

    A `partial` table, of queries, needs only two of them. `clock` asks for times of day where there is a choice.
    """
    best: tuple[int, Sequence[str], dict[str, list[int]]] = (0, [], {})
    for line, separator, cells in candidates:
        if len(cells) in _GDELT_WIDTHS and re.fullmatch(r"\d{8}", cells[1].strip()) and not reading.columns:
            time = _GDELT_CLOCK if clock and len(cells) == _GDELT_WIDTHS[-1] else 1
            return Header(GDELT, dict(subject=6, relation=26, object=16, time=time), cells, line - 1, separator)
        names = [_normal(cell) * (not reading.no_header) for cell in cells]
        for layout in (*KNOWN, USUAL):
            found = _find_columns(names, layout, reading)
            enough = not _lacking(found) or (partial and layout is USUAL and len(found) >= 2)
            if enough and found.keys() >= reading.columns.keys() and any(map(str.strip, cells)):
                return Header(layout, _settled(label, cells, found), cells, line - reading.no_header, separator)
        if (len(found), len(cells)) > (best[0], len(best[1])):
            best = len(found), cells, found
    _, cells, found = best
    require(any(map(str.strip, cells)), f"{label} is empty. Give a table with a header and rows.")
    lacking = _lacking(found) or [role for role in reading.columns if role not in found]
    raise TkgError(
        f"{label} has no {' or '.join(lacking)} column among {str(list(cells))[:200]}. Name it with "
        f"{', '.join(f'--{role}-column' for role in lacking)}; without a header, by number and with --no-header."
    )


def _normal(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def _find_columns(names: Sequence[str], layout: Layout, reading: Reading) -> dict[str, list[int]]:
    found = {}
    for role, given in reading.columns.items():
        found[role] = [i for i, name in enumerate(names) if name == _normal(given)]
        if not found[role] and given.isdecimal() and 1 <= int(given) <= len(names):
            found[role] = [int(given) - 1]
    taken = {position for positions in found.values() for position in positions}
    excluded = ("start", "end") if "time" in found else ("time",) if found.keys() & {"start", "end"} else ()
    for role, usual in layout.columns.items():
        if role not in (*found, *excluded):
            found[role] = [i for i, name in enumerate(names) if name in usual and i not in taken]
    if not (found.get("start") and found.get("end")) and found.get("time"):
        found |= {"start": [], "end": []}
    return {role: found[role] for role in ROLES if found.get(role)}


def _lacking(found: Mapping[str, object]) -> list[str]:
    when = ("start", "end") if found.keys() & {"start", "end"} else ("time",)
    return [role for role in (*ROLES[:3], *when) if role not in found]


def _settled(label: str, cells: Sequence[str], found: Mapping[str, list[int]]) -> dict[str, int]:
    require(
        not found.keys() >= {"time", "start"},
        f"{label} has a time, and also a start and an end. Choose with --time-column or --start-column.",
    )
    for role, positions in found.items():
        rivals = " and ".join(f"{cells[position]!r} (number {position + 1})" for position in positions)
        require(len(positions) == 1, f"In {label}, {rivals} could each be the {role}. Choose with --{role}-column.")
    return {role: positions[0] for role, positions in found.items()}
