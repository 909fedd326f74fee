"""The names in tables: dropping the rows that lack one, settling what each stands for, and asking where in doubt."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
from jaxtyping import Bool

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.reading import KIND_ROLES, NOBODY, ROLES, Reading
from tkg_jax.data.graph import Graph
from tkg_jax.data.spelling import respellings
from tkg_jax.data.tables.account import TAGS
from tkg_jax.data.tables.columns import FactTable, listed_in
from tkg_jax.data.tables.dates import MARKER, ROUNDED
from tkg_jax.data.tables.layouts import name_the_same_things, normalised

_COMMON = 0.05
"""A marker that fills this share of its column is common. One among 200 codes is not."""
_MAX_CODES = 3
"""A column may have this many negative codes for a blank. More are numbers in their own right."""
_NEGATIVE = re.compile(r"-\d+(\.0)?")
_TAG = re.compile(r"#[a-z]\w*(?: ?\+\w+)*", re.IGNORECASE)
"""A tag such as `#date+start`. The Humanitarian Exchange Language puts a row of them below the header."""


def require_kinds(reading: Reading, joining: Graph | None) -> None:
    """Refuse kinds at one end of a fact only, and kinds that differ from a run's in being there at all."""
    of_subject, of_object = (bool(getattr(reading, role)) or role in reading.columns for role in KIND_ROLES)
    options = "--subject-kind and --object-kind, or --subject-kind-column and --object-kind-column"
    require(of_subject == of_object, f"Kinds are needed at both ends of a fact. Give {options}.")
    if joining and joining.kinds:
        require(of_subject, f"The run's entities have kinds. Give {options}.")
    elif joining:
        require(not of_subject, "The run's entities have no kinds. Leave them out, or train with them in a new folder.")


def _name_relation_codes(table: FactTable, joining: Graph | None) -> None:
    """Replace a publisher's codes of relations by its names for them, unless the run has the codes themselves."""
    header, names = table.header, table.header.layout.relation_names
    column = normalised(header.names[header.positions["relation"]]) if "relation" in header.positions else ""
    if names and column in header.layout.columns["relation"] and not (joining and names.keys() & joining.relations):
        frame = table.cells.frame
        frame["relation"] = frame["relation"].map(lambda code: names.get(code, code)).astype("category")


def settle_names(tables: Sequence[FactTable], reading: Reading, joining: Graph | None) -> None:
    """Give each name one spelling, in place, and refuse the names whose meaning only the user knows."""
    for table in tables:
        _name_relation_codes(table, joining)
    entities, relations = (joining.entities, joining.relations) if joining else ((), ())
    for roles, known in (["subject", "object"], entities), (["relation"], relations):
        _unify_spellings(tables, roles, known)
        accepted = {*known, *reading.texts_of("as_name")}
        for table, role in product(tables, roles):
            if role in table.header.positions:
                _refuse_false_names(table, role, accepted)
    if not (joining or "subject_kind" in tables[0].cells.frame):
        for table in tables:
            _refuse_shared_numbers(table)


def _unify_spellings(tables: Sequence[FactTable], roles: Sequence[str], known: Collection[str]) -> None:
    """Give each name in these columns one spelling, in place. The `known` names of a run keep theirs."""
    frames = [table.cells.frame for table in tables]
    spelled = respellings(set().union(*(frame[role].unique() for frame in frames for role in roles)), known)
    for frame in frames if spelled else ():
        for role in roles:
            frame[role] = frame[role].map(lambda name: spelled.get(name, name)).astype("category")


def is_marker(name: str) -> bool:
    """Tell whether a name looks like a marker for a blank, or a list of them such as `None; None`."""
    return bool(MARKER.match(name)) and all(map(MARKER.fullmatch, listed_in(name)))


def _refuse_false_names(table: FactTable, role: str, accepted: Collection[str]) -> None:
    """Refuse a column with a likely marker for a blank, or a rounded number, that is not an `accepted` name."""
    column = table.cells.frame[role]
    counts = column.value_counts()
    counts = counts[(counts > 0) & (counts.index != NOBODY)]
    for name in (name for name in _likely_markers(counts, role) if name not in accepted):
        blanks = " ".join(dict.fromkeys(f"--missing={shlex.quote(part)}" for part in listed_in(name)))
        problem = f"{name!r} may mark a missing {role}, in {counts[name]:,} of {len(column):,} rows"
        remedy = f"If it does, add {blanks}. If it is a name, add --as-name={shlex.quote(name)}"
        raise table.cells.error((column == name).idxmax(), problem, remedy)
    for name in (name for name in filter(ROUNDED.fullmatch, counts.index.tolist()) if name not in accepted):
        problem = f"a spreadsheet seems to have rounded a long number to {name!r}, which merges different names"
        remedy = f"Use the file as it was published. If it is a name, add --as-name={name}"
        raise table.cells.error((column == name).idxmax(), problem, remedy)


def _likely_markers(counts: pd.Series, role: str) -> list[str]:
    """Return the markers that are common or unlike the other names. `counts` has each name's rows, most first."""
    names = counts.index.tolist()
    negative, markers = list(filter(_NEGATIVE.fullmatch, names)), list(filter(is_marker, names))
    if not (negative or markers):
        return []
    others = counts.drop([*negative, *markers])
    styles = pd.Series(map(_style, others.index), dtype=object).mode().tolist()
    # Relations such as -1 and 1 are often ratings.
    are_codes = role != "relation" or all(re.fullmatch(r"-9+(\.0)?", name) for name in negative)
    codes = negative if are_codes and styles == ["number"] and len(negative) <= min(_MAX_CODES, len(others)) else []
    common = max(2, min(_COMMON * counts.sum(), 2 * others.to_numpy().max(initial=0)))

    def stands_apart(marker: str) -> bool:
        # One cell of letters, such as `NA`, can stand apart only from numbers.
        is_unlike = _style(marker) not in styles and (counts[marker] > 1 or (styles == ["number"] and len(others) > 1))
        return is_unlike or not marker.isalpha()

    return codes + [marker for marker in markers if counts[marker] >= common or stands_apart(marker)]


def _style(name: str) -> str:
    return "number" if name.removesuffix(".0").isdecimal() else "capitals" if name.isupper() else "text"


def _refuse_shared_numbers(table: FactTable) -> None:
    """Refuse subjects and objects that share numbers, unless the columns' names say that they hold the same things.

    User 1 and item 1 are two entities, and sender 1 and recipient 1 are one.
    """
    header, frame = table.header, table.cells.frame
    names = [header.names[header.positions[end]].strip() for end in ("subject", "object")]
    others = set(map(normalised, header.unused))
    stems = [normalised(name).removesuffix(" id") for name in names]
    has_kinds = all(others & {f"{stem} type", f"{stem} kind"} for stem in stems)
    is_named = any(re.search(r"[^\W\d]", name) for name in names)
    if is_named and name_the_same_things(*names) and not has_kinds:
        return
    subjects, objects = (set(frame[end].unique()) - {NOBODY} for end in ("subject", "object"))
    if not (shared := subjects & objects) or not all(map(str.isdecimal, subjects | objects)):
        return
    suffix, both = "-column" * has_kinds, " and ".join(map(repr, names)) if is_named else "the subjects and the objects"
    raise TkgError(
        f"{table.cells.path}: {both} share numbers such as {min(shared)}. Do they name the same things? If not, tell "
        f"them apart with --subject-kind{suffix} and --object-kind{suffix}. "
        f"If so, add --subject-kind entity --object-kind entity."
    )


def complete_rows(table: FactTable, reading: Reading, dropped: Counter[str]) -> FactTable:
    """Return the table without the rows that lack a name or a kind, and count those in `dropped`."""
    dropped.update(table.skipped)
    if reading.keep_one_sided:
        table = _with_nobody(table)
    frame = table.cells.frame
    needed = [role for role in (*ROLES[:3], *KIND_ROLES) if role in frame]
    reasons = {TAGS: _holds_tags(table)}
    reasons |= {f"blank {role.replace('_', ' ')}": (frame[role] == "").to_numpy() for role in needed}
    keep = np.ones(len(frame), bool)
    for reason, applies in reasons.items():
        dropped[reason] += int(np.sum(keep & applies))
        keep &= ~applies
    return table.keeping(keep)


def _holds_tags(table: FactTable) -> Bool[np.ndarray, " rows"]:
    """Tell which rows hold tags. Only the times are looked at, since a name may begin with `#`."""
    frame = table.cells.frame
    tags = [frame[role].isin(list(filter(_TAG.fullmatch, frame[role].cat.categories))) for role in table.time_roles]
    return np.logical_or.reduce(tags)


def _with_nobody(table: FactTable) -> FactTable:
    """Return the table with a placeholder for the missing subject or object of each one-sided row."""
    frame = table.cells.frame.copy()
    is_one_sided = (frame["subject"] == "") != (frame["object"] == "")
    for end in "subject", "object":
        is_missing = is_one_sided & (frame[end] == "")
        for role in frame.columns.intersection([end, f"{end}_kind"]):
            cells = frame[role].cat.set_categories(frame[role].cat.categories.union([NOBODY]))
            frame[role] = cells.mask(is_missing & (cells == ""), NOBODY)
    return table._replace(cells=replace(table.cells, frame=frame))
