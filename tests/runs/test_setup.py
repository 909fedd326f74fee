"""Each test meets a refusal, and then does what its message says."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import psutil
import pytest

import tkg_jax
from tests.helpers import SMALL_CYGNET, frame_of, write_folder
from tkg_jax import TkgError
from tkg_jax._util import hardware
from tkg_jax.training import devices


def flags_in(message, pattern):
    return shlex.split(re.search(pattern, message)[1])


@pytest.mark.parametrize("source", ["table", "folder"])
def test_a_forecaster_is_told_to_split_in_time(command, graph, tmp_path, source):
    frame_of(graph).to_csv(data := tmp_path / "events.csv")
    train = ["--model", "recurrency", "--out", tmp_path / "run"]
    if source == "table":
        train += ["--split", "random"]
    else:
        data = write_folder(tmp_path / "data", tkg_jax.load(data, split="random"))
    status, _, refusal = command("train", data, *train)
    assert status == 2
    assert command("train", data, *train, *flags_in(refusal, r"Use (--split \w+)"))[0] == 0
    assert command("train", data, "--out", tmp_path / "run", "--resume")[0] == 0


@pytest.mark.parametrize("patience", [1, 99])
def test_a_run_that_has_ended_goes_on(command, graph, tmp_path, patience):
    settings = SMALL_CYGNET | {"patience": patience, "epochs": 50 if patience == 1 else 1}
    epochs = len(tkg_jax.train(graph, "cygnet", out=tmp_path, progress=False, **settings).log)
    _, _, advice = command("train", "--out", tmp_path, "--resume")
    assert command("train", "--out", tmp_path, "--resume", *flags_in(advice, "resume with (.*) or more"))[0] == 0
    assert len(tkg_jax.open_run(tmp_path).log) > epochs


def test_a_run_without_an_epoch_may_change_its_settings(graph, tmp_path):
    with pytest.raises(TkgError, match="lower --learning-rate"):
        tkg_jax.train(graph, "cygnet", out=tmp_path, progress=False, **SMALL_CYGNET | {"learning_rate": 1e20})
    assert len(tkg_jax.train(None, out=tmp_path, resume=True, progress=False, **SMALL_CYGNET).log) == 3


FOLLOWING_THE_BATCH_SIZE = """
import re, sys, tkg_jax
try:
    tkg_jax.train(None, out=sys.argv[1], resume=True, epochs=4)
except tkg_jax.TkgError as error:
    size = int(re.search(r"--batch-size (\\d+)", str(error))[1])
    tkg_jax.train(None, out=sys.argv[1], resume=True, epochs=4, batch_size=size)
"""


def test_a_run_resumes_on_devices_that_do_not_divide_its_batch(runs, tmp_path):
    assert runs("distmult").settings.batch_size % 3
    path = shutil.copytree(runs("distmult").path, tmp_path / "run")
    three = os.environ | {"JAX_NUM_CPU_DEVICES": "3"}
    subprocess.run([sys.executable, "-c", FOLLOWING_THE_BATCH_SIZE, path], check=True, env=three)
    assert [entry["devices"] for entry in tkg_jax.open_run(path).log] == [1, 1, 1, 3]


@pytest.mark.parametrize(
    ("model", "width", "others"), [("cygnet", "dim", []), ("echo", "copy_dim", ["--dim", 8])], ids=["dim", "copy_dim"]
)
def test_the_width_that_is_blamed_is_the_one_to_lower(command, graph, tmp_path, monkeypatch, model, width, others):
    monkeypatch.setattr(devices, "memory_bytes", lambda: 100_000_000)
    monkeypatch.setattr("tkg_jax.runs.stopping.is_finished", lambda *_: True)  # The refusal comes before that.
    frame_of(graph).to_csv(data := tmp_path / "events.csv")
    train = "train", data, "--model", model, "--out", tmp_path / "run", *others, "--set", f"{width}=100000"
    status, _, refusal = command(*train)
    remedy = flags_in(refusal, "Use (--.*), or")
    assert status == 2 and re.fullmatch(rf"--(set )?{width}[ =]\d+", " ".join(remedy))
    assert "GB" not in command(*train, *remedy)[2] and (tmp_path / "run" / "manifest.json").exists()


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/\n", {"memory.max": "123456"}),
        ("0::/jobs/ours\n", {"jobs/memory.max": "123456", "jobs/ours/memory.max": "max"}),
        ("5:cpu,cpuacct:/x\n4:memory:/docker/x\n", {"memory/memory.limit_in_bytes": "123456"}),
    ],
    ids=["container", "batch job", "version 1"],
)
def test_the_limit_of_a_container_counts(tmp_path, monkeypatch, groups, files):
    monkeypatch.setattr(hardware, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(hardware, "_GROUPS", tmp_path)
    assert hardware.host_bytes() == psutil.virtual_memory().total
    for name, text in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert hardware.host_bytes() == 123456
