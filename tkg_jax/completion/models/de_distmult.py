"""DE-DistMult, from Goel et al., 2020. `diachronic.py` cites the paper and defines z.

f = sum(z(s) * r * z(o)), where z depends on the date.
"""

from tkg_jax.completion.models.diachronic import DiachronicModel
from tkg_jax.completion.scoring import Ids, Rows


class DEDistMult(DiachronicModel):
    def target(self, subject: Rows, relation: Ids) -> Rows:
        return subject * self.relation[self.direction(relation)[0]]
