"""TeRo: Xu, Nayyeri, Alkhoury, Yazdi and Lehmann, "A Time-aware Knowledge Graph Embedding via Temporal
Rotation", 2020.
https://aclanthology.org/2020.coling-main.139

f = -|s e^(i t) + r - conj(o e^(i t))|, summed over real and imaginary parts.
"""

import math
from functools import reduce
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tkg_jax._util.maths import cubed, mean_step, uniform
from tkg_jax.completion.pairs import larger, sum_over_coordinates
from tkg_jax.completion.scoring import Candidates, Ids, Recipe, Rows, Scores, ScoringModel

_PUBLISHED = dict(dim=500, epochs=5000, validate_every=250, patience=4, negatives=10, optimizer="adagrad")
_LOGISTIC = dict(_PUBLISHED, sampler="self-adversarial", adversarial_scale=0.5, loss="logistic")
_UNDER_WGAN = dict(trains_inverse=False, dropout=0.0)


def rotate(rows: Float[Array, "*n 2*dim"], cos: Array, sin: Array) -> Float[Array, "*n 2*dim"]:
    """Rotate each complex coordinate by the angle with this cosine and sine."""
    real, imaginary = jnp.split(rows, 2, axis=-1)
    return jnp.concatenate([real * cos - imaginary * sin, real * sin + imaginary * cos], axis=-1)


def conjugate(rows: Float[Array, "*n 2*dim"]) -> Float[Array, "*n 2*dim"]:
    return rows * jnp.repeat(jnp.array([1.0, -1.0]), rows.shape[-1] // 2)


def _match_all(targets: list[Rows], cos: Rows, sin: Rows, columns: Float[Array, "2*dim candidates"]) -> Scores:
    """Return `TeRo.match` for every query and candidate, given one or two targets and the transposed candidates.

    Two targets cost hardly more than one, as |a - x| + |b - x| = max(|a - b|, |a + b - 2x|).
    """

    def distance(query: list[Array], candidate: list[Array]) -> Array:
        (least_real, least_imaginary, sum_real, sum_imaginary, cos, sin), (real, imaginary) = query, candidate
        of_real = larger(least_real, jnp.abs(sum_real - real * cos + imaginary * sin))
        return of_real + larger(least_imaginary, jnp.abs(sum_imaginary - real * sin - imaginary * cos))

    first, last = targets[0], targets[-1]
    query = [*jnp.hsplit(jnp.abs(first - last), 2), *jnp.hsplit(first + last, 2), 2 * cos, 2 * sin]
    return -len(targets) / 2 * sum_over_coordinates(distance, query, jnp.split(columns, 2))


class TeRo(ScoringModel):
    trains_inverse: bool = False
    """Whether a training score also counts the distance of the inverse fact, as ranking always does."""

    defaults: ClassVar[Recipe] = dict(
        dim=50,
        epochs=60,
        sampler="shared",
        negatives=128,
        smoothness=1.0,
        dropout=0.1,
        trains_inverse=True,
        # The bound also cuts down the authors' large initial weights.
        constraint="clip",
        bound=0.3,
        # For a user who chooses the authors' loss or sampler.
        margin=30.0,
        adversarial_scale=0.5,
    )
    wgan_defaults: ClassVar[Recipe] = dict(
        _UNDER_WGAN, dim=100, epochs=50, learning_rate=0.3, smoothness=0.1, constraint="none", bound=1.0
    )
    published: ClassVar = {
        "icews14": dict(_LOGISTIC, learning_rate=0.1, margin=110.0),
        "icews05-15": dict(_LOGISTIC, learning_rate=0.1, margin=120.0),
        "yago11k": dict(
            _PUBLISHED, sampler="uniform", loss="margin", learning_rate=0.1, margin=50.0, validate_every=50
        ),
        "wikidata12k": dict(_LOGISTIC, learning_rate=0.3, margin=20.0, validate_every=50),
    }

    def setup(self) -> None:
        init = uniform(6 / math.sqrt(self.dim))
        self.entity = self.param("entity", init, (self.sizes.entities, 2 * self.dim))
        self.relation = self.param("relation", init, (2 * self.sizes.relations, 2 * self.dim))
        self.angle = self.param("angle", init, (self.sizes.times, self.dim))

    def embed(self, rows: Rows, time: Ids | Int[Array, ""]) -> Rows:
        return rotate(rows, jnp.cos(self.angle[time]), jnp.sin(self.angle[time]))

    def query(self, subject: Rows, relation: Ids, time: Ids) -> tuple[list[Rows], Array, Array]:
        targets = self._targets(self.embed(self.drop(subject), time), relation)
        return targets if self.trains_inverse else targets[:1], jnp.cos(self.angle[time]), jnp.sin(self.angle[time])

    def match(self, query: tuple[list[Array], Array, Array], objects: Candidates) -> Scores:
        targets, cos, sin = query
        rotated = rotate(objects, cos, sin)
        return -reduce(jnp.add, (jnp.abs(target - rotated) for target in targets)).sum(axis=-1)

    def query_vector(self, subject: Rows, relation: Ids, time: Ids) -> Rows:
        """Return the row of an object that would be at distance 0 from the fact's target."""
        targets, cos, sin = self.query(subject, relation, time)
        return rotate(targets[0], cos, -sin)

    def score_shared(self, subject: Rows, relation: Ids, time: Ids, rows: Float[Array, "candidates width"]) -> Scores:
        return _match_all(*self.query(subject, relation, time), rows.T)

    def encode(self) -> dict[str, Array]:
        return {"columns": self.entity.T}

    def rank_all(self, subject: Rows, relation: Ids, time: Ids | Int[Array, ""]) -> Scores:
        """Return minus the distance of each fact plus that of its inverse, by which the authors' code ranks."""
        time = jnp.broadcast_to(time, relation.shape)
        targets = self._targets(self.embed(subject, time), relation)
        return _match_all(targets, jnp.cos(self.angle[time]), jnp.sin(self.angle[time]), self.encoded("columns"))

    @classmethod
    def ranks_mixed_times(cls) -> bool:
        return cls.rank_all is TeRo.rank_all

    def _targets(self, rotated_subject: Rows, relation: Ids) -> list[Rows]:
        """Return the two points where the rotated object should lie: according to the fact, and to its inverse."""
        forward = conjugate(rotated_subject + self.relation[relation])
        return [forward, conjugate(rotated_subject) - self.relation[self.inverse_of(relation)]]

    def roughness(self) -> Float[Array, ""]:
        return mean_step(cubed(jnp.diff(self.angle, axis=0)))
