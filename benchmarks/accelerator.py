"""Launches, host waits, memory and time of each training and ranking step on an accelerator.

    python benchmarks/accelerator.py --out runs/accelerator.json

Without a device it compiles for an H100, and the times are estimates. On a GPU or TPU it measures them, on a GPU beside
the PyTorch baselines.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import workloads
from h100 import MEMORY_BYTES, WITHOUT_A_DEVICE, absent_h100, estimate_seconds
from launches import count_step
from machine import in_own_process, isolate_measurements
from programs import Program, ranking_program, training_program
from rivals import against_pytorch
from workloads import WORKLOADS, Workload

from tkg_jax._util.hardware import ABSENT_BYTES, describe_machine
from tkg_jax.models import FORECASTERS, SCORING_MODELS

Result = dict[str, Any]

_DEFAULT = "cygnet-icews18", "echo", "tntcomplex-1200", "wgan", "wasserstein"
_CASES = (
    {name: Workload(name, "icews14s") for name in FORECASTERS}
    | {name: Workload(name, "icews14") for name in SCORING_MODELS}
    | WORKLOADS
)
_MEASURING_SECONDS = 330
"""On a device, nothing new is begun after this, so that the command ends within 8 minutes."""


def compile_step(program: Program, is_absent: bool) -> Result:
    traced = program.trace(absent_h100() if is_absent else jax.devices()[0])
    lowered = traced.lower()
    with tempfile.TemporaryDirectory() as dump:
        started = time.perf_counter()
        compiled = lowered.compile({"xla_dump_to": dump} | (WITHOUT_A_DEVICE if is_absent else {}))
        result: Result = {"steps": program.steps, "compile_seconds": time.perf_counter() - started}
        if jax.default_backend() != "tpu":  # A TPU runs a whole program by itself, and launches nothing.
            counts = count_step(Path(dump), compiled.as_text(), program.is_loop)
            result |= counts._asdict()
    memory = compiled.memory_analysis()
    changed = memory.output_size_in_bytes + memory.temp_size_in_bytes
    result["bytes"] = changed + memory.argument_size_in_bytes - memory.alias_size_in_bytes
    if is_absent:
        result["estimated_seconds"] = program.steps * estimate_seconds(traced.jaxpr.jaxpr, counts, changed)
    return result


def examine(workload: Workload, is_absent: bool) -> Result:
    ABSENT_BYTES.set(MEMORY_BYTES if is_absent else None)
    trainer = workload.trainer()
    programs = {"training": training_program(trainer), "ranking": ranking_program(trainer)}
    result = {name: compile_step(program, is_absent) for name, program in programs.items() if program}
    if not is_absent:
        result.setdefault("training", {})["measured"] = workloads.time_epoch(trainer)
        result["ranking"]["measured"] = workloads.time_evaluation(workload.trainer(one_side=False))
    return result


def describe(name: str, workload: Workload, result: Result) -> str:
    lines = [f"{name} on {workload.data}"]
    for kind, whole in ("training", "an epoch"), ("ranking", "a validation"):
        step, parts = result.get(kind, {}), []
        if "launches" in step:
            parts.append(f"{step['launches']} launches and {step['host_waits']} host waits per step")
        if "bytes" in step:
            parts.append(f"{step['bytes'] / 1e9:.2f} GB")
        if "estimated_seconds" in step:
            parts.append(f"{whole} in an ESTIMATED {step['estimated_seconds']:.3f} s")
        if "measured" in step:
            parts.append(f"{whole} in {step['measured']['seconds']:.3f} s")
        if parts:
            lines.append(f"  {kind}: {'; '.join(parts)}")
    for variant, run in result.get("pytorch", {}).items():
        lines.append(f"  PyTorch {variant}: {run['times_ours']:.2f} x as long ({run['mode']})")
    return "\n".join(lines)


def survey() -> Result:
    return {"machine": describe_machine(), "backend": jax.default_backend()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=_CASES, default=_DEFAULT, metavar="NAME", help="or any model")
    parser.add_argument("--data", help="for all workloads: any data, or `generated`; default: a benchmark for each")
    parser.add_argument("--no-pytorch", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/accelerator.json"))
    arguments = parser.parse_args()
    isolate_measurements()
    arguments.out.parent.mkdir(parents=True, exist_ok=True)

    deadline, report = time.monotonic() + _MEASURING_SECONDS, in_own_process(survey)
    is_absent = report["backend"] == "cpu"
    report |= {"target": "an absent H100: times are estimates" if is_absent else "this device", "workloads": {}}
    print(f"{report['machine']}; compiled for {report['target']}", flush=True)

    def keep(name: str, workload: Workload, result: Result) -> None:
        report["workloads"][name] = {"data": workload.data, **result}
        arguments.out.write_text(json.dumps(report, indent=2))
        print(describe(name, workload, result), flush=True)

    chosen = {name: _CASES[name].on(arguments.data) for name in arguments.workloads}
    for name, workload in chosen.items():
        if not is_absent and time.monotonic() > deadline:
            print(f"{name}: not measured, for want of time. Ask for it alone with --workloads.")
            continue
        result = in_own_process(examine, workload, is_absent)
        wants_pytorch = report["backend"] == "gpu" and not arguments.no_pytorch
        if wants_pytorch and time.monotonic() > deadline:
            print(f"{name}: PyTorch not measured, for want of time. Ask for it alone with --workloads.")
        elif wants_pytorch:
            result["pytorch"] = against_pytorch(workload, result["training"]["measured"], ("eager", "graphs"))
        keep(name, workload, result)


if __name__ == "__main__":
    main()
