"""Seeds of a Wasserstein run in one command, beside a command for each. Every command finds its programs in the cache.

On a GPU, `--seeds 16 --dim 100 --epochs 0 --table` times whole runs, and then the Wasserstein paper's Table II.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--data", default="icews14")
parser.add_argument("--seeds", type=int, default=8)
parser.add_argument("--dim", type=int, default=16)
parser.add_argument("--epochs", type=int, default=2, help="0 for the recipe's own")
parser.add_argument("--table", action="store_true", help="also time experiments/wgan_table2.py on the data")
arguments = parser.parse_args()


def seconds_of(*command: object) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True)
    return time.perf_counter() - started


def train(*flags: object) -> float:
    recipe = "--model", "tcomplex", "--recipe", "wasserstein", "--dim", arguments.dim
    epochs = ("--epochs", arguments.epochs) if arguments.epochs else ()
    return seconds_of("-m", "tkg_jax", "train", arguments.data, *recipe, *epochs, "--out", mkdtemp(dir=folder), *flags)


with TemporaryDirectory() as folder:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(folder) / "compiled")
    seeds = arguments.seeds
    print(f"| {seeds} seeds | seconds | times as fast |\n|---|---:|---:|")
    train()
    apart = sum(train("--seed", seed) for seed in range(seeds))
    print(f"| a command for each, without a test score | {apart:.1f} | 1 |", flush=True)
    for label, size in ("one after another", 1), ("under one `vmap`", seeds):
        train("--seeds", size, "--wave-size", size)
        together = train("--seeds", seeds, "--wave-size", size)
        print(f"| one command, {label} | {together:.1f} | {apart / together:.2f} |", flush=True)
    if arguments.table:
        script = Path(__file__).parents[1] / "experiments" / "wgan_table2.py"
        print(f"\nTable II, compiling included: {seconds_of(script, '--data', arguments.data, '--runs', folder):.0f} s")
