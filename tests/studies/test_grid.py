import json

import chex
import numpy as np
import optax
import pytest

import tkg_jax
from tests.forecasting.small import SMALL
from tests.helpers import Killed, files_in, graph_of, random_facts, write_folder
from tkg_jax import TkgError, TkgWarning
from tkg_jax._util.compile_time import count_compilations
from tkg_jax.forecasting.batches import Batches
from tkg_jax.runs import loop
from tkg_jax.training import devices

pytestmark = pytest.mark.filterwarnings("ignore:.*at chance:tkg_jax.TkgWarning")

GRAPH = graph_of(random_facts(0, 50))
# An adaptive optimizer would hide a gradient that is summed over the runs.
SGD = dict(epochs=2, optimizer="sgd", progress=False)
WGAN = dict(dim=4, sampler="wgan", batch_size=32, optimizer="sgd", progress=False)
FAMILIES = {
    "cygnet": dict(dim=5, validate_from=1),
    "echo": dict(dim=5) | SMALL["echo"],
    "tally": dict(batch_size=16, schedule="constant", pretrained=False),
    "ttranse": WGAN,
}


@pytest.fixture
def widths(monkeypatch):
    """The number of runs in each call that went under `vmap`, and the width that it was filled up to."""
    calls = []

    def run_steps(runs, report, width):
        calls.append((len(runs), width))
        return devices.run_steps(runs, report, width)

    monkeypatch.setattr(loop, "run_steps", run_steps)
    return calls


def assert_same(member, alone):
    np.testing.assert_allclose(*([entry["loss"] for entry in run.log] for run in (member, alone)), rtol=1e-4)
    chex.assert_trees_all_close(tkg_jax.open_run(member.path).params, alone.params, atol=1e-4)
    assert member.log[-1]["valid"] == pytest.approx(alone.log[-1]["valid"])


@pytest.mark.parametrize("model", FAMILIES)
def test_a_run_under_vmap_equals_the_same_run_alone(model, tmp_path, widths):
    seeds = [0] if model == "echo" else [0, 1]  # Its seed orders its shapes, which a vmap must share.
    grid = {"learning_rate": [0.01, 0.05], "seed": seeds}
    settings = SGD | FAMILIES[model]
    members = tkg_jax.train_many(GRAPH, model, out=tmp_path / "grid", grid=grid, wave_size=4, **settings)
    assert set(widths) == {(len(members), len(members))}
    for number, member in enumerate([members[0], members[-1]]):
        own = {name: getattr(member.settings, name) for name in grid}
        assert_same(member, tkg_jax.train(GRAPH, model, out=tmp_path / str(number), **settings, **own))


def test_sixteen_runs_compile_and_index_what_one_does(tmp_path, monkeypatch):
    settings, built, build = SGD | FAMILIES["cygnet"] | {"epochs": 1}, [], Batches.__init__
    monkeypatch.setattr(Batches, "__init__", lambda *args, **options: built.append(1) or build(*args, **options))
    tkg_jax.train_many(GRAPH, "cygnet", out=tmp_path / "one", **settings)
    by_one, grid = len(built), {"alpha": [0.3, 0.6], "regularisation": [0.1, 0.2], "learning_rate": [0.1, 0.2]}
    with count_compilations(all_threads=True) as compiled:
        runs = tkg_jax.train_many(GRAPH, "cygnet", out=tmp_path / "many", seeds=2, grid=grid, **settings)
    assert compiled.names == [] and len(built) == 2 * by_one
    assert len({run.log[0]["loss"] for run in runs}) == 16


def test_each_run_ends_on_its_own_and_a_waiting_one_takes_its_place(tmp_path, widths):
    def stop_seed_0(entry):
        return entry["run"].endswith("seed=0")

    grid = {"learning_rate": [1e30, 0.05]}
    settings = WGAN | dict(epochs=2, seeds=3, grid=grid, wave_size=4, on_epoch=stop_seed_0)
    with pytest.warns(TkgWarning, match=r"learning_rate=1e\+30,seed=\d failed. The loss diverged") as caught:
        runs = tkg_jax.train_many(GRAPH, "ttranse", out=tmp_path / "grid", **settings)
    assert sum("diverged" in str(warning.message) for warning in caught) == 3
    assert [len(run.log) for run in runs] == [1, 2, 2] and widths == [(4, 4), (2, 4), (2, 4)]
    alone = tkg_jax.train(GRAPH, "ttranse", out=tmp_path / "alone", **WGAN, epochs=2, seed=2, learning_rate=0.05)
    assert_same(runs[2], alone)


def test_a_wave_that_runs_out_of_memory_is_halved(tmp_path, monkeypatch):
    def run_steps(runs, report, width):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes")

    monkeypatch.setattr(loop, "run_steps", run_steps)  # One run alone does not come here.
    runs = tkg_jax.train_many(GRAPH, "ttranse", out=tmp_path, seeds=4, wave_size=4, epochs=2, **WGAN)
    assert [len(tkg_jax.open_run(run.path).log) for run in runs] == [2] * 4


def test_the_command_goes_on_after_a_kill_adds_new_runs_and_ends_with_the_table_of_compare(command, tmp_path):
    def kill(entry):
        if entry["run"].endswith("seed=1"):
            raise Killed

    data, out = write_folder(tmp_path / "data", GRAPH), tmp_path / "grid"
    with pytest.raises(Killed):
        tkg_jax.train_many(
            data, "ttranse", out=out, seeds=2, grid={"learning_rate": [0.05]}, on_epoch=kill, epochs=2, **WGAN
        )
    with pytest.raises(TkgError, match="has epochs = 2, and the new runs would get"):
        tkg_jax.train_many(data, "ttranse", out=out, seeds=3, grid={"learning_rate": [0.05]}, **WGAN)
    finished = files_in(out / "learning_rate=0.05,seed=0")
    flags = [f"--set={name}={value}" for name, value in WGAN.items() if name != "progress"]
    arguments = "--epochs=2", "--seeds=2", "--grid", "learning-rate=5e-2, 0.01", *flags
    status, output, _ = command("train", data, "--model=ttranse", "--out", out, *arguments)
    assert status == 0 and output == command("compare", out)[1] and "MRR" in output
    assert files_in(out / "learning_rate=0.05,seed=0") == finished
    assert [len(tkg_jax.open_run(path).log) for path in out.iterdir()] == [2] * 4
    groups = json.loads(command("compare", out, "--json")[1])["groups"]
    assert [len(group["runs"]) for group in groups] == [2, 2]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(grid={"learning_rat": [0.1]}), "Did you mean learning_rate"),
        (dict(grid={"learning_rate": [0.1, -1]}), "above 0, not -1"),
        (dict(grid={"learning_rate": []}), "a list of values"),
        (dict(grid={"sampler": "uniform"}), "a list of values"),
        (dict(grid={"learning_rate": [optax.constant_schedule(0.1)]}), "takes no objects"),
        (dict(grid={"dim": [4, 2**31]}), "needs over"),
        (dict(grid={"dim": [4]}, dim=8), "Give it once"),
        (dict(grid={"seed": [4]}, seeds=2), "Give one of them"),
        (dict(seeds=0), "at least 1"),
        (dict(seeds=10**9), "the limit is"),
    ],
)
def test_a_wrong_grid_is_refused_before_anything_is_written(tmp_path, changes, cause):
    with pytest.raises(TkgError, match=cause):
        tkg_jax.train_many(GRAPH, "ttranse", out=tmp_path / "grid", **changes)
    assert not list(tmp_path.iterdir())


def test_a_folder_with_other_files_is_left_alone(cygnet_run):
    with pytest.raises(TkgError, match="holds no runs of a grid"):
        tkg_jax.train_many(GRAPH, "ttranse", out=cygnet_run.path, seeds=2)
