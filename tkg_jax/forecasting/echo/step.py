"""Echo's step on a batch from one snapshot, with the logits of both modes."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key, PyTree

from tkg_jax._util.meshes import on_any_mesh
from tkg_jax.forecasting.echo.forecaster import Echo
from tkg_jax.forecasting.echo.neighbours import Capacity, NeighbourTables, read_neighbours, read_roles
from tkg_jax.forecasting.forecaster import Batch

EchoBatch = Batch
"""Its queries come from a `NeighbourIndex`."""


class EchoOutput(NamedTuple):
    logits: Float[Array, "queries entities"]
    generation_logits: Float[Array, "queries entities"]
    """What the logits would be without copying."""
    loss: Float[Array, ""]


@partial(jax.jit, static_argnames=("model", "capacity"))
@on_any_mesh
def echo_step(
    params: PyTree,
    batch: EchoBatch,
    history: NeighbourTables,
    dropout_key: Key[Array, ""] | None = None,
    *,
    model: Echo,
    capacity: Capacity,
) -> EchoOutput:
    """Echo's logits and their cross-entropy.

    Args:
        params: the model's variables, as `init` returns them.
        batch: queries of one time from a `NeighbourIndex`, with their answers.
        history: that index's `tables`.
        dropout_key: turns dropout on.
        model: it holds the sizes and the settings.
        capacity: the padded sizes: at least `Capacity.of(batch.queries)`, or the loss is NaN.
    """
    edges, pairs = read_neighbours(history, batch.queries, capacity)
    bound = model.bind(params, rngs={} if dropout_key is None else {"dropout": dropout_key})
    parts = bound(read_roles(history, batch.queries.cutoff), batch.queries, edges, pairs)
    logits = parts.combined(pairs)
    # Edges past the capacity would be dropped in silence, so make the loss say so.
    edges_fit = jnp.sum(batch.queries.edges.length) <= capacity.edges
    pairs_fit = jnp.sum(batch.queries.pairs.length) <= capacity.pairs
    return EchoOutput(logits, parts.generation, jnp.where(edges_fit & pairs_fit, batch.cross_entropy(logits), jnp.nan))
