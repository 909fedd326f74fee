"""What the integers in a graph's time column mean."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Int

from tkg_jax._util.errors import TkgError, require, require_choice

Unit = Literal["step", "minute", "day", "month", "year"]
NUMPY_UNITS = {"minute": "m", "day": "D", "month": "M", "year": "Y"}


@dataclass(frozen=True)
class Calendar:
    """Evenly spaced time: step t begins at `origin` plus t times `stride` units.

    >>> Calendar("2014-01-01", "day").label(31)
    '2014-02-01'
    """

    origin: str = "0"
    unit: Unit = "step"
    stride: int = 1

    def __post_init__(self) -> None:
        require_choice("unit of time", self.unit, ["step", *NUMPY_UNITS])
        require(self.stride >= 1, f"A calendar's stride must be at least 1, not {self.stride}.")
        try:
            self.label(0)
        except ValueError:
            raise TkgError(f"{self.origin!r} is no possible {self.unit}. Give ISO text or a number.") from None

    def label(self, time: int) -> str | int:
        """ISO text, or the data's own number where there are no dates."""
        if self.unit == "step":
            return int(self.origin) + int(time) * self.stride
        return str(self.moments(np.asarray(time)))

    def moments(self, times: Int[np.ndarray, "..."]) -> np.ndarray:
        """The beginning of each step, as `datetime64`."""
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

    @property
    def bucket_times(self) -> range:
        """After the intervals come the times that a question can name: one for each bucket."""
        return range(len(self.intervals), len(self.intervals) + len(self.buckets))

    def ends_of(self, time: int) -> tuple[int, int]:
        bucket = time - len(self.intervals)
        return self.ends[time] if bucket < 0 else (bucket, bucket)

    def label(self, time: int) -> str:
        bucket = time - len(self.intervals)
        return "/".join(self.intervals[time] if bucket < 0 else map(str, dict.fromkeys(self.buckets[bucket])))
