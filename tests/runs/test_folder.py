import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import chex
import jax
import numpy as np
import pytest

import tkg_jax
from tests.helpers import SMALL_CYGNET, Killed, files_in, frame_of, full_disk, kill_at, write_folder
from tkg_jax import TkgError
from tkg_jax.data import sample_graph
from tkg_jax.runs.folder import RunFolder
from tkg_jax.runs.stopping import is_finished
from tkg_jax.training.step import TrainState


def train(graph, out, model="cygnet", **changes):
    return tkg_jax.train(graph, model, out=out, progress=False, **SMALL_CYGNET | changes)


def assert_same_run(found, expected):
    def untimed(log):
        return [{name: value for name, value in entry.items() if "second" not in name} for entry in log]

    assert untimed(found.log) == untimed(expected.log)
    like = jax.eval_shape(expected.trainer.init)
    for part, tree in like._asdict().items():
        latest = (RunFolder(run.path).restore(len(run.log), part, tree) for run in (found, expected))
        chex.assert_trees_all_equal(*latest)
    chex.assert_trees_all_equal(found.params, expected.params)


@pytest.fixture
def copy(cygnet_run, tmp_path):
    return shutil.copytree(cygnet_run.path, tmp_path / "copy")


@pytest.mark.parametrize("moment", range(14))
def test_a_run_stopped_at_any_write_resumes_bit_for_bit(graph, cygnet_run, tmp_path, moment):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        kill_at(patch, moment)
        train(graph, tmp_path)
    assert_same_run(train(graph, tmp_path, resume=True), cygnet_run)


@pytest.mark.parametrize(("model", "changes"), [("echo", {}), ("tcomplex", {"sampler": "wgan", "dropout": 0.2})])
@pytest.mark.filterwarnings("ignore::tkg_jax.TkgWarning")
def test_random_training_resumes_bit_for_bit(graph, tmp_path, model, changes):
    table = frame_of(graph)  # As in the fixture `runs`, whose compiled code then serves.
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        kill_at(patch, 10)
        train(table, tmp_path / "stopped", model, **changes)
    resumed = tkg_jax.train(table, out=tmp_path / "stopped", resume=True, progress=False)
    assert_same_run(resumed, train(table, tmp_path / "whole", model, **changes))


def test_a_killed_process_frees_its_run(graph, tmp_path):
    data, out = write_folder(tmp_path / "data", graph), tmp_path / "killed"
    settings = [f"--set={name}={value}" for name, value in (SMALL_CYGNET | {"epochs": 999, "patience": 999}).items()]
    command = [sys.executable, "-m", "tkg_jax", "train", data, "--model", "cygnet", "--out", out, *settings]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr if line.startswith("epoch   2"))
            os.kill(process.pid, signal.SIGSTOP)
            with pytest.raises(TkgError, match="Another process"):
                tkg_jax.train(data, out=out, resume=True)
        finally:
            process.kill()
    epochs = len(tkg_jax.open_run(out).log) + 2
    resumed = tkg_jax.train(data, out=out, resume=True, epochs=epochs, progress=False)
    assert_same_run(resumed, train(data, tmp_path / "whole", epochs=epochs, patience=999))


def test_early_stopping_keeps_the_best_and_the_latest(graph, tmp_path):
    run = train(graph, tmp_path, epochs=50, patience=2)
    assert len(run.log) == run.best_epoch + 2 < 50
    kept = {str(path.relative_to(tmp_path / "checkpoints")) for path in tmp_path.glob("checkpoints/*/*")}
    assert kept == {f"{run.best_epoch}/params", f"{len(run.log)}/params", f"{len(run.log)}/optimizer"}
    assert tkg_jax.evaluate(run, split="valid").metrics["mrr"] == max(entry["valid"]["mrr"] for entry in run.log)


def test_a_run_that_was_open_while_training_went_on(graph, tmp_path):
    early = train(graph, tmp_path, epochs=1)
    later = train(graph, tmp_path, resume=True)
    assert later.best_epoch > 1
    chex.assert_trees_all_equal(early.params, later.params)


@pytest.mark.parametrize("reader", ["_read_graph", "_saved_epochs", "restore"])
def test_a_writer_between_two_reads_does_no_damage(graph, tmp_path, monkeypatch, reader):
    train(graph, tmp_path, epochs=1)
    original, news = getattr(RunFolder, reader), frame_of(graph)[:1].assign(time="2024-01-21")

    def after_a_writer(*arguments):
        monkeypatch.undo()
        train(graph, tmp_path, resume=True)
        tkg_jax.observe(tmp_path, news)
        return original(*arguments)

    monkeypatch.setattr(RunFolder, reader, after_a_writer)
    found = tkg_jax.open_run(tmp_path)
    chex.assert_trees_all_equal(found.params, tkg_jax.open_run(tmp_path).params)
    assert len(found.log) == 3


def test_predictions_while_checkpoints_are_committed(runs, tmp_path):
    """Each commit is the new best, so it removes the parameters that a reader may be in the middle of."""
    run = runs("recurrency")
    copy = shutil.copytree(run.path, tmp_path / "copy")
    folder, log, done = RunFolder(copy), list(run.log), threading.Event()
    state = TrainState(run.params, {"count": np.zeros(1)})

    def commit_again_and_again():
        while not done.wait(0.05):
            log.append(log[-1] | {"epoch": len(log) + 1, "valid": {"mrr": len(log) + 1}})
            folder.commit(log, state)

    query = dict(subject="Elm Bay", relation="visits")
    expected = tkg_jax.predict(run, **query)
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(commit_again_and_again)
        try:
            while len(log) < 25 and not writer.done():
                assert tkg_jax.predict(copy, **query).equals(expected)
        finally:
            done.set()
    writer.result()


@pytest.mark.parametrize("moment", [*range(5), None])
def test_several_epochs_are_committed_at_once_or_not_at_all(runs, tmp_path, moment):
    run = runs("recurrency")
    folder = RunFolder(shutil.copytree(run.path, tmp_path / "copy"))
    log = run.log + [run.log[0] | {"epoch": n, "valid": {"mrr": 2 if n == 3 else 0}} for n in (2, 3, 4, 5)]
    best, last = (jax.tree.map(lambda x, n=n: x + n, run.params) for n in (3, 5))
    state = TrainState(last, {"count": np.zeros(1)})
    if moment is not None:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
            kill_at(patch, moment)
            folder.commit(log, state._replace(params=best), last if moment < 4 else best)
        found = tkg_jax.open_run(folder.path)
        chex.assert_trees_all_equal(found.params, {1: run.params, 5: best}[len(found.log)])
    if folder.read_log() != log:
        folder.commit(log, state, best)
    folder.commit([*log, log[-1] | {"epoch": 6}], state)
    kept = {str(path.relative_to(folder.path / "checkpoints")) for path in folder.path.glob("checkpoints/*/*")}
    assert kept == {"3/params", "6/params", "6/optimizer"}
    chex.assert_trees_all_equal(tkg_jax.open_run(folder.path).params, best)
    (folder.path / "log.jsonl").write_text(json.dumps(log[0]))
    with pytest.raises(TkgError, match="epochs are missing"):
        tkg_jax.open_run(folder.path)


def test_patience_counts_validations_and_not_epochs(cygnet_run):
    log = [{"epoch": 1, "valid": {"mrr": 0.5}}, {"epoch": 2}, {"epoch": 3, "valid": {"mrr": 0.5}}, {"epoch": 4}]
    log, settings = [entry | {"fingerprint": "old"} for entry in log], cygnet_run.settings.updated(epochs=9)
    assert [is_finished(log, settings.updated(patience=n), "old") for n in (1, 2)] == [True, False]
    assert not is_finished(log, settings.updated(patience=1), "new")


def test_a_moved_run_stands_alone(cygnet_run, copy):
    assert tkg_jax.evaluate(copy).to_dict() == tkg_jax.evaluate(cygnet_run).to_dict()
    moved = tkg_jax.open_run(copy).graph
    assert (moved.entities, moved.calendar) == (cygnet_run.graph.entities, cygnet_run.graph.calendar)
    assert not any(str(cygnet_run.path).encode() in content for content in files_in(copy).values())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "already exists"),
        ({"resume": True, "alpha": 0.9}, "has alpha = 0.5"),
        ({"resume": True, "model": "echo"}, "trains cygnet"),
        ({"resume": True, "graph": sample_graph(days=20, seed=1)}, "other facts"),
    ],
)
def test_a_run_is_never_overwritten(graph, copy, changes, message):
    before = files_in(copy)
    with pytest.raises(TkgError, match=message):
        train(**{"graph": graph, "out": copy} | changes)
    assert files_in(copy) == before


@pytest.mark.parametrize("resume", [False, True])
def test_other_files_are_never_overwritten(graph, tmp_path, resume):
    (tmp_path / "facts.npz").write_text("mine")
    with pytest.raises(TkgError):
        train(graph, tmp_path, resume=resume)
    assert files_in(tmp_path) == {tmp_path / "facts.npz": b"mine"}


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 1])


def flip_bits(path):
    path.write_bytes(bytes(byte ^ (index % 97 == 96) for index, byte in enumerate(path.read_bytes())))


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("damage", [Path.unlink, halve, flip_bits])
@pytest.mark.parametrize("pattern", ["manifest.json", "facts.npz", "log.jsonl", "checkpoints/*/params/**/d/*"])
def test_a_damaged_run_is_named_and_left_alone(graph, copy, pattern, damage):
    if damage is flip_bits and pattern.endswith(("json", "jsonl")):
        damage = lambda path: path.write_text("[]")  # noqa: E731
    for path in list(copy.glob(pattern)):
        damage(path)
    before = files_in(copy)
    for use in lambda: tkg_jax.evaluate(copy), lambda: train(graph, copy, resume=True, epochs=4):
        with pytest.raises(TkgError, match="damaged"):
            use()
    assert files_in(copy) == before


def swap_two_names(manifest):
    names = manifest["graph"]["entities"]
    names[0], names[1] = names[1], names[0]


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("log.jsonl", lambda entry: entry["valid"].pop("mrr")),
        ("log.jsonl", lambda entry: entry.pop("fingerprint")),
        ("log.jsonl", lambda entry: entry.update(valid=None)),
        ("log.jsonl", lambda entry: entry.update(loss="low")),
        ("manifest.json", swap_two_names),
        ("manifest.json", lambda manifest: manifest["graph"]["calendar"].update(origin="2025-01-01")),
        ("manifest.json", lambda manifest: manifest["graph"].update(reading=None)),
        ("manifest.json", lambda manifest: manifest.update(settings=None)),
        ("manifest.json", lambda manifest: manifest.update(model=["echo"])),
    ],
)
def test_an_edited_run_gets_one_line(command, copy, name, edit):
    text = (copy / name).read_text()
    entries = [json.loads(part) for part in (text.splitlines() if name == "log.jsonl" else [text])]
    edit(entries[-1])
    (copy / name).write_text("\n".join(map(json.dumps, entries)))
    for arguments in ("evaluate", copy), ("train", "--out", copy, "--resume"):
        status, _, errors = command(*arguments)
        assert (status, errors.count("\n")) == (2, 1) and f"damaged at {copy / name}" in errors


def test_an_edited_setting_or_option_is_named(command, runs, tmp_path):
    copy = shutil.copytree(runs("recurrency").path, tmp_path / "copy")
    manifest = json.loads((path := copy / "manifest.json").read_text())
    manifest["graph"]["reading"]["date_format"] = 3
    path.write_text(json.dumps(manifest))
    assert "lies before the data" in command("export", copy, "--time", "1999-01-01", "--out", copy / "e.csv")[2]
    assert "--date-format must be text" in command("observe", copy, "news.csv")[2]
    manifest["settings"]["seed"] = "x"
    path.write_text(json.dumps(manifest))
    assert f"In the manifest of {copy}: The setting seed" in command("evaluate", copy)[2]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_full_disk_gets_one_line_and_the_run_goes_on(graph, cygnet_run, tmp_path, command, caplog):
    def commit(*arguments, original=RunFolder.commit):
        with full_disk(1000):
            original(*arguments)

    train(graph, tmp_path, epochs=2)
    before, hook = files_in(tmp_path / "checkpoints"), sys.unraisablehook
    with mock.patch.object(RunFolder, "commit", commit):
        status, _, errors = command("train", "--out", tmp_path, "--resume", "--epochs", 3)
    assert (status, errors.count("\n"), caplog.text, sys.unraisablehook) == (2, 2, "", hook)
    assert errors.startswith("epoch   3") and "free space" in errors and "--resume" in errors
    assert files_in(tmp_path / "checkpoints") == before
    assert_same_run(train(graph, tmp_path, resume=True), cygnet_run)


def test_a_newer_format_asks_for_an_upgrade(copy):
    manifest = copy / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(TkgError, match="has format 99, and this version reads 3"):
        tkg_jax.open_run(copy)


def test_a_diverging_loss_stops_the_run(graph, tmp_path):
    with pytest.raises(TkgError, match=r"diverged.*--learning-rate"):
        train(graph, tmp_path, learning_rate=1e20)
    assert tkg_jax.open_run(tmp_path).log == []


def test_relation_prediction_is_reported_beside_the_entity_sides(graph, cygnet_run, tmp_path):
    result = tkg_jax.evaluate(train(graph, tmp_path, predict_relations=True))
    assert result.metrics == tkg_jax.evaluate(cygnet_run).metrics
    assert result.by_side["relation"]["mrr"] > 0.65
