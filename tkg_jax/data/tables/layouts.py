"""The names that publishers give to the columns of a fact, and the habits of their files."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tkg_jax._util.reading import ROLES

HELD_SHARE = 0.1
"""The usual share of the facts in the validation split, and in the test split."""
TGB_SHARE = 0.15


@dataclass(frozen=True)
class Layout:
    """A set of column names that is recognised without options."""

    name: str
    columns: Mapping[str, tuple[str, ...]]
    """The header names that may serve each role, as `normalised` spells them."""
    clock: str = ""
    """The name of the column with times of day, if the usual time column has only days."""
    implied_relation: str = ""
    """The relation of every fact, where no column holds one."""
    missing: str = ""
    """The text that the publisher writes for a blank cell."""
    month_first: bool = False
    """Whether the publisher writes `3/2/2017` for a day in March."""
    files_are_disjoint: bool = False
    """Whether each event is published in only one file, so that equal rows of two files are two events."""
    relation_names: Mapping[str, str] = field(default_factory=dict)
    """The names for the codes in the publisher's column of relations."""

    def columns_among(self, names: Sequence[str]) -> int:
        """Count the roles that have a column among these header names."""
        return sum(any(name in names for name in usual) for usual in self.columns.values())


def _named(*names: str) -> dict[str, tuple[str, ...]]:
    return {role: tuple(name.split("|")) for role, name in zip(ROLES, names, strict=False)}


_RELATION, _TIME = "relation|predicate|relation type", "time|date|timestamp|datetime|year"
USUAL = Layout(
    "plain",
    _named(
        "subject|head|source",
        _RELATION,
        "object|tail|target",
        _TIME,
        "start|start date|start time",
        "end|end date|end time",
    ),
)
ICEWS = Layout("ICEWS", _named("source name", "event text", "target name", "event date"), month_first=True)
POLECAT = Layout("POLECAT", _named("actor name", "event type", "recipient name", "event date"), missing="None")
ACLED = Layout("ACLED", _named("actor1", "event type", "actor2", "event date"))
TGB = Layout("TGB", _named("head", "relation type", "tail", "date|ts|timestamp"))
GDELT = Layout(
    "GDELT", _named("actor1name", "eventcode", "actor2name", "sqldate"), clock="dateadded", files_are_disjoint=True
)
UCDP = Layout(
    "UCDP",
    _named("side a", "type of violence", "side b", "date start"),
    relation_names={"1": "state-based conflict", "2": "non-state conflict", "3": "one-sided violence"},
)
EDGES = Layout(
    "edge list",
    _named("src|source", _RELATION, "dst|destination|target", f"{_TIME}|ts|day"),
    implied_relation="links to",
)
DYGLIB = Layout("DyGLib", _named("u", _RELATION, "i", "ts"), implied_relation=EDGES.implied_relation)

_ENDS = frozenset(
    "subject object head tail source target src dst dest destination tgt origin from to sender receiver recipient "  # noqa: SIM905
    "citing cited follower followee followed caller callee home away winner loser parent child actor node entity "
    "id name a b h i j o s t u v".split()
)
"""Words that say which end of a fact a column holds, and nothing of its kind."""

_TELLING = 2
"""A header must have this many of a layout's columns to count as that publisher's. A lone `date` could be anyone's."""


def layouts_for(names: Sequence[str]) -> list[Layout]:
    """Return the layouts to try on a header, the likeliest first. The user may name the columns that one lacks."""
    published = ICEWS, POLECAT, ACLED, TGB, GDELT
    whole = [layout for layout in (*published, UCDP) if layout.columns_among(names) == len(layout.columns)]
    # A publisher's conventions for blanks, dates and files apply only to a header that looks like its own.
    as_written = partial(replace, missing="", month_first=False, files_are_disjoint=False)
    in_part = [layout if layout.columns_among(names) >= _TELLING else as_written(layout) for layout in published]
    edges = [EDGES] if EDGES.columns_among(names) >= _TELLING else []
    edges += [DYGLIB] if {"u", "i", "ts"} <= set(names) else []
    return [*whole, *in_part, USUAL, *edges]


def is_tgb_file(path: object) -> bool:
    """Tell whether a file has the name of a TGB edge list. Its header could be anyone's."""
    return re.search(r"\bt(gbl|kgl|hgl)-[\w-]+_edgelist[^/\\]*$", str(path)) is not None


def held_share(path: object) -> float:
    """Return the share of a file's facts that validates, and that tests. TGB holds out more, except of its YAGO."""
    return TGB_SHARE if is_tgb_file(path) and "tkgl-yago_edgelist" not in str(path) else HELD_SHARE


def name_the_same_things(subject: str, object_: str) -> bool:
    """Tell whether two columns' names say that they hold one kind of entity, as `from_user` and `to_user` do."""
    words = (re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name) for name in (subject, object_))
    subject_words, object_words = ({word.lower() for word in some} - _ENDS for some in words)
    return subject_words == object_words


def normalised(name: str) -> str:
    """Return a column's name in lower case, with single spaces for underscores and without a leading `#`."""
    return " ".join(name.removeprefix("#").replace("_", " ").casefold().split())


def gdelt_names(cells: Sequence[str]) -> list[str] | None:
    """Return the column names of GDELT's codebook if this row is a GDELT event, or else None."""
    ends_in_separator = len(cells) not in _GDELT_HEADERS and not cells[-1].strip()
    header = _GDELT_HEADERS.get(len(cells) - 1 if ends_in_separator else len(cells))
    return header if header and re.fullmatch(r"\d{8}(\.0)?", cells[1].strip()) else None


def _gdelt_header(regions: str, ending: str) -> list[str]:
    actor = "Code Name CountryCode KnownGroupCode EthnicCode Religion1Code Religion2Code Type1Code Type2Code Type3Code"
    action = "IsRootEvent EventCode EventBaseCode EventRootCode QuadClass GoldsteinScale"
    place = f"Type FullName CountryCode {regions} Lat Long FeatureID"
    return [
        *("GLOBALEVENTID", "SQLDATE", "MonthYear", "Year", "FractionDate"),
        *(f"{whose}{field}" for whose in ("Actor1", "Actor2") for field in actor.split()),
        *action.split(),
        *("NumMentions", "NumSources", "NumArticles", "AvgTone"),
        *(f"{whose}Geo_{field}" for whose in ("Actor1", "Actor2", "Action") for field in place.split()),
        *ending.split(),
    ]


_GDELT_HEADERS = {
    57: _gdelt_header("ADM1Code", "DATEADDED"),
    58: _gdelt_header("ADM1Code", "DATEADDED SOURCEURL"),
    61: _gdelt_header("ADM1Code ADM2Code", "DATEADDED SOURCEURL"),
}
