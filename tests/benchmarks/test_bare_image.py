"""`benchmarks/accelerator.py` on a machine that has little but JAX."""

import json
import subprocess
import sys

from tests.helpers import graph_of, random_facts, write_folder

# The CPU stands in for a GPU, and this process for those that the script starts.
ON_A_BARE_IMAGE = """
import json, sys
from pathlib import Path

MISSING = "filelock lazy_loader matplotlib numba openpyxl optuna platformdirs pooch psutil pyarrow torch tqdm typer"
sys.modules.update(dict.fromkeys(MISSING.split()))
sys.path.append("benchmarks")
import accelerator, baselines, workloads
from tkg_jax.training import devices

def in_this_process(work, *arguments):
    if work is baselines._time_pytorch:
        assert "measured" in json.loads(Path(sys.argv[-1]).read_text())["workloads"]["wgan"]["training"]
    return work(*arguments)

accelerator.in_own_process = baselines.in_own_process = in_this_process
accelerator.survey = lambda: {"machine": "a stand-in", "backend": "gpu"}
accelerator.count_step = lambda *_: 1 / 0
accelerator._CASES["wgan"] = workloads.Workload("distmult", "", {"dim": 4}, baselines=("as written",))
devices.host_bytes = lambda: 10**10
accelerator.main()
"""


def test_it_runs_and_keeps_our_results_when_other_parts_fail(tmp_path, request):
    data, out = write_folder(tmp_path / "data", graph_of(random_facts(0))), tmp_path / "out.json"
    arguments = "--workloads", "wgan", "recurrency", "--data", data, "--out", out
    subprocess.run([sys.executable, "-c", ON_A_BARE_IMAGE, *arguments], cwd=request.config.rootpath, check=True)
    first, second = json.loads(out.read_text())["workloads"].values()
    for result in first, second:
        assert result["training"]["measured"]["loss"] > 0 and result["ranking"]["measured"]["facts"] > 0
        assert result["failed"] == {"counting": "ZeroDivisionError('division by zero')"}
    failures = first["pytorch"]["as written"]["failed"]
    assert list(failures) == ["eager", "graphs"] and all("torch" in cause for cause in failures.values())
