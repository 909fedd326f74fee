"""What the training loop says about a run's result."""

import warnings
from functools import partial

import numpy as np
import pytest

import tkg_jax
from tests.helpers import frame_of, graph_of, random_facts
from tkg_jax import TkgWarning
from tkg_jax._util.compile_time import count_compilations
from tkg_jax.evaluation.metrics import metrics_of
from tkg_jax.runs.stopping import _is_at_chance
from tkg_jax.training.trainer import Trainer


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


def test_ranking_is_compiled_while_the_first_epoch_trains(tmp_path, monkeypatch):
    def validate(trainer, *arguments, original=Trainer.validate):
        with count_compilations() as compiled:
            result = original(trainer, *arguments)
        in_validation.extend(compiled.names)
        return result

    in_validation, graph = [], graph_of(random_facts(0, entities=11), entities=11)  # No other test has this size.
    monkeypatch.setattr(Trainer, "validate", validate)
    with count_compilations(all_threads=True) as in_all, count_compilations() as in_this_thread:
        run = tkg_jax.train(graph, "distmult", out=tmp_path, dim=2, epochs=1, progress=False)
    assert in_validation == [] and in_all.count > in_this_thread.count
    (entry,) = run.log
    assert 0 < entry["compile_seconds"] < entry["train_seconds"]
    assert entry["facts_per_second"] == len(graph.train) / (entry["train_seconds"] - entry["compile_seconds"])
