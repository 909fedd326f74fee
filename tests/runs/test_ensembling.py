"""Runs that are made of other runs, or of a user's scorer."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import tkg_jax
from tests.helpers import frame_of
from tkg_jax import TkgError, TkgWarning
from tkg_jax._util.plugins import REGISTERED
from tkg_jax.evaluation import Queries
from tkg_jax.mixture import Mixture
from tkg_jax.models import register_predictor
from tkg_jax.runs.untrained import OWN_TRAINERS

pytestmark = pytest.mark.filterwarnings("ignore:The run has ended at chance")
PLUGIN = """
import numpy as np
from tkg_jax.mixture import Mixture
from tkg_jax.models import register_predictor

def make(graph, params):
    return lambda queries: np.tile(params["bias"], (len(queries.subject), 1))

register_predictor("bias", make, init=lambda graph: {"bias": np.zeros(len(graph.entities))})
"""


@pytest.fixture(scope="module")
def members(runs):
    return runs("cygnet"), runs("recurrency")


@pytest.fixture(scope="module")
def mixed(members, tmp_path_factory):
    """An ensemble whose members have been deleted."""
    root = tmp_path_factory.mktemp("ensemble")
    copies = [shutil.copytree(member.path, root / member.model) for member in members]
    tkg_jax.ensemble(*copies, out=root / "mixed", progress=False)
    for copy in copies:
        shutil.rmtree(copy)
    return tkg_jax.open_run(root / "mixed")


def test_its_probabilities_are_the_weighted_mean_and_validate_at_least_as_well_as_any_member(mixed, members):
    weights, scales = mixed.settings.weights, mixed.settings.scales
    assert min(weights) > 0 and sum(weights) == pytest.approx(1)
    queries = Queries("subject", np.arange(8), np.arange(8) % 2, 19, 19)
    of_members = [
        softmax(scale * np.float64(run.score(queries)), 1) for scale, run in zip(scales, members, strict=True)
    ]
    np.testing.assert_allclose(np.exp(mixed.score(queries)), np.average(of_members, 0, weights), atol=1e-5)
    valid = tkg_jax.evaluate(mixed, split="valid").metrics["mrr"]
    assert valid == mixed.log[0]["valid"]["mrr"] >= max(max(e["valid"]["mrr"] for e in run.log) for run in members)


def test_it_answers_and_observes_and_later_names_change_no_earlier_forecast(mixed, graph, tmp_path):
    run = tkg_jax.open_run(shutil.copytree(mixed.path, tmp_path / "run"))
    answers = tkg_jax.predict(run, subject="Elm Bay", relation="visits", top=99, explain=True)
    assert answers["probability"].sum() == pytest.approx(1) and answers["evidence_count"].any()
    before = tkg_jax.forecast(run)
    tkg_jax.observe(run, frame_of(graph)[:9].assign(time="2024-01-21", object="Newcomer"))
    tkg_jax.observe(run, through="2024-01-21")
    listed = tkg_jax.backtest(run.path, start="2024-01-21", progress=False).to_frame().query("listed_by_model")
    assert listed["object"].tolist() == before["object"].tolist()
    np.testing.assert_allclose(listed["model"], before["probability"], atol=1e-4)
    assert len(tkg_jax.predict(run.path, object="Newcomer", relation="visits")) == 10
    with pytest.warns(TkgWarning, match="lacks the .* that .*run has observed"):
        nested = tkg_jax.ensemble(run, mixed, out=tmp_path / "nested", progress=False)
    assert not len(nested.graph.observed) and nested.settings.weights == (0.5, 0.5)


def test_what_cannot_be_mixed_or_trained_is_refused_and_leaves_nothing(mixed, members, graph, tmp_path, own_registry):
    def flat(graph, params):
        return lambda queries: np.zeros((len(queries.subject), len(graph.entities)), np.float32)

    def run_on(data, model="flat", **settings):
        return tkg_jax.train(data, model, out=tmp_path / str(len(list(tmp_path.iterdir()))), progress=False, **settings)

    register_predictor("flat", flat)
    register_predictor("flat-completion", flat, completes=True)
    own, out = mixed.graph, tmp_path / "out"
    for others, cause in [
        ([], "two or more runs"),
        ([run_on(replace(own, valid=own.valid[1:]))], "other facts or splits"),
        ([run_on(replace(own, entities=own.entities[::-1]))], "other names"),
        ([run_on(own, "flat-completion")], "cygnet forecasts, and flat-completion completes"),
        ([run_on(own, train_on="all")], "trained on all facts"),
    ]:
        with pytest.raises(TkgError, match=cause):
            tkg_jax.ensemble(members[0], *others, out=out)
    for wrong, cause in [
        (lambda: tkg_jax.ensemble(*members, out=mixed.path), "already exists"),
        (lambda: tkg_jax.train(None, out=mixed.path, resume=True, epochs=1), "not trained"),
        (lambda: tkg_jax.train(graph, "ensemble", out=out), "not trained"),
        (lambda: tkg_jax.evaluate(mixed, data=graph), "only its own data"),
        (lambda: tkg_jax.train(graph, "flat", out=out, epochs=2), "your own loop"),
        (lambda: register_predictor("cygnet", flat), "another model"),
    ]:
        with pytest.raises(TkgError, match=cause):
            wrong()
    register_predictor("narrow", lambda graph, params: lambda queries: np.zeros((1, 2)))
    with pytest.raises(TkgError, match=rf"narrow must return \(1, {len(graph.entities)}\).*not \(1, 2\)"):
        tkg_jax.train(graph, "narrow", out=out)
    assert not out.exists()


def test_a_scorer_becomes_a_run_and_a_member_through_a_plug_in_that_is_named_when_absent(
    members, tmp_path, command, own_registry
):
    (plugin := tmp_path / "mine.py").write_text(PLUGIN)
    tkg_jax.load_plugin(plugin)
    graph = members[1].graph
    bias = np.linspace(0, 1, len(graph.entities))
    own = tkg_jax.save_run({"bias": bias}, graph, "bias", out=tmp_path / "own", progress=False)
    assert command("ensemble", own.path, members[1].path, "--out", tmp_path / "mixed")[0] == 0

    fact = dict(subject=graph.entities[0], relation=graph.relations[0])
    tkg_jax.observe(own, pd.DataFrame([fact | dict(object="Newcomer", time="2024-01-21")]))
    answers = tkg_jax.predict(own.path, **fact, top=99).set_index("entity")["probability"]
    expected = softmax(np.append(bias[1:], bias.mean()))  # An entity does not answer itself.
    np.testing.assert_allclose(answers[[*graph.entities[1:], "Newcomer"]], expected, rtol=1e-5)
    assert len(tkg_jax.forecast(own)) == 10
    before_it_came = Mixture(own.task, [own.predictor], [1], [1]).score(Queries("object", [0], [0], 20, 20))
    np.testing.assert_allclose(np.exp(before_it_came[0, :-1]), softmax(bias), rtol=1e-5)

    del OWN_TRAINERS["bias"], REGISTERED["model", "bias"]
    for path in own.path, tmp_path / "mixed":
        status, _, said = command("evaluate", path)
        assert status == 2 and "'bias'" in said and "--plugin mine.py" in said and "damaged" not in said
        assert json.loads(command("--plugin", plugin, "evaluate", path, "--json")[1])["mrr"] > 0
        del OWN_TRAINERS["bias"], REGISTERED["model", "bias"]
