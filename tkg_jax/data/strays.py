"""Times that lie far from the rest, as a mistyped year does."""

import numpy as np
from jaxtyping import Int

from tkg_jax.data.calendar import Calendar

_FAR = 10
"""A gap is far when it is this many times the usual one, and in a calendar also lasts most of a year."""
_MOST_OF_A_YEAR = {"minute": 300 * 24 * 60, "day": 300, "month": 10, "year": 1}
_RECURRING = 5
"""So many gaps that are barely far are a habit of the data, as between seasons or in its sparse first years."""
_FEW = 0.1
"""The share of the rows that can be strays merely by being few. More must lie far beyond the rest's whole span."""


def find_stray(times: Int[np.ndarray, " rows"], calendar: Calendar) -> tuple[int, range] | None:
    """The farthest time outside the stretch that holds the middle row, and that stretch; or None if all is well."""
    counts = np.bincount(times)
    distinct = np.flatnonzero(counts)
    if len(distinct) < 2:
        return None
    stretches = np.split(distinct, 1 + np.flatnonzero(np.diff(distinct) > _longest_near_gap(distinct, calendar)))
    middle = np.searchsorted(counts.cumsum(), len(times) / 2)
    rest = next(range(stretch[0], stretch[-1] + 1) for stretch in stretches if stretch[-1] >= middle)
    distance, stray = max((rest[0] - distinct[0], distinct[0]), (distinct[-1] - rest[-1], distinct[-1]))
    are_few = counts[rest.start : rest.stop].sum() >= min((1 - _FEW) * len(times), len(times) - 1)
    return (int(stray), rest) if distance and (are_few or distance > _FAR * len(rest)) else None


def first_far_gap(
    history: Int[np.ndarray, " facts"], news: Int[np.ndarray, " rows"], calendar: Calendar
) -> tuple[int, int] | None:
    """The two times around the first far gap, on the way from the history's end through the new times."""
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
