"""Turning slices of the index into arrays, on the device."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from tkg_jax.history.index import Slices

_CHUNK = 4096


class Entries(NamedTuple):
    """Slices laid end to end. Padding has `valid` false, and points at the last row and position 0."""

    row: Int[Array, " entries"]
    position: Int[Array, " entries"]
    valid: Bool[Array, " entries"]


def expand(slices: Slices, size: int, skip: Int[Array, ""] | int = 0) -> Entries:
    """List `size` entries of the slices, after the first `skip`."""
    start, count = jnp.asarray(slices.start), jnp.asarray(slices.count)
    end = jnp.cumsum(count)
    entry = skip + jnp.arange(size)
    row = jnp.searchsorted(end[:-1], entry, side="right")
    valid = entry < end[-1]
    return Entries(row, jnp.where(valid, entry + (start + count - end)[row], 0), valid)


@partial(jax.jit, static_argnames="width")
def dense_rows(answers: Int[ArrayLike, " index"], slices: Slices, width: int) -> Bool[Array, "queries width"]:
    """A multi-hot row per query. It works in chunks, so one compilation serves slices of any length."""

    def mark(chunk: Int[Array, ""], rows: Bool[Array, "queries width"]) -> Bool[Array, "queries width"]:
        row, position, valid = expand(slices, _CHUNK, chunk * _CHUNK)
        # Padding must point past the end: a scatter would read -1 as the last column.
        column = jnp.where(valid, jnp.asarray(answers)[position], width)
        return rows.at[row, column].set(True, mode="drop")

    chunks = -(-jnp.sum(slices.count) // _CHUNK)
    return jax.lax.fori_loop(0, chunks, mark, jnp.zeros((jnp.size(slices.count), width), bool))
