"""Dates that mean something other than they say: open ends, years as 1 January, and local midnights."""

import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from tkg_jax.data.tables.dates import DAY, MINUTE, MONTH, SECONDS_PER_DAY, STEP, UNKNOWN, YEAR, ParsedTimes

_NO_END = re.compile(
    r"(?!\d{5,}\.)([^:]{0,14}\W)?9999\b|99991231|253402[23]\d{5}(\d{3})?$|"
    r"(2999|4712)-12-31|(infinity|present|ongoing)$",
    re.IGNORECASE,
)
"""What databases and people write as the end of something that still holds. `2534022…` is 9999 in Unix time."""
_NULL_DATES = np.array(["0000", "0001", "1753", "1899-12-30", "1900", "1970"], "datetime64[D]").astype(np.int64)
"""The days that databases and spreadsheets write for a date of zero."""


def without_open_ends(texts: Sequence[str]) -> list[str]:
    """Return the texts of a column of ends, with a blank for each that means "no end", such as `9999-12-31`."""
    return ["" if _NO_END.match(text) else text for text in texts]


def without_null_ends(start: ParsedTimes, end: ParsedTimes) -> ParsedTimes:
    """Return the ends, with a blank for each date of zero, such as `1900-01-01`, that lies before all starts."""
    starts = start.value[start.value != UNKNOWN]
    is_null = np.isin(end.value // SECONDS_PER_DAY, _NULL_DATES) & (end.precision != STEP)
    is_null &= (end.value < starts.min()) if len(starts) else False
    return ParsedTimes(np.where(is_null, UNKNOWN, end.value), np.where(is_null, MINUTE, end.precision))


def at_nearest_midnight(moments: ParsedTimes) -> ParsedTimes:
    """Move the times to the nearest midnight, if they all are midnight in one zone's summer or winter time."""
    clocks = np.unique(moments.value[moments.value != UNKNOWN] % SECONDS_PER_DAY)
    apart = np.ptp(clocks) if clocks.size else 0
    if (moments.precision != MINUTE).any() or len(clocks) > 2 or apart not in (0, 3600, 82_800) or (clocks % 900).any():
        return moments
    nearest = (moments.value + SECONDS_PER_DAY // 2 - 1) // SECONDS_PER_DAY * SECONDS_PER_DAY
    return ParsedTimes(np.where(moments.value == UNKNOWN, UNKNOWN, nearest), moments.precision)


def with_years_as_years(
    columns: Sequence[ParsedTimes], cells: Sequence[Int[np.ndarray, " texts"]]
) -> Sequence[ParsedTimes]:
    """Read 1 January as its whole year where most cells have that date, since Wikidata writes a year so.

    `cells` counts how often each text of each column occurs.
    """
    days = [column.value.astype("datetime64[s]").astype("datetime64[D]") for column in columns]
    is_year = [
        (day == day.astype("datetime64[Y]")) & (c.precision <= DAY) for day, c in zip(days, columns, strict=True)
    ]
    all_days, are_years, counts = map(np.concatenate, (days, is_year, cells))
    if 2 * counts[are_years].sum() <= counts[~np.isnat(all_days)].sum() or len(np.unique(all_days[are_years])) < 3:
        return columns
    pairs = zip(columns, is_year, strict=True)
    return [ParsedTimes(column.value, np.where(rows, YEAR, column.precision)) for column, rows in pairs]


def at_last_second(moments: ParsedTimes) -> ParsedTimes:
    """Move each day, month or year to its last second, so that a range that ends in `2020` holds all of that year."""
    value = moments.value.copy()
    for precision, unit in (DAY, "D"), (MONTH, "M"), (YEAR, "Y"):
        rows = moments.precision == precision
        following = value[rows].astype("datetime64[s]").astype(f"datetime64[{unit}]") + 1
        value[rows] = following.astype("datetime64[s]").astype(np.int64) - 1
    return ParsedTimes(value, moments.precision)
