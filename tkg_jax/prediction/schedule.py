"""Which of the coming periods will have any fact. A period that has one is a snapshot."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple, cast

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from tkg_jax.data.calendar import Calendar
from tkg_jax.data.graph import TIME
from tkg_jax.runs.run import Run

_SNAPSHOTS_READ, _PERIODS_READ = 1000, 100_000
"""Only the end of the history is read."""
_SMOOTHINGS = 1e-9, 0.05, 0.5
"""The newest period's weight in a moving average. The first gives the plain mean."""
_MONTHS_IN_A_CYCLE = 1, 3, 12
_MINUTES_IN_AN_HOUR, _MINUTES_IN_A_DAY = 60, 24 * 60


class Span(NamedTuple):
    """A range of time in snapshots: how many come between the history and it, and how many it holds."""

    gap: float
    length: float


NEXT = Span(0, 1)


class Schedule:
    """The share of periods that have facts, for each phase of a cycle such as the week or the month.

    It is a moving average. The cycle and the smoothing are those that would have forecast the history best.
    """

    def __init__(self, run: Run) -> None:
        self._calendar = cast(Calendar, run.graph.calendar)
        self._snapshots = np.unique(run.graph.facts[:, TIME])[-_SNAPSHOTS_READ:]
        self._end = run.graph.num_times
        gaps = np.diff(self._snapshots)
        self._usual_gap = int(np.median(gaps)) if len(gaps) else 1

    @property
    def next_snapshot(self) -> int:
        """A model is asked for this time in place of any later one, so that the past is as old as in training."""
        return self._end - 1 + self._usual_gap

    def expect(self, first: int, last: int) -> tuple[float, Span]:
        """The probability that a range of periods after the history has a snapshot, and its expected span if so."""
        before, within = np.split(self._shares(np.arange(self._end, last + 1)), [first - self._end])
        has_snapshot = float(1 - np.prod(1 - within))
        length = within.sum() / has_snapshot if has_snapshot else 1
        return has_snapshot, Span(float(before.sum()), float(length))

    def _shares(self, periods: Int[np.ndarray, " periods"]) -> Float[np.ndarray, " periods"]:
        if self._has_facts.all():
            return np.ones(len(periods))
        cycle, by_phase = self._best_cycle
        phases = next(islice(self._phases(periods), cycle, None))
        return by_phase.reindex(phases, fill_value=self._has_facts.mean()).to_numpy()

    @cached_property
    def _has_facts(self) -> pd.Series:
        periods = np.arange(max(self._snapshots[0], self._end - _PERIODS_READ), self._end)
        return pd.Series(np.isin(periods, self._snapshots), periods, float)

    @cached_property
    def _best_cycle(self) -> tuple[int, pd.Series]:
        """Its number among `_phases`, and its shares. The best has the least squared error one period ahead."""
        has_facts, fits = self._has_facts, []
        without_cycle = has_facts.expanding().mean().shift(fill_value=0)
        for cycle, phases in enumerate(self._phases(has_facts.index.to_numpy())):
            has_come_round_twice = len(phases) > 2 * len(np.unique(phases))
            for smoothing in _SMOOTHINGS if has_come_round_twice else ():
                shares = has_facts.groupby(phases).ewm(alpha=smoothing).mean().droplevel(0).sort_index()
                forecasts = shares.groupby(phases).shift().fillna(without_cycle)
                fits.append((((forecasts - has_facts) ** 2).sum(), cycle, shares.groupby(phases).last()))
        _, cycle, by_phase = min(fits, key=lambda fit: fit[0])
        return cycle, by_phase

    def _phases(self, periods: Int[np.ndarray, " periods"]) -> Iterator[Int[np.ndarray, " periods"]]:
        """Each period's place in each cycle. The first is no cycle at all."""
        yield np.zeros_like(periods)
        yield periods % self._usual_gap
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


def _days_of_month(day: np.ndarray, month: np.ndarray) -> Iterator[Int[np.ndarray, " days"]]:
    """Counted from the month's start and to its end, in all days and in working days."""
    start, stop = month.astype("datetime64[D]"), (month + 1).astype("datetime64[D]")
    for earlier, later in (start, day), (day, stop):
        yield (later - earlier).astype(int)
        yield np.where(np.is_busday(day), np.busday_count(earlier, later), -1)
