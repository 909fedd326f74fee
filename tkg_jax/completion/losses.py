"""Losses of a fact's score against its negatives' scores."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Loss = Float[Array, " batch"]


class Contrast(NamedTuple):
    """The scores of facts and of their negatives. Higher is better."""

    positive: Float[Array, " batch"]
    negative: Float[Array, "batch negatives"]
    weight: Float[Array, "batch negatives"]
    """How many plain negatives each one counts as: 1 unless the sampler says otherwise, and 0 to leave it out."""

    def mean(self, values: Float[Array, "batch negatives"]) -> Float[Array, " batch"]:
        """Over each fact's negatives, by their weights."""
        return jnp.sum(self.weight * values, axis=1) / jnp.maximum(self.weight.sum(axis=1), 1e-30)


def wasserstein(scores: Contrast, margin: float) -> Loss:
    return scores.mean(scores.negative) - scores.positive


def hinge(scores: Contrast, margin: float) -> Loss:
    return scores.mean(jax.nn.relu(margin - scores.positive[:, None] + scores.negative))


def logistic(scores: Contrast, margin: float) -> Loss:
    """The margin shifts the scores, since those of a distance model are never positive."""
    return (jax.nn.softplus(-scores.positive - margin) + scores.mean(jax.nn.softplus(scores.negative + margin))) / 2


def softmax(scores: Contrast, margin: float) -> Loss:
    logits = jnp.column_stack([scores.positive, scores.negative + jnp.log(scores.weight)])
    return jax.nn.logsumexp(logits, axis=1) - scores.positive


LOSSES: dict[str, Callable[[Contrast, float], Loss]] = {
    "wasserstein": wasserstein,
    "margin": hinge,
    "logistic": logistic,
    "softmax": softmax,
}
