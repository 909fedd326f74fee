"""A trained model with its data, opened from its folder."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.plugins import require_loaded
from tkg_jax._util.settings import Settings
from tkg_jax.data.graph import Graph
from tkg_jax.evaluation.protocol import Queries, Scorer
from tkg_jax.runs.checkpoints import named
from tkg_jax.runs.folder import Log, RunFolder
from tkg_jax.runs.trainers import trainer_for
from tkg_jax.training.growth import grow
from tkg_jax.training.trainer import Trainer


class Run:
    """What `train` and `open_run` return. It answers with the parameters of its best epoch."""

    def __init__(self, folder: RunFolder, trainer: Trainer) -> None:
        self._attach(folder, trainer)

    def _attach(self, folder: RunFolder, trainer: Trainer, params: PyTree = None) -> None:
        vars(self).clear()
        if params is not None:
            self.params = params
        self.folder, self.trainer = folder, trainer
        self.path: Path = folder.path
        self.model: str = trainer.model
        self.forecasts: bool = trainer.forecasts
        self.graph: Graph = trainer.graph
        self.settings: Settings = trainer.settings
        self.log: Log = folder.read_log()

    def _reopen(self) -> None:
        self._attach(self.folder, _saved_trainer(self.folder))

    def __repr__(self) -> str:
        return f"<Run of {self.model} on {self.graph.name}, {len(self.log)} epochs, in {self.path}>"

    @property
    def best_epoch(self) -> int:
        require(self.log, f"The run in {self.path} has not finished an epoch. Train it with --resume.")
        return best_epoch(self.log)

    @cached_property
    def params(self) -> PyTree:
        return self.folder.steadily(self._read_params)

    def _read_params(self) -> PyTree:
        # Since the run was opened, another may have observed or trained, and dropped the epoch that was the best.
        self.log = self.folder.read_log()
        if not self.folder.read_manifest().describes(self.model, self.settings, self.graph):
            self._reopen()
        return restore(self.folder, self.trainer, self.best_epoch, "params")

    def score(self, queries: Queries) -> Float[Array, "queries answers"]:
        """Score every answer to each query. This method is a `Scorer`."""
        scorer = self.scorer
        queries = queries._replace(subject=np.asarray(queries.subject), relation=np.asarray(queries.relation))
        subjects, relations, _ = self.graph.sizes(queries.side)
        for name, ids, size in (("subject", queries.subject, subjects), ("relation", queries.relation, relations)):
            require(
                ids.dtype.kind == "i" and ids.size and ids.shape == (queries.subject.size,),
                f"The {name} ids are {ids.dtype} of shape {ids.shape}. Give one whole number per query.",
            )
            outside = ids[(ids < 0) | (ids >= size)]
            require(not outside.size, f"The {name} ids {outside[:5]} are out of range. Use 0 to {size - 1}.")
        require(queries.time >= 0, f"The time {queries.time} lies before the data. Use steps from 0.")
        return jnp.asarray(scorer(queries))

    @cached_property
    def scorer(self) -> Scorer:
        params = self.params  # First, as reading them may bring the trainer up to date.
        return self.trainer.scorer(params)


def best_epoch(log: Log) -> int:
    """The first epoch with the highest validation MRR; before any validation, the latest.

    Only epochs that trained on the latest epoch's data can be compared.
    """
    validated = [entry for entry in log if "valid" in entry and entry["fingerprint"] == log[-1]["fingerprint"]]
    return max(validated, key=lambda entry: entry["valid"]["mrr"], default=log[-1])["epoch"]


def restore(folder: RunFolder, trainer: Trainer, epoch: int, part: str) -> PyTree:
    """A part of an epoch's `TrainState`, with new rows for whatever has been observed since."""
    like, graph = getattr(trainer.shapes(), part), trainer.graph
    if folder.read_log()[epoch - 1]["fingerprint"] == graph.fingerprint:
        return folder.restore(epoch, part, like)
    larger = type(trainer)(trainer.model, replace(graph, relations=(*graph.relations, "")), trainer.settings)
    wanted, probe = named(like), named(getattr(larger.shapes(), part))
    return folder.restore(epoch, part, like, lambda name, x: grow(x, wanted[name], probe[name], trainer.newcomers))


def open_run(path: str | os.PathLike[str]) -> Run:
    """Open a run folder. It needs no other file.

    Args:
        path: the folder that `train` was given as `out`.
    """
    folder = RunFolder(Path(path).expanduser())
    return Run(folder, _saved_trainer(folder))


def as_run(run: Run | str | os.PathLike[str]) -> Run:
    return run if isinstance(run, Run) else open_run(run)


def ready_to_answer(run: Run | str | os.PathLike[str]) -> Run:
    """With its parameters read. From then on its graph is the one that they fit, whatever happens to its folder."""
    run = as_run(run)
    _ = run.params
    return run


def _saved_trainer(folder: RunFolder) -> Trainer:
    manifest, graph = folder.read_with_graph()
    require_loaded(manifest.used_plugins(), folder.path)
    try:
        trainer = trainer_for(manifest.model)
        saved = trainer.saved_settings(manifest.model, manifest.settings)
        return trainer(manifest.model, graph, trainer.choose_settings(manifest.model, graph, saved))
    except TkgError as error:
        raise TkgError(f"In the manifest of {folder.path}: {error}") from None
