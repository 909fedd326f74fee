"""Drawing negatives. Each query has its own key, so draws do not depend on how a batch is split over devices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.settings import PASSED, Part, Parts
from tkg_jax.completion.objective import softmax
from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.data.graph import OBJECT

Keys = Key[Array, " batch"]


class Examples(NamedTuple):
    """Queries with their answers. A subject is asked for by the inverse relation. Padding has weight 0."""

    subject: Int[Array, " batch"]
    relation: Int[Array, " batch"]
    answer: Int[Array, " batch"]
    time: Int[Array, " batch"]
    weight: Float[Array, " batch"]


class Negatives(NamedTuple):
    """Wrong answers for each query of a batch."""

    entities: Int[Array, "batch negatives"]
    weight: Float[Array, "batch negatives"]
    """How many ordinary negatives each one counts as in the loss. A weight of 0 leaves it out."""


class SamplerSettings(Protocol):
    """The fields of `CompletionSettings` that the samplers read."""

    @property
    def negatives(self) -> int: ...
    @property
    def hard_negatives(self) -> int: ...
    @property
    def uniform_share(self) -> float: ...
    @property
    def correct_proposal(self) -> bool: ...
    @property
    def loss(self) -> Part: ...


class Sampling(NamedTuple):
    """What a sampler may read, beside its batch."""

    count: int  # type: ignore[assignment]
    """How many negatives to draw for each query."""
    model: ScoringModel
    """The scoring model, bound to its current weights. No gradient flows through the draw."""
    examples: Int[Array, "examples 4"] | None
    """The training facts and their inverses. None if `sampled_step` was called without them."""
    settings: SamplerSettings
    axis_name: str | None


class Sampler:
    """The base class of samplers. It draws nothing itself, which makes every other entity a negative."""

    def draw(self, key: Key[Array, ""], batch: Examples, sampling: Sampling) -> Negatives | None:
        """Return the batch's negatives, or None for all entities. All devices get the same key."""
        return None

    def weigh(self, scores: Float[Array, "batch negatives"], scale: float) -> Float[Array, "batch negatives"] | float:
        """Return a factor for the negatives' weights, given their scores."""
        return 1.0

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)


class Uniform(Sampler):
    """Draws uniformly among all entities but the answer."""

    def draw(self, key: Key[Array, ""], batch: Examples, sampling: Sampling) -> Negatives:
        keys = query_keys(key, len(batch.answer), sampling.axis_name)
        entities = draw_others(keys, batch.answer, sampling.count, sampling.model.sizes.entities)
        return Negatives(entities, jnp.ones(entities.shape))


class SelfAdversarial(Uniform):
    """Draws uniformly, and weights the negatives by the softmax of their scores, as in the paper of RotatE."""

    def weigh(self, scores: Float[Array, "batch negatives"], scale: float) -> Float[Array, "batch negatives"]:
        return scores.shape[1] * jax.nn.softmax(scale * jax.lax.stop_gradient(scores))


class ByFrequency(Sampler):
    """Draws each entity in proportion to how often it is an answer in training."""

    def draw(self, key: Key[Array, ""], batch: Examples, sampling: Sampling) -> Negatives:
        if sampling.examples is not None:
            answers = sampling.examples[:, OBJECT]
        elif sampling.axis_name is not None:
            answers = jax.lax.all_gather(batch.answer, sampling.axis_name, tiled=True)
        else:
            answers = batch.answer
        return self.draw_by(Frequencies.of(answers, sampling.model.sizes.entities), key, batch, sampling)

    def draw_by(
        self, frequencies: "Frequencies", key: Key[Array, ""], batch: Examples, sampling: Sampling
    ) -> Negatives:
        """Draw as `draw` does, but from frequencies that the caller has already counted."""
        return frequencies.draw(key, batch, sampling.settings, sampling.axis_name)


class Shared(ByFrequency):
    """The batch shares a pool of frequent entities, and each query draws from it by the softmax of its own scores.

    Scoring shared rows without a gradient is cheap. With `correct_proposal`, the few negatives are weighted to give
    the loss of the whole pool, and on average its gradient.
    """

    def draw_by(
        self, frequencies: "Frequencies", key: Key[Array, ""], batch: Examples, sampling: Sampling
    ) -> Negatives:
        model, settings, (pool_key, hard_key) = sampling.model, sampling.settings, jax.random.split(key)
        pool = frequencies.draw_pool(pool_key, settings)
        scores = model.score_shared(model.lookup(batch.subject), batch.relation, batch.time, model.lookup(pool))
        # An answer that was never counted is taken as seen once. With a share of 0, its negatives would weigh 0.
        of_answer = frequencies.share[batch.answer, None].clip(min=1 / len(frequencies.answers))
        probability = jnp.hstack([of_answer, jnp.broadcast_to(frequencies.share[pool], scores.shape)])
        weight = correction(probability, model.sizes.entities, settings) * (pool != batch.answer[:, None])

        scores = jnp.where(weight > 0, scores, scores.min(axis=1, keepdims=True))
        mass = weight * jnp.exp(scores - scores.max(axis=1, keepdims=True))
        count = settings.hard_negatives
        place = systematic_sample(query_keys(hard_key, len(scores), sampling.axis_name), mass, count)
        drawn_weight, drawn_mass = (jnp.take_along_axis(values, place, axis=1) for values in (weight, mass))
        if is_corrected(settings):
            drawn_weight *= mass.sum(axis=1, keepdims=True) / (count * drawn_mass)
        return Negatives(pool[place], jnp.where(drawn_mass > 0, drawn_weight, 0))


class Generated(Sampler):
    """Stands for the WGAN's generator in the settings. It cannot draw, since `wgan_round` does that."""

    def draw(self, key: Key[Array, ""], batch: Examples, sampling: Sampling) -> Negatives:
        raise TkgError("The wgan sampler needs a generator. Use wgan_round, or pass the negatives to this step.")


@dataclass(frozen=True)
class OwnSampler(Sampler):
    """Wraps a user's sampling function: gives it a different key on each device, and checks its result."""

    function: Part

    def draw(self, key: Key[Array, ""], batch: Examples, sampling: Sampling) -> Negatives:
        drawn = self.function(query_keys(key, 1, sampling.axis_name)[0], batch, sampling)
        shape = len(batch.answer), sampling.count
        entities, weight = map(jnp.asarray, drawn if isinstance(drawn, Negatives) else (drawn, jnp.ones(shape)))
        require(
            entities.shape == weight.shape == shape and jnp.issubdtype(entities.dtype, jnp.integer),
            f"The sampler {self.function!r} must return whole numbers of shape {shape}, "
            f"not {entities.dtype} {entities.shape}.",
        )
        # JAX silently clamps an id that is out of range. A NaN weight makes the loss show the mistake.
        exists = (entities >= 0) & (entities < sampling.model.sizes.entities)
        return Negatives(entities, jnp.where(exists, weight, jnp.nan))


SAMPLERS = Parts(
    "sampler",
    {
        "uniform": Uniform(),
        "frequency": ByFrequency(),
        "shared": Shared(),
        "self-adversarial": SelfAdversarial(),
        "wgan": Generated(),
        "none": Sampler(),
        PASSED: Uniform(),
    },
)


def register_sampler(
    name: str, sampler: Callable[[Key[Array, ""], Examples, Sampling], Int[Array, "batch count"] | Negatives]
) -> None:
    """Add a way to draw negatives, as a value of the setting `sampler`.

    Args:
        name: what the setting calls it.
        sampler: from a key, a batch and a `Sampling`, to entities' ids of shape [batch, count], or to `Negatives`.
    """
    SAMPLERS.register(name, sampler)


def as_sampler(part: Part) -> Sampler:
    """Return the setting `sampler` as a `Sampler`, wrapping a user's function if it is one."""
    return part.function if isinstance(part.function, Sampler) else OwnSampler(part)


class Frequencies(NamedTuple):
    """How often each entity is an answer in training. Count once with `of`, and then `draw` for each step."""

    answers: Int[Array, " examples"]
    share: Float[Array, " entities"]

    @classmethod
    def of(cls, answers: Int[Array, " examples"], entities: int) -> "Frequencies":
        """Count the answers of the training examples, given the number of entities."""
        return cls(jnp.asarray(answers), jnp.bincount(answers, length=entities) / len(answers))

    def draw(
        self, key: Key[Array, ""], batch: Examples, settings: SamplerSettings, axis_name: str | None = None
    ) -> Negatives:
        """Return the answers of random examples as negatives. A uniform draw replaces any that is the true answer."""
        size = len(self.share)
        is_uniform, others, keys = draw_uniform_share(key, batch, size, settings, axis_name)
        examples = jax.vmap(lambda key: jax.random.randint(key, (settings.negatives,), 0, len(self.answers)))(keys)
        drawn = self.answers[examples]
        entities = jnp.where(is_uniform | (drawn == batch.answer[:, None]), others, drawn)
        from_replaced_draws = self.share[batch.answer, None] / (size - 1)
        probability = self.share[jnp.column_stack([batch.answer, entities])] + from_replaced_draws
        return Negatives(entities, correction(probability, size, settings))

    def draw_pool(self, key: Key[Array, ""], settings: SamplerSettings) -> Int[Array, " pool"]:
        """Return one pool of entities for a batch: random examples' answers, with a `uniform_share` drawn uniformly."""
        (which_key, uniform_key, example_key), shape = jax.random.split(key, 3), (settings.negatives,)
        uniform = jax.random.randint(uniform_key, shape, 0, len(self.share))
        frequent = jax.random.choice(example_key, self.answers, shape)
        return jnp.where(jax.random.bernoulli(which_key, settings.uniform_share, shape), uniform, frequent)


def systematic_sample(keys: Keys, mass: Float[Array, "batch pool"], count: int) -> Int[Array, "batch count"]:
    """Draw `count` columns per row in proportion to their mass, at equal steps from one random start."""
    running = jnp.cumsum(mass, axis=1)
    thresholds = (jax.vmap(jax.random.uniform)(keys)[:, None] + jnp.arange(count)) / count * running[:, -1:]
    passed = jnp.sum(running[:, None, :-1] <= thresholds[:, :, None], axis=2, dtype=float)
    return passed.astype(int)


def query_keys(key: Key[Array, ""], batch: int, axis_name: str | None) -> Keys:
    """Return a key for each query, which depends only on its position in the batch of all devices."""
    first = 0 if axis_name is None else jax.lax.axis_index(axis_name) * batch
    return jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(batch))


def draw_others(keys: Keys, answer: Int[Array, " batch"], count: int, entities: int) -> Int[Array, "batch count"]:
    """Draw `count` entities per query, uniformly among all but its answer."""
    offsets = jax.vmap(lambda key: jax.random.randint(key, (count,), 1, entities))(keys)
    return (answer[:, None] + offsets) % entities


def draw_uniform_share(
    key: Key[Array, ""], batch: Examples, entities: int, settings: SamplerSettings, axis_name: str | None
) -> tuple[Bool[Array, "batch negatives"], Int[Array, "batch negatives"], Keys]:
    """Return which negatives are to be uniform, uniform entities for them, and a key per query to draw the others."""
    which_keys, uniform_keys, rest = (query_keys(k, len(batch.answer), axis_name) for k in jax.random.split(key, 3))
    count = settings.negatives
    is_uniform = jnp.zeros((len(batch.answer), count), bool)
    if settings.uniform_share:  # Each random draw takes long to compile.
        is_uniform = jax.vmap(lambda key: jax.random.bernoulli(key, settings.uniform_share, (count,)))(which_keys)
    return is_uniform, draw_others(uniform_keys, batch.answer, count, entities), rest


def is_corrected(settings: SamplerSettings) -> bool:
    """Return whether the negatives' weights correct for their probabilities of being drawn."""
    return settings.correct_proposal and settings.loss.function is softmax


def correction(
    probability: Float[Array, "batch 1+negatives"], entities: int, settings: SamplerSettings
) -> Float[Array, "batch negatives"]:
    """Return the importance weights with which a sampled softmax estimates the full one.

    `probability` holds the chance of drawing the answer, in its first column, and then that of each negative.
    """
    if not is_corrected(settings):
        return jnp.ones_like(probability[:, 1:])
    mixed = (1 - settings.uniform_share) * probability + settings.uniform_share / entities
    return mixed[:, :1] / mixed[:, 1:]
