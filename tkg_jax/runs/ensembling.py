"""Mixing several runs into one that stands alone."""

import json
import os
import sys
import time
from dataclasses import asdict
from pathlib import Path

from tkg_jax._util.errors import counted, require, warn_of
from tkg_jax._util.progress import progress_bar
from tkg_jax.mixture import choose_mixture
from tkg_jax.runs.folder import RunFolder
from tkg_jax.runs.run import Run, RunOrPath, ready_to_answer
from tkg_jax.runs.trainers import choose_trainer
from tkg_jax.runs.untrained import ENSEMBLE
from tkg_jax.tasks import task_of_all
from tkg_jax.training.step import TrainState

_OF_THE_PROTOCOL = "validation_filter", "validation_history", "validation_exclude_self"


def ensemble(*runs: RunOrPath, out: str | os.PathLike[str], progress: bool = True) -> Run:
    """Mix the probabilities of several runs, with weights that are chosen on validation, into a run of its own.

    Args:
        *runs: two or more runs, or their folders, of one task on the same data and splits. They stay as they are.
        out: the new run's folder. It gets a copy of their weights, so they may then be deleted.
        progress: print the weights and the validation MRR to standard error.

    Returns:
        A run of the model `ensemble`, whose `settings.weights` are in the order of `runs`.
    """
    folder, started = RunFolder(Path(out).expanduser()), time.perf_counter()
    require(len(runs) > 1, f"An ensemble mixes two or more runs, not {len(runs)}. Name each of them.")
    _require_vacant(folder)
    members = [_as_member(ready_to_answer(run)) for run in runs]
    first, predictors = members[0], [member.predictor for member in members]
    for member in members:
        _require_alike(first, member)
    task = task_of_all(ENSEMBLE, [member.task for member in members])
    protocol = task.validation_protocol(first.settings)
    with progress_bar("Choosing weights", visible=progress) as report:
        scales, weights = choose_mixture(task, predictors, protocol, report)

    described = json.loads(json.dumps([[member.model, list(asdict(member.settings).items())] for member in members]))
    settings = {name: value for name, value in asdict(first.settings).items() if name in _OF_THE_PROTOCOL}
    trainer = choose_trainer(ENSEMBLE, first.graph, settings | dict(members=described, scales=scales, weights=weights))
    params = {str(number): member.params for number, member in enumerate(members)}
    with progress_bar("Validating", visible=progress) as report:
        valid = trainer.validate(params, report).metrics
    entry = dict(epoch=0, devices=1, train_seconds=time.perf_counter() - started, valid=valid)
    plugins = {str(plugin): plugin for member in members for plugin in member.folder.read_manifest().plugins}
    with folder.locked():
        _require_vacant(folder)
        folder.create(ENSEMBLE, trainer.settings, first.graph, plugins=list(plugins.values()))
        folder.commit([entry | {"fingerprint": first.graph.fingerprint}], TrainState(params, {}))
    if progress:
        for member, weight in zip(members, weights, strict=True):
            print(f"weight {weight:.2f}  {member.model} in {member.path}", file=sys.stderr)
        print(f"validation MRR {100 * valid['mrr']:.2f}", file=sys.stderr)
    return Run(folder, trainer)


def _require_vacant(folder: RunFolder) -> None:
    require(folder.is_vacant, f"{folder.path} already exists and is not empty. Choose another --out.")


def _as_member(run: Run) -> Run:
    """Return the run as training left it, or refuse it if its weights have seen the validation split."""
    require(
        run.task.holds_out,
        f"{run.path} has trained on all facts, so none is left to choose weights on. "
        f"Use the run that it was finished from.",
    )
    overlap = (run.folder.read_manifest().start or {}).get("overlap")
    require(
        not overlap, f"The starting weights of {run.path} {overlap}, so it would get too much weight. Leave it out."
    )
    if observed := len(run.graph.observed):
        facts = counted(observed, "fact")
        warn_of([f"The ensemble lacks the {facts} that {run.path} has observed. Add them with `tkg-jax observe`."])
    return run.before_observing()


def _require_alike(first: Run, run: Run) -> None:
    parts = {
        "facts or splits": lambda graph: graph.facts_fingerprint,
        "counts or features": lambda graph: graph.fingerprint,
        "names": lambda graph: (graph.entities, graph.relations, graph.kinds),
        "dates": lambda graph: graph.calendar,
    }
    for part, of in parts.items():
        require(
            of(first.graph) == of(run.graph),
            f"{run.path} has other {part} than {first.path}. Mix only runs that were trained on the same data.",
        )
