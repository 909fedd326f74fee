"""The generator of negatives: its network, the answers that it may not propose, and its draws."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, Key, PyTree

from tkg_jax._util.errors import require
from tkg_jax._util.maths import score_entities
from tkg_jax._util.settings import Parts
from tkg_jax.completion.models import SCORING_MODELS
from tkg_jax.completion.samplers import Examples, Keys, Negatives, SamplerSettings, correction, draw_uniform_share
from tkg_jax.completion.scoring import Ids, Rows, ScoringModel
from tkg_jax.data.graph import MAX_IDS, Facts
from tkg_jax.data.index import FOREVER, HistoryIndex, Slices

MASKED = -1e4
"""The logit of an entity that may not be proposed. It is finite, so that its probability times its log is 0."""
_PADDING_LOGIT = 10 * MASKED
"""The logit of a column that is only padding. It is below `MASKED`, so it is not drawn even if all are masked."""
_CANDIDATE_STREAM = 3
"""This is folded into the key to draw the candidates. `draw_uniform_share` uses the streams 0 to 2 of the same key."""
_LOG_PROBABILITY_LIMIT = 30
"""Log probabilities are clipped to plus or minus this, so that the ratio of two probabilities fits float32."""

BACKBONES = Parts(
    "backbone", {name: SCORING_MODELS[name] for name in ("ttranse", "ta-distmult", "de-simple")} | {"critic": None}
)


class Generator(nn.Module):
    """One linear layer over the backbone's embeddings of the query and a flag for its side.

    Its softmax over all entities proposes negatives. From Dai, Guo and Eickhoff, 2024: https://arxiv.org/abs/2205.01873

    Attributes:
        backbone: a scoring model that defines `features`. The generator trains its own copy of that model's weights.
    """

    backbone: ScoringModel

    def __call__(self, subject: Ids, relation: Ids, time: Ids) -> Float[Array, "batch entities"]:
        return score_entities(*self.factors(subject, relation, time))

    @nn.compact
    def factors(
        self, subject: Ids, relation: Ids, time: Ids
    ) -> tuple[Float[Array, "batch inputs"], Float[Array, "entities inputs"]]:
        """Return the layer's inputs and weights, whose product is the logits. The last input is 1, for the bias."""
        embeddings = self.embeddings(self.backbone.lookup(subject), relation, time)
        inputs = jnp.hstack([*embeddings, self.backbone.direction(relation)[1]])
        # Zeros make the first negatives uniform.
        weight = self.param("weight", nn.initializers.zeros, (self.backbone.sizes.entities, inputs.shape[1]))
        bias = self.param("bias", nn.initializers.zeros, (len(weight),))
        return jnp.column_stack([inputs, jnp.ones(len(inputs))]), jnp.column_stack([weight, bias])

    def embeddings(self, subject: Rows, relation: Ids, time: Ids) -> list[Float[Array, "batch _"]]:
        """Return the embeddings of the query that the linear layer reads."""
        return self.backbone.features(subject, relation, time)

    @nn.nowrap
    def trained_part(self, variables: PyTree) -> PyTree:
        """Return those of the variables from `init` that the generator trains and saves."""
        return variables

    @nn.nowrap
    def facing(self, params: PyTree, critic_params: PyTree) -> "Generator":
        """Return the generator bound to its `trained_part`, and to any weights that it reads from the critic."""
        return self.bind(params)


class Follower(Generator):
    """A generator that reads the critic's query vector in place of embeddings of its own. It never updates the critic.

    A linear layer over separate embeddings can only add up what the entity, the relation and the time each suggest. It
    cannot imitate a critic that multiplies them, and this generator can.
    """

    gain: float = 1.0
    """A factor on the input. At 1 / `entropy_bonus`, the best weights are the critic's entity table, on its scale."""
    normalised: bool = False
    """Whether to scale the query vector to length 1 first, so that the layer learns equally fast under any critic."""

    def embeddings(self, subject: Rows, relation: Ids, time: Ids) -> list[Float[Array, "batch _"]]:
        vector = self.backbone.query_vector(subject, relation, time)
        if self.normalised:
            vector /= jnp.linalg.norm(vector, axis=1, keepdims=True).clip(min=jnp.finfo(vector.dtype).tiny)
        return [self.gain * vector]

    @nn.nowrap
    def trained_part(self, variables: PyTree) -> PyTree:
        return {"params": {name: variables["params"][name] for name in ("weight", "bias")}}

    @nn.nowrap
    def facing(self, params: PyTree, critic_params: PyTree) -> Generator:
        borrowed = jax.lax.stop_gradient(critic_params)
        return self.bind({kind: params.get(kind, {}) | {"backbone": tree} for kind, tree in borrowed.items()})


def register_backbone(name: str, backbone: type[ScoringModel]) -> None:
    """Add a way for the generator to embed a query, as a value of the setting `backbone`.

    Args:
        name: what the setting calls it.
        backbone: a `ScoringModel` that makes `self.entity` and defines `features`. It need not score.
    """
    is_model = isinstance(backbone, type) and issubclass(backbone, ScoringModel)
    require(
        is_model and backbone.features is not ScoringModel.features,
        f"What was given for {name!r} is no backbone. Give a subclass of ScoringModel that defines features.",
    )
    BACKBONES.register(name, backbone)


@jax.tree_util.register_static
@dataclass(frozen=True)
class MostAnswers:
    """The most answers that any query has. These static numbers give all batches the same shapes."""

    same_time: int
    any_time: int


class KnownAnswers(NamedTuple):
    """Each query's answers among the training facts, as slices of `answers`."""

    answers: Int[ArrayLike, " index"]
    same_time: Slices
    any_time: Slices
    most_answers: MostAnswers

    def of(self, queries: Int[Array, "..."] | int) -> "KnownAnswers":
        """Return the known answers of these rows of the training examples."""
        slices = self.same_time, self.any_time
        same_time, any_time = jax.tree.map(lambda values: jnp.asarray(values)[queries], slices)
        return self._replace(same_time=same_time, any_time=any_time)

    def masked(
        self, logits: Float[Array, "batch columns"], mask: str, candidates: "CandidateSample | None" = None
    ) -> Float[Array, "batch columns"]:
        """Return the logits with `MASKED` for each known answer that the setting `mask` forbids."""
        if mask == "none":
            return logits
        forbidden = self._padded_answers("same_time" if mask == "same-time" else "any_time")
        columns = forbidden if candidates is None else candidates.column_of(forbidden)
        return logits.at[jnp.arange(len(logits))[:, None], columns].set(MASKED, mode="drop")

    def true_share(self, entities: Int[Array, "batch negatives"]) -> Float[Array, " batch"]:
        """Return the share of each query's `entities` that are true answers at the query's time."""
        return (entities[:, :, None] == self._padded_answers("same_time")[:, None]).any(axis=2).mean(axis=1)

    def _padded_answers(self, span: str) -> Int[Array, "batch most_answers"]:
        """Return each query's `same_time` or `any_time` answers, padded with an id that no entity has."""
        start, length = (values[:, None] for values in getattr(self, span))
        place = jnp.arange(getattr(self.most_answers, span))
        return jnp.where(place < length, jnp.asarray(self.answers)[start + place], MAX_IDS)


class TrainingSet(NamedTuple):
    """The training examples, and the known answers to the query of each. Only a generator needs those."""

    examples: Int[np.ndarray, "examples 4"]
    known: KnownAnswers | None


def training_set(examples: Facts) -> TrainingSet:
    """Index the answers that a generator may be kept from proposing.

    Args:
        examples: rows of (subject, relation, answer, time). To train both sides, use `with_inverses`.

    Returns:
        The examples, and `known`. `wgan_round` takes `known.of(rows)`, for the rows that make up its batches.
    """
    index, (subject, relation, _, time) = HistoryIndex(examples), examples.T
    same_time = index.occurrences.between(subject, relation, time, time + 1)
    any_time = index.vocabulary.before(subject, relation, FOREVER)
    any_time = any_time._replace(start=any_time.start + len(index.occurrences.answers))
    answers = np.concatenate([index.occurrences.answers, index.vocabulary.answers])
    most_answers = MostAnswers(int(np.max(same_time.length)), int(np.max(any_time.length)))
    return TrainingSet(examples, KnownAnswers(answers, same_time, any_time, most_answers))


class CandidateSample(NamedTuple):
    """A sample of the entities, among which a batch draws its negatives: one from each run of `stride` ids."""

    entities: Int[Array, " whole_blocks"]
    """The sampled ids. The last few may be padding, which is beyond every entity's id."""
    stride: int

    @classmethod
    def draw(cls, key: Key[Array, ""], entities: int, most: int) -> "CandidateSample":
        """Sample about `most` of the entities, or take all of them if `most` is 0."""
        stride = math.ceil(entities / most) if most else 1
        count = whole_blocks(math.ceil(entities / stride))
        return cls(stride * jnp.arange(count) + jax.random.randint(key, (count,), 0, stride), stride)

    def column_of(self, entities: Int[Array, "*n"]) -> Int[Array, "*n"]:
        """Return each entity's position in the sample, or an index out of range if it is not in the sample."""
        column = entities // self.stride
        return jnp.where(self.entities[column] == entities, column, MAX_IDS)


class GeneratorSettings(SamplerSettings, Protocol):
    """The fields of `CompletionSettings` that `generate` reads."""

    @property
    def mask(self) -> str: ...
    @property
    def generator_candidates(self) -> int: ...


class Proposal(NamedTuple):
    """The negatives that a generator proposes for a batch."""

    drawn: Int[Array, "batch negatives"]
    """Independent samples from the generator's softmax."""
    log_probability: Float[Array, "batch negatives"]
    """The log of each sample's probability under the generator."""
    negatives: Negatives
    """The negatives that the critic trains on: the samples, with a `uniform_share` replaced by uniform draws."""


def generate(
    generator: Generator,
    key: Key[Array, ""],
    batch: Examples,
    known: KnownAnswers,
    settings: GeneratorSettings,
    axis_name: str | None,
) -> Proposal:
    """Draw a batch's negatives from a bound generator. This is the forward pass of its hard Gumbel-Softmax."""
    size = generator.backbone.sizes.entities
    is_uniform, others, draw_keys = draw_uniform_share(key, batch, size, settings, axis_name)
    inputs, table = generator.factors(batch.subject, batch.relation, batch.time)
    candidates = CandidateSample.draw(jax.random.fold_in(key, _CANDIDATE_STREAM), size, settings.generator_candidates)
    rows = table.at[candidates.entities].get(mode="fill", fill_value=0)
    rows = rows.at[:, -1].add(jnp.where(candidates.entities < size, 0, _PADDING_LOGIT))
    logits = known.masked(score_entities(inputs, rows), settings.mask, candidates)
    columns, log_total = draw_from_softmax(draw_keys, logits, settings.negatives)
    log_total += math.log(candidates.stride)  # Each candidate stands for `stride` entities.
    drawn = candidates.entities[columns].clip(max=size - 1)
    of_drawn = jnp.take_along_axis(logits, columns, axis=1)

    # These probabilities ignore the mask: the answer needs one, and a true fact drawn uniformly then counts less.
    unmasked = jnp.sum(inputs[:, None] * table[jnp.column_stack([batch.answer, others])], axis=-1)
    of_negatives = jnp.where(is_uniform, unmasked[:, 1:], of_drawn)
    log_probability = jnp.column_stack([unmasked[:, 0], of_negatives]) - log_total
    probability = jnp.exp(log_probability.clip(-_LOG_PROBABILITY_LIMIT, _LOG_PROBABILITY_LIMIT))
    negatives = Negatives(jnp.where(is_uniform, others, drawn), correction(probability, size, settings))
    return Proposal(drawn, of_drawn - log_total, negatives)


def whole_blocks(entities: int) -> int:
    """Round a number of entities up to a number of logits that `draw_from_softmax` can split into equal blocks.

    Pad the weights to this length and not the logits, which would take a slow pass over the whole batch.
    """
    return entities + -entities % math.isqrt(entities)


def draw_from_softmax(
    keys: Keys, logits: Float[Array, "batch whole_blocks"], count: int
) -> tuple[Int[Array, "batch count"], Float[Array, "batch 1"]]:
    """Return samples with replacement from each row's softmax, and the log of the softmax's denominator.

    It picks a block of entities and then one inside it, which avoids noise or a running sum over them all.
    """
    batch, size = len(logits), math.isqrt(logits.shape[1])
    blocks, peak = logits.reshape(batch, -1, size), logits.max(axis=1)[:, None, None]
    # Without the barrier, XLA sums all the logits again for the denominator.
    totals = jax.lax.optimization_barrier(jnp.exp(blocks - peak).sum(axis=2))
    quantile = 1 - jax.vmap(lambda key: jax.random.uniform(key, (2, count)), out_axes=1)(keys)
    block = _inverse_cdf(totals[:, None], quantile[0])
    inside = _inverse_cdf(jnp.exp(blocks[jnp.arange(batch)[:, None], block] - peak), quantile[1])
    return block * size + inside, peak[:, 0] + jnp.log(totals.sum(axis=1, keepdims=True))


def _inverse_cdf(weights: Float[Array, "*n options"], quantile: Float[Array, "*n"]) -> Int[Array, "*n"]:
    """Return the first option whose cumulative share of the weights reaches `quantile`, a number in (0, 1]."""
    options = weights.shape[-1]
    running = jnp.matmul(weights, jnp.triu(jnp.ones((options, options))), precision="highest")
    return jnp.sum(running < quantile[..., None] * running[..., -1:], axis=-1)
