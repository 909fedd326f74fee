"""The likeliest events of a date or a range."""

import os
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from tkg_jax._util.errors import require, warn_of
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Graph, distinct_rows
from tkg_jax.prediction.events.activity import Triples
from tkg_jax.prediction.events.chances import ANSWERS, BUSY_QUERIES, NEXT, Chances, Span, chances_of, require_chances
from tkg_jax.prediction.events.outlook import Outlook
from tkg_jax.prediction.questions import BLANK, Wording
from tkg_jax.runs.run import Run, ready_to_answer

MAX_EVENTS = 10_000
_QUERIES_PER_EVENT = 4
"""A long list draws on more queries than `BUSY_QUERIES`."""


def forecast(
    run: Run | str | os.PathLike[str],
    *,
    time: Any = None,
    until: Any = None,
    entity: Any = None,
    new: bool = False,
    top: int = 10,
    subject: Any = None,
    relation: Any = None,
    object: Any = None,
) -> pd.DataFrame:
    """The likeliest events after the run's history, each with the chance that it happens.

    Args:
        run: a forecaster's run, or its folder.
        time: a date after the history. By default, the next period.
        until: the last date of a range. The chance is then that of at least one occurrence.
        entity: only events with this subject or object.
        new: only events that have never happened.
        top: how many events.
        subject: with `relation` and `object`: the chance of this one fact.
        relation: see `subject`.
        object: see `subject`.

    Returns:
        The columns `rank`, `subject`, `relation`, `object` and `probability`. `attrs` has `time` and `until`.
    """
    require_top(top)
    run = ready_to_answer(run)
    graph = run.graph
    require_chances(run)
    span, focus = _span(graph, time, until), _one_entity(graph, entity)
    fact = _one_fact(graph, subject=subject, relation=relation, object=object)
    require(fact is None or (focus is None and not new), "One whole fact needs no --entity or --new. Leave them out.")

    chances, outlook = chances_of(run), Outlook(run, graph.num_times)
    if not chances.covers(span):
        checked = f"ranges of up to {chances.lengths[-1]} periods that begin up to {chances.gaps[-1] + 1} ahead"
        warn_of([f"The probabilities were not checked at that distance, but only for {checked}."])
    if fact is None:
        triples, chance = likeliest(outlook, chances, top, span, focus=focus, new=new)
    else:
        triples, chance = fact, chance_of(fact, outlook, chances, span)

    entities, relations = (np.array(names, "O") for names in (graph.entities, graph.relations))
    events = pd.DataFrame(
        {
            "rank": 1 + np.arange(len(triples)),
            "subject": entities[triples[:, SUBJECT]],
            "relation": relations[triples[:, RELATION]],
            "object": entities[triples[:, OBJECT]],
            "probability": chance,
        }
    )
    first = graph.num_times + span.gap
    events.attrs = {"time": graph.calendar.label(first), "until": graph.calendar.label(first + span.length - 1)}
    return events


def require_top(top: int) -> None:
    is_allowed = isinstance(top, Integral) and 1 <= top <= MAX_EVENTS
    require(is_allowed, f"--top must be from 1 to {MAX_EVENTS:,}, not {top!r}.")


def chance_of(triples: Triples, outlook: Outlook, chances: Chances, span: Span = NEXT) -> Float[np.ndarray, " facts"]:
    return chances(outlook.features(triples, outlook.log_probabilities(triples)), span)


def likeliest(
    outlook: Outlook, chances: Chances, top: int, span: Span = NEXT, *, focus: int | None = None, new: bool = False
) -> tuple[Triples, Float[np.ndarray, " facts"]]:
    """Best first. They are sought among the best answers to the busiest queries, or to all queries about `focus`."""
    answers = max(ANSWERS, min(top, BUSY_QUERIES))
    if focus is None:
        queries = outlook.activity.busiest_queries()[: max(BUSY_QUERIES, _QUERIES_PER_EVENT * top)]
        triples, log_probabilities = outlook.best_answers(queries, answers, new=new)
    else:
        triples, log_probabilities = _about(focus, outlook, answers, new)
    chance = chances(outlook.features(triples, log_probabilities), span)
    best = np.lexsort((*triples.T[::-1], -chance))[:top]
    return triples[best], chance[best]


def _about(entity: int, outlook: Outlook, answers: int, new: bool) -> tuple[Triples, Float[np.ndarray, " facts"]]:
    queries = np.column_stack(np.broadcast_arrays(entity, np.arange(outlook.relations)))
    as_subject, of_subject = outlook.best_answers(queries, answers, new=new)
    as_object, _ = outlook.best_answers(queries, answers, new=new, side="subject")
    # Each of these needs a query of its own, so keep to those whose subjects are busiest under their relation.
    as_object = as_object[
        np.argsort(-outlook.activity.lately(as_object), kind="stable")[: _QUERIES_PER_EVENT * BUSY_QUERIES]
    ]
    triples = np.vstack([as_subject, as_object])
    once = distinct_rows(triples)
    return triples[once], np.append(of_subject, outlook.log_probabilities(as_object))[once]


def _span(graph: Graph, time: Any, until: Any) -> Span:
    first, last = (Wording.of(time=date).ids(graph)[0, TIME] for date in (time, until))
    label, start = graph.calendar.label, graph.num_times
    first = start if first == BLANK else first
    last = first if last == BLANK else last
    require(
        first >= start,
        f"{label(first)} is not after the history, which ends at {label(start - 1)}. Ask for {label(start)} or later.",
    )
    require(last >= first, f"The range from {label(first)} until {label(last)} is empty. Give a later --until.")
    return Span(int(first - start), int(last - first + 1))


def _one_entity(graph: Graph, name: Any) -> int | None:
    if name is None:
        return None
    entity = Wording.of(subject=name).ids(graph)[0, SUBJECT]
    require(entity != BLANK, "--entity is blank. Give a name, or leave it out.")
    return int(entity)


def _one_fact(graph: Graph, **names: Any) -> Triples | None:
    if all(name is None for name in names.values()):
        return None
    fact = Wording.of(**names).ids(graph)[:, :TIME]
    require(
        (fact != BLANK).all(),
        "A whole fact needs --subject, --relation and --object. For all of one entity's events, use --entity.",
    )
    return fact
