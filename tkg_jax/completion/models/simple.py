"""SimplE: Kazemi and Poole, "SimplE Embedding for Link Prediction in Knowledge Graphs", 2018.
https://arxiv.org/abs/1802.04868

f = sum(head(s) * r * tail(o) + head(o) * r' * tail(s)) / 2. A row holds the head vector, then the tail vector.
"""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from tkg_jax._util.maths import cubed, small
from tkg_jax.completion.scoring import Ids, ProductModel, Recipe, Rows


def simple_query(subject: Rows, forward: Rows, backward: Rows) -> Rows:
    """Return the vector whose dot product with an object's row is SimplE's score, given both relation vectors."""
    head, tail = jnp.split(subject, 2, axis=1)
    return jnp.hstack([tail * backward, head * forward]) / 2


class SimplE(ProductModel):
    reads_time: ClassVar[bool] = False
    defaults: ClassVar[Recipe] = dict(epochs=20, batch_size=1000, n3=0.02)

    def setup(self) -> None:
        self.entity = self.param("entity", small, (self.sizes.entities, 2 * self.dim))
        self.relation = self.param("relation", small, (2 * self.sizes.relations, self.dim))

    def query(self, subject: Rows, relation: Ids, time: Ids) -> Rows:
        return self.drop(simple_query(subject, self.relation[relation], self.relation[self.inverse_of(relation)]))

    def n3(self, subject: Rows, relation: Ids, time: Ids, answer: Rows) -> Float[Array, " batch"]:
        return cubed(jnp.hstack([subject, self.relation[relation], self.relation[self.inverse_of(relation)], answer]))
