"""TComplEx: Lacroix, Obozinski and Usunier, "Tensor Decompositions for Temporal Knowledge Base
Completion", 2020.

f = Re sum(s * r * t * conj(o)). A row holds the real parts, then the imaginary parts.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from tkg_jax.models.maths import cubed, mean_step
from tkg_jax.models.scoring import EXACT_GENERATOR, Ids, ProductModel, Rows

init = nn.initializers.normal(0.01)


def multiply(a: Rows, b: Rows) -> Rows:
    (a_re, a_im), (b_re, b_im) = jnp.split(a, 2, axis=-1), jnp.split(b, 2, axis=-1)
    return jnp.concatenate([a_re * b_re - a_im * b_im, a_re * b_im + a_im * b_re], axis=-1)


def cubed_moduli(rows: Rows) -> Float[Array, " batch"]:
    return cubed(*jnp.split(rows, 2, axis=-1))


class TComplEx(ProductModel):
    defaults: ClassVar[Mapping[str, Any]] = dict(dim=156, batch_size=1000, n3=0.01, smoothness=0.01)
    wgan_defaults: ClassVar[Mapping[str, Any]] = dict(EXACT_GENERATOR, n3=0.002, smoothness=1.0, dropout=0.3)

    def setup(self) -> None:
        self.entity = self.param("entity", init, (self.sizes.entities, 2 * self.dim))
        self.relation = self.param("relation", init, (2 * self.sizes.relations, 2 * self.dim))
        self.time = self.param("time", init, (self.sizes.times, 2 * self.dim))

    def timed_relation(self, relation: Ids, time: Ids) -> Rows:
        return multiply(self.relation[relation], self.time[time])

    def query(self, subject: Rows, relation: Ids, time: Ids) -> Rows:
        return self.drop(multiply(subject, self.timed_relation(relation, time)))

    def embed(self, rows: Rows, time: Ids) -> Rows:
        return multiply(rows, self.time[time])

    def n3(self, subject: Rows, relation: Ids, time: Ids, answer: Rows) -> Float[Array, " batch"]:
        return cubed_moduli(subject) + cubed_moduli(self.timed_relation(relation, time)) + cubed_moduli(answer)

    def roughness(self) -> Float[Array, ""]:
        return mean_step(cubed_moduli(jnp.diff(self.time, axis=0)))
