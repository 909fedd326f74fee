import json
import warnings
from dataclasses import asdict

import flax.linen as nn
import numpy as np
import pytest

import tkg_jax
from tests.helpers import trainer_of
from tkg_jax import Graph, TkgError, TkgWarning
from tkg_jax._util.progress import ignore_progress
from tkg_jax.completion.objective import clip_weights, share_at_bound, shorten_rows
from tkg_jax.completion.recipes import choose_settings
from tkg_jax.completion.settings import unread
from tkg_jax.completion.trainer import CompletionTrainer
from tkg_jax.data import Calendar, orient
from tkg_jax.evaluation import Evaluator, Protocol
from tkg_jax.models import SCORING_MODELS, ProductModel
from tkg_jax.steps import CompletionSettings

pytestmark = pytest.mark.filterwarnings("error::tkg_jax.TkgWarning")


def clubs(entities=40, count=2000, times=6):
    """Entities meet only within clubs of five, which no table of frequencies can know."""
    rng = np.random.default_rng(0)
    subject = rng.integers(entities, size=count)
    partner = subject // 5 * 5 + (subject + rng.integers(1, 5, count)) % 5
    facts = np.column_stack([subject, rng.integers(2, size=count), partner, rng.integers(times, size=count)])
    facts = rng.permutation(np.unique(facts, axis=0)).astype(np.int32)
    names = tuple(f"e{i}" for i in range(entities))
    return Graph(names, ("a", "b"), facts[200:], facts[:100], facts[100:200], Calendar("2014-01-01", "day"))


GRAPH = clubs()


def train(out, model="ttranse", **changes):
    settings = dict(recipe="wasserstein", dim=8, batch_size=64) | changes
    return tkg_jax.train(GRAPH, model, out=out, progress=False, **settings)


def by_frequency(queries):
    counts = np.bincount(orient(GRAPH.train, queries.side)[:, 2], minlength=40)
    return np.tile(counts.astype(np.float32), (len(queries.subject), 1))


@pytest.mark.parametrize("model", ["tcomplex", "ttranse"])
def test_the_recipe_beats_frequency(tmp_path, command, model):
    run = train(tmp_path, model, epochs=12, validate_every=12)
    frequency = Evaluator(GRAPH, Protocol(history=None, exclude_self=True))(by_frequency).metrics["mrr"]
    status, output, _ = command("evaluate", tmp_path, "--exclude-self", "--json")
    result = json.loads(output)
    assert (status, result["protocol"]["exclude_self"]) == (0, True)
    assert result["mrr"] > 3 * frequency
    assert sorted(run.params["generator"]["params"]) == ["bias", "weight"], "the critic's tables are kept once"
    if model == "ttranse":
        assert result["self_first"] > 0.2
        assert tkg_jax.evaluate(run).metrics["mrr"] < result["mrr"]
        assert f"{result['self_first']:.1%} of the queries score their own" in command("evaluate", tmp_path)[1]


@pytest.mark.parametrize(
    ("model", "sizes"),
    [("tcomplex", dict(times=250)), ("telm", dict(times=250)), ("ta-distmult", dict(entities=300, count=4000))],
)
def test_a_narrow_critic_leaves_zero_whatever_its_seed(model, sizes):
    """With few facts for each time or entity, the first gradients are mostly noise."""
    graph, scores = clubs(**sizes), []
    for seed in range(4):
        trainer = trainer_of(model, graph, recipe="wasserstein", dim=4, batch_size=64, seed=seed)
        state = trainer.init()
        for epoch in range(1, 7):
            state, _ = trainer.train_epoch(state, epoch, ignore_progress)
        scores.append(trainer.validate(state.params).metrics["mrr"])
    assert min(scores) > 0.3, "chance is at most 0.11"


@pytest.mark.parametrize("model", ["tcomplex", "telm"])
def test_from_a_width_of_50_times_start_near_zero_as_in_the_authors_code(model):
    trainer = trainer_of(model, GRAPH, recipe="wasserstein", sampler="uniform", dim=50)
    assert np.abs(trainer.init().params["critic"]["params"]["time"]).max() < 0.05


@pytest.mark.parametrize("model", sorted(SCORING_MODELS))
def test_the_recipe_is_the_papers_objective_and_its_control_differs_only_in_the_sampler(model):
    settings = choose_settings(SCORING_MODELS[model], "icews14", {"recipe": "wasserstein"})
    assert (settings.sampler, settings.loss, settings.generator_gradient) == ("wgan", "wasserstein", "straight-through")
    assert settings.constraint != "none"
    control = choose_settings(SCORING_MODELS[model], "icews14", {"recipe": "wasserstein", "sampler": "uniform"})
    assert asdict(control) == asdict(settings) | {"sampler": "uniform"}
    CompletionTrainer(model, GRAPH, settings).prepare()


@pytest.mark.parametrize(
    ("changes", "bound"),
    [({}, 3), ({"dim": 50}, 3), ({"dim": 150}, 6.75), ({"dim": 400}, 48), ({"dim": 400, "lipschitz": 3}, 3)],
)
def test_the_lipschitz_bound_grows_with_the_width_of_a_clipped_critic(changes, bound):
    assert choose_settings(SCORING_MODELS["tero"], "icews14", {"recipe": "wasserstein", **changes}).lipschitz == bound


@pytest.mark.parametrize("model", ["boxte", "ta-transe"])
def test_an_unclipped_or_euclidean_critic_keeps_its_lipschitz_bound_at_any_width(model):
    assert choose_settings(SCORING_MODELS[model], "icews14", {"recipe": "wasserstein", "dim": 400}).lipschitz == 3


class Plain(ProductModel):
    def setup(self):
        self.entity = self.param("entity", nn.initializers.normal(0.1), (self.sizes.entities, self.dim))
        self.relation = self.param("relation", nn.initializers.ones, (2 * self.sizes.relations, self.dim))

    def query(self, subject, relation, time):
        return subject * self.relation[relation]


def test_a_new_model_learns_without_settings_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setitem(SCORING_MODELS, "plain", Plain)
    run = train(tmp_path, "plain", epochs=6, validate_every=6, validation_exclude_self=True)
    frequency = Evaluator(GRAPH, Protocol("valid", history=None, exclude_self=True))(by_frequency).metrics["mrr"]
    assert run.log[-1]["valid"]["mrr"] > 3 * frequency


def test_a_run_that_diverges_stops_keeps_its_epochs_and_names_the_setting(tmp_path, monkeypatch):
    train_epoch = CompletionTrainer.train_epoch

    def diverging_in_the_third(trainer, state, epoch, report):
        state, figures = train_epoch(trainer, state, epoch, report)
        return state, figures | ({"loss": np.nan} if epoch == 3 else {})

    monkeypatch.setattr(CompletionTrainer, "train_epoch", diverging_in_the_third)
    with pytest.raises(TkgError, match=r"diverged to nan in epoch 3.* lower --learning-rate"):
        train(tmp_path, epochs=12, validate_every=2)
    assert tkg_jax.open_run(tmp_path).best_epoch == 2


def test_validation_can_filter_out_the_own_entity(tmp_path):
    run = train(tmp_path, sampler="uniform", epochs=1, validation_exclude_self=True)
    assert run.log[0]["valid"] == tkg_jax.evaluate(run, split="valid", exclude_self=True).metrics
    assert run.log[0]["valid"] != tkg_jax.evaluate(run, split="valid").metrics


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bounds": "tme:1"}, "Did you mean time"),
        ({"bounds": "time"}, "as in time:0.1"),
        ({"bounds": "time:-1"}, "numbers above 0"),
        ({"bounds": 0.5}, "as in time:0.1"),
        ({"negatives": 1}, "Raise negatives"),
    ],
)
def test_refusals(tmp_path, changes, message):
    with pytest.raises(TkgError, match=message):
        train(tmp_path / "run", **changes)
    assert not (tmp_path / "run").exists()


def test_weights_stuck_at_the_bound_are_reported_and_the_remedy_works(tmp_path):
    clipped = dict(model="tcomplex", sampler="uniform", negatives=4, epochs=3, dropout=0, n3=0, smoothness=0)
    with (
        pytest.warns(TkgWarning, match="ended at chance"),
        pytest.warns(TkgWarning, match="sit at the bound.* Raise bound"),
    ):
        train(tmp_path / "tight", bound=0.001, **clipped)
    assert train(tmp_path / "raised", bound=2, **clipped).log[-1]["at_bound"] < 0.5


def test_the_share_at_the_bound_on_paper():
    params = {"params": {"entity": np.array([[1, -1], [0.6, 0.8], [0, 0.5]]), "time": np.array([[0.5, 0]])}}
    assert share_at_bound(params, clip_weights, 1, "time:0.5") == 3 / 8
    assert share_at_bound(params, shorten_rows, 1, "") == 4 / 8


@pytest.mark.parametrize(
    ("changes", "name", "cure"),
    [
        (dict(sampler="uniform", temperature=1.0), "temperature", dict(sampler="wgan")),
        (dict(margin=2.0), "margin", dict(loss="margin")),
        (dict(negatives=3), "negatives", dict(sampler="uniform")),
        (dict(sampler="wgan", adversarial_scale=2.0), "adversarial_scale", dict(sampler="self-adversarial")),
        (dict(bound=2.0), "bound", dict(constraint="clip")),
        (dict(sampler="frequency", loss="logistic", correct_proposal=True), "correct_proposal", dict(loss="softmax")),
        (dict(sampler="wgan", backbone="critic", generator_dim=4), "generator_dim", dict(backbone="ttranse")),
    ],
)
def test_a_setting_that_nothing_reads_is_named_with_a_remedy_that_works(changes, name, cure):
    settings = CompletionSettings(**changes)
    ((switch, value),) = cure.items()
    assert list(unread(settings, changes)) == [name]
    assert value in unread(settings, changes)[name].partition(f"set {switch} to")[2]
    assert not unread(settings.updated(**cure), changes)


def test_only_settings_given_to_a_new_run_are_warned_of(tmp_path):
    with pytest.warns(TkgWarning, match="margin has no effect while loss is wasserstein"):
        train(tmp_path, sampler="uniform", epochs=1, margin=1.0)
    with warnings.catch_warnings(action="error", category=TkgWarning):
        assert len(tkg_jax.train(None, out=tmp_path, resume=True, epochs=2, progress=False).log) == 2
        tkg_jax.open_run(tmp_path)
