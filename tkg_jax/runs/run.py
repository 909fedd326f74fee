"""A trained model with its data, opened from its folder."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.hardware import refuse_forked_process
from tkg_jax._util.plugins import require_loaded
from tkg_jax._util.settings import Settings
from tkg_jax.data.graph import Graph
from tkg_jax.data.undo import undone
from tkg_jax.evaluation.protocol import Queries, Scorer
from tkg_jax.predictor import Predictor
from tkg_jax.runs.checkpoints import named
from tkg_jax.runs.folder import Log, RunFolder, best_epoch, last_epoch
from tkg_jax.runs.trainers import choose_trainer, make_trainer
from tkg_jax.tasks import Task
from tkg_jax.training.trainer import Newcomers, Trainer

_Built = TypeVar("_Built")


class Run:
    """What `train` and `open_run` return. It answers with the parameters of its best epoch."""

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
        self._built: dict[Callable[[Run], Any], Any] = {}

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
            self._params = self.folder.steadily(self._read_params)
        return self._params

    def _read_params(self) -> PyTree:
        # Since the run was opened, another may have observed or trained, and dropped the epoch that was the best.
        self.log = self.folder.read_log()
        if not self.folder.read_manifest().describes(self.model, self.settings, self.graph):
            self.reload()
        return restore(self.folder, self.trainer, self.best_epoch, "params")

    def cached(self, build: Callable[["Run"], _Built]) -> _Built:
        """`build(self)`, kept until the run's graph or weights change."""
        if build not in self._built:
            self._built[build] = build(self)
        return self._built[build]

    def before_observing(self) -> "Run":
        """The run as training left it, without whatever was observed or replaced since."""
        if not len(self.graph.observed) and (not self.log or self.log[-1]["fingerprint"] == self.graph.fingerprint):
            return self
        return self.folder.steadily(lambda: self.cached(_before_observing))

    @property
    def predictor(self) -> Predictor:
        """The model with the weights of the best epoch."""
        return self.cached(_predictor)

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
        if np.ndim(queries.time) and not predictor.mixes_times:
            return _score_time_by_time(predictor.score, queries)
        return _as_array(predictor.score(queries))


RunOrPath = Run | str | os.PathLike[str]


def _predictor(run: Run) -> Predictor:
    params = run.params  # First, as reading them may bring the trainer up to date.
    trained = (run.folder.read_manifest().trained_names or {}) if len(run.graph.observed) else {}
    is_newcomer = {kind: np.arange(len(getattr(run.graph, kind))) >= count for kind, count in trained.items()}
    return run.trainer.predictor(params, is_newcomer)


def _before_observing(run: Run) -> Run:
    trainer = _saved_trainer(run.folder)
    if undoable := run.folder.read_undoable():
        trainer = make_trainer(trainer.model, undone(trainer.graph, undoable), trainer.settings)
    earlier = Run(run.folder, trainer)
    earlier.reload(trainer, restore(run.folder, trainer, earlier.best_epoch, "params"))
    return earlier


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


def _score_time_by_time(scorer: Scorer, queries: Queries) -> Float[Array, "queries answers"]:
    """Each call gets all the queries, so that one compiled shape serves every time."""
    moments, scores = np.column_stack(np.broadcast_arrays(queries.time, queries.horizon)), jnp.zeros(())
    for time, cutoff in np.unique(moments, axis=0).tolist():
        is_own = (moments == (time, cutoff)).all(axis=1, keepdims=True)
        scores = jnp.where(is_own, _as_array(scorer(queries._replace(time=time, horizon=cutoff))), scores)
    return scores


def _as_array(scores: Any) -> Float[Array, "queries answers"]:
    """A scorer may also return short lists, or sharded scores."""
    return scores if isinstance(scores, jax.Array) else jnp.asarray(np.asarray(scores))


def earlier_best(folder: RunFolder, trainer: Trainer, log: Log) -> dict[str, Any]:
    """For the log of the first epoch on new data: how the weights that the run has answered with validate there.

    A run that began with trained weights, as its epoch 0, then keeps these unless training beats them.
    """
    is_new_data = bool(log) and log[-1]["fingerprint"] != trainer.graph.fingerprint
    if not is_new_data or log[0]["epoch"] != 0 or trainer.settings.train_on == "all":
        return {}
    epoch = best_epoch(log)
    params = restore(folder, trainer, epoch, "params")
    return {"earlier_best": {"epoch": epoch, "valid": trainer.validate(params).metrics}}


def restore(folder: RunFolder, trainer: Trainer, epoch: int, part: str) -> PyTree:
    """A part of an epoch's `TrainState`, with new rows for whatever has been observed since.

    What will be sharded stays on the host, since it may be too large for one device.
    """
    arrays = _restore_on_host(folder, trainer, epoch, part)
    return arrays if trainer.is_sharded else jax.device_put(arrays)


def _restore_on_host(folder: RunFolder, trainer: Trainer, epoch: int, part: str) -> PyTree:
    like, graph = getattr(trainer.shapes(), part), trainer.graph
    if any((entry["epoch"], entry["fingerprint"]) == (epoch, graph.fingerprint) for entry in folder.read_log()):
        return folder.restore(epoch, part, like)
    larger = type(trainer)(trainer.model, replace(graph, relations=(*graph.relations, "")), trainer.settings)
    wanted, probe = named(like), named(getattr(larger.shapes(), part))
    return folder.restore(epoch, part, like, lambda name, x: _grow(x, wanted[name], probe[name], trainer.newcomers))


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
    """With its parameters read. From then on its graph is the one that they fit, whatever happens to its folder."""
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
