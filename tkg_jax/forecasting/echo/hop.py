"""Echo's second hop. Equation numbers are those of `docs/echo.md`."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tkg_jax.data.graph import OBJECT, RELATION
from tkg_jax.forecasting.echo.network import GAIN, TYPICAL_LOG, TYPICAL_LOGIT, Query, Table, World, log_count
from tkg_jax.forecasting.echo.paths import FIRST_PARTNER, GROUP, PATHS, SOURCES, WINDOWS, Paths
from tkg_jax.forecasting.echo.settings import EchoSettings


class Reached(NamedTuple):
    """What the paths of each query say. Paths with one end are summed at the first of them."""

    entity: Int[Array, "queries paths"]
    logit: Float[Array, "queries paths"]
    """0 at all other paths."""
    of_pairs: Float[Array, "pairs path_dim"]
    """The sums that end at partners, for the copy mode."""


class SecondHop(nn.Module):
    relations: int
    settings: EchoSettings

    @nn.compact
    def __call__(self, world: World, query: Query, paths: Paths, logits: Float[Array, "queries entities"]) -> Reached:
        queries, width, pairs = len(logits), self.settings.path_dim, query.asked.pairs
        valid = paths.valid.at[:, GROUP].set(False) if self.settings.without == "groups" else paths.valid
        valid, end = valid.reshape(queries, PATHS), paths.fact[..., OBJECT].reshape(queries, PATHS)

        row, position = jnp.arange(queries)[:, None], jnp.arange(queries * PATHS).reshape(queries, PATHS)
        nowhere = position.size
        first_with_end = jnp.full(logits.shape, nowhere).at[row, end].min(jnp.where(valid, position, nowhere))
        first = jnp.where(valid, first_with_end[row, end], nowhere)
        summed = jax.ops.segment_sum(self.messages(query, paths).reshape(-1, width), first.ravel(), nowhere)
        summed *= jax.lax.rsqrt(1 + summed)  # (19)

        of_end = jnp.dstack([world.activity[end] / TYPICAL_LOG, logits[row, end] / TYPICAL_LOGIT])
        hidden = nn.Dense(width, use_bias=False, name="summed")(summed.reshape(queries, PATHS, width))
        hidden += nn.Dense(width, use_bias=False, name="end")(of_end)
        hidden += nn.Dense(width, name="context")(query.context)[:, None]
        logit = nn.Dense(1, use_bias=False, name="logit")(nn.relu(hidden))[..., 0]  # (20)
        of_pairs = summed.at[first_with_end[pairs.query, pairs.entity]].get(mode="fill", fill_value=0)
        return Reached(end, jnp.where(first == position, logit, 0), of_pairs)

    def messages(self, query: Query, paths: Paths) -> Float[Array, "queries sources windows window path_dim"]:
        width, pairs, met = self.settings.path_dim, query.asked.pairs, paths.fact[..., RELATION]
        first_hop = jnp.dstack([log_count(pairs.counts[paths.via]), jnp.sqrt(query.shares[paths.via])])
        first_hop = jnp.pad(first_hop, ((0, 0), (FIRST_PARTNER, 0), (0, 0)))
        of_source = nn.Dense(WINDOWS * width, use_bias=False, name="first_hop")(first_hop)
        of_source += nn.Dense(SOURCES * WINDOWS * width, name="source")(query.context).reshape(of_source.shape)  # (17)

        asked = jnp.asarray(query.asked.relation)[:, None, None, None]
        is_same, is_inverse = met == asked, jnp.abs(met - asked) == self.relations // 2
        features = jnp.stack([jnp.log(paths.age) / TYPICAL_LOG, 1 / paths.age, is_same, is_inverse], axis=-1)
        of_fact = nn.Dense(width, use_bias=False, name="fact")(features)
        of_fact += Table((self.relations, width), GAIN, name="relation")()[met]
        return nn.relu(of_source.reshape(-1, SOURCES, WINDOWS, 1, width) + of_fact)  # (18)
