"""Comparing runs: grouping those that differ only in their seed, and ranking them under one protocol."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from tkg_jax._util.errors import require, warn_of
from tkg_jax._util.settings import PASSED, Filter
from tkg_jax.evaluation.metrics import Evaluation
from tkg_jax.evaluation.protocol import AnyHistory
from tkg_jax.runs.evaluating import evaluate
from tkg_jax.runs.run import Run, RunOrPath, as_run
from tkg_jax.studies.comparison import Comparison, Group

_SETTINGS_IN_A_NAME = 3
_UNKNOWN_OBJECT = (
    "{run} does not record the object that it was passed, such as an optimizer, so it is a group of its own. "
    "To group such runs, name the groups: `compare({{'mine': [RUN, ...]}})`."
)


def compare(
    runs: Sequence[RunOrPath] | Mapping[str, Sequence[RunOrPath | Evaluation]],
    *,
    split: str = "test",
    filter: Filter | None = None,
    history: AnyHistory | None = None,
    exclude_self: bool | None = None,
    progress: bool = True,
) -> Comparison:
    """Means over seeds with their 95% intervals, and the paired differences between groups.

    Args:
        runs: runs or their folders. Those that differ only in their seed form a group. Or your own groups by name,
            which may also hold the results of `evaluate` and `evaluate_scores`.
        split: valid or test.
        filter: as for `evaluate`. Give it to compare runs that were validated under different filters.
        history: likewise. Forecasters and completion models can be compared under train-only.
        exclude_self: likewise.
        progress: show a bar on a terminal.
    """
    if isinstance(runs, Mapping):
        named = {str(name): _opened(members) for name, members in runs.items()}
    else:
        named = _by_settings(_opened(runs))
    require(named and all(named.values()), "There is nothing to compare. Give the folders of runs.")
    opened = [run for members in named.values() for run in members if isinstance(run, Run)]
    for run in opened:
        _require_alike(opened[0], run, filter=filter, history=history, exclude_self=exclude_self)

    def result_of(run: Run | Evaluation) -> Evaluation:
        if isinstance(run, Evaluation):
            return run
        options: dict[str, Any] = dict(split=split, filter=filter or "time-aware", exclude_self=bool(exclude_self))
        own_history = history if run.forecasts or history != "train-only" else None
        return evaluate(run, history=own_history, progress=progress, **options)

    groups = [_group(name, members, list(map(result_of, members))) for name, members in named.items()]
    return Comparison(groups, opened[0].graph.relations if opened else None)


def _opened(runs: Sequence[RunOrPath | Evaluation]) -> list[Any]:
    """Events that a run has observed since training have no part in its scores."""
    return [run if isinstance(run, Evaluation) else as_run(run).before_observing() for run in runs]


def _by_settings(runs: Sequence[Run]) -> dict[str, list[Any]]:
    groups: list[tuple[dict[str, Any], list[Run]]] = []
    for run in runs:
        identity = _identity(run)
        if identity not in [known for known, _ in groups]:
            groups.append((identity, []))
        members = next(members for known, members in groups if known == identity)
        twins = [other for other in members if _is_copy(run, other)]
        warn_of(f"{run.path} repeats {twin.path}, with the same seed, so it counts once." for twin in twins)
        if not twins:
            members.append(run)
    names = [_name(identity, [other for other, _ in groups]) for identity, _ in groups]
    return {
        name if names.count(name) == 1 else f"{name} ({number})": members
        for number, (name, (_, members)) in enumerate(zip(names, groups, strict=True), 1)
    }


def _is_copy(run: Run, other: Run) -> bool:
    return (run.settings.seed, run.graph.fingerprint) == (other.settings.seed, other.graph.fingerprint)


def _identity(run: Run) -> dict[str, Any]:
    """All that sets a group apart: the model, the settings but the seed, and the code of any plug-ins."""
    code = " ".join(plugin.fingerprint for plugin in run.folder.read_manifest().used_plugins())
    settings = {name: value for name, value in asdict(run.settings).items() if name != "seed"}
    if PASSED in settings.values():
        code = str(run.path)
        warn_of([_UNKNOWN_OBJECT.format(run=run.path)])
    return {"model": run.model, **settings, "code": code}


def _name(identity: dict[str, Any], everyone: list[dict[str, Any]]) -> str:
    """The model, and the first few settings in which its groups differ."""
    kin = [other for other in everyone if other["model"] == identity["model"]]
    differing = [name for name, value in identity.items() if any(other[name] != value for other in kin)]
    shown = [name for name in differing if name != "code"] or differing
    texts = {name: f"{value:.3g}" if isinstance(value, float) else value for name, value in identity.items()}
    return " ".join([identity["model"], *(f"{name}={texts[name]}" for name in shown[:_SETTINGS_IN_A_NAME])])


def _require_alike(first: Run, run: Run, **given: Any) -> None:
    """Before the ranking, which takes long."""
    data = [f"{each.path} has {each.graph.name} ({each.graph.fingerprint})" for each in (first, run)]
    require(
        first.graph.fingerprint == run.graph.fingerprint,
        f"The runs have different data: {data[0]}, and {data[1]}. Compare runs on the same facts and splits.",
    )
    forecaster, other = (first, run) if first.forecasts else (run, first)
    require(
        first.forecasts == run.forecasts or given["history"] == "train-only",
        f"The runs have different protocols: {forecaster.path} reads a history, and {other.path} reads none. "
        f"Use --history train-only, under which both know the same facts.",
    )
    for option in (option for option, value in given.items() if value is None):
        one, another = (getattr(each.settings, f"validation_{option}") for each in (first, run))
        flag = "--exclude-self" if option == "exclude_self" else f"--{option} {one}"
        require(
            one == another,
            f"The runs have different protocols: validation_{option} is {one} in {first.path}, and {another} in "
            f"{run.path}. To rank both under one, give it, as in {flag}.",
        )


def _group(name: str, members: Sequence[Run | Evaluation], results: list[Evaluation]) -> Group:
    runs = [run for run in members if isinstance(run, Run)]
    return Group(name, runs[0].model if runs else None, [str(run.path) for run in runs], results)
