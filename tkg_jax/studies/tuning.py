"""Searching for a model's settings, by validation MRR."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import optuna

from tkg_jax._util.errors import TkgError, is_out_of_memory, require
from tkg_jax.data.loading import Data
from tkg_jax.runs.folder import DamagedRun, RunFolder
from tkg_jax.runs.loop import OnEpoch, train
from tkg_jax.runs.run import RunOrPath
from tkg_jax.runs.setup import new_trainer
from tkg_jax.runs.weights import require_no_leak, weights_of
from tkg_jax.studies.spaces import Values, default_space, own_space
from tkg_jax.studies.trials import RECORD, Search, Trial, folder_of, next_trial, read_trials, write_trials
from tkg_jax.training.optimizers import with_objects_as_parts


def tune(
    data: Data,
    model: str | None = None,
    *,
    out: str | os.PathLike[str],
    trials: int = 20,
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
    require(isinstance(trials, Integral) and trials >= 1, f"--trials must be at least 1, not {trials!r}.")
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
    start = partial(train, trainer.graph, trainer.model, resume=True, tensorboard=tensorboard, progress=progress)
    start = partial(start, **settings, **(dict(init=weights, allow_overlap=allow_overlap) if weights else {}))
    with folder.locked():
        ended = read_trials(folder.path, plan)
        write_trials(folder.path, plan, ended)
        while len(ended) < trials:
            with next_trial(searched, ended, base.seed, first) as proposal:
                pruner = _Pruner(proposal, proposal.params.get("epochs", base.epochs), prune, on_epoch)
                ended.append(_run_trial(start, RunFolder(folder.path / folder_of(len(ended))), proposal, pruner))
            write_trials(folder.path, plan, ended)
            if progress:
                print(_describe(ended[-1]), file=sys.stderr)
    return Search(folder.path, fixed, ended)


class _Pruner:
    """Follows a trial's epochs, and says when to stop it."""

    def __init__(self, proposal: optuna.Trial, epochs: int, prune: bool, on_epoch: OnEpoch | None) -> None:
        self._proposal, self._epochs, self._prune, self._on_epoch = proposal, epochs, prune, on_epoch
        self.curve: list[tuple[int, float]] = []
        self.has_pruned = False

    def __call__(self, entry: Mapping[str, Any]) -> bool:
        self.judge(entry)
        answer = self._on_epoch and self._on_epoch({"trial": self._proposal.number, **entry})
        if answer is True or answer is np.True_:
            self.has_pruned = entry["epoch"] < self._epochs
        return self.has_pruned

    def judge(self, entry: Mapping[str, Any]) -> None:
        if "valid" in entry:
            epoch, mrr = entry["epoch"], entry["valid"]["mrr"]
            self.curve.append((epoch, mrr))
            self._proposal.report(mrr, epoch)
            self.has_pruned |= self._prune and epoch < self._epochs and bool(self._proposal.should_prune())


def _run_trial(start: Callable[..., Any], folder: RunFolder, proposal: optuna.Trial, pruner: _Pruner) -> Trial:
    trial = partial(Trial, proposal.number, settings=proposal.params, curve=pruner.curve)
    for entry in folder.read_log() if folder.is_started else []:  # The epochs that were trained before a kill.
        pruner.judge(entry)
    try:
        if not pruner.has_pruned:
            start(out=folder.path, on_epoch=pruner, **proposal.params)
    except DamagedRun:
        raise
    except TkgError as error:
        return trial("failed", error=str(error))
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return trial("failed", error="The memory ran out.")
    return trial("pruned" if pruner.has_pruned else "complete")


def _describe(trial: Trial) -> str:
    values = (
        f"{name} {value:.3g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in trial.settings.items()
    )
    outcome = trial.error or f"validation MRR {100 * (trial.mrr or 0):.2f}"
    return f"trial {trial.number} {trial.state} ({', '.join(values)}): {outcome}"
