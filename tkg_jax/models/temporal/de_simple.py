"""DE-SimplE: Goel, Kazemi, Brubaker and Poupart, "Diachronic Embedding for Temporal Knowledge Graph
Completion", 2020.

f = sum(z(s) * r * z'(o) + z(o) * r' * z'(s)) / 2, where z and z' depend on the date.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tkg_jax.models.maths import uniform, xavier
from tkg_jax.models.scoring import Candidates, Ids, Rows, Scores, ScoringModel
from tkg_jax.settings import Share


def diachronic(rows: Float[Array, "*n width"], date: Int[Array, "*#n 3"], static: int) -> Float[Array, "*n dim"]:
    """A row holds a static part, then an amplitude, a frequency and a phase for year, month and day."""
    parts, waves = jnp.split(rows[..., static:], 9, axis=-1), jnp.zeros(())
    for unit in range(3):
        amplitude, frequency, phase = parts[3 * unit : 3 * unit + 3]
        waves += amplitude * jnp.sin(frequency * date[..., unit, None] + phase)
    fixed = jnp.broadcast_to(rows[..., :static], (*waves.shape[:-1], static))
    return jnp.concatenate([fixed, waves], axis=-1)


class DESimplE(ScoringModel):
    static_share: Share = 0.68

    defaults: ClassVar[Mapping[str, Any]] = dict(dropout=0.4, batch_by_time=True, validate_every=2)

    def setup(self) -> None:
        self.static = math.floor(self.static_share * self.dim + 1e-9)
        width = self.static + 9 * (self.dim - self.static)
        bound = math.sqrt(6 / (self.sizes.entities + self.dim))
        self.entity = self.param("entity", uniform(bound), (self.sizes.entities, 2 * width))
        self.relation = self.param("relation", xavier, (self.sizes.relations, self.dim))
        self.inverse = self.param("inverse", xavier, (self.sizes.relations, self.dim))

    def embed(self, rows: Float[Array, "*n width"], time: Int[Array, "*#n"]) -> Float[Array, "*n 2*dim"]:
        """z and z', side by side."""
        halves = jnp.split(rows, 2, axis=-1)
        return jnp.concatenate([diachronic(half, self.date(time), self.static) for half in halves], axis=-1)

    def query(self, subject: Rows, relation: Ids, time: Ids) -> tuple[Float[Array, "batch 2*dim"], Ids]:
        relation, inverse = self.direction(relation)
        forward, backward = self.relation[relation], self.inverse[relation]
        forward, backward = jnp.where(inverse, backward, forward), jnp.where(inverse, forward, backward)
        head, tail = jnp.split(self.embed(subject, time), 2, axis=1)
        return self.drop(jnp.hstack([tail * backward, head * forward]) / 2), time

    def match(self, query: tuple[Array, Array], objects: Candidates) -> Scores:
        vector, time = query
        return jnp.sum(vector * self.embed(objects, time), axis=-1)

    def score_all(self, subject: Rows, relation: Ids, time: Ids | Int[Array, ""]) -> Scores:
        if time.ndim:
            return super().score_all(subject, relation, time)
        return self.query(subject, relation, time)[0] @ self.embed(self.entity, time).T

    def features(self, subject: Rows, relation: Ids, time: Ids) -> list[Rows]:
        return [self.embed(subject, time), self.relation[self.direction(relation)[0]]]
