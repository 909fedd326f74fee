"""`bench`: the speed of any model in training and in ranking, with compile time reported separately."""

import os
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PyTree

from tkg_jax._util.compile_time import Compilations, count_compilations
from tkg_jax._util.compiler import recording_calls
from tkg_jax._util.errors import require
from tkg_jax._util.hardware import describe_machine, refuse_forked_process, warn_of_idle_gpu
from tkg_jax._util.progress import Report, ignore_progress, progress_bar
from tkg_jax.benchmark.instruments import machine_flops_per_second, peak_memory, typical_seconds
from tkg_jax.benchmark.operations import operations_of, operations_of_steps
from tkg_jax.benchmark.trace import tracing
from tkg_jax.data.generated import graph_of_sizes
from tkg_jax.data.loading import Data, as_list
from tkg_jax.runs.loop import train_epoch
from tkg_jax.runs.setup import first_state, new_trainer
from tkg_jax.training.memory import require_memory
from tkg_jax.training.trainer import Trainer

Figures = dict[str, Any]


def bench(
    data: Data,
    model: str | None = None,
    *,
    sizes: Mapping[str, int] | None = None,
    profile: str | os.PathLike[str] | None = None,
    reading: Mapping[str, Any] | None = None,
    progress: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Measure how fast a model trains and ranks. It trains for a few epochs, and keeps nothing.

    Args:
        data: whatever `load` takes, or "generated".
        model: a name from `tkg-jax models`. By default Tally, as a forecaster or for completion, as the split suits.
        sizes: the numbers of `facts`, `entities`, `relations` and `times` of generated data.
        profile: a folder for a trace of one more epoch and validation.
        reading: keywords of `load`.
        progress: say on standard error what is being measured.
        **settings: changes to the model's settings, as for `train`.

    Returns:
        What `tkg-jax bench --json` prints. `training` and `ranking` each have `facts_per_second`, `compile_seconds`,
        `compilations`, `peak_bytes`, `flops_per_step` and `share_of_machine`. The last is the FLOP/s reached,
        divided by those of a large matrix product. With 0 epochs, `training` is None.
    """
    refuse_forked_process()
    warn_of_idle_gpu()
    with count_compilations(all_threads=True) as compiled, peak_memory() as peak:
        trainer = new_trainer(model, _generated_or_given(data, sizes), reading or {}, settings)
        require_memory(trainer)
        trainer.prepare()
        folder = None if profile is None else _writable_folder(Path(profile).expanduser())
        run = _Trial(trainer)
        training = _measure_training(run, progress) if trainer.settings.epochs else None
    if training:
        training |= _costs(compiled, peak.bytes)
    with count_compilations(all_threads=True) as compiled, peak_memory() as peak:
        ranking = _measure_ranking(trainer, run.state.params, progress)
    ranking |= _costs(compiled, peak.bytes)

    if folder:
        _write_trace(run, folder)
    if training:
        training |= _count_training(run)
    rate = machine_flops_per_second(trainer.settings.precision)
    return {
        "model": trainer.model,
        "data": trainer.graph.name,
        "machine": describe_machine(),
        "machine_flops_per_second": rate,
        "training": training and _with_rates(training, rate),
        "ranking": _with_rates(ranking, rate),
    }


class _Trial:
    """A training run that is held in memory and never saved."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.state, self.epoch = trainer, first_state(trainer, None), 0

    def next_epoch(self, report: Report = ignore_progress) -> float:
        """Train an epoch, wait for it, and return its loss."""
        self.epoch += 1
        self.state, figures = train_epoch(self.trainer, self.state, self.epoch, report)
        return figures["loss"]


def _measure_training(run: _Trial, progress: bool) -> Figures:
    with progress_bar("Compiling, and a first epoch", visible=progress) as report:
        loss = run.next_epoch(report)
    if progress:
        print("Timing epochs.", file=sys.stderr)
    return {"facts": run.trainer.facts_per_epoch, "seconds": typical_seconds(run.next_epoch), "first_loss": loss}


def _count_training(run: _Trial) -> Figures:
    """Count an epoch's steps and operations, which are None for a model fitted on the host. The state is donated."""
    epoch = run.trainer.steps(run.state, run.epoch + 1)
    if not epoch:
        return {"steps": None, "flops_per_step": None}
    steps = sum(part.length for part in epoch)
    return {"steps": steps, "flops_per_step": sum(map(operations_of_steps, epoch)) / steps}


def _measure_ranking(trainer: Trainer, params: PyTree, progress: bool) -> Figures:
    batches = 0
    with progress_bar("Compiling, and a first validation", visible=progress) as report, recording_calls() as programs:

        def count_batch(share: float) -> None:
            nonlocal batches
            batches += 1
            report(share)

        facts = len(trainer.validate(params, count_batch).facts)
    if progress:
        print("Timing validations.", file=sys.stderr)
    operations = sum(calls * operations_of(program.jaxpr) for program, calls in Counter(programs).items())
    seconds = typical_seconds(lambda: trainer.validate(params))
    return {"facts": facts, "seconds": seconds, "steps": batches, "flops_per_step": operations / batches}


def _costs(compiled: Compilations, peak_bytes: int) -> Figures:
    return {"compile_seconds": compiled.seconds, "compilations": compiled.count, "peak_bytes": peak_bytes}


def _with_rates(figures: Figures, machine_rate: float) -> Figures:
    seconds, per_step = figures["seconds"], figures["flops_per_step"]
    share = None if per_step is None else per_step * figures["steps"] / seconds / machine_rate
    return {"facts_per_second": figures["facts"] / seconds, **figures, "share_of_machine": share}


def _write_trace(run: _Trial, folder: Path) -> None:
    with tracing(folder):
        if run.epoch:
            with jax.profiler.TraceAnnotation("training"):
                run.next_epoch()
        with jax.profiler.TraceAnnotation("ranking"):
            run.trainer.validate(run.state.params)


def _generated_or_given(data: Data, sizes: Mapping[str, int] | None) -> Data:
    first, *others = as_list(data)
    if isinstance(first, str) and first == "generated" and not others:
        return graph_of_sizes(sizes or {})
    flags = ", ".join(f"--{name}" for name in sizes or {})
    require(not flags, f"{flags} is for generated data. Leave it out, or write `generated` for the data.")
    return data


def _writable_folder(folder: Path) -> Path:
    """Make the folder and try it, so that a bad path fails before the work."""
    require(folder.is_dir() or not folder.exists(), f"{folder} is a file. Give --profile a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    return folder
