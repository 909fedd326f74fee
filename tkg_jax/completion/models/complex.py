"""ComplEx: Trouillon, Welbl, Riedel, Gaussier and Bouchard, "Complex Embeddings for Simple Link Prediction", 2016.
https://arxiv.org/abs/1606.06357

f = Re sum(s * r * conj(o)). Inverse relations have rows of their own, as in Lacroix et al., 2018.
"""

from typing import ClassVar

from jaxtyping import Array, Float

from tkg_jax._util.maths import cubed_moduli, multiply, small
from tkg_jax.completion.scoring import Ids, ProductModel, Recipe, Rows


class ComplEx(ProductModel):
    reads_time: ClassVar[bool] = False
    defaults: ClassVar[Recipe] = dict(epochs=20, batch_size=1000, n3=0.05)

    def setup(self) -> None:
        self.entity = self.param("entity", small, (self.sizes.entities, 2 * self.dim))
        self.relation = self.param("relation", small, (2 * self.sizes.relations, 2 * self.dim))

    def query(self, subject: Rows, relation: Ids, time: Ids) -> Rows:
        return self.drop(multiply(subject, self.relation[relation]))

    def n3(self, subject: Rows, relation: Ids, time: Ids, answer: Rows) -> Float[Array, " batch"]:
        return cubed_moduli(subject) + cubed_moduli(self.relation[relation]) + cubed_moduli(answer)
