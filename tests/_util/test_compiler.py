import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tkg_jax
from tkg_jax._util import compiler
from tkg_jax.training import devices

GEMM, FUSIONS = compiler.GPU_OPTIONS


@pytest.mark.parametrize(
    ("backend", "flags", "expected"),
    [("gpu", "", [GEMM, FUSIONS]), ("gpu", f"--{GEMM}=true", [FUSIONS]), ("cpu", "", []), ("tpu", "", [])],
)
def test_a_gpu_gets_the_options_that_xla_knows_and_the_user_has_not_set(monkeypatch, backend, flags, expected):
    jnp.zeros(())  # XLA reads its flags once.
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setitem(compiler.GPU_OPTIONS, "xla_gpu_since_removed", False)
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert compiler.compiler_options.__wrapped__() == dict.fromkeys(expected, False)


def test_only_an_outermost_call_takes_the_options(monkeypatch):
    monkeypatch.setattr(compiler, "compiler_options", lambda: {"xla_no_such_option": False})
    double = compiler.jit(lambda x: 2 * x)
    assert jax.jit(lambda x: double(x) + double(1))(3) == 8
    for outermost in double, compiler.pmap(lambda x: 2 * x, devices.AXIS, (0,), jax.devices()):
        with pytest.raises(jax.errors.JaxRuntimeError, match="xla_no_such_option"):
            outermost(devices.place(np.ones(1, np.float32)))


def test_a_mapped_function_with_options_takes_any_shape(monkeypatch):
    monkeypatch.setattr(compiler, "compiler_options", lambda: compiler.GPU_OPTIONS)
    double = compiler.pmap(lambda x: {"twice": 2 * x}, devices.AXIS, (0,), jax.devices())
    for size in 2, 3, 2:
        assert double(devices.place(np.ones((1, size), np.float32)))["twice"].tolist() == [2] * size


IMPORT_THEN_FORK = """
import multiprocessing, os, sys
before = dict(os.environ)
import tkg_jax
assert os.environ == before
import jax
before, options = dict(os.environ), dict(jax.config.values)
import tkg_jax.cli, tkg_jax.steps
run = tkg_jax.open_run(sys.argv[1])
def ask(by_path):
    return tkg_jax.predict(sys.argv[1] if by_path else run, subject="Elm Bay", relation="visits")
ask(False)
assert os.environ.get("XLA_FLAGS") == before.get("XLA_FLAGS") and options.items() <= jax.config.values.items()
with multiprocessing.get_context("fork").Pool(1) as pool:
    for by_path in True, False:
        try:
            pool.apply_async(ask, [by_path]).get(60)
        except tkg_jax.TkgError as error:
            print(error)
"""


def test_the_library_changes_no_option_and_refuses_a_forked_child(cygnet_run, tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-c", IMPORT_THEN_FORK, cygnet_run.path]
    assert subprocess.check_output(command, env=environment, text=True).count('get_context("spawn")') == 2


def test_a_cache_that_cannot_be_written_to_costs_only_time(runs, tmp_path):
    run = runs("recurrency")
    (tmp_path / "file").touch()  # Unlike a permission, this also stops root.
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "file" / "cache")}
    command = [sys.executable, "-m", "tkg_jax", "evaluate", run.path, "--json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["mrr"] == pytest.approx(tkg_jax.evaluate(run).metrics["mrr"])
