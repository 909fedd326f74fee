"""What the integers in a graph's time column mean: points in time, or intervals.

A period is a model's unit of time: a step of a `Calendar`, or a bucket of years of an `IntervalCalendar`. Both classes
offer `is_ordered`, `has_dates`, `label`, `extent`, `periods_of`, `period_times`, `period_starts` and `spans`.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from jaxtyping import Int

from tkg_jax._util.errors import TkgError, require, require_choice

Unit = Literal["step", "minute", "day", "month", "year"]
NUMPY_UNITS = {"minute": "m", "day": "D", "month": "M", "year": "Y"}
TimeSpans = Int[np.ndarray, "times 2"]
"""When each time begins, and when the next does: in minutes since 1970, or without dates in the data's own numbers."""


@dataclass(frozen=True)
class Calendar:
    """Evenly spaced time: step t begins at `origin` plus t times `stride` units.

    >>> Calendar("2014-01-01", "day").label(31)
    '2014-02-01'
    """

    origin: str = "0"
    unit: Unit = "step"
    stride: int = 1

    is_ordered: ClassVar[Literal[True]] = True
    """A larger time is a later one, so the facts can be split in time, forecast and observed."""

    def __post_init__(self) -> None:
        require_choice("unit of time", self.unit, ["step", *NUMPY_UNITS])
        require(self.stride >= 1, f"A calendar's stride must be at least 1, not {self.stride}.")
        try:
            self.label(0)
        except ValueError:
            raise TkgError(f"{self.origin!r} is no possible {self.unit}. Give ISO text or a number.") from None

    @property
    def has_dates(self) -> bool:
        return self.unit != "step"

    def label(self, time: int) -> str | int:
        """Return a time as ISO text, or as the data's own number where there are no dates."""
        if self.unit == "step":
            return int(self.origin) + int(time) * self.stride
        return str(self.moments(np.asarray(time)))

    def extent(self, times: Int[np.ndarray, " times"]) -> tuple[str | int, str | int]:
        """Return the labels of the earliest and the latest of these times."""
        return self.label(times.min()), self.label(times.max())

    def periods_of(self, times: Int[np.ndarray, " times"]) -> Int[np.ndarray, "times 2"]:
        """Return the first and the last period of each time. For a point, both are the time itself."""
        return np.column_stack([times, times])

    def period_times(self, num_times: int) -> range:
        """Return the time that stands for each period, in a graph whose facts have times below `num_times`."""
        return range(num_times)

    def period_starts(self, num_times: int) -> np.ndarray:
        """Return the beginning of each period as `datetime64`. The calendar must have dates."""
        return self.moments(np.arange(num_times))

    def spans(self, times: Int[np.ndarray, " times"]) -> TimeSpans:
        """Return the span of each of these times, by which graphs with different calendars are compared."""
        times = times.astype(np.int64)[:, None] + [0, 1]
        return _minutes(self.moments(times)) if self.has_dates else int(self.origin) + times * self.stride

    def moments(self, times: Int[np.ndarray, "..."]) -> np.ndarray:
        """Return the beginning of each step as `datetime64`."""
        origin = np.array(self.origin, f"datetime64[{NUMPY_UNITS[self.unit]}]")
        return origin + times.astype(np.int64) * self.stride


@dataclass(frozen=True)
class IntervalCalendar:
    """Time as intervals: t numbers the distinct (start, end) pairs of the data, as they were spelled.

    Two facts therefore share a time, and filter each other, only if their raw intervals agree.
    """

    intervals: tuple[tuple[str, str], ...]
    buckets: tuple[tuple[int, int], ...]
    """The first and last year of each bucket."""
    ends: tuple[tuple[int, int], ...]
    """The buckets in which each interval starts and ends; -1 where that end is unknown."""

    is_ordered: ClassVar[Literal[False]] = False
    """Intervals overlap, so a larger time need not be a later one."""
    has_dates: ClassVar[bool] = True

    @property
    def bucket_times(self) -> range:
        """The times that a query can name, one for each bucket. They follow those of the intervals."""
        return range(len(self.intervals), len(self.intervals) + len(self.buckets))

    def ends_of(self, time: int) -> tuple[int, int]:
        """Return the buckets in which a time starts and ends, with -1 for an unknown one."""
        bucket = time - len(self.intervals)
        return self.ends[time] if bucket < 0 else (bucket, bucket)

    def label(self, time: int) -> str:
        """Return an interval as it was spelled, or a bucket's years."""
        bucket = time - len(self.intervals)
        return "/".join(self.intervals[time] if bucket < 0 else map(str, dict.fromkeys(self.buckets[bucket])))

    def extent(self, times: Int[np.ndarray, " times"]) -> tuple[str | int, str | int]:
        """Return the first and the last year of the buckets that these times touch."""
        periods = self.periods_of(times)
        first, last = self.buckets[periods.min()][0], self.buckets[periods.max()][1]
        return f"{first:05}" if first < 0 else f"{first:04}", f"{last:04}"

    def periods_of(self, times: Int[np.ndarray, " times"]) -> Int[np.ndarray, "times 2"]:
        """Return the first and the last bucket of each time. An unknown end takes the other end's bucket."""
        ends = np.array([self.ends_of(time) for time in range(self.bucket_times.stop)])
        return np.sort(np.where(ends < 0, ends[:, ::-1], ends))[times]

    def period_times(self, num_times: int) -> range:
        """Return the time that stands for each bucket. They do not depend on the facts."""
        return self.bucket_times

    def period_starts(self, num_times: int) -> np.ndarray:
        """Return each bucket's first year as `datetime64`. Years before Christ count as year 0."""
        return np.datetime64("0000") + np.array([max(first, 0) for first, _ in self.buckets])

    def spans(self, times: Int[np.ndarray, " times"]) -> TimeSpans:
        """Return the span of each of these intervals or buckets."""
        years = np.array(self.buckets)[self.periods_of(times), [0, 1]] + [0, 1]
        return _minutes(np.datetime64("0000") + years)


def _minutes(moments: np.ndarray) -> TimeSpans:
    return moments.astype("datetime64[m]").astype(np.int64)
