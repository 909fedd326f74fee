"""A trained model with its data, opened from its folder."""

import json
import os
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.hardware import refuse_forked_process
from tkg_jax._util.plugins import require_loaded
from tkg_jax._util.settings import Settings
from tkg_jax.answers.answerer import Answerer
from tkg_jax.data.graph import Graph
from tkg_jax.data.undo import undone
from tkg_jax.evaluation.protocol import Queries
from tkg_jax.events.examples import ExampleCache
from tkg_jax.events.forecaster import EventForecaster, can_forecast_events
from tkg_jax.predictor import Predictor
from tkg_jax.runs.checkpoints import named
from tkg_jax.runs.fits import read_fits
from tkg_jax.runs.folder import ITERATE, Log, RunFolder, best_epoch, last_epoch
from tkg_jax.runs.trainers import choose_trainer, make_trainer
from tkg_jax.tasks import Task
from tkg_jax.training.trainer import Newcomers, Trainer

_BUILT_ON_FIRST_USE = "predictor", "answerer", "event_forecaster", "_as_trained"


class Run:
    """A trained model with its data, as `train` and `open_run` return it. It answers with its best epoch."""

    def __init__(self, folder: RunFolder, trainer: Trainer) -> None:
        self.folder = folder
        self.path: Path = folder.path
        self.reload(trainer)

    def reload(self, trainer: Trainer | None = None, params: PyTree = None) -> None:
        """Catch up with the folder. A caller who has the trainer and the parameters already may pass them."""
        self.trainer = trainer or _saved_trainer(self.folder)
        self.model: str = self.trainer.model
        self.task: Task = self.trainer.task
        self.forecasts: bool = self.task.forecasts
        self.graph: Graph = self.trainer.graph
        self.settings: Settings = self.trainer.settings
        self.log: Log = self.folder.read_log()
        self._params = params
        for name in _BUILT_ON_FIRST_USE:
            vars(self).pop(name, None)

    def __repr__(self) -> str:
        return f"<Run of {self.model} on {self.graph.name}, {last_epoch(self.log)} epochs, in {self.path}>"

    @property
    def best_epoch(self) -> int:
        """The epoch with the highest validation MRR, from 1. Epoch 0 stands for the weights that it started from."""
        require(self.log, f"The run in {self.path} has not finished an epoch. Train it with --resume.")
        return best_epoch(self.log)

    @property
    def params(self) -> PyTree:
        """The weights of the best epoch. They are read on first use."""
        if self._params is None:
            self._params = self.folder.read_consistently(self._read_params)
        return self._params

    def _read_params(self) -> PyTree:
        # Since the run was opened, another may have observed or trained, and dropped the epoch that was the best.
        self.log = self.folder.read_log()
        if not self.folder.read_manifest().describes(self.model, self.settings, self.graph):
            self.reload()
        return restore(self.folder, self.trainer, self.best_epoch, "params")

    def before_observing(self) -> "Run":
        """Return the run as training left it, without whatever was observed or replaced since."""
        if not len(self.graph.observed) and (not self.log or self.log[-1]["fingerprint"] == self.graph.fingerprint):
            return self
        return self.folder.read_consistently(lambda: self._as_trained)

    @cached_property
    def _as_trained(self) -> "Run":
        trainer = _saved_trainer(self.folder)
        if undoable := self.folder.read_undoable():
            trainer = make_trainer(trainer.model, undone(trainer.graph, undoable), trainer.settings)
        earlier = Run(self.folder, trainer)
        earlier.reload(trainer, restore(self.folder, trainer, earlier.best_epoch, "params"))
        return earlier

    @cached_property
    def predictor(self) -> Predictor:
        """The model with the weights of the best epoch."""
        params = self.params  # First, as reading them may bring the trainer up to date.
        trained = (self.folder.read_manifest().trained_names or {}) if len(self.graph.observed) else {}
        is_newcomer = {kind: np.arange(len(getattr(self.graph, kind))) >= count for kind, count in trained.items()}
        return self.trainer.predictor(params, is_newcomer)

    @cached_property
    def answerer(self) -> Answerer:
        """The part that answers queries by name."""
        # The event forecaster takes time to build, and only a query for a relation needs it.
        of_events = (lambda queries: self.event_forecaster.score_relations(queries)) if self.forecasts_events else None
        return Answerer(self.predictor, of_events)

    @property
    def forecasts_events(self) -> bool:
        return can_forecast_events(self.predictor)

    @cached_property
    def event_forecaster(self) -> EventForecaster:
        """The part that gives the probabilities of events."""
        require(
            self.forecasts_events,
            f"{self.model} cannot give the probability that an event happens. "
            f"Train a forecaster that can, such as echo.",
        )
        model = self.model, asdict(self.settings), self.log, self.folder.read_manifest().plugins
        cache = ExampleCache(self.path / "scored.npz", json.dumps(model, default=str))
        return EventForecaster(self.predictor, cache, partial(read_fits, self.path, self.task))

    def score(self, queries: Queries) -> Float[Array, "queries answers"]:
        """Score every answer to each query. This method is a `Scorer`.

        Args:
            queries: ids from the run's graph, with one time for all or a time for each.

        Returns:
            A row for each query, in which a higher score is a likelier answer.
        """
        predictor = self.predictor
        queries = queries._replace(subject=np.asarray(queries.subject), relation=np.asarray(queries.relation))
        _require_known(queries, self.graph)
        return predictor.score_at_own_times(queries)


RunOrPath = Run | str | os.PathLike[str]


def _require_known(queries: Queries, graph: Graph) -> None:
    subjects, relations, _ = graph.sizes(queries.side)
    count = np.size(queries.subject)
    for name, ids, size in (("subject", queries.subject, subjects), ("relation", queries.relation, relations)):
        require(
            ids.dtype.kind == "i" and count and ids.shape == (count,),
            f"The {name} ids are {ids.dtype} of shape {ids.shape}. Give one whole number per query.",
        )
        outside = ids[(ids < 0) | (ids >= size)]
        require(not outside.size, f"The {name} ids {outside[:5]} are out of range. Use 0 to {size - 1}.")
    require(np.shape(queries.time) in [(), (count,)], "Give one time for all queries, or a time for each.")
    require(np.min(queries.time) >= 0, f"The time {np.min(queries.time)} lies before the data. Use steps from 0.")


def earlier_best(folder: RunFolder, trainer: Trainer, log: Log) -> dict[str, Any]:
    """Validate the best weights so far on new data, and return that for the log of the first epoch there.

    A run that began with trained weights, as its epoch 0, then keeps these unless training beats them.
    """
    is_new_data = bool(log) and log[-1]["fingerprint"] != trainer.graph.fingerprint
    if not is_new_data or log[0]["epoch"] != 0 or trainer.settings.train_on == "all":
        return {}
    epoch = best_epoch(log)
    params = restore(folder, trainer, epoch, "params")
    return {"earlier_best": {"epoch": epoch, "valid": trainer.validate(params).metrics}}


def restore(folder: RunFolder, trainer: Trainer, epoch: int, part: str) -> PyTree:
    """Read a part of an epoch's `TrainState`, with new rows for whatever has been observed since."""
    return on_device(trainer, _restore_on_host(folder, trainer, epoch, part))


def on_device(trainer: Trainer, arrays: PyTree) -> PyTree:
    """Move a model's arrays to the device. Those that will be sharded stay on the host, as they may not fit on one."""
    return arrays if len(trainer.table_devices) > 1 else jax.device_put(arrays)


def _restore_on_host(folder: RunFolder, trainer: Trainer, epoch: int, part: str) -> PyTree:
    field = "params" if part == ITERATE else part
    like, graph = getattr(trainer.shapes(), field), trainer.graph
    if any((entry["epoch"], entry["fingerprint"]) == (epoch, graph.fingerprint) for entry in folder.read_log()):
        return folder.restore(epoch, part, like)
    larger = type(trainer)(trainer.model, replace(graph, relations=(*graph.relations, "")), trainer.settings)
    wanted, probe = named(like), named(getattr(larger.shapes(), field))
    return folder.restore(
        epoch, part, like, lambda name, x: _grow(x, wanted[name], probe[name], newcomers_of(trainer, name))
    )


def newcomers_of(trainer: Trainer, name: str) -> Newcomers:
    """Return what new rows start as, in the array of the weights that has this dotted name."""
    rule: Any = trainer.newcomers
    for key in name.split("."):
        rule = rule if isinstance(rule, str) else rule[key]
    return rule


def _grow(saved: np.ndarray, wanted: PyTree, with_another_relation: PyTree, newcomers: Newcomers) -> np.ndarray:
    """Lengthen an array to the shape of `wanted`.

    An axis of relations is made of blocks, such as the relations and then their inverses, and each block grows.
    How much one more relation would add to the axis tells their number.
    """
    for axis, (size, larger) in enumerate(zip(wanted.shape, with_another_relation.shape, strict=True)):
        if missing := size - saved.shape[axis]:
            require(missing > 0, "its arrays do not fit the run's settings")
            blocks = max(larger - size, 1)
            parts = saved.reshape(*saved.shape[:axis], blocks, -1, *saved.shape[axis + 1 :])
            padding = [(0, missing // blocks * (other == axis + 1)) for other in range(parts.ndim)]
            saved = np.pad(parts, padding, newcomers).reshape(*saved.shape[:axis], size, *saved.shape[axis + 1 :])
    return saved


def open_run(path: str | os.PathLike[str]) -> Run:
    """Open a run folder. It needs no other file.

    Args:
        path: the folder that `train` was given as `out`.
    """
    folder = RunFolder(Path(path).expanduser())
    return Run(folder, _saved_trainer(folder))


def as_run(run: RunOrPath) -> Run:
    refuse_forked_process()
    return run if isinstance(run, Run) else open_run(run)


def ready_to_answer(run: RunOrPath) -> Run:
    """Return the run with its parameters read. Its graph then fits them, whatever happens to its folder."""
    run = as_run(run)
    _ = run.params
    return run


def _saved_trainer(folder: RunFolder) -> Trainer:
    manifest, graph = folder.read_with_graph()
    require_loaded(manifest.used_plugins(), folder.path)
    try:
        return choose_trainer(manifest.model, graph, manifest.settings)
    except TkgError as error:
        raise TkgError(f"In the manifest of {folder.path}: {error}") from None
