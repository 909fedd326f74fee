"""What the sequence models share: their settings and optimizer, and a few layers."""

import math
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from tkg_jax._util.errors import require
from tkg_jax._util.maths import relu_xavier, root, score_entities, uniform
from tkg_jax._util.settings import Count, Dropout, Positive, Weight
from tkg_jax.forecasting.forecaster import Candidates, Forecaster, ForecasterSettings
from tkg_jax.forecasting.history.episodes import Hop
from tkg_jax.training.optimizers import MAX_NORM, warm_cosine


@dataclass(frozen=True, kw_only=True)
class SequenceSettings(ForecasterSettings):
    """The settings of a `SequenceModel`."""

    epochs: Count = 4
    dropout: Dropout = 0.4
    learning_rate: Positive = 1e-2
    anneal: bool = True
    """Warm the learning rate up, and then lower it along a cosine. The authors keep it constant."""
    l2: Weight = 1e-5
    """The L2 weight decay: the weights times this number are added to their gradient."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.dim % 2 == 0, f"The setting dim must be even, not {self.dim}: weights come in 2 x 2 blocks.")


class SequenceModel(Forecaster):
    """A forecaster with the optimizer of RE-GCN and RE-NET."""

    settings: SequenceSettings = SequenceSettings()

    def optimizer(self, steps: Int[ArrayLike, ""]) -> optax.GradientTransformation:
        """Return gradient clipping followed by PyTorch's Adam with `weight_decay`."""
        peak = self.settings.learning_rate
        adam = optax.adam(warm_cosine(peak, steps) if self.settings.anneal else peak)
        return optax.chain(optax.clip_by_global_norm(MAX_NORM), optax.add_decayed_weights(self.settings.l2), adam)


def drop(module: nn.Module, values: Float[Array, "*n"], rate: float) -> Float[Array, "*n"]:
    """Apply dropout in training. Whether a value is dropped is decided by a hash of its position and the key.

    A hash fuses with the operations around it: on a CPU, `nn.Dropout` and its gradient take eight times as long.

    Args:
        module: the layer or model that it is called in, which has a dropout key only in training.
        values: an array of any shape.
        rate: the share to drop.
    """
    if not rate or not module.has_rng("dropout"):
        return values
    offset, mask = jax.random.key_data(module.make_rng("dropout"))[-2:]
    positions = jnp.arange(values.size, dtype=jnp.uint32).reshape(values.shape)
    draws = _murmur(_murmur(positions + offset) ^ mask)
    return jnp.where(draws >= jnp.uint32(int(rate * 2**32)), values / (1 - rate), 0)


def _murmur(bits: UInt32[Array, "*n"]) -> UInt32[Array, "*n"]:
    """Scramble bits with the finaliser of MurmurHash3. Each input bit flips each output bit half of the time."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def unit(rows: Float[Array, "*n dim"]) -> Float[Array, "*n dim"]:
    """Scale each row to length 1. A row of zeros stays zero, and has a finite gradient.

    Args:
        rows: vectors along the last axis.
    """
    return rows * (1 / root(jnp.sum(rows**2, axis=-1, keepdims=True)))


def by_blocks(rows: Float[Array, "*n dim"], blocks: Float[Array, "*#n 2*dim"]) -> Float[Array, "*n dim"]:
    """Multiply rows by a matrix of 2 x 2 blocks. Block i mixes the entries i and i + dim / 2."""
    first, second = jnp.split(rows, 2, axis=-1)
    a, b, c, d = jnp.split(blocks, 4, axis=-1)
    return jnp.concatenate([a * first + b * second, c * first + d * second], axis=-1)


class BlockLayer(nn.Module):
    """An R-GCN layer before its activation: the mean over edges (u, r, v) of W_r x_u, plus dropout(W_0 x_v)."""

    relations: int
    settings: SequenceSettings

    def setup(self) -> None:
        dim = self.settings.dim
        self.blocks = self.param("blocks", relu_xavier, (self.relations, 2 * dim))
        self.loop = self.param("loop", relu_xavier, (dim, dim))

    def __call__(self, rows: Float[Array, "sources dim"], hop: Hop) -> Float[Array, "targets dim"]:
        messages = by_blocks(rows[hop.source] * hop.weight[:, None], self.blocks[hop.relation])
        return jax.ops.segment_sum(messages, hop.target, len(hop.own)) + self.self_loop(rows[hop.own])

    def self_loop(self, rows: Float[Array, "nodes dim"]) -> Float[Array, "nodes dim"]:
        """Return the self-loop term, which is the whole output for a node without edges."""
        return drop(self, rows @ self.loop, self.settings.dropout)


class GRU(nn.Module):
    """PyTorch's GRU, on inputs [changing; steady]. The steady part is multiplied once, and not at each step.

    Attributes:
        dim: the width of the state.
        changing: the width of the inputs that differ from step to step.
        steady: the width of those that do not.
        keep_bias: added to the logit of the share of the state that is kept.
    """

    dim: int
    changing: int
    steady: int = 0
    keep_bias: float = 0

    def setup(self) -> None:
        init, gates = uniform(1 / math.sqrt(self.dim)), 3 * self.dim
        self.from_input = self.param("from_input", init, (self.changing + self.steady, gates))
        self.from_state = self.param("from_state", init, (self.dim, gates))
        self.bias = self.param("bias", init, (2, gates))

    def __call__(
        self,
        changing: Float[Array, "steps rows changing"],
        exists: Bool[Array, "steps #rows"],
        steady: Float[Array, "rows steady"] | None = None,
    ) -> Float[Array, "rows dim"]:
        """Return the last state, starting from zeros. Steps where `exists` is false are skipped."""
        inputs = changing @ self.from_input[: self.changing]
        if steady is not None:
            inputs += steady @ self.from_input[self.changing :]

        def step(state: Array, now: tuple[Array, Array]) -> tuple[Array, None]:
            projected, is_real = now
            return jnp.where(is_real[:, None], self._gated(projected, state), state), None

        return jax.lax.scan(step, jnp.zeros((changing.shape[1], self.dim)), (inputs, exists))[0]

    def step(self, inputs: Float[Array, "rows inputs"], state: Float[Array, "rows dim"]) -> Float[Array, "rows dim"]:
        """Return the state after one step."""
        return self._gated(inputs @ self.from_input, state)

    def _gated(
        self, projected: Float[Array, "rows 3*dim"], state: Float[Array, "rows dim"]
    ) -> Float[Array, "rows dim"]:
        input_reset, input_keep, input_new = jnp.split(projected + self.bias[0], 3, axis=1)
        state_reset, state_keep, state_new = jnp.split(state @ self.from_state + self.bias[1], 3, axis=1)
        reset = nn.sigmoid(input_reset + state_reset)
        keep = nn.sigmoid(input_keep + state_keep + self.keep_bias)
        return keep * state + (1 - keep) * jnp.tanh(input_new + reset * state_new)


class Classifier(nn.Module):
    """A linear layer with a row per class, initialised as PyTorch's."""

    classes: int

    @nn.compact
    def __call__(
        self, inputs: Float[Array, "rows features"], candidates: Candidates
    ) -> Float[Array, "rows candidates"]:
        init = uniform(1 / math.sqrt(inputs.shape[1]))
        weight = self.param("weight", init, (self.classes, inputs.shape[1]))
        return score_entities(inputs, weight[candidates]) + self.param("bias", init, (self.classes,))[candidates]


class MLPDecoded(SequenceModel):
    """RE-NET's decoder, which CyGNet's paper calls "+MLP": linear(dropout([E_s; the subject's state; e_r]))."""

    def setup(self) -> None:
        self.entity = self.param("entity", relu_xavier, (self.entities, self.settings.dim))
        self.relation = self.param("relation", relu_xavier, (self.relations, self.settings.dim))
        self.decoder = Classifier(self.entities)

    def decoder_input(
        self, subject: Int[Array, " queries"], state: Float[Array, "queries dim"], relation: Int[Array, " queries"]
    ) -> Float[Array, "queries 3*dim"]:
        """Return the decoder's input: the subject's embedding, its state and the relation's embedding, with dropout."""
        return drop(self, jnp.hstack([self.entity[subject], state, self.relation[relation]]), self.settings.dropout)

    def match(
        self, encoded: object, query: Float[Array, "queries 3*dim"], candidates: Candidates
    ) -> Float[Array, "queries candidates"]:
        return self.decoder(query, candidates)

    def entity_vectors(self, encoded: object) -> Float[Array, "entities dim"]:
        return self.entity

    def relation_vectors(self) -> Float[Array, "relations dim"]:
        return self.relation
