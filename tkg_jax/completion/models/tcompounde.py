"""TCompoundE: Ying et al., "Simple but Effective Compound Geometric Operations for Temporal Knowledge Graph
Completion", 2024.
https://arxiv.org/abs/2408.06603

f = sum((s + r_shift) * (r_scale + t_shift) * t_scale * o). The relation shifts and then scales the subject, and the
time does the same to the relation's scale. A row of either holds its shift, and then its scale.
"""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from tkg_jax._util.maths import cubed, cubed_moduli, mean_step, small
from tkg_jax.completion.scoring import Ids, ProductModel, Recipe, Rows

_PUBLISHED = dict(patience=10, optimizer="adagrad")


class TCompoundE(ProductModel):
    defaults: ClassVar[Recipe] = dict(
        dim=282, epochs=15, validate_every=3, batch_size=1000, n3=0.005, smoothness=0.1, dropout=0.1
    )
    published: ClassVar = {
        "icews14": dict(
            _PUBLISHED, dim=6000, epochs=400, batch_size=4000, learning_rate=0.01, n3=0.01, smoothness=0.01
        ),
        "icews05-15": dict(
            _PUBLISHED, dim=8000, epochs=100, batch_size=6000, learning_rate=0.08, n3=0.002, smoothness=0.1
        ),
        "gdelt500": dict(
            _PUBLISHED, dim=6000, epochs=50, batch_size=2000, learning_rate=0.35, n3=0.001, smoothness=0.001
        ),
    }

    def setup(self) -> None:
        self.entity = self.param("entity", small, (self.sizes.entities, self.dim))
        self.relation = self.param("relation", small, (2 * self.sizes.relations, 2 * self.dim))
        self.time = self.param("time", small, (self.sizes.times, 2 * self.dim))

    def shift_and_scale(self, relation: Ids, time: Ids) -> tuple[Rows, Rows]:
        """Return the relation's shift, and its scale at this time.

        Both are multiplied by pi, as in the authors' code.
        """
        shift, scale = jnp.hsplit(jnp.pi * self.relation[relation], 2)
        time_shift, time_scale = jnp.hsplit(self.time[time], 2)
        return shift, (scale + time_shift) * time_scale

    def query(self, subject: Rows, relation: Ids, time: Ids) -> Rows:
        shift, scale = self.shift_and_scale(relation, time)
        return self.drop((subject + shift) * scale)

    def n3(self, subject: Rows, relation: Ids, time: Ids, answer: Rows) -> Float[Array, " batch"]:
        return cubed(subject) + cubed(*self.shift_and_scale(relation, time)) + cubed(answer)

    def roughness(self) -> Float[Array, ""]:
        return mean_step(cubed_moduli(jnp.diff(self.time, axis=0)))
