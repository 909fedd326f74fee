"""Facts per second, compile time and peak memory, against PyTorch and against the machine's limits.

    python benchmarks/throughput.py --out runs/throughput

Writes throughput.json and throughput.png. PyTorch starts from the same weights, and a run fails if its loss differs.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import jax
import workloads
from baselines import MODES, against_pytorch
from machine import in_own_process, isolate_measurements, measure_limits
from matplotlib.figure import Figure
from workloads import WORKLOADS, Workload

from tkg_jax._util.hardware import describe_machine

Result = dict[str, Any]

_WITH_A_FLOOR = [name for name, workload in WORKLOADS.items() if workload.work]
_DEFAULT = "cygnet", "echo", "wgan", "tntcomplex", "evaluation"


def time_ours(name: str, workload: Workload) -> Result:
    trainer = workload.trainer()
    result = (workloads.time_evaluation if name == "evaluation" else workloads.time_epoch)(trainer)
    if workload.model == "cygnet":
        result["validation_seconds"] = workloads.time_evaluation(workload.trainer(one_side=False))["seconds"] / 2
    return {"data": trainer.graph.name, **result, "least": workload.work(trainer)._asdict()}


def survey(precision: str) -> Result:
    facts = {"machine": describe_machine(), "backend": jax.default_backend(), "devices": jax.device_count()}
    return facts | {"precision": precision, **measure_limits(precision)}


def measure(name: str, machine: Result, arguments: argparse.Namespace) -> Result:
    workload = WORKLOADS[name].on(arguments.data, precision=arguments.precision)
    ours = in_own_process(time_ours, name, workload)
    floor = max(amount / machine[f"{unit}_per_second"] for unit, amount in ours["least"].items()) / machine["devices"]
    ours |= {"facts_per_second": ours["facts"] / ours["seconds"], "times_floor": ours["seconds"] / floor, "pytorch": {}}
    # On a TPU's host, PyTorch would run on the CPU.
    if not arguments.no_pytorch and machine["backend"] != "tpu":
        modes = arguments.modes or (MODES if machine["backend"] == "gpu" else ["eager"])
        ours["pytorch"] = against_pytorch(workload, ours, modes)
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
    parser.add_argument("--workloads", nargs="+", choices=_WITH_A_FLOOR, default=_DEFAULT)
    parser.add_argument("--data", help="for all workloads: any data, or `generated`; default: a benchmark for each")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--no-pytorch", action="store_true")
    parser.add_argument("--modes", nargs="+", choices=MODES, help="of PyTorch; default: all on a GPU, and else eager")
    parser.add_argument("--out", type=Path, default=Path("runs/throughput"))
    arguments = parser.parse_args()
    isolate_measurements()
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
