"""What every forecaster must do. A new entry in `FORECASTERS` inherits it."""

import shutil
from dataclasses import replace
from functools import partial

import chex
import jax
import numpy as np
import pandas as pd
import pytest

import tkg_jax
from tests.forecasting.small import FACTS, LEARNED, RELATIONS, SUBJECTS, small, step_arguments, step_at
from tests.helpers import trainer_of, weights_of
from tkg_jax._util.progress import ignore_progress
from tkg_jax.data import Graph, sample_graph
from tkg_jax.evaluation import Queries
from tkg_jax.forecasting import step as forecast
from tkg_jax.forecasting.registry import FORECASTERS

SAMPLE = sample_graph(days=30, facts_per_day=40)
COPYING = "echo", "cygnet", "recurrency"
"""These learn the sample at once. The others must learn it by heart, which takes longer and ends lower."""
BY_HEART = dict(dim=16, learning_rate=0.03, epochs=12, validate_from=12)
OWN = {
    "echo": dict(dim=8, edge_dim=4, copy_dim=8, path_dim=4, partner_dim=4, learning_rate=0.03),
    "regcn": dict(window=1, layers=1, dim=32, filters=16, dropout=0.0, angle_weight=0.0, learning_rate=0.01),
    "renet": dict(window=3),
    "rgcrn": dict(window=3),
}
"""Less to compile, and quicker to learn."""


def rewritten_from(time):
    return np.where(FACTS[:, 3:] < time, FACTS, FACTS[:, [2, 1, 0, 3]])


@pytest.fixture(scope="module", params=FORECASTERS)
def model(request):
    return request.param


@pytest.fixture(scope="module")
def score(model):
    params = weights_of(small(model, FACTS))

    def scores(facts, side, time, cutoff, rows=slice(None)):
        return np.array(
            small(model, facts).scorer(params)(Queries(side, SUBJECTS[rows], RELATIONS[rows], time, cutoff))
        )

    return scores


@pytest.mark.parametrize(("time", "cutoff"), [(9, 9), (11, 9)])
def test_no_score_depends_on_facts_at_the_cutoff_or_later(score, time, cutoff):
    rewritten = rewritten_from(cutoff)
    for side in "object", "subject":
        before = score(FACTS, side, time, cutoff)
        assert np.isfinite(before).all()
        np.testing.assert_allclose(score(rewritten, side, time, cutoff), before, rtol=1e-5, atol=1e-5)
        assert np.abs(score(FACTS, side, time, cutoff - 1) - before).max() > 1e-3, "the past must matter"


def test_a_cutoff_past_the_query_reveals_nothing(score):
    np.testing.assert_array_equal(score(FACTS, "object", 9, 12), score(FACTS, "object", 9, 9))


def test_no_score_depends_on_its_batch_or_padding(score):
    together = score(FACTS, "object", 10, 10)
    rows = np.resize([7, 4, 4, 4, 0], len(SUBJECTS))
    np.testing.assert_allclose(score(FACTS, "object", 10, 10, rows), together[rows], rtol=1e-5, atol=1e-5)


def test_no_score_depends_on_what_was_asked_before(model, score):
    trainer = small(model, FACTS)
    scorer = trainer.scorer(weights_of(trainer))
    for time in 5, 11, 0, 7:
        found = scorer(Queries("object", SUBJECTS, RELATIONS, time, time))
        np.testing.assert_array_equal(found, score(FACTS, "object", time, time))
        assert np.isfinite(found).all()


@pytest.mark.parametrize("name", LEARNED)
def test_no_step_reads_its_own_snapshot_or_loops_for_an_unknown_time(name):
    trainer = small(name)
    params = weights_of(trainer)
    losses = [step_at(each, params, 9).loss for each in (trainer, small(name, rewritten_from(9)))]
    np.testing.assert_allclose(*losses, rtol=1e-5, equal_nan=False)
    arguments, static = step_arguments(trainer, params, 9)
    assert "while[" not in str(forecast.forecast_step.trace(*arguments, **static).jaxpr)


@pytest.mark.parametrize("name", LEARNED)
def test_a_step_can_be_mapped_over_weights_and_batches(name):
    trainer = small(name)
    arguments, static = step_arguments(trainer, weights_of(trainer), 9)
    stacked = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((2, *leaf.shape), leaf.dtype), arguments)
    assert jax.eval_shape(jax.vmap(partial(forecast.forecast_step, **static)), *stacked).loss.shape == (2,)


@pytest.mark.parametrize("name", ["echo", "cygnet", "renet"])
def test_too_small_a_shape_does_not_pass_in_silence(name):
    trainer = small(name)
    (params, batch, *rest), static = step_arguments(trainer, weights_of(trainer), 9)
    for field in static["model"].view().entries_of:
        slices = getattr(batch.queries, field)
        longer = batch.queries._replace(**{field: slices._replace(length=slices.length + 100_000)})
        assert np.isnan(forecast.forecast_step(params, batch._replace(queries=longer), *rest, **static).loss)


def test_it_learns_reloads_resumes_and_grows(model, tmp_path, compilations, monkeypatch):
    traces, step = [], forecast.forecast_step
    monkeypatch.setattr(forecast, "forecast_step", lambda *args, **kwargs: traces.append(1) or step(*args, **kwargs))
    settings = ({"epochs": 2} if model in COPYING else BY_HEART) | OWN.get(model, {})
    with compilations() as compiled:
        run = tkg_jax.train(SAMPLE, model, out=tmp_path / "run", progress=False, **settings)
    assert len(traces) == (len(run.trainer.modules) if model in LEARNED else 0), "one shape for each side"
    assert 0 < len(compiled) < 40
    for history in "single-step", "multi-step", "train-only":
        result = tkg_jax.evaluate(run, history=history)
        assert result.metrics["mrr"] > (0.35 if model in COPYING else 0.2), "guessing gives 0.08"
    reloaded = tkg_jax.evaluate(run.path, history=history)
    np.testing.assert_array_equal(reloaded.ranks["object"], result.ranks["object"])

    # Another seed, patience, length and test split compile nothing.
    trainer = run.trainer
    if model in LEARNED:
        other = trainer_of(model, SAMPLE, **vars(trainer.settings) | {"seed": 5, "patience": 9, "epochs": 7})
        with compilations() as compiled:
            other.train_epoch(other.init(), 1, ignore_progress)
        assert compiled == []
        swapped = type(trainer)(model, replace(SAMPLE, test=SAMPLE.test[:, [2, 1, 0, 3]]), trainer.settings)
        chex.assert_trees_all_equal(*(each.train_epoch(each.init(), 1, ignore_progress) for each in (trainer, swapped)))
        longer = shutil.copytree(run.path, tmp_path / "longer")
        log = tkg_jax.train(None, out=longer, resume=True, epochs=len(run.log) + 1, progress=False).log
        assert log[-1]["loss"] < log[0]["loss"]

    news = pd.DataFrame(
        [("Elm Bay", "admires", "Newland", "2024-01-31")], columns=["subject", "relation", "object", "time"]
    )
    tkg_jax.observe(run, news)
    answers = tkg_jax.predict(run, subject="Elm Bay", relation="admires", top=61, explain=True).set_index("entity")
    assert answers.loc["Newland", "evidence"] == news.to_dict("records")
    assert ("copy" in answers) == (model not in LEARNED or FORECASTERS[model].defines("explain"))


def test_a_random_split_is_refused_before_anything_is_written(model, tmp_path):
    graph = Graph(tuple("abcdefgh"), tuple("rst"), FACTS[:60], FACTS[60:90], FACTS[90:])
    with pytest.raises(tkg_jax.TkgError, match="overlap in time"):
        tkg_jax.train(graph, model, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
