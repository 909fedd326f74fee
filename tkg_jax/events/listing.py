"""The likeliest events of a date or a range, by name. `tkg_jax.forecast` describes the results."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from tkg_jax._util.errors import TkgError, require, warn_of
from tkg_jax.answers.evidence import evidence_columns
from tkg_jax.answers.queries import QueryTexts, entity_ids, named, triple_ids
from tkg_jax.data.coverage import share_by_size, share_observed
from tkg_jax.data.graph import OBJECT, RELATION, TIME, Facts, Graph
from tkg_jax.data.index import FOREVER
from tkg_jax.data.kinds import BLANK
from tkg_jax.data.occurrences import is_among, period_and_offset
from tkg_jax.events.activity import Triples
from tkg_jax.events.candidates import Selection
from tkg_jax.events.forecaster import EventForecaster, Forecast, as_events
from tkg_jax.events.schedule import Span


def likeliest_events(
    forecaster: EventForecaster, first: int, last: int, top: int, selection: Selection, explain: bool
) -> pd.DataFrame:
    """List the likeliest events of a range of periods. It is by default, with `BLANK` ends, the next period."""
    graph, ahead = forecaster.graph, _ahead(forecaster, forecaster.graph.next_time if first == BLANK else first, last)
    if selection.fact is None:
        triples, probability = ahead.likeliest(top, selection, without=ahead.happened)
    else:
        triples = np.array([selection.as_asked])
        probability = _certain_if_happened(ahead, triples)
    columns = {"rank": 1 + np.arange(len(triples)), **named(graph, triples), "probability": probability}
    events = _as_frame(forecaster, columns, np.column_stack([triples, np.full(len(triples), ahead.cutoff)]), explain)
    label = graph.calendar.label
    events.attrs = {"time": label(ahead.span.first), "until": label(ahead.span.last), "so_far": len(ahead.happened)}
    return events


def probabilities_of_table(
    forecaster: EventForecaster, texts: QueryTexts, first: int, until: int, explain: bool
) -> pd.DataFrame:
    """Give each fact of a table its probability. A fact without a time takes `first`, or else the next period."""
    facts = texts.ids(forecaster.graph)
    texts.refuse((facts[:, :TIME] == BLANK).any(axis=1), "The fact is not whole. Fill it in, or ask `predict` for it.")
    facts[facts[:, TIME] == BLANK, TIME] = forecaster.graph.next_time if first == BLANK else first
    probability, cutoffs = np.empty(len(facts)), np.empty(len(facts), int)
    for time in np.unique(facts[:, TIME]).tolist():
        rows = facts[:, TIME] == time
        try:
            ahead = _ahead(forecaster, time, until)
        except TkgError as error:
            texts.refuse(rows, str(error))
        probability[rows], cutoffs[rows] = _certain_if_happened(ahead, facts[rows, :TIME]), ahead.cutoff
    columns = {"query": np.arange(len(facts)), **named(forecaster.graph, facts), "probability": probability}
    return _as_frame(forecaster, columns, np.column_stack([facts[:, :TIME], cutoffs]), explain)


def _as_frame(forecaster: EventForecaster, columns: dict[str, Any], facts: Facts, explain: bool) -> pd.DataFrame:
    forecaster.examples.save()
    evidence = evidence_columns(forecaster.predictor, facts, np.full(len(facts), OBJECT), FOREVER) if explain else {}
    return pd.DataFrame(columns | evidence)


def _certain_if_happened(ahead: Forecast, triples: Triples) -> Float[np.ndarray, " facts"]:
    return np.where(is_among(ahead.happened, as_events(ahead.graph, triples)), 1, ahead.probabilities(triples))


def _ahead(forecaster: EventForecaster, first: int, last: int) -> Forecast:
    """Return the forecast of a range that is not over yet. Its `last` period may be `BLANK`."""
    graph, schedule, last = forecaster.graph, forecaster.schedule, first if last == BLANK else last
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
    ahead = Forecast(forecaster, span)
    gaps, lengths = forecaster.calibration.reach(ahead.cutoff)
    if round(span.gap) > gaps[-1] or round(span.length) > lengths[-1]:
        checked = f"ranges of up to {lengths[-1]} snapshots that begin up to {gaps[-1] + 1}"
        warn_of([f"The probabilities were not checked at that distance, but only for {checked} ahead."])
    return ahead


def selection_of(
    graph: Graph, entity: Any = None, relation: Any = None, new: bool = False, subject: Any = None, object: Any = None
) -> Selection:
    """Look up the names by which the user narrows the events down."""
    if subject is not None or object is not None:
        require(entity is None and not new, "One whole fact needs no --entity or --new. Leave them out.")
        triple = triple_ids(graph, subject, relation, object)
        return Selection(fact=tuple(as_events(graph, triple[None])[0].tolist()), as_asked=tuple(triple.tolist()))
    entity_id = None if entity is None else int(entity_ids(graph, [entity])[0])
    relation_id = None if relation is None else int(QueryTexts.of(relation=relation).ids(graph)[0, RELATION])
    require(relation_id != BLANK, "--relation is blank. Give a name.")
    return Selection(entity_id, relation_id, new)
