"""How often and how lately things happened, readable on the device for any time."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tkg_jax._util.hardware import accelerator_bytes
from tkg_jax.data.index import pack, unpack
from tkg_jax.forecasting.history.view import lengthened

SCALES = np.array([0.5, 2, 7, 30, 120, 10_000], np.float32)
"""An event of a given age counts exp(-(age - 1) / scale), so yesterday's counts 1 at every scale."""


class Past(NamedTuple):
    """How often and how lately things happened. Where nothing has, counts are 0 and ages mean nothing.

    Attributes:
        seen: `[keys]`, whether it happened before the cutoff.
        counts: `[keys, 6]`. An event of a given age counts exp(-(age - 1) / scale), at scales of 0.5, 2, 7, 30, 120 and
            10,000 steps.
        age: `[keys]`, the steps from its last time to the cutoff.
        first_age: `[keys]`, the same from its first time.
        gap: `[keys]`, the steps between its last two times; 0 if there was only one.
    """

    seen: Bool[Array, " keys"]
    counts: Float[Array, "keys scales"]
    age: Int[Array, " keys"]
    first_age: Int[Array, " keys"]
    gap: Int[Array, " keys"]


class DecayedCounts(NamedTuple):
    """Each key's times in order, with its counts as they stood just after each. There is no cursor."""

    start: Int[ArrayLike, " keys+1"]
    times: Int[ArrayLike, " events"]
    running: Float[ArrayLike, "events scales"]
    strides: Int[ArrayLike, " halvings"]
    """The strides of a binary search over the longest key's events."""

    @classmethod
    def build(cls, key: Int[np.ndarray, " events"], time: Int[np.ndarray, " events"]) -> "DecayedCounts":
        """Count the events of each key. The keys must be 0, 1, 2 and so on, without a gap."""
        packed, repeats = np.unique(pack(key, time), return_counts=True)
        key, time = unpack(packed)
        start = np.searchsorted(key, np.arange(key[-1] + 2))
        running = np.repeat(repeats[:, None].astype(float), len(SCALES), axis=1)
        # Advance all keys together, one event at a time.
        event, end = start[:-1] + 1, start[1:]
        while (more := event < end).any():
            event, end = event[more], end[more]
            running[event] += running[event - 1] * np.exp((time[event - 1] - time[event])[:, None] / SCALES)
            event += 1
        strides = strides_over(np.diff(start).max())
        return cls(start.astype(np.int32), time.astype(np.int32), running.astype(np.float32), strides)

    def padded(self) -> "DecayedCounts":
        """Pad the tables to rounded sizes, with keys that have no events."""
        start = lengthened(self.start, fill=np.size(self.times))
        return DecayedCounts(start, lengthened(self.times), lengthened(self.running), self.strides)

    def before(self, key: Int[Array, " keys"], cutoff: Int[ArrayLike, ""]) -> Past:
        start, times, running, strides = map(jnp.asarray, self)
        first, end = start[key], start[key + 1]
        stop = end_of_run(lambda event: times[event] < cutoff, first, end, strides)
        seen, last = stop > first, jnp.maximum(stop - 1, first)
        age, first_age = (jnp.where(seen, cutoff - times[event], 1) for event in (last, first))
        counts = jnp.where(seen[:, None], running[last] * jnp.exp((1 - age)[:, None] / SCALES), 0)
        return Past(seen, counts, age, first_age, times[last] - times[jnp.maximum(last - 1, first)])


def strides_over(longest: int) -> Int[np.ndarray, " halvings"]:
    """Return falling powers of two that together span this many entries."""
    return 2 ** np.arange(int(longest).bit_length(), dtype=np.int32)[::-1]


def end_of_run(
    holds: Callable[[Int[Array, "*n"]], Bool[Array, "*n"]],
    first: Int[Array, "*n"],
    end: Int[Array, "*#n"],
    strides: Int[ArrayLike, " halvings"],
) -> Int[Array, "*n"]:
    """Find by binary search each slice's first entry for which `holds` is false, or else the slice's end."""

    def halve(stop: Int[Array, "*n"], stride: Int[Array, ""]) -> tuple[Int[Array, "*n"], None]:
        further = stop + stride
        # Without the barrier, a GPU repeats all earlier halvings in each.
        return jax.lax.optimization_barrier(jnp.where((further <= end) & holds(further - 1), further, stop)), None

    # A loop costs an accelerator launches. Unrolled, a CPU repeats the halvings wherever their result is read.
    return jax.lax.scan(halve, first, jnp.asarray(strides), unroll=bool(accelerator_bytes()))[0]
