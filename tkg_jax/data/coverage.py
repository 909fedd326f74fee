"""How far a graph has been observed: which periods are over, and how much of the last one has been seen."""

from typing import cast

import numpy as np
from jaxtyping import Int

from tkg_jax.data.calendar import Calendar
from tkg_jax.data.graph import TIME, Facts, Graph, distinct_rows
from tkg_jax.data.occurrences import period_and_offset
from tkg_jax.data.tables.dates import SECONDS_PER_DAY

_COMPARED = 28
"""The last period is set against so many earlier snapshots."""
_NEARLY_ALL = 0.95
_LAGS = 1, 7, 24
"""A snapshot may be most like the one before it, a week of days earlier, or a day of hours earlier."""
_DEVIATIONS, _LEAST_DEVIATION = 3, 0.25
"""The second is half of a Poisson count's, on the scale of square roots."""


def share_observed(graph: Graph) -> float:
    """Return the share of the last snapshot that has been observed. It is below 1 if that period has only begun.

    What `observe` was told decides. Otherwise it has only begun if its rows stop early in it, or are far too few.
    """
    told_period, told_offset = period_and_offset(graph.observed_until)
    if told_period >= graph.num_times:
        return 1
    times, sizes, facts = _latest_snapshots(graph)
    rows = graph.occurrences.in_full(facts).rows
    is_last, offsets = rows[:, TIME] == times[-1], rows[:, TIME + 1]
    earlier = rows[~is_last, TIME:]
    dates_in_each = np.unique(earlier[distinct_rows(earlier), 0], return_counts=True)[1]
    if len(earlier) and np.median(dates_in_each) > 1:
        reached = _end_of_date(int(offsets[is_last].max()), cast(Calendar, graph.calendar))
        share = float(np.mean(offsets[~is_last] < max(reached, told_offset * (told_period == times[-1]))))
        if share < _NEARLY_ALL:
            return share
    return share_by_size(graph) if graph.observed_until or _is_short(times, sizes) else 1


def share_by_size(graph: Graph) -> float:
    """Estimate the observed share of a period that has begun, from the recent snapshots that grew larger."""
    *earlier, so_far = _latest_snapshots(graph)[1]
    return float(np.mean(so_far / np.array([size for size in earlier if size > so_far] or [so_far + 1])))


def whole_periods(graph: Graph) -> int:
    """Return the number of periods that are over. Those of them without facts are known to have been empty."""
    return graph.next_time - (share_observed(graph) < 1)


def _latest_snapshots(graph: Graph) -> tuple[Int[np.ndarray, " snapshots"], Int[np.ndarray, " snapshots"], Facts]:
    """Return their times, their sizes and their distinct facts."""
    time = graph.facts[:, TIME]
    facts = graph.facts[time >= np.unique(time)[-1 - _COMPARED :][0]]
    facts = facts[distinct_rows(facts)]
    times, sizes = np.unique(facts[:, TIME], return_counts=True)
    return times, sizes, facts


def _end_of_date(offset: int, calendar: Calendar) -> int:
    """Return the offset up to which a row shows its period to be observed.

    In a period of days, that is its whole day.
    """
    spans_days = calendar.unit in ("month", "year") or (calendar.unit == "day" and calendar.stride > 1)
    return (offset // SECONDS_PER_DAY + 1) * SECONDS_PER_DAY if spans_days else offset + 1


def _is_short(times: Int[np.ndarray, " snapshots"], sizes: Int[np.ndarray, " snapshots"]) -> bool:
    """Return whether the last snapshot is far smaller than the earlier ones led to expect."""
    gaps, (earlier, last) = np.diff(times), np.split(np.sqrt(sizes), [-1])
    lags = [lag for lag in _LAGS if len(earlier) >= lag + 3]
    if not lags or gaps[-1] > 2 * gaps[:-1].max():  # After an unusual silence, there is no usual size.
        return False
    deviation, lag = min((np.sqrt(np.mean((earlier[lag:] - earlier[:-lag]) ** 2)), lag) for lag in lags)
    expected = min(earlier[-lag], np.median(earlier))
    return bool(expected - last[0] > _DEVIATIONS * max(deviation, _LEAST_DEVIATION))
