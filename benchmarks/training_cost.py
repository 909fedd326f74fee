"""The wall time and peak memory of a whole `tkg-jax train` command, compilation included.

python benchmarks/training_cost.py icews18 --model cygnet --epochs 1 --out runs/cost
"""

import os
import sys

from machine import in_own_process, peak_host_bytes, timed

from tkg_jax._util.hardware import describe_machine


def train(arguments: list[str]) -> int:
    """Returns the peak of memory."""
    from tkg_jax.cli import main

    try:
        main(["train", *arguments])
    except SystemExit as stop:
        if stop.code:
            raise
    return peak_host_bytes()


def main() -> None:
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    peak, seconds = timed(lambda: in_own_process(train, sys.argv[1:]))
    print(f"{seconds:.0f} s, {peak / 1e9:.2f} GB of host memory at the peak; {describe_machine()}")


if __name__ == "__main__":
    main()
