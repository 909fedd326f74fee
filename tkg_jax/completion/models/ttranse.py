"""TTransE: Leblay and Chekol, "Deriving Validity Time in Knowledge Graph", 2018.
https://doi.org/10.1145/3184558.3191639

f = -||s + r + t - o||
"""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from tkg_jax._util.maths import cubed, mean_step, unit_rows
from tkg_jax.completion.models.distance import DistanceModel
from tkg_jax.completion.scoring import Ids, Recipe, Rows


class TTransE(DistanceModel):
    defaults: ClassVar[Recipe] = dict(sampler="uniform", epochs=20, smoothness=1.0)

    def setup(self) -> None:
        self.entity = self.param("entity", unit_rows, (self.sizes.entities, self.dim))
        self.relation = self.param("relation", unit_rows, (self.sizes.relations, self.dim))
        self.time = self.param("time", unit_rows, (self.sizes.times, self.dim))

    def query(self, subject: Rows, relation: Ids, time: Ids) -> Rows:
        relation, sign = self.signed(relation)
        return self.drop(subject) + sign * (self.relation[relation] + self.time[time])

    def embed(self, rows: Rows, time: Ids) -> Rows:
        """Return e + t, for export and plots. The score does not use this, and adds t only to the query."""
        return rows + self.time[time]

    def features(self, subject: Rows, relation: Ids, time: Ids) -> list[Rows]:
        return [subject, self.relation[self.direction(relation)[0]], self.time[time]]

    def n3(self, subject: Rows, relation: Ids, time: Ids, answer: Rows) -> Float[Array, " batch"]:
        return cubed(jnp.hstack([*self.features(subject, relation, time), answer]))

    def roughness(self) -> Float[Array, ""]:
        return mean_step(cubed(jnp.diff(self.time, axis=0)))
