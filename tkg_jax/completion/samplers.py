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
    """See `Contrast.weight`."""


class SamplerSettings(Protocol):
    """What drawing reads of `CompletionSettings`."""

    @property
    def negatives(self) -> int: ...
    @property
    def uniform_share(self) -> float: ...
    @property
    def correct_proposal(self) -> bool: ...
    @property
    def loss(self) -> Part: ...


class Sampling(NamedTuple):
    """What a sampler may read, beside its batch."""

    count: int  # type: ignore[assignment]
    """The negatives to draw for each query."""
    model: ScoringModel
    """Bound to its current weights. No gradient flows through the draw."""
    examples: Int[Array, "examples 4"] | None
    """The training facts and their inverses. Outside `train`, they are there if the step was given them."""
    settings: SamplerSettings
    axis_name: str | None


class Sampler:
    """Chooses a step's negatives. This one draws none, so that every other entity is a negative."""

    def draw(self, key: Key[Array, ""], batch: Examples, sampling: Sampling) -> Negatives | None:
        """All devices get the same key."""
        return None

    def weigh(self, scores: Float[Array, "batch negatives"], scale: float) -> Float[Array, "batch negatives"] | float:
        """A factor for the weights of the negatives, once the step has scored them."""
        return 1.0

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)


class Uniform(Sampler):
    def draw(self, key: Key[Array, ""], batch: Examples, sampling: Sampling) -> Negatives:
        keys = query_keys(key, len(batch.answer), sampling.axis_name)
        entities = draw_others(keys, batch.answer, sampling.count, sampling.model.sizes.entities)
        return Negatives(entities, jnp.ones(entities.shape))


class SelfAdversarial(Uniform):
    """From the paper of RotatE: uniform negatives, weighted by the softmax of their scores."""

    def weigh(self, scores: Float[Array, "batch negatives"], scale: float) -> Float[Array, "batch negatives"]:
        return scores.shape[1] * jax.nn.softmax(scale * jax.lax.stop_gradient(scores))


class ByFrequency(Sampler):
    def draw(self, key: Key[Array, ""], batch: Examples, sampling: Sampling) -> Negatives:
        if sampling.examples is not None:
            answers = sampling.examples[:, OBJECT]
        elif sampling.axis_name is not None:
            answers = jax.lax.all_gather(batch.answer, sampling.axis_name, tiled=True)
        else:
            answers = batch.answer
        frequencies = Frequencies.of(answers, sampling.model.sizes.entities)
        return frequencies.draw(key, batch, sampling.settings, sampling.axis_name)


class Generated(Sampler):
    def draw(self, key: Key[Array, ""], batch: Examples, sampling: Sampling) -> Negatives:
        raise TkgError("The wgan sampler needs a generator. Use wgan_round, or pass the negatives to this step.")


@dataclass(frozen=True)
class OwnSampler(Sampler):
    """A user's function. It gets a key of its device's own, and its result is checked."""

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
        # JAX would clamp an id that is out of range in silence, so make the loss say so.
        exists = (entities >= 0) & (entities < sampling.model.sizes.entities)
        return Negatives(entities, jnp.where(exists, weight, jnp.nan))


SAMPLERS = Parts(
    "sampler",
    {
        "uniform": Uniform(),
        "frequency": ByFrequency(),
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
    return part.function if isinstance(part.function, Sampler) else OwnSampler(part)


class Frequencies(NamedTuple):
    """How often each entity is an answer in training. Count once with `of`, and then `draw` for each step."""

    answers: Int[Array, " examples"]
    share: Float[Array, " entities"]

    @classmethod
    def of(cls, answers: Int[Array, " examples"], entities: int) -> "Frequencies":
        """From the answers of the training examples, and the number of entities."""
        return cls(jnp.asarray(answers), jnp.bincount(answers, length=entities) / len(answers))

    def draw(
        self, key: Key[Array, ""], batch: Examples, settings: SamplerSettings, axis_name: str | None = None
    ) -> Negatives:
        """The answers of random examples. Where that is the query's own answer, a uniform draw stands in."""
        size = len(self.share)
        is_uniform, others, keys = uniform_part(key, batch, size, settings, axis_name)
        examples = jax.vmap(lambda key: jax.random.randint(key, (settings.negatives,), 0, len(self.answers)))(keys)
        drawn = self.answers[examples]
        entities = jnp.where(is_uniform | (drawn == batch.answer[:, None]), others, drawn)
        passed_on = self.share[batch.answer, None] / (size - 1)
        probability = self.share[jnp.column_stack([batch.answer, entities])] + passed_on
        return Negatives(entities, correction(probability, size, settings))


def query_keys(key: Key[Array, ""], batch: int, axis_name: str | None) -> Keys:
    first = 0 if axis_name is None else jax.lax.axis_index(axis_name) * batch
    return jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(batch))


def draw_others(keys: Keys, answer: Int[Array, " batch"], count: int, entities: int) -> Int[Array, "batch count"]:
    """Uniformly, among all entities but the answer."""
    offsets = jax.vmap(lambda key: jax.random.randint(key, (count,), 1, entities))(keys)
    return (answer[:, None] + offsets) % entities


def uniform_part(
    key: Key[Array, ""], batch: Examples, entities: int, settings: SamplerSettings, axis_name: str | None
) -> tuple[Bool[Array, "batch negatives"], Int[Array, "batch negatives"], Keys]:
    """Which negatives are uniform, the entities for those, and a key per query for the rest."""
    which_keys, uniform_keys, rest = (query_keys(k, len(batch.answer), axis_name) for k in jax.random.split(key, 3))
    count = settings.negatives
    is_uniform = jax.vmap(lambda key: jax.random.bernoulli(key, settings.uniform_share, (count,)))(which_keys)
    return is_uniform, draw_others(uniform_keys, batch.answer, count, entities), rest


def correction(
    probability: Float[Array, "batch 1+negatives"], entities: int, settings: SamplerSettings
) -> Float[Array, "batch negatives"]:
    """Weights that make a sampled softmax aim at the full one, from the proposal's probabilities, answer first."""
    if not (settings.correct_proposal and settings.loss.function is softmax):
        return jnp.ones_like(probability[:, 1:])
    mixed = (1 - settings.uniform_share) * probability + settings.uniform_share / entities
    return mixed[:, :1] / mixed[:, 1:]
