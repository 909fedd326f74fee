"""Choosing the length of a period, and finding the step of a calendar in which a time lies."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from tkg_jax._util.errors import TkgError, require
from tkg_jax.data.calendar import NUMPY_UNITS, Calendar, Unit
from tkg_jax.data.graph import MAX_TIMES
from tkg_jax.data.tables.dates import PRECISIONS, SECONDS_PER_DAY, STEP, UNKNOWN, BadDate, ParsedTimes, parse_times


class Period(NamedTuple):
    """The length of a snapshot, such as 7 days."""

    unit: Unit
    stride: int = 1


_NAMES = {
    "minutes?|mins?": Period("minute"),
    "hours?|hourly|h": Period("minute", 60),
    "days?|daily|d": Period("day"),
    "weeks?|weekly|w": Period("day", 7),
    "months?|monthly|mo": Period("month"),
    "quarters?|quarterly|q": Period("month", 3),
    "years?|yearly|y": Period("year"),
    "steps?|": Period("step"),
}
_SECONDS_IN = {"minute": 60, "day": SECONDS_PER_DAY, "month": 31 * SECONDS_PER_DAY, "year": 366 * SECONDS_PER_DAY}
_A_MONDAY = 4
_DAYS_IN = {
    Period("year"): 365,
    Period("month", 6): 183,
    Period("month", 3): 91,
    Period("month"): 30,
    Period("day", 7): 7,
}
_NEARLY_ALL = 0.9
_SLACK_DAYS = 4
"""How far a regular date may move, since months differ in length and holidays shift it."""
_MAX_OFFSET = np.iinfo(np.int32).max
_MAX_DATED_PERIODS = 33_000_000
"""The most periods that a table with dates may span: 63 years of minutes. A longer span is likely a mistyped date."""
_TELLING_TIMES = 10
"""The least number of times that shows an even spacing. Fewer may be evenly spaced by chance."""


def parse_period(text: str) -> Period:
    for pattern, (unit, stride) in _NAMES.items():
        if match := re.fullmatch(rf"(\d{{0,18}})[ -]?(?:{pattern})", text.strip().lower()):
            stride *= int(match[1] or 1)
            is_possible = 0 < stride * _SECONDS_IN.get(unit, 1) <= (10**18 if unit == "step" else 10**12)
            require(is_possible, f"--period {text!r} is empty, or longer than any calendar. Use one like 6h or 4year.")
            return Period(unit, stride)
    raise TkgError(f"Unknown --period {text!r}. Use one like 15min, 6h, day, week, month, quarter or year.")


def period_for(calendar: Calendar, steps: float, *, in_seconds: bool) -> str:
    """Return a round `--period` of at least so many of a calendar's steps, whose plain numbers may be seconds."""
    length = steps * calendar.stride * _SECONDS_IN.get(calendar.unit, 1)
    if not (calendar.has_dates or in_seconds):
        return str(10 ** int(np.ceil(np.log10(length))))
    periods = {name: parse_period(name) for name in ("hour", "day", "week", "month")}
    return next((name for name, (unit, stride) in periods.items() if stride * _SECONDS_IN[unit] >= length), "year")


def is_below_a_day(period: Period | Calendar) -> bool:
    """Tell whether a period needs times of day. Only then are times with an offset converted to UTC."""
    return period.unit == "minute" and period.stride < 24 * 60


def _in_units(values: Int[np.ndarray, "*n"], unit: Unit) -> Int[np.ndarray, "*n"]:
    """Convert seconds since 1970 to whole units since 1970. Step numbers stay as they are."""
    if unit == "step":
        return values
    return values.astype("datetime64[s]").astype(f"datetime64[{NUMPY_UNITS[unit]}]").astype(np.int64)


def calendar_from(first: int, period: Period) -> Calendar:
    """Return the calendar whose step 0 holds the time `first`.

    Weeks begin on Monday, and periods of several years in a multiple of their length.
    """
    unit, stride = period
    if unit == "step":
        return Calendar(str(first), unit, stride)
    start = int(_in_units(np.array(first), unit))
    anchor = -1970 if unit == "year" else _A_MONDAY if unit == "day" and stride % 7 == 0 else 0
    start -= (start - anchor) % stride
    return Calendar(str(np.array(start, f"datetime64[{NUMPY_UNITS[unit]}]")), unit, stride)


def calendar_of_spacing(values: Int[np.ndarray, " times"], precision: Period) -> Calendar:
    """Return the calendar of regular times, such as the first of each month, or else that of their precision."""
    first = int(values.min())
    times = np.unique(values if precision.unit == "step" else values // SECONDS_PER_DAY)
    stride = int(np.gcd.reduce(gaps := np.diff(times)))
    is_even = len(times) >= _TELLING_TIMES and np.median(gaps) == stride
    if precision.unit in ("day", "month") and len(times) >= 3:
        for period in _DAYS_IN:
            # Fortnights are no weeks.
            is_too_short = period.unit == "day" and (precision.unit == "month" or (is_even and stride > period.stride))
            if not is_too_short and _is_rhythm(times, period):
                return calendar_from(first, period)
    calendar = calendar_from(first, precision)
    return replace(calendar, stride=stride) if is_even and precision.unit in ("day", "step") else calendar


def _is_rhythm(days: Int[np.ndarray, " days"], period: Period) -> bool:
    """Tell whether each of these sorted days has a period to itself, and all lie at about the same place in theirs."""

    def steps(days: np.ndarray) -> np.ndarray:
        units = _in_units(days * SECONDS_PER_DAY, period.unit)
        return (units - _A_MONDAY * (period.unit == "day")) // period.stride

    step, gaps = steps(days), np.diff(days)
    if (np.diff(step) == 0).any():
        return False
    if period.unit == "day" and not (gaps % period.stride).any():
        return True
    if (steps(days - 1) < step).all() or (steps(days + 1) > step).all():
        return True
    is_regular = np.abs(gaps - _DAYS_IN[period]) <= min(_SLACK_DAYS, _DAYS_IN[period] // 3)
    return bool(is_regular.mean() >= _NEARLY_ALL) and (len(days) >= _TELLING_TIMES or period.unit != "day")


def end_of(step: int, calendar: Calendar) -> str | int:
    """Return the label of a period's last unit, such as the Sunday of a week."""
    return Calendar(calendar.origin, calendar.unit).label((step + 1) * calendar.stride - 1)


def steps_of(
    texts: Sequence[str], moments: ParsedTimes, calendar: Calendar, *, exact: bool = True
) -> Int[np.ndarray, " texts"]:
    """Return the step in which each time begins, or -1 for a blank. With `exact`, refuse a time longer than a step."""
    known, unit = moments.value != UNKNOWN, PRECISIONS.index(calendar.unit)

    def refuse(wrong: np.ndarray, problem: str, remedy: str = "") -> None:
        for position in np.flatnonzero(wrong & known)[:1]:
            raise BadDate(texts[position], problem.format(PRECISIONS[moments.precision[position]]), remedy)

    refuse((moments.precision == STEP) != (unit == STEP), f"does not fit times like {calendar.label(0)}")
    in_full = "Write it in full, or train with a longer --period"
    refuse(exact & (moments.precision > unit), "names a whole {}, which is longer than the --period", in_full)
    origin = int(calendar.origin) if unit == STEP else int(calendar.moments(np.array(0)).astype(np.int64))
    steps = (_in_units(np.where(known, moments.value, 0), calendar.unit) - origin) // calendar.stride
    refuse(steps < 0, f"lies before the data, which begins at {calendar.label(0)}")
    narrow = "Correct it, or narrow the dates with --first-date or --last-date, or use a longer --period"
    most = _MAX_DATED_PERIODS if calendar.has_dates else MAX_TIMES
    refuse(steps >= most, f"is past the limit of {most:,} periods after {calendar.label(0)}", narrow)
    return np.where(known, steps, -1)


def offsets_of(
    values: Int[np.ndarray, " times"], calendar: Calendar
) -> tuple[Int[np.ndarray, " times"], Int[np.ndarray, " times"]]:
    """Return each time's step, and how far into that step it lies.

    The offset counts seconds or the data's own numbers, scaled down where a period is too long for 32 bits.
    """
    if calendar.unit == "step":
        steps, offsets = np.divmod(values - int(calendar.origin), calendar.stride)
        return steps, offsets // -(-calendar.stride // _MAX_OFFSET)
    steps = (_in_units(values, calendar.unit) - calendar.moments(np.array(0)).astype(np.int64)) // calendar.stride
    seconds = values - calendar.moments(steps).astype("datetime64[s]").astype(np.int64)
    return steps, seconds // -(-calendar.stride * _SECONDS_IN[calendar.unit] // _MAX_OFFSET)


def parse_for(calendar: Calendar, texts: Sequence[str], date_format: str | None = None) -> ParsedTimes:
    """Parse times for a known calendar, which settles whether a bare number is a year or a step."""
    if calendar.unit == "year" and all(re.fullmatch(r"-?\d{0,4}", text) for text in texts):
        date_format = "year"
    return parse_times(texts, "step" if calendar.unit == "step" else date_format, utc=is_below_a_day(calendar))


def step_at(calendar: Calendar, time: object, *, exact: bool = True) -> int:
    """Return the step of one date, as a user would type it."""
    texts = [str(time).strip()]
    try:
        (step,) = steps_of(texts, parse_for(calendar, texts), calendar, exact=exact)
    except BadDate as error:
        raise TkgError(f"{error}. Write a time like {calendar.label(0)}.") from None
    require(step >= 0, f"{texts[0]!r} is no time. Write one like {calendar.label(0)}.")
    return int(step)
