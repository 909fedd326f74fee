"""RE-GCN: Li, Jin, Li, Guan, Guo, Shen, Wang and Cheng, "Temporal Knowledge Graph Reasoning Based on Evolutional
Representation Learning", SIGIR 2021. Equation numbers are those of `docs/sequence-models.md`.

<https://arxiv.org/abs/2104.10353>
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.ops import segment_sum
from jaxtyping import Array, Float, PyTree

from tkg_jax._util.maths import relu_xavier, score_entities
from tkg_jax._util.settings import Count, CountOrZero, Dropout, Positive, Share, Weight
from tkg_jax.forecasting.baselines.graph_layers import SLOPE, ConvDecoder, GraphLayer
from tkg_jax.forecasting.baselines.layers import GRU, SequenceModel, SequenceSettings, by_blocks, unit
from tkg_jax.forecasting.forecaster import ALL, HELD_COPIES, Batch, Candidates, Loss
from tkg_jax.forecasting.history.qualifiers import NameParts, name_parts
from tkg_jax.forecasting.history.view import Asked, Shape, View
from tkg_jax.forecasting.history.window import Recent, Snapshots, Window
from tkg_jax.forecasting.sampling import Sample, sample_entities

States = Float[Array, "entities dim"]

_WORDS = "params.word"


@dataclass(frozen=True, kw_only=True)
class REGCNSettings(SequenceSettings):
    """The settings of RE-GCN."""

    epochs: Count = 8
    dim: Count = 96
    dropout: Dropout = 0.2
    learning_rate: Positive = 3e-3
    window: Count = 3
    """How many snapshots it reads."""
    layers: Count = 2
    """The number of graph layers."""
    filters: Count = 50
    """The number of convolution filters in each decoder."""
    candidates: CountOrZero = 0
    """A training step draws at least this many entities beside those of its snapshots. With 0 it takes all."""
    names: bool = True
    """Start each entity from the parts of its name, and keep it near them."""
    angle: Positive = 10.0
    """The degrees per snapshot that a state may turn away from its name's vector without a penalty."""
    angle_weight: Weight = 0.5
    """The weight in the loss of the penalty for turning further."""
    relation_share: Share = 0.3
    """The weight of predicting relations in the loss."""


class Evolved(NamedTuple):
    """RE-GCN's vectors after the window.

    Attributes:
        entities: `[entities, dim]`, T: the decoders' inputs and candidates.
        relations: `[relations, dim]`, Q.
        straying: `[entities]`, how far each state has turned from its name's vector, beyond the allowed angle.
    """

    entities: States
    relations: Float[Array, "relations dim"]
    straying: Float[Array, " entities"]


class REGCN(SequenceModel):
    """RE-GCN evolves all entities and relations through the last snapshots, and decodes them by a convolution.

    <https://arxiv.org/abs/2104.10353>
    """

    settings: REGCNSettings = REGCNSettings()

    by_data: ClassVar = {
        "icews18": {"window": 6},
        "wiki": {"window": 2, "names": False},
        "yago": {"window": 1, "layers": 1, "names": False},
        "gdelt": {"window": 1, "names": False},
    }

    def setup(self) -> None:
        settings, dim = self.settings, self.settings.dim
        if settings.names:
            self.word = self.param("word", nn.initializers.xavier_normal(in_axis=(0, 1)), (self.entities, 2, dim))
            self.word_blocks = self.param("word_blocks", relu_xavier, (3, 2 * dim))
        else:
            self.entity = self.param("entity", nn.initializers.normal(1), (self.entities, dim))
        self.relation = self.param("relation", nn.initializers.xavier_normal(), (self.relations, dim))
        self.relation_gru = GRU(dim, changing=2 * dim)
        self.layers = [GraphLayer(settings.dropout) for _ in range(settings.layers)]
        self.time_gate = nn.Dense(dim, kernel_init=relu_xavier)
        self.entity_decoder = ConvDecoder(settings.filters, settings.dropout, self.axis_name)
        self.relation_decoder = ConvDecoder(settings.filters, settings.dropout, self.axis_name)

    @classmethod
    def with_other_names(cls, old: PyTree, new: PyTree, old_names: Sequence[str], new_names: Sequence[str]) -> PyTree:
        """Move each name part's vector. It lies in the row of the first entity with that part, which may be another."""
        if _WORDS not in old.keys() & new.keys():
            return {}
        dim, slots = old[_WORDS].shape[-1], 2 * len(old_names)
        # Parsed together, a part that the old names have gets its old id.
        source = np.ravel(name_parts([*old_names, *new_names], "first").part)[slots:]
        words = np.array(new[_WORDS]).reshape(-1, dim)
        words[source < slots] = old[_WORDS].reshape(-1, dim)[source[source < slots]]
        return {_WORDS: words.reshape(-1, 2, dim)}

    def view(self) -> View:
        return Window(self.relations, self.settings.window)

    def encode(self, past: Recent) -> Evolved:
        first = unit(self._from_names(past.names) if self.settings.names else self.entity[past.ids])
        entities, relations, straying = first, self.relation, jnp.zeros(len(first))
        for snapshot, steps_taken in zip(past.snapshots.each(), jnp.cumsum(past.snapshots.exists), strict=True):
            later_entities, later_relations = self._evolve(entities, relations, snapshot)
            entities = jnp.where(snapshot.exists, later_entities, entities)
            relations = jnp.where(snapshot.exists, later_relations, relations)
            if self.settings.names:
                allowed = jnp.cos(jnp.radians(jnp.minimum(self.settings.angle * steps_taken, 180)))
                straying += snapshot.exists * nn.relu(allowed - jnp.sum(first * unit(entities), axis=1))  # (7)
        return Evolved(jnp.tanh(unit(entities)), relations, straying)

    def _from_names(self, names: NameParts) -> States:
        """Return each entity's first state from the parts of its name (equation 1). A name may have no qualifier."""
        head, qualifier = (self.word.reshape(-1, self.settings.dim)[ids] for ids in jnp.transpose(names.part))
        as_head, as_qualifier, as_whole = self.word_blocks
        of_both = (by_blocks(head, as_head) + by_blocks(qualifier, as_qualifier)) / 2
        is_qualified = jnp.asarray(names.is_qualified)[:, None]
        return nn.leaky_relu(jnp.where(is_qualified, of_both, by_blocks(head, as_whole)), SLOPE)

    def _evolve(
        self, entities: States, relations: Float[Array, "relations dim"], snapshot: Snapshots
    ) -> tuple[States, Float[Array, "relations dim"]]:
        """Return the entities' and the relations' vectors after one more snapshot."""
        forward = self.relations // 2
        members = entities[snapshot.entity][snapshot.source] * snapshot.member_weight[:, None]
        means = jnp.tile(segment_sum(members, snapshot.relation % forward, forward), (2, 1))
        relations = unit(self.relation_gru.step(jnp.hstack([self.relation, means]), relations))  # (2)
        aggregated = entities
        for layer in self.layers:
            aggregated = layer(aggregated, relations, snapshot)
        return self.next_states(entities, unit(aggregated)), relations

    def next_states(self, states: States, aggregated: States) -> States:
        """Return equation 4: a gated mixture of the states before a snapshot and the graph layers' output."""
        gate = nn.sigmoid(self.time_gate(states))
        return gate * aggregated + (1 - gate) * states

    def query(self, encoded: Evolved, asked: Asked, facts: Float[Array, " queries"] | None = None) -> Array:
        return self.entity_decoder(encoded.entities[asked.subject], encoded.relations[asked.relation], facts)

    def match(self, encoded: Evolved, query: Array, candidates: Candidates) -> Float[Array, "queries candidates"]:
        return score_entities(query, encoded.entities[candidates])  # (6)

    def loss(self, past: Recent, batch: Batch[Asked]) -> Loss:
        """Return the loss of equation 8. Each query is decoded once, however many facts answer it."""
        past, batch, log_weight = sample = sample_entities(self, past, batch, self.settings.candidates)
        encoded = self.encode(past)
        logits = self.match(encoded, self.query(encoded, batch.queries, batch.facts_per_query()), ALL)
        return self.whole_loss(batch.cross_entropy(logits + log_weight), encoded, sample)

    def whole_loss(
        self, of_entities: Float[Array, ""], encoded: Evolved, sample: Sample, common: Array | None = None
    ) -> Loss:
        """Add the relation loss and the angle penalty to the entity loss (equation 8), and log all three.

        `common` holds further input channels for the relations' decoder.
        """
        asked, row, answer, weight = sample.batch
        subject, relation = jnp.asarray(asked.subject)[row], jnp.asarray(asked.relation)[row]
        ends = encoded.entities[subject], encoded.entities[answer]
        logits = self.relation_decoder(*ends, jnp.asarray(weight), common=common) @ encoded.relations.T
        of_relations = Batch(None, jnp.arange(len(logits)), relation, weight).cross_entropy(logits)
        straying, share = encoded.straying @ jnp.exp(sample.log_weight), self.settings.relation_share
        loss = (1 - share) * of_entities + share * of_relations + self.settings.angle_weight * straying
        return loss, {"entity_loss": of_entities, "relation_loss": of_relations, "straying": straying}

    def held_floats(self, shape: Shape, rows: int) -> int:
        of_states = self.settings.window * (self.settings.layers + 1) * self.entities
        of_decoders = 2 * shape.queries * self.settings.filters
        return int(HELD_COPIES * self.settings.dim * (rows + of_states + of_decoders))

    def entity_vectors(self, encoded: Evolved) -> States:
        return encoded.entities

    def relation_vectors(self) -> Float[Array, "relations dim"]:
        return self.relation
