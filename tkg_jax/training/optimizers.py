"""Descending on a gradient, and the optimizers of completion with PyTorch's arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jaxtyping import ArrayLike, Int, PyTree

from tkg_jax._util.errors import warn_of

Rate: TypeAlias = float | optax.Schedule


class TrainState(NamedTuple):
    params: PyTree
    optimizer: PyTree


class Pace(NamedTuple):
    """The numbers that compiled loops take as arguments, so that runs of any length and rate share them."""

    all_steps: Int[ArrayLike, ""]
    rates: dict[str, float]


def descend(optimizer: optax.GradientTransformation, state: TrainState, gradients: PyTree) -> TrainState:
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
    return TrainState(optax.apply_updates(state.params, updates), optimizer_state)


def total(values: PyTree, axis_name: str | None) -> PyTree:
    """The sum over devices."""
    return values if axis_name is None else jax.lax.psum(values, axis_name)


def own_copy(params: PyTree, axis_name: str | None) -> PyTree:
    """The same weights, as each device's own, so that their gradient is that device's alone.

    `jax.shard_map` would sum the gradient of shared weights over the devices, and `jax.pmap` would not.
    The compiler removes the `where`.
    """
    if axis_name is None:
        return params
    return jax.tree.map(lambda leaf: jnp.where(jax.lax.axis_index(axis_name) > 0, leaf, leaf), params)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _MadeWith:
    """Stands in an optimizer's state, and holds no array."""

    learning_rate: float


def adagrad(learning_rate: Rate) -> optax.GradientTransformation:
    """PyTorch's Adagrad. Optax's own starts the accumulator at 0.1, which all but stops the first steps.

    Args:
        learning_rate: a number or a schedule. It acts in a step that is passed this optimizer.
    """
    plain = _adagrad(learning_rate)
    if not isinstance(learning_rate, Real):
        return plain
    return plain._replace(init=lambda params: (plain.init(params)[0], _MadeWith(float(learning_rate))))


def warn_of_unused_rate(state: TrainState, used: float) -> None:
    """For a step that takes its optimizer from its settings."""
    marks = jax.tree.leaves(state.optimizer, is_leaf=lambda node: isinstance(node, _MadeWith))
    warn_of(
        f"The state comes from adagrad({mark.learning_rate}), but the step uses the settings' rate, {used}. "
        f"Pass that optimizer to the step too."
        for mark in marks
        if isinstance(mark, _MadeWith) and isinstance(used, Real) and mark.learning_rate != used
    )


def _adagrad(learning_rate: Rate) -> optax.GradientTransformation:
    return optax.adagrad(learning_rate, initial_accumulator_value=0, eps=1e-20)


OPTIMIZERS: dict[str, Callable[[Rate], optax.GradientTransformation]] = {
    "adagrad": _adagrad,
    "adam": optax.adam,
    "sgd": optax.sgd,
}
