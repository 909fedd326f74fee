"""RotatE: Sun, Deng, Nie and Tang, "RotatE: Knowledge Graph Embedding by Relational Rotation in Complex Space", 2019.
https://arxiv.org/abs/1902.10197

f = -||s e^(i r) - o||. The authors' norm, l1, sums the complex moduli.
"""

import math
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tkg_jax._util.maths import multiply, root, uniform
from tkg_jax.completion.models.distance import DistanceModel, Norm
from tkg_jax.completion.scoring import Candidates, Ids, Recipe, Rows, Scores, ScoringModel


class RotatE(DistanceModel):
    norm: Norm = "l1"

    reads_time: ClassVar[bool] = False
    defaults: ClassVar[Recipe] = dict(sampler="uniform", negatives=32, epochs=20)
    wgan_defaults: ClassVar[Recipe] = {}

    def setup(self) -> None:
        self.entity = self.param("entity", uniform(6 / self.dim), (self.sizes.entities, 2 * self.dim))
        self.angle = self.param("angle", uniform(math.pi), (self.sizes.relations, self.dim))

    def query(self, subject: Rows, relation: Ids, time: Ids) -> Rows:
        relation, sign = self.signed(relation)
        angle = sign * self.angle[relation]
        return multiply(self.drop(subject), jnp.hstack([jnp.cos(angle), jnp.sin(angle)]))

    def match(self, query: Float[Array, "batch 1 width"], objects: Candidates) -> Scores:
        if self.norm == "l2":
            return super().match(query, objects)
        real, imaginary = jnp.split(query - objects, 2, axis=-1)
        return -root(real**2 + imaginary**2).sum(axis=-1)

    def score_all(self, subject: Rows, relation: Ids, time: Ids | Int[Array, ""]) -> Scores:
        return (DistanceModel if self.norm == "l2" else ScoringModel).score_all(self, subject, relation, time)
