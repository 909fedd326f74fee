"""A run compiles few programs. `benchmarks/time_to_result.py --rows programs` counts them for every model."""

import json
import subprocess
import sys

# In a process of its own, since other tests have compiled some of the same programs.
COUNT = """
import json, sys
import jax
sys.path.append("benchmarks")
from probes import programs
from tkg_jax.data import sample_graph

graph, names = sample_graph(days=20, facts_per_day=40), {}
for model, settings in json.loads(sys.argv[1]).items():
    jax.clear_caches()
    names[model] = programs(graph, model, {"dim": 8, "epochs": 2} | settings)
print(json.dumps(names))
"""
# BoxTE's small batch touches so few rows that its optimizer is tried for sparse updates.
CASES = {"cygnet": {}, "boxte": {"batch_size": 2, "optimizer": "adam"}, "tcomplex": {"recipe": "wasserstein"}}


def test_training_and_testing_compile_at_most_twelve_programs(request):
    command = [sys.executable, "-c", COUNT, json.dumps(CASES)]
    compiled = json.loads(subprocess.check_output(command, cwd=request.config.rootpath))
    assert list(compiled) == list(CASES)
    assert {model: names for model, names in compiled.items() if not 0 < len(names) <= 12} == {}
