"""The training step of every forecaster, and many such steps in one compiled loop."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PyTree

from tkg_jax.forecasting.forecaster import Batch, Forecaster, ForecasterSettings, Metrics, Outcome
from tkg_jax.forecasting.history.view import Shape, View, resized_rows
from tkg_jax.training.step import Hyperparameters, TrainState, apply_gradients, on_any_mesh, sum_over_devices


@partial(jax.jit, static_argnames=("model", "shape"))
@on_any_mesh
def forecast_step(
    params: PyTree,
    batch: Batch,
    tables: PyTree,
    dropout_key: Key[Array, ""] | None = None,
    state: PyTree = None,
    *,
    model: Forecaster,
    shape: Shape,
    settings: ForecasterSettings | None = None,
) -> Outcome:
    """Compute a forecaster's loss on a batch from one snapshot.

    Args:
        params: the model's variables, as `init` returns them.
        batch: queries of one time from the index of the model's view, resized to `shape`, with their answers.
        tables: that index's `tables`.
        dropout_key: turns dropout on.
        state: the carried state before the last snapshot of the batch's history, if the model carries one.
        model: any forecaster.
        shape: the padded sizes: at least `index.needs(batch.queries)`.
        settings: take the place of the model's. Their traced numbers can change without compiling again.

    Returns:
        The loss, its metrics, and the model's statistics and state after the batch. The loss is NaN if `shape` is too
        small for the queries' past.
    """
    model = model if settings is None else model.clone(settings=settings)
    view = model.view()
    with jax.named_scope("history"):
        past, fits = view.read_shared(tables, batch.queries.cutoff), view.holds(batch.queries, shape)
        batch = batch._replace(queries=view.read(tables, batch.queries, shape))
    outcome = model.pure_step(params, past, batch, dropout_key, state)
    return outcome._replace(loss=outcome.loss * jnp.where(fits, 1, jnp.nan))


class StepShape(NamedTuple):
    """The padded sizes of a step: those that its view needs, and the number of facts."""

    view: Shape
    facts: int


def resize_batch(batch: Batch, shape: StepShape, view: View) -> Batch:
    """Pad a batch to this shape, or cut its padding down to it."""
    return Batch(view.resize(batch.queries, shape.view), *(resized_rows(column, shape.facts) for column in batch[1:]))


class EpochPlan(NamedTuple):
    """Each device's share of each step, padded to the largest. On a device, the first axis is gone."""

    batches: Batch
    shape_of: Int[ArrayLike, "devices steps"]
    """Which shape the padded batch is cut to."""
    facts: Float[ArrayLike, "devices steps"]
    seed: Int[ArrayLike, "devices steps"]
    """The seed of the step's dropout key."""
    ends_snapshot: Bool[ArrayLike, "devices steps"]
    """A carried state moves on only after the last of a snapshot's steps."""


class Carry(NamedTuple):
    """What one step hands to the next."""

    trained: TrainState
    state: PyTree
    """What the model carries through time. No gradient flows from one step to the next."""


def optimizer_of(model: Forecaster, hyperparameters: Hyperparameters) -> optax.GradientTransformation:
    settings, total_steps = hyperparameters
    if settings.optimizer == "own":
        return model.clone(settings=settings).optimizer(total_steps)
    return settings.optimizer(settings.schedule(settings.learning_rate, total_steps))


def train_steps(
    carry: Carry,
    tables: PyTree,
    plan: EpochPlan,
    hyperparameters: Hyperparameters,
    span: Int[Array, " 2"],
    *,
    model: Forecaster,
    shapes: Sequence[StepShape],
    axis_name: str | None = None,
) -> tuple[Carry, Metrics]:
    """Take the steps from `span[0]` to `span[1]` on one device, and sum the loss and the metrics over their facts.

    The update stays outside the switch, so that the weights are changed in place.
    """
    model = model.clone(axis_name=axis_name)

    def weighted(
        params: PyTree, state: PyTree, step: EpochPlan, share: Array, shape: StepShape
    ) -> tuple[Array, PyTree]:
        batch = resize_batch(step.batches, shape, model.view())
        arguments = params, batch, tables, jax.random.key(step.seed), state
        outcome = forecast_step(*arguments, model=model, shape=shape.view, settings=hyperparameters.settings)
        means = outcome.metrics | {"loss": outcome.loss}, outcome.statistics
        figures, statistics = jax.tree.map(lambda mean: share * mean, means)
        return figures["loss"], (figures, statistics, outcome.state)

    by_shape = [jax.grad(partial(weighted, shape=shape), has_aux=True) for shape in shapes]
    optimizer = optimizer_of(model, hyperparameters)

    def update(i: Int[Array, ""], so_far: tuple[Carry, Metrics]) -> tuple[Carry, Metrics]:
        (trained, state), sums = so_far
        step = jax.tree.map(lambda stacked: stacked[i], plan)
        facts = sum_over_devices(step.facts, axis_name)

        def differentiate(params: PyTree) -> tuple[tuple[Array, PyTree], PyTree]:
            arguments = params, state, step, step.facts / facts
            gradients, (figures, statistics, later) = jax.lax.switch(step.shape_of, by_shape, *arguments)
            figures, statistics, gradients = sum_over_devices((figures, statistics, gradients), axis_name)
            return (figures["loss"], (figures, statistics, later)), gradients

        trained, (figures, statistics, later) = apply_gradients(optimizer, trained, differentiate)
        trained = trained._replace(params=trained.params | statistics)
        state = jax.tree.map(partial(jnp.where, step.ends_snapshot), later, state)
        return Carry(trained, state), {name: sums[name] + mean * facts for name, mean in figures.items()}

    # The step is traced once: this finds the names of its metrics, and the loop finds that trace in JAX's cache.
    first = jax.tree.map(lambda stacked: stacked[0], plan)
    _, (figures, *_) = jax.eval_shape(partial(weighted, shape=shapes[0]), carry.trained.params, carry.state, first, 1.0)
    return jax.lax.fori_loop(span[0], span[1], update, (carry, {name: jnp.zeros(()) for name in figures}))
