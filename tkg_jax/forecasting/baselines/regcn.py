"""RE-GCN: Li, Jin, Li, Guan, Guo, Shen, Wang and Cheng, "Temporal Knowledge Graph Reasoning Based on Evolutional
Representation Learning", SIGIR 2021. Equation numbers are those of `docs/sequence-models.md`.

<https://arxiv.org/abs/2104.10353>
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ops import segment_sum
from jaxtyping import Array, Float

from tkg_jax._util.maths import against, as_pytorch, relu_xavier
from tkg_jax._util.settings import Count, Dropout, Positive, Share, Weight
from tkg_jax.forecasting.baselines.layers import GRU, SequenceModel, SequenceSettings, by_blocks, drop, unit
from tkg_jax.forecasting.forecaster import ALL, HELD_COPIES, Batch, Candidates
from tkg_jax.forecasting.history.qualifiers import NameParts
from tkg_jax.forecasting.history.view import Asked, Rows
from tkg_jax.forecasting.history.window import Recent, Snapshots, Window

SLOPE = 11 / 48
"""Of the leaky ReLU: the mean of the random slopes that the authors' RReLU never draws."""
DEGREES_PER_SNAPSHOT = 10
"""How far a state may turn from its name's vector for free."""

_KERNEL_WIDTH = 3
_AUTHORS_DIM = 200
_MOMENTUM, _EPSILON = 0.9, 1e-5
"""Of PyTorch's batch norm."""


@dataclass(frozen=True, kw_only=True)
class REGCNSettings(SequenceSettings):
    epochs: Count = 8
    dim: Count = 96
    dropout: Dropout = 0.2
    learning_rate: Positive = 3e-3
    window: Count = 3
    layers: Count = 2
    filters: Count = 50
    names: bool = True
    """Start each entity from the parts of its name, and keep it near them."""
    angle_weight: Weight = 0.5
    relation_share: Share = 0.3
    """The weight of predicting relations in the loss."""


class Evolved(NamedTuple):
    entities: Float[Array, "entities dim"]
    """T, the decoders' inputs and candidates."""
    relations: Float[Array, "relations dim"]
    straying: Float[Array, ""]
    """How far the states have turned from the names' vectors, beyond what is free."""


class REGCN(SequenceModel):
    settings: REGCNSettings = REGCNSettings()

    by_data: ClassVar = {
        "icews18": {"window": 6},
        "wiki": {"window": 2, "names": False},
        "yago": {"window": 1, "layers": 1, "names": False},
        "gdelt": {"window": 1, "names": False},
    }

    def setup(self) -> None:
        dim, xavier_normal = self.settings.dim, nn.initializers.xavier_normal()
        if self.settings.names:
            self.word = self.param("word", nn.initializers.xavier_normal(in_axis=(0, 1)), (self.entities, 2, dim))
            self.word_blocks = self.param("word_blocks", relu_xavier, (3, 2 * dim))
        else:
            self.entity = self.param("entity", nn.initializers.normal(1), (self.entities, dim))
        self.relation = self.param("relation", xavier_normal, (self.relations, dim))
        self.relation_gru = GRU(dim, changing=2 * dim)
        self.layers = [GraphLayer(self.settings) for _ in range(self.settings.layers)]
        self.time_gate = nn.Dense(dim, kernel_init=relu_xavier)
        self.entity_decoder = ConvDecoder(self.settings)
        self.relation_decoder = ConvDecoder(self.settings)

    def view(self) -> Window:
        return Window(self.relations, self.settings.window)

    def encode(self, past: Recent) -> Evolved:
        first = unit(self._from_names(past.names) if self.settings.names else self.entity)
        entities, relations, straying = first, self.relation, jnp.zeros(())
        steps_taken = jnp.cumsum(past.snapshots.exists)
        for number in range(self.settings.window):
            snapshot = jax.tree.map(lambda window, at=number: window[at], past.snapshots)
            later_entities, later_relations = self._evolve(entities, relations, snapshot)
            entities = jnp.where(snapshot.exists, later_entities, entities)
            relations = jnp.where(snapshot.exists, later_relations, relations)
            if self.settings.names:
                free = jnp.cos(jnp.radians(DEGREES_PER_SNAPSHOT * steps_taken[number]))
                excess = nn.relu(free - jnp.sum(first * unit(entities), axis=1))  # (7)
                straying += jnp.where(snapshot.exists, excess.sum(), 0)
        return Evolved(jnp.tanh(unit(entities)), relations, straying)

    def _from_names(self, names: NameParts) -> Float[Array, "entities dim"]:
        """Equation 1. A name without a qualifier has itself as its head."""
        head, qualifier = (self.word.reshape(-1, self.settings.dim)[ids] for ids in jnp.transpose(names.part))
        as_head, as_qualifier, as_whole = self.word_blocks
        of_both = (by_blocks(head, as_head) + by_blocks(qualifier, as_qualifier)) / 2
        is_qualified = jnp.asarray(names.is_qualified)[:, None]
        return nn.leaky_relu(jnp.where(is_qualified, of_both, by_blocks(head, as_whole)), SLOPE)

    def _evolve(
        self, entities: Float[Array, "entities dim"], relations: Float[Array, "relations dim"], snapshot: Snapshots
    ) -> tuple[Float[Array, "entities dim"], Float[Array, "relations dim"]]:
        forward = self.relations // 2
        members = entities[snapshot.entity][snapshot.source] * snapshot.member_weight[:, None]
        means = jnp.tile(segment_sum(members, snapshot.relation % forward, forward), (2, 1))
        relations = unit(self.relation_gru.step(jnp.hstack([self.relation, means]), relations))  # (2)
        heard = entities
        for layer in self.layers:
            heard = layer(heard, relations, snapshot)
        gate = nn.sigmoid(self.time_gate(entities))
        return gate * unit(heard) + (1 - gate) * entities, relations  # (4)

    def query(
        self, encoded: Evolved, asked: Asked, facts: Float[Array, " queries"] | None = None
    ) -> Float[Array, "queries dim"]:
        return self.entity_decoder(encoded.entities[asked.subject], encoded.relations[asked.relation], facts)

    def match(
        self, encoded: Evolved, query: Float[Array, "queries dim"], candidates: Candidates
    ) -> Float[Array, "queries candidates"]:
        return against(query, encoded.entities[candidates])  # (6)

    def loss(self, past: Recent, batch: Batch) -> Float[Array, ""]:
        """Equation 8. A query is decoded once, however many facts answer it."""
        encoded, asked, weight = self.encode(past), batch.queries, jnp.asarray(batch.weight)
        facts = segment_sum(weight, batch.row, len(asked.subject))
        of_entities = batch.cross_entropy(self.match(encoded, self.query(encoded, asked, facts), ALL))

        subject, relation = jnp.asarray(asked.subject)[batch.row], jnp.asarray(asked.relation)[batch.row]
        pair = self.relation_decoder(encoded.entities[subject], encoded.entities[batch.answer], weight)
        of_relations = Batch(None, jnp.arange(len(weight)), relation, weight).cross_entropy(pair @ encoded.relations.T)

        share = self.settings.relation_share
        return (1 - share) * of_entities + share * of_relations + self.settings.angle_weight * encoded.straying

    def held_floats(self, shape: Rows, rows: int) -> int:
        of_states = self.settings.window * (self.settings.layers + 1) * self.entities
        of_decoders = 2 * shape.queries * self.settings.filters
        return HELD_COPIES * self.settings.dim * (rows + of_states + of_decoders)

    def entity_vectors(self, encoded: Evolved) -> Float[Array, "entities dim"]:
        return encoded.entities

    def relation_vectors(self) -> Float[Array, "relations dim"]:
        return self.relation


class GraphLayer(nn.Module):
    """Equation 3. Messages are averaged before they are multiplied, and only for entities that have some."""

    settings: REGCNSettings

    @nn.compact
    def __call__(
        self, entities: Float[Array, "entities dim"], relations: Float[Array, "relations dim"], snapshot: Snapshots
    ) -> Float[Array, "entities dim"]:
        shape = self.settings.dim, self.settings.dim
        from_edges, loop, idle_loop = (self.param(name, relu_xavier, shape) for name in ("edges", "loop", "idle_loop"))
        active = entities[snapshot.entity]
        messages = (active[snapshot.source] + relations[snapshot.relation]) * snapshot.weight[:, None]
        of_active = segment_sum(messages, snapshot.target, len(active)) @ from_edges + active @ loop
        of_all = (entities @ idle_loop).at[snapshot.entity].set(of_active, mode="drop")
        return drop(self, nn.leaky_relu(of_all, SLOPE), self.settings.dropout)


class ConvDecoder(nn.Module):
    """Equation 5, ConvTransE. In training, `facts` says how many facts each row stands for.

    Inside, the rows are the last axis, so that no product or gradient has to transpose the large feature maps.
    """

    settings: REGCNSettings

    def setup(self) -> None:
        dim, filters = self.settings.dim, self.settings.filters
        self.input_norm = BatchNorm()
        self.map_norm = BatchNorm()
        # Candidates have a length of about 1, so a narrower query must start larger to give logits of the same size.
        self.output_norm = BatchNorm(first_scale=math.sqrt(_AUTHORS_DIM / dim))
        # Neither layer has a bias, which the batch norm after it would remove.
        self.kernel = self.param("kernel", as_pytorch, (filters, 2 * _KERNEL_WIDTH))
        self.linear = self.param("linear", as_pytorch, (dim, filters * dim))

    def __call__(
        self, first: Float[Array, "rows dim"], second: Float[Array, "rows dim"], facts: Float[Array, " rows"] | None
    ) -> Float[Array, "rows dim"]:
        dim, rate = self.settings.dim, self.settings.dropout
        channels = drop(self, self.input_norm(jnp.stack([first.T, second.T]), facts), rate)
        padded = jnp.pad(channels, ((0, 0), (_KERNEL_WIDTH // 2,) * 2, (0, 0)))
        patches = jnp.concatenate([padded[:, shift : shift + dim] for shift in range(_KERNEL_WIDTH)])
        maps = drop(self, nn.relu(self.map_norm(patches, facts, self.kernel)), rate)
        hidden = drop(self, self.linear @ maps.reshape(-1, len(first)), rate)
        return nn.relu(self.output_norm(hidden[:, None], facts))[:, 0].T


class BatchNorm(nn.Module):
    """Batch norm in which a row counts once for each of its facts, and padding not at all.

    Without `facts` it uses its running statistics, so a score does not depend on the other queries.
    """

    first_scale: float = 1

    @nn.compact
    def __call__(
        self,
        values: Float[Array, "inputs places rows"],
        facts: Float[Array, " rows"] | None,
        kernel: Float[Array, "features inputs"] | None = None,
    ) -> Float[Array, "features places rows"]:
        """Normalise `kernel @ values`. Its statistics follow from those of the values, which are far fewer."""
        inputs, places, rows = values.shape
        kernel = jnp.eye(inputs) if kernel is None else kernel
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, len(kernel))
        running_variance = self.variable("batch_stats", "var", jnp.ones, len(kernel))
        columns = values.reshape(inputs, -1)
        mean, variance = running_mean.value, running_variance.value
        if facts is not None:
            shares = jnp.tile(facts / (places * facts.sum()), places)
            centre = columns @ shares
            deviations = columns - centre[:, None]
            covariance = (deviations * shares) @ deviations.T
            mean = kernel @ centre
            variance = jnp.sum((kernel @ covariance) * kernel, axis=1)
            if not self.is_initializing():
                running_mean.value = _MOMENTUM * running_mean.value + (1 - _MOMENTUM) * mean
                running_variance.value = _MOMENTUM * running_variance.value + (1 - _MOMENTUM) * variance
        scale = self.param("scale", nn.initializers.constant(self.first_scale), len(kernel))
        gain = scale * jax.lax.rsqrt(variance + _EPSILON)
        shift = self.param("bias", nn.initializers.zeros, len(kernel)) - gain * mean
        return ((gain[:, None] * kernel) @ columns + shift[:, None]).reshape(-1, places, rows)
