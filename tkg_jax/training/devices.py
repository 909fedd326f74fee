"""Taking an epoch's steps on the devices: one run on all of them, or several runs together on one."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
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
"""One run's plan is taken in this many calls, after each of which the progress is reported."""

_only_device: ContextVar[jax.Device | None] = ContextVar("only_device", default=None)


@contextmanager
def only_on(device: jax.Device | None) -> Iterator[None]:
    """Let this thread train and rank on one device, as if there were no other. With None, it uses them all."""
    token = _only_device.set(device)
    try:
        with jax.default_device(device or jax.default_device.value):
            yield
    finally:
        _only_device.reset(token)


def only_device() -> jax.Device | None:
    return _only_device.get()


def in_use() -> tuple[jax.Device, ...]:
    """Return the devices that this thread trains on, those of other hosts too."""
    return (device,) if (device := only_device()) else tuple(jax.devices())


def local_in_use() -> tuple[jax.Device, ...]:
    return tuple(device for device in in_use() if device.process_index == jax.process_index())


def count() -> int:
    """Return the number of devices that share each batch."""
    return len(in_use())


def memory_bytes() -> int:
    """Return the memory of one device. CPU devices share their host's memory."""
    return accelerator_bytes() or host_bytes() // jax.local_device_count()


def require_divisible(batch_size: int) -> None:
    require(
        batch_size % count() == 0,
        f"A batch of {batch_size} does not divide over {count()} devices. "
        f"Use --batch-size {batch_size + -batch_size % count()}.",
    )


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
    unmapped: tuple[str, ...] = ()
    """The fields of the plan that runs must have in common to go under one `vmap`, such as the index of a switch."""

    @property
    def program(self) -> Hashable:
        """All that must be equal for the steps of several runs on the same data to go under one `vmap`."""
        common = [getattr(plan, field).tobytes() for field in self.unmapped for plan in self.plans]
        return self.function, *self.static.items(), jax.tree.structure(self.hyperparameters), self.length, *common


def run_steps(runs: Sequence[Steps], report: Report, width: int = 1) -> list[tuple[PyTree, PyTree]]:
    """Take each run's steps, consuming its state. Return its last state, and the total of its sums.

    Several runs with one `program` go under `jax.vmap`. Copies of the first fill them up to `width`.
    """
    first, fillers = runs[0], width - len(runs)
    function, sharded = compiled_loop(first), bool(first.entities)
    states = [shard(run.state, run.entities, in_use()) if sharded else replicate(run.state) for run in runs]
    states += [jax.device_put(states[0], may_alias=False) for _ in range(fillers)]
    numbers = [run.hyperparameters for run in runs] + [first.hyperparameters] * fillers
    numbers, calls_per_plan = copy_to_devices(_stacked(numbers, axis=0), sharded), max(_CALLS // len(states), 1)

    def calls() -> Iterator[PyTree]:
        nonlocal states
        done = 0
        for plans in zip(*(run.plans for run in runs), strict=True):
            length = min(jax.tree.leaves(plans)[0].shape[1], first.length - done)
            plan = _stacked(plans + plans[:1] * fillers, axis=1, but=first.unmapped)
            placed = copy_to_devices(jax.tree.map(itemgetter(0), plan), sharded) if sharded else place(plan)
            for span in pairwise(np.unique(np.linspace(0, length, calls_per_plan + 1, dtype=np.int32))):
                report((done + span[0]) / first.length)
                states, sums = function(states, first.data, placed, numbers, copy_to_devices(np.array(span), sharded))
                yield sums
            done += length

    sums = [jax.tree.map(lambda leaf: leaf.addressable_data(0).item(), of_call) for of_call in one_ahead(calls())]
    totals = jax.tree.map(lambda *parts: sum(parts), *sums)
    report(1)
    if not sharded:
        states = jax.tree.map(lambda leaf: leaf.addressable_data(0), states)
    return list(zip(states, totals, strict=True))[: len(runs)]


def compiled_loop(steps: Steps) -> Callable[..., Any]:
    """Return the steps' function for a list of states, under `jax.pmap` or sharded by entity."""
    return _compiled_loop(steps.function, steps.unmapped, bool(steps.entities), in_use(), **steps.static)


@lru_cache(maxsize=64)
def _compiled_loop(
    function: Callable[..., Any], unmapped: tuple[str, ...], sharded: bool, on: tuple[jax.Device, ...], **static: Any
) -> Callable[..., Any]:
    # For a sum over a single device, XLA would still copy every array.
    summed_over = AXIS if len(on) > 1 and not sharded else None
    loop = for_each_run(partial(function, **static, axis_name=summed_over), unmapped)
    if sharded:
        return jit(partitioned(axis=0)(loop), donate_argnums=0)
    return pmap(loop, AXIS, in_axes=(None, None, 0, None, None), devices=on)


def for_each_run(function: Callable[..., Any], unmapped: tuple[str, ...]) -> Callable[..., Any]:
    """Let a function of steps take and return a list of states. Stacking them inside needs no further program."""

    def train_steps(states: list[PyTree], data: PyTree, plan: PyTree, numbers: PyTree, span: jax.Array) -> PyTree:
        if len(states) == 1:
            state, sums = function(states[0], data, plan, numbers, span)
            return [state], [sums]
        axes = plan._make(None if field in unmapped else 0 for field in plan._fields) if unmapped else 0
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)
        results = jax.vmap(function, (0, None, axes, 0, None))(stacked, data, plan, numbers, span)
        return tuple([jax.tree.map(itemgetter(run), part) for run in range(len(states))] for part in results)

    return train_steps


def _stacked(trees: Sequence[PyTree], axis: int, but: tuple[str, ...] = ()) -> PyTree:
    """Give the runs' arrays an axis of runs, but for some fields, which are the first run's. One run needs none."""
    if len(trees) == 1:
        return trees[0]
    kept = {field: getattr(trees[0], field) for field in but}
    others = [tree._replace(**dict.fromkeys(but)) for tree in trees] if but else trees
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves, axis), *others)
    return stacked._replace(**kept) if but else stacked


def copy_to_devices(tree: PyTree, sharded: bool) -> PyTree:
    """Give every device a copy, laid out for steps that are sharded by entity, or else for `jax.pmap`."""
    return shard(tree, None, in_use()) if sharded else replicate(tree)


def replicate(tree: PyTree) -> PyTree:
    """Copy the arrays to each of this host's devices."""
    return jax.device_put(tree, NamedSharding(_local_mesh(), PartitionSpec()))


def place(stacked: PyTree) -> PyTree:
    """Give each of this host's devices its entry of the leading axis, which has one for every device in use."""
    own = [in_use().index(device) for device in local_in_use()]
    if len(own) < count():
        stacked = jax.tree.map(lambda leaf: np.asarray(leaf)[own], stacked)
    return jax.device_put(stacked, NamedSharding(_local_mesh(), PartitionSpec(AXIS)))


def _local_mesh() -> Mesh:
    return Mesh(np.array(local_in_use()), AXIS)
