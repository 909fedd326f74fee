"""The likeliest events of a date or a range. `docs/forecast.md` has the method."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from tkg_jax._util.errors import TkgError, require, warn_of
from tkg_jax._util.reading import flag
from tkg_jax.data.coverage import share_by_size, share_observed
from tkg_jax.data.graph import OBJECT, TIME, Facts, Graph
from tkg_jax.data.index import FOREVER
from tkg_jax.data.occurrences import period_and_offset
from tkg_jax.data.tables.formats import TableData
from tkg_jax.evaluation.protocol import Queries, Scorer
from tkg_jax.prediction.activity import Triples, among
from tkg_jax.prediction.calibration import Calibration, require_probabilities
from tkg_jax.prediction.candidates import Selection
from tkg_jax.prediction.evidence import evidence_columns
from tkg_jax.prediction.outlook import Forecast, as_events
from tkg_jax.prediction.queries import BLANK, QueryTexts, entity_ids, named, relation_id, time_id, triple_ids
from tkg_jax.prediction.schedule import Schedule, Span
from tkg_jax.runs.run import Run, RunOrPath, ready_to_answer

MAX_EVENTS = 10_000


def forecast(
    run: RunOrPath,
    queries: TableData | None = None,
    *,
    time: Any = None,
    until: Any = None,
    entity: Any = None,
    new: bool = False,
    top: int = 10,
    subject: Any = None,
    relation: Any = None,
    object: Any = None,
    explain: bool = False,
    **reading: Any,
) -> pd.DataFrame:
    """The likeliest events after the run's history, each with the probability that it happens.

    Args:
        run: a forecaster's run, or its folder.
        queries: a table of whole facts, which are then scored in their order. A row without a time takes `time`.
        time: a date after those that the run has been observed through. By default, the next period. The history's
            last period is taken to have only begun, and is forecast for the events that it has not had yet.
        until: the last date of a range. The probability is then that of at least one occurrence.
        entity: only events with this subject or object.
        new: only events that have never happened.
        top: how many events.
        subject: with `relation` and `object`: the probability of this one fact.
        relation: only events with this relation. A graph with one relation needs none.
        object: see `subject`.
        explain: add the dated facts behind each event, as `predict` does.
        **reading: keywords of `load`, for the table.

    Returns:
        The columns `rank`, `subject`, `relation`, `object` and `probability`. `attrs` has `time`, `until`, and in
        `so_far` the number of facts that the first period has had. For a table, the columns are `query`, the fact,
        `time` and `probability`.
    """
    require_top(top)
    run = ready_to_answer(run)
    require_probabilities(run)
    graph = run.graph
    first, last = time_id(graph, time), time_id(graph, until)
    first = graph.next_time if first == BLANK else first
    if queries is not None:
        is_alone = not new and all(option is None for option in (entity, subject, relation, object))
        require(is_alone, "A table names its own facts. Leave --entity, --new, --subject, --relation and --object out.")
        return _of_table(run, QueryTexts.read(queries, reading), first, last, explain)
    require(not reading, f"{', '.join(map(flag, reading))} is for a table of facts. Give --queries, or leave it out.")
    selection = selection_of(graph, entity=entity, new=new, subject=subject, relation=relation, object=object)
    ahead = _ahead(run, first, last)
    if selection.fact is None:
        triples, probability = ahead.likeliest(top, selection, without=ahead.happened)
    else:
        triples = triple_ids(graph, subject, relation, object)[None]
        probability = _certain_if_happened(ahead, triples)
    columns = {"rank": 1 + np.arange(len(triples)), **named(graph, triples), "probability": probability}
    events = _as_frame(run, columns, np.column_stack([triples, np.full(len(triples), ahead.cutoff)]), explain)
    label = graph.calendar.label
    events.attrs = {"time": label(first), "until": label(ahead.span.last), "so_far": len(ahead.happened)}
    return events


def _of_table(run: Run, texts: QueryTexts, default_time: int, until: int, explain: bool) -> pd.DataFrame:
    facts = texts.ids(run.graph)
    texts.refuse((facts[:, :TIME] == BLANK).any(axis=1), "The fact is not whole. Fill it in, or ask `predict` for it.")
    facts[facts[:, TIME] == BLANK, TIME] = default_time
    probability, cutoffs = np.empty(len(facts)), np.empty(len(facts), int)
    for time in np.unique(facts[:, TIME]).tolist():
        rows = facts[:, TIME] == time
        try:
            ahead = _ahead(run, time, until)
        except TkgError as error:
            texts.refuse(rows, str(error))
        probability[rows], cutoffs[rows] = _certain_if_happened(ahead, facts[rows, :TIME]), ahead.cutoff
    columns = {"query": np.arange(len(facts)), **named(run.graph, facts), "probability": probability}
    return _as_frame(run, columns, np.column_stack([facts[:, :TIME], cutoffs]), explain)


def _as_frame(run: Run, columns: dict[str, Any], facts: Facts, explain: bool) -> pd.DataFrame:
    run.cached(Calibration).examples.save()
    evidence = evidence_columns(run.predictor, facts, np.full(len(facts), OBJECT), FOREVER) if explain else {}
    return pd.DataFrame(columns | evidence)


def _certain_if_happened(ahead: Forecast, triples: Triples) -> Float[np.ndarray, " facts"]:
    return np.where(among(as_events(ahead.graph, triples), ahead.happened), 1, ahead.probabilities(triples))


def _ahead(run: Run, first: int, last: int) -> Forecast:
    """Return the forecast of a range that is not over yet. Its `last` period may be `BLANK`."""
    graph, schedule, last = run.graph, run.cached(Schedule), first if last == BLANK else last
    label = graph.calendar.label
    earliest = max(graph.num_times - 1, period_and_offset(graph.observed_until)[0])
    require(
        first >= earliest,
        f"{label(first)} is not after the history, which ends at {label(graph.next_time - 1)}. Ask for "
        f"{label(earliest)} or later, or see how past forecasts fared with `tkg-jax backtest`.",
    )
    require(last >= first, f"The range from {label(first)} until {label(last)} is empty. Give a later --until.")
    if first < graph.num_times:
        share, later = share_observed(graph), schedule.expect(first + 1, first + 1, last)
        left = 1 - (share if share < 1 else share_by_size(graph))
        span = Span(first, last, length=left + later.has_snapshot * later.length)
    else:
        span = schedule.expect(graph.next_time, first, last)
    ahead = Forecast(run, span)
    gaps, lengths = run.cached(Calibration).reach(ahead.cutoff)
    if round(span.gap) > gaps[-1] or round(span.length) > lengths[-1]:
        checked = f"ranges of up to {lengths[-1]} snapshots that begin up to {gaps[-1] + 1}"
        warn_of([f"The probabilities were not checked at that distance, but only for {checked} ahead."])
    return ahead


def require_top(top: int) -> None:
    is_allowed = isinstance(top, Integral) and 1 <= top <= MAX_EVENTS
    require(is_allowed, f"--top must be from 1 to {MAX_EVENTS:,}, not {top!r}.")


def selection_of(
    graph: Graph,
    *,
    entity: Any = None,
    new: bool = False,
    subject: Any = None,
    relation: Any = None,
    object: Any = None,
) -> Selection:
    if subject is not None or object is not None:
        require(entity is None and not new, "One whole fact needs no --entity or --new. Leave them out.")
        return Selection(fact=tuple(as_events(graph, triple_ids(graph, subject, relation, object)[None])[0].tolist()))
    return Selection(
        None if entity is None else int(entity_ids(graph, [entity])[0]),
        None if relation is None else relation_id(graph, relation),
        new,
    )


def relation_scorer(run: Run) -> Scorer:
    """Scores each relation between two entities by the logarithm of that event's probability."""
    graph, relations = run.graph, len(run.graph.relations)
    first_time = graph.facts[:, TIME].min()

    def score(queries: Queries) -> Float[np.ndarray, "queries relations"]:
        time = queries.time
        require(time > first_time, "A relation is forecast from earlier facts. Ask for a later time.")
        span = run.cached(Schedule).expect(min(time, graph.next_time), time, time)._replace(has_snapshot=1)
        columns = np.broadcast_arrays(queries.subject[:, None], np.arange(relations), queries.relation[:, None])
        probability = Forecast(run, span).probabilities(np.stack(columns, axis=-1).reshape(-1, 3))
        run.cached(Calibration).examples.save()
        return np.log(probability.clip(min=np.finfo(float).tiny)).reshape(-1, relations)

    return score
