"""`benchmarks/throughput.py` on a machine that has little but JAX."""

import json
import subprocess
import sys

from tests.helpers import graph_of, random_facts, write_folder

# The CPU stands in for a GPU, and this process for those that the script starts.
ON_A_BARE_IMAGE = """
import json, sys
from pathlib import Path

MISSING = "filelock matplotlib numba openpyxl optuna platformdirs pooch psutil pyarrow torch tqdm typer"
sys.modules.update(dict.fromkeys(MISSING.split()))
sys.path.append("benchmarks")
import throughput, workloads
from tkg_jax.benchmark import instruments
from tkg_jax.training import devices

def in_this_process(work, *arguments):
    if work is throughput.time_pytorch:
        assert "training" in json.loads(Path(sys.argv[-1]).read_text())["small"]
    return work(*arguments)

throughput.in_own_process, throughput.backend = in_this_process, lambda: "gpu"
workloads.WORKLOADS["small"] = workloads.Workload("distmult", "", {"dim": 4}, baselines=("as written",))
devices.host_bytes = instruments._bytes_in_use = lambda: 10**10
instruments._ATTEMPTS = 1
throughput.main()
"""


def test_it_runs_and_keeps_our_results_when_other_parts_fail(tmp_path, request):
    data, out = write_folder(tmp_path / "data", graph_of(random_facts(0))), tmp_path / "out.json"
    arguments = "--workloads", "small", "tally", "recurrency", "--data", data, "--out", out
    command = [sys.executable, "-c", ON_A_BARE_IMAGE, *arguments]
    ended = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert ended.returncode == 1 and "| recurrency | `data` |" in ended.stdout, ended.stderr
    small, tally, recurrency = json.loads(out.read_text()).values()
    for result in small, recurrency:
        assert result["training"]["first_loss"] > 0 and result["ranking"]["facts_per_second"] > 0
    assert "torch" in small["failed"]["PyTorch as written, graphs"]
    assert "numba" in tally["failed"]["tkg-jax"] and not recurrency["failed"]
