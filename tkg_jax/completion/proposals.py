"""Negatives that are not drawn uniformly: from a generator, or by how often each entity is an answer."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from tkg_jax._util.maths import against
from tkg_jax.completion.examples import Examples, Negatives
from tkg_jax.completion.sampling import draw_from_softmax, draw_others, query_keys, whole_blocks
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.wgan.generator import Generator
from tkg_jax.data.graph import MAX_IDS
from tkg_jax.data.index import Slices

MASKED = -1e4
"""The logit of an entity that may not be proposed. It is finite, so that its chance times its log is 0."""
_PADDING = 10 * MASKED
"""Lower still, so that it is not drawn even where every entity is masked."""
_LOG_CHANCE_LIMIT = 30
"""Keeps the ratio of two chances within float32."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class Longest:
    """The most answers that any query has. It fixes the shapes, so that no loop depends on the batch."""

    same_time: int
    any_time: int


class KnownAnswers(NamedTuple):
    """Each query's answers among the training facts, as slices of `answers`."""

    answers: Int[Array, " index"]
    same_time: Slices
    any_time: Slices
    longest: Longest

    def of(self, queries: Int[Array, "..."] | int) -> "KnownAnswers":
        same_time, any_time = jax.tree.map(lambda values: values[queries], (self.same_time, self.any_time))
        return self._replace(same_time=same_time, any_time=any_time)

    def masked(self, values: Float[Array, "batch entities"], mask: str, fill: float) -> Float[Array, "batch entities"]:
        """With `fill` at the entities that a generator may not propose, under the setting `mask`."""
        if mask == "none":
            return values
        forbidden = self._listed("same_time" if mask == "same-time" else "any_time")
        return values.at[jnp.arange(len(values))[:, None], forbidden].set(fill, mode="drop")

    def true_share(self, entities: Int[Array, "batch negatives"]) -> Float[Array, " batch"]:
        """The share of each query's `entities` that answer it at its own time."""
        return (entities[:, :, None] == self._listed("same_time")[:, None]).any(axis=2).mean(axis=1)

    def _listed(self, span: str) -> Int[Array, "batch longest"]:
        """Padded with an id past every entity."""
        start, length = (values[:, None] for values in getattr(self, span))
        place = jnp.arange(getattr(self.longest, span))
        return jnp.where(place < length, jnp.asarray(self.answers)[start + place], MAX_IDS)


class Fakes(NamedTuple):
    """What a generator proposes for a batch."""

    drawn: Int[Array, "batch negatives"]
    """Independent samples of its softmax."""
    log_chance: Float[Array, "batch negatives"]
    """Of each of those."""
    negatives: Negatives
    """What the critic gets: the same, with a `uniform_share` of them replaced."""


def generate(
    generator: Generator,
    key: Key[Array, ""],
    batch: Examples,
    known: KnownAnswers,
    settings: CompletionSettings,
    axis_name: str | None,
) -> Fakes:
    """Hard samples of a bound generator, as the forward pass of its Gumbel-Softmax gives them."""
    size = generator.backbone.sizes.entities
    is_uniform, others, draw_keys = _uniform_part(key, batch, size, settings, axis_name)
    inputs, table = generator.factors(batch.subject, batch.relation, batch.time)
    padded = jnp.pad(table, ((0, whole_blocks(size) - size), (0, 0))).at[size:, -1].set(_PADDING)
    logits = against(inputs, padded)
    # Chances ignore the mask: the answer needs one, and a true fact drawn uniformly then counts less.
    unmasked = jnp.take_along_axis(logits, jnp.column_stack([batch.answer, others]), axis=1)
    logits = known.masked(logits, settings.mask, MASKED)
    drawn, log_total = draw_from_softmax(draw_keys, logits, settings.negatives)
    drawn = drawn.clip(max=size - 1)
    of_drawn = jnp.take_along_axis(logits, drawn, axis=1)

    of_negatives = jnp.where(is_uniform, unmasked[:, 1:], of_drawn)
    log_chance = jnp.column_stack([unmasked[:, 0], of_negatives]) - log_total
    chance = jnp.exp(log_chance.clip(-_LOG_CHANCE_LIMIT, _LOG_CHANCE_LIMIT))
    negatives = Negatives(jnp.where(is_uniform, others, drawn), _correction(chance, size, settings))
    return Fakes(drawn, of_drawn - log_total, negatives)


class Frequencies(NamedTuple):
    """How often each entity is an answer in training."""

    answers: Int[Array, " examples"]
    share: Float[Array, " entities"]

    @classmethod
    def of(cls, answers: Int[Array, " examples"], entities: int) -> "Frequencies":
        return cls(jnp.asarray(answers), jnp.bincount(answers, length=entities) / len(answers))

    def draw(
        self, key: Key[Array, ""], batch: Examples, settings: CompletionSettings, axis_name: str | None = None
    ) -> Negatives:
        """The answers of random examples. Where that is the query's own answer, a uniform draw stands in."""
        size = len(self.share)
        is_uniform, others, keys = _uniform_part(key, batch, size, settings, axis_name)
        examples = jax.vmap(lambda key: jax.random.randint(key, (settings.negatives,), 0, len(self.answers)))(keys)
        drawn = self.answers[examples]
        entities = jnp.where(is_uniform | (drawn == batch.answer[:, None]), others, drawn)
        passed_on = self.share[batch.answer, None] / (size - 1)
        chance = self.share[jnp.column_stack([batch.answer, entities])] + passed_on
        return Negatives(entities, _correction(chance, size, settings))


def _uniform_part(
    key: Key[Array, ""], batch: Examples, entities: int, settings: CompletionSettings, axis_name: str | None
) -> tuple[Bool[Array, "batch negatives"], Int[Array, "batch negatives"], Key[Array, " batch"]]:
    """Which negatives are uniform, the entities for those, and a key per query for the rest."""
    which_keys, uniform_keys, rest = (query_keys(k, len(batch.answer), axis_name) for k in jax.random.split(key, 3))
    count = settings.negatives
    is_uniform = jax.vmap(lambda key: jax.random.bernoulli(key, settings.uniform_share, (count,)))(which_keys)
    return is_uniform, draw_others(uniform_keys, batch.answer, count, entities), rest


def _correction(
    chance: Float[Array, "batch 1+negatives"], entities: int, settings: CompletionSettings
) -> Float[Array, "batch negatives"]:
    """Weights that make a sampled softmax aim at the full one. `chance` is the proposal's, with the answer's first."""
    if not (settings.correct_proposal and settings.loss == "softmax"):
        return jnp.ones_like(chance[:, 1:])
    mixed = (1 - settings.uniform_share) * chance + settings.uniform_share / entities
    return mixed[:, :1] / mixed[:, 1:]
