"""Padding batches to a few fixed shapes, so that compilations do not grow with the data."""

from collections.abc import Iterator, Sequence
from operator import itemgetter

import numpy as np
from jaxtyping import Bool, Float, Int

_MAX_CANDIDATES = 256
_WORTH_COMPILING = 0.02
COMPILING_A_STEP = 10_000_000
"""The cost of compiling one more shape, in logits per epoch. Small graphs do best with one shape."""


def choose_shapes(
    needs: Int[np.ndarray, "batches axes"], costs: Sequence[float], at_most: int, compiling: float = 0
) -> tuple[list[tuple[int, ...]], Int[np.ndarray, " batches"]]:
    """Pick up to `at_most` shapes that waste little work, and the cheapest that fits each batch.

    `costs` is the work per unit of each axis. Shapes are added greedily while they save 2% or more,
    and more than the work of `compiling` one.
    """
    needs = -(-np.maximum(needs, 1) // 8) * 8
    distinct = np.unique(needs, axis=0)
    # A batch's own need fits few others when there are several axes, so try the envelopes of pairs too.
    pairs = np.random.default_rng(0).integers(len(distinct), size=(2, _MAX_CANDIDATES))
    candidates = np.vstack([needs.max(axis=0), distinct[pairs[0]], distinct[pairs].max(axis=0)])
    fits = (needs[:, None] <= candidates).all(axis=2)
    work = np.where(fits, candidates @ np.asarray(costs, float), np.inf)

    chosen = [0]
    while len(chosen) < at_most:
        current = work[:, chosen].min(axis=1, keepdims=True)
        totals = np.minimum(current, work).sum(axis=0)
        if current.sum() - totals.min() < max(_WORTH_COMPILING * current.sum(), compiling):
            break
        chosen.append(int(totals.argmin()))
    return [tuple(shape) for shape in candidates[chosen].tolist()], work[:, chosen].argmin(axis=1)


def split_shapes(
    needs: Int[np.ndarray, "batches axes"], costs: Sequence[float], at_most: int, compiling: float = 0
) -> tuple[list[tuple[int, ...]], Int[np.ndarray, " batches"]]:
    """Pick shapes as `choose_shapes` does, but by splitting the batches in two again and again.

    That wastes less work where there are many axes. No single shape need hold all batches.
    """
    needs, cost = -(-np.maximum(needs, 1) // 4) * 4, np.asarray(costs, float)

    shapes, shape_of = needs.max(axis=0, keepdims=True), np.zeros(len(needs), int)
    while len(shapes) < at_most:
        splits = (
            (saved, number, halves)
            for number, shape in enumerate(shapes)
            for saved, halves in _splits(needs[shape_of == number], shape, cost)
        )
        saved, number, halves = max(splits, key=itemgetter(0), default=(0, 0, []))
        if saved <= compiling:
            break
        shapes = np.vstack([np.delete(shapes, number, axis=0), *halves])
        shape_of = np.where((needs[:, None] <= shapes).all(axis=2), shapes @ cost, np.inf).argmin(axis=1)
    return [tuple(shape) for shape in shapes.tolist()], shape_of


def _splits(
    needs: Int[np.ndarray, "batches axes"], shape: Int[np.ndarray, " axes"], cost: Float[np.ndarray, " axes"]
) -> Iterator[tuple[float, list[Int[np.ndarray, " axes"]]]]:
    """Yield the best split of one shape's batches along each axis: the work that it saves, and the two new shapes."""
    counts = np.arange(1, len(needs))
    for key in (*needs.T, needs @ cost) if len(counts) else ():
        ordered = needs[np.argsort(key, kind="stable")]
        lower, upper = np.maximum.accumulate(ordered[:-1]), np.maximum.accumulate(ordered[:0:-1])[::-1]
        saved = len(needs) * (shape @ cost) - counts * (lower @ cost) - counts[::-1] * (upper @ cost)
        yield saved.max(), [lower[saved.argmax()], upper[saved.argmax()]]


def pad(rows: np.ndarray, size: int, fill: float = 0) -> np.ndarray:
    """Lengthen the first axis to `size`."""
    padded = np.full((size, *rows.shape[1:]), fill, rows.dtype)
    padded[: len(rows)] = rows
    return padded


def deal(query_of: Int[np.ndarray, " facts"], devices: int) -> Iterator[tuple[Bool[np.ndarray, " facts"], int]]:
    """Return each device's facts and their number. Queries 0, 1, 2 and so on go to the devices in turn.

    A device that is left without a query repeats the first, and counts none.
    """
    for device in range(devices):
        own = query_of % devices == device
        yield own if own.any() else query_of == 0, int(own.sum())


def cut_snapshots(times: Int[np.ndarray, " facts"], batch_size: int) -> list[Int[np.ndarray, " batch"]]:
    """Return the positions of each batch's facts. Snapshots come in order, and facts keep their order in each."""
    order = np.argsort(times, kind="stable")
    snapshots = np.split(order, np.flatnonzero(np.diff(times[order])) + 1)
    return [rows[start : start + batch_size] for rows in snapshots for start in range(0, len(rows), batch_size)]
