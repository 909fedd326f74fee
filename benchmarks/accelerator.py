"""Launches, host waits, memory and time of each training and ranking step on an accelerator.

    python benchmarks/accelerator.py --out runs/accelerator.json

Without a device it compiles for an H100, and only counts. On a GPU or TPU it also takes the time, on a GPU beside
the PyTorch baselines. Each result is saved as it comes, and a failure costs only its own cell.

On a machine that has only jax, flax, optax, orbax, chex, jaxtyping, pandas and rich, and no benchmark data:

    PYTHONPATH=. python benchmarks/accelerator.py --data generated
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import workloads
from baselines import time_variant
from h100 import MEMORY_BYTES, WITHOUT_A_DEVICE, absent_h100s
from launches import count_step
from machine import in_own_process, isolate_measurements
from programs import Program, ranking_program, training_program
from workloads import WORKLOADS, Workload

from tkg_jax._util.compiler import compiler_options
from tkg_jax._util.files import writing_whole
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
_NO_TIME = "not measured, for want of time. Ask for it alone with --workloads."


def compile_step(program: Program, is_absent: bool) -> Result:
    traced = program.trace(absent_h100s(1)[0] if is_absent else jax.devices()[0])
    lowered = traced.lower()
    with tempfile.TemporaryDirectory() as dump:
        started = time.perf_counter()
        compiled = lowered.compile({"xla_dump_to": dump} | (WITHOUT_A_DEVICE if is_absent else compiler_options()))
        result: Result = {"steps": program.steps, "compile_seconds": time.perf_counter() - started}
        if jax.default_backend() != "tpu":  # A TPU runs a whole program by itself, and launches nothing.
            counts = count_step(Path(dump), compiled.as_text(), program.is_loop)
            result |= counts._asdict()
    memory = compiled.memory_analysis()
    changed = memory.output_size_in_bytes + memory.temp_size_in_bytes
    result["bytes"] = changed + memory.argument_size_in_bytes - memory.alias_size_in_bytes
    return result


def count_steps(workload: Workload, is_absent: bool) -> Result:
    ABSENT_BYTES.set(MEMORY_BYTES if is_absent else None)
    trainer = workload.trainer()
    programs = {"training": training_program(trainer), "ranking": ranking_program(trainer)}
    return {name: compile_step(program, is_absent) for name, program in programs.items() if program}


def time_steps(workload: Workload) -> Result:
    return {
        "training": {"measured": workloads.time_epoch(workload.trainer())},
        "ranking": {"measured": workloads.time_evaluation(workload.trainer(one_side=False))},
    }


def examine(workload: Workload, backend: str, with_pytorch: bool, deadline: float) -> Iterator[Result]:
    """The workload's result so far, after each part of it."""
    result: Result = {"data": workload.data, "training": {}, "ranking": {}, "pytorch": {}, "failed": {}}
    is_absent = backend == "cpu"
    parts = {} if is_absent else {"timing": (time_steps, workload)}
    parts["counting"] = count_steps, workload, is_absent
    for name, call in parts.items():
        try:
            for kind, figures in in_own_process(*call).items():
                result[kind] |= figures
        except Exception as error:
            result["failed"][name] = repr(error)
        yield result
    ours = result["training"].get("measured")
    for variant in workload.baselines if with_pytorch and ours else ():
        if time.monotonic() > deadline:
            result["failed"][f"PyTorch {variant}"] = _NO_TIME
        else:
            result["pytorch"][variant] = time_variant(workload, variant, ours, ("eager", "graphs"))
        yield result


def describe(name: str, result: Result) -> str:
    lines = [f"{name} on {result['data']}"]
    for kind, whole in ("training", "an epoch"), ("ranking", "a validation"):
        step, parts = result[kind], []
        if "launches" in step:
            parts.append(f"{step['launches']} launches and {step['host_waits']} host waits per step")
        if "bytes" in step:
            parts.append(f"{step['bytes'] / 1e9:.2f} GB")
        if "measured" in step:
            parts.append(f"{whole} in {step['measured']['seconds']:.3f} s")
        if parts:
            lines.append(f"  {kind}: {'; '.join(parts)}")
    for variant, run in result["pytorch"].items():
        outcome = f"{run['times_ours']:.2f} x as long ({run['mode']})" if "seconds" in run else "failed"
        lines.append(f"  PyTorch {variant}: {outcome}")
    lines += [f"  {part}: {cause}" for part, cause in result["failed"].items()]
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
    report |= {"target": "an absent H100" if is_absent else "this device", "workloads": {}}
    print(f"{report['machine']}; compiled for {report['target']}", flush=True)

    with_pytorch = report["backend"] == "gpu" and not arguments.no_pytorch
    for name in arguments.workloads:
        if not is_absent and time.monotonic() > deadline:
            print(f"{name}: {_NO_TIME}")
            continue
        for result in examine(_CASES[name].on(arguments.data), report["backend"], with_pytorch, deadline):
            report["workloads"][name] = result
            with writing_whole(arguments.out) as path:
                path.write_text(json.dumps(report, indent=2))
        print(describe(name, result), flush=True)


if __name__ == "__main__":
    main()
