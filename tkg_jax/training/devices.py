"""Running a step on all devices, of this host and of any others."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from tkg_jax.errors import TkgError, require
from tkg_jax.progress import Report, in_parts
from tkg_jax.training.host_memory import host_bytes

AXIS = "devices"


def memory_bytes() -> int:
    """What one device can hold. CPU devices share their host's memory."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    return host_bytes() // jax.local_device_count()


def run_steps(
    steps: Callable[..., Any], state: PyTree, data: tuple[PyTree, ...], count: int, report: Report, **static: Any
) -> tuple[PyTree, PyTree]:
    """Run `count` steps on all devices, in a few calls of `steps(state, *data, span, **static, axis_name=...)`.

    `state` is consumed, and `data` is placed already. Each call returns the state and some sums; this returns the last
    state and their total.
    """
    placed, parts = replicate(state), []
    for span in in_parts(report, count):
        placed, sums = _on_all_devices(steps, **static)(placed, *data, replicate(np.array(span)))
        parts.append(jax.device_get(first_replica(sums)))
    return first_replica(placed), jax.tree.map(lambda *sums: sum(map(float, sums)), *parts)


@lru_cache(maxsize=8)
def _on_all_devices(steps: Callable[..., Any], **static: Any) -> Callable[..., Any]:
    return jax.pmap(partial(steps, **static, axis_name=AXIS), axis_name=AXIS, donate_argnums=0)


def place(stacked: PyTree) -> PyTree:
    """Give each of this host's devices its entry of the leading axis, which has one for every device of the job."""
    own = [jax.devices().index(device) for device in jax.local_devices()]
    return jax.device_put(jax.tree.map(lambda leaf: np.asarray(leaf)[own], stacked), _by_device())


def replicate(tree: PyTree) -> PyTree:
    """A copy on each of this host's devices. Arrays that are on a device already are consumed."""

    def copies(shard: jax.Array) -> jax.Array:
        shards = [jax.device_put(shard, device) for device in jax.local_devices()]
        return jax.make_array_from_single_device_arrays((len(shards), *shard.shape[1:]), _by_device(), shards)

    return jax.tree.map(copies, _add_device_axis(tree))


def split_last_axis(values: np.ndarray) -> np.ndarray:
    """Stack each device's share of the last axis, for `place`."""
    return np.stack(np.split(values, jax.device_count(), axis=-1))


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


@contextmanager
def among_hosts(coordinator: str | None, hosts: int | None, index: int | None) -> Iterator[None]:
    """Wait for the job's other hosts. Without arguments, JAX finds them from the cluster's environment."""
    _join_hosts(coordinator, hosts, index)
    try:
        yield
    except Exception as error:
        # At exit JAX would wait minutes for the others, which are dead or waiting for this host.
        atexit.register(os._exit, 2 if isinstance(error, TkgError) else 1)
        error.add_note("If another host died, the run keeps its last epoch: start all hosts again with --resume.")
        raise


def _join_hosts(coordinator: str | None, hosts: int | None, index: int | None) -> None:
    if (coordinator, hosts, index) == (None, None, None):
        try:
            return jax.distributed.initialize()
        except ValueError:
            raise TkgError("This is no Slurm or TPU job. Give --coordinator, --hosts and --host-index.") from None
    require(
        coordinator and coordinator.rpartition(":")[2].isdecimal() and index in range(hosts or 0),
        "Several hosts need --coordinator ADDRESS:PORT, --hosts N, and a --host-index from 0 to N - 1.",
    )
    jax.distributed.initialize(
        coordinator, hosts, index, cluster_detection_method="deactivate", coordinator_bind_address=coordinator
    )


def is_first_host() -> bool:
    """The first host validates, prints and writes the run."""
    return jax.process_index() == 0


def from_every_host(value: int) -> list[int]:
    """Each host's value. It returns only when all have come this far."""
    return multihost_utils.process_allgather(np.int32(value)).tolist() if jax.process_count() > 1 else [value]
