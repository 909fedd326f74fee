"""Padding the entities in scoring, so that a run that keeps meeting new names seldom compiles its model again."""

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

_FEW_SCORES = 1_000_000
"""NumPy cuts up to this many scores in less time than JAX needs to compile for a new number of entities."""


def padded_weights(params: PyTree, wanted: PyTree) -> PyTree:
    """Pad the weights with zeros to the wanted shapes. NumPy does it, since JAX would compile for each old shape."""

    def padded(leaf: Array, like: jax.ShapeDtypeStruct) -> np.ndarray:
        return np.pad(leaf, [(0, size - old) for old, size in zip(leaf.shape, like.shape, strict=True)])

    return jax.device_put(jax.tree.map(padded, params, wanted))


def unpadded_shapes(padded: PyTree, with_one_more: PyTree, padding: int) -> PyTree:
    """Return the shapes without the padded entities, from how much one more entity adds to each axis."""

    def narrowed(leaf: jax.ShapeDtypeStruct, larger: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        shape = (size - padding * (more - size) for size, more in zip(leaf.shape, larger.shape, strict=True))
        return jax.ShapeDtypeStruct(tuple(shape), leaf.dtype)

    return jax.tree.map(narrowed, padded, with_one_more)


def unpadded_scores(
    scores: Float[Array, "queries padded"], entities: int
) -> Float[Array | np.ndarray, "queries entities"]:
    return scores[:, :entities] if scores.size > _FEW_SCORES else np.asarray(scores)[:, :entities]
