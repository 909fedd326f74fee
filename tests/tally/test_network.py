import chex
import jax
import numpy as np
import pytest

from tests.helpers import float64, randomised
from tests.tally import formulas
from tkg_jax.steps import tally_step
from tkg_jax.tally import columns as col
from tkg_jax.tally.epoch import initial_state, train_steps
from tkg_jax.tally.pretrained import load_shipped, shipped_file
from tkg_jax.tally.settings import TallySettings
from tkg_jax.training.step import Hyperparameters

PARAMS = randomised(load_shipped("forecasting"), scale=0.1)


def random_batch(queries=16):
    """With padding, other true answers, and answers that are not listed."""
    rng = np.random.default_rng(0)
    evidence = rng.exponential(size=(queries, 1 + col.CANDIDATES, col.COLUMNS)).astype(np.float32)
    evidence[:, 0, : col.COUNTS] *= 30
    evidence[::2, 40:] = 0
    labels = np.where(rng.random((queries, col.CANDIDATES)) < 0.1, -1, 0).astype(np.int8)
    labels[np.arange(3, queries), np.arange(3, queries)] = 1
    return evidence, labels


def test_the_step_is_the_formula():
    evidence, labels = random_batch()
    listed, tail, loss = tally_step(PARAMS, evidence, labels, 0.3)
    expected = formulas.step(float64(PARAMS), evidence, labels, 0.3)
    chex.assert_trees_all_close((listed[evidence[:, 1:, col.IS_LISTED] > 0], tail, loss), expected, rtol=1e-4)
    np.testing.assert_allclose(np.exp(listed).sum(axis=1) + np.exp(tail), 1, rtol=1e-5)


def test_training_descends_the_steps_loss():
    settings, batch = TallySettings(optimizer="sgd", schedule="constant", learning_rate=0.5), random_batch()
    stretch, start = jax.tree.map(lambda rows: np.stack([0 * rows, rows]), batch), initial_state(PARAMS, settings)
    state, sums = jax.jit(train_steps)(start, None, stretch, Hyperparameters(settings, 1), np.array([1, 2]))
    expected, gradients = jax.jit(jax.value_and_grad(lambda params: tally_step(params, *batch).loss))(PARAMS)
    assert sums == {"loss": pytest.approx(float(expected), rel=1e-5), "steps": 1}
    chex.assert_trees_all_close(state.params, jax.tree.map(lambda p, g: p - 0.5 * g, PARAMS, gradients), atol=1e-5)


def test_the_shipped_weights_are_small_and_differ_by_task():
    files = {shipped_file(name).read_bytes() for name in ("forecasting", "completion", "streams")}
    assert len(files) == 3 and sum(map(len, files)) < 1_000_000
