"""The generator's objective, in forms that have a gradient although drawing a negative is a discrete choice."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float, Int, Key

from tkg_jax._util.settings import is_zero
from tkg_jax.completion.samplers import Examples, Keys, query_keys
from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.step import score_all
from tkg_jax.completion.wgan.generator import MASKED, Generator, KnownAnswers, Proposal

_LEAST_SPREAD = 1e-5
"""The smallest standard deviation that scores are divided by. Closer scores differ mostly by rounding."""
_POOL_ROWS = 16
"""The pool of noise in `gumbel_rows` is as long as this many rows, unless `_SMALLEST_POOL` is longer."""
_SMALLEST_POOL = 2**16
"""The fewest values in that pool."""


class Reward(NamedTuple):
    """The two terms that the generator maximises, for each query."""

    score: Float[Array, " batch"]
    """The critic's score of the generated negative."""
    entropy: Float[Array, " batch"]
    """The entropy of the generator's softmax, or an unbiased estimate of it."""


def reward_among_drawn(
    generator: Generator,
    critic: ScoringModel,
    key: Key[Array, ""],
    batch: Examples,
    proposal: Proposal,
    settings: CompletionSettings,
    axis_name: str | None,
) -> Reward:
    """Return the reward under a straight-through Gumbel-Softmax that spans only the drawn entities.

    These are the entities with the highest noisy logits. The score and the entropy are estimated from the same sample,
    so their gradients cancel, for every draw and temperature, exactly when the generator is softmax(score /
    entropy_bonus).
    """
    inputs, table = generator.factors(batch.subject, batch.relation, batch.time)
    logits = jnp.sum(inputs[:, None] * table[proposal.drawn], axis=-1)
    noise = noisy_logits_of_draws(query_keys(key, len(logits), axis_name), proposal.drawn) - stop_gradient(logits)
    sample = straight_through(logits + noise, settings.temperature)
    scores = critic(batch.subject, batch.relation, batch.time, proposal.drawn)
    if settings.standardise:
        scores = standardised(scores)
    return Reward(jnp.sum(sample * scores, axis=1), -jnp.sum(sample * proposal.log_probability, axis=1))


def standardised(scores: Float[Array, "batch negatives"]) -> Float[Array, "batch negatives"]:
    """Scale each query's scores to mean 0 and deviation 1, so that growing scores never outweigh the entropy bonus."""
    deviation = scores - scores.mean(axis=1, keepdims=True)
    return deviation / deviation.std(axis=1, keepdims=True).clip(min=_LEAST_SPREAD)


def reward_among_all(
    generator: Generator,
    critic: ScoringModel,
    key: Key[Array, ""],
    batch: Examples,
    known: KnownAnswers,
    settings: CompletionSettings,
    axis_name: str | None,
) -> Reward:
    """Return the reward from the softmax over all entities. Its entropy is exact.

    The score is the exact expectation under `generator_gradient="exact"`, and otherwise that of a straight-through
    sample.
    """
    raw = generator(batch.subject, batch.relation, batch.time)
    logits = known.masked(raw, settings.mask)
    log_probabilities = logits - jax.nn.logsumexp(logits, axis=1, keepdims=True)
    subject = critic.lookup(batch.subject)
    if settings.generator_gradient == "exact":
        # The `where` also keeps XLA from fusing the product with the sum that follows, which is slow on a CPU.
        scores = jnp.where(logits == MASKED, 0, score_all(critic, subject, batch, settings))
        score = _expected_value(raw, stop_gradient(log_probabilities), scores)
    else:
        noisy = logits + gumbel_rows(key, logits.shape, axis_name)
        row = _row_of_sample(noisy / settings.temperature, critic.entity_table())
        score = critic.score(subject, batch.relation, batch.time, row[:, None])[:, 0]
    entropy = _expected_value(raw, stop_gradient(log_probabilities), stop_gradient(-log_probabilities))
    return Reward(score, stop_gradient(entropy) if is_zero(settings.entropy_bonus) else entropy)


@jax.custom_jvp
def _row_of_sample(
    noisy: Float[Array, "batch entities"], table: Float[Array, "entities width"]
) -> Float[Array, "batch width"]:
    """Return `straight_through(noisy, 1) @ table` for a fixed table, as a look-up.

    Only its gradient needs the product.
    """
    return table[noisy.argmax(axis=1)]


@_row_of_sample.defjvp
def _row_of_sample_jvp(arguments: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    noisy, table = arguments
    _, change_of_sample = jax.jvp(jax.nn.softmax, (noisy,), tangents[:1])
    return _row_of_sample(noisy, table), change_of_sample @ table


@jax.custom_jvp
def _expected_value(
    logits: Float[Array, "batch entities"],
    log_probabilities: Float[Array, "batch entities"],
    values: Float[Array, "batch entities"],
) -> Float[Array, " batch"]:
    """Return the mean of fixed values v under the logits' softmax p. Its gradient is p (v - mean v).

    Writing that gradient by hand takes half as many passes over all entities as differentiating the softmax.
    """
    return jnp.sum(jnp.exp(log_probabilities) * values, axis=1)


@_expected_value.defjvp
def _expected_value_jvp(
    arguments: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]
) -> tuple[Array, Array]:
    _, log_probabilities, values = arguments
    mean = _expected_value(*arguments)
    slope = jnp.exp(log_probabilities) * (values - mean[:, None])
    return mean, jnp.sum(slope * tangents[0], axis=1)


def gumbel_rows(key: Key[Array, ""], shape: tuple[int, ...], axis_name: str | None) -> Float[Array, "batch width"]:
    """Return Gumbel noise that is independent within each row. The rows are random windows of one pool of noise.

    Fresh noise for every query would take longer on a CPU than the rest of the generator's step.
    """
    batch, width = shape
    pool_key, window_key = jax.random.split(key)
    keys = query_keys(window_key, batch, axis_name)
    pool = jax.random.gumbel(pool_key, (max(_POOL_ROWS * width, _SMALLEST_POOL),))
    starts = jax.vmap(lambda key: jax.random.randint(key, (), 0, len(pool) - width + 1))(keys)
    return jax.vmap(lambda start: jax.lax.dynamic_slice(pool, (start,), (width,)))(starts)


def noisy_logits_of_draws(keys: Keys, drawn: Int[Array, "batch count"]) -> Float[Array, "batch count"]:
    """Given samples of a softmax, return logits plus Gumbel noise that would have ranked them first, in this order.

    Let each entity arrive again and again, at a rate of its probability. The arrivals are then independent samples, an
    exponential wait apart, and minus the log of an entity's first arrival time is its log probability plus Gumbel noise
    (Maddison, Tarlow and Minka, "A* Sampling", 2014). An entity's later arrivals get minus infinity.
    """
    count = drawn.shape[1]
    waits = jax.vmap(lambda key: jax.random.exponential(key, (count,)))(keys)
    arrival = jnp.cumsum(waits, axis=1).clip(min=jnp.finfo(waits.dtype).tiny)
    is_repeat = jnp.tril(drawn[:, :, None] == drawn[:, None, :], k=-1).any(axis=2)
    return jnp.where(is_repeat, -jnp.inf, -jnp.log(arrival))


def straight_through(noisy: Float[Array, "batch options"], temperature: float) -> Float[Array, "batch options"]:
    """Return a one-hot sample with the gradient of the Gumbel-Softmax, given logits plus Gumbel noise."""
    soft = jax.nn.softmax(noisy / temperature)
    return jax.nn.one_hot(noisy.argmax(axis=1), noisy.shape[1]) + (soft - stop_gradient(soft))
