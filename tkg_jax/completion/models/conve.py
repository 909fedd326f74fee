"""ConvE: Dettmers, Minervini, Stenetorp and Riedel, "Convolutional 2D Knowledge Graph Embeddings", 2018.
https://arxiv.org/abs/1707.01476

f = relu(W vec(relu(conv([s; r])))) . o + b_o, with batch normalisation.
An entity's row holds its embedding and its bias b.
"""

import math
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp

from tkg_jax._util.errors import require
from tkg_jax._util.maths import xavier
from tkg_jax._util.settings import Count
from tkg_jax.completion.models.batch_norm import BatchNorm
from tkg_jax.completion.scoring import Ids, ProductModel, Recipe, Rows


class ConvE(ProductModel):
    filters: Count = 32

    reads_time: ClassVar[bool] = False
    defaults: ClassVar[Recipe] = dict(epochs=20, dropout=0.2, optimizer="adam", learning_rate=0.003)

    def setup(self) -> None:
        self.height = max(h for h in range(1, math.isqrt(self.dim) + 1) if self.dim % h == 0)
        require(
            self.height > 1 and self.dim > 4,
            f"ConvE reshapes an embedding into an image of at least 2 by 3, which a dim of {self.dim} does not allow. "
            f"Use an even --dim of 6 or more.",
        )
        self.entity = self.param("entity", xavier, (self.sizes.entities, self.dim + 1))
        self.relation = self.param("relation", xavier, (2 * self.sizes.relations, self.dim))
        self.image_norm, self.map_norm, self.hidden_norm = BatchNorm(), BatchNorm(), BatchNorm()
        self.convolve = nn.Conv(self.filters, (3, 3), padding="VALID", use_bias=False)
        self.project = nn.Dense(self.dim, use_bias=False)

    def query(self, subject: Rows, relation: Ids, time: Ids) -> Rows:
        image = jnp.hstack([subject[:, :-1], self.relation[relation]]).reshape(len(subject), 2 * self.height, -1, 1)
        batch = self.whole_batch(len(subject))
        maps = nn.relu(self.map_norm(self.convolve(self.drop(self.image_norm(image, batch))), batch))
        maps *= self.drop(jnp.ones((len(maps), 1, 1, self.filters)))  # Drops whole feature maps.
        hidden = nn.relu(self.hidden_norm(self.drop(self.project(maps.reshape(len(maps), -1))), batch))
        return jnp.hstack([hidden, jnp.ones((len(hidden), 1))])
