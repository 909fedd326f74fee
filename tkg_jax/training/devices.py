"""Taking an epoch's steps on all devices, of this host and of any others."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from tkg_jax._util.compiler import jit, one_ahead, pmap
from tkg_jax._util.errors import require
from tkg_jax._util.hardware import accelerator_bytes, host_bytes
from tkg_jax._util.progress import Report
from tkg_jax._util.sharding import partitioned, shard
from tkg_jax.training.step import Hyperparameters

AXIS = "devices"
_CALLS = 8
"""A plan is taken in this many calls, after each of which the progress is reported."""


def memory_bytes() -> int:
    """Return the memory of one device. CPU devices share their host's memory."""
    return accelerator_bytes() or host_bytes() // jax.local_device_count()


class Steps(NamedTuple):
    """An epoch's steps, as a pure function and its arguments.

    The call is `function(state, data, plan, hyperparameters, span, **static, axis_name=...)`. It takes the steps of
    the plan from `span[0]` to `span[1]`, and returns the next state and some sums for the log.
    """

    function: Callable[..., Any]
    static: dict[str, Any]
    state: PyTree
    data: PyTree
    """What all epochs read. It is on the devices already, by `copy_to_devices`."""
    plans: Iterable[PyTree]
    """All that the seed draws, in arrays of [devices, steps, ...]: one plan, or one for each stretch of the epoch."""
    hyperparameters: Hyperparameters
    length: int
    """The number of steps."""
    entities: int | None = None
    """If their number is given, the state is sharded by entity, and all devices work on the plan's only share.

    Otherwise each device has the whole state and its own share of the plan, under `jax.pmap`.
    """


def run_steps(steps: Steps, report: Report) -> tuple[PyTree, PyTree]:
    """Take the steps on all devices, consuming the state. Return the last state, and the total of the sums."""
    if steps.entities:
        function, state = (
            sharded_loop(steps.function, **steps.static),
            shard(steps.state, steps.entities, jax.devices()),
        )
    else:
        function, state = _pmapped_loop(steps.function, **steps.static), replicate(steps.state)
    copy = partial(copy_to_devices, sharded=bool(steps.entities))
    hyperparameters = copy(steps.hyperparameters)

    def calls() -> Iterator[PyTree]:
        nonlocal state
        done = 0
        for plan in steps.plans:
            length = min(jax.tree.leaves(plan)[0].shape[1], steps.length - done)
            placed = copy(jax.tree.map(itemgetter(0), plan)) if steps.entities else place(plan)
            for span in pairwise(np.unique(np.linspace(0, length, _CALLS + 1, dtype=np.int32))):
                report((done + span[0]) / steps.length)
                state, sums = function(state, steps.data, placed, hyperparameters, copy(np.array(span)))
                yield sums
            done += length

    sums = list(one_ahead(calls()))
    totals = jax.tree.map(lambda *parts: sum(np.asarray(part.addressable_data(0)).item() for part in parts), *sums)
    report(1)
    return state if steps.entities else first_replica(state), totals


@lru_cache(maxsize=8)
def sharded_loop(steps: Callable[..., Any], **static: Any) -> Any:
    return jit(partitioned(axis=0)(partial(steps, **static, axis_name=None)), donate_argnums=0)


@lru_cache(maxsize=8)
def _pmapped_loop(steps: Callable[..., Any], **static: Any) -> Callable[..., Any]:
    # For a sum over a single device, XLA would still copy every array.
    summed_over = AXIS if jax.device_count() > 1 else None
    return pmap(partial(steps, **static, axis_name=summed_over), AXIS)


def copy_to_devices(tree: PyTree, sharded: bool) -> PyTree:
    """Give every device a copy, laid out for steps that are sharded by entity, or else for `jax.pmap`."""
    return shard(tree, None, jax.devices()) if sharded else replicate(tree)


def place(stacked: PyTree) -> PyTree:
    """Give each of this host's devices its entry of the leading axis, which has one for every device of the job."""
    own = [jax.devices().index(device) for device in jax.local_devices()]
    return jax.device_put(jax.tree.map(lambda leaf: np.asarray(leaf)[own], stacked), _by_device())


def replicate(tree: PyTree) -> PyTree:
    """Copy the arrays to each of this host's devices. Arrays that are on a device already are consumed."""

    def copies(shard: jax.Array) -> jax.Array:
        shards = [jax.device_put(shard, device) for device in jax.local_devices()]
        return jax.make_array_from_single_device_arrays((len(shards), *shard.shape[1:]), _by_device(), shards)

    return jax.tree.map(copies, _add_device_axis(tree))


def require_divisible(batch_size: int) -> None:
    count = jax.device_count()
    require(
        batch_size % count == 0,
        f"A batch of {batch_size} does not divide over {count} devices. "
        f"Use --batch-size {batch_size + -batch_size % count}.",
    )


def first_replica(tree: PyTree) -> PyTree:
    return _drop_device_axis(jax.tree.map(lambda leaf: leaf.addressable_data(0), tree))


# In place, and with one compilation for a whole tree. Eager code would copy, and compile for each shape.
@partial(jax.jit, donate_argnums=0)
def _add_device_axis(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[None], tree)


@partial(jax.jit, donate_argnums=0)
def _drop_device_axis(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.reshape(leaf.shape[1:]), tree)


def _by_device() -> NamedSharding:
    return NamedSharding(Mesh(np.array(jax.local_devices()), AXIS), PartitionSpec(AXIS))
