"""KBGAN: Cai and Wang, "KBGAN: Adversarial Learning for Knowledge Graph Embeddings", 2018.
https://arxiv.org/abs/1711.04071

A second scoring model scores a small random pool of entities for each query, and negatives are drawn from the softmax
of those scores. It learns by REINFORCE.
"""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tkg_jax._util.errors import require
from tkg_jax.completion.samplers import Keys
from tkg_jax.completion.scoring import Recipe, ScoringModel
from tkg_jax.completion.wgan.generator import (
    MASKED,
    BlockSoftmax,
    CandidateSample,
    Entities,
    GeneratorBatch,
    GeneratorModel,
    LogProbabilities,
)


class KBGAN(GeneratorModel):
    """Draws from the softmax of its backbone's scores, within a pool of at most `pool` entities for each query."""

    backbone: ScoringModel
    pool: int = 20

    defaults: ClassVar[Recipe] = dict(
        backbone="distmult",
        generator_candidates=20,
        generator_gradient="reinforce",
        generator_optimizer="adam",
        generator_learning_rate=0.001,
        critic_steps=1,
        entropy_bonus=0.0,
        standardise=False,
    )

    @classmethod
    def from_settings(cls, critic: ScoringModel, settings: Any) -> Self:
        model = settings.backbone.function
        require(
            model and (model.query is not ScoringModel.query or model.score is not ScoringModel.score),
            f"KBGAN needs a scoring model of its own, and the backbone {settings.backbone} is none. "
            f"Set backbone to distmult.",
        )
        return cls(model(critic.sizes, dim=settings.generator_dim), settings.generator_candidates)

    def sample(self, batch: GeneratorBatch, keys: Keys, count: int) -> Int[Array, "batch count"]:
        pool, logits, _ = self._pool(batch)
        drawn = jnp.take_along_axis(pool, BlockSoftmax.of(logits).draw(keys, count), axis=1)
        return drawn.clip(max=self.backbone.sizes.entities - 1)  # If a whole pool is masked, any of it may be drawn.

    def log_prob(self, batch: GeneratorBatch, entities: Entities) -> LogProbabilities:
        """Return the log of an entity's chance to be in the pool, times its chance to be drawn if it is.

        The pool has one entity from each run of ids. So one that is not in the pool would replace that of its run.
        """
        pool, logits, stride = self._pool(batch)
        is_rival = entities[:, :, None] // stride != jnp.arange(pool.shape[1])
        rivals = jax.nn.logsumexp(jnp.where(is_rival, logits[:, None], MASKED), axis=2)
        scores = self.backbone(batch.subject, batch.relation, batch.time, entities)
        return jax.nn.log_sigmoid(scores - rivals) - math.log(stride)

    def _pool(self, batch: GeneratorBatch) -> tuple[Int[Array, "batch pool"], Float[Array, "batch pool"], int]:
        """Return each query's pool, its logits, and the length of the runs of ids."""
        sample = jax.vmap(lambda key: CandidateSample.draw(key, self.backbone.sizes.entities, self.pool))(batch.keys)
        pool = sample.entities[:, 0]
        scores = self.backbone(batch.subject, batch.relation, batch.time, pool)
        return pool, jnp.where(batch.allows(pool), scores, MASKED), sample.stride
