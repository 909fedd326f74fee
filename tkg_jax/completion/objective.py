"""The losses that compare a fact's score with its negatives' scores, and the constraints on the weights."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from tkg_jax._util.settings import PASSED, Parts

Loss = Float[Array, " batch"]
Weights = Float[Array, "*rows width"]
Constraint = Callable[[Weights, float], Weights]

_ROUNDING = 1e-5
"""The relative error that rounding can leave in the length of a row that was scaled to the bound."""


class Contrast(NamedTuple):
    """The scores of facts and of their negatives, as a loss gets them. Higher is better."""

    positive: Float[Array, " batch"]
    negative: Float[Array, "batch negatives"]
    weight: Float[Array, "batch negatives"]
    """How many ordinary negatives each one counts as: 1 unless the sampler says otherwise, and 0 to leave it out."""

    def mean(self, values: Float[Array, "batch negatives"]) -> Float[Array, " batch"]:
        """Return the weighted mean of the values over each fact's negatives."""
        return jnp.sum(self.weight * values, axis=1) / jnp.maximum(self.weight.sum(axis=1), 1e-30)


def wasserstein(scores: Contrast, margin: float) -> Loss:
    """Return the mean score of each fact's negatives minus its own score."""
    return scores.mean(scores.negative) - scores.positive


def lipschitz_penalty(scores: Contrast, bound: float) -> Loss:
    """Return how far each fact's score exceeds its negatives' by more than the bound, on average.

    This is the Lipschitz condition if any two entities are a distance of 1 apart. It cancels the Wasserstein loss's
    gradient on those negatives, so the sum of the two is `hinge` minus the bound.
    """
    return scores.mean(jax.nn.relu(scores.positive[:, None] - scores.negative - bound))


def hinge(scores: Contrast, margin: float) -> Loss:
    """Return how far each fact's lead over its negatives falls short of the margin, on average."""
    return scores.mean(jax.nn.relu(margin - scores.positive[:, None] + scores.negative))


def logistic(scores: Contrast, margin: float) -> Loss:
    """Return the binary cross-entropy of each fact and its negatives.

    The margin is added to all scores first, since those of a distance model are never positive.
    """
    return (jax.nn.softplus(-scores.positive - margin) + scores.mean(jax.nn.softplus(scores.negative + margin))) / 2


def softmax(scores: Contrast, margin: float) -> Loss:
    """Return the cross-entropy of each fact among itself and its negatives."""
    logits = jnp.column_stack([scores.positive, scores.negative + jnp.log(scores.weight)])
    return jax.nn.logsumexp(logits, axis=1) - scores.positive


def unconstrained(weights: Weights, bound: float) -> Weights:
    return weights


def clip_weights(weights: Weights, bound: float) -> Weights:
    return weights.clip(-bound, bound)


def shorten_rows(weights: Weights, bound: float) -> Weights:
    """Scale each row that is longer than the bound down to that length."""
    return weights * bound / jnp.linalg.norm(weights, axis=-1, keepdims=True).clip(min=bound)


# A function passed to `train` is saved only as the name `PASSED`. These placeholders let such a run load and predict.
LOSSES = Parts(
    "loss", {"wasserstein": wasserstein, "margin": hinge, "logistic": logistic, "softmax": softmax, PASSED: softmax}
)
CONSTRAINTS = Parts(
    "constraint", {"none": unconstrained, "clip": clip_weights, "norm": shorten_rows, PASSED: unconstrained}
)


def register_loss(name: str, loss: Callable[[Contrast, float], Loss]) -> None:
    """Add a loss for completion models, as a value of the setting `loss`.

    Args:
        name: what the setting calls it.
        loss: from the scores of facts and their negatives, and the setting `margin`, to a loss per fact.
    """
    LOSSES.register(name, loss)


def parse_bounds(bounds: str) -> dict[str, float]:
    """Return each table's bound, from a text such as `time:0.1,relation:2`."""
    pairs = [entry.partition(":") for entry in bounds.split(",") if entry.strip()]
    return {table.strip(): float(bound) for table, _, bound in pairs}


def constrain(params: PyTree, constraint: Constraint, bound: float, bounds: str) -> PyTree:
    """Constrain each table to its entry in `bounds`, or to `bound` if it has none.

    That makes every built-in critic Lipschitz in its entities' rows.
    """
    by_table = parse_bounds(bounds)
    tables = jax.tree.map_with_path(
        lambda path, table: constraint(table, by_table.get(path[-1].key, bound)), params["params"]
    )
    return params | {"params": tables}


def share_at_bound(
    params: PyTree, constraint: Constraint, bound: float, bounds: str, rows: int | None = None
) -> Float[Array, ""]:
    """Return the share of the weights that the constraint would keep from growing.

    With `rows`, it reads at most so many evenly spaced rows of each table.
    """

    def grow(table: Weights) -> Weights:
        sample = table[:: math.ceil(len(table) / rows)] if rows and table.ndim else table
        return sample * (1 + 2 * _ROUNDING)

    grown = {"params": jax.tree.map(grow, params["params"])}
    tables = zip(jax.tree.leaves(grown), jax.tree.leaves(constrain(grown, constraint, bound, bounds)), strict=True)
    shares = [jnp.mean(jnp.abs(after) < jnp.abs(before) * (1 - _ROUNDING)) for before, after in tables]
    sizes = jnp.array([float(table.size) for table in jax.tree.leaves(params["params"])])
    return jnp.average(jnp.array(shares), weights=sizes)
