"""Forecasting past periods from the facts before each, and setting that against what happened."""

from typing import Any

import numpy as np
import pandas as pd

from tkg_jax._util.errors import require
from tkg_jax._util.progress import progress_bar
from tkg_jax.data.coverage import whole_periods
from tkg_jax.data.graph import TIME
from tkg_jax.evaluation.protocol import Protocol
from tkg_jax.prediction.activity import WHOLE, Snapshots, Triples, among, largest
from tkg_jax.prediction.baseline import Frequency
from tkg_jax.prediction.calibration import Calibration, require_probabilities
from tkg_jax.prediction.candidates import Selection
from tkg_jax.prediction.events import require_top, selection_of
from tkg_jax.prediction.outlook import Forecast, as_events
from tkg_jax.prediction.queries import BLANK, named, time_id
from tkg_jax.prediction.schedule import Schedule, Span
from tkg_jax.prediction.track_record import Backtest, ForecastEvaluation
from tkg_jax.runs.run import Run, RunOrPath, ready_to_answer

_NOT_EXPECTED = 1e-6
"""An empty period is scored unless its probability of having any fact, as of the snapshot before, was below this."""
_EMPTY_PERIODS, _EMPTY_PER_SNAPSHOT = 366, 2
"""A backtest scores at most the larger of these numbers of empty periods."""


def backtest(
    run: RunOrPath,
    *,
    start: Any = None,
    until: Any = None,
    top: int = 10,
    entity: Any = None,
    new: bool = False,
    subject: Any = None,
    relation: Any = None,
    object: Any = None,
    progress: bool = True,
) -> Backtest:
    """Forecast each period after those that the run learned from, observed ones too, and see what came true.

    Each forecast is the one that `forecast` would have given with the facts before its period. The run stays as it is.

    Args:
        run: a forecaster's run, or its folder.
        start: the first period, as `--from`. By default, the first after validation.
        until: the last period. By default, the last that the run has been observed through.
        top: how many events the model and the frequency baseline each list for a period.
        entity: only events with this subject or object.
        new: only events that had never happened.
        subject: with `relation` and `object`: only this one fact.
        relation: only events with this relation.
        object: see `subject`.
        progress: show a bar on a terminal.

    Returns:
        The track record, with `to_dict()` for the figures, `to_frame()` for the events and `plot()` for a picture.
    """
    require_top(top)
    run = ready_to_answer(run)
    require_probabilities(run)
    selection = selection_of(run.graph, entity=entity, new=new, subject=subject, relation=relation, object=object)
    first, last = _scorable(run, time_id(run.graph, start), time_id(run.graph, until))
    return Backtest(run.graph, top, *_replay(run, _weighted_spans(run, first, last), top, selection, progress))


def evaluate_forecasts(
    run: RunOrPath,
    *,
    split: str = "test",
    top: int = 10,
    in_sample: bool = False,
    progress: bool = True,
) -> ForecastEvaluation:
    """A `backtest` of a held-out split's snapshots, without the events that were observed since.

    Periods without any fact are not scored, so both methods give their probabilities for a period that has facts.

    Args:
        run: a forecaster's run, or its folder.
        split: test or valid.
        top: how many events the model and the baseline each list for a snapshot.
        in_sample: accept the validation split, on which the best epoch was chosen. The result then says so.
        progress: show a bar on a terminal.

    Returns:
        The listed `events`, with `to_dict()` for the figures and `plot()` for the reliability plot.
    """
    require_top(top)
    run = ready_to_answer(run).before_observing()
    run.task.require_held_out()
    facts, is_in_sample = run.graph.split(Protocol(split).split), split == "valid"
    require(
        in_sample or not is_in_sample,
        "The run's best epoch was chosen on the validation split, so these would be no forecasts of it. "
        "Use --split test, or add --in-sample.",
    )
    times = np.unique(facts[:, TIME])
    # What has not come yet in a period that has only begun is no miss.
    spans = [(Span(time, time), 1.0) for time in times[times < max(whole_periods(run.graph), times[0] + 1)].tolist()]
    events, happened = _replay(run, spans, top, Selection(), progress)
    return ForecastEvaluation(run.graph, top, events.assign(in_sample=is_in_sample), happened, split)


def surprises(
    run: RunOrPath, *, time: Any = None, top: int = 10, entity: Any = None, new: bool = False, relation: Any = None
) -> pd.DataFrame:
    """The events of a past period that were least expected, and the most expected ones that did not come.

    Args:
        run: a forecaster's run, or its folder.
        time: a period that `backtest` can score. By default, the last that the run has been observed through.
        top: how many events of each kind.
        entity: only events with this subject or object.
        new: only events that had never happened.
        relation: only events with this relation.

    Returns:
        The columns `happened`, `rank`, `subject`, `relation`, `object` and `probability`. `attrs` has the `time`, and
        in `with_new_names` the number of its events that no forecast could list, as they brought a new name.
    """
    require_top(top)
    run = ready_to_answer(run)
    require_probabilities(run)
    graph, period = run.graph, time_id(run.graph, time)
    selection = selection_of(graph, entity=entity, new=new, relation=relation)
    _, period = _scorable(run, period, period)
    ahead = Forecast(run, run.cached(Schedule).expect(period, period, period))
    happened = _what_happened(ahead, selection)
    is_seen = ahead.candidates.allowed.is_seen(happened.T, ahead.cutoff)
    of_happened = ahead.probabilities(happened[is_seen])
    least = largest(-of_happened, top)
    missed, of_missed = ahead.likeliest(top, selection, without=happened)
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


def _scorable(run: Run, first: int, last: int) -> tuple[int, int]:
    """Validation counts as learned from, since it chose the best epoch. A period that has only begun must be named."""
    label, end = run.graph.calendar.label, run.graph.next_time - 1
    learned = max(run.task.last_fitted_time, int(run.graph.valid[:, TIME].max()))
    first = learned + 1 if first == BLANK else first
    last = min(max(whole_periods(run.graph) - 1, first), end) if last == BLANK else last
    require(
        first > learned,
        f"{run.model} learned from the facts up to {label(learned)}, so it has no forecast of {label(first)}. "
        f"The first date that it can score is {label(learned + 1)}.",
    )
    require(
        max(first, last) <= end,
        f"The history ends at {label(end)}, so there is nothing to score at {label(max(first, last))}. "
        f"Add later events with `tkg-jax observe`.",
    )
    require(last >= first, f"The range from {label(first)} until {label(last)} is empty. Give a later --until.")
    return first, last


def _weighted_spans(run: Run, first: int, last: int) -> list[tuple[Span, float]]:
    """Return each period to score, as it looked before it began, and the number of periods that it stands for.

    A sparse history can have thousands of empty periods for each snapshot. Of those, a seeded sample is scored.
    """
    history, schedule = run.cached(Snapshots), run.cached(Schedule)
    begin, stop = history.count_before(first), history.count_before(last + 1)
    snapshots, silences = history.times[begin:stop], []
    for before, after in zip(history.times[begin - 1 : stop].tolist(), [*snapshots.tolist(), last + 1], strict=True):
        silences.append(before + 1 + np.flatnonzero(schedule.shares(before + 1, after - 1) >= _NOT_EXPECTED))
    empty = np.concatenate(silences)
    empty = empty[empty >= first]
    drawn = np.random.default_rng(0).permutation(empty)[: max(_EMPTY_PERIODS, _EMPTY_PER_SNAPSHOT * len(snapshots))]
    weights = dict.fromkeys(snapshots.tolist(), 1.0) | {time: len(empty) / len(drawn) for time in drawn.tolist()}
    return [(schedule.expect(time, time, time), weight) for time, weight in sorted(weights.items())]


def _replay(
    run: Run, spans: list[tuple[Span, float]], top: int, selection: Selection, progress: bool
) -> tuple[pd.DataFrame, pd.Series]:
    """Return the events that either method listed, and how many happened in each period."""
    require(spans, "These periods have no facts, and none were expected. Give a longer range.")
    history, examples = run.cached(Snapshots), run.cached(Calibration).examples
    past = history.groups[WHOLE].triples
    is_wanted = selection.keeps(past, are_new=False) & (as_events(run.graph, past) == past).all(axis=1)
    baseline, listed, counts = Frequency(history, is_wanted, top, spans[0][0].first), [], {}
    with progress_bar("Forecasting", visible=progress) as report:
        for span, weight in spans:
            ahead = Forecast(run, span)
            baseline.advance(span.first)
            happened = _what_happened(ahead, selection)
            listed.append(_listed_events(ahead, baseline, top, selection, happened, weight))
            counts[span.first] = len(happened)
            if len(ahead.happened):
                _ = examples[history.count_before(span.first)]  # For later fits, while its candidates are at hand.
            report(len(counts) / len(spans))
    return pd.DataFrame({name: np.concatenate([own[name] for own in listed]) for name in listed[0]}), pd.Series(counts)


def _what_happened(ahead: Forecast, selection: Selection) -> Triples:
    return ahead.happened[selection.keeps(ahead.happened, are_new=ahead.candidates.activity.is_new(ahead.happened))]


def _listed_events(
    ahead: Forecast, baseline: Frequency, top: int, selection: Selection, happened: Triples, weight: float
) -> dict[str, np.ndarray]:
    (of_model, probabilities), frequent = ahead.likeliest(top, selection), baseline.likeliest()
    others = frequent[~among(frequent, of_model)]
    triples = np.vstack([of_model, others])
    return {
        **dict(zip(("subject", "relation", "object"), triples.T, strict=True)),
        "time": np.full(len(triples), ahead.span.first),
        "happened": among(triples, happened),
        "model": np.append(probabilities, ahead.probabilities(others)),
        "frequency": ahead.span.has_snapshot * baseline.probabilities(triples),
        "listed_by_model": np.arange(len(triples)) < len(of_model),
        "listed_by_frequency": among(triples, frequent),
        "weight": np.full(len(triples), weight),
    }
