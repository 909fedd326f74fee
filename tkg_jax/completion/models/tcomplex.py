"""TComplEx: Lacroix, Obozinski and Usunier, "Tensor Decompositions for Temporal Knowledge Base
Completion", 2020.
https://arxiv.org/abs/2004.04926

f = Re sum(s * r * t * conj(o)). A row holds the real parts, then the imaginary parts.
"""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float

from tkg_jax._util.maths import cubed_moduli, mean_step, multiply, small
from tkg_jax.completion.scoring import EXACT_GENERATOR, NARROW_BELOW, Ids, ProductModel, Recipe, Rows


def time_initialiser(dim: int) -> Initializer:
    """Return the initialiser of a table of times, whose rows begin with `dim` real parts.

    The score is a product of four embeddings. If all start near zero, it is smaller than the regularisers, which are
    cubes, and they hold the weights there. A coordinate escapes only if its times happen to align, which among a few
    coordinates may never happen. So a narrow model's times start near 1, and it begins as a static model.
    """

    def near_one(*args: Any, **options: Any) -> Float[Array, "times width"]:
        return small(*args, **options).at[:, :dim].add(1)

    return near_one if dim < NARROW_BELOW else small


class TComplEx(ProductModel):
    defaults: ClassVar[Recipe] = dict(
        dim=156, epochs=15, validate_every=3, batch_size=1000, n3=0.005, smoothness=0.1, dropout=0.1
    )
    wgan_defaults: ClassVar[Recipe] = dict(
        EXACT_GENERATOR, epochs=50, validate_every=5, n3=0.002, smoothness=1.0, dropout=0.3
    )

    def setup(self) -> None:
        self.entity = self.param("entity", small, (self.sizes.entities, 2 * self.dim))
        self.relation = self.param("relation", small, (2 * self.sizes.relations, 2 * self.dim))
        self.time = self.param("time", self._time_initialiser(), (self.sizes.times, 2 * self.dim))

    def _time_initialiser(self) -> Initializer:
        return time_initialiser(self.dim)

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
