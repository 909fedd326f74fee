"""Comparing runs: grouping those that differ only in their seed, and ranking them under one protocol."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from tkg_jax._util.errors import require, warn_of
from tkg_jax._util.settings import PASSED, Filter
from tkg_jax.evaluation.metrics import Evaluation
from tkg_jax.evaluation.protocol import AnyHistory
from tkg_jax.runs.evaluating import evaluate
from tkg_jax.runs.folder import RunFolder
from tkg_jax.runs.run import Run, RunOrPath, as_run
from tkg_jax.studies.statistics import Comparison, DataSet, Group

Named = dict[str, list[Any]]
"""Runs or results, by the name of their group."""

_SETTINGS_IN_A_NAME, _DIGITS_SHOWN = 3, 6
_UNKNOWN_OBJECT = (
    "{run} does not record the object that it was passed, such as an optimizer or your own weights, "
    "so it is a group of its own. To group such runs, name the groups: `compare({{'mine': [RUN, ...]}})`."
)


def compare(
    runs: RunOrPath | Sequence[RunOrPath] | Mapping[str, Sequence[RunOrPath | Evaluation]],
    *,
    split: str = "test",
    filter: Filter | None = None,
    history: AnyHistory | None = None,
    exclude_self: bool | None = None,
    progress: bool = True,
) -> Comparison:
    """Return means over seeds with 95% intervals, and the paired differences between groups, on each data set.

    Args:
        runs: runs, their folders, or a folder of runs. Those that differ only in their seed form a group. Or your own
            groups by name, which may also hold the results of `evaluate` and `evaluate_scores`, and span data sets.
        split: valid or test.
        filter: as for `evaluate`. Give it to compare runs that were validated under different filters.
        history: likewise. Forecasters and completion models can be compared under train-only.
        exclude_self: likewise.
        progress: show a bar on a terminal.
    """
    if isinstance(runs, Mapping):
        named = {str(name): _opened(members) for name, members in runs.items()}
    else:
        named = _by_settings(_opened([runs] if isinstance(runs, Run | str | os.PathLike) else runs))
    require(named and all(named.values()), "There is nothing to compare. Give the folders of runs.")
    by_data = _by_data(named)
    first_runs: dict[str, Run] = {}
    for run in (run for members in named.values() for run in members if isinstance(run, Run)):
        first = first_runs.setdefault(run.graph.facts_fingerprint, run)
        _require_alike(first, run, filter=filter, history=history, exclude_self=exclude_self)

    def result_of(run: Run | Evaluation) -> Evaluation:
        if isinstance(run, Evaluation):
            return run
        options: dict[str, Any] = dict(split=split, filter=filter or "time-aware", exclude_self=bool(exclude_self))
        own_history = run.task.closest_history(history) if history == "train-only" else history
        return evaluate(run, history=own_history, progress=progress, **options)

    data_sets, titles = [], [run.graph.name for run in first_runs.values()]
    for fingerprint, of_data in by_data.items():
        groups = [_group(name, members, list(map(result_of, members))) for name, members in of_data.items()]
        if fingerprint not in first_runs:
            data_sets.append(DataSet(fingerprint, groups, None))
            continue
        graph = first_runs[fingerprint].graph
        title = graph.name if titles.count(graph.name) == 1 else f"{graph.name} ({fingerprint[:_DIGITS_SHOWN]})"
        data_sets.append(DataSet(title, groups, graph.relations))
    return Comparison(data_sets)


def _opened(runs: Sequence[RunOrPath | Evaluation]) -> list[Any]:
    """Open the runs as training left them, since events that they have observed since have no part in their scores."""
    members = [member for run in runs for member in ([run] if isinstance(run, Run | Evaluation) else runs_in(run))]
    return [run if isinstance(run, Evaluation) else as_run(run).before_observing() for run in members]


def runs_in(path: str | os.PathLike[str]) -> list[Path]:
    """Return the runs in a folder's subfolders that have finished an epoch. Any other folder stands for itself."""
    folder = RunFolder(Path(path).expanduser())
    members = [] if folder.holds_a_run else [RunFolder(own) for own in sorted(folder.path.glob("*/"))]
    has_epochs = {member.path: bool(member.read_log()) for member in members if member.holds_a_run}
    warn_of(f"{own} has not finished an epoch, so it is left out." for own, has in has_epochs.items() if not has)
    return [own for own, has in has_epochs.items() if has] or [folder.path]


def _by_data(named: Named) -> dict[str, Named]:
    by_data: dict[str, Named] = {}
    for name, members in named.items():
        for member in members:
            fingerprint = member.graph.facts_fingerprint if isinstance(member, Run) else member.fingerprint
            by_data.setdefault(fingerprint, {}).setdefault(name, []).append(member)
    return by_data


def _by_settings(runs: Sequence[Run]) -> Named:
    """Group runs that differ only in their seed. Groups on other data share a name unless a shown setting differs."""
    groups: list[tuple[_Identity, list[Run]]] = []
    for run in runs:
        identity = _identity(run)
        if identity not in [known for known, _ in groups]:
            groups.append((identity, []))
        members = next(members for known, members in groups if known == identity)
        twins = [other for other in members if _seeds(run) == _seeds(other)]
        warn_of(f"{run.path} repeats {twin.path}, with the same seed, so it counts once." for twin in twins)
        if not twins:
            members.append(run)
    everyone = [identity for identity, _ in groups]
    cells = [(_name(identity, everyone), identity.facts) for identity in everyone]
    named: Named = {}
    for number, ((name, facts), (_, members)) in enumerate(zip(cells, groups, strict=True), 1):
        named.setdefault(name if cells.count((name, facts)) == 1 else f"{name} ({number})", []).extend(members)
    return named


def _seeds(run: Run) -> tuple[int, str | None]:
    """Return a run's seed, and the digest of its starting weights, which stands for their seed."""
    return run.settings.seed, (run.folder.read_manifest().start or {}).get("digest")


class _Identity(NamedTuple):
    """All that sets a group apart."""

    model: str
    settings: dict[str, Any]
    """The settings without the seed, the code of any plug-ins, and whether there are features and starting weights."""
    facts: str
    inputs: tuple[str, str | None]
    """The digests of all of the data, and of how any starting weights were trained."""


def _identity(run: Run) -> _Identity:
    manifest, graph = run.folder.read_manifest(), run.graph
    code, start = " ".join(plugin.fingerprint for plugin in manifest.used_plugins()), manifest.start
    settings = {name: value for name, value in asdict(run.settings).items() if name != "seed"}
    if PASSED in settings.values() or (start and not start["lineage"]):
        code = str(run.path)
        warn_of([_UNKNOWN_OBJECT.format(run=run.path)])
    settings = {"init": bool(start), "features": bool(graph.entity_features or graph.relation_features), **settings}
    inputs = graph.fingerprint, start["lineage"] if start else None
    return _Identity(run.model, settings | {"code": code}, graph.facts_fingerprint, inputs)


def _name(identity: _Identity, everyone: list[_Identity]) -> str:
    """Name a group by its model and the first few settings in which that model's groups differ on one data set."""
    kin = [other for other in everyone if other.model == identity.model]
    pairs = [(one.settings, other.settings) for one, other in combinations(kin, 2) if one.facts == other.facts]
    differing = [name for name in identity.settings if any(one[name] != other[name] for one, other in pairs)]
    shown = [name for name in differing if name != "code"] or differing
    texts = {name: f"{value:.3g}" if isinstance(value, float) else value for name, value in identity.settings.items()}
    return " ".join([identity.model, *(f"{name}={texts[name]}" for name in shown[:_SETTINGS_IN_A_NAME])])


def _require_alike(first: Run, run: Run, **given: Any) -> None:
    """Refuse two runs with different protocols, before the ranking, which takes long."""
    paths = {each.task.protocol().history is not None: each.path for each in (first, run)}
    require(
        len(paths) == 1 or given["history"] == "train-only",
        f"The runs have different protocols: {paths.get(True)} reads a history, and {paths.get(False)} reads none. "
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
