"""The forecasters' optimizers. Their states are saved in checkpoints, so the order of a chain is part of the format."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PyTree

MAX_NORM = 1.0
"""Gradients are clipped to this norm."""


class AmsgradState(NamedTuple):
    step: Int[Array, ""]
    mean: PyTree
    square: PyTree
    peak: PyTree


def amsgrad(
    learning_rate: float | optax.Schedule, *, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8
) -> optax.GradientTransformation:
    """PyTorch's AMSGrad, which corrects the bias after taking the maximum.

    `optax.amsgrad` corrects it before, which makes its later steps several times shorter than PyTorch's.

    Args:
        learning_rate: a number, or a schedule.
        b1: the decay of the gradient's running mean.
        b2: the decay of its running square.
        eps: added to the root of that square, against a division by zero.
    """

    def init(params: PyTree) -> AmsgradState:
        return AmsgradState(jnp.zeros((), jnp.int32), *(jax.tree.map(jnp.zeros_like, params) for _ in range(3)))

    def update(gradients: PyTree, state: AmsgradState, params: PyTree = None) -> tuple[PyTree, AmsgradState]:
        count = state.step + 1
        mean = jax.tree.map(lambda m, g: b1 * m + (1 - b1) * g, state.mean, gradients)
        square = jax.tree.map(lambda v, g: b2 * v + (1 - b2) * g * g, state.square, gradients)
        peak = jax.tree.map(jnp.maximum, state.peak, square)
        rate = learning_rate(state.step) if callable(learning_rate) else learning_rate
        step = rate / (1 - b1**count)
        scale = jax.lax.rsqrt(1 - b2**count)
        updates = jax.tree.map(lambda m, v: -step * m / (scale * jnp.sqrt(v) + eps), mean, peak)
        return updates, AmsgradState(count, mean, square, peak)

    return optax.GradientTransformation(init, update)
