"""Users' own parts, from Python and from a file."""

import json
import pickle
import sys
from importlib import metadata

import chex
import flax.linen as nn
import numpy as np
import optax
import pytest

import tkg_jax
from tests.helpers import graph_of, random_facts, trainer_of, write_folder
from tkg_jax import TkgError, TkgWarning, models, steps
from tkg_jax._util import plugins
from tkg_jax._util.progress import ignore_progress
from tkg_jax.runs.checkpoints import named
from tkg_jax.runs.migrate import migrate_manifest

pytestmark = pytest.mark.usefixtures("own_registry")

GRAPH = graph_of(random_facts(0))
PLUGIN = """
from __future__ import annotations

from typing import Literal

import flax.linen as nn
import jax
import optax
from tkg_jax import models, steps

print("loading")


class Mine(models.ProductModel):
    temperature: float = 7.0
    seed: int = 3
    shape: Literal["flat", "round"] = "flat"

    def setup(self):
        self.entity = self.param("entity", nn.initializers.normal(1), (self.sizes.entities, self.dim))

    def query(self, subject, relation, time):
        return subject / self.temperature

    def features(self, subject, relation, time):
        return [subject]


def answers_of_others(key, batch, sampling):
    return jax.random.choice(key, sampling.examples[:, 2], (len(batch.answer), sampling.count))


models.register("mine", Mine)
steps.register_backbone("plain", Mine)
steps.register_loss("squared", lambda scores, margin: scores.mean(scores.negative + margin - scores.positive[0]) ** 2)
steps.register_sampler("others", answers_of_others)
steps.register_optimizer("lion", optax.lion)
steps.register_schedule("falling", lambda peak, steps: lambda step: peak * (1 - step / steps))
"""


@pytest.fixture
def plugin(tmp_path):
    (path := tmp_path / "random.py").write_text(PLUGIN)
    return path


def first_epoch(model="distmult", **changes):
    trainer = trainer_of(model, GRAPH, dim=4, **changes)
    return trainer.train_epoch(trainer.init(), 1, ignore_progress)


def test_a_file_serves_every_command_and_its_run_remembers_it(plugin, command, tmp_path):
    data, out = write_folder(tmp_path / "data", GRAPH), tmp_path / "run"
    flags = "--model mine --dim 4 --epochs 1 --loss squared --sampler others --negatives 2 --set margin=2"
    flags += " --set optimizer=lion --set schedule=falling"
    status, _, said = command("--plugin", plugin, "train", data, "--out", out, *flags.split())
    assert status == 0 and "has no effect" not in said
    manifest = json.loads((out / "manifest.json").read_text())
    assert manifest["version"] == metadata.version("tkg-jax") and str(tmp_path) not in json.dumps(manifest)
    assert [entry["name"] for entry in manifest["plugins"]] == ["mine", "squared", "others", "lion", "falling"]

    plugins.REGISTERED.clear()
    for arguments in ("evaluate", out), ("train", "--out", out, "--resume"):
        status, _, said = command(*arguments)
        assert status == 2 and "model 'mine'" in said and "--plugin random.py" in said

    plugin.write_bytes(b"\xef\xbb\xbf# A comment changes nothing.\r\n" + PLUGIN.replace("\n", "\r\n").encode())
    status, printed, said = command("--plugin", plugin, "evaluate", out, "--json")
    assert status == 0 and json.loads(printed)["queries"] == 2 * len(GRAPH.test) and "changed" not in said
    plugin.write_text(PLUGIN.replace("** 2", "** 4"))
    tkg_jax.load_plugin(plugin)
    with pytest.warns(TkgWarning, match="in random.py has changed"):
        tkg_jax.open_run(out)


def test_a_models_fields_are_its_own_and_its_settings_can_be_pickled(plugin, tmp_path):
    tkg_jax.load_plugin(plugin)
    trainer = trainer_of("mine", GRAPH, model_temperature=5.0, seed=1, shape="round", sampler="wgan", backbone="plain")
    assert (trainer.critic.temperature, trainer.critic.seed) == (5, 3)
    assert (trainer.settings.temperature, trainer.settings.seed) == (1, 1)
    assert "params.generator.params.backbone.entity" in named(trainer.shapes())
    assert pickle.loads(pickle.dumps(trainer.settings)) == trainer.settings
    with pytest.warns(TkgWarning, match="set model_seed"):
        trainer.warn_of_unread({"seed": 1})
    with pytest.raises(TkgError, match="Unknown shape 'square'"):
        trainer_of("mine", GRAPH, shape="square")
    of_first_release = {"temperature": 2.0, "seed": 4}
    today = migrate_manifest(1, {"model": "mine", "settings": of_first_release})["settings"]
    assert today.items() >= (of_first_release | {"model_temperature": 2, "model_seed": 4}).items()


def test_an_installed_package_needs_no_flag(tmp_path, monkeypatch, command):
    (tmp_path / "installed_part.py").write_text(PLUGIN.replace('print("loading")', ""))
    (info := tmp_path / "part-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: part\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tkg_jax.plugins]\npart = installed_part\n")
    monkeypatch.syspath_prepend(tmp_path)
    plugins.load_installed.cache_clear()
    assert "mine" in [model["name"] for model in json.loads(command("models", "--json")[1])]
    assert plugins.REGISTERED["model", "mine"].source == "installed_part"
    del sys.modules["installed_part"]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("\n1 / 0", "line 2 failed to load: ZeroDivisionError"),
        ("def (", "SyntaxError"),
        ("from tkg_jax import steps\nsteps.register_loss('softmax', max)", "belongs to a built-in loss"),
        ("from tkg_jax import steps\nsteps.register_sampler('x', 3)", "cannot be called"),
        ("from tkg_jax import steps\nsteps.register_backbone('x', int)", "is no backbone"),
        (None, "There is no plug-in file"),
    ],
)
def test_a_broken_file_gets_one_line(code, cause, command, tmp_path):
    if code:
        (tmp_path / "broken.py").write_text(code)
    status, _, said = command("--plugin", tmp_path / "broken.py", "models")
    assert status == 2 and cause in said and said.count("\n") == 1


def test_a_part_that_returns_the_wrong_thing_is_named():
    steps.register_loss("total", lambda scores, margin: scores.positive.sum())
    steps.register_sampler("flat", lambda key, batch, sampling: batch.subject)
    steps.register_sampler("outside", lambda key, batch, sampling: batch.subject[:, None] + 99)
    with pytest.raises(TkgError, match=r"'total' must return a number per fact, shape \(1000,\), not \(\)"):
        first_epoch(loss="total")
    with pytest.raises(TkgError, match=r"'flat' must return whole numbers of shape \(1000, 64\)"):
        first_epoch(sampler="flat")
    assert np.isnan(first_epoch(sampler="outside", negatives=1)[1]["loss"])


def test_a_name_that_is_registered_anew_trains_with_its_new_code():
    for value in 1, 2:
        steps.register_loss("steady", lambda scores, margin, value=value: 0 * scores.positive + value)
        assert first_epoch(loss="steady", n3=0.0)[1]["loss"] == value


def test_optax_objects_are_used_and_their_run_opens_without_them(tmp_path):
    small = dict(out=tmp_path, dim=4, epochs=2, progress=False)
    objects = dict(optimizer=optax.sgd, learning_rate=optax.piecewise_constant_schedule(0.1, {1: 0}))
    seen = []
    run = tkg_jax.train(GRAPH, "distmult", **small, **objects, on_epoch=lambda entry: seen.append(entry) or True)
    assert seen == run.log and len(seen) == 1
    chex.assert_trees_all_close(run.params, first_epoch(optimizer="sgd", learning_rate=0.1)[0].params)
    with pytest.raises(TkgError, match=r"Pass it again, as `train\(..., optimizer=...\)`"):
        tkg_jax.train(None, resume=True, **small)
    resumed = tkg_jax.train(None, resume=True, **small, **objects)
    last = resumed.folder.restore(2, "params", run.params)
    chex.assert_trees_all_equal(last, run.params)  # The schedule has reached 0.
    with pytest.raises(TkgError, match="holds its own rate"):
        tkg_jax.train(GRAPH, "distmult", out=tmp_path / "other", optimizer=optax.sgd(1), learning_rate=0.1)


def test_a_forecaster_takes_another_optimizer():
    own, other = (
        named(trainer_of("cygnet", GRAPH, dim=4, **changes).shapes().optimizer)
        for changes in ({}, {"optimizer": "adam"})
    )
    assert any("nu_max" in name for name in own) and not any("nu_max" in name for name in other)
    with pytest.raises(TkgError, match="also set optimizer"):
        trainer_of("echo", GRAPH, schedule="cosine")


def test_two_functions_of_one_file_have_different_fingerprints():
    fingerprints = set()
    for optimizer in optax.lion, optax.adam, first_epoch, graph_of, random_facts:
        steps.register_optimizer("mine", optimizer)
        fingerprints.add(plugins.REGISTERED["optimizer", "mine"].fingerprint)
    assert len(fingerprints) == 5


def test_a_class_of_the_same_name_in_another_file_cannot_take_a_models_name(plugin, tmp_path):
    (other := tmp_path / "other.py").write_text(PLUGIN)
    tkg_jax.load_plugin(plugin)
    with pytest.raises(TkgError, match=r"'mine' is taken by Mine in random\.py"):
        tkg_jax.load_plugin(other)


@pytest.mark.parametrize("sampler", ["uniform", "none"])
def test_a_scoring_model_with_a_wrong_shape_is_named(sampler):
    class Flat(models.ScoringModel):
        def setup(self):
            self.entity = self.param("entity", nn.initializers.ones, (self.sizes.entities, self.dim))

        def query(self, subject, relation, time):
            return subject

        def match(self, query, objects):
            return (query * objects).sum(axis=(1, 2))

    models.register("flat", Flat)
    with pytest.raises(TkgError, match=r"Flat.match must return shape \(\d+, \d+\), not \(\d+,\)"):
        first_epoch("flat", sampler=sampler)
