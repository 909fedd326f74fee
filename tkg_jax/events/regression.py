"""The logistic regression behind the probability of an event.

Its products are `einsum`s, which stay on one thread. At this size, BLAS's threads spend more time waiting than working.
"""

import numpy as np
import scipy  # Its parts are slow to import, and load on first use.
from jaxtyping import Bool, Float

Features = Float[np.ndarray, "examples features"]
Weights = Float[np.ndarray, " features+1"]
"""A weight for each feature, and then the intercept."""

_PENALTY_PER_EXAMPLE = 0.004
"""The ridge penalty grows with the examples, since those of one snapshot or one fact are far from independent."""
_INTERCEPT_PENALTY = 0.01
"""This penalty only keeps the intercept finite where nothing has happened."""
_CONVERGED = 1e-5
"""A step that promises to lower the loss by less is the last."""


def probabilities(features: Features, weights: Weights) -> Float[np.ndarray, " examples"]:
    return scipy.special.expit(np.einsum("ef,f->e", features, weights[:-1]) + weights[-1])


def rising_fit(features: Features, happened: Bool[np.ndarray, " examples"]) -> Weights:
    """Fit a regression that gives its first feature, the model's log probability, no negative weight.

    It has no lower bound, so such a weight would make a certainty of whatever the model rules out.
    """
    weights = logistic_regression(features, happened)
    return weights if weights[0] >= 0 else np.append(0, logistic_regression(features[:, 1:], happened))


def logistic_regression(features: Features, happened: Bool[np.ndarray, " examples"]) -> Weights:
    """Fit under a ridge penalty, by Newton's method. A backtest fits one for each period, and SciPy's is too slow."""
    mean = features.mean(axis=0, dtype=float)
    inputs = np.ascontiguousarray(np.vstack([(features - mean).T, np.ones(len(features))]))
    penalty = np.append(np.full(len(mean), _PENALTY_PER_EXAMPLE * len(features)), _INTERCEPT_PENALTY)

    def loss_of(weights: Weights) -> tuple[float, Float[np.ndarray, " examples"]]:
        """Return the loss and the examples' probabilities."""
        probability = scipy.special.expit(np.einsum("fe,f->e", inputs, weights))
        likelihood = np.where(happened, probability, 1 - probability).clip(min=np.finfo(float).tiny)
        return np.sum(penalty * weights**2) / 2 - np.log(likelihood).sum(), probability

    weights, gain = np.zeros(len(penalty)), np.inf
    weights[-1] = np.log((happened.sum() + 1) / (np.sum(~happened) + 1))
    loss, probability = loss_of(weights)
    rounded = inputs.astype(np.float32)  # The Hessian sets only the pace, and not where the steps end.
    while gain > _CONVERGED:
        gradient = np.einsum("fe,e->f", inputs, probability - happened) + penalty * weights
        scaled = rounded * np.sqrt(probability * (1 - probability), dtype=np.float32)
        step = np.linalg.solve(_gram(scaled) + np.diag(penalty), gradient)
        while (trial := loss_of(weights - step))[0] > loss and np.sum(gradient * step) > _CONVERGED:
            step /= 2
        weights, (loss, probability), gain = weights - step, trial, np.sum(gradient * step)
    return np.append(weights[:-1], weights[-1] - np.sum(weights[:-1] * mean))


def _gram(rows: Float[np.ndarray, "features examples"]) -> Float[np.ndarray, "features features"]:
    """Return the rows' inner products, each computed once."""
    products = np.empty((len(rows), len(rows)))
    for number, row in enumerate(rows):
        products[number, number:] = products[number:, number] = np.einsum("fe,e->f", rows[number:], row)
    return products
