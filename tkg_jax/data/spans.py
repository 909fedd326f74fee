"""The span of time that each of a graph's times covers, by which graphs with different calendars are compared."""

import numpy as np
from jaxtyping import Int

from tkg_jax.data.calendar import IntervalCalendar
from tkg_jax.data.graph import Graph

Spans = Int[np.ndarray, "times 2"]
"""When each time begins, and when the next does: in minutes since 1970, or without dates in the data's own numbers."""


def has_dates(graph: Graph) -> bool:
    return isinstance(graph.calendar, IntervalCalendar) or graph.calendar.unit != "step"


def spans_of(graph: Graph) -> Spans:
    """Return the span of each of the graph's times. A calendar of intervals has those of its buckets last."""
    calendar = graph.calendar
    if isinstance(calendar, IntervalCalendar):
        ends = np.array([calendar.ends_of(time) for time in range(calendar.bucket_times.stop)])
        buckets = np.where(ends < 0, ends[:, ::-1], ends)  # An unknown end takes the other's bucket.
        years = np.array(calendar.buckets)[np.sort(buckets), [0, 1]] + [0, 1]
        return _minutes(np.datetime64("0000") + years)
    times = np.arange(graph.num_times)[:, None] + [0, 1]
    return _minutes(calendar.moments(times)) if has_dates(graph) else int(calendar.origin) + times * calendar.stride


def _minutes(moments: np.ndarray) -> Spans:
    return moments.astype("datetime64[m]").astype(np.int64)
