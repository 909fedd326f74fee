"""DE-TransE, from Goel et al., 2020. `diachronic.py` cites the paper and defines z.

f = -||z(s) + r - z(o)||, where z depends on the date.
"""

from typing import ClassVar

from jaxtyping import Array, Float

from tkg_jax.completion.models.diachronic import DiachronicModel
from tkg_jax.completion.models.distance import closeness, closeness_to_all
from tkg_jax.completion.scoring import Candidates, Ids, Recipe, Rows, Scores


class DETransE(DiachronicModel):
    defaults: ClassVar[Recipe] = dict(DiachronicModel.defaults, epochs=8, dropout=0.0, learning_rate=0.3)

    def target(self, subject: Rows, relation: Ids) -> Rows:
        relation, sign = self.signed(relation)
        return subject + sign * self.relation[relation]

    def compare(self, target: Float[Array, "batch 1 dim"], objects: Candidates) -> Scores:
        return closeness(target, objects, "l2")

    def compare_all(self, target: Rows, table: Float[Array, "entities dim"]) -> Scores:
        return closeness_to_all(target, table, "l2")
