"""The wall time and peak memory of a whole `tkg-jax train` command, compilation included.

python benchmarks/training_cost.py icews18 --model cygnet --epochs 1 --out runs/cost
"""

import os
import resource
import subprocess
import sys

from machine import describe_machine, peak_host_bytes, timed


def main() -> None:
    command = [sys.executable, "-m", "tkg_jax", "train", *sys.argv[1:]]
    uncached = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    _, seconds = timed(lambda: subprocess.run(command, check=True, env=uncached))
    peak = peak_host_bytes(resource.RUSAGE_CHILDREN)
    print(f"{seconds:.0f} s, {peak / 1e9:.2f} GB of host memory at the peak; {describe_machine()}")


if __name__ == "__main__":
    main()
