"""Which of the coming periods will have any fact. A period that has one is a snapshot."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple, cast

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from tkg_jax.data.calendar import Calendar
from tkg_jax.tasks import Task, usual_gap

_PERIODS_READ = 50_000
"""Only the end of a long history is read: between this many periods and twice as many."""
_SMOOTHINGS = 1e-9, 0.05, 0.5
"""The newest period's weight in a moving average. The first gives the plain mean."""
_REGULAR = 0.25
"""The usual gap is tried as a cycle if this share of the gaps has exactly its length."""
_MONTHS_IN_A_CYCLE = 1, 3, 12
_MINUTES_IN_AN_HOUR, _MINUTES_IN_A_DAY = 60, 24 * 60


class Span(NamedTuple):
    """The periods that are forecast. By default, they hold one snapshot, which follows the history."""

    first: int
    last: int
    has_snapshot: float = 1
    """The probability that they have any fact."""
    gap: float = 0
    """How many snapshots are expected between the history and them."""
    length: float = 1
    """How many snapshots they are expected to hold, if they hold any."""


class _Average(NamedTuple):
    """A moving average over the periods of each phase of a cycle. An entry depends on no later period."""

    cycle: int
    """The cycle's position among those that `_phases` yields."""
    phases: Int[np.ndarray, " periods"]
    shares: Float[np.ndarray, " periods"]
    errors: Float[np.ndarray, " periods+1"]
    """The running sum of its squared errors, one period ahead."""
    distinct_phases: Int[np.ndarray, " periods"]


class SnapshotSchedule:
    """The share of periods that have facts, for each phase of a cycle such as the week or the month.

    It is a moving average. The cycle and the smoothing are those that would have forecast the history best.
    Each method reads the periods before its `cutoff`, and takes those without facts to have been empty.
    """

    def __init__(self, task: Task) -> None:
        self._task, self._calendar = task, cast(Calendar, task.graph.calendar)
        self._times, self._end = task.snapshot_times, task.graph.next_time
        self._averages = lru_cache(maxsize=2)(self._fit_averages)

    def expect(self, cutoff: int, first: int, last: int) -> Span:
        """Return what to expect of a range of periods from the cutoff on."""
        before, within = np.split(self.shares(cutoff, last), [first - cutoff])
        has_snapshot = float(1 - np.prod(1 - within))
        length = within.sum() / has_snapshot if has_snapshot else 1
        return Span(first, last, has_snapshot, float(before.sum()), float(length))

    def shares(self, cutoff: int, last: int) -> Float[np.ndarray, " periods"]:
        """Return the probability that each period from the cutoff to `last` has any fact."""
        latest, periods = self._task.recent_snapshots(cutoff), np.arange(cutoff, last + 1)
        if len(latest) == cutoff - latest[0] or not len(periods):
            return np.ones(len(periods))
        rhythm = _rhythm(latest)
        start = max(int(self._times[0]), (cutoff // _PERIODS_READ - 1) * _PERIODS_READ)
        errors_from, known = max(latest[0] - start, 0), cutoff - start
        seen_twice = (
            average
            for average in self._averages(start, rhythm)
            if not average.cycle or known > 2 * average.distinct_phases[known - 1]
        )
        best = min(seen_twice, key=lambda average: average.errors[known] - average.errors[errors_from])
        by_phase = pd.Series(best.shares[:known]).groupby(best.phases[:known]).last()
        phases = next(islice(self._phases(periods, rhythm), best.cycle, None))
        return by_phase.reindex(phases, fill_value=len(latest) / (cutoff - latest[0])).to_numpy()

    def _fit_averages(self, start: int, rhythm: int) -> list[_Average]:
        periods = np.arange(start, min(start + 2 * _PERIODS_READ, self._end))
        has_facts, averages = pd.Series(np.isin(periods, self._times), dtype=float), []
        without_cycle = has_facts.expanding().mean().shift(fill_value=0)
        for cycle, phases in enumerate(self._phases(periods, rhythm)):
            distinct_phases = np.cumsum(~pd.Index(phases).duplicated())
            for smoothing in _SMOOTHINGS:
                shares = has_facts.groupby(phases).ewm(alpha=smoothing).mean().droplevel(0).sort_index()
                forecasts = shares.groupby(phases).shift().fillna(without_cycle)
                errors = np.append(0, np.cumsum((forecasts - has_facts) ** 2))
                averages.append(_Average(cycle, phases, shares.to_numpy(), errors, distinct_phases))
        return averages

    def _phases(self, periods: Int[np.ndarray, " periods"], rhythm: int) -> Iterator[Int[np.ndarray, " periods"]]:
        """Yield each period's place in each cycle. The first is no cycle at all."""
        yield np.zeros_like(periods)
        yield periods % rhythm
        if self._calendar.unit == "step":
            return
        moments = self._calendar.moments(periods)
        dates = pd.DatetimeIndex(moments.astype("datetime64[s]"))
        minute = np.asarray(dates.hour * _MINUTES_IN_AN_HOUR + dates.minute)
        yield minute
        yield np.asarray(dates.day_of_week) * _MINUTES_IN_A_DAY + minute
        month = moments.astype("datetime64[M]")
        for day in _days_of_month(moments.astype("datetime64[D]"), month):
            for months in _MONTHS_IN_A_CYCLE:
                yield (day * months + month.astype(int) % months) * _MINUTES_IN_A_DAY + minute


def _rhythm(times: Int[np.ndarray, " snapshots"]) -> int:
    """Return the usual gap if the snapshots keep to it, and else 1."""
    gap, gaps = usual_gap(times), np.diff(times)
    return gap if np.sum(gaps == gap) >= max(_REGULAR * len(gaps), 2) else 1


def _days_of_month(day: np.ndarray, month: np.ndarray) -> Iterator[Int[np.ndarray, " days"]]:
    """Yield each day's distance from the month's start and to its end, in all days and in working days."""
    start, stop = month.astype("datetime64[D]"), (month + 1).astype("datetime64[D]")
    for earlier, later in (start, day), (day, stop):
        yield (later - earlier).astype(int)
        yield np.where(np.is_busday(day), np.busday_count(earlier, later), -1)
