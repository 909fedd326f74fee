"""TeLM: Xu, Chen, Nayyeri and Lehmann, "Temporal Knowledge Graph Completion using a Linear Temporal
Regularizer and Multivector Embeddings", 2021.
https://aclanthology.org/2021.naacl-main.202

f is the scalar part of s r t conj(o) under the geometric product. A row holds the scalar, e1, e2 and e1e2 parts.
"""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from tkg_jax._util.maths import cubed, mean_step, small
from tkg_jax._util.settings import CountOrZero
from tkg_jax.completion.models.tcomplex import time_initialiser
from tkg_jax.completion.scoring import EXACT_GENERATOR, Ids, ProductModel, Recipe, Rows

_PUBLISHED = dict(
    dim=2000,
    epochs=200,
    complex_epochs=50,
    validate_from=50,
    patience=10,
    batch_size=1000,
    optimizer="adagrad",
    learning_rate=0.1,
)


def _parts(rows: Rows) -> list[Array]:
    return jnp.split(rows, 4, axis=-1)


def geometric_product(a: Rows, b: Rows) -> Rows:
    """Return the geometric product of two rows of multivectors, coordinate by coordinate."""
    (a0, a1, a2, a3), (b0, b1, b2, b3) = _parts(a), _parts(b)
    return jnp.hstack(
        [
            a0 * b0 + a1 * b1 + a2 * b2 - a3 * b3,
            a0 * b1 + a1 * b0 - a2 * b3 + a3 * b2,
            a0 * b2 + a2 * b0 + a1 * b3 - a3 * b1,
            a0 * b3 + a3 * b0 + a1 * b2 - a2 * b1,
        ]
    )


def _complex_part(rows: Rows) -> Rows:
    """Set the e1 and e2 parts to zero, which leaves complex numbers."""
    return rows * jnp.repeat(jnp.array([1, 0, 0, 1]), rows.shape[-1] // 4)


class TeLM(ProductModel):
    complex_epochs: CountOrZero = 0
    """How many epochs at the start train only the scalar and e1e2 parts. The optimizer then starts afresh."""

    defaults: ClassVar[Recipe] = dict(
        dim=250, epochs=15, validate_every=3, batch_size=1000, n3=0.005, smoothness=0.1, dropout=0.1
    )
    wgan_defaults: ClassVar[Recipe] = dict(
        EXACT_GENERATOR, dim=100, epochs=50, validate_every=5, n3=0.002, smoothness=1.0, dropout=0.3
    )
    published: ClassVar = {
        "icews14": dict(_PUBLISHED, n3=0.0075, smoothness=0.01),
        "icews05-15": dict(_PUBLISHED, n3=0.0025, smoothness=0.1),
        "yago11k": dict(_PUBLISHED, n3=0.025, smoothness=0.001),
        "wikidata12k": dict(_PUBLISHED, n3=0.025, smoothness=0.0025),
    }

    def setup(self) -> None:
        self.entity, self.relation, self.time, self.drift = self._tables()

    def _tables(self) -> tuple[Rows, Rows, Rows, Float[Array, " width"]]:
        sizes, width = self.sizes, 4 * self.dim
        return (
            self.param("entity", lambda *args: _complex_part(small(*args)), (sizes.entities, width)),
            self.param("relation", small, (2 * sizes.relations, width)),
            self.param("time", time_initialiser(self.dim), (sizes.times, width)),
            self.param("drift", nn.initializers.zeros, (width,)),
        )

    @nn.nowrap
    def in_epoch(self, epoch: int) -> "TeLM":
        return _ComplexTeLM(self.sizes, self.dim, self.dropout) if epoch <= self.complex_epochs else self

    @nn.nowrap
    def restarts_optimizer(self, epoch: int) -> bool:
        return self.complex_epochs > 0 and epoch == self.complex_epochs + 1

    def timed_relation(self, relation: Ids, time: Ids) -> Rows:
        return geometric_product(self.relation[relation], self.time[time])

    def query(self, subject: Rows, relation: Ids, time: Ids) -> Rows:
        q0, q1, q2, q3 = _parts(geometric_product(subject, self.timed_relation(relation, time)))
        return self.drop(jnp.hstack([q0, -q1, -q2, q3]))

    def embed(self, rows: Rows, time: Ids) -> Rows:
        return geometric_product(rows, self.time[time])

    def n3(self, subject: Rows, relation: Ids, time: Ids, answer: Rows) -> Float[Array, " batch"]:
        return cubed(*_parts(subject)) + cubed(*_parts(self.timed_relation(relation, time))) + cubed(*_parts(answer))

    def roughness(self) -> Float[Array, ""]:
        """Return the penalty on each step in time, less a learned drift.

        Its parts are paired as in the authors' code.
        """
        d0, d1, d2, d3 = _parts(jnp.diff(self.time, axis=0) - self.drift)
        return mean_step(cubed(d0, d2) + cubed(d1, d3))


class _ComplexTeLM(TeLM):
    """TeLM without its e1 and e2 parts, which therefore get no gradient."""

    def setup(self) -> None:
        self.entity, self.relation, self.time, self.drift = map(_complex_part, self._tables())
