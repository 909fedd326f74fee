"""Many updates in one compiled loop, over batches of a few different shapes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from tkg_jax.steps.optimizers import TrainState, descend


def shaped_steps(
    state: TrainState,
    loss: Callable[..., tuple[Float[Array, ""], Float[Array, ""]]],
    optimizer: optax.GradientTransformation,
    batches: PyTree,
    shapes: Sequence[Any],
    shape_of: Int[ArrayLike, " steps"],
    first: int,
    stop: int,
) -> tuple[TrainState, Float[Array, ""]]:
    """Descend on the stacked batches from `first` to `stop`. Returns the state and the loss summed over facts.

    `loss(params, batch, shape)` cuts a batch to its shape, and returns the mean loss and the number of facts.
    The update stays outside the switch, so that the state is changed in place.
    """
    by_shape = [jax.value_and_grad(partial(loss, shape=shape), has_aux=True) for shape in shapes]

    def step(i: Int[Array, ""], carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
        state, total = carry
        batch, shape = jax.tree.map(lambda stacked: stacked[i], (batches, shape_of))
        (mean, facts), gradients = jax.lax.switch(shape, by_shape, state.params, batch)
        return descend(optimizer, state, gradients), total + mean * facts

    return jax.lax.fori_loop(first, stop, step, (state, jnp.zeros(())))
