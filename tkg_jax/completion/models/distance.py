"""Models whose score is minus a distance."""

from typing import ClassVar, Literal

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tkg_jax._util.maths import root
from tkg_jax.completion.scoring import EXACT_GENERATOR, Candidates, Ids, Recipe, Rows, Scores, ScoringModel, in_chunks

Norm = Literal["l1", "l2"]


def closeness(query: Float[Array, "batch 1 dim"], objects: Candidates, norm: Norm) -> Scores:
    """Return minus the distance of each query from each of its candidates."""
    if norm == "l1":
        return -jnp.abs(query - objects).sum(axis=-1)
    return -root(jnp.square(query - objects).sum(axis=-1))


def closeness_to_all(query: Rows, table: Float[Array, "entities dim"], norm: Norm) -> Scores:
    """Return minus the distance of each query from every entity.

    In L2, -2 q.o + |q|^2 + |o|^2 is one matrix product.
    """
    if norm == "l1":
        return in_chunks(lambda rows: closeness(query[:, None], rows[None], norm), table, len(query))
    left = jnp.column_stack([-2 * query, jnp.square(query).sum(axis=1), jnp.ones(len(query))])
    right = jnp.column_stack([table, jnp.ones(len(table)), jnp.square(table).sum(axis=1)])
    # The terms nearly cancel for a close object, so TF32 or bfloat16 would lose the distances that matter.
    return -root(jnp.matmul(left, right.T, precision="highest"))


class DistanceModel(ScoringModel):
    """A model whose score is minus the distance of its query vector from the object's row: f = -||query - o||.

    Attributes:
        norm: `l2`, which scores all entities in one matrix product, or `l1`.
    """

    norm: Norm = "l2"

    wgan_defaults: ClassVar[Recipe] = dict(EXACT_GENERATOR, learning_rate=0.5)

    def match(self, query: Float[Array, "batch 1 dim"], objects: Candidates) -> Scores:
        return closeness(query, objects, self.norm)

    def score_all(self, subject: Rows, relation: Ids, time: Ids | Int[Array, ""]) -> Scores:
        query = self.query(subject, relation, jnp.broadcast_to(time, relation.shape))
        return closeness_to_all(query, self.entity_table(), self.norm)
