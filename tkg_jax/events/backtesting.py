"""Forecasting past periods from the facts before each, and setting that against what happened."""

import numpy as np
import pandas as pd
from jaxtyping import Int

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.progress import progress_bar
from tkg_jax.answers.queries import named
from tkg_jax.data.coverage import whole_periods
from tkg_jax.data.graph import TIME, Graph
from tkg_jax.data.kinds import BLANK
from tkg_jax.data.occurrences import is_among
from tkg_jax.evaluation.protocol import Protocol
from tkg_jax.evaluation.scores import largest
from tkg_jax.events.activity import WHOLE, Triples
from tkg_jax.events.baseline import Frequency
from tkg_jax.events.candidates import Selection
from tkg_jax.events.forecaster import EventForecaster, Forecast, as_events
from tkg_jax.events.schedule import Span
from tkg_jax.events.track_record import Backtest, ForecastEvaluation
from tkg_jax.tasks import Task

_NOT_EXPECTED = 1e-6
"""An empty period is scored unless its probability of having any fact, as of the snapshot before, was below this."""
_EMPTY_PERIODS, _EMPTY_PER_SNAPSHOT = 366, 2
"""A backtest scores at most this many empty periods, or this many per snapshot if that is more."""
_MOST_SCORED = 10_000
"""The most snapshots that a backtest scores. Each takes a whole forecast, so a stream in seconds would take hours."""


def backtest_periods(
    forecaster: EventForecaster, first: int, last: int, top: int, selection: Selection, progress: bool
) -> Backtest:
    """Score the forecast of each period in a range. A `BLANK` end reaches as far as it can."""
    spans = _weighted_spans(forecaster, *_scorable(forecaster.task, first, last))
    return Backtest(forecaster.graph, top, *_replay(forecaster, spans, top, selection, progress))


def backtest_split(forecaster: EventForecaster, split: str, top: int, progress: bool) -> ForecastEvaluation:
    """Score the forecast of each snapshot of a held-out split."""
    graph = forecaster.graph
    times = np.unique(graph.split(Protocol(split).split)[:, TIME])
    _require_few_snapshots(graph, times)
    # What has not come yet in a period that has only begun is no miss.
    spans = [(Span(time, time), 1.0) for time in times[times < max(whole_periods(graph), times[0] + 1)].tolist()]
    events, happened = _replay(forecaster, spans, top, Selection(), progress)
    return ForecastEvaluation(graph, top, events.assign(in_sample=split == "valid"), happened, split)


def surprises_of(forecaster: EventForecaster, period: int, top: int, selection: Selection) -> pd.DataFrame:
    """List a period's least expected events, and the most expected that did not come. `BLANK` is the last period."""
    graph, (_, period) = forecaster.graph, _scorable(forecaster.task, period, period)
    forecast = Forecast(forecaster, forecaster.schedule.expect(period, period, period))
    happened = _what_happened(forecast, selection)
    is_seen = forecast.candidates.allowed.is_seen(happened.T, forecast.cutoff)
    of_happened = forecast.probabilities(happened[is_seen])
    least = largest(-of_happened, top)
    missed, of_missed = forecast.likeliest(top, selection, without=happened)
    events = pd.DataFrame(
        {
            "happened": np.repeat([True, False], [len(least), len(missed)]),
            "rank": 1 + np.append(np.arange(len(least)), np.arange(len(missed))),
            **named(graph, np.vstack([happened[is_seen][least], missed])),
            "probability": np.append(of_happened[least], of_missed),
        }
    )
    events.attrs = {"time": graph.calendar.label(period), "with_new_names": int(np.sum(~is_seen))}
    return events


def _scorable(task: Task, first: int, last: int) -> tuple[int, int]:
    """Fill in the `BLANK` ends of a range, and refuse it unless all of it lies between training and the history's end.

    Validation counts as learned from, since it chose the best epoch. An incomplete period is left out by default.
    """
    label, end = task.graph.calendar.label, task.graph.next_time - 1
    learned = max(task.last_fitted_time, int(task.graph.valid[:, TIME].max()))
    first = learned + 1 if first == BLANK else first
    last = min(max(whole_periods(task.graph) - 1, first), end) if last == BLANK else last
    require(
        first > learned,
        f"{task.model} learned from the facts up to {label(learned)}, so it has no forecast of {label(first)}. "
        f"The first date that it can score is {label(learned + 1)}.",
    )
    require(
        max(first, last) <= end,
        f"The history ends at {label(end)}, so there is nothing to score at {label(max(first, last))}. "
        f"Add later events with `tkg-jax observe`.",
    )
    require(last >= first, f"The range from {label(first)} until {label(last)} is empty. Give a later --until.")
    return first, last


def _require_few_snapshots(graph: Graph, times: Int[np.ndarray, " snapshots"]) -> None:
    if len(times) > _MOST_SCORED:
        raise TkgError(
            f"A backtest scores at most {_MOST_SCORED:,} periods with facts, and this one has {len(times):,}. "
            f"Use `tkg-jax backtest --until {graph.calendar.label(times[_MOST_SCORED - 1])}`, "
            f"or train on a longer --period."
        )


def _weighted_spans(forecaster: EventForecaster, first: int, last: int) -> list[tuple[Span, float]]:
    """Return each period to score, as it looked before it began, and the number of periods that it stands for.

    A sparse history can have thousands of empty periods for each snapshot. Of those, a seeded sample is scored.
    """
    history, schedule = forecaster.history, forecaster.schedule
    begin, stop = history.count_before(first), history.count_before(last + 1)
    snapshots, silences = history.times[begin:stop], []
    _require_few_snapshots(forecaster.graph, snapshots)
    for before, after in zip(history.times[begin - 1 : stop].tolist(), [*snapshots.tolist(), last + 1], strict=True):
        silences.append(before + 1 + np.flatnonzero(schedule.shares(before + 1, after - 1) >= _NOT_EXPECTED))
    empty = np.concatenate(silences)
    empty = empty[empty >= first]
    drawn = np.random.default_rng(0).permutation(empty)[: max(_EMPTY_PERIODS, _EMPTY_PER_SNAPSHOT * len(snapshots))]
    weights = dict.fromkeys(snapshots.tolist(), 1.0) | {time: len(empty) / len(drawn) for time in drawn.tolist()}
    return [(schedule.expect(time, time, time), weight) for time, weight in sorted(weights.items())]


def _replay(
    forecaster: EventForecaster, spans: list[tuple[Span, float]], top: int, selection: Selection, progress: bool
) -> tuple[pd.DataFrame, pd.Series]:
    """Return the events that either method listed, and how many happened in each period."""
    require(spans, "These periods have no facts, and none were expected. Give a longer range.")
    history, examples = forecaster.history, forecaster.examples
    past = history.groups[WHOLE].triples
    is_wanted = selection.keeps(past, are_new=False) & (as_events(forecaster.graph, past) == past).all(axis=1)
    baseline, listed, counts = Frequency(history, is_wanted, top, spans[0][0].first), [], {}
    with progress_bar("Forecasting", visible=progress) as report:
        for span, weight in spans:
            forecast = Forecast(forecaster, span)
            baseline.advance(span.first)
            happened = _what_happened(forecast, selection)
            listed.append(_listed_events(forecast, baseline, top, selection, happened, weight))
            counts[span.first] = len(happened)
            if len(forecast.happened):
                _ = examples[history.count_before(span.first)]  # Cache it for calibration while that is cheap.
            report(len(counts) / len(spans))
    return pd.DataFrame({name: np.concatenate([own[name] for own in listed]) for name in listed[0]}), pd.Series(counts)


def _what_happened(forecast: Forecast, selection: Selection) -> Triples:
    happened = forecast.happened
    return happened[selection.keeps(happened, are_new=forecast.candidates.activity.is_new(happened))]


def _listed_events(
    forecast: Forecast, baseline: Frequency, top: int, selection: Selection, happened: Triples, weight: float
) -> dict[str, np.ndarray]:
    (of_model, probabilities), frequent = forecast.likeliest(top, selection), baseline.likeliest()
    others = frequent[~is_among(of_model, frequent)]
    triples = np.vstack([of_model, others])
    return {
        **dict(zip(("subject", "relation", "object"), triples.T, strict=True)),
        "time": np.full(len(triples), forecast.span.first),
        "happened": is_among(happened, triples),
        "model": np.append(probabilities, forecast.probabilities(others)),
        "frequency": forecast.span.has_snapshot * baseline.probabilities(triples),
        "listed_by_model": np.arange(len(triples)) < len(of_model),
        "listed_by_frequency": is_among(frequent, triples),
        "weight": np.full(len(triples), weight),
    }
