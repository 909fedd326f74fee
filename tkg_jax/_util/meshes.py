"""Letting the pure steps take arrays from any mesh of devices."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, auto_axes, use_abstract_mesh

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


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
