"""A graph's facts as scoring models see them: at points in time, and from both ends."""

import numpy as np
from jaxtyping import Int

from tkg_jax.data.calendar import IntervalCalendar
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts, Graph


class Points:
    """A fact with an interval becomes two: (relation begins, start bucket) and (relation ends, end bucket).

    If one end is unknown, the other is used twice. A fact at a point in time stays as it is.
    `askable` holds, for each of the model's times, the graph's time that means it.
    """

    def __init__(self, graph: Graph) -> None:
        self._calendar, self._base = graph.calendar, len(graph.relations)
        if isinstance(graph.calendar, IntervalCalendar):
            self.relations, self.times = 2 * self._base, len(graph.calendar.buckets)
            self.askable = graph.calendar.bucket_times
        else:
            self.relations, self.times = self._base, graph.num_times
            self.askable = range(self.times)

    def of_time(self, time: int) -> list[tuple[int, int]]:
        """For each point of a graph's time: what it adds to a relation's id, and the model's time."""
        if not isinstance(self._calendar, IntervalCalendar):
            return [(0, time)]
        points = zip((0, self._base), self._calendar.ends_of(time), strict=True)
        known = [(offset, bucket) for offset, bucket in points if bucket >= 0]
        return [known[0], known[-1]]

    def of_facts(self, facts: Facts) -> Facts:
        times, which = np.unique(facts[:, TIME], return_inverse=True)
        offset, time = np.array([self.of_time(time) for time in times])[which].T
        columns = np.broadcast_arrays(facts[:, SUBJECT], facts[:, RELATION] + offset, facts[:, OBJECT], time)
        return np.stack(columns, axis=-1).reshape(-1, 4).astype(np.int32)

    def dates(self) -> Int[np.ndarray, "times 3"] | None:
        """Year, month and day. A bucket takes the first day of its first year, with years BC as year 0."""
        if isinstance(self._calendar, IntervalCalendar):
            return np.array([(max(first, 0), 1, 1) for first, _ in self._calendar.buckets])
        if self._calendar.unit == "step":
            return None
        moments = self._calendar.moments(np.arange(self.times))
        year, month, day = (moments.astype(f"datetime64[{unit}]") for unit in "YMD")
        return np.column_stack([year.astype(int) + 1970, (month - year).astype(int) + 1, (day - month).astype(int) + 1])
