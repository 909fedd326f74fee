"""Diachronic entities: Goel, Kazemi, Brubaker and Poupart, "Diachronic Embedding for Temporal Knowledge Graph
Completion", 2020. Part of an entity's vector z oscillates with the date.
https://arxiv.org/abs/1907.03143
"""

import math
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tkg_jax._util.maths import against, uniform, xavier
from tkg_jax._util.settings import Share
from tkg_jax.completion.scoring import Candidates, Ids, Recipe, Rows, Scores, ScoringModel

_PUBLISHED = dict(
    dim=100,
    dropout=0.4,
    epochs=500,
    validate_every=20,
    sampler="uniform",
    negatives=500,
    optimizer="adam",
    learning_rate=0.001,
    batch_size=2 * 512,  # Both ends of each fact.
)


def diachronic(rows: Float[Array, "*n width"], date: Int[Array, "*#n 3"], static: int) -> Float[Array, "*n dim"]:
    """A row holds a static part, then an amplitude, a frequency and a phase for year, month and day."""
    parts, waves = jnp.split(rows[..., static:], 9, axis=-1), jnp.zeros(())
    for unit in range(3):
        amplitude, frequency, phase = parts[3 * unit : 3 * unit + 3]
        waves += amplitude * jnp.sin(frequency * date[..., unit, None] + phase)
    fixed = jnp.broadcast_to(rows[..., :static], (*waves.shape[:-1], static))
    return jnp.concatenate([fixed, waves], axis=-1)


class DiachronicModel(ScoringModel):
    """A subclass defines `target`, the vector that each z(o) is compared with: by a dot product, unless it says so."""

    static_share: Share = 0.36
    relative_years: bool = False
    """Count years from the data's first. Times 2014, any step of a frequency turns its wave many times round."""

    encoders: ClassVar[int] = 1
    moves_entities: ClassVar[bool] = True
    defaults: ClassVar[Recipe] = dict(
        epochs=20, validate_every=4, dropout=0.4, batch_by_time=True, static_share=0.8, relative_years=True
    )
    wgan_defaults: ClassVar[Recipe] = dict(epochs=50, validate_every=2)
    published: ClassVar = {"icews14": _PUBLISHED}

    def setup(self) -> None:
        self.static = math.floor(self.static_share * self.dim + 1e-9)
        width = self.static + 9 * (self.dim - self.static)
        bound = math.sqrt(6 / (self.sizes.entities + self.dim))
        self.entity = self.param("entity", uniform(bound), (self.sizes.entities, self.encoders * width))
        self.relation = self.param("relation", xavier, (self.sizes.relations, self.dim))

    def target(self, subject: Float[Array, "batch encoders*dim"], relation: Ids) -> Float[Array, "batch encoders*dim"]:
        raise NotImplementedError

    def compare(self, target: Float[Array, "batch 1 dim"], objects: Candidates) -> Scores:
        return jnp.sum(target * objects, axis=-1)

    def compare_all(self, target: Rows, table: Float[Array, "entities dim"]) -> Scores:
        return against(target, table)

    def embed(self, rows: Float[Array, "*n width"], time: Int[Array, "*#n"]) -> Float[Array, "*n encoders*dim"]:
        date = self.date(time)
        if self.relative_years:
            date -= self.date(jnp.array(0)) * jnp.array([1, 0, 0])
        parts = jnp.split(rows, self.encoders, axis=-1)
        return jnp.concatenate([diachronic(part, date, self.static) for part in parts], axis=-1)

    def query(self, subject: Rows, relation: Ids, time: Ids) -> tuple[Rows, Ids]:
        return self.drop(self.target(self.embed(subject, time), relation)), time

    def match(self, query: tuple[Array, Array], objects: Candidates) -> Scores:
        target, time = query
        return self.compare(target, self.embed(objects, time))

    def score_all(self, subject: Rows, relation: Ids, time: Ids | Int[Array, ""]) -> Scores:
        if time.ndim:
            return super().score_all(subject, relation, time)
        return self.compare_all(self.query(subject, relation, time)[0], self.embed(self.entity, time))

    def features(self, subject: Rows, relation: Ids, time: Ids) -> list[Rows]:
        return [self.embed(subject, time), self.relation[self.direction(relation)[0]]]
