"""The record of a search, and the trial that Optuna proposes next."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import optuna
from optuna.trial import TrialState

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.files import writing_whole
from tkg_jax.studies.spaces import Space

RECORD = "search.json"
_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED}
_RANDOM_TRIALS, _UNPRUNED_TRIALS = 8, 3
"""How many trials must have ended before the sampler learns from them, and before the pruner does."""


@dataclass(frozen=True)
class Trial:
    number: int
    state: Literal["complete", "pruned", "failed"]
    settings: dict[str, Any]
    """The values of the settings that were searched."""
    curve: list[tuple[int, float]]
    """Each validated epoch, and its MRR."""
    error: str | None = None

    @property
    def folder(self) -> str:
        return folder_of(self.number)

    @property
    def mrr(self) -> float | None:
        """The best validation MRR of any epoch."""
        return max((mrr for _, mrr in self.curve), default=None)


@dataclass(frozen=True)
class Search:
    """What `tune` returns."""

    path: Path
    fixed: dict[str, Any]
    """The settings that were given for all trials."""
    trials: list[Trial]

    @property
    def best(self) -> dict[str, Any]:
        """The `run`, validation `mrr` and `settings` of the best trial that ran to its end."""
        complete = [trial for trial in self.trials if trial.state == "complete"]
        pruned = sum(trial.state == "pruned" for trial in self.trials)
        require(
            complete or not pruned,
            f"No trial ran to its end: {pruned} of {len(self.trials)} were pruned. Let more trials run.",
        )
        require(complete, f"All {len(self.trials)} trials failed. The first said: {self.trials[0].error}")
        return self._describe(max(complete, key=lambda trial: trial.mrr or 0))

    def to_dict(self) -> dict[str, Any]:
        """Return what `tkg-jax tune --json` prints."""
        return {"best": self.best, "trials": [self._describe(trial) for trial in self.trials]}

    def _describe(self, trial: Trial) -> dict[str, Any]:
        found = {"run": str(self.path / trial.folder), "mrr": trial.mrr, "settings": self.fixed | trial.settings}
        return {"number": trial.number, "state": trial.state, **found, "error": trial.error}


def folder_of(number: int) -> str:
    return f"trial-{number:03}"


def write_trials(folder: Path, plan: Mapping[str, Any], trials: Sequence[Trial]) -> None:
    with writing_whole(folder / RECORD) as path:
        path.write_text(json.dumps({"plan": plan, "trials": list(map(asdict, trials))}, indent=1), "utf-8")


def read_trials(folder: Path, plan: Mapping[str, Any]) -> list[Trial]:
    """Return the trials that have ended, and refuse a plan other than the one that the search began with."""
    if not (path := folder / RECORD).exists():
        return []
    try:
        record = json.loads(path.read_bytes())
        before, trials = dict(record["plan"]), [Trial(**trial) for trial in record["trials"]]
    except (ValueError, KeyError, TypeError):
        raise TkgError(f"{path} is damaged. Restore it from a copy, or choose another --out.") from None
    for name, value in json.loads(json.dumps(plan)).items():
        require(
            before.get(name, value) == value,
            f"The search in {folder} has another {name}: {before.get(name)}. Give the same, or choose another --out.",
        )
    return trials


@contextmanager
def next_trials(
    space: Space, ended: Sequence[Trial], seed: int, given: Sequence[Mapping[str, Any]]
) -> Iterator[list[optuna.Trial]]:
    """Propose a trial for each item of `given`, which holds those of its settings that are decided already."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        pruner = optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS)
        study = optuna.create_study(direction="maximize", pruner=pruner)
        study.add_trials(_for_optuna(trial, space) for trial in ended)
        proposals = []
        for number, decided in enumerate(given, len(ended)):
            own_seed = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
            study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=own_seed)
            study.enqueue_trial(dict(decided))
            proposals.append(study.ask(space))
        yield proposals
    finally:
        optuna.logging.set_verbosity(verbosity)


def _for_optuna(trial: Trial, space: Space) -> optuna.trial.FrozenTrial:
    # The sampler ignores a failure, and would try its settings again. It avoids those of a pruned trial.
    return optuna.trial.create_trial(
        state=_STATES.get(trial.state, TrialState.PRUNED),
        value=trial.mrr if trial.state == "complete" else None,
        params=trial.settings,
        distributions=space,
        intermediate_values=dict(trial.curve) if trial.state != "failed" else {},
    )
