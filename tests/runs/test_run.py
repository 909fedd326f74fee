"""What a `Run` answers, and what it counts as its own data."""

import shutil
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import tkg_jax
from tests.helpers import SMALL_CYGNET, files_in, frame_of
from tkg_jax import TkgError
from tkg_jax.evaluation import Evaluator, Protocol, Queries


@pytest.mark.parametrize("model", ["distmult", "cygnet", "recurrency"])
def test_later_events_change_no_past_score(runs, model, tmp_path):
    run = tkg_jax.open_run(shutil.copytree(runs(model).path, tmp_path / "run"))
    known = frame_of(run.graph, run.graph.test)
    newcomers = known.assign(object=[f"Newcomer {row % 9}" for row in range(len(known))], time="2024-01-21")
    late_news = known.assign(object=known.object.to_numpy()[::-1])
    protocols = dict(split="test", filter="static"), dict(split="valid")
    before = [tkg_jax.evaluate(run, **protocol).to_frame() for protocol in protocols]
    with pytest.warns(tkg_jax.TkgWarning) if model == "distmult" else nullcontext():
        assert tkg_jax.observe(run, newcomers)["new_entities"] == 9
        assert tkg_jax.observe(run, late_news, force=True)["new_facts"] > 0
    for protocol, expected, later in zip(protocols, before, (run, run.path), strict=True):
        pd.testing.assert_frame_equal(tkg_jax.evaluate(later, **protocol).to_frame(), expected)


def renamed(names):
    return ("Another", *names[1:])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda graph: {"entities": renamed(graph.entities)}, "other names of entities"),
        (lambda graph: {"relations": renamed(graph.relations)}, "other names of relations"),
        (lambda graph: {"kinds": ["port"] * len(graph.entities)}, "other kinds"),
        (lambda graph: {"calendar": replace(graph.calendar, origin="1999-01-01")}, "other dates"),
    ],
)
def test_the_same_ids_with_another_meaning_do_not_resume(graph, cygnet_run, change, cause):
    before = files_in(cygnet_run.path)
    with pytest.raises(TkgError, match=cause):
        tkg_jax.train(replace(graph, **change(graph)), out=cygnet_run.path, resume=True)
    assert files_in(cygnet_run.path) == before


def test_the_first_data_still_resumes_after_new_names(graph, cygnet_run, tmp_path):
    path = shutil.copytree(cygnet_run.path, tmp_path / "run")
    tkg_jax.observe(path, frame_of(graph)[-1:].assign(subject="Newcomer"))
    assert tkg_jax.train(graph, out=path, resume=True).graph.entities == (*graph.entities, "Newcomer")


def test_a_run_keeps_kinds_and_open_intervals(graph, runs, tmp_path):
    own = replace(runs("recurrency").graph, kinds=["port"] * len(graph.entities), open_triples=[[0, 1, 2]])
    tkg_jax.train(own, "recurrency", out=tmp_path, progress=False)
    saved = tkg_jax.open_run(tmp_path).graph
    assert (saved.kinds, saved.open_triples.tolist()) == (own.kinds, [[0, 1, 2]])


@pytest.mark.parametrize(("answer", "epochs"), [(True, 1), (np.True_, 1), (1, 3), ("written", 3)])
def test_only_true_stops_training(graph, tmp_path, answer, epochs):
    run = tkg_jax.train(graph, "cygnet", out=tmp_path, progress=False, on_epoch=lambda _: answer, **SMALL_CYGNET)
    assert len(run.log) == epochs


def test_a_run_is_a_scorer_for_mixed_times(runs):
    run = runs("tcomplex")
    assert Evaluator(run.graph, Protocol(history=None), mixed_times=True)(run.score).metrics == (
        tkg_jax.evaluate(run).metrics
    )


def test_a_forecaster_scores_each_query_at_its_own_time(cygnet_run):
    queries = Queries("object", np.array([3, 3, 1]), np.array([0, 0, 1]), np.array([19, 2, 19]), 19)
    apart = [cygnet_run.score(queries._replace(time=time))[row] for row, time in enumerate(queries.time.tolist())]
    np.testing.assert_array_equal(cygnet_run.score(queries), apart)
    assert not np.allclose(apart[0], apart[1])


def test_a_runs_parts_are_kept_until_an_observe(graph, runs, tmp_path):
    run = tkg_jax.open_run(shutil.copytree(runs("recurrency").path, tmp_path / "run"))
    predictor, answerer = run.predictor, run.answerer
    assert run.predictor is predictor and run.answerer is answerer
    tkg_jax.observe(run, frame_of(graph)[:1].assign(time="2024-01-21"))
    assert (predictor.graph.num_times, run.predictor.graph.num_times) == (20, 21) and run.answerer is not answerer


def test_a_run_resumes_with_data_whose_names_differ_only_in_typography(cygnet_run, tmp_path):
    graph, copy = cygnet_run.graph, shutil.copytree(cygnet_run.path, tmp_path / "copy")
    respelled = replace(graph, entities=[name.replace(" ", "\xa0") for name in graph.entities])
    assert respelled.entities != graph.entities
    assert tkg_jax.train(respelled, out=copy, resume=True, progress=False).graph.entities == graph.entities
