"""Expanding slices of a history's index into arrays, on the device."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from tkg_jax._util.compiler import jit
from tkg_jax._util.errors import require
from tkg_jax.data.index import Ids, Slices, Timeline
from tkg_jax.data.shapes import pad

_SMALL_CHUNK, _LARGE_CHUNK = 2**12, 2**20


class Entries(NamedTuple):
    """Slices laid end to end. Padding has `valid` false, and points at the last row and position 0."""

    row: Int[Array, " entries"]
    position: Int[Array, " entries"]
    valid: Bool[Array, " entries"]


def expand(slices: Slices, size: int, skip: Int[Array, ""] | int = 0) -> Entries:
    """List `size` entries of the slices, after the first `skip`."""
    start, count = map(jnp.asarray, slices)
    end = jnp.cumsum(count)
    entry = skip + jnp.arange(size)
    # Each slice's end moves all later entries one row on.
    row = jnp.cumsum(jnp.zeros(size, int).at[(end[:-1] - skip).clip(min=0)].add(1, mode="drop"))
    valid = entry < end[-1]
    return Entries(row, jnp.where(valid, entry + (start + count - end)[row], 0), valid)


def room_for(slices: Slices) -> int:
    """A number of entries that holds these slices, which are on the host. It takes few values, to compile seldom."""
    return 1 << (max(int(np.sum(slices.length)), _SMALL_CHUNK) - 1).bit_length()


def fold_entries(slices: Slices, update: Callable[[Array, Entries], Array], initial: Array, room: int | None) -> Array:
    """Visit the entries in chunks, to bound the memory.

    Without `room`, one compilation serves slices of any length, but an accelerator's host waits for each chunk.
    """
    size = _SMALL_CHUNK if room is None else min(room, _LARGE_CHUNK)
    _, length = slices
    entries = jnp.sum(length) if room is None else room

    def visit(chunk: Int[Array, ""], result: Array) -> Array:
        return update(result, expand(slices, size, chunk * size))

    return jax.lax.fori_loop(0, -(-entries // size), visit, initial)


def fill_entries(
    rows: Shaped[Array, "queries width"],
    answers: Int[ArrayLike, " index"],
    slices: Slices,
    value: float,
    room: int | None = None,
) -> Shaped[Array, "queries width"]:
    """Write `value` at each query's answers."""

    def fill(rows: Array, entries: Entries) -> Array:
        # Padding must point past the end: a scatter would read -1 as the last column.
        column = jnp.where(entries.valid, jnp.asarray(answers)[entries.position], rows.shape[1])
        return rows.at[entries.row, column].set(value, mode="drop")

    return fold_entries(slices, fill, rows, room)


@partial(jit, static_argnames="width")
def dense_rows(answers: Int[ArrayLike, " index"], slices: Slices, width: int) -> Bool[Array, "queries width"]:
    """A multi-hot row per query.

    Args:
        answers: the answers of all queries, end to end, as a history's index holds them.
        slices: where each query's answers start, and how many it has.
        width: the number of possible answers.
    """
    start, _ = slices
    return fill_entries(jnp.zeros((jnp.size(start), width), bool), answers, slices, True)


def dense_counts(
    occurrences: Timeline,
    subject: Ids,
    relation: Ids,
    cutoff: Ids | int,
    width: int,
    half_life: Float[ArrayLike, ""] = math.inf,
) -> Float[Array, "queries width"]:
    """Return how often each entity has answered each query before the cutoff, as plain counts or decayed by age.

    Args:
        occurrences: the facts, as `HistoryIndex.occurrences` holds them.
        subject: each query's subject.
        relation: each query's relation.
        cutoff: only facts before this time count. It is one time for all queries, or one for each.
        width: the number of possible answers.
        half_life: a fact just before the cutoff counts 1, and one that is this many steps older counts half. It may be
            traced, and has a gradient.
    """
    if isinstance(half_life, Real):
        require(half_life > 0, f"The half_life must be above 0, not {half_life}. Leave it out for plain counts.")
    slices = occurrences.before(subject, relation, cutoff)
    row, position = slices.entries()
    age = np.broadcast_to(cutoff, len(subject))[row] - 1 - occurrences.times[position]
    # Padding has a column past the end, and gives the entries few lengths, so that this seldom compiles.
    row, column, age = (
        pad(values, room_for(slices), fill)
        for values, fill in ((row, 0), (occurrences.answers[position], width), (age, 0))
    )
    return _decayed_sums(row, column, age, half_life, (len(subject), width))


@partial(jit, static_argnames="shape")
def _decayed_sums(
    row: Int[Array, " entries"],
    column: Int[Array, " entries"],
    age: Int[Array, " entries"],
    half_life: Float[Array, ""],
    shape: tuple[int, int],
) -> Float[Array, "queries width"]:
    return jnp.zeros(shape).at[row, column].add(jnp.exp2(-age / half_life), mode="drop")
