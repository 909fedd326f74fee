"""Running a step on all devices, of this host and of any others."""

import atexit
import ipaddress
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from tkg_jax._util.compiler import jit, pmap
from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.hardware import accelerator_bytes, host_bytes
from tkg_jax._util.progress import Report, in_parts
from tkg_jax._util.sharding import partitioned, shard

AXIS = "devices"


def memory_bytes() -> int:
    """What one device can hold. CPU devices share their host's memory."""
    return accelerator_bytes() or host_bytes() // jax.local_device_count()


class Steps(NamedTuple):
    """An epoch's work: calls of `loop(state, *data, span, **static, axis_name=...)` whose spans cover `length` steps.

    Each call returns the state and some sums.
    """

    loop: Callable[..., Any]
    state: PyTree
    data: tuple[PyTree, ...]
    """On the devices already: by `place` or `replicate`, or with `entities` by `whole_on_each`."""
    length: int
    static: dict[str, Any]
    entities: int | None = None
    """With their number, the state is sharded by entity, and all devices work on the whole batch.

    Without it, each device has the whole state and its share of the batch, under `jax.pmap`.
    """


def run_steps(steps: Steps, report: Report) -> tuple[PyTree, PyTree]:
    """Run them on all devices, consuming the state. Returns the last state, and the total of the sums."""
    if steps.entities:
        state = shard(steps.state, steps.entities, jax.devices())
        return _run_spans(sharded_loop(steps.loop, **steps.static), state, steps, whole_on_each, report)
    loop = _pmapped_loop(steps.loop, **steps.static)
    state, totals = _run_spans(loop, replicate(steps.state), steps, replicate, report)
    return first_replica(state), totals


def _run_spans(
    loop: Callable[..., Any], state: PyTree, steps: Steps, put: Callable[[PyTree], PyTree], report: Report
) -> tuple[PyTree, PyTree]:
    parts = []
    for span in in_parts(report, steps.length):
        state, sums = loop(state, *steps.data, put(np.array(span, np.int32)))
        parts.append(sums)
        # Stay one call ahead of the device, so that it is never idle and the progress is true.
        jax.block_until_ready(parts[-2:-1])
    totals = jax.tree.map(lambda *sums: sum(np.asarray(part.addressable_data(0)).item() for part in sums), *parts)
    return state, totals


@lru_cache(maxsize=8)
def sharded_loop(steps: Callable[..., Any], **static: Any) -> Any:
    return jit(partitioned(axis=0)(partial(steps, **static, axis_name=None)), donate_argnums=0)


@lru_cache(maxsize=8)
def _pmapped_loop(steps: Callable[..., Any], **static: Any) -> Callable[..., Any]:
    # For a sum over a single device, XLA would still copy every array.
    summed_over = AXIS if jax.device_count() > 1 else None
    return pmap(partial(steps, **static, axis_name=summed_over), AXIS)


def whole_on_each(tree: PyTree) -> PyTree:
    """A copy on every device of the job, for steps that are sharded by entity."""
    return shard(tree, None, jax.devices())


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


def require_divisible(batch_size: int) -> None:
    count = jax.device_count()
    require(
        batch_size % count == 0,
        f"A batch of {batch_size} does not divide over {count} devices. "
        f"Use --batch-size {batch_size + -batch_size % count}.",
    )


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


def use_compilation_cache() -> None:
    """Turn JAX's persistent cache on, in the user's cache folder unless it has been given another."""
    import platformdirs  # Training and ranking do without it.

    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("tkg-jax") / "compiled"))
    # By default JAX leaves out what compiles within a second, and a short command is made of such programs.
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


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
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    if (coordinator, hosts, index) == (None, None, None):
        try:
            return jax.distributed.initialize()
        except ValueError:
            raise TkgError("This is no Slurm or TPU job. Give --coordinator, --hosts and --host-index.") from None
    address, _, port = (coordinator or "").rpartition(":")
    require(
        port.isdecimal() and index in range(hosts or 0),
        "Several hosts need --coordinator ADDRESS:PORT, --hosts N, and a --host-index from 0 to N - 1.",
    )
    # JAX listens on all interfaces, unless that variable says otherwise. A job within one machine needs none of them.
    is_local = _is_loopback(address) and "JAX_COORDINATOR_BIND_ADDRESS" not in os.environ
    bound = coordinator if is_local else None
    jax.distributed.initialize(
        coordinator, hosts, index, cluster_detection_method="deactivate", coordinator_bind_address=bound
    )


def _is_loopback(address: str) -> bool:
    """By its spelling. A machine's own name may resolve to loopback on that machine alone."""
    try:
        return ipaddress.ip_address(address.strip("[]")).is_loopback
    except ValueError:
        return address.lower() == "localhost"


def prepare_hosts() -> None:
    """What training on several hosts needs, whoever has joined them."""
    if jax.process_count() == 1:
        return
    # Under jax 0.12 on CPUs, hosts deadlock in a step that came from the cache, as it does on resuming.
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    # JAX's preemption service takes SIGTERM over behind Python's back. Put back the handler that Python knows.
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)


def is_first_host() -> bool:
    """The first host prints, and keeps the run's files."""
    return jax.process_index() == 0


def from_every_host(value: int) -> list[int]:
    """Each host's value. It returns only when all have come this far."""
    return multihost_utils.process_allgather(np.int32(value)).tolist() if jax.process_count() > 1 else [value]
