"""Spellings of one name that differ only in typography: spaces, invisible characters, quotes and dashes."""

import re
from collections.abc import Collection

_SPACES = re.compile(r"[\xa0\u2000-\u200a\u202f]")
"""No-break spaces and those of other widths, which nobody can tell from a plain one, or type."""
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\x7f\xad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]")
"""Colour codes, control characters and characters without width."""
_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2011\u2013\u2014", "''\"\"----")


def plain_spelling(name: str) -> str:
    """Return the name with single plain spaces, straight quotes, hyphens and no invisible characters."""
    if name.isascii() and name.isprintable() and "  " not in name:
        return name
    return " ".join(_INVISIBLE.sub("", name).translate(_PUNCTUATION).split())


def respellings(names: Collection[str], known: Collection[str] = ()) -> dict[str, str]:
    """Map the names that must change to the one spelling that they share: a `known` one, or else the plainest.

    A name that is written in only one way keeps its punctuation.
    """
    if all(plain_spelling(name) == name for group in (names, known) for name in group):
        return {}
    chosen = {plain_spelling(name): name for name in known}
    new = sorted(set(names).difference(known), key=lambda name: (plain_spelling(name) != name, name))
    spelled = {name: chosen.setdefault(plain_spelling(name), _SPACES.sub(" ", name)) for name in new}
    return {name: spelling for name, spelling in spelled.items() if spelling != name}
