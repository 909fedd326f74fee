"""The unit of time and the span of the scales, which follow the data."""

import numpy as np
from jaxtyping import Int

from tkg_jax.data.graph import OBJECT, SUBJECT, TIME, Facts, Graph
from tkg_jax.data.index import pack, unpack
from tkg_jax.tally.columns import USUAL_SPAN

_SHORTEST_WAITS = 0.01
_SLACK = 8
"""The usual scales still tell apart ages that lie so many times beyond their ends."""


def unit_of_time(facts: Facts) -> float:
    """Return the lower quartile of the waits between an entity's successive times, in steps."""
    return float(np.quantile(_waits(facts), 0.25))


def span_of_scales(graph: Graph) -> tuple[float, float]:
    """Return the shortest and the longest scale that a graph calls for, in units of time.

    They are the usual ones if those span the training facts. Otherwise they reach its shortest waits and its length.
    """
    if not graph.calendar.is_ordered:
        return USUAL_SPAN
    (shortest, longest), (wait, unit) = USUAL_SPAN, np.quantile(_waits(graph.train), [_SHORTEST_WAITS, 0.25])
    length = np.ptp(graph.train[:, TIME])
    if wait / unit >= shortest / _SLACK and length / unit <= longest * _SLACK:
        return USUAL_SPAN
    return float(f"{min(wait / unit, shortest / 4):.2g}"), float(f"{max(length / unit, longest * 4):.2g}")


def _waits(facts: Facts) -> Int[np.ndarray, " waits"]:
    moments = np.unique(pack(facts[:, [SUBJECT, OBJECT]], facts[:, [TIME]]))
    waits = np.diff(moments)[np.diff(unpack(moments)[0]) == 0]
    return waits if len(waits) else np.ones(1, np.int64)
