"""What a generator of negatives offers and what it is given, and the paper's generator."""

import math
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from tkg_jax._util.errors import require
from tkg_jax._util.maths import score_entities
from tkg_jax._util.settings import is_zero
from tkg_jax.completion.samplers import Keys
from tkg_jax.completion.scoring import Ids, Recipe, ScoringModel
from tkg_jax.completion.wgan.known import Answers
from tkg_jax.data.graph import MAX_IDS

Entities = Int[Array, "#batch count"]
"""Some entities for each query, or one row of them for all queries."""
LogProbabilities = Float[Array, "batch count"]

MASKED = -1e4
"""This is added to the logit of a forbidden entity. It is finite, so that its probability times its log is 0."""
_PADDING_LOGIT = 100 * MASKED
"""The logit of a column that is only padding. It is below `MASKED`, so it is not drawn even if all are masked."""
_INPUT_LENGTH = 8.0
"""The L2 norm of a standardised generator's input. With less, it learns more slowly than the critic."""


@struct.dataclass
class CandidateSample:
    """A sample of the entities, to draw negatives among: one from each run of `stride` ids."""

    entities: Int[Array, "1 candidates"]
    """The sampled ids. If the last run is short, the last may be beyond every entity's id."""
    stride: int = struct.field(pytree_node=False)

    @classmethod
    def draw(cls, key: Key[Array, ""], entities: int, most: int) -> Self:
        """Sample at most `most` of the entities, or take all of them if `most` is 0."""
        if not 0 < most < entities:
            return cls.of_all(entities)
        stride = math.ceil(entities / most)
        first = jnp.arange(0, entities, stride)
        return cls((first + jax.random.randint(key, first.shape, 0, stride))[None], stride)

    @classmethod
    def of_all(cls, entities: int) -> Self:
        return cls(jnp.arange(entities)[None], 1)

    def column_of(self, entities: Int[Array, "*n"]) -> Int[Array, "*n"]:
        """Return each entity's position in the sample, or an index out of range if it is not in the sample."""
        column = entities // self.stride
        return jnp.where(self.entities[0, column] == entities, column, MAX_IDS)

    def take(self, state: PyTree, tables: tuple[str, ...]) -> PyTree:
        """Return the state with the named tables, of the parameters or the optimizer, cut down to the sample's rows."""

        def rows(path: jax.tree_util.KeyPath, leaf: Array) -> Array:
            return leaf.at[self.entities[0]].get(mode="fill", fill_value=0) if _is_among(path, tables) else leaf

        return state if self.stride == 1 else jax.tree.map_with_path(rows, state)

    def put(self, state: PyTree, updated: PyTree, tables: tuple[str, ...]) -> PyTree:
        """Return `updated` with the rows of its named tables written back into the whole tables of `state`."""

        def write(path: jax.tree_util.KeyPath, old: Array, new: Array) -> Array:
            return old.at[self.entities[0]].set(new, mode="drop") if _is_among(path, tables) else new

        # Without the barrier, XLA copies a whole table so that one update can still read it after the other.
        return (
            updated
            if self.stride == 1
            else jax.tree.map_with_path(write, *jax.lax.optimization_barrier((state, updated)))
        )


def _is_among(path: jax.tree_util.KeyPath, tables: tuple[str, ...]) -> bool:
    return any(path[-2:] == (jax.tree_util.DictKey("params"), jax.tree_util.DictKey(name)) for name in tables)


class GeneratorBatch(NamedTuple):
    """The queries that a generator proposes negatives for, and all else that it may read."""

    subject: Ids
    relation: Ids
    time: Ids
    critic: ScoringModel
    """The scoring model, bound to its current weights. No gradient reaches them."""
    forbidden: Answers
    """The known answers that the setting `mask` rules out."""
    candidates: CandidateSample
    """All entities, unless the generator has `candidate_tables`."""
    keys: Keys
    """A key per query that `sample` and `log_prob` share, for a distribution that is itself random."""
    is_relative: bool = False
    """Whether the caller only compares a query's entities with each other, so `log_prob` may skip its normaliser."""

    @classmethod
    def of(cls, subject: Ids, relation: Ids, time: Ids, critic: ScoringModel, keys: Keys) -> Self:
        """Return a batch for which every entity is a candidate, and none is forbidden."""
        nothing = jnp.zeros((len(subject), 0), int)
        return cls(subject, relation, time, critic, nothing, CandidateSample.of_all(critic.sizes.entities), keys)

    def allows(self, entities: Entities) -> Bool[Array, "batch count"]:
        """Return whether each entity exists, and may be proposed for its query."""
        is_forbidden = (entities[:, :, None] == self.forbidden[:, None]).any(axis=2)
        return ~is_forbidden & (entities >= 0) & (entities < self.critic.sizes.entities)

    def masked(self, logits: Float[Array, "batch columns"]) -> Float[Array, "batch columns"]:
        """Lower the logits of the forbidden among all candidates. For that many, this is quicker than `allows`."""
        if not self.forbidden.size:
            return logits
        columns = self.candidates.column_of(self.forbidden)
        return logits.at[jnp.arange(len(logits))[:, None], columns].add(MASKED, mode="drop")


class GeneratorModel(nn.Module):
    """The base class of generators: a distribution over the entities for each query.

    A subclass defines `sample` and `log_prob`. The critic trains on the samples, and the generator learns only through
    `log_prob`. `tkg_jax.testing.check_generator` checks that the two agree.
    """

    defaults: ClassVar[Recipe] = {}
    """The generator's changes to the recipe."""
    candidate_tables: ClassVar[tuple[str, ...]] = ()
    """The names of those of its own parameters that have a row for each of `batch.candidates`.

    They are saved with a row per entity. Under the setting `generator_candidates`, a round binds and updates only the
    rows of a sample, so that its cost does not grow with the entities.
    """

    @classmethod
    def from_settings(cls, critic: ScoringModel, settings: Any) -> Self:
        """Return the generator for this critic and these `CompletionSettings`. By default, it reads neither."""
        return cls()

    def sample(self, batch: GeneratorBatch, keys: Keys, count: int) -> Int[Array, "batch count"]:
        """Draw `count` entities for each query, with replacement, given a key per query."""
        raise NotImplementedError

    def log_prob(self, batch: GeneratorBatch, entities: Entities) -> LogProbabilities:
        """Return the log of the probability with which `sample` draws each of these entities for its query.

        If that depends on `batch.keys`, the probability need only be right on average over them. A generator that
        avoids forbidden entities gives each of them the value that it would have on the scale of the others.
        """
        raise NotImplementedError


def require_generator(generator: Any, name: str) -> None:
    """Refuse what is no subclass of `GeneratorModel`, or lacks one of its two methods."""
    require(
        isinstance(generator, type) and issubclass(generator, GeneratorModel),
        f"What was given for {name!r} is no generator's class. Give a subclass of GeneratorModel.",
    )
    missing = [part for part in ("sample", "log_prob") if not any(part in vars(base) for base in _own_bases(generator))]
    require(not missing, f"{generator.__name__} lacks {' and '.join(missing)}. A generator needs sample and log_prob.")


def _own_bases(generator: type) -> list[type]:
    return [base for base in generator.__mro__ if base not in GeneratorModel.__mro__]


def checked_sample(generator: GeneratorModel, batch: GeneratorBatch, keys: Keys, count: int) -> Entities:
    """Return the samples of a bound generator, refusing a wrong shape or type."""
    drawn, shape = jnp.asarray(generator.sample(batch, keys, count)), (len(batch.subject), count)
    require(
        drawn.shape == shape and jnp.issubdtype(drawn.dtype, jnp.integer),
        f"{type(generator).__name__}.sample must return whole numbers of shape [batch, count], here {shape}, "
        f"not {drawn.dtype} {drawn.shape}.",
    )
    return drawn


def checked_log_prob(generator: GeneratorModel, batch: GeneratorBatch, entities: Entities) -> LogProbabilities:
    """Return the log probabilities of a bound generator, refusing a wrong shape."""
    values, shape = jnp.asarray(generator.log_prob(batch, entities)), (len(batch.subject), entities.shape[1])
    require(
        values.shape == shape,
        f"{type(generator).__name__}.log_prob must return a number for each query and entity: given entities of shape "
        f"{entities.shape}, that is {shape}, not {values.shape}.",
    )
    return values


class Generator(GeneratorModel):
    """One linear layer over embeddings of the query and a flag for its side, and then a softmax over the entities.

    From Dai, Guo and Eickhoff, 2024: https://arxiv.org/abs/2205.01873

    Attributes:
        backbone: a scoring model that defines `features`. The generator trains its own copy of that model's weights.
            With None, it reads the critic's query vector. A layer over separate embeddings can only add up what the
            entity, the relation and the time each suggest, and cannot imitate a critic that multiplies them.
        gain: a factor on the critic's query vector. At 1 / `entropy_bonus`, the best weights are the critic's own.
        normalised: whether to scale that vector to length 1 first, so that the layer learns equally fast under any
            critic.
    """

    backbone: ScoringModel | None
    gain: float = 1.0
    normalised: bool = False

    candidate_tables: ClassVar[tuple[str, ...]] = ("weight", "bias")

    @classmethod
    def from_settings(cls, critic: ScoringModel, settings: Any) -> Self:
        if settings.backbone.function is not None:
            return cls(settings.backbone(critic.sizes, dim=settings.generator_dim))
        if settings.standardise:
            return cls(None, gain=_INPUT_LENGTH, normalised=True)
        return cls(None, gain=1 if is_zero(settings.entropy_bonus) else 1 / settings.entropy_bonus)

    @nn.compact
    def __call__(self, batch: GeneratorBatch, entities: Entities) -> Float[Array, "batch count"]:
        """Return the entities' logits, which both `sample` and `log_prob` read. Only candidates have real ones."""
        inputs = jnp.hstack([*self._embeddings(batch), batch.critic.direction(batch.relation)[1]])
        # Zeros make the first negatives uniform.
        weight = self.param("weight", nn.initializers.zeros, (batch.candidates.entities.size, inputs.shape[1]))
        bias = self.param("bias", nn.initializers.zeros, (len(weight),))
        # As the weight of a last input of 1, the bias takes no pass of its own over the logits.
        inputs, table = jnp.column_stack([inputs, jnp.ones(len(inputs))]), jnp.column_stack([weight, bias])
        columns = batch.candidates.column_of(entities)
        offset = jnp.where((columns < len(table)) & (entities < batch.critic.sizes.entities), 0, _PADDING_LOGIT)
        if len(entities) > 1:
            return jnp.sum(inputs[:, None] * table[columns], axis=-1) + offset
        return score_entities(inputs, table[columns[0]] + offset.T * (jnp.arange(table.shape[1]) == table.shape[1] - 1))

    def _embeddings(self, batch: GeneratorBatch) -> list[Float[Array, "batch _"]]:
        if self.backbone is not None:
            return self.backbone.features(self.backbone.lookup(batch.subject), batch.relation, batch.time)
        vector = batch.critic.query_vector(batch.critic.lookup(batch.subject), batch.relation, batch.time)
        if self.normalised:
            vector /= jnp.linalg.norm(vector, axis=1, keepdims=True).clip(min=jnp.finfo(vector.dtype).tiny)
        return [self.gain * vector]

    def sample(self, batch: GeneratorBatch, keys: Keys, count: int) -> Int[Array, "batch count"]:
        return batch.candidates.entities[0, self._softmax(batch).draw(keys, count)]

    def log_prob(self, batch: GeneratorBatch, entities: Entities) -> LogProbabilities:
        if batch.is_relative:
            return self(batch, entities)
        softmax = self._softmax(batch)
        log_total = softmax.log_total + math.log(batch.candidates.stride)  # A candidate stands for `stride` entities.
        if batch.forbidden.size:
            return self(batch, entities) - log_total
        logits, columns = softmax.blocks.reshape(len(log_total), -1), batch.candidates.column_of(entities)
        return jnp.take_along_axis(logits, columns, axis=1, mode="fill", fill_value=MASKED) - log_total

    def _softmax(self, batch: GeneratorBatch) -> "BlockSoftmax":
        """Return the distribution over the allowed candidates. With a mutable `cache`, both methods share it."""
        cached_batch, softmax = self.get_variable("cache", "softmax", (None, None))
        if cached_batch is not batch:
            # Padding the ids spares a slow pass to pad the logits.
            candidates = batch.candidates.entities
            padded = jnp.pad(candidates, ((0, 0), (0, _padding(candidates.size))), constant_values=MAX_IDS)
            softmax = BlockSoftmax.of(batch.masked(self(batch, padded)))
        if self.is_mutable_collection("cache") and not self.is_initializing():
            self.put_variable("cache", "softmax", (batch, softmax))
        return softmax


class BlockSoftmax(NamedTuple):
    """Each row's softmax, drawn from by picking a block of columns and then one inside it.

    That avoids noise or a running sum over all columns.
    """

    blocks: Float[Array, "batch blocks size"]
    peak: Float[Array, "batch 1 1"]
    """Each row's highest logit."""
    totals: Float[Array, "batch blocks"]
    """Each block's sum of exponentials, relative to the peak."""

    @classmethod
    def of(cls, logits: Float[Array, "batch columns"]) -> Self:
        padded = jnp.pad(logits, ((0, 0), (0, _padding(logits.shape[1]))), constant_values=_PADDING_LOGIT)
        blocks = padded.reshape(len(logits), -1, math.isqrt(padded.shape[1]))
        peak = jax.lax.stop_gradient(logits).max(axis=1)[:, None, None]
        # Without the barrier, XLA sums all the logits again for the denominator.
        return cls(blocks, peak, jax.lax.optimization_barrier(jnp.exp(blocks - peak).sum(axis=2)))

    @property
    def log_total(self) -> Float[Array, "batch 1"]:
        """The log of the softmax's denominator."""
        return self.peak[:, 0] + jnp.log(self.totals.sum(axis=1, keepdims=True))

    def draw(self, keys: Keys, count: int) -> Int[Array, "batch count"]:
        """Return the columns of samples with replacement."""
        quantile = 1 - jax.vmap(lambda key: jax.random.uniform(key, (2, count)), out_axes=1)(keys)
        block = _inverse_cdf(self.totals[:, None], quantile[0])
        inside = _inverse_cdf(jnp.exp(self.blocks[jnp.arange(len(block))[:, None], block] - self.peak), quantile[1])
        return block * self.blocks.shape[2] + inside


def _padding(columns: int) -> int:
    """Return how many more columns make equal blocks, about as many as each is long."""
    return -columns % math.isqrt(columns)


def _inverse_cdf(weights: Float[Array, "*n options"], quantile: Float[Array, "*n"]) -> Int[Array, "*n"]:
    """Return the first option whose cumulative share of the weights reaches `quantile`, a number in (0, 1]."""
    options = weights.shape[-1]
    running = jnp.matmul(weights, jnp.triu(jnp.ones((options, options))), precision="highest")
    return jnp.sum(running < quantile[..., None] * running[..., -1:], axis=-1)
