"""TTransE: Leblay and Chekol, "Deriving Validity Time in Knowledge Graph", 2018.

f = -||s + r + t - o||
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tkg_jax.models.maths import cubed, mean_step, root, unit_rows
from tkg_jax.models.scoring import EXACT_GENERATOR, Candidates, Ids, Rows, Scores, ScoringModel


class TTransE(ScoringModel):
    norm: Literal["l1", "l2"] = "l2"

    defaults: ClassVar[Mapping[str, Any]] = dict(sampler="uniform", epochs=20, smoothness=1.0)
    wgan_defaults: ClassVar[Mapping[str, Any]] = dict(EXACT_GENERATOR, learning_rate=0.5)

    def setup(self) -> None:
        self.entity = self.param("entity", unit_rows, (self.sizes.entities, self.dim))
        self.relation = self.param("relation", unit_rows, (self.sizes.relations, self.dim))
        self.time = self.param("time", unit_rows, (self.sizes.times, self.dim))

    def query(self, subject: Rows, relation: Ids, time: Ids) -> Rows:
        relation, inverse = self.direction(relation)
        return self.drop(subject) + jnp.where(inverse, -1, 1) * (self.relation[relation] + self.time[time])

    def match(self, query: Float[Array, "batch 1 dim"], objects: Candidates) -> Scores:
        if self.norm == "l1":
            return -jnp.abs(query - objects).sum(axis=-1)
        return -root(jnp.square(query - objects).sum(axis=-1))

    def score_all(self, subject: Rows, relation: Ids, time: Ids | Int[Array, ""]) -> Scores:
        if self.norm == "l1":
            return super().score_all(subject, relation, time)
        query = self.query(subject, relation, time)
        lengths = jnp.square(query).sum(axis=1, keepdims=True) + jnp.square(self.entity).sum(axis=1)
        return -root(lengths - 2 * query @ self.entity.T)

    def embed(self, rows: Rows, time: Ids) -> Rows:
        return rows + self.time[time]

    def features(self, subject: Rows, relation: Ids, time: Ids) -> list[Rows]:
        return [subject, self.relation[self.direction(relation)[0]], self.time[time]]

    def n3(self, subject: Rows, relation: Ids, time: Ids, answer: Rows) -> Float[Array, " batch"]:
        return cubed(jnp.hstack([*self.features(subject, relation, time), answer]))

    def roughness(self) -> Float[Array, ""]:
        return mean_step(cubed(jnp.diff(self.time, axis=0)))
