"""Echo's time and memory in training, on generated graphs with hubs and with the sizes of TGB's large sets.

    python benchmarks/large_graphs.py polecat [--steps 200]

With `--steps` it prepares the whole epoch but takes only its first steps, and the epoch's time is an extrapolation.
"""

import argparse

import jax
import numpy as np
from generated import generate_graph
from machine import peak_bytes, timed

from tkg_jax._util.hardware import describe_machine
from tkg_jax._util.progress import ignore_progress
from tkg_jax.data.graph import SUBJECT
from tkg_jax.evaluation import Protocol
from tkg_jax.runs.trainers import trainer_for
from tkg_jax.training import devices
from tkg_jax.training.memory import require_memory

SIZES = {
    "polecat": dict(facts=1_779_610, entities=150_931, relations=16, times=1_826),
    "wikidata": dict(facts=9_856_203, entities=1_226_440, relations=596, times=2_025),
    # The graph of `scaling.py`, and ten times its days.
    **{f"{days}-days": dict(facts=250 * days, entities=2_000, relations=50, times=days) for days in (500, 5_000)},
}
TGB_HELD_OUT = 0.15

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("size", choices=SIZES)
parser.add_argument("--steps", type=int, help="default: the whole epoch")
arguments = parser.parse_args()

graph, kind = generate_graph(**SIZES[arguments.size], held_out=TGB_HELD_OUT), trainer_for("echo")
trainer = kind("echo", graph, kind.choose_settings("echo", graph, {}))
print(f"{describe_machine()}: the busiest subject has {np.bincount(graph.train[:, SUBJECT]).max():,} training facts")
_, preparing = timed(lambda: (require_memory(trainer), trainer.prepare()))
(epoch,) = trainer.steps(trainer.init(), 1)
print(f"preparing {epoch.length:,} steps and the history for validation: {preparing:.0f} s")
print(f"{peak_bytes() / 1e9:.1f} GB at the peak of preparing", flush=True)

(carry, _), compiling = timed(lambda: devices.run_steps(epoch._replace(length=1), ignore_progress))
count = min(arguments.steps or epoch.length, epoch.length)
(carry, _), seconds = timed(lambda: devices.run_steps(epoch._replace(state=carry, length=count), ignore_progress))
print(f"compiling and one step: {compiling:.0f} s; {count:,} steps: {seconds:.0f} s")
minutes = seconds / count * epoch.length / 60
print(f"an epoch{', extrapolated' * (count < epoch.length)}: {minutes:.1f} minutes")
print(f"{peak_bytes() / 1e9:.1f} GB at the peak, with training", flush=True)

predictor = trainer.predictor(carry.trained.params)
validation = predictor.evaluator(Protocol("valid", history="single-step")).batches["object"]
queries = next(iter(validation)).queries
jax.block_until_ready(predictor.score(queries))
print(f"{peak_bytes() / 1e9:.1f} GB at the peak, with one batch of validation")
