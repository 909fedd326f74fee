"""From tables to facts, with an account of every row."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.reading import KIND_ROLES, NOBODY, ROLES, Reading
from tkg_jax.data.calendar import Calendar
from tkg_jax.data.cells import Cells
from tkg_jax.data.graph import Facts, Graph, distinct_rows, orient
from tkg_jax.data.occurrences import Occurrences
from tkg_jax.data.tables import account
from tkg_jax.data.tables.columns import Table, require_names
from tkg_jax.data.tables.formats import TableData, TableReader
from tkg_jax.data.tables.layouts import held_share, normal
from tkg_jax.data.tables.names import refuse_false_names, refuse_shared_numbers, unify_spellings
from tkg_jax.data.tables.periods import Period, parse_period
from tkg_jax.data.tables.times import Dated, Stretch, choose_calendar, place_of
from tkg_jax.data.tables.warnings import warnings_about_columns, warnings_about_names, warnings_about_times

MAX_EXPANDED = 50_000_000
"""The limit on the facts that intervals become."""

Spans = Int[np.ndarray, "rows 5"]
"""Rows of (subject, relation, object, first step, last step). A point is a span of one step."""
Names = tuple[str, ...]
Ids = Int[np.ndarray, " rows"]

_MAX_SWELLING = 100
"""If intervals would give more facts each than this by days, the user must choose the period."""
_WEIGHT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_MAX_WEIGHT = 1e100
"""Below it, no sum of weights overflows."""
_TAG = re.compile(r"#[a-z]\w*(?: ?\+\w+)*", re.IGNORECASE)
"""As in the row that the Humanitarian Exchange Language puts below a header: `#date+start`."""


@dataclass(frozen=True)
class Events:
    """A graph that has not been split."""

    entities: tuple[str, ...]
    kinds: tuple[str, ...]
    relations: tuple[str, ...]
    spans: Spans
    """Distinct and sorted, so that the order of the rows makes no difference."""
    open_triples: Int[np.ndarray, "open 3"]
    """Of the intervals without an end, with their mirror images if those are asked for."""
    intervals: Spans
    """The rows that have a start and an end, with -1 where either is blank, and with their mirror images likewise."""
    occurrences: Occurrences
    stretches: Callable[[], list[Stretch]]
    """The dates that each table with rows covers."""
    calendar: Calendar
    held_share: float
    """The default share of the facts that validates, and that tests."""
    reading: Reading
    rows: dict[str, Any]
    """`read`, `kept`, and `dropped` by reason."""
    warnings: list[str]
    """What the user is to be warned of."""
    place_of: Callable[[int], str]
    """The file, line and text of a time in the given step."""

    @property
    def open_since(self) -> Facts:
        """The first fact of each interval without an end."""
        return self.intervals[self.intervals[:, 4] < 0, :4]

    @property
    def ends(self) -> Facts:
        """The last fact of each interval with an end."""
        return self.intervals[self.intervals[:, 4] >= 0][:, [0, 1, 2, 4]]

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
    _require_kinds(reading, joining)
    filled = [_filled(_decoded(table, joining), reading, dropped) for part in data for table in reader.read(part)]
    dated = [Dated.of(table, date_format, calendar or period).timed(dropped) for table in filled]
    dated = [part.in_range(reading, calendar, dropped) for part in dated]
    tables = [part.table for part in dated]
    label = ", ".join(str(table.cells.path) for table in tables[:3]) + " and more" * (len(tables) > 3)
    if calendar is None:
        # Without any time, no row is kept, and any calendar will do.
        calendar = choose_calendar(dated, period) if any(len(part.known.value) for part in dated) else Calendar()

    _settle_names(tables, reading, joining)
    steps = np.vstack([part.steps(calendar) for part in dated])
    entities, kinds, subject, object_ = _entities(label, tables)
    relations, (relation,) = _numbered(label, tables, "relations", ["relation"])
    spans = np.column_stack([subject, relation, object_, steps])
    open_triples, intervals = _open_triples(spans, reading), _intervals(dated, spans, reading)
    every_row = _closed(spans, joining.num_times - 1 if joining else 0)
    spans = _merged(every_row, dropped)
    occurrences = _occurrences(dated, every_row, calendar, reading, has_repeats=len(spans) < len(every_row))
    rows = {"read": len(spans) + dropped.total(), "kept": len(spans), "dropped": dict(sorted((+dropped).items()))}
    if not (len(spans) or joining):
        remedy = account.remedy_for(+dropped, reading)
        raise TkgError(f"{label} holds no complete fact. {account.describe_rows(rows)}. {remedy}")

    strays = list(warnings_about_times(dated, steps, calendar))
    if not (period or joining):
        _refuse_swelling(label, spans, calendar, strays)
    expanded = np.sum(spans[:, 4] - spans[:, 3], dtype=np.int64)
    require(
        expanded <= MAX_EXPANDED,
        f"The intervals of {label} cover {expanded:,} periods, past the limit of {MAX_EXPANDED:,}. "
        + " ".join(["Use a longer --period, or fewer dates.", *strays]),
    )
    place_of_name = partial(_place_of_name, tables)
    warnings = [
        *account.warnings_about_rows(label, rows, reading),
        *next(filter(None, (list(warnings_about_columns(part, reading)) for part in dated)), []),
        *strays,
        *warnings_about_names(entities, joining.entities if joining else (), reading, place_of_name),
        *warnings_about_names(relations, joining.relations if joining else (), reading, place_of_name),
    ]
    share, locate = held_share(tables[0].cells.path), partial(place_of, tables=dated, calendar=calendar)

    def stretches() -> list[Stretch]:
        return [part.stretch(reading, calendar, spans[:, 4].max()) for part in dated if len(part.known.value)]

    facts = spans, open_triples, intervals, occurrences
    return Events(entities, kinds, relations, *facts, stretches, calendar, share, reading, rows, warnings, locate)


def _occurrences(
    dated: Sequence[Dated], spans: Spans, calendar: Calendar, reading: Reading, has_repeats: bool
) -> Occurrences:
    """`spans` has each row of the tables. An interval holds or does not, so only points are counted."""
    points = [part for part in dated if len(part.columns) == 1]
    require(
        reading.weight_column is None or len(points) == len(dated),
        "Weights are for facts at a point in time, and these have a start and an end. "
        "Leave --weight-column out, or name one of the two with --time-column.",
    )
    offsets = [part.offsets(calendar) for part in points]
    if not (points and (has_repeats or reading.weight_column is not None or any(map(np.any, offsets)))):
        return Occurrences()
    is_point = np.repeat([len(part.columns) == 1 for part in dated], [len(part.table.cells.frame) for part in dated])
    rows = np.column_stack([spans[is_point, :4], np.concatenate(offsets)])
    each = Occurrences(rows, np.concatenate([_weights(part.table.cells) for part in points]))
    if reading.mirror:
        others = each.keeping(rows[:, 0] != rows[:, 2])
        each = each.beside(Occurrences(others.rows[:, [2, 1, 0, 3, 4]], others.weights))
    return each.merged(np.add).shortened()


def _weights(cells: Cells) -> Float[np.ndarray, " rows"]:
    def weight(text: str) -> float:
        if not (_WEIGHT.fullmatch(text) and 0 <= float(text) <= _MAX_WEIGHT):
            found = repr(text) if text else "a blank"
            raise ValueError(f"expected a weight of 0 or more, written like 1234.5, but found {found}")
        return float(text) + 0.0  # Minus zero has other bytes than zero.

    return cells.parse("weight", weight) if "weight" in cells.frame else np.ones(len(cells.frame))


def _require_kinds(reading: Reading, joining: Graph | None) -> None:
    of_subject, of_object = (bool(getattr(reading, role)) or role in reading.columns for role in KIND_ROLES)
    options = "--subject-kind and --object-kind, or --subject-kind-column and --object-kind-column"
    require(of_subject == of_object, f"Kinds are needed at both ends of a fact. Give {options}.")
    if joining and joining.kinds:
        require(of_subject, f"The run's entities have kinds. Give {options}.")
    elif joining:
        require(not of_subject, "The run's entities have no kinds. Leave them out, or train with them in a new folder.")


def _settle_names(tables: Sequence[Table], reading: Reading, joining: Graph | None) -> None:
    entities, relations = (joining.entities, joining.relations) if joining else ((), ())
    for roles, known in (["subject", "object"], entities), (["relation"], relations):
        unify_spellings(tables, roles, known)
        accepted = {*known, *reading.texts_of("as_name")}
        for table, role in product(tables, roles):
            if role in table.header.positions:
                refuse_false_names(table, role, accepted)
    if not (joining or "subject_kind" in tables[0].cells.frame):
        for table in tables:
            refuse_shared_numbers(table)


def _refuse_swelling(label: str, spans: Spans, calendar: Calendar, strays: Sequence[str]) -> None:
    """Refuse days as the default period of long intervals, and offer the periods that would do."""
    facts = int(np.sum(spans[:, 4] - spans[:, 3] + 1, dtype=np.int64))
    if (calendar.unit, calendar.stride) == ("day", 1) and facts > _MAX_SWELLING * len(spans):
        lengths = {"week": 7, "month": 30, "quarter": 91}
        fitting = [period for period, length in lengths.items() if facts / length <= _MAX_SWELLING * len(spans)]
        remedy = f"Give --period {' or '.join([*fitting, 'year'])}; or --period day if you want them all."
        problem = f"By days, the intervals of {label} would swell from {len(spans):,} rows to {facts:,} facts."
        raise TkgError(" ".join([problem, remedy, *strays]))


def _decoded(table: Table, joining: Graph | None) -> Table:
    """With a publisher's names for its codes of relations, unless the graph to be joined has the codes themselves."""
    header, names = table.header, table.header.layout.relation_names
    column = normal(header.names[header.positions["relation"]]) if "relation" in header.positions else ""
    if names and column in header.layout.columns["relation"] and not (joining and names.keys() & joining.relations):
        frame = table.cells.frame
        frame["relation"] = frame["relation"].map(lambda code: names.get(code, code)).astype("category")
    return table


def _filled(table: Table, reading: Reading, dropped: Counter[str]) -> Table:
    """The rows that name both actors and the relation."""
    dropped.update(table.skipped)
    if reading.keep_one_sided:
        table = _with_nobody(table)
    frame = table.cells.frame
    needed = [role for role in (*ROLES[:3], *KIND_ROLES) if role in frame]
    reasons = {account.TAGS: _holds_tags(table)}
    reasons |= {f"blank {role.replace('_', ' ')}": (frame[role] == "").to_numpy() for role in needed}
    keep = np.ones(len(frame), bool)
    for reason, applies in reasons.items():
        dropped[reason] += int(np.sum(keep & applies))
        keep &= ~applies
    return table.keeping(keep)


def _holds_tags(table: Table) -> Bool[np.ndarray, " rows"]:
    """A name may begin with `#`, but no time is a tag."""
    frame = table.cells.frame
    tags = [frame[role].isin(list(filter(_TAG.fullmatch, frame[role].cat.categories))) for role in table.time_roles]
    return np.logical_or.reduce(tags)


def _with_nobody(table: Table) -> Table:
    frame = table.cells.frame.copy()
    is_one_sided = (frame["subject"] == "") != (frame["object"] == "")
    for end in "subject", "object":
        is_missing = is_one_sided & (frame[end] == "")
        for role in frame.columns.intersection([end, f"{end}_kind"]):
            cells = frame[role].cat.set_categories(frame[role].cat.categories.union([NOBODY]))
            frame[role] = cells.mask(is_missing & (cells == ""), NOBODY)
    return table._replace(cells=Cells(table.cells.path, frame, table.cells.unit))


def _entities(label: str, tables: Sequence[Table]) -> tuple[Names, Names, Ids, Ids]:
    """The entities' names and kinds, sorted by kind and name, and each row's subject and object."""
    names, (subject, object_) = _numbered(label, tables, "entities", ["subject", "object"])
    if "subject_kind" not in tables[0].cells.frame:
        return names, (), subject, object_
    kinds, kind_ids = _numbered(label, tables, "kinds", KIND_ROLES)
    ids, pairs = pd.factorize(
        np.concatenate(kind_ids, dtype=np.int64) * len(names) + np.r_[subject, object_], sort=True
    )
    require_names(label, "entities", len(pairs))
    subject, object_ = np.split(ids.astype(np.int32), 2)
    kind, name = np.divmod(pairs, len(names))
    return tuple(names[i] for i in name), tuple(kinds[i] for i in kind), subject, object_


def _numbered(label: str, tables: Sequence[Table], what: str, roles: Sequence[str]) -> tuple[Names, list[Ids]]:
    """The sorted texts of these columns, and for each column the position of each row's text."""
    texts = set().union(*(table.cells.frame[role].unique() for table in tables for role in roles))
    require_names(label, what, len(texts))
    names = pd.Index(sorted(texts), dtype=object)

    def ids(column: pd.Series) -> Ids:
        return names.get_indexer(column.cat.categories).astype(np.int32)[column.cat.codes]

    return tuple(names), [np.concatenate([ids(table.cells.frame[role]) for table in tables]) for role in roles]


def _place_of_name(tables: Sequence[Table], name: str) -> str:
    rows = ((table.cells, (table.cells.frame[list(ROLES[:3])] == name).any(axis=1)) for table in tables)
    return next(cells.place(has_name.idxmax()) for cells, has_name in rows if has_name.any())


def _open_triples(spans: Spans, reading: Reading) -> Int[np.ndarray, "open 3"]:
    triples = spans[spans[:, 4] < 0, :3]
    triples = np.vstack([triples, triples[:, ::-1]]) if reading.mirror else triples
    return triples[distinct_rows(triples)]


def _intervals(dated: Sequence[Dated], spans: Spans, reading: Reading) -> Spans:
    sizes = [len(part.table.cells.frame) for part in dated]
    rows = spans[np.repeat([len(part.columns) == 2 for part in dated], sizes)]
    rows = np.vstack([rows, rows[:, [2, 1, 0, 3, 4]]]) if reading.mirror else rows
    return rows[distinct_rows(rows + 1)]


def _closed(spans: Spans, history_end: int) -> Spans:
    """Without a start, a fact is known only at its end. Without an end, it holds until the data or the history ends."""
    start, end = spans[:, 3], spans[:, 4]
    np.copyto(start, end, where=start < 0)
    end[end < 0] = spans[:, 3:].max(initial=history_end)
    return spans


def _merged(spans: Spans, dropped: Counter[str]) -> Spans:
    subject, relation, object_, start, end = spans.T
    # Points all have the length 0, which leaves the sort's key short.
    distinct = distinct_rows(np.stack([start, end - start, subject, relation, object_]).T)
    dropped[account.REPEATED] = len(spans) - len(distinct)
    return spans[distinct]
