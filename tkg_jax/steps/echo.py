"""Echo's training step on a batch from one snapshot."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, Key, PyTree

from tkg_jax.history.neighbours import Capacity, NeighbourQueries, NeighbourTables, read_neighbours, read_roles
from tkg_jax.models.forecasting.echo import Echo


class EchoBatch(NamedTuple):
    """Fact i says that `answer[i]` answers query `row[i]`. Padding has weight 0."""

    queries: NeighbourQueries
    row: Int[ArrayLike, " facts"]
    answer: Int[ArrayLike, " facts"]
    weight: Float[ArrayLike, " facts"]


class EchoOutput(NamedTuple):
    logits: Float[Array, "queries entities"]
    generation_logits: Float[Array, "queries entities"]
    """What the logits would be without copying."""
    loss: Float[Array, ""]


@partial(jax.jit, static_argnames=("model", "capacity"))
def echo_step(
    params: PyTree,
    batch: EchoBatch,
    history: NeighbourTables,
    dropout_key: Key[Array, ""] | None = None,
    *,
    model: Echo,
    capacity: Capacity,
) -> EchoOutput:
    """The logits and their cross-entropy. `capacity` must be at least `Capacity.of(batch.queries)`."""
    edges, pairs = read_neighbours(history, batch.queries, capacity)
    bound = model.bind(params, rngs={} if dropout_key is None else {"dropout": dropout_key})
    parts = bound(read_roles(history, batch.queries.horizon), batch.queries, edges, pairs)
    logits = parts.combined(pairs)
    losses = jax.nn.logsumexp(logits, axis=1)[batch.row] - logits[batch.row, batch.answer]
    # Edges past the capacity would be dropped in silence, so make the loss say so.
    fits = (jnp.sum(batch.queries.edges.length) <= capacity.edges) & (
        jnp.sum(batch.queries.pairs.length) <= capacity.pairs
    )
    return EchoOutput(logits, parts.generation, jnp.where(fits, jnp.average(losses, weights=batch.weight), jnp.nan))
