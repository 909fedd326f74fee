"""R-GCN: Schlichtkrull, Kipf, Bloem, van den Berg, Titov and Welling, "Modeling Relational Data with Graph
Convolutional Networks", 2018. Its decoder is DistMult.
https://arxiv.org/abs/1703.06103

h'_i = W_0 h_i + mean over the edges (j, r, i) of W_r h_j, where W_r = sum over b of a_rb V_b
"""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax.ops import segment_sum
from jaxtyping import Array, Float, Int

from tkg_jax._util.maths import xavier
from tkg_jax._util.settings import Count
from tkg_jax.completion.scoring import Ids, ProductModel, Recipe, Rows


class RelationalLayer(nn.Module):
    """One R-GCN layer, in which each relation's matrix is a mixture of a few shared bases."""

    relations: int
    bases: int

    @nn.compact
    def __call__(
        self, nodes: Float[Array, "entities dim"], edges: Int[Array, "edges 3"], weight: Float[Array, " edges"]
    ) -> Float[Array, "entities dim"]:
        (source, relation, target), (size, dim) = edges.T, nodes.shape
        mixing = self.param("mixing", nn.initializers.normal(1.0), (self.relations, self.bases))[relation]
        # Summing the messages first costs one matrix product per entity, instead of one per edge.
        summed = [segment_sum((weight * share)[:, None] * nodes[source], target, size) for share in mixing.T]
        return jnp.hstack([nodes, *summed]) @ self.param("weight", xavier, ((1 + self.bases) * dim, dim))


class RGCN(ProductModel):
    layers: Count = 1
    """The number of graph layers."""
    bases: Count = 2
    """The number of shared matrices from which each relation's matrix is mixed."""

    reads_time: ClassVar[bool] = False
    reads_graph: ClassVar[bool] = True
    defaults: ClassVar[Recipe] = dict(epochs=20, batch_size=4096, dropout=0.4, optimizer="adam", learning_rate=0.01)

    def setup(self) -> None:
        edges, size = jnp.asarray(self.sizes.edges), self.sizes.entities
        weight = self.drop(1 / jnp.bincount(edges[:, 2], length=size)[edges[:, 2]])
        nodes = self.param("entity", nn.initializers.normal(0.1), (size, self.dim))
        for number in range(self.layers):
            layer = RelationalLayer(2 * self.sizes.relations, self.bases, name=f"layer_{number}")
            nodes = layer(nn.relu(nodes) if number else nodes, edges, weight)
        self.entity = nodes
        self.relation = self.param("relation", nn.initializers.normal(1.0), (self.sizes.relations, self.dim))

    def query(self, subject: Rows, relation: Ids, time: Ids) -> Rows:
        return self.drop(subject * self.relation[self.direction(relation)[0]])
