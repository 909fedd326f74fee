import jax
import numpy as np

from tkg_jax.steps import adagrad, amsgrad

# Shrinking gradients make the running maximum matter.
GRADIENTS = np.random.default_rng(0).normal(size=(200, 4)) * np.geomspace(1, 1e-3, 200)[:, None] * [1, 1e-3, 1e-6, 0]


def updates_of(optimizer):
    def step(state, gradient):
        return optimizer.update(gradient, state)[::-1]

    return jax.lax.scan(step, optimizer.init(np.zeros(4, np.float32)), GRADIENTS)[1]


def test_amsgrad_follows_pytorch():
    mean = square = peak = np.zeros(4)
    for step, (gradient, update) in enumerate(zip(GRADIENTS, np.array(updates_of(amsgrad(1e-3))), strict=True), 1):
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        peak = np.maximum(peak, square)
        expected = -1e-3 * mean / (1 - 0.9**step) / (np.sqrt(peak / (1 - 0.999**step)) + 1e-8)
        np.testing.assert_allclose(update, expected, rtol=1e-3, atol=1e-10)


def test_amsgrad_takes_a_schedule():
    rates = 1e-3 / (1 + np.arange(len(GRADIENTS)))
    expected = rates[:, None] * updates_of(amsgrad(1.0))
    np.testing.assert_allclose(updates_of(amsgrad(lambda step: 1e-3 / (1 + step))), expected, rtol=1e-5)


def test_adagrad_follows_pytorch():
    expected = -0.1 * GRADIENTS / (np.sqrt(np.cumsum(GRADIENTS**2, axis=0)) + 1e-10)
    np.testing.assert_allclose(updates_of(adagrad(0.1)), expected, rtol=2e-3)
