"""From names and dates to ids and back, refusing what the model cannot answer."""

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
from tkg_jax.data.kinds import AMBIGUOUS, NOT_FOUND, find_entities, find_names, relation_kinds
from tkg_jax.data.tables.columns import text_of
from tkg_jax.data.tables.dates import UNKNOWN, BadDate
from tkg_jax.data.tables.formats import TableData, TableReader
from tkg_jax.data.tables.periods import parse_for, steps_of
from tkg_jax.data.time_points import TimePoints
from tkg_jax.runs.run import Run

PARTS = "subject", "relation", "object", "time"
SIDES: dict[int, Side] = {SUBJECT: "subject", RELATION: "relation", OBJECT: "object"}
BLANK = NOT_FOUND
"""The id of a part that is left out."""
_BLANK_TEXTS = "", "?"


@dataclass(frozen=True)
class QueryTexts:
    """Queries as the user wrote them."""

    texts: pd.DataFrame
    """A column for each of the `PARTS`, indexed by line."""
    place: Callable[[Any], str] = lambda line: ""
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
        require(
            "start" not in cells.frame, f"{cells.path} has intervals, and a query has one time. Give a time column."
        )
        texts = _with_kinds(cells.frame)
        texts = texts[(texts != "").any(axis=1)]
        require(len(texts), f"{cells.path} holds no query. Add rows below its header.")
        return cls(texts, lambda line: f"{cells.place(line)}: ", reading.date_format)

    def refuse(self, wrong: Bool[np.ndarray, " queries"], message: str | Callable[[pd.Series], str]) -> None:
        for position in np.flatnonzero(wrong)[:1]:
            row = self.texts.iloc[position]
            raise TkgError(self.place(row.name) + (message if isinstance(message, str) else message(row)))

    def ids(self, graph: Graph) -> Facts:
        """If the graph has one relation, a blank stands for it."""
        relation = _look_up(self.texts["relation"], partial(find_names, graph.relations))
        self._refuse_unknown(relation, "relation", graph.relations)
        if len(graph.relations) == 1:
            relation[self.texts["relation"] == ""] = 0
        subject, object_ = (self.entities(graph, side, relation) for side in (SIDES[SUBJECT], SIDES[OBJECT]))
        return np.column_stack([subject, relation, object_, self._times(graph)])

    def entities(self, graph: Graph, side: Side, relation: Int[np.ndarray, " queries"]) -> Int[np.ndarray, " queries"]:
        """A name that several kinds share means the kind that the relation has had on that side."""
        kinds_by_relation = [*map(frozenset, relation_kinds(graph, side)), frozenset[str]()]  # The last is BLANK's.
        group_of_relation, groups = pd.factorize(pd.Series(kinds_by_relation))
        ids, group = np.empty(len(relation), int), group_of_relation[relation]
        for number in np.unique(group):
            find = partial(find_entities, graph, kinds=groups[number])
            ids[group == number] = _look_up(self.texts[side][group == number], find)
        self._refuse_unknown(ids, side, graph.labels)
        self.refuse(ids == AMBIGUOUS, lambda row: _which_kind(graph, row[side]))
        return ids

    def _refuse_unknown(self, ids: Int[np.ndarray, " queries"], part: str, known: tuple[str, ...]) -> None:
        what = "relation" if part == "relation" else "entity"
        is_unknown = (ids == NOT_FOUND) & ~self.texts[part].isin(_BLANK_TEXTS).to_numpy()
        self.refuse(is_unknown, lambda row: f"Unknown {what} {row[part]!r}. {suggest(row[part], known)}")

    def _times(self, graph: Graph) -> Int[np.ndarray, " queries"]:
        codes, distinct = pd.factorize(self.texts["time"].replace("?", ""))
        texts, calendar, own_format = distinct.tolist(), graph.calendar, str(graph.reading.get("date_format"))
        # The run's pattern settles day and month. One that begins with the year could misread a time as it is printed.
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
    """The `PARTS`, with each name whose kind is given as `kind:name`."""
    texts = frame.astype(object).reindex(columns=[*PARTS, *KIND_ROLES], fill_value="")
    for side in "subject", "object":
        name, kind = texts[side], texts.pop(f"{side}_kind")
        texts[side] = name.where(name.isin(_BLANK_TEXTS) | (kind == ""), kind + ":" + name)
    return texts


def _look_up(texts: pd.Series, find: Callable[[list[str]], np.ndarray]) -> Int[np.ndarray, " texts"]:
    codes, distinct = pd.factorize(texts)
    normal = [unicodedata.normalize("NFC", text) for text in distinct]
    as_written, as_normal = np.split(find([*distinct, *normal]), 2)
    return np.where(as_written == NOT_FOUND, as_normal, as_written)[codes]


def _which_kind(graph: Graph, name: str) -> str:
    labels = [label for label, entity in zip(graph.labels, graph.entities, strict=True) if entity == name]
    return f"Several kinds of entity have the name {name!r}. Write {' or '.join(labels)}."


def _bucket_times(texts: list[str], calendar: IntervalCalendar, date_format: str | None) -> Int[np.ndarray, " texts"]:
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
    """Look entities up. A name that several kinds share means the kind that the relation has had in that column."""
    texts = QueryTexts(_with_kinds(pd.DataFrame({SIDES[column]: [text_of(name).strip() for name in names]})))
    entities = texts.entities(graph, SIDES[column], np.full(len(texts.texts), relation))
    require(BLANK not in entities, "An entity's name is blank. Give a name.")
    return entities


def relation_id(graph: Graph, name: Any) -> int:
    relation = QueryTexts.of(relation=name).ids(graph)[0, RELATION]
    require(relation != BLANK, "--relation is blank. Give a name.")
    return int(relation)


def time_id(graph: Graph, time: Any) -> int:
    """`BLANK` for None."""
    return int(QueryTexts.of(time=time).ids(graph)[0, TIME])


def triple_ids(graph: Graph, subject: Any, relation: Any, object: Any) -> Int[np.ndarray, " 3"]:
    triple = QueryTexts.of(subject=subject, relation=relation, object=object).ids(graph)[0, :TIME]
    require(BLANK not in triple, "A whole fact needs --subject, --relation and --object. Give all three.")
    return triple


def names_of(graph: Graph, column: int, ids: Int[np.ndarray, " rows"]) -> np.ndarray:
    """As they are shown, and None for `BLANK`."""
    distinct, which = np.unique(ids, return_inverse=True)
    names = graph.relations if column == RELATION else graph.labels
    name = graph.calendar.label if column == TIME else names.__getitem__
    return np.array([None if i == BLANK else name(i) for i in distinct.tolist()], object)[which]


def named(graph: Graph, facts: Int[np.ndarray, "facts columns"]) -> dict[str, np.ndarray]:
    """A column of names for each of the `PARTS` that the facts have."""
    return {PARTS[column]: names_of(graph, column, ids) for column, ids in enumerate(facts.T)}


def resolve(queries: QueryTexts, run: Run) -> tuple[Facts, Int[np.ndarray, " queries"]]:
    """The queries as facts with one `BLANK`, and the column of that."""
    facts, model = queries.ids(run.graph), run.model
    can_say_when = not run.forecasts and run.task.reads_time
    _ask_by_question_marks(queries, facts, can_say_when)
    blank = facts == BLANK
    queries.refuse(blank[:, :TIME].sum(axis=1) > 1, "A query needs a relation, and a subject or an object. Add one.")
    queries.refuse(
        ~blank[:, :TIME].any(axis=1) & run.forecasts & run.predictor.gives_log_probabilities,
        f"The query is a whole fact, and {model} cannot say when. For its probability, use `tkg-jax forecast`.",
    )
    queries.refuse(~blank.any(axis=1), "The query asks for nothing. Leave out its subject, its object or its time.")
    asked = blank.argmax(axis=1)
    queries.refuse(
        (asked == RELATION) & (not run.predictor.gives_log_probabilities),
        f"This run of {model} does not predict relations. Give one, or train a forecaster such as echo.",
    )
    task = "forecasts who" if run.forecasts else "ignores time"
    queries.refuse(
        (asked == TIME) & (not can_say_when),
        f"{model} {task}, and cannot say when. Leave the subject or the object out, or train a model such as tcomplex.",
    )
    untimed = blank[:, TIME] & (asked != TIME)
    if not run.task.reads_facts:
        _refuse_untrained(queries, facts, run)
    if not run.forecasts:
        queries.refuse(untimed & can_say_when, f"{model} completes facts at a time. Give one.")
    facts[untimed, TIME] = run.graph.next_time if run.forecasts else TimePoints(run.graph).askable.start
    return facts, asked


def flag_in_sample(
    queries: QueryTexts, run: Run, time: Int[np.ndarray, " queries"], *, allow: bool
) -> Bool[np.ndarray, " queries"]:
    """Which queries ask a forecaster about a time that it was fitted on. They are refused unless allowed."""
    if not run.forecasts:
        return np.zeros(len(time), bool)
    label, last_fitted = run.graph.calendar.label, run.task.last_fitted_time
    in_sample = time <= last_fitted
    first = in_sample.argmax()
    queries.refuse(
        in_sample & (not allow),
        f"{run.model} was fitted on facts up to {label(last_fitted)}, so an answer for {label(time[first])} "
        f"is no forecast. Ask for {label(last_fitted + 1)} or later, or add --in-sample.",
    )
    return in_sample


def trained_points(run: Run) -> Bool[np.ndarray, " times"]:
    """Which of a completion model's times have a training fact."""
    points = TimePoints(run.graph)
    return np.bincount(points.of_facts(run.task.training_facts)[:, TIME], minlength=points.times) > 0


def _ask_by_question_marks(queries: QueryTexts, facts: Facts, can_say_when: bool) -> None:
    """Where `?` is also a name in the graph, a blank asks. In a query without one, `?` does."""
    is_open = (facts[:, : TIME + 1 if can_say_when else TIME] == BLANK).any(axis=1)
    asks = (queries.texts[list(PARTS[:TIME])] == "?").to_numpy() & ~is_open[:, None]
    queries.refuse(asks.sum(axis=1) > 1, "'?' is also a name here. Leave the part that is asked for blank.")
    facts[:, :TIME][asks] = BLANK


def _refuse_untrained(queries: QueryTexts, facts: Facts, run: Run) -> None:
    for column, trained in (SUBJECT, [SUBJECT, OBJECT]), (RELATION, [RELATION]), (OBJECT, [SUBJECT, OBJECT]):
        wrong = (facts[:, column] != BLANK) & ~np.isin(facts[:, column], run.task.training_facts[:, trained])
        name = queries.texts[PARTS[column]].iloc[wrong.argmax()]
        queries.refuse(wrong, f"{run.model} has trained on no fact with {name!r}. Train on some, or use a forecaster.")
    if run.task.reads_time:
        first, last = TimePoints(run.graph).askable.start + np.flatnonzero(run.cached(trained_points))[[0, -1]]
        time, label = facts[:, TIME], run.graph.calendar.label
        queries.refuse(
            (time != BLANK) & ((time < first) | (time > last)),
            lambda row: (
                f"{run.model} never saw {row['time']}: it trained on {label(first)} to {label(last)}. "
                f"Ask within those, or use a forecaster such as echo."
            ),
        )
