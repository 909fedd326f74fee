"""Translating the names and dates in queries into ids, and ids back into names."""

import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from tkg_jax._util.errors import TkgError, require, suggest
from tkg_jax._util.reading import KIND_ROLES, Reading
from tkg_jax.data.calendar import Calendar, IntervalCalendar
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts, Graph, Side
from tkg_jax.data.kinds import AMBIGUOUS, BLANK, NOT_FOUND, find_entities, find_names, relation_kinds
from tkg_jax.data.tables.columns import text_of
from tkg_jax.data.tables.dates import UNKNOWN, BadDate
from tkg_jax.data.tables.formats import TableData, TableReader
from tkg_jax.data.tables.periods import parse_for, steps_of

PARTS = "subject", "relation", "object", "time"
SIDES: dict[int, Side] = {SUBJECT: "subject", RELATION: "relation", OBJECT: "object"}
_BLANK_TEXTS = "", "?"


@dataclass(frozen=True)
class QueryTexts:
    """Queries as the user wrote them."""

    texts: pd.DataFrame
    """A column for each of the `PARTS`, indexed by line."""
    is_table: bool = False
    place: Callable[[Any], str] = lambda line: ""
    """Says where a line is, at the start of an error message."""
    date_format: str | None = None

    @classmethod
    def of(cls, **parts: Any) -> "QueryTexts":
        return cls(_with_kinds(pd.DataFrame({part: [text_of(value).strip()] for part, value in parts.items()})))

    @classmethod
    def read(cls, data: TableData, options: Mapping[str, Any]) -> "QueryTexts":
        reading = Reading.of(options)
        table, *others = TableReader(reading, partial=True).read(data)
        cells = table.cells
        require(not others, f"{data} holds several tables. Give one.")
        has_intervals = "start" in cells.frame
        require(not has_intervals, f"{cells.path} has intervals, and a query has one time. Give a time column.")
        texts = _with_kinds(cells.frame)
        texts = texts[(texts != "").any(axis=1)]
        require(len(texts), f"{cells.path} holds no query. Add rows below its header.")
        return cls(texts, True, lambda line: f"{cells.place(line)}: ", reading.date_format)

    def refuse(self, wrong: Bool[np.ndarray, " queries"], message: str | Callable[[pd.Series], str]) -> None:
        """Raise an error at the first wrong query. The message may be made from its texts."""
        for position in np.flatnonzero(wrong)[:1]:
            row = self.texts.iloc[position]
            raise TkgError(self.place(row.name) + (message if isinstance(message, str) else message(row)))

    def ids(self, graph: Graph) -> Facts:
        """Return the queries as facts, with `BLANK` for what they leave out. A graph's only relation needs no name."""
        relation = _look_up(self.texts["relation"], partial(find_names, graph.relations))
        self._refuse_unknown(relation, "relation", graph.relations)
        if len(graph.relations) == 1:
            relation[self.texts["relation"] == ""] = 0
        subject, object_ = (self.entities(graph, side, relation) for side in (SIDES[SUBJECT], SIDES[OBJECT]))
        return np.column_stack([subject, relation, object_, self.times(graph)])

    def entities(self, graph: Graph, side: Side, relation: Int[np.ndarray, " queries"]) -> Int[np.ndarray, " queries"]:
        """Return the ids of the subjects or the objects.

        If entities of several kinds share a name, choose the kind that the relation has had on this side.
        """
        kinds_by_relation = [*map(frozenset, relation_kinds(graph, side)), frozenset[str]()]  # For BLANK, which is -1.
        group_of_relation, groups = pd.factorize(pd.Series(kinds_by_relation))
        ids, group = np.empty(len(relation), int), group_of_relation[relation]
        for number in np.unique(group):
            find = partial(find_entities, graph, kinds=groups[number])
            ids[group == number] = _look_up(self.texts[side][group == number], find)
        self._refuse_unknown(ids, side, graph.labels)
        self.refuse(ids == AMBIGUOUS, lambda row: _which_kind(graph, row[side]))
        return ids

    def blank_question_marks(self, facts: Facts, askable: tuple[int, ...]) -> None:
        """Set a part written as `?` to `BLANK`, in place, if its query leaves none of the `askable` columns blank.

        This matters only if the graph has an entity or a relation named `?`.
        """
        asks = (self.texts[list(PARTS[:TIME])] == "?").to_numpy() & (facts[:, askable] != BLANK).all(axis=1)[:, None]
        self.refuse(asks.sum(axis=1) > 1, "'?' is also a name here. Leave the part that is asked for blank.")
        facts[:, :TIME][asks] = BLANK

    def _refuse_unknown(self, ids: Int[np.ndarray, " queries"], part: str, known: tuple[str, ...]) -> None:
        what = "relation" if part == "relation" else "entity"
        is_unknown = (ids == NOT_FOUND) & ~self.texts[part].isin(_BLANK_TEXTS).to_numpy()
        self.refuse(is_unknown, lambda row: f"Unknown {what} {row[part]!r}. {suggest(row[part], known)}")

    def times(self, graph: Graph) -> Int[np.ndarray, " queries"]:
        codes, distinct = pd.factorize(self.texts["time"].replace("?", ""))
        texts, calendar, own_format = distinct.tolist(), graph.calendar, str(graph.reading.get("date_format"))
        # The data's format tells day from month. A year-first one, such as %Y-%d-%m, could misread our ISO dates.
        is_needed = own_format.startswith("%") and not own_format.startswith(("%Y", "%G"))
        date_format = self.date_format or (own_format if is_needed else None)
        try:
            if not calendar.is_ordered:
                return _bucket_times(texts, calendar, date_format)[codes]
            return steps_of(texts, parse_for(calendar, texts, date_format), calendar)[codes]
        except BadDate as error:
            example = calendar.label(0) if calendar.is_ordered else calendar.buckets[-1][1]
            self.refuse(codes == texts.index(error.text), f"{error}. Write a time like {example}.")
            raise


def _with_kinds(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the `PARTS`, with each name whose kind is given as `kind:name`."""
    texts = frame.astype(object).reindex(columns=[*PARTS, *KIND_ROLES], fill_value="")
    for side in "subject", "object":
        name, kind = texts[side], texts.pop(f"{side}_kind")
        texts[side] = name.where(name.isin(_BLANK_TEXTS) | (kind == ""), kind + ":" + name)
    return texts


def _look_up(texts: pd.Series, find: Callable[[list[str]], np.ndarray]) -> Int[np.ndarray, " texts"]:
    if (texts == "").all():  # Skip the slow search of other spellings for an empty column.
        return np.full(len(texts), BLANK)
    codes, distinct = pd.factorize(texts)
    normal = [unicodedata.normalize("NFC", text) for text in distinct]
    as_written, as_normal = np.split(find([*distinct, *normal]), 2)
    return np.where(as_written == NOT_FOUND, as_normal, as_written)[codes]


def _which_kind(graph: Graph, name: str) -> str:
    labels = [label for label, entity in zip(graph.labels, graph.entities, strict=True) if entity == name]
    return f"Several kinds of entity have the name {name!r}. Write {' or '.join(labels)}."


def _bucket_times(texts: list[str], calendar: IntervalCalendar, date_format: str | None) -> Int[np.ndarray, " texts"]:
    """Return the time id of the bucket of years that holds each date, or `BLANK` where no date is given."""
    seconds = parse_for(Calendar("1970", "year"), texts, date_format).value
    known, first, last = seconds != UNKNOWN, calendar.buckets[0][0], calendar.buckets[-1][1]
    years = (seconds * known).astype("datetime64[s]").astype("datetime64[Y]").astype(int) + 1970
    for position in np.flatnonzero(known & ((years < first) | (years > last)))[:1]:
        raise BadDate(texts[position], f"lies outside the years of the data, {first} to {last}")
    bucket = np.searchsorted([close for _, close in calendar.buckets], years)
    return np.where(known, calendar.bucket_times.start + bucket, BLANK)


def entity_ids(
    graph: Graph, names: Iterable[Any], column: int = SUBJECT, relation: int = BLANK
) -> Int[np.ndarray, " names"]:
    """Return the entities' ids. If several kinds share a name, choose the one the relation has had in that column."""
    texts = QueryTexts(_with_kinds(pd.DataFrame({SIDES[column]: [text_of(name).strip() for name in names]})))
    entities = texts.entities(graph, SIDES[column], np.full(len(texts.texts), relation))
    require(BLANK not in entities, "An entity's name is blank. Give a name.")
    return entities


def time_id(graph: Graph, time: Any) -> int:
    """Return the time step of a date, or `BLANK` for None."""
    return int(QueryTexts.of(time=time).times(graph)[0])


def triple_ids(graph: Graph, subject: Any, relation: Any, object: Any) -> Int[np.ndarray, " 3"]:
    triple = QueryTexts.of(subject=subject, relation=relation, object=object).ids(graph)[0, :TIME]
    require(BLANK not in triple, "A whole fact needs --subject, --relation and --object. Give all three.")
    return triple


def names_of(graph: Graph, column: int, ids: Int[np.ndarray, " rows"]) -> np.ndarray:
    """Return the names or dates of a column's ids, with None for `BLANK`."""
    distinct, which = np.unique(ids, return_inverse=True)
    names = graph.relations if column == RELATION else graph.labels
    name = graph.calendar.label if column == TIME else names.__getitem__
    return np.array([None if i == BLANK else name(i) for i in distinct.tolist()], object)[which]


def named(graph: Graph, facts: Int[np.ndarray, "facts columns"]) -> dict[str, np.ndarray]:
    """Return a column of names for each of the `PARTS` that the facts have."""
    return {PARTS[column]: names_of(graph, column, ids) for column, ids in enumerate(facts.T)}
