"""Runs saved by a release must open in every later one. Never regenerate an archive: add one for a new format.

Each archive holds a tiny run of each family, and `scores.json` with the test MRR that each had when it was saved.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import chex
import pytest

import tkg_jax
from tkg_jax.data import sample_graph
from tkg_jax.runs.run import restore
from tkg_jax.runs.trainers import trainer_for

ARCHIVES = sorted(Path(__file__).parent.glob("released/format-*.tar.xz"))


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
@pytest.mark.parametrize("model", ["cygnet", "echo", "recurrency", "tntcomplex"])
def test_a_released_run_opens_whole(archive, model, tmp_path):
    shutil.unpack_archive(archive, tmp_path, filter="data")
    run = tkg_jax.open_run(tmp_path / model)
    expected = json.loads((tmp_path / "scores.json").read_text())[model]
    assert tkg_jax.evaluate(run).metrics["mrr"] == pytest.approx(expected, abs=1e-3)
    params, _ = (restore(run.folder, run.trainer, len(run.log), part) for part in ("params", "optimizer"))
    chex.assert_trees_all_equal(params, run.params)


@pytest.mark.parametrize(("model", "setting"), [("de-simple", "relative_years"), ("tero", "trains_inverse")])
def test_a_setting_that_an_old_run_lacks_stays_off_though_it_is_on_by_default(model, setting):
    trainer, graph = trainer_for(model), sample_graph()
    today = asdict(trainer.choose_settings(model, graph, {}))
    assert today.pop(setting)
    assert not getattr(trainer.choose_settings(model, graph, trainer.saved_settings(model, today)), setting)
