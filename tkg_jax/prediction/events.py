"""The likeliest events of a date or a range. `docs/forecast.md` has the method."""

from functools import lru_cache, partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from tkg_jax._util.errors import require, warn_of
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Graph, distinct_rows
from tkg_jax.evaluation.protocol import Queries, Scorer
from tkg_jax.prediction.activity import QUERY, Triples
from tkg_jax.prediction.calibration import ANSWERS, QUERIES, Calibration, calibration_of, require_probabilities
from tkg_jax.prediction.candidates import Candidates
from tkg_jax.prediction.queries import BLANK, PARTS, entity_id, names_of, time_id, triple_ids
from tkg_jax.prediction.schedule import NEXT, Schedule, Span
from tkg_jax.runs.run import Run, RunOrPath, ready_to_answer

MAX_EVENTS = 10_000
_QUERIES_PER_EVENT = 4
"""A long list draws on more than `QUERIES`."""


def forecast(
    run: RunOrPath,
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
    """The likeliest events after the run's history, each with the probability that it happens.

    Args:
        run: a forecaster's run, or its folder.
        time: a date after the history. By default, the next period.
        until: the last date of a range. The probability is then that of at least one occurrence.
        entity: only events with this subject or object.
        new: only events that have never happened.
        top: how many events.
        subject: with `relation` and `object`: the probability of this one fact.
        relation: see `subject`. A graph with one relation needs none.
        object: see `subject`.

    Returns:
        The columns `rank`, `subject`, `relation`, `object` and `probability`. `attrs` has `time` and `until`.
    """
    require_top(top)
    run = ready_to_answer(run)
    require_probabilities(run)
    graph, fact = run.graph, None
    first, last = _periods(graph, time, until)
    focus = None if entity is None else entity_id(graph, entity)
    if any(name is not None for name in (subject, relation, object)):
        require(focus is None and not new, "One whole fact needs no --entity or --new. Leave them out.")
        fact = triple_ids(graph, subject, relation, object)[None]

    schedule, calibration = run.cached(Schedule), calibration_of(run)
    has_snapshot, span = schedule.expect(first, last)
    if not calibration.covers(span):
        checked = f"ranges of up to {calibration.lengths[-1]} snapshots that begin up to {calibration.gaps[-1] + 1}"
        warn_of([f"The probabilities were not checked at that distance, but only for {checked} ahead."])
    candidates = Candidates(run, schedule.next_snapshot)
    if fact is None:
        triples, probability = likeliest(candidates, calibration, top, span, focus=focus, new=new)
    else:
        triples, probability = fact, probability_of(fact, candidates, calibration, span)

    names = {PARTS[column]: names_of(graph, column, triples[:, column]) for column in (SUBJECT, RELATION, OBJECT)}
    events = pd.DataFrame({"rank": 1 + np.arange(len(triples)), **names, "probability": has_snapshot * probability})
    events.attrs = {"time": graph.calendar.label(first), "until": graph.calendar.label(last)}
    return events


def require_top(top: int) -> None:
    is_allowed = isinstance(top, Integral) and 1 <= top <= MAX_EVENTS
    require(is_allowed, f"--top must be from 1 to {MAX_EVENTS:,}, not {top!r}.")


def probability_of(
    triples: Triples, candidates: Candidates, calibration: Calibration, span: Span = NEXT
) -> Float[np.ndarray, " facts"]:
    probability = calibration(candidates.features(triples, candidates.log_probabilities(triples)), span)
    return probability * candidates.allowed.is_possible(triples.T, candidates.cutoff)


def likeliest(
    candidates: Candidates,
    calibration: Calibration,
    top: int,
    span: Span = NEXT,
    *,
    focus: int | None = None,
    new: bool = False,
) -> tuple[Triples, Float[np.ndarray, " facts"]]:
    """Best first. They are sought among the best answers to the likely queries, or to all queries about `focus`."""
    answers = max(ANSWERS, min(top, QUERIES))
    if focus is None:
        queries = candidates.activity.likely_queries(max(QUERIES, _QUERIES_PER_EVENT * top))
        triples, log_probabilities = candidates.best_answers(queries, answers, new=new)
    else:
        triples, log_probabilities = _about(focus, candidates, answers, new)
    probability = calibration(candidates.features(triples, log_probabilities), span)
    best = np.lexsort((*triples.T[::-1], -probability))[:top]
    return triples[best], probability[best]


def relation_scorer(run: Run) -> Scorer:
    """Scores each relation between two entities by the logarithm of that event's probability."""
    graph, calibration, relations = run.graph, calibration_of(run), len(run.graph.relations)
    candidates_at = lru_cache(maxsize=1)(partial(Candidates, run))
    first_time = graph.facts[:, TIME].min()

    def score(queries: Queries) -> Float[np.ndarray, "queries relations"]:
        time = queries.time
        require(time > first_time, "A relation is forecast from earlier facts. Ask for a later time.")
        span = run.cached(Schedule).expect(time, time)[1] if time >= graph.num_times else NEXT
        columns = np.broadcast_arrays(queries.subject[:, None], np.arange(relations), queries.relation[:, None])
        triples = np.stack(columns, axis=-1).reshape(-1, 3)
        probability = probability_of(triples, candidates_at(queries.horizon), calibration, span)
        return np.log(probability.clip(min=np.finfo(float).tiny)).reshape(-1, relations)

    return score


def _about(entity: int, candidates: Candidates, answers: int, new: bool) -> tuple[Triples, Float[np.ndarray, " facts"]]:
    queries = np.column_stack(np.broadcast_arrays(entity, np.arange(candidates.relations)))
    as_subject, of_subject = candidates.best_answers(queries, answers, new=new)
    as_object, _ = candidates.best_answers(queries, answers, new=new, side="subject")
    # Each of these needs a query of its own, so keep to those whose subjects are busiest under their relation.
    busiest_first = np.argsort(-candidates.activity.recent_counts(as_object, QUERY), kind="stable")
    as_object = as_object[busiest_first[: _QUERIES_PER_EVENT * QUERIES]]
    triples = np.vstack([as_subject, as_object])
    once = distinct_rows(triples)
    return triples[once], np.append(of_subject, candidates.log_probabilities(as_object))[once]


def _periods(graph: Graph, time: Any, until: Any) -> tuple[int, int]:
    first, last = time_id(graph, time), time_id(graph, until)
    label, start = graph.calendar.label, graph.num_times
    first = start if first == BLANK else first
    last = first if last == BLANK else last
    require(
        first >= start,
        f"{label(first)} is not after the history, which ends at {label(start - 1)}. Ask for {label(start)} or later.",
    )
    require(last >= first, f"The range from {label(first)} until {label(last)} is empty. Give a later --until.")
    return first, last
