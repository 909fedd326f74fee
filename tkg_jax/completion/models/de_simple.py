"""DE-SimplE, from Goel et al., 2020. `diachronic.py` cites the paper and defines z.

f = sum(z(s) * r * z'(o) + z(o) * r' * z'(s)) / 2, where z and z' depend on the date.
"""

from typing import ClassVar

import jax.numpy as jnp

from tkg_jax._util.maths import xavier
from tkg_jax._util.settings import Share
from tkg_jax.completion.models.diachronic import DiachronicModel
from tkg_jax.completion.models.simple import simple_query
from tkg_jax.completion.scoring import Ids, Recipe, Rows


class DESimplE(DiachronicModel):
    static_share: Share = 0.68

    encoders: ClassVar[int] = 2
    defaults: ClassVar[Recipe] = dict(DiachronicModel.defaults, epochs=28)

    def setup(self) -> None:
        super().setup()
        self.inverse = self.param("inverse", xavier, self.relation.shape)

    def target(self, subject: Rows, relation: Ids) -> Rows:
        directed = jnp.vstack([self.relation, self.inverse])
        return simple_query(subject, directed[relation], directed[self.inverse_of(relation)])
