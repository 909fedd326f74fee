"""The PyTorch baselines beside a result of ours. Each starts from the same weights, and must reach the same loss."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from machine import in_own_process
from workloads import Workload

Result = dict[str, Any]
MODES = "eager", "compiled", "graphs"
"""Plain PyTorch; under `torch.compile`; and on a GPU, each step replayed as one CUDA graph."""
_LOSS_TOLERANCE = 0.02
"""The WGAN's negatives are drawn at random, so its losses differ a little."""


def against_pytorch(workload: Workload, ours: Result, modes: Sequence[str]) -> dict[str, Result]:
    """For each variant, its quickest mode."""
    best = {}
    for variant in workload.baselines:
        runs, failures = [], {}
        for mode in modes:
            try:
                runs.append(in_own_process(_time_pytorch, workload, variant, mode))
            except RuntimeError as error:  # Not every step can be compiled or captured.
                if mode == "eager":
                    raise
                failures[mode] = str(error)
                print(f"PyTorch {variant} failed in mode {mode}: {error}", file=sys.stderr)
        for run in runs:
            if not abs(run["loss"] / ours["loss"] - 1) < _LOSS_TOLERANCE:
                raise SystemExit(f"{workload.model}: our loss is {ours['loss']:.4f}, and PyTorch's {run['loss']:.4f}.")
        quickest = min(runs, key=lambda run: run["seconds"])
        best[variant] = quickest | {"times_ours": quickest["seconds"] / ours["seconds"], "failed": failures}
    return best


def _time_pytorch(workload: Workload, variant: str, mode: str) -> Result:
    # Imported here, so that PyTorch is no part of our peak memory.
    import torch_completion
    import torch_cygnet
    from torch_epoch import time_baseline

    kind = torch_cygnet.AsWritten if variant == "as written" else torch_cygnet.SameAlgebra
    make = {
        "cygnet": partial(torch_cygnet.cygnet_baseline, kind),
        "ttranse": torch_completion.wgan_baseline,
        "tntcomplex": torch_completion.tntcomplex_baseline,
    }
    trainer = workload.trainer()
    result = time_baseline(make[workload.model](trainer), trainer.settings.precision, mode) | {"mode": mode}
    if workload.model == "cygnet" and variant == "as written":
        result["validation_seconds"] = torch_cygnet.time_validation(trainer)
    return result
