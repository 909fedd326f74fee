"""Diachronic entities: Goel, Kazemi, Brubaker and Poupart, "Diachronic Embedding for Temporal Knowledge Graph
Completion", 2020. Part of an entity's vector z oscillates with the date.
https://arxiv.org/abs/1907.03143
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from tkg_jax._util.hardware import accelerator_bytes
from tkg_jax._util.maths import score_entities, uniform, xavier
from tkg_jax._util.settings import Share
from tkg_jax.completion.scoring import Candidates, Ids, Recipe, Rows, Scores, ScoringModel

PUBLISHED = dict(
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
"""The published settings, which are the same for the DE models and the TA models."""
_SHORT_PI = 3.140625
"""Pi cut to its leading bits, so that its whole multiples are exact in float32."""
_SINE_SERIES = [(-1) ** (power // 2) / math.factorial(power) for power in range(11, 0, -2)]
"""The coefficients of the sine's Taylor series, highest first. Up to pi / 2, they are as exact as float32."""


def sine(angle: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """Return the sine. On a CPU it uses a polynomial, since `jnp.sin` is over ten times slower there."""
    if accelerator_bytes():
        return jnp.sin(angle)
    half_turns = jnp.round(angle / math.pi)
    rest = angle - half_turns * _SHORT_PI - half_turns * (math.pi - _SHORT_PI)
    sign = 1 - 2 * (half_turns - 2 * jnp.floor(half_turns / 2))
    return sign * rest * reduce(lambda total, factor: total * rest**2 + factor, _SINE_SERIES)


def oscillation(waves: Sequence[Float[Array, "*n"]], date: Sequence[Int[Array, "*#n"]]) -> Float[Array, "*n"]:
    """Return the sum of three sine waves, over the year, the month and the day.

    `waves` holds nine arrays: the amplitude, the frequency and the phase of each wave.
    """
    total = jnp.zeros(())
    for unit in range(3):
        amplitude, frequency, phase = waves[3 * unit : 3 * unit + 3]
        total += amplitude * sine(frequency * date[unit] + phase)
    return total


def diachronic(rows: Float[Array, "*n width"], date: Int[Array, "*#n 3"], static: int) -> Float[Array, "*n dim"]:
    """Return the embeddings z at these dates. A row holds `static` fixed coordinates, and then the waves' arrays."""
    moving = oscillation(jnp.split(rows[..., static:], 9, axis=-1), jnp.split(date, 3, axis=-1))
    fixed = jnp.broadcast_to(rows[..., :static], (*moving.shape[:-1], static))
    return jnp.concatenate([fixed, moving], axis=-1)


class DiachronicModel(ScoringModel):
    """The base class of the DE models. A subclass defines `target`, and `compare` if its score is no dot product."""

    static_share: Share = 0.36
    """The share of an embedding's coordinates that do not depend on the date."""
    relative_years: bool = False
    """Whether to count years from the data's first.

    Multiplied by 2014, any update of a frequency scrambles its phase.
    """

    encoders: ClassVar[int] = 1
    """How many embeddings each entity has. DE-SimplE has one as head and one as tail."""
    moves_entities: ClassVar[bool] = True
    defaults: ClassVar[Recipe] = dict(
        epochs=20, validate_every=4, dropout=0.4, batch_by_time=True, static_share=0.8, relative_years=True
    )
    wgan_defaults: ClassVar[Recipe] = dict(epochs=50, validate_every=2)
    published: ClassVar = {"icews14": PUBLISHED}

    def setup(self) -> None:
        self.static = math.floor(self.static_share * self.dim + 1e-9)
        width = self.static + 9 * (self.dim - self.static)
        bound = math.sqrt(6 / (self.sizes.entities + self.dim))
        self.entity = self.param("entity", uniform(bound), (self.sizes.entities, self.encoders * width))
        self.relation = self.param("relation", xavier, (self.sizes.relations, self.dim))

    @classmethod
    def with_later_origin(cls, arrays: PyTree, settings: PyTree, *, periods: int, years: int) -> PyTree:
        """Return the entity table with its yearly phases shifted, for data that begins `years` later.

        Relative years count from the data's first, so without the shift each date would get another embedding.
        """
        rows = arrays["critic.params.entity"].copy()
        by_encoder = rows.reshape(len(rows), cls.encoders, -1)
        moving = (by_encoder.shape[-1] - settings.dim) // 8  # Each such coordinate has nine numbers in place of one.
        _, frequency, phase, *_ = np.split(by_encoder[..., settings.dim - moving :], 9, axis=-1)
        phase += frequency * years * settings.relative_years
        return {"critic.params.entity": rows}

    def target(self, subject: Float[Array, "batch encoders*dim"], relation: Ids) -> Float[Array, "batch encoders*dim"]:
        """Return the vector that each candidate's embedding z(o) is compared with."""
        raise NotImplementedError

    def compare(self, target: Float[Array, "batch 1 dim"], objects: Candidates) -> Scores:
        """Return each target's scores of its own candidates' embeddings."""
        return jnp.sum(target * objects, axis=-1)

    def compare_all(self, target: Rows, table: Float[Array, "entities dim"]) -> Scores:
        """Return each target's scores of all entities' embeddings."""
        return score_entities(target, table)

    def date(self, time: Int[Array, "*n"]) -> Int[Array, "*n 3"]:
        first_year = super().date(jnp.array(0)) * jnp.array([1, 0, 0])
        return super().date(time) - self.relative_years * first_year

    def embed(self, rows: Float[Array, "*n width"], time: Int[Array, "*#n"]) -> Float[Array, "*n encoders*dim"]:
        parts = jnp.split(rows, self.encoders, axis=-1)
        return jnp.concatenate([diachronic(part, self.date(time), self.static) for part in parts], axis=-1)

    def query(self, subject: Rows, relation: Ids, time: Ids) -> tuple[Rows, Ids]:
        return self.drop(self.target(self.embed(subject, time), relation)), time

    def match(self, query: tuple[Array, Array], objects: Candidates) -> Scores:
        target, time = query
        return self.compare(target, self.embed(objects, time))

    def score_all(self, subject: Rows, relation: Ids, time: Ids | Int[Array, ""]) -> Scores:
        if time.ndim:
            return super().score_all(subject, relation, time)
        return self.compare_all(self.query(subject, relation, time)[0], self.embed(self.entity, time))

    def encode(self) -> dict[str, PyTree]:
        """Return the entity table transposed and split, so that ranking reads each wave from contiguous memory."""
        columns = self.entity.T.reshape(self.encoders, -1, self.sizes.entities)
        return {"static": columns[:, : self.static], "waves": jnp.split(columns[:, self.static :], 9, axis=1)}

    def rank_all(self, subject: Rows, relation: Ids, time: Int[Array, ""]) -> Scores:
        moving = oscillation(self.encoded("waves"), list(self.date(time)))
        columns = jnp.concatenate([self.encoded("static"), moving], axis=1).reshape(-1, self.sizes.entities)
        return self.compare_all(self.query(subject, relation, time)[0], columns.T)

    def features(self, subject: Rows, relation: Ids, time: Ids) -> list[Rows]:
        return [self.embed(subject, time), self.relation[self.direction(relation)[0]]]
