"""Counting how often each fact occurs within its period, or adding up its weights."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from tkg_jax._util.errors import require
from tkg_jax._util.reading import Reading
from tkg_jax.data.calendar import Calendar
from tkg_jax.data.cells import Cells
from tkg_jax.data.occurrences import Occurrences, is_among
from tkg_jax.data.tables.account import IN_EARLIER_TABLE, REPEATED
from tkg_jax.data.tables.columns import FactTable
from tkg_jax.data.tables.times import DatedTable

_WEIGHT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_MAX_WEIGHT = 1e100
"""The largest weight. No sum of such weights overflows."""


def count_occurrences(
    dated: Sequence[DatedTable],
    spans: Int[np.ndarray, "rows 5"],
    calendar: Calendar,
    reading: Reading,
    dropped: Counter[str],
) -> Occurrences:
    """Return the dates and the weights of the facts, from `spans` that has every row of the tables.

    An interval either holds or does not, so only points in time are counted. `dropped` has counted the repeated rows,
    and those that repeat an earlier table are moved to a reason of their own.
    """
    points = [part for part in dated if len(part.columns) == 1]
    require(
        reading.weight_column is None or len(points) == len(dated),
        "Weights are for facts at a point in time, and these have a start and an end. "
        "Leave --weight-column out, or name one of the two with --time-column.",
    )
    offsets = [part.offsets(calendar) for part in points]
    if not (points and (dropped[REPEATED] or reading.weight_column is not None or any(map(np.any, offsets)))):
        return Occurrences()
    by_table = np.split(spans[:, :4], np.cumsum([len(part.table.cells.frame) for part in dated]))
    facts = [own for own, part in zip(by_table, dated, strict=False) if len(part.columns) == 1]
    tables = [part.table for part in points]
    listed = [
        Occurrences(np.column_stack([own, offset]), _weights(table.cells))
        for own, offset, table in zip(facts, offsets, tables, strict=True)
    ]
    are_disjoint = not reading.overlap and all(table.header.layout.files_are_disjoint for table in tables)
    if len(tables) == 1 or reading.overlap == "add" or are_disjoint:
        return _summed(Occurrences().concatenated(*listed), reading).without_defaults()
    deliveries = [_summed(rows, reading) for rows in listed]
    if not reading.overlap:
        _refuse_unclear_overlap(tables, listed, deliveries)
    row_counts = [Occurrences(own.rows, np.ones(len(own))).merged(np.add) for own in listed]
    dropped[IN_EARLIER_TABLE] = sum(map(len, listed)) - int(_largest(row_counts).weights.sum())
    dropped[REPEATED] -= dropped[IN_EARLIER_TABLE]
    return _largest(deliveries).without_defaults()


def _summed(listed: Occurrences, reading: Reading) -> Occurrences:
    if reading.mirror:
        others = listed.keeping(listed.rows[:, 0] != listed.rows[:, 2])
        listed = listed.concatenated(Occurrences(others.rows[:, [2, 1, 0, 3, 4]], others.weights))
    return listed.merged(np.add)


def _largest(deliveries: Sequence[Occurrences]) -> Occurrences:
    return Occurrences().concatenated(*deliveries).merged(np.maximum)


def _refuse_unclear_overlap(
    tables: Sequence[FactTable], listed: Sequence[Occurrences], deliveries: Sequence[Occurrences]
) -> None:
    """Refuse a table that `observe` would refuse after the earlier ones, as a second delivery for one date."""
    if all((delivery.weights == 1).all() for delivery in deliveries):
        return  # These data never have a fact twice on one date, so a known row is a repeat.
    dates, tables_with_date = np.unique(np.hstack([np.unique(own.moments) for own in deliveries]), return_counts=True)
    shared_dates, known = dates[tables_with_date > 1], Occurrences()
    for table, rows, delivery in zip(tables, listed, deliveries, strict=True):
        delivery = delivery.keeping(np.isin(delivery.moments, shared_dates))
        for row in np.flatnonzero(is_among(delivery.rows[delivery.is_unclear_after(known)], rows.rows))[:1]:
            frame = table.cells.frame
            fact = " | ".join(frame.iloc[row][["subject", "relation", "object"]])
            raise table.cells.error(
                frame.index[row],
                f"an earlier table has {fact} on this date too, and this one lacks some of its rows for that date",
                "Give --overlap add if the rows are further events, or --overlap repeat if they repeat earlier ones",
            )
        known = _largest([known, delivery])


def _weights(cells: Cells) -> Float[np.ndarray, " rows"]:
    """Return each row's weight, which is 1 without a column of weights."""

    def weight(text: str) -> float:
        if not (_WEIGHT.fullmatch(text) and 0 <= float(text) <= _MAX_WEIGHT):
            found = repr(text) if text else "a blank"
            raise ValueError(f"expected a weight of 0 or more, written like 1234.5, but found {found}")
        return float(text) + 0.0  # Minus zero has other bytes than zero.

    return cells.parse("weight", weight) if "weight" in cells.frame else np.ones(len(cells.frame))
