"""Facts per second, compile time and peak memory, against PyTorch and against the machine's limits.

    python benchmarks/throughput.py --out runs/throughput

Writes throughput.json and throughput.png. PyTorch starts from the same weights, and a run fails if its loss differs.
"""

import argparse
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import workloads
from machine import describe_machine, in_own_process, measure_limits
from matplotlib.figure import Figure

from tkg_jax.training.method import Method

Result = dict[str, Any]
_LOSS_TOLERANCE = 0.02
"""The WGAN's negatives are drawn at random, so its losses differ a little."""


class Workload(NamedTuple):
    model: str
    data: str
    work: Callable[[Method], workloads.Work]
    baselines: tuple[str, ...] = ()
    sampler: str | None = None


WORKLOADS = {
    "cygnet": Workload("cygnet", "yago", workloads.cygnet_work, ("as written", "with our algebra")),
    "echo": Workload("echo", "icews14s", workloads.echo_work),
    "wgan": Workload("ttranse", "icews14", workloads.wgan_work, ("as written",), "wgan"),
    "tntcomplex": Workload("tntcomplex", "icews14", workloads.tntcomplex_work, ("as written",)),
    "evaluation": Workload("tntcomplex", "icews14", workloads.evaluation_work),
}


def method_of(name: str, arguments: argparse.Namespace) -> Method:
    model, data, _, _, sampler = WORKLOADS[name]
    changes = {"precision": arguments.precision} | ({"sampler": sampler} if sampler else {})
    return workloads.make_method(model, arguments.data or data, **changes)


def time_ours(name: str, arguments: argparse.Namespace) -> Result:
    method = method_of(name, arguments)
    result = (workloads.time_evaluation if name == "evaluation" else workloads.time_epoch)(method)
    if name == "cygnet":
        both_sides = workloads.CyGNetMethod(method.model, method.graph, method.settings)
        result["validation_seconds"] = workloads.time_evaluation(both_sides)["seconds"] / 2
    return {"data": method.graph.name, **result, "least": WORKLOADS[name].work(method)._asdict()}


def time_pytorch(name: str, variant: str, compiled: bool, arguments: argparse.Namespace) -> Result:
    # Imported here, so that PyTorch is no part of our peak memory.
    import torch_completion
    import torch_cygnet
    from torch_epoch import time_baseline

    kind = torch_cygnet.AsWritten if variant == "as written" else torch_cygnet.SameAlgebra
    make = {
        "cygnet": partial(torch_cygnet.cygnet_baseline, kind),
        "wgan": torch_completion.wgan_baseline,
        "tntcomplex": torch_completion.tntcomplex_baseline,
    }
    method = method_of(name, arguments)
    result = time_baseline(make[name](method), arguments.precision, compiled) | {"compiled": compiled}
    if name == "cygnet" and variant == "as written":
        result["validation_seconds"] = torch_cygnet.time_validation(method)
    return result


def survey(precision: str) -> Result:
    facts = {"machine": describe_machine(), "backend": jax.default_backend(), "devices": jax.device_count()}
    return facts | {"precision": precision, **measure_limits(precision)}


def measure(name: str, machine: Result, arguments: argparse.Namespace) -> Result:
    ours = in_own_process(time_ours, name, arguments)
    floor = max(amount / machine[f"{unit}_per_second"] for unit, amount in ours["least"].items()) / machine["devices"]
    ours |= {"facts_per_second": ours["facts"] / ours["seconds"], "times_floor": ours["seconds"] / floor, "pytorch": {}}
    modes = [False, True] if arguments.torch_compile or machine["backend"] == "gpu" else [False]
    for variant in () if arguments.no_pytorch else WORKLOADS[name].baselines:
        runs = [in_own_process(time_pytorch, name, variant, compiled, arguments) for compiled in modes]
        for run in runs:
            if not abs(run["loss"] / ours["loss"] - 1) < _LOSS_TOLERANCE:
                raise SystemExit(f"{name}: our loss is {ours['loss']:.4f}, and PyTorch's is {run['loss']:.4f}.")
        best = min(runs, key=lambda run: run["seconds"])
        ours["pytorch"][variant] = best | {"times_ours": best["seconds"] / ours["seconds"]}
    return ours


def describe(name: str, result: Result) -> str:
    line = (
        f"{name} on {result['data']}: {result['seconds']:.2f} s, {result['facts_per_second']:,.0f} facts/s, "
        f"{result['times_floor']:.1f} x the floor; compiling {result['compile_seconds']:.1f} s; "
        f"{result['peak_bytes'] / 1e9:.2f} GB"
    )
    for variant, run in result["pytorch"].items():
        line += f"\n  PyTorch {variant}: {run['seconds']:.2f} s, {run['times_ours']:.2f} x as long"
    return line


def plot(report: Result) -> Figure:
    results = report["workloads"]
    figure = Figure((7, 1 + 1.2 * len(results)), layout="constrained")
    figure.suptitle(f"Facts per second: {report['machine']}, {report['precision']}", fontsize="medium")
    for (axes,), (name, result) in zip(figure.subplots(len(results), squeeze=False), results.items(), strict=True):
        rates = {f"PyTorch {variant}": result["facts"] / run["seconds"] for variant, run in result["pytorch"].items()}
        ours = {"tkg-jax": result["facts_per_second"], "limit": result["facts_per_second"] * result["times_floor"]}
        colours = [*["C1"] * len(rates), "C0", "lightgrey"]
        axes.bar_label(axes.barh(*zip(*(rates | ours).items(), strict=True), color=colours), fmt="{:,.0f}", padding=3)
        axes.set(title=f"{name} on {result['data']}", xticks=[], xmargin=0.15, frame_on=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--data", help="for all workloads: any data, or `generated`; default: a benchmark for each")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--no-pytorch", action="store_true")
    parser.add_argument("--torch-compile", action="store_true", help="also try it, as on a GPU; the faster counts")
    parser.add_argument("--out", type=Path, default=Path("runs/throughput"))
    arguments = parser.parse_args()
    os.environ |= {"JAX_ENABLE_COMPILATION_CACHE": "false", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    arguments.out.mkdir(parents=True, exist_ok=True)

    report = in_own_process(survey, arguments.precision) | {"workloads": {}}
    rates = report["operations_per_second"] / 1e9, report["bytes_per_second"] / 1e9
    print(f"{report['machine']}: {rates[0]:,.0f} GFLOP/s and {rates[1]:,.0f} GB/s", flush=True)
    for name in arguments.workloads:
        report["workloads"][name] = measure(name, report, arguments)
        print(describe(name, report["workloads"][name]), flush=True)
        (arguments.out / "throughput.json").write_text(json.dumps(report, indent=2))
    plot(report).savefig(arguments.out / "throughput.png", dpi=150)


if __name__ == "__main__":
    main()
