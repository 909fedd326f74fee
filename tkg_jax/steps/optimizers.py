"""Descending on a gradient, and the optimizers of completion with PyTorch's arithmetic."""

from typing import NamedTuple

import jax
import optax
from jaxtyping import PyTree


class TrainState(NamedTuple):
    params: PyTree
    optimizer: PyTree


def descend(optimizer: optax.GradientTransformation, state: TrainState, gradients: PyTree) -> TrainState:
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
    return TrainState(optax.apply_updates(state.params, updates), optimizer_state)


def total(values: PyTree, axis_name: str | None) -> PyTree:
    """The sum over devices."""
    # Over a single device, XLA would still copy every array.
    is_alone = axis_name is None or jax.lax.axis_size(axis_name) == 1
    return values if is_alone else jax.lax.psum(values, axis_name)


def adagrad(learning_rate: float) -> optax.GradientTransformation:
    """Optax's own default starts the accumulator at 0.1, which all but stops the first steps."""
    return optax.adagrad(learning_rate, initial_accumulator_value=0, eps=1e-20)


OPTIMIZERS = {"adagrad": adagrad, "adam": optax.adam, "sgd": optax.sgd}
