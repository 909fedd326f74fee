"""The generator of negatives, from Dai, Guo and Eickhoff, "Wasserstein Adversarial Learning based Temporal
Knowledge Graph Embedding", 2024."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from tkg_jax._util.maths import against
from tkg_jax.completion.scoring import Ids, Rows, ScoringModel


class Generator(nn.Module):
    """One linear layer over the backbone's embeddings of the query and a flag for its side."""

    backbone: ScoringModel

    def __call__(self, subject: Ids, relation: Ids, time: Ids) -> Float[Array, "batch entities"]:
        return against(*self.factors(subject, relation, time))

    @nn.compact
    def factors(
        self, subject: Ids, relation: Ids, time: Ids
    ) -> tuple[Float[Array, "batch inputs"], Float[Array, "entities inputs"]]:
        """The logits are their product. The last input is 1, and carries the bias."""
        embeddings = self.embeddings(self.backbone.lookup(subject), relation, time)
        inputs = jnp.hstack([*embeddings, self.backbone.direction(relation)[1]])
        # Zeros make the first negatives uniform.
        weight = self.param("weight", nn.initializers.zeros, (self.backbone.sizes.entities, inputs.shape[1]))
        bias = self.param("bias", nn.initializers.zeros, (len(weight),))
        return jnp.column_stack([inputs, jnp.ones(len(inputs))]), jnp.column_stack([weight, bias])

    def embeddings(self, subject: Rows, relation: Ids, time: Ids) -> list[Float[Array, "batch _"]]:
        return self.backbone.features(subject, relation, time)

    @nn.nowrap
    def trained_part(self, variables: PyTree) -> PyTree:
        """Of what `init` returns, the part that the generator learns and keeps."""
        return variables

    @nn.nowrap
    def facing(self, params: PyTree, critic_params: PyTree) -> "Generator":
        """The generator bound to its `trained_part`, as it plays against this critic."""
        return self.bind(params)


class Follower(Generator):
    """A generator whose backbone is the critic, of which it reads the query vector and changes nothing.

    A layer over separate embeddings adds up what the entity, the relation and the time each suggest. It cannot
    follow a critic that multiplies them, and this one can.
    """

    gain: float = 1.0
    """With 1 / `entropy_bonus`, the best layer is the critic's own entity table, so both learn at like rates."""

    def embeddings(self, subject: Rows, relation: Ids, time: Ids) -> list[Float[Array, "batch _"]]:
        return [self.gain * self.backbone.query_vector(subject, relation, time)]

    @nn.nowrap
    def trained_part(self, variables: PyTree) -> PyTree:
        return {"params": {name: variables["params"][name] for name in ("weight", "bias")}}

    @nn.nowrap
    def facing(self, params: PyTree, critic_params: PyTree) -> Generator:
        borrowed = jax.lax.stop_gradient(critic_params)
        return self.bind({kind: params.get(kind, {}) | {"backbone": tree} for kind, tree in borrowed.items()})
