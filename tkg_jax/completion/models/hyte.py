"""HyTE: Dasgupta, Ray and Talukdar, "HyTE: Hyperplane-based Temporally aware Knowledge Graph Embedding", 2018.
https://aclanthology.org/D18-1225/

f = -||P_t (s + r - o)||, where P_t projects onto the plane of time t.
"""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tkg_jax._util.maths import cubed, mean_step, root, xavier
from tkg_jax.completion.models.distance import Norm, closeness, closeness_to_all
from tkg_jax.completion.scoring import Candidates, Ids, Recipe, Rows, Scores, ScoringModel

_PUBLISHED = dict(
    dim=128,
    epochs=5000,
    validate_every=25,
    sampler="uniform",
    negatives=5,
    loss="margin",
    margin=10.0,
    optimizer="adam",
    learning_rate=0.0001,
    batch_size=2 * 50_000,  # Both ends of each fact.
)


class HyTE(ScoringModel):
    norm: Norm = "l1"

    moves_entities: ClassVar[bool] = True
    defaults: ClassVar[Recipe] = dict(epochs=8, validate_every=2, norm="l2", batch_by_time=True, learning_rate=0.3)
    wgan_defaults: ClassVar[Recipe] = dict(epochs=20, validate_every=5, norm="l1")
    published: ClassVar = dict.fromkeys(["yago11k", "wikidata12k"], _PUBLISHED)

    def setup(self) -> None:
        self.entity = self.param("entity", xavier, (self.sizes.entities, self.dim))
        self.relation = self.param("relation", xavier, (self.sizes.relations, self.dim))
        normal = self.param("normal", xavier, (self.sizes.times, self.dim))
        self.normal = normal / root(jnp.square(normal).sum(axis=1, keepdims=True))

    def embed(self, rows: Float[Array, "*n dim"], time: Int[Array, "*#n"]) -> Float[Array, "*n dim"]:
        """Project the rows onto the hyperplanes of these times."""
        return rows - jnp.sum(rows * self.normal[time], axis=-1, keepdims=True) * self.normal[time]

    def query(self, subject: Rows, relation: Ids, time: Ids) -> tuple[Rows, Ids]:
        relation, sign = self.signed(relation)
        return self.embed(self.drop(subject) + sign * self.relation[relation], time), time

    def match(self, query: tuple[Array, Array], objects: Candidates) -> Scores:
        vector, time = query
        return closeness(vector, self.embed(objects, time), self.norm)

    def score_all(self, subject: Rows, relation: Ids, time: Ids | Int[Array, ""]) -> Scores:
        if time.ndim:
            return super().score_all(subject, relation, time)
        return closeness_to_all(self.query(subject, relation, time)[0], self.embed(self.entity, time), self.norm)

    def roughness(self) -> Float[Array, ""]:
        return mean_step(cubed(jnp.diff(self.normal, axis=0)))
