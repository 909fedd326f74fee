"""The reward of a generator's fake, in forms that have a gradient although the fake is a discrete choice.

The reward of an entity is the critic's score, less `entropy_bonus` times the log of its chance. Its mean is then the
fakes' mean score plus the bonus times the entropy. Each function takes a bound generator and a bound critic.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Float, Key

from tkg_jax.completion.examples import Examples
from tkg_jax.completion.proposals import MASKED, Fakes, KnownAnswers
from tkg_jax.completion.sampling import gumbel_rows, noisy_logits_of_draws, query_keys, straight_through
from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.step import score_all
from tkg_jax.completion.wgan.generator import Generator


class Reward(NamedTuple):
    score: Float[Array, " batch"]
    """The critic's, of the fake."""
    entropy: Float[Array, " batch"]
    """The generator's, or an estimate of it without bias."""


def among_drawn(
    generator: Generator,
    critic: ScoringModel,
    key: Key[Array, ""],
    batch: Examples,
    fakes: Fakes,
    settings: CompletionSettings,
    axis_name: str | None,
) -> Reward:
    """The straight-through Gumbel-Softmax, cut to the entities with the highest noisy logits, which are those drawn.

    Score and entropy go through the same sample. Their gradients then cancel, for every draw and temperature,
    just where the generator is softmax(score / entropy_bonus).
    """
    inputs, table = generator.factors(batch.subject, batch.relation, batch.time)
    logits = jnp.sum(inputs[:, None] * table[fakes.drawn], axis=-1)
    noise = noisy_logits_of_draws(query_keys(key, len(logits), axis_name), fakes.drawn) - stop_gradient(logits)
    sample = straight_through(logits + noise, settings.temperature)
    scores = critic(batch.subject, batch.relation, batch.time, fakes.drawn)
    return Reward(jnp.sum(sample * scores, axis=1), -jnp.sum(sample * fakes.log_chance, axis=1))


def among_all(
    generator: Generator,
    critic: ScoringModel,
    key: Key[Array, ""],
    batch: Examples,
    known: KnownAnswers,
    settings: CompletionSettings,
    axis_name: str | None,
) -> Reward:
    """The exact entropy. The score is exact too, or that of a straight-through sample's mixture of all rows."""
    raw = generator(batch.subject, batch.relation, batch.time)
    logits = known.masked(raw, settings.mask, MASKED)
    log_chances = logits - jax.nn.logsumexp(logits, axis=1, keepdims=True)
    subject = critic.lookup(batch.subject)
    if settings.generator_gradient == "exact":
        # The `where` also keeps XLA from fusing the product with the sum that follows, which is slow on a CPU.
        scores = jnp.where(logits == MASKED, 0, score_all(critic, subject, batch, settings))
        score = _mean_under(raw, stop_gradient(log_chances), scores)
    else:
        noisy = logits + gumbel_rows(key, logits.shape, axis_name)
        row = _row_of_sample(noisy / settings.temperature, critic.entity_table())
        score = critic.score(subject, batch.relation, batch.time, row[:, None])[:, 0]
    entropy = _mean_under(raw, stop_gradient(log_chances), stop_gradient(-log_chances))
    return Reward(score, entropy if settings.entropy_bonus else stop_gradient(entropy))


@jax.custom_jvp
def _row_of_sample(
    noisy: Float[Array, "batch entities"], table: Float[Array, "entities width"]
) -> Float[Array, "batch width"]:
    """`straight_through(noisy, 1) @ table`, for a fixed table. Only its gradient needs a product with all entities."""
    return table[noisy.argmax(axis=1)]


@_row_of_sample.defjvp
def _row_of_sample_jvp(arguments: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    noisy, table = arguments
    _, change_of_sample = jax.jvp(jax.nn.softmax, (noisy,), tangents[:1])
    return _row_of_sample(noisy, table), change_of_sample @ table


@jax.custom_jvp
def _mean_under(
    logits: Float[Array, "batch entities"],
    log_chances: Float[Array, "batch entities"],
    values: Float[Array, "batch entities"],
) -> Float[Array, " batch"]:
    """The mean of fixed values v under the logits' softmax p. Its gradient is p (v - mean v).

    Written out, that takes half the passes over all entities that differentiating the softmax takes.
    """
    return jnp.sum(jnp.exp(log_chances) * values, axis=1)


@_mean_under.defjvp
def _mean_under_jvp(arguments: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]) -> tuple[Array, Array]:
    _, log_chances, values = arguments
    mean = _mean_under(*arguments)
    slope = jnp.exp(log_chances) * (values - mean[:, None])
    return mean, jnp.sum(slope * tangents[0], axis=1)
