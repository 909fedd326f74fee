"""Sharding by entity: each device holds a slice of every table that has a row per entity.

A function is written for whole arrays, and XLA partitions it. A sharding therefore changes where the work is done, and
never its result. On one device, nothing here has any effect.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from tkg_jax._util.compiler import jit

AXIS = "entities"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Sharded:
    """An array that is spread over devices along its axis of entities. `np.asarray` gathers it.

    JAX passes only arrays that divide evenly, so that axis is padded between compiled functions. None sees the padding.
    """

    padded: Array
    axis: int = field(metadata={"static": True})
    entities: int = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.padded.shape[: self.axis], self.entities, *self.padded.shape[self.axis + 1 :]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.padded.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.padded, dtype)[(slice(None),) * self.axis + (slice(self.entities),)]


def is_sharded(leaf: Any) -> bool:
    return isinstance(leaf, Sharded)


def holds_sharded(tree: PyTree) -> bool:
    return _first_sharded(tree) is not None


def is_table(leaf: ArrayLike, entities: int, axis: int = 0) -> bool:
    """Tell whether an array has a row per entity. One that has as many by chance is sharded too, which does no harm."""
    return np.ndim(leaf) > 0 and np.shape(leaf)[axis] == entities


def shard(tree: PyTree, entities: int | None, devices: Sequence[jax.Device]) -> PyTree:
    """Spread the tables over the devices, and copy the other arrays to each. A tree that is sharded already stays."""
    if len(devices) == 1:
        return jax.device_put(tree, devices[0])
    if holds_sharded(tree):
        return tree
    mesh = Mesh(np.array(devices), AXIS)

    def place(leaf: ArrayLike) -> Array | Sharded:
        values = np.asarray(leaf)
        if entities is None or not is_table(values, entities):
            return jax.make_array_from_callback(values.shape, _sharding(mesh, None), values.__getitem__)

        def rows_of(index: Any) -> np.ndarray:
            rows = values[index]
            return np.pad(rows, _at_end(rows, 0, index[0].stop - index[0].start - len(rows)))

        shape = entities + -entities % mesh.size, *values.shape[1:]
        return Sharded(jax.make_array_from_callback(shape, _sharding(mesh, 0), rows_of), 0, entities)

    return jax.tree.map(place, tree)


def made_in_shards(make: Callable[[], PyTree], entities: int, devices: Sequence[jax.Device]) -> PyTree:
    """Return `shard(make(), ...)`, computed so that no device or host ever holds a whole table."""
    if len(devices) == 1:
        return make()
    mesh = Mesh(np.array(devices), AXIS)
    return jit(lambda: jax.tree.map(partial(_padded, mesh=mesh, entities=entities, axis=0), make()))()


def partitioned(axis: int | None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Lets a function of whole arrays take `Sharded` ones. It goes under `jax.jit`.

    Args:
        axis: where its results have the entities: 0 for tables, and -1 for scores. Those come back `Sharded`, and the
            others whole on each device. With None, all come back whole.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            first = _first_sharded((args, kwargs))
            if first is None:
                return function(*args, **kwargs)
            mesh = jax.typeof(first.padded).sharding.mesh
            with jax.sharding.use_abstract_mesh(mesh):
                args, kwargs = jax.tree.map(_unpadded, (args, kwargs), is_leaf=is_sharded)
                results = function(*args, **kwargs)
                return jax.tree.map(partial(_padded, mesh=mesh, entities=first.entities, axis=axis), results)

        return run

    return decorate


def by_entity(array: Array, axis: int | None) -> Array:
    """Tell XLA which axis of an array to shard, inside a `partitioned` function. With None, each device has it all."""
    mesh = jax.sharding.get_abstract_mesh()
    if AXIS not in mesh.auto_axes:
        return array
    return jax.lax.with_sharding_constraint(array, _sharding(mesh, None if axis is None else axis % array.ndim))


def paired_products(
    rows: Float[Array, "rows dim"],
    table: Float[Array, "entities dim"],
    row: Int[ArrayLike, " pairs"],
    entity: Int[ArrayLike, " pairs"],
) -> Float[Array, " pairs"]:
    """Return the dot product of `rows[row]` and `table[entity]`, pair by pair.

    Each device multiplies the entities that it has, and sends a number per pair. XLA alone would send a vector.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if AXIS not in mesh.auto_axes:
        return jnp.sum(rows[row] * table[entity], axis=1)

    def of_slice(rows: Array, own: Array, row: ArrayLike, entity: ArrayLike) -> Array:
        holder, place = jnp.divmod(entity, len(own))
        rows = jax.lax.pcast(rows, AXIS, to="varying")  # Gradients are then summed by row, and not by pair.
        products = jnp.sum(rows[row] * own[place], axis=1)
        return jax.lax.psum(jnp.where(holder == jax.lax.axis_index(AXIS), products, 0), AXIS)

    whole, sliced = PartitionSpec(), PartitionSpec(AXIS)
    padded = jnp.pad(table, _at_end(table, 0, -len(table) % mesh.shape[AXIS]))
    return jax.shard_map(of_slice, in_specs=(whole, sliced, whole, whole), out_specs=whole)(rows, padded, row, entity)


def _first_sharded(tree: PyTree) -> Sharded | None:
    return next(filter(is_sharded, jax.tree.leaves(tree, is_leaf=is_sharded)), None)


def _sharding(mesh: Mesh | AbstractMesh, axis: int | None) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, AXIS))


def _unpadded(leaf: Any) -> Any:
    """Return a sharded array without its padding. XLA pads it just as we do, so no row changes its device."""
    if not is_sharded(leaf):
        return leaf
    return by_entity(jax.lax.slice_in_dim(leaf.padded, 0, leaf.entities, axis=leaf.axis), leaf.axis)


def _padded(array: Array, mesh: Mesh | AbstractMesh, entities: int, axis: int | None) -> Array | Sharded:
    if axis is None or not is_table(array, entities, axis):
        return jax.lax.with_sharding_constraint(array, _sharding(mesh, None))
    axis %= array.ndim
    spread = partial(jax.lax.with_sharding_constraint, shardings=_sharding(mesh, axis))
    return Sharded(spread(jnp.pad(spread(array), _at_end(array, axis, -entities % mesh.size))), axis, entities)


def _at_end(array: Array | np.ndarray, axis: int, padding: int) -> list[tuple[int, int]]:
    return [(0, padding if other == axis else 0) for other in range(array.ndim)]
