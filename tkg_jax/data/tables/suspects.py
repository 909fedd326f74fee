"""Cells that can be read as they stand, but that rarely mean what they say."""

import re
import shlex
import unicodedata
from collections.abc import Callable, Iterator, Sequence

from tkg_jax.data.tables.columns import listed_in

MARKER = re.compile(r"n\.?/?a\.?|nan|nat|null|none|nil|unknown|<na>|\\n|-+|\?+|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
"""What R, pandas, databases, spreadsheets and people write for a missing value."""
ROUNDED = re.compile(r"\d(?:[.,]\d+)?E\+\d\d")
"""A long number as a spreadsheet saves it."""
SERIAL_DAYS = range(10_000, 73_051)
"""A spreadsheet's numbers for the days from 1927 to 2099. Smaller ones are more likely steps."""

_PADDED = re.compile(r"0*(\d+?)(?:\.0+)?")
_SHOWN = 5


def doubts_about_names(names: Sequence[str], known: Sequence[str], place_of: Callable[[str], str]) -> Iterator[str]:
    """`known` are the names of the run that these are about to join. `place_of` finds a name's file and line."""
    if markers := [name for name in names if _is_marker(name)][:_SHOWN]:
        flags = dict.fromkeys(f"--missing={shlex.quote(part)}" for name in markers for part in listed_in(name))
        yield (
            f"{place_of(markers[0])}: {', '.join(map(repr, markers))} may mark a missing value, but count as names. "
            f"To make them blanks, add {' '.join(flags)}."
        )
    yield from doubts_about_spellings(names, known, place_of)


def doubts_about_spellings(names: Sequence[str], known: Sequence[str], place_of: Callable[[str], str]) -> Iterator[str]:
    if rounded := next(filter(ROUNDED.fullmatch, names), None):
        yield (
            f"{place_of(rounded)}: {rounded!r} looks like a long number that a spreadsheet has rounded, so different "
            f"names may have become one. Use the file as it was published."
        )
    if pairs := _alike(names, known, _plainly):
        yield (
            f"{place_of(pairs[0][1])}: {len(pairs):,} of the names differ from another only in case, spacing or a "
            f"full stop, such as {pairs[0][0]!r} and {pairs[0][1]!r}. "
            f"They stay apart: spell them alike if they are the same."
        )
    if pairs := _alike(names, known, _as_number):
        yield (
            f"{place_of(pairs[0][1])}: {len(pairs):,} of the names differ from another only in zeros, such as "
            f"{pairs[0][0]!r} and {pairs[0][1]!r}. They stay apart. A spreadsheet strips leading zeros: if one has "
            f"saved this file, use the file as it was published."
        )


def _is_marker(name: str) -> bool:
    return bool(MARKER.match(name)) and all(map(MARKER.fullmatch, listed_in(name)))


def _alike(names: Sequence[str], known: Sequence[str], key: Callable[[str], str]) -> list[tuple[str, str]]:
    """Different names with the same key. They may be two things or a slip, and only the user knows."""
    first = {key(name): name for name in known}
    return [(other, name) for name in names if (other := first.setdefault(key(name), name)) != name]


def _plainly(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")


def _as_number(name: str) -> str:
    return match[1] if (match := _PADDED.fullmatch(name)) else name
