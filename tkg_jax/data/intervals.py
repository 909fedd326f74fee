"""Facts that hold over an interval, and the year buckets that they fall in."""

import datetime
import re
from collections import Counter
from collections.abc import Mapping

import numpy as np
from jaxtyping import Int

from tkg_jax._util.errors import require
from tkg_jax.data.calendar import IntervalCalendar
from tkg_jax.data.cells import Cells

PARTIAL_DATE = re.compile(r"(-?[0-9#]{1,4})-([0-9#]+)-([0-9#]+)")
BUCKET_THRESHOLD = 100
_START, _END = 3, 4


def parse_year(date: str) -> float:
    """Return the year of a date like `195#-##-##`. A minus means BC, `####` is unknown (NaN), another `#` is 0."""
    match = PARTIAL_DATE.fullmatch(date)
    if not match:
        raise ValueError(f"{date!r} is not a date like 1952-03-07, 1952-##-## or ####-##-##")
    return np.nan if match[1] == "####" else int(match[1].replace("#", "0"))


def _is_malformed(date: str) -> bool:
    month, day = (1 if "#" in part else int(part) for part in date.split("-")[-2:])
    try:
        datetime.date(2000, month, day)
    except (ValueError, OverflowError):
        return True
    return False


def year_buckets(years: Int[np.ndarray, " mentions"], threshold: int) -> list[tuple[int, int]]:
    """Walk the years upward, closing a bucket at `threshold` mentions. The leftover joins the last."""
    closes, total = [], 0
    for year, count in sorted(Counter(years.tolist()).items()):
        total += count
        if total >= threshold:
            closes.append(year)
            total = 0
    closes[-1:] = [int(years.max())]
    return list(zip([int(years.min()), *(close + 1 for close in closes)], closes, strict=False))


def read_intervals(
    files: Mapping[str, Cells],
) -> tuple[list[Int[np.ndarray, " facts"]], IntervalCalendar, dict[str, int]]:
    """Return each file's time column, the calendar and a count of the oddities.

    Only the well-formed training rows shape the buckets.
    """
    years, malformed, spellings = {}, {}, []
    for split, cells in files.items():
        years[split] = np.column_stack([cells.parse(column, parse_year) for column in (_START, _END)])
        for line in cells.frame.index[np.isnan(years[split]).all(axis=1)]:
            raise cells.error(line, "the interval has neither a start nor an end")
        spellings.append(cells.frame[[_START, _END]].to_numpy(str))
        malformed[split] = cells.parse(_START, _is_malformed) | cells.parse(_END, _is_malformed)

    trusted = years["train"][~malformed["train"]]
    require(trusted.size, f"{files['train'].path} holds no possible date. Write dates as YYYY-MM-DD.")
    buckets = year_buckets(trusted[~np.isnan(trusted)].astype(int), BUCKET_THRESHOLD)
    all_years = np.concatenate(list(years.values()))
    intervals, example, times = np.unique(np.concatenate(spellings), axis=0, return_index=True, return_inverse=True)
    nearest = np.searchsorted([close for _, close in buckets[:-1]], all_years[example])
    ends = np.where(np.isnan(all_years[example]), -1, nearest)
    calendar = IntervalCalendar(tuple(map(tuple, intervals.tolist())), tuple(buckets), tuple(map(tuple, ends.tolist())))
    outside = (all_years < buckets[0][0]) | (all_years > buckets[-1][1])
    notes = {
        "impossible month or day, year kept": int(sum(rows.sum() for rows in malformed.values())),
        "ends before it starts, kept as written": int((all_years[:, 0] > all_years[:, 1]).sum()),
        "year outside the training years, put in the nearest bucket": int(outside.any(axis=1).sum()),
    }
    boundaries = np.cumsum([len(part) for part in spellings])[:-1]
    return np.split(times, boundaries), calendar, {note: rows for note, rows in notes.items() if rows}
