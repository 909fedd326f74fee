"""A binary search on the device whose number of steps is known when it is compiled."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from tkg_jax._util.hardware import accelerator_bytes


def strides_over(longest: int) -> Int[np.ndarray, " halvings"]:
    """Falling powers of two that together span this many entries."""
    return 2 ** np.arange(int(longest).bit_length(), dtype=np.int32)[::-1]


def end_of_run(
    holds: Callable[[Int[Array, "*n"]], Bool[Array, "*n"]],
    first: Int[Array, "*n"],
    end: Int[Array, "*#n"],
    strides: Int[ArrayLike, " halvings"],
) -> Int[Array, "*n"]:
    """In each slice, the first entry that `holds` is false of, or else its end. It is false of all later ones too."""

    def halve(stop: Int[Array, "*n"], stride: Int[Array, ""]) -> tuple[Int[Array, "*n"], None]:
        further = stop + stride
        # Without the barrier, a GPU repeats all earlier halvings in each.
        return jax.lax.optimization_barrier(jnp.where((further <= end) & holds(further - 1), further, stop)), None

    # A loop costs an accelerator launches. Unrolled, a CPU repeats the halvings wherever their result is read.
    return jax.lax.scan(halve, first, jnp.asarray(strides), unroll=bool(accelerator_bytes()))[0]
