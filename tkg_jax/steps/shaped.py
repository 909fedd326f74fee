"""Many updates in one compiled loop, over batches of a few different shapes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from tkg_jax.data.shapes import stack_padded
from tkg_jax.steps.optimizers import TrainState, descend, total


class Schedule(NamedTuple):
    """Each device's share of each step, padded to the largest. On a device, the first axis is gone."""

    batches: PyTree
    shape_of: Int[ArrayLike, "devices steps"]
    """How much of the padded batch is used."""
    facts: Float[ArrayLike, "devices steps"]

    @classmethod
    def stack(cls, batches: Sequence[PyTree], shape_of: np.ndarray, facts: np.ndarray, devices: int) -> "Schedule":
        """From the shares in order: those of the first step, then those of the second."""
        stacked = cls(jax.tree.map(stack_padded, *batches), np.asarray(shape_of), np.asarray(facts, np.float32))
        return jax.tree.map(lambda values: values.reshape(-1, devices, *values.shape[1:]).swapaxes(0, 1), stacked)


def shaped_steps(
    state: TrainState,
    loss: Callable[..., Float[Array, ""]],
    optimizer: optax.GradientTransformation,
    schedule: Schedule,
    shapes: Sequence[Any],
    span: Int[Array, " 2"],
    axis_name: str | None,
) -> tuple[TrainState, Float[Array, ""]]:
    """Descend on the steps from `span[0]` to `span[1]`. Returns the state and the loss summed over facts.

    `loss(params, batch, shape)` cuts a batch to its shape, and returns the mean loss.
    The update stays outside the switch, so that the state is changed in place and devices may differ in shape.
    """

    def weighted(params: PyTree, batch: PyTree, share: Float[Array, ""], shape: Any) -> Float[Array, ""]:
        return share * loss(params, batch, shape)

    by_shape = [jax.value_and_grad(partial(weighted, shape=shape)) for shape in shapes]

    def step(i: Int[Array, ""], carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
        state, summed = carry
        batch, shape, own_facts = jax.tree.map(lambda stacked: stacked[i], schedule)
        facts = total(own_facts, axis_name)
        mean, gradients = total(jax.lax.switch(shape, by_shape, state.params, batch, own_facts / facts), axis_name)
        return descend(optimizer, state, gradients), summed + mean * facts

    return jax.lax.fori_loop(span[0], span[1], step, (state, jnp.zeros(())))
