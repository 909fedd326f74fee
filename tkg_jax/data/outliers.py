"""Finding outliers: times that lie far from the rest, as a mistyped year does."""

import numpy as np
from jaxtyping import Int

from tkg_jax.data.calendar import Calendar

_FAR = 10
"""A gap is far when it is this many times the usual one, and in a calendar also lasts most of a year."""
_MOST_OF_A_YEAR = {"minute": 300 * 24 * 60, "day": 300, "month": 10, "year": 1}
_RECURRING = 5
"""If this many gaps are up to twice the threshold, they are normal, as between seasons or in sparse first years."""
_FEW = 0.1
"""Up to this share of the rows can be outliers just by being few. More must lie far beyond the span of the rest."""


def find_outlier(times: Int[np.ndarray, " rows"], calendar: Calendar) -> tuple[int, range] | None:
    """Return the farthest outlier and the range of the other times, or None if there is no outlier."""
    counts = np.bincount(times)
    distinct = np.flatnonzero(counts)
    if len(distinct) < 2:
        return None
    stretches = np.split(distinct, 1 + np.flatnonzero(np.diff(distinct) > _longest_near_gap(distinct, calendar)))
    middle = np.searchsorted(counts.cumsum(), len(times) / 2)
    rest = next(range(stretch[0], stretch[-1] + 1) for stretch in stretches if stretch[-1] >= middle)
    distance, outlier = max((rest[0] - distinct[0], distinct[0]), (distinct[-1] - rest[-1], distinct[-1]))
    are_few = counts[rest.start : rest.stop].sum() >= min((1 - _FEW) * len(times), len(times) - 1)
    return (int(outlier), rest) if distance and (are_few or distance > _FAR * len(rest)) else None


def first_far_gap(
    history: Int[np.ndarray, " facts"], news: Int[np.ndarray, " rows"], calendar: Calendar
) -> tuple[int, int] | None:
    """Return the two times around the first far gap between the history's end and the new times, or None."""
    distinct = np.flatnonzero(np.bincount(history))
    onward = np.union1d(distinct[-1:], news[news > distinct[-1]])
    gaps = np.flatnonzero(np.diff(onward) > _longest_near_gap(distinct, calendar))
    return (int(onward[gaps[0]]), int(onward[gaps[0] + 1])) if len(gaps) else None


def _longest_near_gap(distinct: Int[np.ndarray, " times"], calendar: Calendar) -> float:
    gaps = np.sort(np.diff(distinct))[:-1]  # The longest is the one in doubt.
    usual = float(np.quantile(gaps, 0.5, method="lower")) if len(gaps) else 1
    if calendar.unit == "step":
        return usual * max(_FAR, len(distinct))  # Steps have no year to go by, only their own span.
    near = max(_FAR * usual, _MOST_OF_A_YEAR[calendar.unit] / calendar.stride)
    return 2 * near if np.sum((gaps > near) & (gaps <= 2 * near)) >= _RECURRING else near
