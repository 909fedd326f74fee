"""CEN: Li, Guan, Jin, Peng, Lyu, Zhu, Bai, Li, Guo and Cheng, "Complex Evolutional Pattern Learning for Temporal
Knowledge Graph Reasoning", ACL 2022. Equation numbers are those of `docs/sequence-models.md`.

All that it imports is also public, in `tkg_jax.history`, `tkg_jax.layers`, `tkg_jax.models` or `tkg_jax.steps`.

<https://arxiv.org/abs/2203.07782>
"""

from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from tkg_jax._util.maths import as_pytorch, relu_xavier, score_entities
from tkg_jax._util.settings import Count, CountOrZero, Dropout, Positive
from tkg_jax.forecasting.baselines.graph_layers import ConvDecoder, GraphLayer
from tkg_jax.forecasting.baselines.layers import SequenceModel, SequenceSettings, unit
from tkg_jax.forecasting.forecaster import HELD_COPIES, Batch, Candidates, Loss
from tkg_jax.forecasting.history.view import Asked, Rows
from tkg_jax.forecasting.history.window import Recent, Window
from tkg_jax.forecasting.sampling import sample_entities

States = Float[Array, "entities lengths dim"]
"""Each entity's state for each length of history: after the last snapshot alone, after the last two, and so on."""
Logits = Float[Array, "queries entities"]

_GATE_BIAS = -1.0
"""The gate's initial bias. A snapshot then replaces only a quarter of a state, so a long history does not erase it."""


@dataclass(frozen=True, kw_only=True)
class CENSettings(SequenceSettings):
    epochs: Count = 6
    dim: Count = 96
    dropout: Dropout = 0.1
    learning_rate: Positive = 3e-3
    window: Count = 3
    """The longest history, in snapshots. Each length up to it has a decoder."""
    layers: Count = 2
    filters: Count = 16
    candidates: CountOrZero = 0
    """A training step draws at least this many entities beside those of its snapshots. With 0 it takes all."""


class CEN(SequenceModel):
    """One encoder reads histories of each length. Each length has a decoder, and their probabilities are averaged."""

    settings: CENSettings = CENSettings()

    def setup(self) -> None:
        settings, dim = self.settings, self.settings.dim
        self.entity = self.param("entity", nn.initializers.xavier_normal(), (self.entities, dim))
        self.relation = self.param("relation", nn.initializers.xavier_normal(), (self.relations, dim))
        self.layers = [GraphLayer(settings.dropout) for _ in range(settings.layers)]
        self.time_gate = nn.Dense(dim, kernel_init=relu_xavier, bias_init=nn.initializers.constant(_GATE_BIAS))
        self.decoders = [
            ConvDecoder(settings.filters, settings.dropout, self.axis_name) for _ in range(settings.window)
        ]
        self.linear = self.param("linear", as_pytorch, (dim, settings.filters * dim))

    def view(self) -> Window:
        return Window(self.relations, self.settings.window)

    def encode(self, past: Recent) -> States:
        """Return the states for all lengths in one pass.

        A new history begins at each snapshot, and joins the others.
        """
        first = unit(self.entity[past.ids])[:, None]
        states = first[:, :0]
        for snapshot in past.snapshots.each():
            aggregated = states = jnp.concatenate([first, states], axis=1)
            for layer in self.layers:
                aggregated = layer(aggregated, self.relation, snapshot)
            gate = nn.sigmoid(self.time_gate(states))
            states = jnp.where(snapshot.exists, unit(gate * unit(aggregated) + (1 - gate) * states), states)  # (21)
        return jnp.tanh(states)

    def by_length(self, encoded: States, asked: Asked, facts: Float[Array, " queries"] | None = None) -> list[Logits]:
        """Return the logits of each length's decoder (equation 22)."""
        relation = self.relation[asked.relation]
        return [
            score_entities(decoder(entities[asked.subject], relation, facts, linear=self.linear), entities)
            for decoder, entities in zip(self.decoders, jnp.unstack(encoded, axis=1), strict=True)
        ]

    def query(self, encoded: States, asked: Asked) -> Logits:
        """Return the scores of all entities (equation 23), since each length's softmax needs them all."""
        return nn.logsumexp(jnp.stack([self.log_softmax(logits) for logits in self.by_length(encoded, asked)]), axis=0)

    def match(self, encoded: States, query: Logits, candidates: Candidates) -> Float[Array, "queries candidates"]:
        return query[:, candidates]

    def loss(self, past: Recent, batch: Batch[Asked]) -> Loss:
        past, batch, log_weight = sample_entities(self, past, batch, self.settings.candidates)
        by_length = self.by_length(self.encode(past), batch.queries, batch.facts_per_query())
        losses = jnp.stack([batch.cross_entropy(logits + log_weight) for logits in by_length])
        return losses.mean(), {f"loss_of_length_{length}": loss for length, loss in enumerate(losses, 1)}

    def held_floats(self, shape: Rows, rows: int) -> int:
        lengths = self.settings.window
        of_states = lengths * (lengths + 1) // 2 * (self.settings.layers + 1) * self.entities
        of_decoders = lengths * shape.queries * self.settings.filters
        of_logits = lengths * shape.queries * self.entities
        return HELD_COPIES * self.settings.dim * (lengths * rows + of_states + of_decoders) + of_logits

    def entity_vectors(self, encoded: States) -> Float[Array, "entities dim"]:
        return encoded[:, -1]

    def relation_vectors(self) -> Float[Array, "relations dim"]:
        return self.relation
