"""The span of time that each of a graph's times covers, by which graphs with different calendars are compared."""

import numpy as np
from jaxtyping import Int

from tkg_jax.data.graph import Graph

Spans = Int[np.ndarray, "times 2"]
"""When each time begins, and when the next does: in minutes since 1970, or without dates in the data's own numbers."""


def spans_of(graph: Graph) -> Spans:
    """Return the span of each of the graph's times. A calendar of intervals has those of its buckets last."""
    calendar = graph.calendar
    if not calendar.is_ordered:
        buckets = calendar.periods_of(np.arange(calendar.bucket_times.stop))
        years = np.array(calendar.buckets)[buckets, [0, 1]] + [0, 1]
        return _minutes(np.datetime64("0000") + years)
    times = np.arange(graph.num_times)[:, None] + [0, 1]
    return _minutes(calendar.moments(times)) if calendar.has_dates else int(calendar.origin) + times * calendar.stride


def _minutes(moments: np.ndarray) -> Spans:
    return moments.astype("datetime64[m]").astype(np.int64)
