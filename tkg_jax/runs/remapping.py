"""Matching the rows of weights to another graph's ids: entities and relations by name, and times by date."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from tkg_jax._util.errors import require
from tkg_jax.data.calendar import TimeSpans
from tkg_jax.data.graph import Graph
from tkg_jax.data.kinds import NOT_FOUND, ids_of
from tkg_jax.data.time_points import TimePoints
from tkg_jax.runs.checkpoints import named
from tkg_jax.runs.trainers import make_trainer
from tkg_jax.training.trainer import Newcomers, Trainer


class Match(NamedTuple):
    """How the entities, the relations or the times of a new graph correspond to an old one's."""

    ids: Int[np.ndarray, " new"]
    """The old id of each new one, or `NOT_FOUND`."""
    count: int  # type: ignore[assignment]
    """The number of old ids."""


class Axis(NamedTuple):
    """An axis with a row for each id of one kind, in blocks: such as the relations, and then their inverses."""

    number: int
    kind: str
    blocks: int


def counts_of(graph: Graph) -> dict[str, int]:
    return {"entities": len(graph.entities), "relations": len(graph.relations), "times": TimePoints(graph).times}


def match(old: Graph, counts: Mapping[str, int], new: Graph, *, times: bool = True) -> dict[str, Match]:
    """Return the old id of each new one, by kind. Only the first `counts` old ids have rows, as a graph may grow."""
    if old.kinds and new.kinds:
        entities = ids_of(*(list(zip(graph.kinds, graph.entities, strict=True)) for graph in (old, new)))
    else:
        entities = ids_of(old.labels, new.labels)
    found = {"entities": entities, "relations": ids_of(old.relations, new.relations)}
    if times:  # A stream has too many to list.
        found["times"] = _times(old, new)
    return {kind: Match(np.where(ids < counts[kind], ids, NOT_FOUND), counts[kind]) for kind, ids in found.items()}


def _times(old: Graph, new: Graph) -> Int[np.ndarray, " times"]:
    """Return the old time in which each new one begins."""
    spans, begins = _spans_of_rows(old), _spans_of_rows(new)[:, 0]
    ids = np.searchsorted(spans[:, 0], begins, side="right") - 1
    return np.where((begins < spans[ids, 1]) & (old.calendar.has_dates == new.calendar.has_dates), ids, NOT_FOUND)


def _spans_of_rows(graph: Graph) -> TimeSpans:
    return graph.calendar.spans(np.array(TimePoints(graph).askable))


def origin_shift(old: Graph, new: Graph) -> tuple[int, int]:
    """Return how much later the new graph begins: in the old one's periods, and in calendar years."""
    if old.calendar.has_dates != new.calendar.has_dates:
        return 0, 0
    spans = _spans_of_rows(old)
    period = np.mean(spans[:, 1] - spans[:, 0])  # Months and years differ in length.
    later = _spans_of_rows(new)[0, 0] - spans[0, 0]
    old_dates, new_dates = TimePoints(old).dates(), TimePoints(new).dates()
    years = 0 if old_dates is None or new_dates is None else int(new_dates[0, 0] - old_dates[0, 0])
    return round(later / period), years


def axes_of(trainer: Trainer) -> dict[str, list[Axis]]:
    """Return each array's axes that grow with the graph, as a graph with one more id of each kind shows them."""
    shapes = named(trainer.shapes().params)
    axes: dict[str, list[Axis]] = {name: [] for name in shapes}
    for kind, graph in trainer.task.larger_graphs().items():
        for name, larger in named(make_trainer(trainer.model, graph, trainer.settings).shapes().params).items():
            growth = np.subtract(larger.shape, shapes[name].shape)
            axes[name] += [Axis(int(number), kind, int(growth[number])) for number in np.flatnonzero(growth)]
    return axes


def old_shape(name: str, shape: tuple[int, ...], axes: list[Axis], matches: Mapping[str, Match]) -> tuple[int, ...]:
    """Return the shape that an array must have had on the old graph."""
    sizes = list(shape)
    for number, kind, blocks in axes:
        ids, count = matches[kind]
        is_alone = [axis.number for axis in axes].count(number) == 1
        require(
            is_alone and blocks * len(ids) <= shape[number],
            f"Axis {number} of {name} mixes {kind} with other ids, so its rows cannot be matched by name. "
            f"Give each kind an axis of its own.",
        )
        sizes[number] += blocks * (count - len(ids))
    return tuple(sizes)


def reordered(array: np.ndarray, axes: list[Axis], matches: Mapping[str, Match], newcomers: Newcomers) -> np.ndarray:
    """Return the array with the new graph's rows. Any rows after the last block, such as one for padding, stay last."""
    for number, kind, blocks in axes:
        ids, count = matches[kind]
        rows, last = np.split(np.moveaxis(array, number, 0), [blocks * count])
        others = rows.shape[1:]
        # NOT_FOUND is -1, and so takes the row that is appended here.
        padded = np.pad(rows.reshape(blocks, count, -1), [(0, 0), (0, 1), (0, 0)], newcomers)
        array = np.moveaxis(np.concatenate([padded[:, ids].reshape(-1, *others), last]), 0, number)
    return array
