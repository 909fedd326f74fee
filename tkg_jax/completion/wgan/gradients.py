"""The generator's objective, in forms that have a gradient although drawing a negative is a discrete choice."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float, Int, Key

from tkg_jax._util.settings import PASSED, Parts, is_zero
from tkg_jax.completion.samplers import Keys, query_keys
from tkg_jax.completion.wgan.generator import MASKED, Entities, GeneratorBatch, LogProbabilities
from tkg_jax.training.step import sum_over_devices

_LEAST_SPREAD = 1e-5
"""The smallest standard deviation that scores are divided by. Closer scores differ mostly by rounding."""
_POOL_ROWS = 16
"""The pool of noise in `gumbel_rows` is as long as this many rows, unless `_SMALLEST_POOL` is longer."""
_SMALLEST_POOL = 2**16
"""The fewest values in that pool."""


class GradientInput(NamedTuple):
    """What a generator's gradient is estimated from."""

    log_prob: Callable[[Entities], LogProbabilities]
    """The generator's `log_prob` for this batch. Only this and `logits` have a gradient."""
    logits: Callable[[Entities], LogProbabilities]
    """The same up to a constant for each query, which may be quicker."""
    drawn: Int[Array, "batch negatives"]
    """The generator's samples."""
    drawn_log_prob: LogProbabilities
    """The log probabilities with which they were drawn."""
    batch: GeneratorBatch
    """The queries, with the critic after its updates."""
    share: Float[Array, " batch"]
    """Each query's weight, as a share of that of all devices' queries."""
    key: Key[Array, ""]
    settings: Any
    axis_name: str | None

    def scores(self) -> Float[Array, "batch negatives"]:
        """Return the critic's scores of the drawn entities."""
        return self.batch.critic(self.batch.subject, self.batch.relation, self.batch.time, self.drawn)


class Reward(NamedTuple):
    """The two terms that the generator maximises, for each query, or numbers that have their gradients."""

    score: Float[Array, " batch"]
    """The critic's score of the generated negative."""
    entropy: Float[Array, " batch"]
    """The entropy of the generator's distribution, or an estimate of it."""


def straight_through_gradient(given: GradientInput) -> Reward:
    """Return the reward of a hard Gumbel-Softmax sample. The setting `relaxation` says which entities it spans."""
    return given.settings.relaxation(given)


def relax_drawn(given: GradientInput) -> Reward:
    """Return the reward under a straight-through Gumbel-Softmax that spans only the drawn entities.

    These are the entities with the highest noisy logits. The score and the entropy are estimated from the same sample,
    so their gradients cancel, for every draw and temperature, exactly when the generator is softmax(score /
    entropy_bonus).
    """
    logits, keys = given.logits(given.drawn), query_keys(given.key, len(given.drawn), given.axis_name)
    noise = noisy_logits_of_draws(keys, given.drawn) - stop_gradient(logits)
    sample = straight_through(logits + noise, given.settings.temperature)
    scores = standardised(given.scores()) if given.settings.standardise else given.scores()
    return Reward(jnp.sum(sample * scores, axis=1), -jnp.sum(sample * given.drawn_log_prob, axis=1))


def relax_all(given: GradientInput) -> Reward:
    """Return the reward under a straight-through Gumbel-Softmax over all candidates, through the critic's slope."""
    batch, critic, softmax = given.batch, given.batch.critic, _CandidateSoftmax.of(given)
    noisy = softmax.masked + gumbel_rows(given.key, softmax.logits.shape, given.axis_name)
    table = critic.entity_table() if batch.candidates.stride == 1 else critic.lookup(batch.candidates.entities[0])
    row = _row_of_sample(noisy / given.settings.temperature, table)
    score = critic.score(critic.lookup(batch.subject), batch.relation, batch.time, row[:, None])[:, 0]
    return Reward(score, softmax.entropy(given))


def exact_gradient(given: GradientInput) -> Reward:
    """Return the expected score over all candidates, which the critic must therefore score."""
    batch, critic, softmax = given.batch, given.batch.critic, _CandidateSoftmax.of(given)
    subject = critic.lookup(batch.subject)
    if batch.candidates.stride == 1:
        scores = critic.score_all(
            subject, batch.relation, batch.time[0] if given.settings.batch_by_time else batch.time
        )
    else:
        scores = critic.score_shared(subject, batch.relation, batch.time, critic.lookup(batch.candidates.entities[0]))
    # The `where` also keeps XLA from fusing the product with the sum that follows, which is slow on a CPU.
    scores = jnp.where(softmax.log_probs < MASKED / 2, 0, scores)
    return Reward(_expected_value(softmax.logits, softmax.log_probs, scores), softmax.entropy(given))


def reinforce_gradient(given: GradientInput) -> Reward:
    """Return the means over the drawn entities, with the gradient of REINFORCE (Williams, 1992).

    A sample's baseline is the mean of its query's other samples, or the batch's mean if each query has only one.
    """
    log_probs, count = given.log_prob(given.drawn), given.drawn.shape[1]

    def mean(values: Float[Array, "batch negatives"]) -> Float[Array, " batch"]:
        if count > 1:
            baseline = (values.sum(axis=1, keepdims=True) - values) / (count - 1)
        else:
            baseline = sum_over_devices(given.share @ values, given.axis_name)
        return jnp.mean(values + (values - baseline) * (log_probs - stop_gradient(log_probs)), axis=1)

    return Reward(mean(given.scores()), mean(-given.drawn_log_prob))


# A run cannot save a function that was passed to `train`. The entries under `PASSED` let it open and predict anyway.
GRADIENTS = Parts(
    "generator_gradient",
    {
        "straight-through": straight_through_gradient,
        "exact": exact_gradient,
        "reinforce": reinforce_gradient,
        PASSED: reinforce_gradient,
    },
)
RELAXATIONS = Parts("relaxation", {"all": relax_all, "drawn": relax_drawn, PASSED: relax_all})


class _CandidateSoftmax(NamedTuple):
    """The generator's distribution over all candidates."""

    logits: Float[Array, "batch candidates"]
    masked: Float[Array, "batch candidates"]
    log_probs: Float[Array, "batch candidates"]
    """These have no gradient."""

    @classmethod
    def of(cls, given: GradientInput) -> Self:
        logits = given.logits(given.batch.candidates.entities)
        masked = given.batch.masked(logits)
        return cls(logits, masked, stop_gradient(masked - jax.nn.logsumexp(masked, axis=1, keepdims=True)))

    def entropy(self, given: GradientInput) -> Float[Array, " batch"]:
        """Return the entropy over all entities, of which each candidate stands for `stride`."""
        entropy = _expected_value(self.logits, self.log_probs, -self.log_probs)
        entropy += math.log(given.batch.candidates.stride)
        return stop_gradient(entropy) if is_zero(given.settings.entropy_bonus) else entropy


def standardised(scores: Float[Array, "batch negatives"]) -> Float[Array, "batch negatives"]:
    """Scale each query's scores to mean 0 and deviation 1, so that growing scores never outweigh the entropy bonus."""
    deviation = scores - scores.mean(axis=1, keepdims=True)
    return deviation / deviation.std(axis=1, keepdims=True).clip(min=_LEAST_SPREAD)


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
