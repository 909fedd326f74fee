"""What the training loop says about a run's result."""

import warnings
from functools import partial

import numpy as np
import pytest

import tkg_jax
from tests.helpers import frame_of
from tkg_jax import TkgWarning
from tkg_jax.evaluation.metrics import metrics_of
from tkg_jax.runs.loop import _is_at_chance


def test_a_run_that_ends_at_chance_says_so_and_names_a_setting_that_mends_it(graph, tmp_path):
    train = partial(tkg_jax.train, frame_of(graph), "distmult", dim=8, epochs=3, batch_size=100, progress=False)
    chance = 100 * np.mean(1 / np.arange(1, len(graph.entities) + 1))
    with pytest.warns(TkgWarning, match=rf"ended at chance.* random scores get {chance:.2f}.* --learning-rate"):
        train(out=tmp_path / "slow", learning_rate=1e-9)
    with warnings.catch_warnings(action="error", category=TkgWarning):
        train(out=tmp_path / "mended", learning_rate=0.1)


@pytest.mark.parametrize(("entities", "queries"), [(10, 40), (300, 200), (7128, 17882), (10**6, 10**5)])
def test_random_ranks_are_at_chance_until_some_answers_come_first(entities, queries):
    ranks = np.random.default_rng(0).integers(1, entities + 1, (100, queries))
    assert np.mean([_is_at_chance(metrics_of(of_run), entities) for of_run in ranks]) >= 0.95
    ranks[:, : max(queries // 10, 16)] = 1
    assert not any(_is_at_chance(metrics_of(of_run), entities) for of_run in ranks)


def test_a_score_that_is_barely_above_chance_counts_as_chance():
    assert _is_at_chance({"mrr": 0.0024, "queries": 17882}, entities=7128)
