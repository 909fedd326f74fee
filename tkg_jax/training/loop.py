"""The one training loop."""

import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from tkg_jax.data.catalogue import load
from tkg_jax.data.graph import Graph
from tkg_jax.errors import require
from tkg_jax.evaluation.evaluator import Evaluator
from tkg_jax.evaluation.protocol import Protocol, require_chronological
from tkg_jax.progress import progress_bar
from tkg_jax.settings import Settings, frozen
from tkg_jax.steps.optimizers import TrainState
from tkg_jax.training import devices
from tkg_jax.training.method import Method
from tkg_jax.training.methods import DEFAULT_FORECASTER, method_for
from tkg_jax.training.run import Run, best_epoch
from tkg_jax.training.run_folder import Log, Manifest, RunFolder

_MAY_CHANGE_ON_RESUME = "epochs", "patience"
_DIVERGED = 1e6


def train(
    data: Graph | str | os.PathLike[str],
    model: str | None = None,
    *,
    out: str | os.PathLike[str],
    resume: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train a model into the folder `out`. Other keywords change its settings.

    With `resume`, a run that is already there goes on from its last epoch, with its own settings.
    """
    folder = RunFolder(Path(out).expanduser())
    _require_room(folder, resume)
    graph = data if isinstance(data, Graph) else load(data)
    saved = None if folder.is_vacant else folder.read_manifest()
    if saved:
        method = _resumed_method(saved, model, graph, settings)
    else:
        method = _method(model or DEFAULT_FORECASTER, graph, settings)
    _require_memory(method)
    method.prepare()
    with folder.locked():
        _require_room(folder, resume=saved is not None)
        if not folder.is_started:
            folder.create(method.model, method.settings, graph)
        _train_epochs(method, folder, progress)
    return Run(folder, method)


def _require_room(folder: RunFolder, resume: bool) -> None:
    remedy = "Add --resume to go on with it, or choose" if folder.is_started else "Choose"
    require(resume or folder.is_vacant, f"{folder.path} already exists and is not empty. {remedy} another --out.")


def _require_memory(method: Method) -> None:
    """A floor: the weights, their gradients and the optimizer's state, without the batch."""
    state, graph, available = jax.eval_shape(method.init), method.graph, devices.memory_bytes()
    needed = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves((state, state.params)))
    require(
        needed < available,
        f"For {len(graph.entities):,} entities, {len(graph.relations):,} relations and {graph.num_times:,} times, "
        f"{method.model} needs over {needed / 1e9:.1f} GB, and the device has {available / 1e9:.1f} GB. "
        f"Lower --dim, or use coarser times or fewer relations.",
    )


def _method(model: str, graph: Graph, changes: Mapping[str, Any]) -> Method:
    method = method_for(model)
    if method.forecasts:
        require_chronological(graph)
    return method(model, graph, method.choose_settings(model, graph, changes))


def _resumed_method(saved: Manifest, model: str | None, graph: Graph, changes: Mapping[str, Any]) -> Method:
    remedy = "or train into a new folder"
    require(model in (None, saved.model), f"The run trains {saved.model}. Leave the model out, {remedy}.")
    require(
        graph.fingerprint == saved.fingerprint,
        f"The run was trained on other facts than these of {graph.name}. Give the same data, {remedy}.",
    )
    method = _method(saved.model, graph, saved.settings | dict(changes))
    for name, before in saved.settings.items():
        require(
            name in _MAY_CHANGE_ON_RESUME or getattr(method.settings, name) == frozen(before),
            f"The run has {name} = {before}, and resuming cannot change it. Leave it out, {remedy}.",
        )
    return method


def _train_epochs(method: Method, folder: RunFolder, progress: bool) -> None:
    settings, log = method.settings, folder.read_log()
    # Reading the facts back finds a damaged run now, and not after hours of training.
    saved_graph = folder.read_graph(folder.read_manifest())
    if _is_finished(log, settings):
        if progress and len(log) < settings.epochs:
            print(f"The run stopped early, at epoch {len(log)}. Raise its patience to go on.", file=sys.stderr)
        return
    state = _restore(method, folder, len(log)) if log else method.init()
    folder.write_manifest(method.model, settings, saved_graph)
    history = settings.validation_history if method.forecasts else None
    validate = Evaluator(method.graph, Protocol("valid", settings.validation_filter, history))

    while not _is_finished(log, settings):
        epoch, started = len(log) + 1, time.perf_counter()
        with progress_bar(f"Epoch {epoch}/{settings.epochs}", visible=progress) as report:
            state, figures = jax.block_until_ready(method.train_epoch(state, epoch, report))
        entry: dict[str, Any] = {"epoch": epoch, **figures, "train_seconds": time.perf_counter() - started}
        require(
            abs(entry["loss"]) < _DIVERGED,
            f"The loss diverged to {entry['loss']:.3g} in epoch {epoch}; {folder.path} keeps the epochs before. "
            f"Train into a new folder with a lower --learning-rate.",
        )
        if _is_validated(epoch, settings):
            started = time.perf_counter()
            with progress_bar("Validating", visible=progress) as report:
                entry["valid"] = validate(method.scorer(state.params), report).metrics
            entry["valid_seconds"] = time.perf_counter() - started
        log.append(entry)
        folder.commit(log, state, best_epoch(log))
        if progress:
            print(_describe(entry), file=sys.stderr)


def _restore(method: Method, folder: RunFolder, epoch: int) -> TrainState:
    like = jax.eval_shape(method.init)
    return TrainState(**{part: folder.restore(epoch, part, tree) for part, tree in like._asdict().items()})


def _is_validated(epoch: int, settings: Settings) -> bool:
    return epoch == settings.epochs or (epoch >= settings.validate_from and epoch % settings.validate_every == 0)


def _is_finished(log: Log, settings: Settings) -> bool:
    since_best = log[best_epoch(log) :] if log else []
    return len(log) >= settings.epochs or sum("valid" in entry for entry in since_best) >= settings.patience


def _describe(entry: Mapping[str, Any]) -> str:
    line = f"epoch {entry['epoch']:>3}  loss {entry['loss']:8.4f}  {entry['train_seconds']:6.1f} s"
    return f"{line}  validation MRR {100 * entry['valid']['mrr']:.2f}" if "valid" in entry else line
