"""Turning slices of the index into arrays, on the device."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, Shaped

from tkg_jax.history.index import Slices

_CHUNK = 4096


class Entries(NamedTuple):
    """Slices laid end to end. Padding has `valid` false, and points at the last row and position 0."""

    row: Int[Array, " entries"]
    position: Int[Array, " entries"]
    valid: Bool[Array, " entries"]


def expand(slices: Slices, size: int, skip: Int[Array, ""] | int = 0) -> Entries:
    """List `size` entries of the slices, after the first `skip`."""
    start, count = jnp.asarray(slices.start), jnp.asarray(slices.length)
    end = jnp.cumsum(count)
    entry = skip + jnp.arange(size)
    # Each slice's end moves all later entries one row on.
    row = jnp.cumsum(jnp.zeros(size, int).at[(end[:-1] - skip).clip(min=0)].add(1, mode="drop"))
    valid = entry < end[-1]
    return Entries(row, jnp.where(valid, entry + (start + count - end)[row], 0), valid)


def fold_entries(slices: Slices, update: Callable[[Array, Entries], Array], initial: Array) -> Array:
    """Visit the entries in chunks, so that one compilation serves slices of any length."""

    def visit(chunk: Int[Array, ""], result: Array) -> Array:
        return update(result, expand(slices, _CHUNK, chunk * _CHUNK))

    return jax.lax.fori_loop(0, -(-jnp.sum(slices.length) // _CHUNK), visit, initial)


def fill_entries(
    rows: Shaped[Array, "queries width"], answers: Int[ArrayLike, " index"], slices: Slices, value: float
) -> Shaped[Array, "queries width"]:
    """Write `value` at each query's answers."""

    def fill(rows: Array, entries: Entries) -> Array:
        # Padding must point past the end: a scatter would read -1 as the last column.
        column = jnp.where(entries.valid, jnp.asarray(answers)[entries.position], rows.shape[1])
        return rows.at[entries.row, column].set(value, mode="drop")

    return fold_entries(slices, fill, rows)


@partial(jax.jit, static_argnames="width")
def dense_rows(answers: Int[ArrayLike, " index"], slices: Slices, width: int) -> Bool[Array, "queries width"]:
    """A multi-hot row per query."""
    return fill_entries(jnp.zeros((jnp.size(slices.length), width), bool), answers, slices, True)
