"""TransE: Bordes, Usunier, García-Durán, Weston and Yakhnenko, "Translating Embeddings for Modeling
Multi-relational Data", 2013.
https://papers.nips.cc/paper/5071-translating-embeddings-for-modeling-multi-relational-data

f = -||s + r - o||
"""

from typing import ClassVar

from tkg_jax._util.maths import unit_rows
from tkg_jax.completion.models.distance import DistanceModel
from tkg_jax.completion.scoring import Ids, Recipe, Rows


class TransE(DistanceModel):
    reads_time: ClassVar[bool] = False
    defaults: ClassVar[Recipe] = dict(sampler="uniform", epochs=20, learning_rate=0.3)

    def setup(self) -> None:
        self.entity = self.param("entity", unit_rows, (self.sizes.entities, self.dim))
        self.relation = self.param("relation", unit_rows, (self.sizes.relations, self.dim))

    def query(self, subject: Rows, relation: Ids, time: Ids) -> Rows:
        relation, sign = self.signed(relation)
        return self.drop(subject) + sign * self.relation[relation]
