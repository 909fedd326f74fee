"""Spare entities in scoring, so that a run that keeps meeting new names seldom compiles its model again."""

from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree


def with_spare_rows(params: PyTree, wanted: PyTree) -> PyTree:
    """Pad the weights with zeros to the wanted shapes. On the host, since each old shape would compile."""

    def padded(leaf: Array, like: jax.ShapeDtypeStruct) -> np.ndarray:
        return np.pad(leaf, [(0, size - old) for old, size in zip(leaf.shape, like.shape, strict=True)])

    return jax.device_put(jax.tree.map(padded, params, wanted))


@partial(jax.jit, static_argnames=("entities", "normalise"))
def without_spares(
    scores: Float[Array, "queries padded"], entities: int, normalise: bool
) -> Float[Array, "queries entities"]:
    """Log probabilities need to be normalised again, as the spare entities took a share."""
    real = scores[:, :entities]
    return jax.nn.log_softmax(real) if normalise else real
