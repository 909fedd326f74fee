"""`tkg-jax bench` on several models, beside an epoch of the same models in PyTorch.

    python benchmarks/throughput.py [--workloads NAME ...] [--out runs/throughput.json]

PyTorch starts from the same weights, and counts only if it reaches the same loss. Each result is saved as it comes, and
a failure costs only its own cell. With `--data generated`, nothing is downloaded.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from time_to_result import KEEP_PAGES
from workloads import Workload, in_own_process, workload_named

import tkg_jax
from tkg_jax._util.files import writing_whole

Result = dict[str, Any]

MODES = "eager", "compiled", "graphs"
"""Plain PyTorch; under `torch.compile`; and on a GPU, each step replayed as one CUDA graph."""
_DEFAULT = "cygnet", "tntcomplex", "wgan", "wasserstein", "tally", "echo"
_LOSS_TOLERANCE = 0.02
"""The order of the facts and the negatives are drawn at random, so the losses differ a little."""


def time_ours(workload: Workload) -> Result:
    return tkg_jax.bench(workload.graph(), workload.model, progress=False, **workload.settings)


def time_pytorch(workload: Workload, variant: str, mode: str) -> Result:
    import torch_completion
    import torch_cygnet
    from torch_epoch import time_baseline

    trainer = workload.trainer()
    if workload.model == "cygnet":
        baseline = torch_cygnet.cygnet_baseline(torch_cygnet.VARIANTS[variant], trainer)
    else:
        baseline = torch_completion.BASELINES[workload.model](trainer)
    result = time_baseline(baseline, trainer.settings.precision, mode)
    if (workload.model, variant) == ("cygnet", "as written"):
        result["validation_seconds"] = torch_cygnet.time_validation(trainer)
    return result


def measure(workload: Workload, modes: Sequence[str]) -> Iterator[Result]:
    """Yield the workload's result so far, after each part of it."""
    result: Result = {"pytorch": {}, "failed": {}}
    try:
        result |= in_own_process(time_ours, workload)
    except Exception as error:
        result["failed"]["tkg-jax"] = repr(error)
    yield result
    for variant in workload.baselines if "training" in result else ():
        for mode in modes:
            try:
                with mock.patch.dict(os.environ, KEEP_PAGES):
                    run, loss = in_own_process(time_pytorch, workload, variant, mode), result["training"]["first_loss"]
                if not abs(run["loss"] / loss - 1) < _LOSS_TOLERANCE:
                    raise ValueError(f"our loss is {loss:.4f}, and PyTorch's {run['loss']:.4f}")
                result["pytorch"].setdefault(variant, {})[mode] = run
            except Exception as error:  # PyTorch may be missing, and not every step can be compiled or captured.
                result["failed"][f"PyTorch {variant}, {mode}"] = repr(error)
            yield result


def pytorch_seconds(result: Result) -> dict[str, float]:
    """Return each variant's time for an epoch, in its quickest mode."""
    return {variant: min(run["seconds"] for run in runs.values()) for variant, runs in result["pytorch"].items()}


def as_markdown(results: dict[str, Result]) -> str:
    lines = [
        "| | data | an epoch | facts a second | share of the machine | compiling | peak memory "
        "| ranking, facts a second | PyTorch's epoch, over ours |",
        "|---|---|---:|---:|---:|---:|---:|---:|---|",
    ]
    for name, result in results.items():
        training, share = result["training"], result["training"]["share_of_machine"]
        ratios = (f"{seconds / training['seconds']:.2f} {how}" for how, seconds in pytorch_seconds(result).items())
        lines.append(
            f"| {name} | `{result['data']}` | {training['seconds']:.3g} s | {training['facts_per_second']:,.0f} "
            f"| {'' if share is None else format(share, '.0%')} | {training['compile_seconds']:.1f} s "
            f"| {training['peak_bytes'] / 1e9:.2f} GB | {result['ranking']['facts_per_second']:,.0f} "
            f"| {'; '.join(ratios)} |"
        )
    return "\n".join(lines)


def plot(results: dict[str, Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 1 + 1.2 * len(results)), layout="constrained")
    for (axes,), (name, result) in zip(figure.subplots(len(results), squeeze=False), results.items(), strict=True):
        seconds = {f"PyTorch {variant}": time for variant, time in pytorch_seconds(result).items()}
        seconds["tkg-jax"] = result["training"]["seconds"]
        rates = [result["training"]["facts"] / time for time in seconds.values()]
        bars = axes.barh(list(seconds), rates, color=[*["C1"] * (len(rates) - 1), "C0"])
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(title=f"{name} on {result['data']}", xticks=[], xmargin=0.15, frame_on=False)
        figure.suptitle(f"Facts a second: {result['machine']}", fontsize="medium")
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workloads", nargs="+", default=_DEFAULT, metavar="NAME", help="of workloads.py, or models")
    parser.add_argument("--data", help="for all workloads: any data, or `generated`; default: a benchmark for each")
    parser.add_argument("--settings", type=json.loads, default={}, help="for all workloads, as JSON")
    parser.add_argument(
        "--modes", nargs="*", choices=MODES, help="of PyTorch, or none; default: graphs, on a CPU eager"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/throughput.json"))
    parser.add_argument("--plot", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    # Each process gets one GPU, holds none of its memory in reserve, and finds nothing compiled.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    # On a TPU's host, PyTorch would run on the CPU.
    usual_modes = {"cpu": ["eager"], "gpu": ["graphs"]}.get(in_own_process(backend), [])

    results: dict[str, Result] = {}
    for name in arguments.workloads:
        workload = workload_named(name).on(arguments.data, **arguments.settings)
        for results[name] in measure(workload, usual_modes if arguments.modes is None else arguments.modes):
            with writing_whole(arguments.out) as path:
                path.write_text(json.dumps(results, indent=2))
        for part, cause in results[name]["failed"].items():
            print(f"{name}: {part} failed with {cause}", file=sys.stderr)
    measured = {name: result for name, result in results.items() if "training" in result}
    print(*{result["machine"] for result in measured.values()}, as_markdown(measured), sep="\n\n")
    if arguments.plot and measured:
        plot(measured, arguments.plot)
    sys.exit(any(result["failed"] for result in results.values()))


def backend() -> str:
    return jax.default_backend()


if __name__ == "__main__":
    main()
