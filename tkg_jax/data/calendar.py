"""What the integers in a graph's time column mean."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Int

from tkg_jax.errors import TkgError, require, require_choice

_NUMPY_UNITS = {"minute": "m", "day": "D", "year": "Y"}


@dataclass(frozen=True)
class Calendar:
    """Evenly spaced time: step t begins at `origin` plus t times `stride` units.

    >>> Calendar("2014-01-01", "day").label(31)
    '2014-02-01'
    """

    origin: str = "0"
    unit: Literal["step", "minute", "day", "year"] = "step"
    stride: int = 1

    def __post_init__(self) -> None:
        require_choice("unit of time", self.unit, ["step", *_NUMPY_UNITS])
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
        origin = np.array(self.origin, f"datetime64[{_NUMPY_UNITS[self.unit]}]")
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

    def label(self, time: int) -> str:
        return "/".join(self.intervals[time])
