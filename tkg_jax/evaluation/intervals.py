"""95% intervals and tests, for a mean over queries and for a mean over seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # Its parts are slow to import, and load on first use.
from jaxtyping import Float, Int

Interval = list[float] | None
"""The two ends of an interval, or None where there is too little data to estimate it."""

_LEVEL = 0.95
_RESAMPLES = 2000
_VALUES_AT_ONCE = 1_000_000


class Estimate(NamedTuple):
    """A mean, its standard error, and the degrees of freedom of Student's t."""

    mean: float
    error: float
    freedom: float

    @property
    def interval(self) -> list[float]:
        return [self.mean + float(self.error * end) for end in scipy.stats.t.interval(_LEVEL, self.freedom)]

    @property
    def p(self) -> float:
        """The two-sided p-value of a true mean of 0."""
        if not self.error:
            return float(self.mean == 0)
        return float(2 * scipy.stats.t.sf(abs(self.mean) / self.error, self.freedom))


def over_snapshots(values: Float[np.ndarray, " facts"], times: Int[np.ndarray, " facts"]) -> Interval:
    estimate = estimate_over_snapshots(values, times)
    return estimate.interval if estimate else None


def estimate_over_snapshots(values: Float[np.ndarray, " facts"], times: Int[np.ndarray, " facts"]) -> Estimate | None:
    """Estimate the values' mean by resampling whole snapshots, since the facts of one time are hard together.

    The bootstrap gives the standard error, and Student's t the width: its own percentiles are too narrow for the
    handful of snapshots that a yearly set has.
    """
    _, snapshot = np.unique(times, return_inverse=True)
    sums, counts = np.bincount(snapshot, values), np.bincount(snapshot)
    if (snapshots := len(sums)) < 2:
        return None
    resampled = scipy.stats.bootstrap(
        (sums, counts),
        lambda sums, counts, axis: sums.sum(axis) / counts.sum(axis),
        paired=True,
        n_resamples=_RESAMPLES,
        batch=max(_VALUES_AT_ONCE // snapshots, 1),
        method="percentile",
        rng=np.random.default_rng(0),
    )
    # A bootstrap's variance is too small by this factor.
    error = resampled.standard_error * np.sqrt(snapshots / (snapshots - 1))
    return Estimate(float(values.mean()), error, snapshots - 1)


def over_seeds(scores: Sequence[float], baseline: Sequence[float] | None = None) -> Interval:
    estimate = estimate_over_seeds(scores, baseline)
    has_seeds = len(scores) > 1 and (baseline is None or len(baseline) > 1)
    return estimate.interval if estimate and has_seeds else None


def estimate_over_seeds(scores: Sequence[float], baseline: Sequence[float] | None = None) -> Estimate | None:
    """Estimate the scores' mean, or by Welch's method its lead over the baseline's. A lone score counts as exact."""
    groups = [group for group in (scores, baseline) if group is not None and len(group) > 1]
    if not groups:
        return None
    sizes = np.array([len(group) for group in groups])
    variances = np.array([np.var(group, ddof=1) for group in groups]) / sizes
    freedom = variances.sum() ** 2 / np.sum(variances**2 / (sizes - 1)) if variances.any() else 1
    mean = np.mean(scores) - (0 if baseline is None else np.mean(baseline))
    return Estimate(float(mean), np.sqrt(variances.sum()), freedom)


def holm(p_values: Sequence[float]) -> list[float]:
    """Apply Holm's (1979) correction, so that a level bounds the chance of any false finding among all the tests."""
    order = np.argsort(p_values)
    stepped = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return np.minimum(stepped, 1)[np.argsort(order)].tolist()
