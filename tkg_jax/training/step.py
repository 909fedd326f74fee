"""What all pure steps share: their state, descending on a gradient, and running on several devices."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec, auto_axes, use_abstract_mesh
from jaxtyping import ArrayLike, Int, PyTree

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class TrainState(NamedTuple):
    """A model's variables, and the state of its Optax optimizer."""

    params: PyTree
    optimizer: PyTree


class Hyperparameters(NamedTuple):
    """The numbers that compiled steps take as an argument, so that runs of any length and rate share one program."""

    settings: Any
    """The model's `Settings.for_steps()`. Its leaves are the traced numbers."""
    total_steps: Int[ArrayLike, ""]
    """The length of the whole training, for the schedule of the learning rate."""


def apply_gradients(optimizer: optax.GradientTransformation, state: TrainState, gradients: PyTree) -> TrainState:
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
    return TrainState(optax.apply_updates(state.params, updates), optimizer_state)


def sum_over_devices(values: PyTree, axis_name: str | None) -> PyTree:
    """Sum the values over the devices of a `pmap` or `shard_map`. Without an axis, there is one device."""
    return values if axis_name is None else jax.lax.psum(values, axis_name)


def own_copy(params: PyTree, axis_name: str | None) -> PyTree:
    """The same weights, as each device's own, so that their gradient is that device's alone.

    `jax.shard_map` would sum the gradient of shared weights over the devices, and `jax.pmap` would not.
    The compiler removes the `where`.
    """
    if axis_name is None:
        return params
    return jax.tree.map(lambda leaf: jnp.where(jax.lax.axis_index(axis_name) > 0, leaf, leaf), params)


def on_any_mesh(step: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Leave the sharding inside a step to the compiler. On an explicit mesh its results are then replicated.

    `jax.make_mesh` makes explicit axes, under which every look-up of rows would have to name its result's sharding.
    """

    @wraps(step)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)}
        meshes = (jax.typeof(array).sharding.mesh for array in leaves if isinstance(array, jax.Array))
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return step(*args, **kwargs)

        def with_arrays(arrays: dict[int, Any]) -> _Result:
            args, kwargs = jax.tree.unflatten(structure, [arrays.get(place, leaf) for place, leaf in enumerate(leaves)])
            return step(*args, **kwargs)

        with use_abstract_mesh(mesh):
            return jax.jit(auto_axes(with_arrays, out_sharding=NamedSharding(mesh, PartitionSpec())))(arrays)

    return run
