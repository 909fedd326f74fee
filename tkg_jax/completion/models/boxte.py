"""BoxTE: Messner, Abboud and Ceylan, "Temporal Knowledge Graph Completion using Box Embeddings", 2022.
https://arxiv.org/abs/2109.08970

Each entity is a point, bumped by the other entity and by time. f is minus the distances of the two points
from the relation's head and tail boxes.
"""

import math
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tkg_jax._util.maths import mean_step, root, uniform
from tkg_jax._util.settings import Count
from tkg_jax.completion.pairs import larger, sum_over_coordinates
from tkg_jax.completion.scoring import Candidates, Ids, Recipe, Rows, Scores, ScoringModel

_PUBLISHED = dict(
    epochs=1200,
    validate_every=100,
    sampler="uniform",
    negatives=75,
    both_sides=False,
    optimizer="adam",
    learning_rate=0.001,
)
_UNDER_WGAN = dict(smoothness=0.1, dropout=0.0, time_vectors=2)
_LARGEST_EXPONENT = 80
"""Exponents are clipped to this. Its exponential fits float32, and tanh has reached 1 long before."""


def _exp_of_twice(values: Array) -> Array:
    """Return exp(2 * values), kept finite."""
    return jnp.exp(jnp.clip(2 * values, -_LARGEST_EXPONENT, _LARGEST_EXPONENT))


class Box(NamedTuple):
    middle: Rows
    width: Rows
    """The side length plus 1."""

    def distance(self, point: Candidates) -> Scores:
        """Return each point's distance from the box, which grows slowly inside the box and quickly outside."""
        offset, width = jnp.abs(point - self.middle), self.width
        outside = offset * width - (width - 1) * (width - 1 / width) / 2
        return root(jnp.square(jnp.where(offset <= (width - 1) / 2, offset * (1 / width), outside)).sum(axis=-1))

    def distance_of_sums(self, own: Rows, exp_of_others: Float[Array, "dim candidates"]) -> Scores:
        """Return `distance(tanh(own + other))` for every pair of rows, given `_exp_of_twice(other)`.

        tanh(a + b) = 1 - 2 / (1 + exp(2a) exp(2b)), so a pair costs a division in place of a tanh.
        """

        def squared(query: tuple[Array, ...], exp_of_other: Array) -> Array:
            exp_of_own, at_infinity, span, outside_slope, outside_offset = query
            inside = jnp.abs(at_infinity - span / (1 + exp_of_own * exp_of_other))
            # The two linear pieces cross at the box's side, so the larger one is the distance.
            return jnp.square(larger(inside, inside * outside_slope - outside_offset))

        width = self.width
        outside_offset = (width - 1) * (width - 1 / width) / 2
        query = _exp_of_twice(own), (1 - self.middle) / width, 2 / width, width**2, outside_offset
        return root(sum_over_coordinates(squared, query, exp_of_others))


def _match_all(query: tuple[Rows, Rows, Box, Box], exponentials: Float[Array, "2*dim candidates"]) -> Scores:
    """Return each query's scores of all candidates, given `_exp_of_twice` of the candidates' transposed rows."""
    (subject_base, subject_bump, subject_box, object_box), (base, bump) = query, jnp.split(exponentials, 2)
    return -subject_box.distance_of_sums(subject_base, bump) - object_box.distance_of_sums(subject_bump, base)


class BoxTE(ScoringModel):
    time_vectors: Count = 2
    """How many vectors each time has. A relation mixes them into its own bump for that time."""

    defaults: ClassVar[Recipe] = dict(
        epochs=70, sampler="shared", negatives=128, learning_rate=0.25, smoothness=10.0, dropout=0.2, time_vectors=4
    )
    wgan_defaults: ClassVar[Recipe] = dict(_UNDER_WGAN, epochs=50)
    published: ClassVar = {
        "icews14": dict(_PUBLISHED, dim=1000, time_vectors=2, batch_size=256, smoothness=0.1),
        "icews05-15": dict(_PUBLISHED, dim=1500, time_vectors=5, batch_size=512, smoothness=0.1),
        "gdelt500": dict(_PUBLISHED, dim=1500, time_vectors=5, batch_size=256, epochs=500),
    }

    def setup(self) -> None:
        init, boxes = uniform(0.5 / math.sqrt(self.dim)), 2 * self.sizes.relations
        self.entity = self.param("entity", init, (self.sizes.entities, 2 * self.dim))
        # Head boxes, then tail boxes: an inverse relation's head box is the relation's tail box.
        self.centre = self.param("centre", init, (boxes, self.dim))
        self.shape = self.param("shape", init, (boxes, self.dim))
        self.size = self.param("size", uniform(1), (boxes, 1))
        self.time = self.param("time", init, (self.sizes.times, self.time_vectors, self.dim))
        self.mixing = self.param(
            "mixing", lambda *args: 1 + 0.1 * jax.random.normal(*args), (self.sizes.relations, self.time_vectors)
        )

    def box(self, index: Ids) -> Box:
        """Return the head box of each directed relation, squashed by tanh into (-1, 1)."""
        sides = jnp.abs(self.shape[index])
        half = sides / jnp.exp(jnp.log(sides + 1e-8).mean(axis=1, keepdims=True)) * (nn.elu(self.size[index]) + 1)
        low, high = jnp.tanh(self.centre[index] - half), jnp.tanh(self.centre[index] + half)
        return Box((low + high) / 2, high - low + 1)

    def query(self, subject: Rows, relation: Ids, time: Ids) -> tuple[Rows, Rows, Box, Box]:
        time_bump = jnp.sum(self.mixing[self.direction(relation)[0], :, None] * self.time[time], axis=1)
        base, bump = jnp.split(self.drop(subject), 2, axis=1)
        return base + time_bump, bump + time_bump, self.box(relation), self.box(self.inverse_of(relation))

    def match(self, query: tuple[Array, Array, Box, Box], objects: Candidates) -> Scores:
        subject_base, subject_bump, subject_box, object_box = query
        base, bump = jnp.split(objects, 2, axis=-1)
        return -subject_box.distance(jnp.tanh(subject_base + bump)) - object_box.distance(jnp.tanh(base + subject_bump))

    def score_shared(self, subject: Rows, relation: Ids, time: Ids, rows: Float[Array, "candidates width"]) -> Scores:
        return _match_all(self.query(subject, relation, time), _exp_of_twice(rows.T))

    def encode(self) -> dict[str, Array]:
        return {"exponentials": _exp_of_twice(self.entity.T)}

    def rank_all(self, subject: Rows, relation: Ids, time: Ids | Int[Array, ""]) -> Scores:
        query = self.query(subject, relation, jnp.broadcast_to(time, relation.shape))
        return _match_all(query, self.encoded("exponentials"))

    @classmethod
    def ranks_mixed_times(cls) -> bool:
        return cls.rank_all is BoxTE.rank_all

    def query_vector(self, subject: Rows, relation: Ids, time: Ids) -> Rows:
        """Return roughly the row of an object that would put both points in the middle of their boxes."""
        subject_base, subject_bump, subject_box, object_box = self.query(subject, relation, time)
        return jnp.hstack([object_box.middle - subject_bump, subject_box.middle - subject_base])

    def embed(self, rows: Rows, time: Ids) -> Rows:
        return rows[:, : self.dim] + self.time[time].sum(axis=1)

    def roughness(self) -> Float[Array, ""]:
        return mean_step(jnp.sum(jnp.diff(self.time, axis=0) ** 4, axis=2).mean(axis=1))
