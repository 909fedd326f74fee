"""Reading runs of earlier formats, which no other module knows.

Today's format is 3. Releases 0.1.0 and 0.2.0 wrote format 1, and release 0.3.0 wrote format 2.

Each file is migrated in memory, on its own, whenever it is read. Writing to a run replaces only some of its files, so
a manifest of today may stand beside facts and checkpoints of format 1. However a write ends, the run therefore opens.
"""

import dataclasses
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np

from tkg_jax._util.plugins import load_installed
from tkg_jax.completion.models import SCORING_MODELS
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.data.graph import OBJECT, RELATION, SPLITS, SUBJECT, TIME, Graph
from tkg_jax.data.undo import Arrays, arrays_of
from tkg_jax.forecasting.echo.network import PROFILE_WEIGHT
from tkg_jax.runs import checkpoints
from tkg_jax.runs.manifest import Manifest

# The settings that 0.1.0 lacked, with the values that give its behaviour.
_MISSING_IN_ALL = dict(validation_exclude_self=False, train_on="train")
_MISSING_IN_SCORING_MODELS = dict(
    bounds="",
    relaxation="all",
    generator_optimizer="same",
    schedule="constant",
    lipschitz=0.0,
    standardise=False,
    generator_candidates=0,
)
_MISSING_IN_FORECASTERS = dict(optimizer="own", schedule="constant")
_MISSING_IN_MODEL: dict[str, dict[str, Any]] = {
    "cygnet": _MISSING_IN_FORECASTERS | dict(dense_history=False),
    "echo": _MISSING_IN_FORECASTERS | dict(edges_per_entity=0, candidates=0, hops=1, entity_dropout=0.0, leniency=0.0),
    "tero": dict(trains_inverse=False),
    **{model: dict(relative_years=False) for model in ("de-transe", "de-distmult", "de-simple")},
}
_ECHO_SWITCHES = {"own_logit", "reads_rivals", "muon", "latest_last", "later_names"}
"""Settings of 0.2.0, for Echo and its subclasses. Each part that they could leave out is now always there."""

_RENAMED = {
    r"\bdescribe\.stranger\b": "describe.unseen",
    r"\bcopy_mode\.rivals\b": "copy_mode.partners",
    # Echo's AdamW, which now trains only what Muon does not.
    r"^1\.0\.(?=count|mu|nu)": "1.0.inner_states.adam.inner_state.",
    # AMSGrad's state.
    r"\bstep$": "count",
    r"\bmean(?=\.)": "mu",
    r"\bsquare(?=\.)": "nu",
    r"\bpeak(?=\.)": "nu_max",
}
_UNSEEN, _READ_PARTNER = "params.describe.unseen.rows", "params.read_partner.kernel"
_NEARLY_ALL = 0.95


def migrate_manifest(version: int, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a manifest of any format, as a `Manifest` takes them. That refuses any that are damaged."""
    if version == 1:
        fields = {"version": "0.1.0", "plugins": []} | fields
        if isinstance(fields.get("graph"), dict):
            fields["graph"] = fields["graph"] | {"kinds": []}
    model, settings = fields.get("model"), fields.get("settings")
    if not isinstance(model, str) or not isinstance(settings, dict):
        return fields
    settings = _settings_of_format_2(model, settings) if version == 1 else settings
    return fields | {"settings": _with_later_settings(model, settings)}


def _settings_of_format_2(model: str, saved: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a manifest of format 1 as format 2 has them."""
    missing = _MISSING_IN_ALL | _MISSING_IN_MODEL.get(model, {})
    if saved.keys() >= _ECHO_SWITCHES:
        gone = _ECHO_SWITCHES if saved["partner_dim"] else {*_ECHO_SWITCHES, "partner_dim"}
        saved = {name: value for name, value in saved.items() if name not in gone}
    load_installed()
    if model in SCORING_MODELS:
        # In 0.1.0, one value served a user's model's field and the trainer's setting of the same name.
        shared = _field_names(SCORING_MODELS[model]) & _field_names(CompletionSettings) & saved.keys()
        missing |= _MISSING_IN_SCORING_MODELS | {f"model_{name}": saved[name] for name in shared}
    return missing | saved


def _with_later_settings(model: str, saved: dict[str, Any]) -> dict[str, Any]:
    """Add the settings that releases up to 0.3.0 lacked, with the values that give their scores."""
    later: dict[str, Any] = {}
    if model in ("tally", "tally-completion"):
        later |= {"ties": "ids", "columns": "none", "shortest_scale": 0.5, "longest_scale": 2048.0}
    if "critic_steps" in saved:  # A scoring model.
        later |= {"generator": "linear"}
    if "edges_per_entity" in saved and "copy_dim" in saved:  # Echo, or a subclass.
        later |= {"qualifier": "first"}
    return saved | {name: value for name, value in later.items() if name not in saved}


def _field_names(dataclass: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(dataclass)}


def migrate_facts(manifest: Manifest, arrays: Arrays) -> Arrays:
    """Return the arrays of an earlier facts file. None has the ends of its intervals, or a date observed through."""
    one_fact = np.zeros((1, 4), np.int32)
    defaults = arrays_of(Graph(("",), ("",), one_fact, one_fact, one_fact))
    return defaults | (arrays if "undo" in arrays else _with_undo(manifest, arrays))


def _with_undo(manifest: Manifest, arrays: Arrays) -> Arrays:
    """Complete a facts file without counts and features, whose graph could only grow at its ends.

    It has the numbers of entities, relations, observed facts and open triples before each `observe`. Format 1 kept no
    open intervals, and release 0.1.0 saved neither those numbers nor a digest of the names.
    """
    extents = arrays["undoable"].tolist() if "undoable" in arrays else []
    if len(arrays["observed"]) and all(extent[2] for extent in extents):
        entities = _count_before_observing(len(manifest.graph["entities"]), arrays, [SUBJECT, OBJECT])
        relations = _count_before_observing(len(manifest.graph["relations"]), arrays, [RELATION])
        extents.insert(0, [entities, relations, 0])
    parts = "observed", "open_triples"
    undo: list[Any] = [[*extent[:2], dict(zip(parts, extent[2:], strict=False)), []] for extent in extents]
    return {"names": np.array(manifest.names_digest)} | arrays | {"undo": np.array(json.dumps(undo))}


def _count_before_observing(count: int, arrays: Arrays, columns: list[int]) -> int:
    """Count the ids from before any `observe`. It added the last ones, which only observed facts have."""
    in_splits = np.concatenate([arrays[split][:, columns] for split in SPLITS])
    only_observed = np.setdiff1d(arrays["observed"][:, columns], in_splits)
    return int(np.setdiff1d(np.arange(count), only_observed).max()) + 1


def is_run_of(manifest: Manifest, graph: Graph) -> bool:
    """Tell whether a run began with this graph, or has it now. Earlier fingerprints are those of the facts alone."""
    has_features = graph.entity_features or graph.relation_features
    fingerprints = {graph.fingerprint} if has_features else {graph.fingerprint, graph.facts_fingerprint}
    return bool(fingerprints & {manifest.source, manifest.fingerprint})


def migrate_fits(fields: dict[str, Any], fits: np.ndarray, graph: Graph, features: int) -> np.ndarray | None:
    """Return the fits of a `chances.json` for today's features, or None if they no longer hold.

    Those of format 1 count periods, not snapshots, and so hold only if nearly all of validation's periods have facts.
    """
    times = np.unique(graph.valid[:, TIME])
    if fields.get("format", 1) == 1 and len(times) < _NEARLY_ALL * (times[-1] - graph.train[:, TIME].max()):
        return None
    # Features that a fit does not know have the weight 0. The last weight is the intercept.
    return np.insert(fits, [-1] * (features + 1 - fits.shape[-1]), 0, axis=-1)


def load_checkpoint(path: Path, wanted: dict[str, jax.ShapeDtypeStruct], manifest: Callable[[], Manifest]) -> Arrays:
    """Return the arrays of a checkpoint of any format. Format 1 saved no number, and format 2 has today's arrays."""
    arrays = _load_slices(path) if (path / "slice-0").exists() else _load_listed_or_not(path)
    is_format_1 = arrays.pop("format", 1) < 2
    return migrate_arrays(manifest(), path.name, arrays, wanted) if is_format_1 else arrays


def _load_slices(path: Path) -> Arrays:
    """Join the tables of a sharded run of format 2, which has a NumPy archive for each device but the first."""
    arrays, later_rows = _load_listed_or_not(path / "slice-0"), []
    for number in range(1, arrays.pop("slices")):
        with (path / f"slice-{number}.npz").open("rb") as file, np.load(file) as rows:
            later_rows.append(dict(rows))
    for name in list(later_rows[0]) if later_rows else ():
        arrays[name] = np.concatenate([arrays[name], *(rows.pop(name) for rows in later_rows)])
    return arrays


def _load_listed_or_not(path: Path) -> Arrays:
    """Load a checkpoint, or a mended copy of one that a release up to 0.3.0 saved under a path with `[`.

    There Orbax wrote all the arrays, but then did not find them to list them at the checkpoint's top.
    """
    if (path / "manifest.ocdbt").exists():
        return checkpoints.load(path)
    with TemporaryDirectory(prefix="tkg-jax-") as scratch:
        copy = shutil.copytree(path, Path(scratch) / "checkpoint")
        shutil.copytree(path / "ocdbt.process_0", copy, dirs_exist_ok=True)
        return checkpoints.load(copy)


def migrate_arrays(manifest: Manifest, part: str, arrays: Arrays, wanted: dict[str, jax.ShapeDtypeStruct]) -> Arrays:
    """Return the arrays of a checkpoint of format 1, under today's names.

    Args:
        manifest: the run's, with today's settings.
        part: `params` or `optimizer`.
        arrays: as they were saved, by their dotted paths.
        wanted: today's arrays. They also have rows for entities and relations that were observed since, which the
            caller adds.
    """
    arrays = {name if name in wanted else _renamed(name, wanted): array for name, array in arrays.items()}
    if not any(name.endswith("params.ask.relation.rows") for name in wanted):
        return arrays
    padded = _padded_echo(arrays, wanted)
    return padded | _new_echo_weights(arrays, wanted, manifest.settings["seed"]) if part == "params" else padded


def _renamed(name: str, wanted: dict[str, jax.ShapeDtypeStruct]) -> str:
    """Return today's name for an array's path, if it has one."""
    spellings = [name]
    for old, new in _RENAMED.items():
        spellings += [re.sub(old, new, spelling, count=1) for spelling in spellings if re.search(old, spelling)]
    return next((spelling for spelling in spellings if spelling in wanted), name)


def _padded_echo(arrays: Arrays, wanted: dict[str, jax.ShapeDtypeStruct]) -> Arrays:
    """Add zeros for what an Echo lacked, which leave its scores as they were. Muon's momentum starts at zero too."""
    padded = {name: arrays.get(name, np.zeros(like.shape, like.dtype)) for name, like in wanted.items()}
    for name in padded:
        if name.endswith("params.copy_mode.Dense_0.kernel"):  # The partner's vector and popularity are its last inputs.
            padded[name] = np.pad(padded[name], [(0, wanted[name].shape[0] - len(padded[name])), (0, 0)])
    return padded


def _new_echo_weights(arrays: Arrays, wanted: dict[str, jax.ShapeDtypeStruct], seed: int) -> Arrays:
    """Return the weights that an Echo lacked and that must not start at zero."""
    new = {}
    if _READ_PARTNER in wanted.keys() - arrays.keys():
        # It feeds weights of zero. If it were zero too, neither would ever get a gradient.
        new[_READ_PARTNER] = jax.nn.initializers.lecun_normal()(jax.random.key(seed), wanted[_READ_PARTNER].shape)
    if _UNSEEN not in arrays:
        # The vector that an entity had without facts, and without the words of its name.
        profile = jax.nn.gelu(arrays["params.describe.Dense_0.bias"])
        new[_UNSEEN] = PROFILE_WEIGHT * profile[None] @ arrays["params.describe.Dense_1.kernel"]
    return jax.device_get(new)
