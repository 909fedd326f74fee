"""Know-Evolve+MLP, a reconstruction: the recurrence of Trivedi, Dai, Wang and Song, "Know-Evolve", ICML 2017, under
RE-NET's decoder. Equation numbers are those of `docs/sequence-models.md`.

<https://arxiv.org/abs/1705.05742>
"""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tkg_jax._util.maths import small, xavier
from tkg_jax.forecasting.baselines.event_model import Ends, EventModel


class KnowEvolve(EventModel):
    """Beside its vector, an entity keeps the relation of its last event."""

    def setup(self) -> None:
        super().setup()
        dim = self.settings.dim
        self.to_hidden = self.param("to_hidden", xavier, (3 * dim, dim))
        self.from_hidden = self.param("from_hidden", xavier, (dim, dim))
        self.drift = self.param("drift", small, (2, dim))  # of a subject, and of an object

    def first_vectors(self) -> Float[Array, "entities dim"]:
        return jnp.tanh(self.entity)

    def first_extra(self) -> Int[Array, " entities"]:
        return jnp.zeros(self.entities, int)

    def update(
        self, ends: Ends, before: Float[Array, "entities dim"]
    ) -> tuple[Float[Array, "ends dim"], Int[Array, " ends"]]:
        previous = jnp.where(ends.states.is_new, ends.relation, ends.states.extra)
        inputs = jnp.hstack([ends.states.vector, ends.other.vector, jnp.tanh(self.relation[previous])])
        hidden = jnp.tanh(inputs @ self.to_hidden)
        drift = self.drift[ends.relation // (self.relations // 2)]
        return jnp.tanh(drift * ends.elapsed + hidden @ self.from_hidden), ends.relation  # (13)
