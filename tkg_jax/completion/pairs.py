"""Scoring every query against every candidate, for scores that are not a matrix product."""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from tkg_jax._util.hardware import accelerator_bytes
from tkg_jax._util.sharding import by_entity

_COORDINATES_PER_PASS = 5
"""The most coordinates that one pass of the loop adds up. More would not fit a CPU's registers."""


def sum_over_coordinates(
    term: Callable[[PyTree, PyTree], Array],
    queries: PyTree[Float[Array, "batch dim"]],
    candidates: PyTree[Float[Array, "dim candidates"]],
) -> Float[Array, "batch candidates"]:
    """Return the sum of an elementwise `term(query, candidate)`, without storing [batch, dim, candidates].

    On a CPU, XLA would write all terms to memory before it sums them. Added one by one, they stay in registers.
    """
    rows = jax.tree.map(lambda values: values.T[:, :, None], queries)
    columns = jax.tree.map(lambda values: values[:, None], candidates)
    if accelerator_bytes():  # On a GPU or TPU, XLA fuses the terms into the sum.
        return term(rows, columns).sum(axis=0)

    dim = len(jax.tree.leaves(rows)[0])
    size = max(size for size in range(1, _COORDINATES_PER_PASS + 1) if dim % size == 0)

    blocks = jax.tree.map(lambda values: values.reshape(-1, size, *values.shape[1:]), (rows, columns))

    # Each pass slices the next pass's block, since XLA does not vectorise a loop body that slices its own.
    def add_pass(number: Array, carry: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        total, block = carry
        terms = (term(*_at(block, coordinate)) for coordinate in range(size))
        return reduce(jnp.add, terms, total), _at(blocks, (number + 1) % (dim // size))

    zeros = by_entity(jnp.zeros_like(term(*_at((rows, columns), 0))), axis=1)
    return jax.lax.fori_loop(0, dim // size, add_pass, (zeros, _at(blocks, 0)))[0]


def larger(a: Array, b: Array) -> Array:
    """Return the elementwise maximum in one instruction, where `jnp.maximum` takes three. A NaN in `a` is dropped."""
    return jnp.where(a > b, a, b)


def _at(tree: PyTree, index: Array | int) -> PyTree:
    return jax.tree.map(lambda values: values[index], tree)
