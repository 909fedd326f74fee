"""Several devices, and several hosts as processes on 127.0.0.1."""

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
from tests.helpers import graph_of, random_facts, write_folder
from tkg_jax.training import devices

# An adaptive optimizer would hide a gradient that is too large by the number of devices.
UNDER_SGD = dict(dim=5, epochs=2, optimizer="sgd", learning_rate=0.05)
TRAIN = "-m", "tkg_jax", "train"
OWN = {"cygnet": {}, "echo": dict(dropout=0.0, entity_dropout=0.0)}


def on_one_device(model, folder):
    """The run, and the arguments that repeat it. Some snapshots have fewer queries than there are devices."""
    data, settings = write_folder(folder / "data", graph_of(random_facts(0, 50))), UNDER_SGD | OWN[model]
    run = tkg_jax.train(data, model, out=folder / "one", progress=False, **settings)
    flags = [f"--set={name}={value}" for name, value in settings.items()]
    return run, [data, "--model", model, "--out", folder / "many", *flags]


def assert_agree(path, count, one):
    many = tkg_jax.open_run(path)
    assert [[entry["devices"] for entry in run.log] for run in (one, many)] == [[1, 1], [count, count]]
    np.testing.assert_allclose(*([entry["loss"] for entry in run.log] for run in (many, one)), rtol=1e-4)
    chex.assert_trees_all_close(many.params, one.params, atol=1e-4)


def test_three_devices_agree_with_one(tmp_path):
    one, arguments = on_one_device("echo", tmp_path)
    subprocess.run([sys.executable, *TRAIN, *arguments], check=True, env=os.environ | {"JAX_NUM_CPU_DEVICES": "3"})
    assert_agree(tmp_path / "many", 3, one)


@contextmanager
def two_hosts(*arguments, devices_each=1):
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, *arguments, "--coordinator", coordinator, "--hosts", "2", "--host-index"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices_each)}
    environment.pop("JAX_COORDINATOR_BIND_ADDRESS", None)
    with ExitStack() as stack:
        hosts = []
        for index in "01":
            process = subprocess.Popen([*command, index], stderr=subprocess.PIPE, text=True, env=environment)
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
    flags = [f"--set={name}={value}" for name, value in settings.items()]
    with two_hosts(*TRAIN, data, "--model", "ttranse", "--out", out, *flags) as (first, second):
        next(line for line in first.stderr if line.startswith("epoch   2"))
        second.kill()
        assert first.wait(200) != 0 and "--resume" in first.stderr.read()
    epochs = len(tkg_jax.open_run(out).log) + 1
    with two_hosts("-c", RESUMING_FROM_PYTHON, out) as hosts:
        next(line for line in hosts[0].stderr if line.startswith(f"epoch {epochs:>3}"))
        for host in hosts:
            host.terminate()
        assert [host.wait(60) for host in hosts] == [-signal.SIGTERM] * 2

    log = tkg_jax.open_run(out).log
    alone = tkg_jax.train(data, "ttranse", out=tmp_path / "alone", progress=False, **settings | {"epochs": len(log)})
    assert len(log) >= epochs and {entry["devices"] for entry in log} == {2}
    np.testing.assert_allclose(*([entry["loss"] for entry in run] for run in (log, alone.log)), rtol=1e-3)
    assert tkg_jax.train(None, out=out, resume=True, epochs=len(log) + 1, progress=False).log[-1]["devices"] == 1


def test_two_hosts_of_two_devices_agree_with_one_device(tmp_path):
    one, arguments = on_one_device("cygnet", tmp_path)
    with two_hosts(*TRAIN, *arguments, devices_each=2) as hosts:
        assert [host.wait(400) for host in hosts] == [0, 0]
    assert_agree(tmp_path / "many", 4, one)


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
    with devices.among_hosts(coordinator, 2, 0):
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
