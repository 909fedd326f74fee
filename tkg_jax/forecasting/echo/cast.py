"""The entities of one training step on a large graph: its subjects, its answers, and a sample of the others."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from tkg_jax.data.graph import OBJECT
from tkg_jax.forecasting.echo.neighbours import Neighbourhood
from tkg_jax.forecasting.echo.paths import PATHS
from tkg_jax.forecasting.forecaster import Batch

_SPARE_DEVIATIONS = 7
"""The number of drawn entities varies. It passes its mean by this many deviations less than once in a billion steps."""
_ABSENT = -1e9


class Cast(NamedTuple):
    """Each entity is drawn with its own chance, and counts 1 / chance. Sums over the cast then have no bias."""

    ids: Int[Array, " cast"]
    log_weight: Float[Array, " cast"]
    """Added to the logits. Subjects and answers are always there, and count once."""
    place: Int[Array, " entities"]
    """Of each entity in `ids`; past their end if it is absent."""
    drawn_weight: Float[Array, " entities"]
    """0 unless it was drawn. Being an answer must not make a partner count in the query."""

    def renamed(self, batch: Batch) -> Batch:
        """With places in the cast for ids."""
        asked: Neighbourhood = batch.queries
        place, edges = self.place[asked.pairs.entity], asked.edges
        is_present = asked.pairs.valid & (place < len(self.ids))
        pairs = asked.pairs._replace(entity=place, valid=is_present, weight=self.drawn_weight[asked.pairs.entity])
        if (paths := edges.paths) is not None:
            end = self.place[paths.fact[..., OBJECT]]
            paths = paths._replace(fact=paths.fact.at[..., OBJECT].set(end), valid=paths.valid & (end < len(self.ids)))
        asked = asked._replace(subject=self.place[asked.subject], edges=edges._replace(paths=paths), pairs=pairs)
        return batch._replace(queries=asked, answer=self.place[batch.answer])


def draw_cast(key: Key[Array, ""], batch: Batch, entities: int, candidates: int) -> Cast:
    """Half of the candidates are drawn uniformly, and half by how close they are to the batch's subjects."""
    root = jnp.sqrt(_closeness(batch.queries, entities))  # The root spreads the draws over more of them.
    chance = (candidates / 2 * (1 / entities + root / root.sum().clip(min=1))).clip(max=1)
    is_drawn = jax.random.uniform(key, (entities,)) < chance
    needed = jnp.concatenate([batch.queries.subject, batch.answer])
    is_needed = jnp.zeros(entities, bool).at[needed].set(True)

    size = min(len(needed) + candidates + _SPARE_DEVIATIONS * math.isqrt(candidates + 1), entities)
    is_present = is_drawn | is_needed
    place = jnp.where(is_present, jnp.cumsum(is_present) - 1, size)
    ids = jnp.zeros(size, int).at[place].set(jnp.arange(entities), mode="drop")
    log_weight = jnp.where(is_needed[ids], 0, -jnp.log(chance[ids]))
    return Cast(ids, jnp.where(jnp.arange(size) < is_present.sum(), log_weight, _ABSENT), place, is_drawn / chance)


def _closeness(asked: Neighbourhood, entities: int) -> Float[Array, " entities"]:
    """Each query spreads about 1 over its partners, and at most 1 over the ends of its paths."""
    shares = asked.pairs.shares(jnp.size(asked.subject)).mean(axis=1)
    closeness = jax.ops.segment_sum(shares, asked.pairs.entity, entities)
    if (paths := asked.edges.paths) is not None:
        closeness = closeness.at[paths.fact[..., OBJECT]].add(paths.valid / PATHS)
    return closeness
