"""What happens before the first epoch: finding the method, and refusing what cannot work."""

from collections.abc import Mapping
from typing import Any

import jax

from tkg_jax.data.graph import Graph
from tkg_jax.data.loading import Data, load_with_defaults
from tkg_jax.errors import TkgError, require
from tkg_jax.evaluation.protocol import require_chronological
from tkg_jax.settings import frozen
from tkg_jax.training import devices
from tkg_jax.training.method import Method
from tkg_jax.training.methods import DEFAULT_FORECASTER, method_for
from tkg_jax.training.run_folder import RunFolder

_MAY_CHANGE_ON_RESUME = "epochs", "patience"


def new_method(model: str | None, data: Data | None, reading: Mapping[str, Any], changes: Mapping[str, Any]) -> Method:
    model = model or DEFAULT_FORECASTER
    in_time = method_for(model).forecasts or reading.keys() & {"valid_from", "test_from"}
    method = _method(model, _load(data, reading, {"split": "time" if in_time else "random"}), changes)
    method.warn_of_unread(changes)
    return method


def resumed_method(
    folder: RunFolder, model: str | None, data: Data | None, reading: Mapping[str, Any], changes: Mapping[str, Any]
) -> Method:
    saved, remedy = folder.read_manifest(), "or train into a new folder"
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
    if folder.is_started:
        graph = folder.read_graph(saved)
    method = _method(saved.model, graph, saved.settings | dict(changes))
    for name, before in saved.settings.items():
        require(
            name in _MAY_CHANGE_ON_RESUME or getattr(method.settings, name) == frozen(before),
            f"The run has {name} = {before}, and resuming cannot change it. Leave it out, {remedy}.",
        )
    return method


def require_memory(method: Method) -> None:
    """A floor: the weights, their gradients and the optimizer's state, and then a batch's largest arrays."""
    state, graph, available = jax.eval_shape(method.init), method.graph, devices.memory_bytes()
    needed = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves((state, state.params)))
    require(
        needed < available,
        f"For {len(graph.entities):,} entities, {len(graph.relations):,} relations and {graph.num_times:,} times, "
        f"{method.model} needs over {needed / 1e9:.1f} GB, and the device has {available / 1e9:.1f} GB. "
        f"Lower --dim, or use a longer --period or fewer relations.",
    )
    batch, remedy = method.batch_bytes()
    require(
        needed + batch < available,
        f"A step of {method.model} needs about {(needed + batch) / 1e9:.1f} GB, "
        f"and the device has {available / 1e9:.1f} GB. {remedy}",
    )


def _load(data: Data | None, reading: Mapping[str, Any], defaults: Mapping[str, Any]) -> Graph:
    if data is None:
        raise TkgError("No data was given, and there is no run to resume. Name a file, a folder or a benchmark.")
    return load_with_defaults(data, reading, defaults)


def _method(model: str, graph: Graph, changes: Mapping[str, Any]) -> Method:
    method = method_for(model)
    if method.forecasts:
        require_chronological(graph)
    return method(model, graph, method.choose_settings(model, graph, changes))
