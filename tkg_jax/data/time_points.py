"""A graph's facts as scoring models see them: at points in time, with an interval as its start and its end."""

import numpy as np
from jaxtyping import Int

from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts, Graph


class TimePoints:
    """A fact with an interval becomes two: (relation begins, start bucket) and (relation ends, end bucket).

    If one end is unknown, the other is used twice. A fact at a point in time stays as it is.
    `askable[t]` is the graph's time id for the model's time t, which is a period or a bucket of years.
    """

    def __init__(self, graph: Graph) -> None:
        self._calendar, self._base = graph.calendar, len(graph.relations)
        self.askable = graph.calendar.period_times(graph.num_times)
        self.relations, self.times = self._base * (1 if graph.calendar.is_ordered else 2), len(self.askable)

    def of_time(self, time: int) -> list[tuple[int, int]]:
        """Return the points of a graph's time, each as what it adds to a relation's id and as the model's time."""
        if self._calendar.is_ordered:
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
        """Return the year, month and day on which each of the model's times begins, or None without dates."""
        if not self._calendar.has_dates:
            return None
        moments = self._calendar.period_starts(self.times)
        year, month, day = (moments.astype(f"datetime64[{unit}]") for unit in "YMD")
        return np.column_stack([year.astype(int) + 1970, (month - year).astype(int) + 1, (day - month).astype(int) + 1])
