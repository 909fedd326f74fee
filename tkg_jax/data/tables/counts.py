"""Counting how often each fact occurs within its period, or adding up its weights."""

import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from tkg_jax._util.errors import require
from tkg_jax._util.reading import Reading
from tkg_jax.data.calendar import Calendar
from tkg_jax.data.cells import Cells
from tkg_jax.data.occurrences import Occurrences
from tkg_jax.data.tables.times import DatedTable

_WEIGHT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_MAX_WEIGHT = 1e100
"""The largest weight. No sum of such weights overflows."""


def count_occurrences(
    dated: Sequence[DatedTable],
    spans: Int[np.ndarray, "rows 5"],
    calendar: Calendar,
    reading: Reading,
    has_repeats: bool,
) -> Occurrences:
    """Return the dates and the weights of the facts, from `spans` that has every row of the tables.

    An interval either holds or does not, so only points in time are counted.
    """
    points = [part for part in dated if len(part.columns) == 1]
    require(
        reading.weight_column is None or len(points) == len(dated),
        "Weights are for facts at a point in time, and these have a start and an end. "
        "Leave --weight-column out, or name one of the two with --time-column.",
    )
    offsets = [part.offsets(calendar) for part in points]
    if not (points and (has_repeats or reading.weight_column is not None or any(map(np.any, offsets)))):
        return Occurrences()
    is_point = np.repeat([len(part.columns) == 1 for part in dated], [len(part.table.cells.frame) for part in dated])
    rows = np.column_stack([spans[is_point, :4], np.concatenate(offsets)])
    each = Occurrences(rows, np.concatenate([_weights(part.table.cells) for part in points]))
    if reading.mirror:
        others = each.keeping(rows[:, 0] != rows[:, 2])
        each = each.beside(Occurrences(others.rows[:, [2, 1, 0, 3, 4]], others.weights))
    return each.merged(np.add).shortened()


def _weights(cells: Cells) -> Float[np.ndarray, " rows"]:
    """Return each row's weight, which is 1 without a column of weights."""

    def weight(text: str) -> float:
        if not (_WEIGHT.fullmatch(text) and 0 <= float(text) <= _MAX_WEIGHT):
            found = repr(text) if text else "a blank"
            raise ValueError(f"expected a weight of 0 or more, written like 1234.5, but found {found}")
        return float(text) + 0.0  # Minus zero has other bytes than zero.

    return cells.parse("weight", weight) if "weight" in cells.frame else np.ones(len(cells.frame))
