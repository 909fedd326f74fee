"""DistMult: Yang, Yih, He, Gao and Deng, "Embedding Entities and Relations for Learning and Inference in
Knowledge Bases", 2015.
https://arxiv.org/abs/1412.6575

f = sum(s * r * o)
"""

from typing import ClassVar

from jaxtyping import Array, Float

from tkg_jax._util.maths import cubed, small
from tkg_jax.completion.scoring import Ids, ProductModel, Recipe, Rows


class DistMult(ProductModel):
    reads_time: ClassVar[bool] = False
    defaults: ClassVar[Recipe] = dict(epochs=20, batch_size=1000, n3=0.05)

    def setup(self) -> None:
        self.entity = self.param("entity", small, (self.sizes.entities, self.dim))
        self.relation = self.param("relation", small, (self.sizes.relations, self.dim))

    def query(self, subject: Rows, relation: Ids, time: Ids) -> Rows:
        return self.drop(subject * self.relation[self.direction(relation)[0]])

    def features(self, subject: Rows, relation: Ids, time: Ids) -> list[Rows]:
        return [subject, self.relation[self.direction(relation)[0]]]

    def n3(self, subject: Rows, relation: Ids, time: Ids, answer: Rows) -> Float[Array, " batch"]:
        return cubed(subject) + cubed(self.relation[self.direction(relation)[0]]) + cubed(answer)
