"""Searching for a model's settings, by validation MRR."""

import os
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import asdict
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optuna

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.settings import frozen
from tkg_jax.data.loading import Data
from tkg_jax.runs.folder import DamagedRun, RunFolder
from tkg_jax.runs.in_training import OnEpoch, RunInTraining
from tkg_jax.runs.loop import train_in_turn
from tkg_jax.runs.run import RunOrPath
from tkg_jax.runs.scheduling import train_side_by_side
from tkg_jax.runs.setup import new_trainer
from tkg_jax.runs.weights import require_no_leak, weights_of
from tkg_jax.studies.spaces import Values, default_space, own_space
from tkg_jax.studies.trials import RECORD, Search, Trial, folder_of, next_trials, read_trials, write_trials
from tkg_jax.training import devices
from tkg_jax.training.optimizers import with_objects_as_parts
from tkg_jax.training.sharing import BuiltOnce


def tune(
    data: Data,
    model: str | None = None,
    *,
    out: str | os.PathLike[str],
    trials: int = 20,
    together: int = 1,
    space: Mapping[str, Values] | None = None,
    prune: bool = True,
    init: RunOrPath | None = None,
    allow_overlap: bool = False,
    reading: Mapping[str, Any] | None = None,
    tensorboard: bool = False,
    progress: bool = True,
    on_epoch: OnEpoch | None = None,
    **settings: Any,
) -> Search:
    """Train a run per trial, and find the one with the best validation MRR. No test fact is ever scored.

    Args:
        data: whatever `load` takes.
        model: a name from `tkg-jax models`. By default Tally, for the task that the split sets.
        out: the search's folder. A search that is already there goes on.
        trials: search until this many have ended.
        together: propose this many trials at a time, and train them side by side as `train_many` does.
        space: for each setting to search, a list, text such as `0.001:0.1:log`, or one of Optuna's distributions.
            By default, the model's rates, each from a tenth to ten times its default.
        prune: stop a trial whose best MRR so far is below the median MRR of the complete trials at the same epoch.
        init: a run whose weights every trial starts from, as in `train`.
        allow_overlap: likewise.
        reading: keywords of `load`.
        tensorboard: also write each trial's log for TensorBoard.
        progress: print a line per epoch and per trial to standard error.
        on_epoch: is called with each epoch's line of the log and its `trial`. Returning True prunes that trial.
        **settings: as for `train`. They hold in all trials, and `seed` also seeds the search.
    """
    for flag, count in ("--trials", trials), ("--together", together):
        require(isinstance(count, Integral) and count >= 1, f"{flag} must be at least 1, not {count!r}.")
    weights = None if init is None else weights_of(init)
    trainer = new_trainer(model, data, reading or {}, settings, weights)
    trainer.task.require_held_out()
    if weights:
        require_no_leak(weights, trainer, ("valid", "test"), allow_overlap)
    base, fixed = trainer.settings, with_objects_as_parts(settings)
    searched = own_space(space, base, settings) if space else default_space(base, settings)
    require(searched, f"{trainer.model} has no rate left to search. Name the settings to search with --space.")
    first = {} if space else {name: getattr(base, name) for name in searched}
    plan = {"model": trainer.model, "data": trainer.graph.fingerprint, **asdict(base)}
    plan["init"] = weights and weights.digest
    plan["space"] = {name: repr(values) for name, values in searched.items()}

    folder = RunFolder(Path(out).expanduser())
    is_ours = folder.is_vacant or any(folder.path.glob(f"{RECORD}*"))
    require(is_ours, f"{folder.path} already exists, and holds no search. Choose another --out.")
    options: dict[str, Any] = dict(init=weights, allow_overlap=allow_overlap and bool(weights), tensorboard=tensorboard)
    make_run = partial(RunInTraining, trainer.graph, trainer.model, progress=progress, **options)
    with folder.locked():
        ended = read_trials(folder.path, plan)
        write_trials(folder.path, plan, ended)
        while numbers := range(len(ended), min(len(ended) + together, trials)):
            folders = [RunFolder(folder.path / folder_of(number)) for number in numbers]
            given = [_begun_with(own, searched) or ({} if ended or own != folders[0] else first) for own in folders]
            with next_trials(searched, ended, base.seed, given) as proposals:
                pruners = [_Pruner(each, each.params.get("epochs", base.epochs), prune, on_epoch) for each in proposals]
                ended += _run_trials(make_run, settings, dict(zip(folders, pruners, strict=True)), together > 1)
            write_trials(folder.path, plan, ended)
            if progress:
                print(*map(_describe, ended[numbers.start :]), sep="\n", file=sys.stderr)
    return Search(folder.path, fixed, ended)


def _begun_with(folder: RunFolder, searched: Iterable[str]) -> dict[str, Any]:
    """Return the searched settings of a trial that was under way when the search was killed."""
    return {name: frozen(folder.read_manifest().settings[name]) for name in searched} if folder.is_started else {}


class _Pruner:
    """Follows a trial's epochs, and says when to stop it."""

    def __init__(self, proposal: optuna.Trial, epochs: int, prune: bool, on_epoch: OnEpoch | None) -> None:
        self.proposal, self._epochs, self._prune, self._on_epoch = proposal, epochs, prune, on_epoch
        self.curve: list[tuple[int, float]] = []
        self.has_pruned = False

    def __call__(self, entry: Mapping[str, Any]) -> bool:
        self.judge(entry)
        answer = self._on_epoch and self._on_epoch({"trial": self.proposal.number, **entry})
        if answer is True or answer is np.True_:
            self.has_pruned = entry["epoch"] < self._epochs
        return self.has_pruned

    def judge(self, entry: Mapping[str, Any]) -> None:
        if "valid" in entry:
            epoch, mrr = entry["epoch"], entry["valid"]["mrr"]
            self.curve.append((epoch, mrr))
            self.proposal.report(mrr, epoch)
            self.has_pruned |= self._prune and epoch < self._epochs and bool(self.proposal.should_prune())


def _run_trials(
    make_run: Callable[..., RunInTraining],
    settings: Mapping[str, Any],
    pruners: Mapping[RunFolder, _Pruner],
    side_by_side: bool,
) -> list[Trial]:
    """Train each trial on a device of its own if `side_by_side`, and otherwise the only one on all devices."""
    runs: dict[RunFolder, RunInTraining] = {}
    errors: dict[RunFolder, Exception | None] = {}
    groups: dict[Hashable, BuiltOnce] = {}
    for folder, pruner in pruners.items():
        for entry in folder.read_log() if folder.is_started else []:  # The epochs that were trained before a kill.
            pruner.judge(entry)
        try:
            with devices.only_on(jax.local_devices()[0] if side_by_side else None):
                if not pruner.has_pruned:
                    runs[folder] = make_run(folder.path, {**settings, **pruner.proposal.params}, groups=groups)
                    runs[folder].on_epoch = pruner
        except TkgError as error:
            errors[folder] = error
    (train_side_by_side if side_by_side else train_in_turn)(list(runs.values()))
    errors |= {folder: run.error for folder, run in runs.items()}
    return [_as_trial(pruner, errors.get(folder)) for folder, pruner in pruners.items()]


def _as_trial(pruner: _Pruner, error: Exception | None) -> Trial:
    trial = partial(Trial, pruner.proposal.number, settings=pruner.proposal.params, curve=pruner.curve)
    if isinstance(error, DamagedRun):
        raise error
    if error:
        return trial("failed", error=str(error) if isinstance(error, TkgError) else "The memory ran out.")
    return trial("pruned" if pruner.has_pruned else "complete")


def _describe(trial: Trial) -> str:
    values = (
        f"{name} {value:.3g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in trial.settings.items()
    )
    outcome = trial.error or f"validation MRR {100 * (trial.mrr or 0):.2f}"
    return f"trial {trial.number} {trial.state} ({', '.join(values)}): {outcome}"
