"""The measurements of `time_to_result.py` that are made inside a process. Each prints its result as JSON.

    python benchmarks/probes.py NAME '{"argument": "value"}'

They run under earlier versions too, and so use only names that the package has had since 0.3.0.
"""

import json
import runpy
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import numpy as np

import tkg_jax
from tkg_jax._util.hardware import describe_machine
from tkg_jax._util.progress import ignore_progress
from tkg_jax.data import Calendar, Graph
from tkg_jax.runs.trainers import choose_trainer
from tkg_jax.training.trainer import Trainer

# This checkout's counter, whichever package is measured.
_COUNTER = Path(__file__).parent.parent / "tkg_jax" / "_util" / "compile_time.py"
count_compilations = runpy.run_path(str(_COUNTER))["count_compilations"]

Curve = list[tuple[float, float]]
"""The seconds of training so far, and the validation MRR, after each epoch."""


def machine() -> str:
    return describe_machine()


def models() -> list[str]:
    from tkg_jax.runs.trainers import describe_models

    return [row["name"] for row in describe_models()]


def programs(data: str, model: str, settings: dict[str, Any]) -> list[str]:
    """Name the programs that training and testing compile."""
    with tempfile.TemporaryDirectory() as folder, count_compilations(all_threads=True) as compiled:
        tkg_jax.evaluate(tkg_jax.train(data, model, out=folder, progress=False, **settings), progress=False)
    return compiled.names


def best_validation(data: str, model: str, settings: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        run = tkg_jax.train(data, model, out=folder, progress=False, **settings)
        return max(entry["valid"]["mrr"] for entry in run.log if "valid" in entry)


def _epochs(trainer: Trainer) -> Iterator[tuple[Any, float]]:
    """Yield each epoch's state, and its seconds without compiling."""
    state = jax.block_until_ready(trainer.init())
    for epoch in range(1, trainer.settings.epochs + 1):
        with count_compilations(all_threads=True) as compiled:
            started = time.perf_counter()
            state, _ = jax.block_until_ready(trainer.train_epoch(state, epoch, ignore_progress))
            seconds = time.perf_counter() - started - compiled.seconds
        yield state, seconds


def first_epoch(data: str, model: str, settings: dict[str, Any], every: int) -> float:
    """Time an epoch on one snapshot in `every`, once its batches are packed, and leave its compiling out."""
    graph = tkg_jax.load(data)
    trainer = choose_trainer(model, replace(graph, train=graph.train[graph.train[:, 3] % every == 0]), settings)
    trainer.batch_bytes()
    return next(_epochs(trainer))[1]


def wasserstein_step(entities: int, steps: int) -> float:
    """Time a step of TComplEx at a width of 50, as the median of up to three epochs after the first."""
    size = 512
    facts = np.random.default_rng(0).random((steps * size + 2, 4)) ** 3 * [entities, 50, entities, 100]
    names = (tuple(map(str, range(count))) for count in (entities, 50))
    graph = Graph(*names, *np.split(facts.astype(np.int32), [-2, -1]), Calendar("2000-01-01", "day"))
    epochs = _epochs(choose_trainer("tcomplex", graph, {"recipe": "wasserstein", "dim": 50, "batch_size": size}))
    next(epochs)
    times: list[float] = []
    while len(times) < 3 and sum(times) < 5:
        times.append(next(epochs)[1])
    return statistics.median(times) / steps


def between_epochs(data: str, model: str, settings: dict[str, Any]) -> float:
    """Return the median time from an epoch's last step to the next one's first, in a trace of `train`."""
    epochs, options = settings["epochs"], jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            tkg_jax.train(data, model, out=Path(folder, "run"), progress=False, validate_every=epochs, **settings)
        calls = _calls_of_the_busiest_program(next(Path(folder).rglob("*.xplane.pb")))
    # An epoch takes several calls. The longest gaps are those between epochs, or else longer than they.
    gaps = sorted(later[0] - earlier[1] for earlier, later in pairwise(calls))
    return statistics.median(gaps[1 - epochs :]) / 1e9


def _calls_of_the_busiest_program(trace: Path) -> list[tuple[float, float]]:
    """Return the start and end of each call in nanoseconds, for the program that ran the most kernels."""
    kernels: dict[Any, dict[Any, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for plane in jax.profiler.ProfileData.from_file(str(trace)).planes:
        for event in (event for line in plane.lines for event in line.events):
            details = dict(event.stats)
            if "hlo_module" in details and "run_id" in details:
                kernels[details["program_id"]][details["run_id"]].append((event.start_ns, event.end_ns))
    calls = max(kernels.values(), key=lambda calls: sum(map(len, calls.values())))
    return sorted((min(start for start, _ in spans), max(end for _, end in spans)) for spans in calls.values())


def pytorch_curve(data: str, model: str, settings: dict[str, Any], seconds: float) -> Curve:
    """Train the PyTorch baseline, on indices that are ready, up to the first epoch that ends after `seconds`."""
    import torch_completion
    import torch_cygnet

    trainer, curve = choose_trainer(model, tkg_jax.load(data), settings), [(0.0, 0.0)]
    for took, mrr in (torch_cygnet if model == "cygnet" else torch_completion).validated_epochs(trainer):
        curve.append((curve[-1][0] + took, mrr))
        if curve[-1][0] > seconds:
            break
    return curve[1:]


def our_curve(data: str, model: str, settings: dict[str, Any], seconds: float, target: float) -> Curve:
    """Train until the target MRR or past `seconds`. The clock has set-up and compiling, and stops for validation."""
    graph, curve = tkg_jax.load(data), [(0.0, 0.0)]
    started = time.perf_counter()
    trainer = choose_trainer(model, graph, settings)
    state = trainer.init()
    for epoch in range(1, trainer.settings.epochs + 1):
        state, _ = jax.block_until_ready(trainer.train_epoch(state, epoch, ignore_progress))
        curve.append((curve[-1][0] + time.perf_counter() - started, trainer.validate(state.params).metrics["mrr"]))
        if curve[-1][1] >= target or curve[-1][0] > seconds:
            break
        started = time.perf_counter()
    return curve[1:]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
