"""RE-NET without its global model: Jin, Qu, Jin and Ren, "Recurrent Event Network: Autoregressive Structure Inference
over Temporal Knowledge Graphs", EMNLP 2020. Equation numbers are those of `docs/sequence-models.md`.

<https://arxiv.org/abs/1904.05530>
"""

from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from tkg_jax._util.settings import Count, Weight
from tkg_jax.forecasting.baselines.layers import GRU, BlockLayer, Classifier, MLPDecoded, SequenceSettings, drop
from tkg_jax.forecasting.forecaster import ALL, Batch
from tkg_jax.forecasting.history.episodes import Episodes, OwnPast


@dataclass(frozen=True, kw_only=True)
class RENetSettings(SequenceSettings):
    window: Count = 10
    """How many of the subject's own latest snapshots it reads."""
    relation_weight: Weight = 0.1
    """The weight of predicting the relation in the loss."""


class RENet(MLPDecoded):
    settings: RENetSettings = RENetSettings()

    def setup(self) -> None:
        super().setup()
        dim = self.settings.dim
        self.first_layer = BlockLayer(self.relations, self.settings)
        self.second_layer = BlockLayer(self.relations, self.settings)
        self.entity_gru = GRU(dim, changing=dim, steady=2 * dim)
        self.relation_gru = GRU(dim, changing=dim, steady=dim)
        self.relation_decoder = Classifier(self.relations // 2)

    def view(self) -> Episodes:
        return Episodes(self.relations, self.settings.window)

    def encode(self, past: None) -> None:
        """Return nothing, since each subject has its own snapshots and the queries share no encoding."""

    def query(self, encoded: None, asked: OwnPast) -> Float[Array, "queries 3*dim"]:
        return self._query(self._neighbourhoods(asked), asked)

    def _neighbourhoods(self, asked: OwnPast) -> Float[Array, "length queries dim"]:
        """Return the subject's R-GCN state in each of its snapshots (equation 9)."""
        neighbours = nn.relu(self.first_layer(self.entity, asked.outer))
        return self.second_layer(neighbours, asked.inner)[asked.centre.T]

    def _query(self, sequence: Float[Array, "length queries dim"], asked: OwnPast) -> Float[Array, "queries 3*dim"]:
        steady = jnp.hstack([self.entity[asked.subject], self.relation[asked.relation]])
        state = self.entity_gru(self._drop(sequence), asked.exists.T, self._drop(steady))  # (10)
        return self.decoder_input(asked.subject, state, asked.relation)

    def loss(self, past: None, batch: Batch[OwnPast]) -> Float[Array, ""]:
        asked, sequence = batch.queries, self._neighbourhoods(batch.queries)
        of_entities = batch.cross_entropy(self.match(None, self._query(sequence, asked), ALL))

        subject = self.entity[asked.subject]
        state = self.relation_gru(self._drop(sequence), asked.exists.T, self._drop(subject))  # (11)
        logits = self.relation_decoder(self._drop(jnp.hstack([subject, state])), ALL)
        relation = asked.relation[batch.row] % (self.relations // 2)
        return of_entities + self.settings.relation_weight * batch._replace(answer=relation).cross_entropy(logits)

    def _drop(self, values: Float[Array, "*n"]) -> Float[Array, "*n"]:
        return drop(self, values, self.settings.dropout)
