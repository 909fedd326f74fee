"""What happens before the first epoch: finding the trainer, and refusing what cannot work."""

from collections.abc import Mapping
from typing import Any

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.plugins import require_loaded
from tkg_jax._util.settings import PASSED
from tkg_jax.data.calendar import Calendar
from tkg_jax.data.graph import Graph
from tkg_jax.data.loading import Data, load_with_defaults
from tkg_jax.runs.folder import RunFolder
from tkg_jax.runs.trainers import choose_trainer, trainer_for
from tkg_jax.training.optimizers import require_objects_again, with_objects_as_parts
from tkg_jax.training.trainer import Trainer

_MAY_CHANGE_ON_RESUME = "epochs", "patience", "batch_size", "max_edges"
"""The last two, because a run may resume on other devices, or with more facts."""
FIXED_ON_RESUME = (
    f" Resuming can change only {', '.join(_MAY_CHANGE_ON_RESUME)}: for the rest, train into a new folder."
)


def new_trainer(
    model: str | None, data: Data | None, reading: Mapping[str, Any], changes: Mapping[str, Any]
) -> Trainer:
    changes = with_objects_as_parts(changes)
    in_time = model is None or trainer_for(model).forecasts or reading.keys() & {"valid_from", "test_from"}
    graph = _load(data, reading, {"split": "time" if in_time else "random"})
    trainer = _trainer(model or ("tally" if graph.is_chronological else "tally-completion"), graph, changes)
    trainer.warn_of_unread(changes)
    return trainer


def resumed_trainer(
    folder: RunFolder, model: str | None, data: Data | None, reading: Mapping[str, Any], changes: Mapping[str, Any]
) -> Trainer:
    saved, remedy = folder.read_manifest(), "or train into a new folder"
    require_loaded(saved.used_plugins(), folder.path)
    require_objects_again(saved.settings, changes)
    require(model in (None, saved.model), f"The run trains {saved.model}. Leave the model out, {remedy}.")
    if data is not None or not folder.is_started:
        own = saved.graph["reading"]
        # A benchmark, which has no account of rows, is split anew only by options that are given.
        graph = _load(data, reading if saved.graph["rows"] else own | dict(reading), own)
        require(
            graph.fingerprint in (saved.source, saved.fingerprint),
            f"The run was trained on other facts than these of {graph.name}. "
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


def _load(data: Data | None, reading: Mapping[str, Any], defaults: Mapping[str, Any]) -> Graph:
    if data is None:
        raise TkgError("No data was given, and there is no run to resume. Name a file, a folder or a benchmark.")
    return load_with_defaults(data, reading, defaults)


def _trainer(model: str, graph: Graph, changes: Mapping[str, Any]) -> Trainer:
    can_be_split = isinstance(graph.calendar, Calendar)
    require(
        graph.is_chronological or not trainer_for(model).forecasts,
        f"The splits of {graph.name} overlap in time, so a forecaster would learn from the future. "
        f"Use {'--split time' if can_be_split else 'data with points in time'}, or a completion model.",
    )
    return choose_trainer(model, graph, changes)
