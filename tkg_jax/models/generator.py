"""The generator of negatives, from Dai, Guo and Eickhoff, "Wasserstein Adversarial Learning based Temporal
Knowledge Graph Embedding", 2024."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from tkg_jax.models.maths import against
from tkg_jax.models.scoring import Ids, ScoringModel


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
        embeddings = self.backbone.features(self.backbone.lookup(subject), relation, time)
        inputs = jnp.hstack([*embeddings, self.backbone.direction(relation)[1]])
        # Zeros make the first negatives uniform.
        weight = self.param("weight", nn.initializers.zeros, (self.backbone.sizes.entities, inputs.shape[1]))
        bias = self.param("bias", nn.initializers.zeros, (len(weight),))
        return jnp.column_stack([inputs, jnp.ones(len(inputs))]), jnp.column_stack([weight, bias])
