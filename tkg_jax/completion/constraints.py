"""Keeping a critic's weights within bounds, which makes every critic here Lipschitz in its entities' rows."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from tkg_jax.completion.settings import CompletionSettings

_ROUNDING = 1e-5
"""A row that was scaled to the bound can be this much shorter, as a share of it."""


def constrain(params: PyTree, settings: CompletionSettings) -> PyTree:
    """Clip each weight, or shorten each row, to its table's bound."""

    def project(weights: Array, bound: float) -> Array:
        if settings.constraint == "clip":
            return weights.clip(-bound, bound)
        return weights * bound / jnp.linalg.norm(weights, axis=-1, keepdims=True).clip(min=bound)

    if settings.constraint == "none":
        return params
    return params | {"params": jax.tree.map(project, params["params"], _bounds(params, settings))}


def share_at_bound(params: PyTree, settings: CompletionSettings) -> Float[Array, ""]:
    """The share of the weights that are at their bound, or under `norm`, in a row that is."""

    def count(weights: Array, bound: float) -> Float[Array, ""]:
        size = jnp.abs(weights) if settings.constraint == "clip" else jnp.linalg.norm(weights, axis=-1)
        return jnp.mean(size >= bound * (1 - _ROUNDING)) * float(weights.size)

    counts = jax.tree.map(count, params["params"], _bounds(params, settings))
    return jnp.array(jax.tree.leaves(counts)).sum() / sum(
        float(leaf.size) for leaf in jax.tree.leaves(params["params"])
    )


def table_names(params: PyTree) -> list[str]:
    """The names that the setting `bounds` can use."""
    return sorted({path[-1].key for path, _ in jax.tree.leaves_with_path(params["params"])})


def _bounds(params: PyTree, settings: CompletionSettings) -> PyTree:
    own = settings.bound_by_table
    return jax.tree.map_with_path(lambda path, _: own.get(path[-1].key, settings.bound), params["params"])
