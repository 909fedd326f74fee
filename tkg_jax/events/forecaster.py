"""The probability that each triple of ids occurs in a range of periods, for both `forecast` and `backtest`."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from jaxtyping import Float

from tkg_jax._util.errors import require
from tkg_jax.answers.allowed import AllowedAnswers
from tkg_jax.data.coverage import share_observed
from tkg_jax.data.graph import OBJECT, SUBJECT, TIME, Graph, distinct_rows
from tkg_jax.data.occurrences import is_among
from tkg_jax.evaluation.protocol import Queries
from tkg_jax.evaluation.scores import largest
from tkg_jax.events.activity import GroupedHistory, Triples
from tkg_jax.events.calibration import Calibration, Fits
from tkg_jax.events.candidates import DescribedEvents, EventCandidates, Selection
from tkg_jax.events.examples import CalibrationExamples, ExampleCache
from tkg_jax.events.schedule import SnapshotSchedule, Span
from tkg_jax.predictor import GivesProbabilities, Predictor

_SHORTLIST_FACTOR = 4
"""Before several estimates are mixed, each shortlists this many times the number of events that were asked for."""
_NO_EVENTS = np.zeros((0, 3), int)


def can_forecast_events(predictor: Predictor) -> bool:
    return predictor.task.forecasts and isinstance(predictor, GivesProbabilities)


class EventForecaster:
    """A forecaster's predictor, with all that is built once to give the probabilities of events.

    Args:
        predictor: one that `can_forecast_events`.
        cache: where to keep the examples that the calibration has scored, for later processes.
        inherit: returns the calibration of the earlier run, if this predictor was retrained on all facts.
    """

    def __init__(
        self, predictor: Predictor, cache: ExampleCache | None = None, inherit: Callable[[], Fits | None] = lambda: None
    ) -> None:
        self.predictor, self.task, self.graph = predictor, predictor.task, predictor.graph
        self.history, self.schedule = GroupedHistory(self.graph.facts), SnapshotSchedule(self.task)
        allowed = AllowedAnswers(self.task, seen_only=True)
        self.candidates = lru_cache(maxsize=1)(
            lambda cutoff: EventCandidates(predictor, allowed, self.history.activity(cutoff), cutoff)
        )
        self.examples = CalibrationExamples(self.task, self.history, self.candidates, cache)
        self.calibration = Calibration(self.task, self.history, self.examples, inherit)
        self.just_ended, self.renewal = _just_ended(self.graph)

    def score_relations(self, queries: Queries) -> Float[np.ndarray, "queries relations"]:
        """Score each relation between two entities by the logarithm of that event's probability."""
        time, relations = queries.time, len(self.graph.relations)
        require(time > self.history.times[0], "A relation is forecast from earlier facts. Ask for a later time.")
        span = self.schedule.expect(min(time, self.graph.next_time), time, time)._replace(has_snapshot=1)
        # In a query for the relation, `queries.relation` holds the object.
        columns = np.broadcast_arrays(queries.subject[:, None], np.arange(relations), queries.relation[:, None])
        probability = Forecast(self, span).probabilities(np.stack(columns, axis=-1).reshape(-1, 3))
        self.examples.save()
        return np.log(probability.clip(min=np.finfo(float).tiny)).reshape(-1, relations)


class _Outlook:
    """The calibrated probabilities of directed facts, from the whole snapshots before a time."""

    def __init__(self, forecaster: EventForecaster, span: Span, before: int) -> None:
        self._span, self._calibration, self._renewal = span, forecaster.calibration, forecaster.renewal
        self._ended = forecaster.just_ended[: None if span.first >= forecaster.graph.num_times else 0]
        self.cutoff = min(before, forecaster.task.next_snapshot(min(before, span.first)))
        self._calibration.fit(self.cutoff, span)  # First, so that a model reads the history in the order of time.
        self.candidates = forecaster.candidates(self.cutoff)

    def probabilities(self, events: DescribedEvents) -> Float[np.ndarray, " facts"]:
        """Return the probabilities, given that the span has any fact."""
        is_possible = self.candidates.allowed.is_possible(events.triples.T, self.cutoff)
        probability = is_possible * self._calibration(events, self.cutoff, self._span)
        renewed = 1 - (1 - self._renewal) ** max(self._span.length, 1)
        return np.where(is_among(self._ended, events.triples), probability.clip(max=renewed), probability)


class Forecast:
    """The events of a span, from the facts before it.

    Attributes:
        happened: the events that the span is known to have had. The probabilities do not use them.
    """

    def __init__(self, forecaster: EventForecaster, span: Span) -> None:
        self.graph, self.span, history = forecaster.graph, span, forecaster.history
        happened = as_events(self.graph, history.between(span.first, span.last)[:, :TIME])
        self.happened = happened[distinct_rows(happened)]
        latest = self.graph.num_times - 1
        self._observed = share_observed(self.graph) if span.first > latest else 1
        self._so_far = history.between(latest, latest)[:, :TIME]
        self._outlooks = []
        if self._observed < 1:
            self._of_incomplete = _Outlook(forecaster, Span(latest, latest), latest)
            self._outlooks.append(_Outlook(forecaster, span._replace(gap=span.gap + 1), latest))
        self._outlooks.append(_Outlook(forecaster, span, span.first if len(happened) else span.last))
        self.cutoff, self.candidates = self._outlooks[-1].cutoff, self._outlooks[-1].candidates

    def likeliest(
        self, top: int, selection: Selection, without: Triples = _NO_EVENTS
    ) -> tuple[Triples, Float[np.ndarray, " facts"]]:
        """Return the best events first, and ties in the order of the ids."""
        is_mixed = is_mirrored(self.graph) or self._observed < 1
        shortlists = []
        for outlook in self._outlooks:
            events = outlook.candidates.for_a_list(top, selection)
            triples, probability = events.triples, outlook.probabilities(events)
            is_left = ~is_among(without, as_events(self.graph, triples))
            best = np.flatnonzero(is_left)[largest(probability[is_left], _SHORTLIST_FACTOR * top if is_mixed else top)]
            if not is_mixed:
                return triples[best], self.span.has_snapshot * probability[best]
            shortlists.append(triples[best])
        triples = as_events(self.graph, np.vstack(shortlists))
        triples = triples[distinct_rows(triples)]
        triples = triples[selection.keeps(triples, are_new=self.candidates.activity.is_new(triples))]
        probability = self._both_ways(triples)
        best = largest(probability, top)
        return triples[best], self.span.has_snapshot * probability[best]

    def probabilities(self, triples: Triples) -> Float[np.ndarray, " facts"]:
        return self.span.has_snapshot * self._both_ways(triples)

    def _both_ways(self, triples: Triples) -> Float[np.ndarray, " facts"]:
        """Under `--mirror`, a fact and its reverse are two estimates of one event."""
        if not is_mirrored(self.graph):
            return self._directed(triples)
        return self._directed(np.vstack([triples, triples[:, ::-1]])).reshape(2, -1).mean(axis=0)

    def _directed(self, triples: Triples) -> Float[np.ndarray, " facts"]:
        """If the last period is incomplete, mix the forecast that skips it with the one that treats it as complete."""
        outlooks = self._outlooks if self._observed == 1 else [self._of_incomplete, *self._outlooks]
        estimates = [outlook.probabilities(outlook.candidates.describe(triples)) for outlook in outlooks]
        if self._observed == 1:
            return estimates[0]
        prior, skipping, as_whole = estimates
        has_come = is_among(self._so_far, triples)
        # By Bayes' rule, a fact that has not come yet keeps this share of its probability for the period.
        kept = (1 - self._observed) / (1 - self._observed * np.where(has_come, 0, prior))
        # For a fact that has already come, the rest of the period can only add evidence, so never lower its estimate.
        return as_whole + kept * np.where(has_come, (skipping - as_whole).clip(min=0), skipping - as_whole)


def _just_ended(graph: Graph) -> tuple[Triples, float]:
    """Return the intervals that end with the history, and the share of earlier ends after which the fact went on.

    A model cannot see these ends and expects the facts to go on, so that share is used to cap their probability.
    """
    ends = graph.known_ends
    is_latest = ends[:, TIME] == graph.num_times - 1
    if not is_latest.any():
        return ends[:0, :TIME], 1
    went_on = is_among(graph.facts, ends[~is_latest] + np.array([0, 0, 0, 1]))
    latest = ends[is_latest, :TIME]
    return latest[~is_among(graph.open_triples, latest)], (went_on.sum() + 0.5) / (len(went_on) + 1)


def is_mirrored(graph: Graph) -> bool:
    return bool(graph.reading.get("mirror"))


def as_events(graph: Graph, triples: Triples) -> Triples:
    """Return the triple that stands for each one's event: under `--mirror`, the one that has the lower id first."""
    return np.where(is_mirrored(graph) & (triples[:, [SUBJECT]] > triples[:, [OBJECT]]), triples[:, ::-1], triples)
