"""An epoch of snapshot steps: its batches, packed once, and the compiled loop over them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from tkg_jax.data.graph import OBJECT, TIME, Facts
from tkg_jax.data.shapes import COMPILING_A_STEP, choose_shapes, cut_snapshots, deal
from tkg_jax.history.expand import dense_rows, expand
from tkg_jax.history.index import HistoryIndex, Slices
from tkg_jax.models.forecasting.cygnet import CyGNetSettings, SnapshotQueries
from tkg_jax.steps.optimizers import TrainState, amsgrad
from tkg_jax.steps.shaped import Schedule, shaped_steps
from tkg_jax.steps.snapshot import HistoryColumns, SnapshotBatch, snapshot_step

MAX_SHAPES = 6
_GATHER_COST = 150
"""A logit computed alone costs about this many inside a matrix product."""


class Shape(NamedTuple):
    queries: int
    relations: int
    empty_rows: int
    ones: int


class PackedBatch(NamedTuple):
    """A batch with its history as slices of the index."""

    batch: SnapshotBatch
    history: Slices
    repeated: Bool[np.ndarray, " facts"]


class PackedEpoch(NamedTuple):
    schedule: Schedule
    """Of `PackedBatch`."""
    shapes: tuple[Shape, ...]
    vocabulary: Int[np.ndarray, " index"]


def pack_epoch(facts: Facts, answers: int, batch_size: int, devices: int = 1) -> PackedEpoch:
    """Batch oriented facts in the order of time, and share each batch's queries among the devices."""
    index = HistoryIndex(facts)
    repeated, batches, counts = index.is_repeated(facts, facts[:, TIME]), [], []
    for rows in cut_snapshots(facts[:, TIME], batch_size):
        for own, count in deal(np.unique(facts[rows, :OBJECT], axis=0, return_inverse=True)[1], devices):
            batches.append(_pack(facts[rows[own]], repeated[rows[own]], index))
            counts.append(count)
    needs, costs = np.array([_need(batch) for batch in batches]), (answers, answers, answers, _GATHER_COST)
    shapes, shape_of = choose_shapes(needs, costs, MAX_SHAPES, COMPILING_A_STEP)
    schedule = Schedule.stack(batches, shape_of, np.array(counts), devices)
    return PackedEpoch(schedule, tuple(Shape(*shape) for shape in shapes), index.vocabulary.answers)


def _pack(facts: Facts, repeated: Bool[np.ndarray, " facts"], index: HistoryIndex) -> PackedBatch:
    distinct, row = np.unique(facts[:, :OBJECT], axis=0, return_inverse=True)
    (subject, relation), time = distinct.T, facts[0, TIME]
    relations, slot = np.unique(relation, return_inverse=True)
    queries = SnapshotQueries(subject, slot, relations, time)
    batch = SnapshotBatch(queries, row, facts[:, OBJECT], np.ones(len(facts), np.float32))
    return PackedBatch(batch, index.vocabulary.before(subject, relation, time), repeated)


def _need(packed: PackedBatch) -> Shape:
    count = np.asarray(packed.history.length)
    return Shape(len(count), np.size(packed.batch.queries.relations), np.sum(count == 0), np.sum(count))


def unpack(
    packed: PackedBatch, vocabulary: Int[Array, " index"], shape: Shape, answers: int
) -> tuple[SnapshotBatch, Bool[Array, "queries answers"]]:
    """The arguments of `snapshot_step`, cut to `shape`."""
    subject, slot, relations, time = jax.tree.map(jnp.asarray, packed.batch.queries)
    queries = SnapshotQueries(subject[: shape.queries], slot[: shape.queries], relations[: shape.relations], time)
    slices = jax.tree.map(lambda values: values[: shape.queries], packed.history)
    row, position, valid = expand(slices, shape.ones)
    # Padded queries look empty too, but they come last, so it is they that get cut.
    (empty_rows,) = jnp.nonzero(slices.length == 0, size=shape.empty_rows, fill_value=shape.queries)
    columns = HistoryColumns(row, vocabulary[position], valid, empty_rows, jnp.asarray(packed.repeated))
    return packed.batch._replace(queries=queries, columns=columns), dense_rows(vocabulary, slices, answers)


def train_steps(
    state: TrainState,
    schedule: Schedule,
    vocabulary: Int[Array, " index"],
    span: Int[Array, " 2"],
    *,
    shapes: Sequence[Shape],
    settings: CyGNetSettings,
    axis_name: str | None = None,
) -> tuple[TrainState, Float[Array, ""]]:
    """Run a span of the epoch's steps on one device. Returns the new state and the loss summed over facts."""
    answers = len(state.params["params"]["copy_mode"]["bias"])

    def loss(params: PyTree, packed: PackedBatch, shape: Shape) -> Float[Array, ""]:
        return snapshot_step(params, *unpack(packed, vocabulary, shape, answers), settings=settings).loss

    return shaped_steps(state, loss, amsgrad(settings.learning_rate), schedule, shapes, span, axis_name)
