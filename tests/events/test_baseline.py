"""The baseline of a backtest, against its formula."""

import numpy as np
import pytest

from tkg_jax.events.activity import WHOLE, GroupedHistory
from tkg_jax.events.baseline import HALF_LIVES, Frequency


@pytest.mark.parametrize("drift", [0, 0.05, 0.5])
def test_the_half_life_and_the_scale_come_from_the_past_alone(drift):
    rng, top, cutoff = np.random.default_rng(0), 3, 130
    logits = rng.normal(size=9) + np.cumsum(drift * rng.normal(size=(150, 9)), axis=0)
    has = rng.random(logits.shape) < 1 / (1 + np.exp(logits.mean(axis=1, keepdims=True) - logits))
    has[0], has[:, 0] = True, has[:, 0] | ~has.any(axis=1)

    def shares(day, half_life):
        return np.average(has[:day], axis=0, weights=0.5 ** (np.arange(day)[::-1] / half_life))

    def listed(day, half_life):
        return np.argsort(-shares(day, half_life).astype(np.float32), kind="stable")[:top]

    days = range(cutoff - 100, cutoff)
    hits = [sum(has[day, listed(day, half_life)].sum() for day in days) for half_life in HALF_LIVES]
    best = HALF_LIVES[np.argmax(hits)]
    scale = (max(hits) + 1) / (sum(shares(day, best)[listed(day, best)].sum() for day in days) + 1)

    day, entity = np.nonzero(has)
    history = GroupedHistory(np.column_stack([entity, 0 * day, 0 * day, day]))
    for first in 5, cutoff:
        baseline = Frequency(history, np.ones(9, bool), top, first)
        baseline.advance(cutoff)
        assert baseline.likeliest()[:, 0].tolist() == listed(cutoff, best).tolist()
        expected = (scale * shares(cutoff, best)).clip(max=1)
        np.testing.assert_allclose(baseline.probabilities(history.groups[WHOLE].triples), expected)
