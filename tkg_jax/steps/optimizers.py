"""The optimizers of both papers, with PyTorch's arithmetic."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PyTree


class TrainState(NamedTuple):
    params: PyTree
    optimizer: PyTree


def descend(optimizer: optax.GradientTransformation, state: TrainState, gradients: PyTree) -> TrainState:
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
    return TrainState(optax.apply_updates(state.params, updates), optimizer_state)


def total(values: PyTree, axis_name: str | None) -> PyTree:
    """The sum over devices."""
    return values if axis_name is None else jax.lax.psum(values, axis_name)


class AmsgradState(NamedTuple):
    step: Int[Array, ""]
    mean: PyTree
    square: PyTree
    peak: PyTree


def amsgrad(
    learning_rate: float, *, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8
) -> optax.GradientTransformation:
    """AMSGrad that corrects the bias after taking the maximum.

    `optax.amsgrad` corrects it before, which makes its later steps several times shorter than PyTorch's.
    """

    def init(params: PyTree) -> AmsgradState:
        return AmsgradState(jnp.zeros((), jnp.int32), *(jax.tree.map(jnp.zeros_like, params) for _ in range(3)))

    def update(gradients: PyTree, state: AmsgradState, params: PyTree = None) -> tuple[PyTree, AmsgradState]:
        count = state.step + 1
        mean = jax.tree.map(lambda m, g: b1 * m + (1 - b1) * g, state.mean, gradients)
        square = jax.tree.map(lambda v, g: b2 * v + (1 - b2) * g * g, state.square, gradients)
        peak = jax.tree.map(jnp.maximum, state.peak, square)
        step, scale = learning_rate / (1 - b1**count), jax.lax.rsqrt(1 - b2**count)
        updates = jax.tree.map(lambda m, v: -step * m / (scale * jnp.sqrt(v) + eps), mean, peak)
        return updates, AmsgradState(count, mean, square, peak)

    return optax.GradientTransformation(init, update)


def adagrad(learning_rate: float) -> optax.GradientTransformation:
    """Optax's own default starts the accumulator at 0.1, which all but stops the first steps."""
    return optax.adagrad(learning_rate, initial_accumulator_value=0, eps=1e-20)


OPTIMIZERS = {"adagrad": adagrad, "adam": optax.adam, "sgd": optax.sgd}
