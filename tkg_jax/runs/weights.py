"""Weights that carry over: from a run, or from a user's own loop, to a model on other data."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, PyTree

from tkg_jax._util.errors import TkgError, counted, require, warn_of
from tkg_jax._util.settings import PASSED, Settings
from tkg_jax.completion.models import SCORING_MODELS
from tkg_jax.data.graph import ENTITY_SIDES, Graph
from tkg_jax.forecasting.registry import FORECASTERS
from tkg_jax.runs import remapping
from tkg_jax.runs.checkpoints import named
from tkg_jax.runs.leaks import Seen, find_leak, seen_in
from tkg_jax.runs.manifest import Start
from tkg_jax.runs.run import Run, RunOrPath, newcomers_of, ready_to_answer
from tkg_jax.runs.trainers import TALLIES, trainer_for
from tkg_jax.runs.untrained import ENSEMBLE
from tkg_jax.training.trainer import Trainer

Arrays = dict[str, np.ndarray]
"""Arrays by their dotted paths."""

_WEIGHTS, _SEEN = "params.", "seen."
"""How the names of a `Start`'s arrays begin."""
_LOOP_SETTINGS = frozenset(asdict(Settings()))
_DATA_SETTINGS = frozenset({"ties"})
"""Settings that say how a graph is read. Weights do not bring them to another."""
_NAMES_SHOWN = 3


@dataclass(frozen=True, eq=False)
class Weights:
    """A model's arrays, with its settings, its graph and a record of the facts that they have seen."""

    source: str
    """The name of these weights in messages."""
    model: str
    settings: Settings
    graph: Graph
    counts: Mapping[str, int]
    """How many of the graph's entities, relations and times have rows."""
    arrays: Arrays
    seen: Sequence[Seen]
    is_pretrained: bool
    """Whether they descend from the weights that ship with Tally."""
    lineage: str | None
    """A digest of how they were trained, but for the seeds. None where that is not known."""

    @property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for name in sorted(self.arrays):
            digest.update(np.ascontiguousarray(self.arrays[name]).data)
        return digest.hexdigest()[:16]


Init = RunOrPath | Weights


def weights_of(init: Init) -> Weights:
    """Return the weights of a run's best epoch."""
    if isinstance(init, Weights):
        return init
    require(
        isinstance(init, Run | str) or hasattr(init, "__fspath__"),
        f"init takes a run or its folder, not a {type(init).__name__}. Make a run of your own weights with `save_run`.",
    )
    run = ready_to_answer(init).before_observing()
    require(run.model != ENSEMBLE, f"{run.path} is an ensemble, whose weights fit only its own data. Use a member.")
    graph, settings, earlier = run.graph, run.settings, starting_weights(run)
    own = seen_in(run.trainer.task)
    others = [part for part in earlier.seen if not _is_same(part, own)] if earlier else []
    recipe = run.model, asdict(settings) | {"seed": 0}, graph.fingerprint, earlier and earlier.lineage
    is_known = PASSED not in vars(settings).values() and (earlier is None or earlier.lineage)
    return Weights(
        source=f"{run.path.absolute().name} (epoch {run.best_epoch} on {graph.name})",
        model=run.model,
        settings=settings,
        graph=graph,
        counts=remapping.counts_of(graph),
        arrays=named(jax.device_get(run.params)),
        seen=[own, *others],
        is_pretrained=earlier.is_pretrained if earlier else getattr(settings, "pretrained", False),
        lineage=hashlib.sha256(json.dumps(recipe, default=str).encode()).hexdigest()[:16] if is_known else None,
    )


def _is_same(one: Seen, other: Seen) -> bool:
    return one.fingerprint == other.fingerprint and np.array_equal(one.records, other.records)


def starting_weights(run: Run) -> Weights | None:
    """Return the weights that a run began with, if it was given any."""
    start = run.folder.read_start()
    return None if start is None else weights_in(start, run.trainer)


def weights_in(start: Start, trainer: Trainer) -> Weights:
    account, arrays = start
    return Weights(
        source=account["source"],
        model=trainer.model,
        settings=trainer.settings,
        graph=trainer.graph,
        counts=account["counts"],
        arrays={name.removeprefix(_WEIGHTS): array for name, array in arrays.items() if name.startswith(_WEIGHTS)},
        seen=[Seen(**part, records=arrays[f"{_SEEN}{number}"]) for number, part in enumerate(account["seen"])],
        is_pretrained=account["pretrained"],
        lineage=account["lineage"],
    )


def own_weights(params: PyTree, trainer: Trainer) -> Weights:
    """Make weights of a tree like a run's `params`, or of one network's variables, which every sub-network gets."""
    given, wanted = named(jax.device_get(params)), named(trainer.shapes().params)
    is_one_network = not given.keys() & wanted.keys()
    has_sides = any(name.partition(".")[0] in ENTITY_SIDES for name in wanted)
    axes = remapping.axes_of(trainer) if is_one_network and has_sides else {}
    arrays, unused = {}, set(given)
    for name, like in wanted.items():
        part, _, inner = name.partition(".")
        own_name = inner if is_one_network and inner in given else name
        require(
            own_name in given,
            f"The weights lack {name}, of shape {list(like.shape)}. They have {_listed(given)}. "
            f"Give the variables as the model's `init` returns them, with the settings that they were made with.",
        )
        array = np.asarray(given[own_name], like.dtype)
        require(np.isfinite(array).all(), f"The weights hold numbers that are not finite, in {own_name}.")
        for number, kind, _ in axes.get(name, ()):
            # A network for both sides asks for subjects by the inverse relations.
            if kind == "relations" and part in ENTITY_SIDES and array.shape[number:][:1] == (2 * like.shape[number],):
                array = np.split(array, 2, number)[ENTITY_SIDES.index(part)]
        arrays[name] = array
        unused.discard(own_name)
    require(not unused, f"{trainer.model} has no place for {_listed(unused)}. Give the settings that made the weights.")
    graph, settings = trainer.graph, trainer.settings
    seen = [seen_in(trainer.task)]
    is_pretrained = getattr(settings, "pretrained", False)
    counts = remapping.counts_of(graph)
    return Weights("your own loop", trainer.model, settings, graph, counts, arrays, seen, is_pretrained, None)


def inherited_settings(weights: Weights) -> dict[str, Any]:
    """Return the model's settings that were changed for these weights. The rest take the new data's defaults."""
    defaults = vars(trainer_for(weights.model).choose_settings(weights.model, weights.graph, {}))
    not_inherited = _LOOP_SETTINGS | _DATA_SETTINGS
    of_model = {name: value for name, value in vars(weights.settings).items() if name not in not_inherited}
    return {name: value for name, value in of_model.items() if value != defaults[name] and value != PASSED}


def settings_for_scoring(weights: Weights, graph: Graph) -> Settings:
    """Return the weights' settings, with the graph's own defaults for those that say how it is read."""
    settings = weights.settings.updated(train_on="train")
    if weights.model not in TALLIES or graph.facts_fingerprint == weights.graph.facts_fingerprint:
        return settings
    defaults = TALLIES[weights.model].choose_settings(weights.model, graph, {})
    return settings.updated(**{name: getattr(defaults, name) for name in _DATA_SETTINGS})


def with_features_of(weights: Weights, graph: Graph) -> Graph:
    """Give the graph the weights' tables of features where it has none, and check its own against them."""
    for part in "entity_features", "relation_features":
        old, new = getattr(weights.graph, part), getattr(graph, part)
        if old and not new:
            graph = replace(graph, **{part: old})
        elif old:
            what = f"{part.replace('_', ' ')} of {graph.name}"
            require(
                old.width == new.width,
                f"The {what} have width {new.width}, and the weights of {weights.source} expect {old.width}. "
                f"Leave them out, to use the run's.",
            )
            shared = [name for name, row in zip(new.names, old.positions(new.names), strict=True) if row >= 0]
            if changed := int((~np.isclose(old.rows(shared), new.rows(shared), atol=1e-5)).any(axis=1).sum()):
                warn_of([f"The {what} differ from those that the weights learned on, for {counted(changed, 'name')}."])
    return graph


def require_no_leak(weights: Weights, trainer: Trainer, held_out: Sequence[str], allow: bool) -> str | None:
    """Refuse weights that have seen what the data holds out. If that is allowed, return its description."""
    leak = find_leak(weights.seen, trainer.graph, held_out)
    if not leak and held_out and weights.is_pretrained and not _may_be_pretrained(trainer):
        leak = f"descend from the pretrained ones, which may have seen the held-out events of {trainer.graph.name}"
    require(
        allow or not leak,
        f"The weights of {weights.source} {leak}. Use weights that have not, or add --allow-overlap to accept "
        f"scores that may be too high.",
    )
    return leak


def _may_be_pretrained(trainer: Trainer) -> bool:
    """Tell whether both the user's settings and the defaults for this data allow pretrained weights."""
    defaults = trainer.choose_settings(trainer.model, trainer.graph, {})
    return all(getattr(settings, "pretrained", True) for settings in (trainer.settings, defaults))


class Carried(NamedTuple):
    arrays: Arrays
    """Every array of the new model."""
    is_newcomer: dict[str, Bool[np.ndarray, " ids"]]
    """Whether each id lacked a row in the weights, for each kind of id that has rows."""

    @property
    def taken(self) -> dict[str, tuple[int, int]]:
        """The number of ids that had rows and the number of all ids, for each kind."""
        return {kind: (int(np.sum(~is_new)), len(is_new)) for kind, is_new in self.is_newcomer.items()}


def carry_over(weights: Weights, trainer: Trainer, fresh: Arrays | None = None) -> Carried:
    """Remap weights to another graph. New rows are those of `fresh`, or else those that `observe` would give."""
    wanted, axes = named(trainer.shapes().params), remapping.axes_of(trainer)
    kinds = {axis.kind for of_array in axes.values() for axis in of_array}
    matches = remapping.match(weights.graph, weights.counts, trainer.graph, times="times" in kinds)
    for name in wanted.keys() & weights.arrays.keys() if fresh else wanted:
        _require_fit(name, remapping.old_shape(name, wanted[name].shape, axes[name], matches), weights, trainer)
    arrays = dict(fresh or {})
    for name, old in _at_new_origin(weights, trainer.graph).items():
        if name in wanted:
            arrays[name] = remapping.reordered(old, axes[name], matches, newcomers_of(trainer, name))
        if name in wanted and fresh:
            is_known = remapping.reordered(np.ones(old.shape, bool), axes[name], matches, "constant")
            arrays[name] = np.where(is_known, arrays[name], fresh[name])
    if move := getattr(FORECASTERS.get(weights.model), "with_other_names", None):
        old_names = weights.graph.entities[: weights.counts["entities"]]
        arrays |= move(weights.arrays, arrays, old_names, trainer.graph.entities)
    return Carried(arrays, {kind: ids < 0 for kind, (ids, _) in matches.items() if kind in kinds})


def _require_fit(name: str, expected: tuple[int, ...], weights: Weights, trainer: Trainer) -> None:
    found = weights.arrays[name].shape if name in weights.arrays else None
    if found == expected:
        return
    old, new = vars(weights.settings), vars(trainer.settings)
    others = ", ".join(f"{key}={old[key]}" for key in old if key not in _LOOP_SETTINGS and old[key] != new[key])
    remedy = f"They were made with {others}." if others else "Check the settings, such as dim, and the data."
    raise TkgError(
        f"The weights of {weights.source} do not fit: {name} should have shape {list(expected)}, and "
        f"{'is missing' if found is None else f'has {list(found)}'}. {remedy}"
    )


def _at_new_origin(weights: Weights, graph: Graph) -> Arrays:
    """Return the arrays for a graph that begins at another time. They change if the model reads absolute time steps."""
    model = FORECASTERS.get(weights.model) or SCORING_MODELS.get(weights.model)
    if move := getattr(model, "with_later_origin", None):
        periods, years = remapping.origin_shift(weights.graph, graph)
        return weights.arrays | move(weights.arrays, weights.settings, periods=periods, years=years)
    return weights.arrays


def as_params(arrays: Arrays, like: PyTree) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in named(like)])


def start_from(weights: Weights, trainer: Trainer, *, allow_overlap: bool) -> Start:
    """Check and remap starting weights, and return all that a new run keeps of them."""
    held_out = ("valid", "test") if trainer.settings.train_on == "train" else ()
    overlap = require_no_leak(weights, trainer, held_out, allow_overlap)
    carried = carry_over(weights, trainer, named(jax.device_get(trainer.init().params)))
    arrays = carried.arrays
    account = {
        "source": weights.source,
        "digest": weights.digest,
        "lineage": weights.lineage,
        "taken": carried.taken,
        "fresh": sorted(arrays.keys() - weights.arrays.keys()),
        "unused": sorted(weights.arrays.keys() - arrays.keys()),
        "overlap": overlap,
        "counts": remapping.counts_of(trainer.graph),
        "pretrained": weights.is_pretrained,
        "seen": [dict(data=part.data, fingerprint=part.fingerprint, has_dates=part.has_dates) for part in weights.seen],
    }
    records = {f"{_SEEN}{number}": part.records for number, part in enumerate(weights.seen)}
    return Start(account, {_WEIGHTS + name: array for name, array in arrays.items()} | records)


def describe_taken(taken: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{known:,} of {count:,} {kind}" for kind, (known, count) in taken.items())


def describe_start(account: Mapping[str, Any]) -> str:
    """Say in a line what was taken from the starting weights."""
    taken, line = account["taken"], f"Starting from the weights of {account['source']}"
    line += f", with rows for {describe_taken(taken)}." if taken else ", of which none belongs to a name."
    if any(known < count for known, count in taken.values()):
        line += " The other rows start afresh."
    for key, label in ("fresh", "New arrays"), ("unused", "Left behind"):
        if account[key]:
            line += f" {label}: {_listed(account[key])}."
    return line


def _listed(names: Sequence[str] | set[str] | Arrays) -> str:
    more = len(names) - _NAMES_SHOWN
    return (", ".join(sorted(names)[:_NAMES_SHOWN]) or "no arrays") + f" and {more} more" * (more > 0)
