"""Runs saved by a release open in every later one. Never regenerate an archive: add one for a new release.

An archive holds a tiny run of each family, of one epoch. `scores.json` has what the release itself gave for each: the
test MRR, and the scores of three queries at the last time. `observed` is the CyGNet run after an `observe` of a new
entity and a new relation, and its MRR is that from before. `echo-switched-off` had
`own_logit`, `reads_rivals`, `muon` and `latest_last` off, and `later_names` on. `sharded` is CyGNet from three
devices. `saved in [brackets]` could not be opened by its own release, and has the scores of its twin `cygnet`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from jax import ShapeDtypeStruct

import tkg_jax
from tests.helpers import Killed, files_in, full_disk, kill_at
from tkg_jax.evaluation import Queries
from tkg_jax.runs import checkpoints, migrate
from tkg_jax.runs.folder import FORMAT

IN_BOTH = "cygnet", "echo", "recurrency", "conve", "wgan", "observed"
ARCHIVED = {
    "0.1.0": (*IN_BOTH, "de-simple"),
    "0.2.0": (*IN_BOTH, "regcn", "know-evolve", "distmult", "echo-switched-off"),
    "0.3.0": (
        *IN_BOTH,
        *("regcn", "know-evolve", "tally", "tally-completion", "wasserstein", "sharded", "saved in [brackets]"),
    ),
}


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    for release in ARCHIVED:
        shutil.unpack_archive(Path(__file__).parent / "released" / f"{release}.tar.xz", root / release, filter="data")
    return root


@pytest.fixture
def archived(archives, tmp_path):
    """A copy of a run, and its recorded results."""

    def copy(release, name):
        recorded = json.loads((archives / release / "scores.json").read_text())[name]
        return shutil.copytree(archives / release / name, tmp_path / name), recorded

    return copy


def assert_old_scores(run, recorded):
    ids, last = np.arange(3), run.graph.num_times - 1
    np.testing.assert_allclose(run.score(Queries("object", 2 * ids, ids, last, last)), recorded["scores"], atol=2e-5)


def train_on(path):
    return tkg_jax.train(None, out=path, resume=True, epochs=2, progress=False)


@pytest.mark.filterwarnings("ignore::tkg_jax.TkgWarning")
@pytest.mark.parametrize(("release", "name"), [(release, name) for release in ARCHIVED for name in ARCHIVED[release]])
def test_an_archived_run_gives_its_old_scores_and_trains_on(archived, release, name):
    path, recorded = archived(release, name)
    before, run = files_in(path), tkg_jax.open_run(path)
    assert_old_scores(run, recorded)
    assert tkg_jax.evaluate(run).metrics["mrr"] == pytest.approx(recorded["mrr"], abs=1e-6)
    assert files_in(path) == before

    if name == "recurrency":  # It is fitted anew only on new facts.
        tkg_jax.observe(path, pd.DataFrame({"subject": ["x"], "relation": "r0", "object": "y", "time": "2020-01-13"}))
    *_, first, second = train_on(path).log
    assert second["epoch"] == 2
    assert name == "wasserstein" or 0 < second["loss"] < 1.5 * first["loss"]  # That loss has no sign of its own.
    assert json.loads((path / "manifest.json").read_text())["format"] == FORMAT
    assert np.isfinite(tkg_jax.open_run(path).score(Queries("object", np.arange(3), np.arange(3), 9, 9))).all()
    if (release, name) == ("0.1.0", "echo"):
        latest = checkpoints.load(path / "checkpoints" / "2" / "params")
        for layer in "own_logit", "copy_mode.partners", "copy_mode.Dense_0":
            assert latest[f"params.{layer}.kernel"][-3:].any(), "what was padded must learn"


@pytest.mark.parametrize(
    ("name", "moved"),
    [
        ("cygnet", {"object.step": "object.count", "subject.peak.params.entity": "subject.nu_max.params.entity"}),
        (
            "cygnet",
            {
                f"object.{old}.params.entity": f"object.{new}.params.entity"
                for old, new in [("mean", "mu"), ("square", "nu")]
            },
        ),
        (
            "echo-switched-off",
            {"1.0.nu.params.ask.relation.rows": "1.0.inner_states.adam.inner_state.nu.params.ask.relation.rows"},
        ),
    ],
)
def test_an_optimizer_keeps_its_moments(archives, name, moved):
    saved = checkpoints.load(archives / "0.2.0" / name / "checkpoints" / "1" / "optimizer")
    wanted = {new: ShapeDtypeStruct(saved[old].shape, saved[old].dtype) for old, new in moved.items()}
    migrated = migrate.migrate_arrays(None, "optimizer", saved, wanted)
    for old, new in moved.items():
        assert saved[old].any()
        np.testing.assert_array_equal(migrated[new], saved[old])


def test_an_entity_without_facts_keeps_the_vector_that_it_had_without_its_name(archived):
    weights = tkg_jax.open_run(archived("0.1.0", "echo")[0]).params["params"]["describe"]
    bias = np.float64(weights["Dense_0"]["bias"])
    gelu = bias / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (bias + 0.044715 * bias**3)))
    np.testing.assert_allclose(weights["unseen"]["rows"][0], 0.3 * gelu @ weights["Dense_1"]["kernel"], rtol=1e-4)


@pytest.mark.parametrize("moment", range(5))
def test_a_kill_while_an_old_run_is_written_to_leaves_one_that_opens(archived, moment):
    path, recorded = archived("0.1.0", "cygnet")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        kill_at(patch, moment)
        train_on(path)
    assert_old_scores(tkg_jax.open_run(path), recorded)
    assert len(train_on(path).log) == 2


def test_a_full_disk_leaves_an_old_run_as_it_was(archived):
    path, _ = archived("0.1.0", "cygnet")
    before = files_in(path)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match=r"manifest\.json"):
        patch.setattr(Path, "write_text", on_a_full_disk)
        train_on(path)
    assert files_in(path) == before


def on_a_full_disk(*arguments, write=Path.write_text):
    with full_disk(100):
        write(*arguments)


def test_what_the_first_release_observed_can_be_taken_back(archived):
    (path, _), (_, recorded) = archived("0.1.0", "observed"), archived("0.1.0", "cygnet")
    counts = tkg_jax.observe(path, undo=True)
    assert [counts[f"removed_{kind}"] for kind in ("facts", "entities", "relations")] == [3, 1, 1]
    assert_old_scores(tkg_jax.open_run(path), recorded)


@pytest.mark.parametrize("change", [{"leniency": 0.15}, {"optimizer": "sgd"}])
def test_resuming_cannot_change_a_setting_that_is_newer_than_the_run(archived, change):
    with pytest.raises(tkg_jax.TkgError, match="resuming cannot change it"):
        tkg_jax.train(None, out=archived("0.1.0", "echo")[0], resume=True, **change)
