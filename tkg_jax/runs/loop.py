"""The one training loop."""

import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from tkg_jax._util.errors import import_extra, require, warn_of
from tkg_jax._util.hardware import refuse_forked_process, warn_of_idle_gpu
from tkg_jax._util.progress import Report, progress_bar
from tkg_jax._util.settings import Settings
from tkg_jax.data.growth import with_observed_in_splits
from tkg_jax.data.loading import Data
from tkg_jax.data.summary import describe_loading
from tkg_jax.runs.folder import Log, RunFolder, best_epoch, last_epoch
from tkg_jax.runs.manifest import Start
from tkg_jax.runs.run import Run, earlier_best, restore
from tkg_jax.runs.setup import FIXED_ON_RESUME, find_start, first_state, new_trainer, resumed_trainer
from tkg_jax.runs.tensorboard import write_tensorboard
from tkg_jax.runs.trainers import make_trainer
from tkg_jax.runs.weights import Init, describe_start, weights_of
from tkg_jax.training import hosts
from tkg_jax.training.memory import require_memory
from tkg_jax.training.step import TrainState
from tkg_jax.training.trainer import Trainer

_DIVERGED = 1e6
_STANDARD_ERRORS = 2.5
_USEFUL_GAIN = 0.01
"""An MRR is of use once it has gained this much over chance, or has doubled it."""

OnEpoch = Callable[[Mapping[str, Any]], object]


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
    refuse_forked_process()
    folder = RunFolder(Path(out).expanduser())
    _require_room(folder, resume)
    hosts.prepare_hosts()
    warn_of_idle_gpu()
    if tensorboard:
        import_extra("tensorboard", "tensorboard")
    is_new, weights = folder.is_vacant, None if init is None else weights_of(init)
    if is_new:
        trainer = new_trainer(model, data, reading or {}, settings, weights)
    else:
        trainer = resumed_trainer(folder, model, data, reading or {}, settings, weights)
    log, opened = folder.read_log() if folder.is_started else [], trainer.graph
    has_news = bool(log) and (len(opened.observed) > 0 or log[-1]["fingerprint"] != opened.fingerprint)
    if (
        epochs := trainer.task.epochs_to_reach(trainer.settings.epochs, last_epoch(log), has_news)
    ) != trainer.settings.epochs:
        trainer = make_trainer(trainer.model, opened, trainer.settings.updated(epochs=epochs))
    if last_epoch(log) < trainer.settings.epochs and len(opened.observed):
        trainer = make_trainer(trainer.model, with_observed_in_splits(opened), trainer.settings)
    require_memory(trainer, FIXED_ON_RESUME if log else "")
    trainer.prepare()
    start = None if log else find_start(folder, trainer, weights, allow_overlap)
    views = hosts.from_every_host(len(log) << 16 | int(trainer.graph.fingerprint[:4], 16))
    require(len(set(views)) == 1, f"The hosts see different data or runs. Put {folder.path} on a shared file system.")

    with folder.locked() if hosts.is_first_host() else nullcontext():
        if hosts.is_first_host():
            _require_room(folder, resume=not is_new)
            if not folder.is_started:
                folder.create(trainer.model, trainer.settings, opened, start)
            unchanged = folder.read_log() == log and folder.read_manifest().fingerprint == opened.fingerprint
            require(unchanged, f"Another process has just changed {folder.path}. Repeat the command.")
            if progress and data is not None:
                print(*describe_loading(opened), sep="\n", file=sys.stderr)
            if progress and start:
                print(describe_start(start.account), file=sys.stderr)
        _train_epochs(trainer, folder, log, start, progress and hosts.is_first_host(), tensorboard, on_epoch)
    return Run(folder, trainer)


def _require_room(folder: RunFolder, resume: bool) -> None:
    remedy = "Add --resume to go on with it, or choose" if folder.is_started else "Choose"
    require(resume or folder.is_vacant, f"{folder.path} already exists and is not empty. {remedy} another --out.")


def _train_epochs(
    trainer: Trainer,
    folder: RunFolder,
    log: Log,
    start: Start | None,
    progress: bool,
    tensorboard: bool,
    on_epoch: OnEpoch | None,
) -> None:
    settings, data, leads = trainer.settings, trainer.graph.fingerprint, hosts.is_first_host()
    if leads and tensorboard:
        write_tensorboard(folder.path / "tensorboard", log, afresh=True)
    if _is_finished(log, settings, data):
        if progress:
            print(f"The run has ended, at epoch {last_epoch(log)}. {_how_to_go_on(log, trainer)}", file=sys.stderr)
        return
    parts = (restore(folder, trainer, last_epoch(log), part) for part in TrainState._fields)
    state = TrainState(*parts) if log else first_state(trainer, start)
    first_epoch = 0 if start else trainer.first_epoch
    hosts.from_every_host(0)  # No host is still reading when the first begins to write.
    if leads:
        folder.replace_settings(settings)
        if data != folder.read_manifest().fingerprint or folder.read_undoable():
            folder.replace_graph(trainer.graph)
    takes_part = leads or len(trainer.table_devices) > 1
    if takes_part:
        to_beat = earlier_best(folder, trainer, log)
    is_stopped = False
    # The first host decides, since the others may not know the validation results.
    while not hosts.from_every_host(is_stopped or _is_finished(log, settings, data))[0]:
        epoch, started = last_epoch(log) + 1 if log else first_epoch, time.perf_counter()
        with progress_bar(f"Epoch {epoch}/{settings.epochs}", visible=progress) as report:
            state, figures = train_epoch(trainer, state, epoch, report)
        entry: dict[str, Any] = {"epoch": epoch, **figures, "train_seconds": time.perf_counter() - started}
        loss = entry.get("loss", 0)
        require(
            abs(loss) < _DIVERGED,
            f"The loss diverged to {loss:.3g} in epoch {epoch}; {folder.path} keeps the epochs before. "
            f"Train into a new folder with a lower --learning-rate.",
        )
        log.append(entry)
        if not takes_part:
            continue
        if _is_validated(epoch, settings):
            started = time.perf_counter()
            with progress_bar("Validating", visible=progress) as report:
                entry["valid"] = trainer.validate(state.params, report).metrics
            entry["valid_seconds"] = time.perf_counter() - started
        entry |= to_beat | {"fingerprint": data}
        to_beat = {}
        folder.commit(log, state)
        if leads and tensorboard:
            write_tensorboard(folder.path / "tensorboard", log[-1:])
        if progress:
            print(_describe(entry), file=sys.stderr)
        answer = on_epoch(deepcopy(entry)) if on_epoch and leads else None
        is_stopped = answer is True or answer is np.True_
    hosts.from_every_host(0)  # No host opens the run before its last epoch is saved.
    if leads and _is_finished(log, settings, data):
        _warn_if_at_chance(log, trainer)


def train_epoch(trainer: Trainer, state: TrainState, epoch: int, report: Report) -> tuple[TrainState, dict[str, float]]:
    """One epoch at the run's precision, waited for. Starting weights are logged as an epoch without a step."""
    if epoch < trainer.first_epoch:
        return state, {"devices": jax.device_count()}
    with precision_of(trainer.settings):
        return jax.block_until_ready(trainer.train_epoch(state, epoch, report))


def precision_of(settings: Settings) -> AbstractContextManager[Any]:
    """Under float32, the user's own `jax_default_matmul_precision` stands."""
    return jax.default_matmul_precision("bfloat16") if settings.precision == "bfloat16" else nullcontext()


def _is_validated(epoch: int, settings: Settings) -> bool:
    if settings.train_on == "all":
        return False
    return epoch in (0, settings.epochs) or (epoch >= settings.validate_from and epoch % settings.validate_every == 0)


def _is_finished(log: Log, settings: Settings, fingerprint: str) -> bool:
    is_complete = bool(log) and last_epoch(log) >= settings.epochs
    return is_complete or _validations_in_vain(log, fingerprint) >= settings.patience


def _validations_in_vain(log: Log, fingerprint: str) -> int:
    """Those since the best epoch. New data renews the patience."""
    if not log or log[-1].get("fingerprint") != fingerprint:
        return 0
    best = best_epoch(log)
    return sum("valid" in entry for entry in log if entry["epoch"] > best and entry["fingerprint"] == fingerprint)


def _warn_if_at_chance(log: Log, trainer: Trainer) -> None:
    of_this_data = [entry for entry in log if entry["fingerprint"] == trainer.graph.fingerprint]
    of_this_data += [entry["earlier_best"] for entry in of_this_data if "earlier_best" in entry]
    validations = [entry["valid"] for entry in of_this_data if "valid" in entry]
    best, entities = max(validations, key=lambda valid: valid["mrr"], default=None), len(trainer.graph.entities)
    if best is None or not _is_at_chance(best, entities):
        return
    rate = trainer.settings.traced_values().get("learning_rate")
    remedy = f"more --epochs, another --learning-rate than {rate:g}, or another --model" if rate else "another --model"
    message = (
        f"The run has ended at chance, as far as validation can tell: its best MRR is {100 * best['mrr']:.2f} over "
        f"{best['queries']:,} queries, and random scores get {100 * _reciprocal_ranks(entities).mean():.2f}. "
        f"Train into a new folder with {remedy}."
    )
    warn_of([message])


def _reciprocal_ranks(entities: int) -> Float[np.ndarray, " entities"]:
    """Return one over each possible rank. Under random scores, all ranks are equally likely."""
    return 1 / np.arange(1, entities + 1)


def _is_at_chance(valid: Mapping[str, float], entities: int) -> bool:
    """Return whether an MRR is within sampling error of that of random scores, or too little above it to be of use."""
    possible = _reciprocal_ranks(entities)
    chance, standard_error = possible.mean(), possible.std() / np.sqrt(valid["queries"])
    return bool(valid["mrr"] <= chance + max(_STANDARD_ERRORS * standard_error, min(chance, _USEFUL_GAIN)))


def _how_to_go_on(log: Log, trainer: Trainer) -> str:
    settings, in_vain = trainer.settings, _validations_in_vain(log, trainer.graph.fingerprint)
    flags = [f"--epochs {last_epoch(log) + 1}"] if last_epoch(log) >= settings.epochs else []
    if in_vain >= settings.patience:
        flags.append(f"--set patience={in_vain + 1}")
    return trainer.task.how_to_go_on(" ".join(flags))


def _describe(entry: Mapping[str, Any]) -> str:
    loss = f"loss {entry['loss']:8.4f}" if "loss" in entry else "as it started"
    line = f"epoch {entry['epoch']:>3}  {loss}  {entry['train_seconds']:6.1f} s"
    return f"{line}  validation MRR {100 * entry['valid']['mrr']:.2f}" if "valid" in entry else line
