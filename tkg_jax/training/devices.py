"""Running a step on all local devices."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

AXIS = "devices"


def memory_bytes() -> int:
    """What one device can hold."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    return psutil.virtual_memory().total


def on_all_devices(function: Callable[..., Any]) -> Callable[..., Any]:
    """Map a function over the leading axis of placed arguments. Its first argument is consumed."""
    return jax.pmap(function, axis_name=AXIS, donate_argnums=0)


def place(stacked: PyTree) -> PyTree:
    """Give each device its entry of the leading axis."""
    return jax.device_put(stacked, NamedSharding(Mesh(np.array(jax.local_devices()), AXIS), PartitionSpec(AXIS)))


def replicate(tree: PyTree) -> PyTree:
    return place(jax.tree.map(lambda leaf: np.stack([leaf] * jax.local_device_count()), tree))


def split_last_axis(values: np.ndarray) -> np.ndarray:
    """Stack each device's share of the last axis, for `place`."""
    return np.stack(np.split(values, jax.local_device_count(), axis=-1))


def first_replica(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.addressable_data(0).reshape(leaf.shape[1:]), tree)
