"""DyRep+MLP, a reconstruction: the recurrence of Trivedi, Farajtabar, Biswal and Zha, "DyRep", ICLR 2019, given
relations and RE-NET's decoder. Equation numbers are those of `docs/sequence-models.md`.

<https://openreview.net/forum?id=HyePrhR5KX>
"""

from dataclasses import dataclass
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tkg_jax._util.maths import small, xavier
from tkg_jax._util.settings import Count
from tkg_jax.forecasting.baselines.event_model import Ends, EventModel
from tkg_jax.forecasting.baselines.layers import SequenceSettings
from tkg_jax.forecasting.forecaster import HELD_COPIES
from tkg_jax.forecasting.history.view import Rows

_EMPTY = -1
"""Marks a place without a partner."""


@dataclass(frozen=True, kw_only=True)
class DyRepSettings(SequenceSettings):
    dim: Count = 32
    neighbours: Count = 20
    """How many of its latest partners an entity keeps."""


class Ties(NamedTuple):
    """Each entity's latest partners, the newest first, and the strength of its tie to each."""

    partner: Int[Array, "rows neighbours"]
    strength: Float[Array, "rows neighbours"]
    """The entity's row of the matrix A of equation 16. It sums to 1."""


class DyRep(EventModel):
    """Beside its vector, each entity keeps its ties to its latest partners."""

    settings: DyRepSettings = DyRepSettings()

    def setup(self) -> None:
        super().setup()
        dim = self.settings.dim
        self.neighbour_weight = self.param("neighbour_weight", xavier, (dim, dim))
        self.neighbour_bias = self.param("neighbour_bias", nn.initializers.zeros, dim)
        self.from_neighbours = self.param("from_neighbours", xavier, (dim, dim))
        self.from_self = self.param("from_self", xavier, (dim, dim))
        self.drift = self.param("drift", small, (dim,))
        self.affinity = self.param("affinity", small, (2 * dim,))
        self.log_softness = self.param("log_softness", nn.initializers.zeros, 1)

    def first_vectors(self) -> Float[Array, "entities dim"]:
        return nn.sigmoid(self.entity)

    def first_extra(self) -> Ties:
        shape = self.entities, self.settings.neighbours
        return Ties(jnp.full(shape, _EMPTY), jnp.zeros(shape))

    def update(self, ends: Ends, before: Float[Array, "entities dim"]) -> tuple[Float[Array, "ends dim"], Ties]:
        of_neighbours = self._neighbourhood(ends.other.extra, before) @ self.from_neighbours
        of_self = ends.states.vector @ self.from_self
        vector = nn.sigmoid(of_neighbours + of_self + self.drift * ends.elapsed + self.relation[ends.relation])  # (15)
        softness = jnp.exp(self.log_softness)
        affinity = jnp.hstack([ends.states.vector, ends.other.vector]) @ self.affinity
        intensity = softness * nn.softplus(affinity / softness)
        return vector, _ties_after_event(ends.states.extra, ends.other_entity, intensity)

    def _neighbourhood(self, ties: Ties, vectors: Float[Array, "entities dim"]) -> Float[Array, "ends dim"]:
        """Return the attention-weighted maximum over each entity's partners (equation 14), or 0 if it has none."""
        is_tie = ties.partner != _EMPTY
        # Strengths lie between 0 and 1, so `exp` is safe, and the sum is at least 1 unless there is no tie.
        weights = jnp.where(is_tie, jnp.exp(ties.strength), 0)
        attention = weights / jnp.where(is_tie[:, :1], weights.sum(axis=1, keepdims=True), 1)
        messages = vectors[ties.partner] @ self.neighbour_weight + self.neighbour_bias
        return jnp.where(is_tie[..., None], nn.sigmoid(attention[..., None] * messages), 0).max(axis=1)

    def held_floats(self, shape: Rows, rows: int) -> int:
        return HELD_COPIES * self.settings.dim * (rows * self.settings.neighbours + self.entities)


def _ties_after_event(ties: Ties, partner: Int[Array, " rows"], intensity: Float[Array, " rows"]) -> Ties:
    """Return the ties after an event (equation 16). The partner moves to the front, and a new one evicts the oldest."""
    is_partner = ties.partner == partner[:, None]
    is_after_partner = jnp.cumsum(is_partner, axis=1)[:, :-1] > 0
    others = Ties(*(jnp.where(is_after_partner, column[:, 1:], column[:, :-1]) for column in ties))
    degree = 1 + jnp.sum(others.partner != _EMPTY, axis=1)
    strength = jnp.column_stack([1 / degree + intensity, others.strength])
    return Ties(jnp.column_stack([partner, others.partner]), strength / strength.sum(axis=1, keepdims=True))
