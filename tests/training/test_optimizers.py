import chex
import jax
import numpy as np
import optax
import pytest

from tkg_jax import TkgError
from tkg_jax.steps import TrainState, adagrad, amsgrad, average_weights, evaluation_params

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


START = {
    "params": {"a": np.ones(4, np.float32), "b": np.ones(4, np.float32)},
    "batch_stats": {"var": np.ones(4, np.float32)},
}
STEPS = GRADIENTS[:6]
PATH = 1 - 0.1 * STEPS.cumsum(axis=0)
"""The weights after each step of SGD."""


def state_after_steps(optimizer):
    def step(state, gradient):
        gradients = {"params": {"a": gradient, "b": gradient}, "batch_stats": {"var": 0 * gradient}}
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates) | {
            "batch_stats": {"var": state.params["batch_stats"]["var"] / 2}
        }
        return TrainState(params, optimizer_state), None

    return jax.jit(lambda: jax.lax.scan(step, TrainState(START, optimizer.init(START)), STEPS)[0])()


def test_each_player_is_evaluated_at_its_own_optimizers_weights():
    """Under a constant rate, schedule-free SGD is evaluated at the plain mean of SGD's path."""
    free, labels = optax.contrib.schedule_free_sgd(0.1), {"params": {"a": "free", "b": "plain"}, "batch_stats": "free"}
    players = {
        "averaged": state_after_steps(optax.chain(optax.sgd(0.1), average_weights(0.5))),
        "partly free": state_after_steps(optax.multi_transform({"free": free, "plain": optax.sgd(0.1)}, labels)),
        "plain": state_after_steps(optax.sgd(0.1)),
    }
    average = np.average(PATH, axis=0, weights=2.0 ** np.arange(6))
    expected = {"averaged": (average, average), "partly free": (PATH.mean(axis=0), PATH[-1]), "plain": (PATH[-1],) * 2}
    found = evaluation_params(TrainState(*({name: state[part] for name, state in players.items()} for part in (0, 1))))
    for name, (a, b) in expected.items():
        chex.assert_trees_all_close(
            found[name], {"params": {"a": a, "b": b}, "batch_stats": {"var": np.full(4, 2**-6)}}, atol=1e-5
        )
    assert evaluation_params(players["plain"]) is players["plain"].params


def test_a_decay_of_one_is_refused():
    with pytest.raises(TkgError, match="below 1"):
        average_weights(1)
