import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import flax.linen as nn
import jax
import numpy as np
import pytest

import tkg_jax
from tests.completion import formulas
from tests.completion.formulas import FORMULAS, ttranse
from tests.data.test_intervals import interval_folder
from tests.helpers import float64, graph_of, log_softmax, random_facts, trainer_of, weights_of
from tkg_jax import Graph, TkgError, TkgWarning
from tkg_jax._util.progress import ignore_progress
from tkg_jax.completion.recipes import choose_settings
from tkg_jax.completion.settings import unread
from tkg_jax.data import with_inverses
from tkg_jax.data.catalogue import CATALOGUE
from tkg_jax.evaluation import Protocol, Queries
from tkg_jax.models import SCORING_MODELS, ProductModel, register

FACTS = random_facts(0, 60, entities=30, times=4)
GRAPH = Graph(tuple(map(str, range(30))), tuple("rst"), FACTS, FACTS[:20], FACTS[20:40])


def train(graph, out, model="ttranse", **changes):
    return tkg_jax.train(graph, model, out=out, progress=False, **dict(dim=4, epochs=1, batch_size=32) | changes)


def test_an_epoch_reports_the_float64_loss_of_all_facts_in_both_directions():
    """At a rate too small to move a weight, in batches of which the last is padded."""
    trainer = trainer_of("ttranse", GRAPH, dim=4, batch_size=32, sampler="none", learning_rate=1e-20, n3=0.2)
    params = weights_of(trainer)
    p, losses = float64(params["critic"]["params"]), []
    for s, r, o, t in with_inverses(FACTS, 3):
        scores = np.array([FORMULAS["ttranse"](p, s, r, candidate, t) for candidate in range(30)])
        n3 = np.sum(np.abs([p["entity"][s], p["relation"][r % 3], p["time"][t], p["entity"][o]]) ** 3)
        losses.append(-log_softmax(scores)[o] + 0.2 * n3)
    expected = np.mean(losses) + np.sum(np.abs(np.diff(p["time"], axis=0)) ** 3) / 3
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), trainer.shapes())._replace(params=params)
    assert trainer.train_epoch(state, 1, ignore_progress)[1]["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_run_trained_with_objects_opens_without_them_and_resumes_only_with_them(tmp_path):
    def steady(scores, margin):
        return 0 * scores.positive + 3

    assert train(GRAPH, tmp_path, loss=steady, smoothness=0).log[0]["loss"] == 3
    assert tkg_jax.open_run(tmp_path).settings.loss == "passed"
    with pytest.raises(TkgError, match=r"Pass it again, as `train\(..., loss=...\)`"):
        tkg_jax.train(None, out=tmp_path, resume=True, epochs=2)
    assert tkg_jax.train(None, out=tmp_path, resume=True, epochs=2, loss=steady, progress=False).log[1]["loss"] == 3


def test_an_interval_is_scored_at_both_of_its_ends(tmp_path):
    graph = tkg_jax.load(interval_folder(tmp_path))
    train(graph, tmp_path / "run")
    run, time = tkg_jax.open_run(tmp_path / "run"), graph.valid[0, 3]
    assert run.graph.calendar == graph.calendar
    p = float64(run.params["critic"]["params"])
    for side, facts in ("object", [(0, c) for c in range(3)]), ("subject", [(c, 0) for c in range(3)]):
        expected = [ttranse(p, s, 0, o, 0) + ttranse(p, s, 1, o, 1) for s, o in facts]
        np.testing.assert_allclose(
            run.score(Queries(side, np.array([0]), np.array([0]), time, time))[0], expected, rtol=1e-4
        )


@pytest.mark.filterwarnings("ignore::tkg_jax.TkgWarning")
@pytest.mark.parametrize(("model", "mixes"), [("ttranse", True), ("boxte", True), ("hyte", False), ("tero", True)])
def test_times_are_ranked_together_where_that_is_quicker(model, mixes):
    trainer = trainer_of(model, GRAPH, dim=4)
    evaluator = trainer.predictor(trainer.shapes().params).evaluator(Protocol("valid", history=None))
    assert np.ndim(evaluator.batches["object"][0].queries.time) == mixes


@pytest.mark.filterwarnings("ignore::tkg_jax.TkgWarning")
@pytest.mark.parametrize("model", ["boxte", "hyte"])
def test_intervals_share_a_batch_and_each_gets_the_sum_over_its_ends(tmp_path, model):
    graph = tkg_jax.load(interval_folder(tmp_path))
    trainer = trainer_of(model, graph, dim=4, **{"norm": "l1"} if model == "hyte" else {})
    assert (
        np.ndim(
            trainer.predictor(trainer.shapes().params)
            .evaluator(Protocol(history=None))
            .batches["object"][0]
            .queries.time
        )
        == 1
    )
    weights, times = weights_of(trainer), np.arange(graph.num_times)
    ends = [trainer.points.of_time(time) for time in times]
    assert {first == last for first, last in ends} == {True, False}
    found = trainer.predictor(weights).score(Queries("object", times % 3, 0 * times, times, times))
    score = partial(FORMULAS[model], float64(weights["critic"]["params"]))
    with mock.patch.object(formulas, "R", trainer.points.relations):
        expected = [[sum(score(t % 3, r, o, bucket) for r, bucket in ends[t]) for o in range(3)] for t in times]
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_nothing_is_clamped(tmp_path):
    with pytest.warns(TkgWarning, match="4 of the 12 have no training fact"):
        run = train(graph_of(random_facts(0)), tmp_path)
    one = np.array([1])
    with pytest.raises(TkgError, match=r"never saw time 12: .*2020-01-12"):
        run.score(Queries("object", one, one, 12, 12))
    with pytest.raises(TkgError, match=r"subject ids \[9\] are out of range"):
        run.score(Queries("object", 9 * one, one, 1, 1))
    with pytest.raises(TkgError, match="one whole number per query"):
        run.score(Queries("object", [1.0], [1], 1, 1))
    assert run.score(Queries("object", [1], [1], 1, 1)).shape == (1, 9)
    with pytest.raises(TkgError, match="reads no history"):
        tkg_jax.evaluate(run, history="multi-step")


def test_a_collapse_is_reported(tmp_path):
    with pytest.warns(TkgWarning, match="collapsed"):
        train(GRAPH, tmp_path, sampler="wgan", entropy_bonus=0, generator_learning_rate=5, epochs=3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "de-simple"}, "reads calendar dates"),
        ({"model": "de-simpel"}, "Did you mean de-simple"),
        ({"model": "conve", "dim": 7}, "dim"),
        ({"loss": "wasserstein"}, "Set constraint"),
        ({"sampler": "wgan", "backbone": SCORING_MODELS["ttranse"]}, "register_backbone"),
        ({"alpha": 0.5}, "Unknown setting 'alpha'"),
        ({"dropout": 1.0}, "dropout must be a number from 0"),
        ({"recipe": "published"}, "TTransE has no published recipe.*de-simple"),
        ({"recipe": "papre"}, "Did you mean paper"),
        ({"graph": graph_of(random_facts(0)), "model": "ta-distmult", "smoothness": 1}, "no table of times"),
        ({"graph": replace(GRAPH, train=FACTS[:1]), "negatives": 0}, "negatives must be a whole number"),
    ],
)
def test_impossible_settings_are_refused_before_anything_is_written(tmp_path, changes, message):
    with pytest.raises(TkgError, match=message):
        train(**{"graph": GRAPH, "out": tmp_path / "run"} | changes)
    assert not (tmp_path / "run").exists()


def test_the_user_beats_the_recipe_and_the_recipe_beats_the_model():
    model = SCORING_MODELS["tntcomplex"]
    assert choose_settings(model, "icews14", {}).dim == 156
    paper = choose_settings(model, "icews14", {"recipe": "paper", "epochs": 7})
    assert (paper.dim, paper.epochs, paper.loss, paper.critic_steps, paper.learning_rate) == (
        100,
        7,
        "wasserstein",
        5,
        1e-4,
    )
    assert choose_settings(model, "gdelt500", {"recipe": "paper"}).learning_rate == 1e-3
    assert choose_settings(model, "icews14", {"sampler": "wgan"}).recipe == "wgan"


def test_every_recipe_keeps_the_settings_on_which_the_published_figures_rest():
    """Each line of the file has a model, a recipe and perhaps a benchmark, and how it differs from the first line."""
    pinned = json.loads(Path(__file__).with_name("recipes.json").read_text())
    plain = pinned.pop("")
    for case, changes in pinned.items():
        name, recipe, *data = case.split()
        settings = choose_settings(SCORING_MODELS[name], "".join(data), {"recipe": recipe})
        assert vars(settings) == plain | changes | {"recipe": recipe}, case


def test_the_published_recipe_follows_the_data_and_takes_nothing_from_our_defaults(monkeypatch):
    model, published = SCORING_MODELS["tntcomplex"], {"recipe": "published"}
    monkeypatch.setattr(model, "defaults", {"dropout": 0.3})
    settings = choose_settings(model, "icews05-15", published | {"epochs": 7})
    assert (settings.dim, settings.n3, settings.smoothness, settings.dropout, settings.epochs) == (128, 1e-3, 1, 0, 7)
    assert choose_settings(model, "mine", published).dim == 156


def test_published_settings_for_other_data_warn_only_at_the_start(tmp_path, recwarn):
    train(GRAPH, tmp_path, "tntcomplex", recipe="published")
    tkg_jax.open_run(tmp_path)
    assert sum("so it gets those for icews14" in str(warning.message) for warning in recwarn) == 1


@pytest.mark.parametrize("name", [name for name, model in SCORING_MODELS.items() if model.published])
def test_every_published_setting_has_an_effect_on_a_known_benchmark(name):
    model = SCORING_MODELS[name]
    assert set(model.published) <= set(CATALOGUE)
    for data, given in model.published.items():
        assert unread(choose_settings(model, data, {"recipe": "published"}), given) == {}


def test_a_users_own_model_needs_no_change_to_the_library(tmp_path, monkeypatch):
    class Diagonal(ProductModel):
        scales: tuple = (1.0,)

        def setup(self):
            self.entity = self.param("entity", nn.initializers.normal(0.1), (self.sizes.entities, self.dim))
            self.relation = self.param("relation", nn.initializers.ones, (2 * self.sizes.relations, self.dim))
            self.norm = nn.BatchNorm(momentum=0.5)

        def query(self, subject, relation, time):
            return (
                self.scales[0] * self.norm(subject, use_running_average=not self.is_training) * self.relation[relation]
            )

    monkeypatch.setitem(SCORING_MODELS, "diagonal", Diagonal)  # so that it is removed afterwards
    register("diagonal", Diagonal)
    train(GRAPH, tmp_path, "diagonal", dim=16, scales=(2.0,), epochs=30)
    run = tkg_jax.train(GRAPH, out=tmp_path, resume=True, scales=(2.0,))
    assert run.settings.scales == (2.0,)
    assert run.params["critic"]["batch_stats"]["norm"]["mean"].any()
    assert tkg_jax.evaluate(tmp_path).metrics["mrr"] > 0.7, "it should memorise its training facts"
    for name in "tero", "echo":
        with pytest.raises(TkgError, match="built-in"):
            register(name, Diagonal)


@pytest.mark.parametrize("model", ["conve", "rgcn"])
@pytest.mark.parametrize("sampler", ["uniform", "self-adversarial", "none"])
def test_the_models_with_statistics_or_a_graph_learn_under_every_sampler(model, sampler):
    trainer = trainer_of(model, GRAPH, sampler=sampler, dim=6, batch_size=32)
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), trainer.shapes())
    state, losses = state._replace(params=weights_of(trainer)), []
    for epoch in range(1, 9):
        state, figures = trainer.train_epoch(state, epoch, ignore_progress)
        losses.append(figures["loss"])
    assert losses[-1] < losses[0]


def test_a_static_model_answers_alike_at_any_time_of_a_forecasting_split(tmp_path):
    run, one = train(graph_of(random_facts(0)), tmp_path, "distmult"), np.array([1])
    early, unseen = (run.score(Queries("object", one, one, time, time)) for time in (0, 99))
    np.testing.assert_array_equal(early, unseen)
    assert tkg_jax.evaluate(run, filter="static").metrics["mrr"] > tkg_jax.evaluate(run, filter="raw").metrics["mrr"]
