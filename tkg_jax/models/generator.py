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

    @nn.compact
    def __call__(self, subject: Ids, relation: Ids, time: Ids) -> Float[Array, "batch entities"]:
        embeddings = self.backbone.features(self.backbone.lookup(subject), relation, time)
        inputs = jnp.hstack([*embeddings, self.backbone.direction(relation)[1]])
        # Zeros make the first negatives uniform.
        weight = self.param("weight", nn.initializers.zeros, (self.backbone.sizes.entities, inputs.shape[1]))
        return against(inputs, weight) + self.param("bias", nn.initializers.zeros, (len(weight),))
