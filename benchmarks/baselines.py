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
    """For each variant, its quickest mode. It is an error if a variant fails in all modes."""
    results = {variant: time_variant(workload, variant, ours, modes) for variant in workload.baselines}
    if any("seconds" not in result for result in results.values()):
        raise SystemExit(f"A PyTorch baseline of {workload.model} failed.")
    return results


def time_variant(workload: Workload, variant: str, ours: Result, modes: Sequence[str]) -> Result:
    """The quickest mode that reaches our loss, if any does. `failed` has the cause for each mode that does not."""
    runs, failures = [], {}
    for mode in modes:
        try:
            run = in_own_process(_time_pytorch, workload, variant, mode)
            if not abs(run["loss"] / ours["loss"] - 1) < _LOSS_TOLERANCE:
                raise ValueError(f"our loss is {ours['loss']:.4f}, and PyTorch's {run['loss']:.4f}")
            runs.append(run | {"times_ours": run["seconds"] / ours["seconds"]})
        except Exception as error:  # PyTorch may be missing, and not every step can be compiled or captured.
            failures[mode] = repr(error)
            print(f"PyTorch {variant} failed in mode {mode}: {error!r}", file=sys.stderr)
    return min(runs, key=lambda run: run["seconds"], default={}) | {"failed": failures}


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
