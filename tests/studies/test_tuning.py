import json
import shutil
from dataclasses import replace

import optax
import pytest

import tkg_jax
from tests.helpers import Killed, graph_of, random_facts, write_folder
from tkg_jax import TkgError
from tkg_jax.models import CyGNetSettings
from tkg_jax.runs import loop
from tkg_jax.studies.spaces import default_space
from tkg_jax.tally.settings import TallySettings

GRAPH = graph_of(random_facts(0))
SMALL = dict(dim=4, epochs=2, validate_every=1, progress=False)


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    return tkg_jax.tune(GRAPH, "distmult", out=tmp_path_factory.mktemp("search"), trials=8, **SMALL)


def outcomes(search):
    return [(trial.state, trial.settings, trial.mrr) for trial in search.trials]


def test_it_begins_with_the_defaults_prunes_and_names_the_best_run(search):
    assert search.trials[0].settings["learning_rate"] == 0.1
    assert len({trial.settings["learning_rate"] for trial in search.trials}) == 8
    assert {trial.state for trial in search.trials} == {"complete", "pruned"}
    for trial in search.trials:
        assert len(tkg_jax.open_run(search.path / trial.folder).log) == {"complete": 2, "pruned": 1}[trial.state]
    best = search.best
    assert best["mrr"] == max(trial.mrr for trial in search.trials if trial.state == "complete")
    assert best["mrr"] == tkg_jax.evaluate(best["run"], split="valid").metrics["mrr"]
    assert best["settings"].items() <= vars(tkg_jax.open_run(best["run"]).settings).items()


def test_a_killed_search_goes_on_to_the_same_end_and_compiles_nothing(search, tmp_path, compilations):
    def kill(entry):
        if (entry["trial"], entry["epoch"]) == (2, 1):
            raise Killed

    with compilations() as compiled:
        with pytest.raises(Killed):
            tkg_jax.tune(GRAPH, "distmult", out=tmp_path, trials=5, on_epoch=kill, **SMALL)
        resumed = tkg_jax.tune(GRAPH, "distmult", out=tmp_path, trials=5, **SMALL)
    assert outcomes(resumed) == outcomes(search)[:5]
    assert compiled == []


def test_trials_together_are_the_same_and_are_pruned_by_those_that_have_ended(search, tmp_path):
    together = tkg_jax.tune(GRAPH, "distmult", out=tmp_path, trials=8, together=3, **SMALL)
    assert [trial.settings for trial in together.trials] == [trial.settings for trial in search.trials]
    assert [trial.curve[0] for trial in together.trials] == [trial.curve[0] for trial in search.trials]
    assert outcomes(together)[:4] == outcomes(search)[:4] and "pruned" in {trial.state for trial in together.trials}


def test_the_test_split_has_no_say(search, tmp_path):
    other = replace(GRAPH, test=GRAPH.test[:, [2, 1, 0, 3]])
    assert outcomes(tkg_jax.tune(other, "distmult", out=tmp_path, trials=2, **SMALL)) == outcomes(search)[:2]


def test_a_trial_that_diverges_or_runs_out_of_memory_is_recorded(tmp_path, monkeypatch):
    trials = iter(range(99))

    def train_epoch(*arguments, original=loop.train_epoch):
        if (trial := next(trials)) == 0:
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes")
        state, figures = original(*arguments)
        return state, figures | {"loss": 1e20} if trial == 1 else figures

    monkeypatch.setattr(loop, "train_epoch", train_epoch)
    with pytest.raises(TkgError, match=r"All 1 trials failed.*memory ran out"):
        tkg_jax.tune(GRAPH, "distmult", out=tmp_path, trials=1, **SMALL).to_dict()
    search = tkg_jax.tune(GRAPH, "distmult", out=tmp_path, trials=3, **SMALL)
    assert [trial.state for trial in search.trials] == ["failed", "failed", "complete"]
    assert search.best["number"] == 2 and "learning" in search.trials[1].error


def test_the_command_takes_a_space_and_the_options_of_train(command, tmp_path):
    flags = "--model distmult --dim 4 --epochs 1 --trials 2 --space learning-rate=0.2:0.3 --space patience=7,8 --json"
    status, printed, _ = command(
        "tune", write_folder(tmp_path / "data", GRAPH), "--out", tmp_path / "out", *flags.split()
    )
    best = json.loads(printed)["best"]
    assert status == 0 and best["settings"].keys() == {"dim", "epochs", "learning_rate", "patience"}
    assert 0.2 <= tkg_jax.open_run(best["run"]).settings.learning_rate <= 0.3


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(space={"dim": [4]}), "both set and searched"),
        (dict(space={"n3": "1:0"}), "no range for n3"),
        (dict(space={"n3": "0:1:log"}), "no range for n3"),
        (dict(space={"learning_rate": "-1:1"}), "must be a number above 0"),
        (dict(space={"rate": [1]}), "Unknown setting"),
        (dict(space={"seed": [1]}), "must share seed"),
        (dict(trials=0), "at least 1"),
        (dict(seed=1), "has another seed"),
        (dict(space={"n3": [1]}), "has another space"),
    ],
)
def test_a_wrong_plan_is_refused_and_changes_nothing(search, tmp_path, changes, cause):
    shutil.copy(search.path / "search.json", tmp_path)
    with pytest.raises(TkgError, match=cause):
        tkg_jax.tune(GRAPH, "distmult", out=tmp_path, **SMALL | changes)
    assert (tmp_path / "search.json").read_bytes() == (search.path / "search.json").read_bytes()


def test_the_rate_of_a_ready_made_optimizer_is_not_searched(tmp_path):
    search = tkg_jax.tune(GRAPH, "distmult", out=tmp_path, trials=1, optimizer=optax.sgd(0.1), **SMALL)
    assert search.trials[0].state == "complete" and "learning_rate" not in search.trials[0].settings


def test_only_true_prunes_a_trial(tmp_path):
    search = tkg_jax.tune(GRAPH, "distmult", out=tmp_path, trials=1, on_epoch=lambda entry: 1, **SMALL)
    assert search.trials[0].state == "complete"


def test_a_search_whose_trials_were_all_pruned_says_so(tmp_path):
    search = tkg_jax.tune(GRAPH, "distmult", out=tmp_path, trials=1, on_epoch=lambda entry: True, **SMALL)
    with pytest.raises(TkgError, match="No trial ran to its end: 1 of 1 were pruned"):
        search.to_dict()


def test_cygnets_default_space_keeps_alpha_a_share_and_leaves_a_zero_alone():
    space = default_space(CyGNetSettings(alpha=0.8, regularisation=0), {})
    assert set(space) == {"learning_rate", "alpha"} and (space["alpha"].low, space["alpha"].high) == (0, 1)


def test_a_default_space_holds_only_values_that_the_settings_allow():
    leniency = default_space(TallySettings(), {})["leniency"]
    assert (leniency.low, leniency.high) == (0.015, 0.9)
