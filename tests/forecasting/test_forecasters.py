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
from tests.forecasting.small import FACTS, LEARNED, RELATIONS, SMALL, SUBJECTS, N, R, small, small_graph, step_arguments
from tests.helpers import trainer_of, weights_of
from tkg_jax._util.compile_time import count_compilations
from tkg_jax._util.progress import ignore_progress
from tkg_jax.data import Graph, sample_graph
from tkg_jax.evaluation import Queries
from tkg_jax.forecasting import step as forecast
from tkg_jax.forecasting.registry import FORECASTERS
from tkg_jax.runs.trainers import make_trainer
from tkg_jax.runs.weights import as_params, carry_over, own_weights
from tkg_jax.testing import check_forecaster

SAMPLE = sample_graph(days=30, facts_per_day=40)
COPYING = "echo", "cygnet", "recurrency", "tally"
"""These learn the sample at once. The others must learn it by heart, which takes longer and ends lower."""
BY_HEART = dict(dim=16, learning_rate=0.03, epochs=12, validate_from=12)
_OF_DECODERS = dict(window=1, layers=1, dim=32, filters=16, dropout=0.0, learning_rate=0.01)
OWN = {
    "echo": dict(dim=8, edge_dim=4, copy_dim=8, path_dim=4, partner_dim=4, learning_rate=0.03),
    "regcn": _OF_DECODERS | dict(angle_weight=0.0),
    "tirgn": _OF_DECODERS | dict(angle_weight=0.0),
    "cen": _OF_DECODERS,
    "renet": dict(window=3),
    "rgcrn": dict(window=3),
    "tally": dict(batch_size=16, steps_per_epoch=6),
}
"""Less to compile, and quicker to learn."""


@pytest.fixture(scope="module", params=[*FORECASTERS, "tally"])
def model(request):
    return request.param


def test_it_passes_the_checks_that_users_get(model):
    check_forecaster(model, small_graph(), **SMALL.get(model, {"dim": 4}))


def test_its_scores_depend_on_the_last_snapshot(model):
    trainer = small(model)
    scorer = trainer.predictor(weights_of(trainer)).score
    with_it, without = (np.asarray(scorer(Queries("object", SUBJECTS, RELATIONS, 9, cutoff))) for cutoff in (9, 8))
    assert np.isfinite(with_it).all() and np.abs(with_it - without).max() > 1e-3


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
    monkeypatch.setattr(
        forecast,
        "forecast_step",
        lambda *a, **static: traces.append((static["model"], static["shape"])) or step(*a, **static),
    )
    settings = ({"epochs": 2} if model in COPYING else BY_HEART) | OWN.get(model, {})
    with count_compilations(all_threads=True) as programs:
        run = tkg_jax.train(SAMPLE, model, out=tmp_path / "run", progress=False, **settings)
        tkg_jax.evaluate(run)
    assert len(set(traces)) == (model in LEARNED), "one shape, which all sides share"
    # Tally's programs suit any graph, so an earlier test may have compiled them all.
    assert len(programs.names) <= 12 and (programs.names or model == "tally")
    for history in "single-step", "multi-step", "train-only":
        result = tkg_jax.evaluate(run, history=history)
        assert result.metrics["mrr"] > (0.35 if model in COPYING else 0.2), "guessing gives 0.08"
    reloaded = tkg_jax.evaluate(run.path, history=history)
    np.testing.assert_array_equal(reloaded.ranks["object"], result.ranks["object"])

    # Another seed, patience, length and test split compile nothing.
    trainer = run.trainer
    if model != "recurrency":
        other = trainer_of(model, SAMPLE, **vars(trainer.settings) | {"seed": 5, "patience": 9, "epochs": 7})
        with compilations() as compiled:
            other.train_epoch(jax.device_put(other.init(), jax.devices()[0]), 1, ignore_progress)  # As `train` does.
        assert compiled == []
        swapped = type(trainer)(model, replace(SAMPLE, test=SAMPLE.test[:, [2, 1, 0, 3]]), trainer.settings)
        chex.assert_trees_all_equal(*(each.train_epoch(each.init(), 1, ignore_progress) for each in (trainer, swapped)))
        longer = shutil.copytree(run.path, tmp_path / "longer")
        log = tkg_jax.train(None, out=longer, resume=True, epochs=len(run.log) + 1, progress=False).log
        assert log[-1]["loss"] < log[0]["loss"]

    news = pd.DataFrame(
        [("Elm Bay", "admires", "Newland", "2024-01-31")], columns=["subject", "relation", "object", "time"]
    )
    earlier = Queries("object", *SAMPLE.test[:8, :2].T, 30, 30)
    before = run.score(earlier)
    tkg_jax.observe(run, news)
    for each in run, tkg_jax.open_run(run.path):
        np.testing.assert_allclose(each.score(earlier)[:, :-1], before, atol=1e-4, rtol=1e-5)
    answers = tkg_jax.predict(run, subject="Elm Bay", relation="admires", top=61, explain=True).set_index("entity")
    assert pd.DataFrame(answers.loc["Newland", "evidence"])[news.columns].equals(news)
    assert ("copy" in answers) == (model not in LEARNED or FORECASTERS[model].defines("explain"))


def test_a_random_split_is_refused_before_anything_is_written(model, tmp_path):
    graph = Graph(tuple("abcdefgh"), tuple("rst"), FACTS[:60], FACTS[60:90], FACTS[90:])
    with pytest.raises(tkg_jax.TkgError, match="overlap in time"):
        tkg_jax.train(graph, model, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def with_later_rows(graph, rng):
    """With rows from time 10 on that bring new names, and the new id of each old entity and relation."""
    new = {"entities": ("Aaa (Elm)", "Mayor (Ash)", "Press Court"), "relations": ("new",)}
    names, ids = {}, {}
    for kind, added in new.items():
        count = len(getattr(graph, kind))
        # Names that are sorted keep their order, wherever the new ones fall.
        places = rng.integers(count + 1, size=len(added))
        names[kind] = tuple(np.insert(np.array(getattr(graph, kind), object), places, added))
        ids[kind] = np.array([names[kind].index(name) for name in (*getattr(graph, kind), *added)])
    entity, relation = ids.values()
    later = rng.integers([0, 0, 0, 10], [N + 3, R + 1, N + 3, 12], (12, 4))
    later[:3, 0], later[0, 1] = N + np.arange(3), R
    parts = dict(train=graph.train, valid=graph.valid, test=np.vstack([graph.test, later]))
    for part, (s, r, o, t) in ((part, facts.T) for part, facts in parts.items()):
        parts[part] = np.column_stack([entity[s], relation[r], entity[o], t])
    return replace(graph, **names, **parts), entity[:N], relation[:R]


def test_later_rows_with_any_names_change_no_earlier_score(model):
    trainer = small(model)
    params = weights_of(trainer) if model in LEARNED else trainer.init().params
    weights, scorer = own_weights(params, trainer), trainer.predictor(params).score
    for seed in range(3):
        graph, entity, relation = with_later_rows(trainer.graph, np.random.default_rng(seed))
        later = make_trainer(model, graph, trainer.settings)
        arrays, is_newcomer = carry_over(weights, later)
        later_scorer = later.predictor(as_params(arrays, later.shapes().params), is_newcomer).score
        for side, time in ("object", 10), ("subject", 4):
            found = later_scorer(Queries(side, entity[SUBJECTS], relation[RELATIONS], time, time))
            expected = scorer(Queries(side, SUBJECTS, RELATIONS, time, time))
            np.testing.assert_allclose(np.asarray(found)[:, entity], expected, atol=2e-5)
