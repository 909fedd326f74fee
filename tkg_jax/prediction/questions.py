"""From names and dates to ids, refusing what the model cannot answer."""

import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from tkg_jax._util.errors import TkgError, require, suggest
from tkg_jax._util.reading import Reading
from tkg_jax.completion.trainer import CompletionTrainer
from tkg_jax.data.calendar import Calendar, IntervalCalendar
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Graph
from tkg_jax.data.growth import ids_of
from tkg_jax.data.tables.columns import text_of
from tkg_jax.data.tables.dates import UNKNOWN, BadDate
from tkg_jax.data.tables.formats import TableData, TableReader
from tkg_jax.data.tables.periods import parse_for, steps_of
from tkg_jax.training.trainer import Trainer

PARTS = "subject", "relation", "object", "time"
BLANK = -1


class Questions(NamedTuple):
    facts: Int[np.ndarray, "questions 4"]
    """`BLANK` stands for the part that is asked for."""
    asked: Int[np.ndarray, " questions"]
    """The column of that part."""


@dataclass(frozen=True)
class Wording:
    """Questions as the user wrote them."""

    texts: pd.DataFrame
    """A column for each of the `PARTS`, indexed by line."""
    place: Callable[[Any], str] = lambda line: ""
    date_format: str | None = None

    @classmethod
    def of(cls, **parts: Any) -> "Wording":
        return cls(pd.DataFrame({part: [text_of(parts.get(part)).strip()] for part in PARTS}))

    @classmethod
    def read(cls, data: TableData, options: Mapping[str, Any]) -> "Wording":
        reading = Reading.of(options)
        (_, cells, _), *others = TableReader(reading, partial=True).read(data)
        require(not others, f"{data} holds several tables. Give one.")
        require(
            "start" not in cells.frame, f"{cells.path} has intervals, and a query has one time. Give a time column."
        )
        texts = cells.frame.astype(object).reindex(columns=list(PARTS), fill_value="")
        texts = texts[(texts != "").any(axis=1)]
        require(len(texts), f"{cells.path} holds no query. Add rows below its header.")
        return cls(texts, lambda line: f"{cells.path}, {cells.unit} {line}: ", reading.date_format)

    def refuse(self, wrong: Bool[np.ndarray, " questions"], message: str | Callable[[pd.Series], str]) -> None:
        for position in np.flatnonzero(wrong)[:1]:
            row = self.texts.iloc[position]
            raise TkgError(self.place(row.name) + (message if isinstance(message, str) else message(row)))

    def ids(self, graph: Graph) -> Int[np.ndarray, "questions 4"]:
        names = zip(PARTS, (graph.entities, graph.relations, graph.entities), strict=False)
        return np.column_stack([*(self._name_ids(part, known) for part, known in names), self._times(graph)])

    def _name_ids(self, part: str, known: tuple[str, ...]) -> Int[np.ndarray, " questions"]:
        codes, texts = pd.factorize(self.texts[part])
        normal = ids_of(known, [unicodedata.normalize("NFC", text) for text in texts])
        ids, kind = np.maximum(ids_of(known, texts), normal), "relation" if part == "relation" else "entity"
        self.refuse(
            ((ids == BLANK) & ~texts.isin(["", "?"]))[codes],
            lambda row: f"Unknown {kind} {row[part]!r}. {suggest(row[part], known)}",
        )
        return ids[codes]

    def _times(self, graph: Graph) -> Int[np.ndarray, " questions"]:
        codes, distinct = pd.factorize(self.texts["time"].replace("?", ""))
        texts, calendar, own_format = distinct.tolist(), graph.calendar, str(graph.reading.get("date_format"))
        # The run's format settles day and month. A time as the run prints it must always be understood.
        date_format = self.date_format or (own_format if own_format.startswith(("%d", "%m")) else None)
        try:
            if isinstance(calendar, IntervalCalendar):
                return _bucket_times(texts, calendar, date_format)[codes]
            return steps_of(texts, parse_for(calendar, texts, date_format), calendar)[codes]
        except BadDate as error:
            example = calendar.label(0) if isinstance(calendar, Calendar) else calendar.buckets[-1][1]
            self.refuse(codes == texts.index(error.text), f"{error}. Write a time like {example}.")
            raise


def _bucket_times(texts: list[str], calendar: IntervalCalendar, date_format: str | None) -> Int[np.ndarray, " texts"]:
    seconds = parse_for(Calendar("1970", "year"), texts, date_format).value
    known, first, last = seconds != UNKNOWN, calendar.buckets[0][0], calendar.buckets[-1][1]
    years = (seconds * known).astype("datetime64[s]").astype("datetime64[Y]").astype(int) + 1970
    for position in np.flatnonzero(known & ((years < first) | (years > last)))[:1]:
        raise BadDate(texts[position], f"lies outside the years of the data, {first} to {last}")
    bucket = np.searchsorted([close for _, close in calendar.buckets], years)
    return np.where(known, calendar.bucket_times.start + bucket, BLANK)


def understand(wording: Wording, trainer: Trainer) -> Questions:
    facts = wording.ids(trainer.graph)
    _ask_by_question_marks(wording, facts, trainer)
    blank, model = facts == BLANK, trainer.model
    wording.refuse(blank[:, :TIME].sum(axis=1) > 1, "A query needs a relation, and a subject or an object. Add one.")
    wording.refuse(~blank.any(axis=1), "The query asks for nothing. Leave out its subject, its object or its time.")
    asked = blank.argmax(axis=1)
    wording.refuse(
        (asked == RELATION) & (not trainer.gives_log_probabilities),
        f"This run of {model} does not predict relations. Give one, or train a forecaster such as echo.",
    )
    untimed = blank[:, TIME] & (asked != TIME)
    if isinstance(trainer, CompletionTrainer):
        _refuse_untrained(wording, facts, trainer)
        if trainer.critic.reads_time:
            wording.refuse(untimed, f"{model} completes facts at a time. Give one.")
        else:
            wording.refuse(
                asked == TIME, f"{model} ignores time, so it cannot say when. Train a model such as tcomplex."
            )
        facts[untimed, TIME] = trainer.points.askable[0]
    else:
        wording.refuse(
            asked == TIME,
            f"{model} forecasts who, and cannot say when. Leave the subject or the object out, "
            f"or train a completion model such as tcomplex.",
        )
        facts[untimed, TIME] = trainer.graph.num_times
    return Questions(facts, asked)


def _ask_by_question_marks(wording: Wording, facts: Int[np.ndarray, "questions 4"], trainer: Trainer) -> None:
    """Where `?` is also a name in the graph, a blank asks. In a query without one, `?` does."""
    can_say_when = isinstance(trainer, CompletionTrainer) and trainer.critic.reads_time
    is_open = (facts[:, : TIME + 1 if can_say_when else TIME] == BLANK).any(axis=1)
    asks = (wording.texts[list(PARTS[:TIME])] == "?").to_numpy() & ~is_open[:, None]
    wording.refuse(asks.sum(axis=1) > 1, "'?' is also a name here. Leave the part that is asked for blank.")
    facts[:, :TIME][asks] = BLANK


def _refuse_untrained(wording: Wording, facts: Int[np.ndarray, "questions 4"], trainer: CompletionTrainer) -> None:
    graph, model = trainer.graph, trainer.model
    for column, trained in (SUBJECT, [SUBJECT, OBJECT]), (RELATION, [RELATION]), (OBJECT, [SUBJECT, OBJECT]):
        wrong = (facts[:, column] != BLANK) & ~np.isin(facts[:, column], trainer.training_facts[:, trained])
        name = wording.texts[PARTS[column]].iloc[wrong.argmax()]
        wording.refuse(wrong, f"{model} has trained on no fact with {name!r}. Train on some, or use a forecaster.")
    if trainer.critic.reads_time:
        first, last = trainer.points.askable.start + np.flatnonzero(trainer.trained_times)[[0, -1]]
        time, label = facts[:, TIME], graph.calendar.label
        wording.refuse(
            (time != BLANK) & ((time < first) | (time > last)),
            lambda row: (
                f"{model} never saw {row['time']}: it trained on {label(first)} to {label(last)}. "
                f"Ask within those, or use a forecaster such as echo."
            ),
        )
