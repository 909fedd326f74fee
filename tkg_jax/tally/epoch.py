"""Tally's steps of gradient on a stretch of counted batches, as a pure function."""

import math

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree

from tkg_jax._util.compiler import jit
from tkg_jax.tally.columns import TallyBatch
from tkg_jax.tally.network import tally_step
from tkg_jax.tally.settings import TallySettings
from tkg_jax.training.optimizers import MAX_NORM, muon_and_adam
from tkg_jax.training.step import Hyperparameters, TrainState, apply_gradients, sum_over_devices

_QUERIES_IN_CACHE = 8
"""A CPU takes a gradient about twice as fast in parts of so many queries."""


@jit
def initial_state(params: PyTree, settings: TallySettings) -> TrainState:
    return TrainState(params, _optimizer(Hyperparameters(settings, 1)).init(params))


def as_plan(batch: TallyBatch, devices: int) -> TallyBatch:
    """Make a batch a stretch of one step, with each device's share along the first axis."""
    return jax.tree.map(lambda rows: rows.reshape(devices, 1, -1, *rows.shape[1:]), batch)


def train_steps(
    state: TrainState,
    data: None,
    batches: TallyBatch,
    hyperparameters: Hyperparameters,
    span: Int[Array, " 2"],
    *,
    axis_name: str | None = None,
) -> tuple[TrainState, dict[str, Float[Array, ""]]]:
    """Take a step on each of the stacked batches from `span[0]` to `span[1]`, and sum their losses and their number.

    The batches hold all the evidence, so there is no other data.
    """

    def step(index: Int[Array, ""], carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
        state, summed = carry
        state, loss = update(state, jax.tree.map(lambda rows: rows[index], batches), hyperparameters, axis_name)
        return state, summed + loss

    state, summed = jax.lax.fori_loop(span[0], span[1], step, (state, jnp.zeros(())))
    return state, {"loss": summed, "steps": span[1] - span[0]}


def update(
    state: TrainState, batch: TallyBatch, hyperparameters: Hyperparameters, axis_name: str | None = None
) -> tuple[TrainState, Float[Array, ""]]:
    """Take one step on this device's share of a batch. Also return the whole batch's loss."""
    queries, settings = len(batch[0]), hyperparameters.settings
    size = math.gcd(queries, _QUERIES_IN_CACHE) if jax.default_backend() == "cpu" else queries
    share = size / queries / sum_over_devices(1, axis_name)

    @jax.value_and_grad
    def loss_and_gradient(params: PyTree, part: TallyBatch) -> Float[Array, ""]:
        return share * tally_step(params, *part, settings.leniency, scorer=settings.scorer.function).loss

    def differentiate(params: PyTree) -> tuple[tuple[Array, Array], PyTree]:
        def add(summed: PyTree, part: TallyBatch) -> tuple[PyTree, None]:
            return jax.tree.map(jnp.add, summed, loss_and_gradient(params, part)), None

        parts = jax.tree.map(lambda rows: rows.reshape(-1, size, *rows.shape[1:]), batch)
        summed, _ = jax.lax.scan(add, (jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)), parts)
        loss, gradients = sum_over_devices(summed, axis_name)
        return (loss, loss), gradients

    return apply_gradients(_optimizer(hyperparameters), state, differentiate)


def _optimizer(hyperparameters: Hyperparameters) -> optax.GradientTransformation:
    settings, total_steps = hyperparameters
    rate = settings.schedule(settings.learning_rate, total_steps)
    if settings.optimizer != "own":
        return settings.optimizer(rate)
    return optax.chain(optax.clip_by_global_norm(MAX_NORM), muon_and_adam(rate, settings.weight_decay))
