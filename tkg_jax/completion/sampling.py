"""Drawing entities. Each query has its own key, so draws do not depend on how a batch is split over devices."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

Keys = Key[Array, " batch"]

_POOL_ROWS = 16
_SMALLEST_POOL = 2**16
"""The pool of `gumbel_rows` holds that many rows, and at least this many values."""


def query_keys(key: Key[Array, ""], batch: int, axis_name: str | None) -> Keys:
    first = 0 if axis_name is None else jax.lax.axis_index(axis_name) * batch
    return jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(batch))


def draw_others(keys: Keys, answer: Int[Array, " batch"], count: int, entities: int) -> Int[Array, "batch count"]:
    """Uniformly, among all entities but the answer."""
    offsets = jax.vmap(lambda key: jax.random.randint(key, (count,), 1, entities))(keys)
    return (answer[:, None] + offsets) % entities


def whole_blocks(entities: int) -> int:
    """The number of logits that `draw_from_softmax` takes. Pad the table: padding the logits is a slow pass."""
    return entities + -entities % math.isqrt(entities)


def draw_from_softmax(
    keys: Keys, logits: Float[Array, "batch whole_blocks"], count: int
) -> tuple[Int[Array, "batch count"], Float[Array, "batch 1"]]:
    """Samples with replacement, and the log of the softmax's denominator.

    It picks a block of entities and then one inside it, which avoids noise or a running sum over them all.
    """
    batch, size = len(logits), math.isqrt(logits.shape[1])
    blocks, peak = logits.reshape(batch, -1, size), logits.max(axis=1)[:, None, None]
    # Without the barrier, XLA sums all the logits again for the denominator.
    totals = jax.lax.optimization_barrier(jnp.exp(blocks - peak).sum(axis=2))
    chance = 1 - jax.vmap(lambda key: jax.random.uniform(key, (2, count)), out_axes=1)(keys)
    block = _invert(totals[:, None], chance[0])
    inside = _invert(jnp.exp(blocks[jnp.arange(batch)[:, None], block] - peak), chance[1])
    return block * size + inside, peak[:, 0] + jnp.log(totals.sum(axis=1, keepdims=True))


def _invert(weights: Float[Array, "*n options"], chance: Float[Array, "*n"]) -> Int[Array, "*n"]:
    """The first option at which the running share reaches `chance`, a number in (0, 1]."""
    options = weights.shape[-1]
    running = jnp.matmul(weights, jnp.triu(jnp.ones((options, options))), precision="highest")
    return jnp.sum(running < chance[..., None] * running[..., -1:], axis=-1)


def gumbel_rows(key: Key[Array, ""], shape: tuple[int, ...], axis_name: str | None) -> Float[Array, "batch width"]:
    """Gumbel noise that is independent within a row. Each row is a random window of one pool.

    Fresh noise for every query would take longer on a CPU than the rest of the generator's step.
    """
    batch, width = shape
    pool_key, window_key = jax.random.split(key)
    keys = query_keys(window_key, batch, axis_name)
    pool = jax.random.gumbel(pool_key, (max(_POOL_ROWS * width, _SMALLEST_POOL),))
    starts = jax.vmap(lambda key: jax.random.randint(key, (), 0, len(pool) - width + 1))(keys)
    return jax.vmap(lambda start: jax.lax.dynamic_slice(pool, (start,), (width,)))(starts)


def noisy_logits_of_draws(keys: Keys, drawn: Int[Array, "batch count"]) -> Float[Array, "batch count"]:
    """For samples of a softmax, the logits plus Gumbel noise that would have ranked them first, in this order.

    Let each entity arrive again and again, at a rate of its chance. The arrivals are then independent samples, an
    exponential wait apart, and minus the log of an entity's first arrival time is its log chance plus Gumbel noise
    (Maddison, Tarlow and Minka, "A* Sampling", 2014). An entity's later arrivals get minus infinity.
    """
    count = drawn.shape[1]
    waits = jax.vmap(lambda key: jax.random.exponential(key, (count,)))(keys)
    arrival = jnp.cumsum(waits, axis=1).clip(min=jnp.finfo(waits.dtype).tiny)
    is_repeat = jnp.tril(drawn[:, :, None] == drawn[:, None, :], k=-1).any(axis=2)
    return jnp.where(is_repeat, -jnp.inf, -jnp.log(arrival))


def straight_through(noisy: Float[Array, "batch options"], temperature: float) -> Float[Array, "batch options"]:
    """From logits plus Gumbel noise: a one-hot sample of their softmax, with the gradient of the Gumbel-Softmax."""
    soft = jax.nn.softmax(noisy / temperature)
    return jax.nn.one_hot(noisy.argmax(axis=1), noisy.shape[1]) + (soft - jax.lax.stop_gradient(soft))
