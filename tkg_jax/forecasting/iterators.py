"""The trainer's batches, one at a time, for a training loop of the user's own."""

from collections.abc import Iterator
from functools import partial

import jax
from jaxtyping import Array, Bool

from tkg_jax._util.compiler import jit
from tkg_jax.data.graph import Facts
from tkg_jax.forecasting.batches import Batches
from tkg_jax.forecasting.cygnet import CyGNetForecaster, CyGNetSettings, SnapshotBatch
from tkg_jax.forecasting.forecaster import Batch, Forecaster
from tkg_jax.forecasting.history.answers import AnswerQueries, AnswerShape, AnswerTables, Vocabulary
from tkg_jax.forecasting.history.view import Index, Shape
from tkg_jax.forecasting.step import resize_batch


def forecast_batches(
    model: Forecaster, index: Index, facts: Facts, *, seed: int = 0, epoch: int = 1
) -> Iterator[tuple[Batch, Shape]]:
    """Yield an epoch's batches as `forecast_step` takes them, in a few padded shapes so that a loop seldom compiles.

    Args:
        model: any forecaster. Its `batching` sets the order, the sizes and the largest number of shapes.
        index: the index of the model's view. Each batch reads from it only what came before its snapshot.
        facts: the directed facts to train on.
        seed: decides the order, if the model shuffles.
        epoch: the epoch's number. Each epoch of a seed has another order, and the same shapes.

    Returns:
        An iterator over each batch and its shape. A fact that is padding has a weight of 0.
    """
    batches = Batches(facts, model, index)
    plan = batches.epoch(seed, epoch)
    for number in range(batches.steps):
        step = jax.tree.map(lambda stacked, number=number: stacked[0, number], plan)
        shape = batches.shapes[step.shape_of]
        yield resize_batch(step.batches, shape, model.view()), shape.view


def snapshot_batches(
    facts: Facts, answers: int, *, batch_size: int = CyGNetSettings.batch_size
) -> Iterator[tuple[SnapshotBatch, Bool[Array, "queries answers"]]]:
    """Yield an epoch's batches as `snapshot_step` takes them, in the order of time and in at most six shapes.

    Args:
        facts: the oriented or directed facts to train on. They are also each other's history.
        answers: the number of possible answers, which is the width of the history.
        batch_size: the most facts in a batch. A larger snapshot is cut.

    Returns:
        An iterator over each batch and its dense history. A fact that is padding has a weight of 0.
    """
    model = CyGNetForecaster(answers, 1, CyGNetSettings(batch_size=batch_size))  # Its view counts no relations.
    view = model.view()
    index = view.index(facts, [""] * answers)
    tables = jax.device_put(index.tables)
    for batch, shape in forecast_batches(model, index, facts):
        yield _read(tables, batch, view, shape)


@partial(jit, static_argnames=("view", "shape"))
def _read(
    tables: AnswerTables, batch: Batch[AnswerQueries], view: Vocabulary, shape: AnswerShape
) -> tuple[SnapshotBatch, Bool[Array, "queries answers"]]:
    queries = view.read(tables, batch.queries, shape)
    return SnapshotBatch(queries, batch.row, batch.answer, batch.weight), queries.history(view.answers)
