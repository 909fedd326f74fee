"""Setting a run up before its first epoch: finding the trainer, and refusing what cannot work."""

from collections.abc import Mapping
from typing import Any

from tkg_jax._util.compiler import jit
from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.plugins import require_loaded
from tkg_jax._util.settings import PASSED
from tkg_jax._util.sharding import made_in_shards, partitioned, shard
from tkg_jax.data.graph import Graph
from tkg_jax.data.loading import Data, load_with_defaults
from tkg_jax.runs.folder import RunFolder
from tkg_jax.runs.manifest import Start
from tkg_jax.runs.migrate import is_run_of
from tkg_jax.runs.trainers import choose_trainer, make_trainer, require_few_periods, trainer_for
from tkg_jax.runs.weights import (
    Weights,
    as_params,
    inherited_settings,
    settings_for_scoring,
    start_from,
    weights_in,
    with_features_of,
)
from tkg_jax.training.optimizers import require_objects_again, with_objects_as_parts
from tkg_jax.training.step import TrainState
from tkg_jax.training.trainer import Trainer

_MAY_CHANGE_ON_RESUME = "epochs", "patience", "batch_size", "max_edges"
"""The last two may change because a run may resume on other devices, or with more facts."""
FIXED_ON_RESUME = (
    f" Resuming can change only {', '.join(_MAY_CHANGE_ON_RESUME)}: for the rest, train into a new folder."
)


def new_trainer(
    model: str | None,
    data: Data | None,
    reading: Mapping[str, Any],
    changes: Mapping[str, Any],
    weights: Weights | None = None,
) -> Trainer:
    """Return the trainer of a new run. Starting weights bring their model, its changed settings and features."""
    changes, inherited = with_objects_as_parts(changes), {}
    if weights:
        require(
            model in (None, weights.model),
            f"The weights of {weights.source} are those of {weights.model}, not of {model}. Leave the model out.",
        )
        model, inherited = weights.model, inherited_settings(weights)
    graph = _load(data, reading, _default_split(model, reading), weights)
    model = model or ("tally" if graph.is_chronological else "tally-completion")
    require_few_periods(model, graph)
    trainer = _trainer(model, graph, {**inherited, **changes})
    trainer.warn_of_unread(changes)
    return trainer


def resumed_trainer(
    folder: RunFolder,
    model: str | None,
    data: Data | None,
    reading: Mapping[str, Any],
    changes: Mapping[str, Any],
    weights: Weights | None = None,
) -> Trainer:
    """Return the trainer of a run that goes on, or refuse data, weights and settings that are not the run's."""
    saved, remedy = folder.read_manifest(), "or train into a new folder"
    require_loaded(saved.used_plugins(), folder.path)
    require_objects_again(saved.settings, changes)
    require(model in (None, saved.model), f"The run trains {saved.model}. Leave the model out, {remedy}.")
    require(
        weights is None or weights.digest == (saved.start or {}).get("digest"),
        f"The run did not start from these weights. Leave --init out, {remedy}.",
    )
    require(
        weights or folder.is_started or not saved.start,
        f"The run was stopped before it had saved its starting weights. Give --init again, {remedy}.",
    )
    if data is not None or not folder.is_started:
        own = saved.graph["reading"]
        # A benchmark has no row counts. It is split anew only by explicit options, so repeat the run's own.
        graph = _load(data, reading if saved.graph["rows"] else own | dict(reading), own, weights)
        require(
            is_run_of(saved, graph),
            f"The run was trained on other facts, counts or features than these of {graph.name}. "
            f"Leave the data out, add new events with `observe`, {remedy}.",
        )
        other = saved.difference_from(graph)
        require(not other, f"The run has other {other} than {graph.name}. Leave the data out, {remedy}.")
    if folder.is_started:
        saved, graph = folder.read_with_graph()
    trainer = _trainer(saved.model, graph, {**saved.settings, **with_objects_as_parts(changes)})
    has_weights = folder.is_started and folder.read_log()
    unchanged = trainer.choose_settings(saved.model, graph, saved.settings)
    for name, before in vars(unchanged).items() if has_weights else ():
        now = getattr(trainer.settings, name)
        require(
            name in _MAY_CHANGE_ON_RESUME or now == before or str(now) == str(before) == PASSED,
            f"The run has {name} = {before}, and resuming cannot change it. Leave it out, {remedy}.",
        )
    return trainer


def trainer_on(data: Data, reading: Mapping[str, Any], weights: Weights) -> Trainer:
    """Return a trainer of the weights' model with all their settings, to score other data."""
    graph = _load(data, reading, _default_split(weights.model, reading), weights)
    trainer_for(weights.model).task_type.require_suitable(graph)
    require_few_periods(weights.model, graph)
    return make_trainer(weights.model, graph, settings_for_scoring(weights, graph))


def find_start(folder: RunFolder, trainer: Trainer, weights: Weights | None, allow_overlap: bool) -> Start | None:
    """Return the starting weights of a run that has no epoch yet, or None for the model's own initial weights."""
    if folder.is_started and (saved := folder.read_start()):
        # Its settings may still change, so the weights are checked again.
        checked = start_from(weights_in(saved, trainer), trainer, allow_overlap=bool(saved.account["overlap"]))
        return Start(saved.account, checked.arrays)
    require(weights or not allow_overlap, "--allow-overlap is for --init. Add that, or leave it out.")
    return start_from(weights, trainer, allow_overlap=allow_overlap) if weights else None


def first_state(trainer: Trainer, start: Start | None) -> TrainState:
    entities, devices = len(trainer.graph.entities), trainer.table_devices
    if start is None:
        return made_in_shards(trainer.init, entities, devices)
    # The optimizer starts from these weights too, since some keep a copy of them.
    params = shard(as_params(weights_in(start, trainer).arrays, trainer.shapes().params), entities, devices)
    return jit(partitioned(axis=0)(trainer.init))(params)


def _default_split(model: str | None, reading: Mapping[str, Any]) -> dict[str, str]:
    if model is None or reading.keys() & {"valid_from", "test_from"}:
        return {"split": "time"}
    return {"split": trainer_for(model).task_type.default_split}


def _load(data: Data | None, reading: Mapping[str, Any], defaults: Mapping[str, Any], weights: Weights | None) -> Graph:
    if data is None:
        raise TkgError("No data was given, and there is no run to resume. Name a file, a folder or a benchmark.")
    graph = load_with_defaults(data, reading, defaults)
    return with_features_of(weights, graph) if weights else graph


def _trainer(model: str, graph: Graph, changes: Mapping[str, Any]) -> Trainer:
    trainer_for(model).task_type.require_suitable(graph)
    return choose_trainer(model, graph, changes)
