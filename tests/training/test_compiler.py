import os
import subprocess
import sys

import jaxlib.version
import pytest

from tkg_jax._util import compiler

GEMM, FUSIONS = "--xla_gpu_enable_triton_gemm", "--xla_gpu_experimental_enable_fusion_autotuner"


@pytest.mark.parametrize(
    ("has_plugin", "version", "given", "expected"),
    [
        (True, (0, 12, 2), "", f"{GEMM}=false {FUSIONS}=false"),
        (True, (0, 10, 2), f"--xla_dump_to=here {GEMM}=true", f"--xla_dump_to=here {GEMM}=true {FUSIONS}=false"),
        (True, (0, 10, 2), f"{GEMM}=false {FUSIONS}=false", f"{GEMM}=false {FUSIONS}=false"),
        (True, (0, 10, 2), "flags.txt", "flags.txt"),
        (True, (0, 13, 0), "", ""),
        (False, (0, 10, 2), "", ""),
    ],
)
def test_our_flags_join_the_users_own(monkeypatch, has_plugin, version, given, expected):
    monkeypatch.setattr(compiler, "find_spec", lambda name: has_plugin)
    monkeypatch.setattr(jaxlib.version, "__version_info__", version)
    monkeypatch.setenv("XLA_FLAGS", given)
    compiler.shorten_gpu_compilation()
    assert os.environ["XLA_FLAGS"] == expected


def test_importing_sets_flags_that_xla_knows(tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    program = "import os, jax, tkg_jax; print(jax.numpy.ones(2).sum(), os.environ['XLA_FLAGS'])"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "XLA_FLAGS": ""}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.split() == ["2.0", f"{GEMM}=false", f"{FUSIONS}=false"]
