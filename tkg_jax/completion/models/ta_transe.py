"""TA-TransE, from García-Durán et al., 2018. `ta_distmult.py` cites the paper.

f = -||s + p - o||, where an LSTM makes p from the relation and the digits of the date.
"""

from typing import ClassVar

from tkg_jax._util.maths import unit_rows
from tkg_jax.completion.models.diachronic import PUBLISHED
from tkg_jax.completion.models.distance import DistanceModel
from tkg_jax.completion.models.ta_distmult import DEFAULTS, UNBOUNDED, TimeAwareRelation
from tkg_jax.completion.scoring import Ids, Recipe, Rows


class TATransE(DistanceModel):
    defaults: ClassVar[Recipe] = dict(DEFAULTS, epochs=20, negatives=32)
    wgan_defaults: ClassVar[Recipe] = dict(DistanceModel.wgan_defaults, **UNBOUNDED)
    published: ClassVar = dict.fromkeys(["icews14", "icews05-15"], PUBLISHED)

    def setup(self) -> None:
        self.entity = self.param("entity", unit_rows, (self.sizes.entities, self.dim))
        self.predicate = TimeAwareRelation(self.sizes.relations, self.dim)

    def query(self, subject: Rows, relation: Ids, time: Ids) -> Rows:
        relation, sign = self.signed(relation)
        return self.drop(subject) + sign * self.drop(self.predicate(relation, self.date(time)))
