"""A run while it trains: the checks before anything is written, its state, and its log."""

import os
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from pathlib import Path
from threading import Thread
from typing import Any, Self

import jax
import numpy as np

from tkg_jax._util.errors import TkgError, import_extra, is_out_of_memory, require
from tkg_jax._util.hardware import refuse_forked_process, warn_of_idle_gpu
from tkg_jax._util.progress import progress_bar
from tkg_jax._util.sharding import holds_sharded, shard
from tkg_jax.data.growth import with_observed_in_splits
from tkg_jax.data.loading import Data
from tkg_jax.data.summary import describe_loading
from tkg_jax.runs import stopping
from tkg_jax.runs.folder import ITERATE, RunFolder, last_epoch
from tkg_jax.runs.run import earlier_best, restore
from tkg_jax.runs.saver import Saver
from tkg_jax.runs.setup import FIXED_ON_RESUME, find_start, first_state, new_trainer, resumed_trainer
from tkg_jax.runs.tensorboard import write_tensorboard
from tkg_jax.runs.trainers import make_trainer
from tkg_jax.runs.weights import Init, describe_start, weights_of
from tkg_jax.training import devices, hosts
from tkg_jax.training.memory import require_memory, runs_that_fit
from tkg_jax.training.optimizers import evaluation_params, with_own_weights
from tkg_jax.training.sharing import BuiltOnce
from tkg_jax.training.step import TrainState
from tkg_jax.training.trainer import Figures, Trainer, compile_validation

_DIVERGED = 1e6

OnEpoch = Callable[[Mapping[str, Any]], object]


class RunInTraining:
    """Making one refuses whatever cannot be trained, and writes nothing. The arguments are those of `train`.

    Runs that differ only in their seeds and traced numbers form a group. With `groups`, they build their data once.
    """

    state: TrainState
    on_epoch: OnEpoch | None = None
    error: Exception | None = None
    """What stopped this run, while others went on."""

    def __init__(
        self,
        data: Data | None,
        model: str | None,
        out: str | os.PathLike[str],
        settings: Mapping[str, Any],
        *,
        resume: bool = True,
        init: Init | None = None,
        allow_overlap: bool = False,
        reading: Mapping[str, Any] | None = None,
        tensorboard: bool = False,
        progress: bool = True,
        groups: dict[Hashable, BuiltOnce] | None = None,
    ) -> None:
        refuse_forked_process()
        self.folder = folder = RunFolder(Path(out).expanduser())
        _require_room(folder, resume)
        hosts.prepare_hosts()
        warn_of_idle_gpu()
        if tensorboard:
            import_extra("tensorboard", "tensorboard")
        self._is_new, weights = folder.is_vacant, None if init is None else weights_of(init)
        if self._is_new:
            trainer = new_trainer(model, data, reading or {}, settings, weights)
        else:
            trainer = resumed_trainer(folder, model, data, reading or {}, settings, weights)
        self.log = log = folder.read_log() if folder.is_started else []
        self._opened = opened = trainer.graph
        has_news = bool(log) and (len(opened.observed) > 0 or log[-1]["fingerprint"] != opened.fingerprint)
        epochs = trainer.task.epochs_to_reach(trainer.settings.epochs, last_epoch(log), has_news)
        if epochs != trainer.settings.epochs:
            trainer = make_trainer(trainer.model, opened, trainer.settings.updated(epochs=epochs))
        if last_epoch(log) < trainer.settings.epochs and len(opened.observed):
            trainer = make_trainer(trainer.model, with_observed_in_splits(opened), trainer.settings)
        if groups is not None:
            static = jax.tree.structure(trainer.settings.updated(seed=0, epochs=1, patience=1))
            trainer.shared = groups.setdefault((trainer.model, trainer.graph.fingerprint, static), trainer.shared)
        self.trainer = trainer
        trainer.shared.once("checks", lambda: require_memory(trainer, FIXED_ON_RESUME if log else ""))
        trainer.shared.once("preparation", trainer.prepare)
        self._start = None if log else find_start(folder, trainer, weights, allow_overlap)
        views = hosts.from_every_host(len(log) << 16 | int(trainer.graph.fingerprint[:4], 16))
        require(
            len(set(views)) == 1, f"The hosts see different data or runs. Put {folder.path} on a shared file system."
        )

        self._leads, self._tensorboard = hosts.is_first_host(), tensorboard
        self.progress = progress and self._leads
        self._label = "" if groups is None else f"{folder.path.name}  "
        self._describes_data = data is not None and groups is None
        self._lock, self._is_stopped, self._has_trained = ExitStack(), False, False
        self._to_beat: dict[str, Any] = {}

    @property
    def epoch(self) -> int:
        """The number of the next epoch."""
        return last_epoch(self.log) + 1 if self.log else 0 if self._start else self.trainer.first_epoch

    @property
    def _takes_part(self) -> bool:
        """Whether this host validates and saves. All do if each holds a slice of the state."""
        return self._leads or holds_sharded(self.state)

    def begin(self, folders: ExitStack) -> Self:
        """Lock the folder, until `end` or until `folders` closes. Then lay it out, and restore or make the state."""
        folders.push(self._lock)
        with self.failing_alone():
            if self._leads:
                self._lock.enter_context(self.folder.locked())
                self._lay_out()
            if self._is_finished():
                advice = stopping.how_to_go_on(self.log, self.trainer)
                self._say(f"The run has ended, at epoch {last_epoch(self.log)}. {advice}")
            else:
                self._find_state()
        return self

    def _lay_out(self) -> None:
        folder, opened = self.folder, self._opened
        _require_room(folder, resume=not self._is_new)
        if not folder.is_started:
            folder.create(self.trainer.model, self.trainer.settings, opened, self._start)
        unchanged = folder.read_log() == self.log and folder.read_manifest().fingerprint == opened.fingerprint
        require(unchanged, f"Another process has just changed {folder.path}. Repeat the command.")
        if self._describes_data:
            self._say("\n".join(describe_loading(opened)))
        if self._start:
            self._say(describe_start(self._start.account))
        if self._tensorboard:
            write_tensorboard(folder.path / "tensorboard", self.log, afresh=True)

    def _find_state(self) -> None:
        folder, trainer, log = self.folder, self.trainer, self.log
        state = _last_state(folder, trainer, last_epoch(log)) if log else first_state(trainer, self._start)
        self.state = shard(state, len(trainer.graph.entities), trainer.table_devices)
        hosts.from_every_host(0)  # No host is still reading when the first begins to write.
        if self._leads:
            folder.replace_settings(trainer.settings)
            if trainer.graph.fingerprint != folder.read_manifest().fingerprint or folder.read_undoable():
                folder.replace_graph(trainer.graph)
        if self._takes_part:
            self._to_beat = earlier_best(folder, trainer, log)
        if self.epoch and trainer.settings.train_on == "train":
            trainer.shared.once(("compiling validation", devices.in_use()), self._compile_validation_meanwhile)

    def _compile_validation_meanwhile(self) -> None:
        """Let a thread compile the ranking while the first epoch trains.

        Not on several devices, where the two threads' collectives could deadlock, and not if memory is short.
        """
        if devices.count() == 1 and runs_that_fit(self.trainer) > 1:
            params = jax.device_put(self.state.params, may_alias=False)
            Thread(target=compile_validation, args=(self.trainer, params, devices.only_device())).start()

    def record(self, figures: Figures, saver: Saver, shows_bar: bool) -> None:
        """Log the epoch that has just been trained, validate it if it is due, and hand it to the saver."""
        trainer, epoch, loss = self.trainer, self.epoch, figures.get("loss", 0)
        require(
            abs(loss) < _DIVERGED,
            f"The loss diverged to {loss:.3g} in epoch {epoch}; {self.folder.path} keeps the epochs before. "
            f"Train into a new folder with a lower --learning-rate.",
        )
        entry: dict[str, Any] = {"epoch": epoch, "devices": devices.count(), **figures}
        if epoch:
            entry["facts_per_second"] = trainer.facts_per_epoch / (entry["train_seconds"] - entry["compile_seconds"])
        params = evaluation_params(self.state)
        if self._takes_part and stopping.is_validated(epoch, trainer.settings):
            started = time.perf_counter()
            with progress_bar("Validating", visible=shows_bar) as report:
                entry["valid"] = trainer.validate(params, report).metrics
            entry["valid_seconds"] = time.perf_counter() - started
        self.log.append(entry | self._to_beat | {"fingerprint": trainer.graph.fingerprint})
        self._to_beat, self._has_trained = {}, True
        if self._takes_part:
            saver.keep(self.folder, self.log, self.state, None if params is self.state.params else params)
        if self._leads and self._tensorboard:
            write_tensorboard(self.folder.path / "tensorboard", self.log[-1:])
        self._say(_describe(entry))
        answer = self.on_epoch(deepcopy(self.log[-1])) if self.on_epoch and self._leads else None
        self._is_stopped = answer is True or answer is np.True_

    def is_over(self) -> bool:
        """Tell whether to train no further. The first host decides, since only it may know the validation results."""
        return bool(self.error or hosts.from_every_host(self._is_stopped or self._is_finished())[0])

    def end(self) -> None:
        """Free the state and the folder of a run that is over and saved."""
        vars(self).pop("state", None)
        self._start = None if self.log else self._start
        if not self.error:
            hosts.from_every_host(0)  # No host opens the run before its last epoch is saved.
        self._lock.close()
        if self._leads and self._has_trained and self._is_finished():
            stopping.warn_if_at_chance(self.log, self.trainer, self._label)

    def again(self) -> Self:
        """Let a run that has failed and ended begin again, from its last epoch."""
        self.error, self._is_new = None, False
        return self

    @contextmanager
    def failing_alone(self, *others: "RunInTraining") -> Iterator[None]:
        """Let a refusal or a lack of memory end this run, and any others in the same step, and not the whole wave."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, TkgError) and not is_out_of_memory(error):
                raise
            for run in self, *others:
                run.error = error

    def _is_finished(self) -> bool:
        return stopping.is_finished(self.log, self.trainer.settings, self.trainer.graph.fingerprint)

    def _say(self, line: str) -> None:
        if self.progress:
            sys.stderr.write(f"{self._label}{line}\n")  # In one piece, since other threads print too.


def _last_state(folder: RunFolder, trainer: Trainer, epoch: int) -> TrainState:
    optimizer = restore(folder, trainer, epoch, "optimizer")
    return TrainState(restore(folder, trainer, epoch, ITERATE if with_own_weights(optimizer) else "params"), optimizer)


def _require_room(folder: RunFolder, resume: bool) -> None:
    remedy = "Add --resume to go on with it, or choose" if folder.is_started else "Choose"
    require(resume or folder.is_vacant, f"{folder.path} already exists and is not empty. {remedy} another --out.")


def _describe(entry: Mapping[str, Any]) -> str:
    loss = f"loss {entry['loss']:8.4f}" if "loss" in entry else "as it started"
    line = f"epoch {entry['epoch']:>3}  {loss}  {entry['train_seconds']:6.1f} s"
    return f"{line}  validation MRR {100 * entry['valid']['mrr']:.2f}" if "valid" in entry else line
