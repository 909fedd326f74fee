"""The one training loop. It advances a wave of runs, which train side by side. A single run is a wave of one."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from itertools import islice
from typing import Any

import jax

from tkg_jax._util.compile_time import count_compilations
from tkg_jax._util.errors import require
from tkg_jax._util.progress import Report, divide, progress_bar
from tkg_jax._util.settings import Settings
from tkg_jax.data.loading import Data
from tkg_jax.runs.in_training import OnEpoch, RunInTraining
from tkg_jax.runs.run import Run
from tkg_jax.runs.saver import Saver, unwinding_on_signals
from tkg_jax.runs.weights import Init
from tkg_jax.training import hosts
from tkg_jax.training.devices import Steps, run_steps
from tkg_jax.training.step import TrainState
from tkg_jax.training.trainer import Figures, Trainer


def train(
    data: Data | None,
    model: str | None = None,
    *,
    out: str | os.PathLike[str],
    resume: bool = False,
    init: Init | None = None,
    allow_overlap: bool = False,
    reading: Mapping[str, Any] | None = None,
    tensorboard: bool = False,
    progress: bool = True,
    on_epoch: OnEpoch | None = None,
    **settings: Any,
) -> Run:
    """Train a model into a run folder, and return the run.

    Args:
        data: whatever `load` takes. A run that resumes needs none.
        model: a name from `tkg-jax models`. By default Tally, for the task that the split sets.
        out: the run's folder.
        resume: let a run that is already there go on from its last epoch, with its own settings and data.
        init: a run, or its folder, whose weights this one starts from. Their rows are matched by name. It also gives
            the model, and its changes to the model's settings.
        allow_overlap: accept such weights even if they have seen what the data holds out.
        reading: keywords of `load`.
        tensorboard: also write the log for TensorBoard.
        progress: print a line per epoch to standard error.
        on_epoch: is called with each epoch's line of the log. If it returns True or raises, training stops, and the
            run keeps that epoch.
        **settings: changes to the model's settings. `optimizer` may also be an Optax optimizer, or a function from a
            rate to one, and `learning_rate` may be an Optax schedule.
    """
    require(not settings.keys() & {"seeds", "grid"}, "train makes one run. For seeds or a grid, call train_many.")
    starting: dict[str, Any] = dict(resume=resume, init=init, allow_overlap=allow_overlap, reading=reading)
    run = RunInTraining(data, model, out, settings, **starting, tensorboard=tensorboard, progress=progress)
    run.on_epoch = on_epoch
    train_in_turn([run])
    if run.error:
        raise run.error
    return Run(run.folder, run.trainer)


def train_in_turn(runs: Sequence[RunInTraining]) -> None:
    """Train one run after another, each on all devices."""
    # A host that waits for another cannot run a handler, so there a signal must end the process at once.
    with nullcontext() if hosts.train_together() else unwinding_on_signals():
        train_wave(iter(runs), size=1, shows_bar=any(run.progress for run in runs))


def train_wave(
    waiting: Iterator[RunInTraining], size: int, shows_bar: bool, interrupt: Callable[[], None] = lambda: None
) -> list[RunInTraining]:
    """Train up to `size` runs together. When one ends or fails, a waiting one takes its place.

    Args:
        waiting: runs of one group, which other threads may be taking from too.
        size: the most runs in a step.
        shows_bar: show the progress of each epoch on a terminal.
        interrupt: is called often, and may raise to stop the training.

    Returns:
        The runs that were taken.
    """
    taken: list[RunInTraining] = []
    wave: list[RunInTraining] = []
    widths: set[int] = set()
    # The saver exits first, so each run's last epoch is saved while its folder is still locked.
    with ExitStack() as folders, Saver() as saver:

        def goes_on(run: RunInTraining) -> bool:
            if is_over := run.is_over():
                saver.finish(run.folder)
                run.end()
            return not is_over

        while True:
            wave = list(filter(goes_on, wave))
            while newcomers := list(islice(waiting, size - len(wave))):
                interrupt()
                taken += newcomers
                wave += filter(goes_on, [run.begin(folders) for run in newcomers])
            if not wave:
                return taken

            label = f"Epoch {wave[0].epoch}/{wave[0].trainer.settings.epochs}"
            with progress_bar(label if len(wave) == 1 else f"{len(wave)} runs", visible=shows_bar) as show:

                def report(share: float, show: Report = show) -> None:
                    interrupt()
                    saver.raise_if_failed()
                    show(share)

                trained = _train_epochs(wave, widths, report)
            for run, entry in trained:
                interrupt()
                with run.failing_alone():
                    run.record(entry, saver, shows_bar)
            saver.save_if_due()


def _train_epochs(
    wave: Sequence[RunInTraining], widths: set[int], report: Report
) -> list[tuple[RunInTraining, Figures]]:
    """Advance each run's state by an epoch, and return the entries for the logs of those that did not fail.

    Runs whose steps are the same program go under one `vmap`. `widths` collects the sizes that it was compiled for.
    """
    by_program: dict[Hashable, dict[RunInTraining, list[Steps]]] = defaultdict(dict)
    for run in wave:
        can_join = (len(wave) > 1 or widths) and run.epoch >= run.trainer.first_epoch
        with run.failing_alone(), precision_of(run.trainer.settings):
            steps = run.trainer.steps(run.state, run.epoch) if can_join else []
            by_program[tuple(part.program for part in steps) or run][run] = steps

    trained = []
    for together, report_part in divide(report, list(by_program.values())):
        first, started = next(iter(together)), time.perf_counter()
        with first.failing_alone(*together), count_compilations() as compiled:
            if together[first]:
                wide_enough = [width for width in widths if width >= len(together) and len(by_program) == 1]
                widths.add(width := min(wide_enough, default=len(together)))
                results = _train_together(together, width, report_part)
            else:
                results = [train_epoch(first.trainer, first.state, first.epoch, report_part)]
            times = {"train_seconds": time.perf_counter() - started, "compile_seconds": compiled.seconds}
            for run, (state, figures) in zip(together, results, strict=True):
                run.state = state
                trained.append((run, figures | times))
    return trained


def _train_together(
    together: Mapping[RunInTraining, list[Steps]], width: int, report: Report
) -> list[tuple[TrainState, Figures]]:
    """Take the runs' steps under one `vmap`. Copies of a run fill it up to `width`, which is quicker than compiling."""
    by_part = []
    with precision_of(next(iter(together)).trainer.settings):
        for steps, report_part in divide(report, list(zip(*together.values(), strict=True))):
            by_part.append(run_steps(steps, report_part, width))
        ended = zip(together, zip(*by_part, strict=True), strict=True)
        return jax.block_until_ready([run.trainer.end_epoch(results) for run, results in ended])


def train_epoch(trainer: Trainer, state: TrainState, epoch: int, report: Report) -> tuple[TrainState, Figures]:
    """Train one epoch at the run's precision, and wait for it. An epoch before `first_epoch` takes no step."""
    if epoch < trainer.first_epoch:
        return state, {}
    with precision_of(trainer.settings):
        return jax.block_until_ready(trainer.train_epoch(state, epoch, report))


def precision_of(settings: Settings) -> AbstractContextManager[Any]:
    """Return the context to train in. Under float32, the user's own `jax_default_matmul_precision` stands."""
    return jax.default_matmul_precision("bfloat16") if settings.precision == "bfloat16" else nullcontext()
