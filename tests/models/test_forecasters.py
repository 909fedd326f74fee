"""What every forecaster must do. A new entry in `FORECASTERS` inherits it."""

import chex
import jax
import numpy as np
import pytest

import tkg_jax
from tests.helpers import graph_of, random_facts, randomised
from tkg_jax.data import Graph, sample_graph
from tkg_jax.evaluation import Queries
from tkg_jax.progress import ignore_progress
from tkg_jax.training.methods import FORECASTERS

FACTS = random_facts(0, 250, entities=8, relations=2)
SUBJECTS, RELATIONS = np.divmod(np.arange(27), 3)
"""Entity 8 and relation 2 never occur."""


def bind(model, facts):
    graph, method = graph_of(facts), FORECASTERS[model]
    return method(model, graph, method.choose_settings(model, graph, {}))


@pytest.fixture(scope="module", params=FORECASTERS)
def model(request):
    return request.param


@pytest.fixture(scope="module")
def score(model):
    params = randomised(jax.eval_shape(bind(model, FACTS).init).params, scale=0.2)

    def scores(facts, side, time, horizon, rows=slice(None)):
        return np.array(
            bind(model, facts).scorer(params)(Queries(side, SUBJECTS[rows], RELATIONS[rows], time, horizon))
        )

    return scores


@pytest.mark.parametrize(("time", "horizon"), [(9, 9), (11, 9)])
def test_no_score_depends_on_facts_at_the_horizon_or_later(score, time, horizon):
    other = random_facts(1, 250)
    rewritten = np.concatenate([FACTS[FACTS[:, 3] < horizon], other[other[:, 3] >= horizon]])
    for side in "object", "subject":
        before = score(FACTS, side, time, horizon)
        assert np.isfinite(before).all()
        np.testing.assert_allclose(score(rewritten, side, time, horizon), before, rtol=1e-5, atol=1e-5)
        assert np.abs(score(FACTS, side, time, horizon - 1) - before).max() > 1e-3, "the past must matter"


def test_a_horizon_past_the_query_reveals_nothing(score):
    np.testing.assert_array_equal(score(FACTS, "object", 9, 12), score(FACTS, "object", 9, 9))


def test_no_score_depends_on_its_batch_or_padding(score):
    together = score(FACTS, "object", 10, 10)
    for rows in [4], [7, 4, 4, 4, 0] * 40:
        np.testing.assert_allclose(score(FACTS, "object", 10, 10, rows), together[rows], rtol=1e-5, atol=1e-5)


def test_it_learns_and_reloads_with_few_compilations(model, tmp_path, compilations):
    graph = sample_graph(days=40, facts_per_day=60)
    with compilations() as compiled:
        run = tkg_jax.train(graph, model, out=tmp_path, epochs=2, progress=False)
    assert compiled.count("train_steps") <= 2
    assert 0 < len(compiled) < 40
    for history in "single-step", "multi-step", "train-only":
        result = tkg_jax.evaluate(run, history=history)
        assert result.metrics["mrr"] > 0.35
    np.testing.assert_array_equal(tkg_jax.evaluate(tmp_path, history=history).ranks["object"], result.ranks["object"])


def test_training_never_reads_the_test_split(model):
    other = random_facts(1, 250)
    methods = bind(model, FACTS), bind(model, np.concatenate([FACTS[FACTS[:, 3] < 10], other[other[:, 3] >= 10]]))
    chex.assert_trees_all_equal(*(method.train_epoch(method.init(), 1, ignore_progress) for method in methods))


def test_a_random_split_is_refused_before_anything_is_written(model, tmp_path):
    graph = Graph(tuple("abcdefgh"), ("r", "s"), FACTS[:150], FACTS[150:200], FACTS[200:])
    with pytest.raises(tkg_jax.TkgError, match="overlap in time"):
        tkg_jax.train(graph, model, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
