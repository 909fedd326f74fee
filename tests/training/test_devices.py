"""Several devices, and several hosts as processes on 127.0.0.1."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import chex
import jax
import numpy as np
import pytest

import tkg_jax
from tests.forecasting.small import SMALL
from tests.helpers import graph_of, random_facts, write_folder
from tkg_jax.training.hosts import among_hosts

# An adaptive optimizer would hide a gradient that is too large by the number of devices.
UNDER_SGD = dict(epochs=2, optimizer="sgd", learning_rate=0.05)
TRAIN = "-m", "tkg_jax", "train"
OWN = {
    "cygnet": dict(dim=5, validate_from=1),
    "echo": dict(dim=5) | SMALL["echo"],
    "tally": dict(batch_size=16, schedule="constant", pretrained=False),
}
SEVERAL_COMMANDS = """
import json, sys
from tkg_jax._util import compiler
from tkg_jax.cli import main
if "--hosts" in sys.argv:  # As on GPUs, whose options make the hosts call pmap in another way.
    compiler.compiler_options = lambda: compiler.GPU_OPTIONS
first, *others = json.loads(sys.argv[1])
for arguments in [*first, *sys.argv[2:]], *others:  # The hosts join once.
    try:
        main(arguments)
    except SystemExit as stop:
        if stop.code:
            raise
"""


@pytest.fixture(scope="module")
def on_one_device(tmp_path_factory):
    """A run of each model. Some snapshots have fewer queries than there are devices.

    CyGNet is sharded by entity, and its 9 entities leave the last of four devices with nothing but padding.
    """
    folder = tmp_path_factory.mktemp("devices")
    data = write_folder(folder / "data", graph_of(random_facts(0, 50)))
    return data, {
        model: tkg_jax.train(data, model, out=folder / model, progress=False, **UNDER_SGD | own)
        for model, own in OWN.items()
    }


def as_flags(settings):
    return [f"--set={name}={value}" for name, value in settings.items()]


def training_each_model(data, out, *afterwards, in_a_grid=("cygnet",)):
    """The arguments of one Python process. CyGNet stops after an epoch, and resumes from its slices."""
    commands = [
        ["train", str(data), "--model", model, "--out", str(out / model), *as_flags(UNDER_SGD | own)]
        for model, own in OWN.items()
    ]
    commands[0].append("--set=epochs=1")
    commands.append(["train", "--out", str(out / "cygnet"), "--resume", "--epochs=2"])
    for model in in_a_grid:  # The run with seed 0 goes to the second device, or the second host.
        flags = as_flags(UNDER_SGD | OWN[model])
        commands.append(
            ["train", str(data), "--model", model, "--out", str(out / "grids" / model), "--grid=seed=1,0", *flags]
        )
    return "-c", SEVERAL_COMMANDS, json.dumps([*commands, *afterwards])


def assert_agree(out, count, runs):
    members = [(grid.name, grid / "seed=0", 1) for grid in (out / "grids").iterdir()]
    for model, path, devices in [*((model, out / model, count) for model in runs), *members]:
        one, many = runs[model], tkg_jax.open_run(path)
        assert [{entry["devices"] for entry in run.log} for run in (one, many)] == [{1}, {devices}]
        np.testing.assert_allclose(*([entry["loss"] for entry in run.log] for run in (many, one)), rtol=1e-4)
        chex.assert_trees_all_close(many.params, one.params, atol=1e-4)
        assert many.log[-1]["valid"] == pytest.approx(one.log[-1]["valid"])


def test_four_devices_agree_with_one(on_one_device, tmp_path):
    data, runs = on_one_device
    asked = {"subject": "e0", "relation": "r0"}
    predict = ["predict", str(runs["cygnet"].path), *(f"--{name}={value}" for name, value in asked.items()), "--json"]
    command = [sys.executable, *training_each_model(data, tmp_path, predict, in_a_grid=("cygnet", "tally"))]
    output = subprocess.check_output(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}, text=True)
    assert_agree(tmp_path, 4, runs)

    answers, expected = json.loads(output[output.index("\n[") :]), tkg_jax.predict(runs["cygnet"], **asked)
    assert [answer["entity"] for answer in answers] == expected["entity"].tolist()
    np.testing.assert_allclose([answer["score"] for answer in answers], expected["score"], rtol=1e-5)

    resumed = tkg_jax.train(None, out=tmp_path / "cygnet", resume=True, epochs=3, progress=False)
    assert [entry["devices"] for entry in resumed.log] == [4, 4, 1] and resumed.log[2]["loss"] < resumed.log[1]["loss"]


@contextmanager
def two_hosts(first, second, devices_each=1):
    """Each gets its arguments, and then the flags that join them."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        joining = "--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--hosts", "2", "--host-index"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices_each)}
    environment.pop("JAX_COORDINATOR_BIND_ADDRESS", None)
    with ExitStack() as stack:
        hosts = []
        for index, arguments in ("0", first), ("1", second):
            command = [sys.executable, *arguments, *joining, index]
            process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)
            hosts.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield hosts


RESUMING_FROM_PYTHON = """
import sys, jax, tkg_jax
out, _, coordinator, _, hosts, _, index = sys.argv[1:]
jax.distributed.initialize(
    coordinator, int(hosts), int(index), cluster_detection_method="deactivate", coordinator_bind_address=coordinator
)
tkg_jax.train(None, out=out, resume=True)
"""


@pytest.mark.filterwarnings("ignore::tkg_jax.TkgWarning")
def test_hosts_that_die_or_get_sigterm_leave_a_run_that_resumes(tmp_path):
    data, out = write_folder(tmp_path / "data", graph_of(random_facts(0))), tmp_path / "run"
    settings = dict(dim=4, sampler="wgan", batch_size=32, optimizer="sgd", epochs=9999, patience=9999)
    starting = *TRAIN, data, "--model", "ttranse", "--out", out, *as_flags(settings)
    with two_hosts(starting, starting) as (first, second):
        next(line for line in first.stderr if line.startswith("epoch   2"))
        second.kill()
        assert first.wait(200) != 0 and "--resume" in first.stderr.read()
    epochs = len(tkg_jax.open_run(out).log) + 1
    by_command, from_python = (*TRAIN, "--out", out, "--resume"), ("-c", RESUMING_FROM_PYTHON, out)
    with two_hosts(by_command, from_python) as hosts:
        next(line for line in hosts[0].stderr if line.startswith(f"epoch {epochs:>3}"))
        for host in hosts:
            host.terminate()
        assert [host.wait(60) for host in hosts] == [-signal.SIGTERM] * 2

    log = tkg_jax.open_run(out).log
    alone = tkg_jax.train(data, "ttranse", out=tmp_path / "alone", progress=False, **settings | {"epochs": len(log)})
    assert len(log) >= epochs and {entry["devices"] for entry in log} == {2}
    np.testing.assert_allclose(*([entry["loss"] for entry in run] for run in (log, alone.log)), rtol=1e-3)
    assert tkg_jax.train(None, out=out, resume=True, epochs=len(log) + 1, progress=False).log[-1]["devices"] == 1


def test_two_hosts_of_two_devices_agree_with_one_device(on_one_device, tmp_path):
    data, runs = on_one_device
    arguments = training_each_model(data, tmp_path)
    with two_hosts(arguments, arguments, devices_each=2) as hosts:
        assert [host.wait(400) for host in hosts] == [0, 0], [host.stderr.read() for host in hosts]
    assert_agree(tmp_path, 4, runs)
    assert len(list(tmp_path.glob("cygnet/checkpoints/2/params/ocdbt.process_*"))) == 2, "each host saves its slices"


@pytest.mark.parametrize(
    ("coordinator", "variable", "bound"),
    [
        ("127.0.0.1:1234", None, "127.0.0.1:1234"),
        ("[::1]:1234", None, "[::1]:1234"),
        ("localhost:1234", None, "localhost:1234"),
        ("192.0.2.1:1234", None, None),
        ("first.invalid:1234", None, None),
        ("127.0.0.1:1234", "127.0.0.1:4321", None),
    ],
)
def test_the_coordinator_binds_by_jaxs_rule_unless_it_is_on_loopback(monkeypatch, coordinator, variable, bound):
    monkeypatch.setattr(jax.distributed, "initialize", initialize := mock.Mock())
    monkeypatch.delenv("JAX_COORDINATOR_BIND_ADDRESS", raising=False)
    if variable:
        monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", variable)
    with among_hosts(coordinator, 2, 0):
        assert initialize.call_args.kwargs["coordinator_bind_address"] == bound


def test_half_a_description_of_the_hosts_is_refused(command, tmp_path):
    status, _, errors = command("train", "yago", "--out", tmp_path, "--hosts", 2)
    assert status == 2 and "--coordinator" in errors and jax.process_count() == 1


@pytest.mark.parametrize("model", ["cygnet", "echo", "tcomplex"])
def test_bfloat16_changes_the_loss_only_by_rounding(model, runs, tmp_path):
    exact = runs(model)
    settings = vars(exact.settings) | {"precision": "bfloat16"}
    rounded = tkg_jax.train(exact.graph, model, out=tmp_path, progress=False, **settings)
    assert 0 < abs(rounded.log[-1]["loss"] / exact.log[-1]["loss"] - 1) < 0.02


def test_online_learning_takes_a_batch_that_does_not_divide_over_the_devices(on_one_device):
    _, runs = on_one_device
    expected = [tkg_jax.evaluate(run, history="online").metrics["mr"] for run in runs.values()]
    evaluate = (
        "import sys, tkg_jax\nfor run in sys.argv[1:]: print(tkg_jax.evaluate(run, history='online').metrics['mr'])"
    )
    command = [sys.executable, "-c", evaluate, *(run.path for run in runs.values())]
    output = subprocess.check_output(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "3"}, text=True)
    assert list(map(float, output.split())) == pytest.approx(expected)
