"""Refusing a model that cannot fit, with the setting to blame."""

import math
from collections.abc import Mapping

import jax

from tkg_jax._util.errors import TkgError
from tkg_jax._util.sharding import is_table
from tkg_jax.training import devices
from tkg_jax.training.trainer import Trainer

_STATE_SHARE = 0.5
"""A remedy leaves the rest of the memory to the batches."""
_WAVE_SHARE = 0.6
"""A wave leaves the rest of the memory to the data, to validation, and to what the estimates miss."""
_NARROWEST = 8


def require_memory(trainer: Trainer, fixed: str = "") -> None:
    """Refuse a model whose state or batch does not fit. The message ends with `fixed`: what resuming cannot change."""
    state, available = state_bytes(trainer), devices.memory_bytes()
    if state >= available:
        widths = _widths_that_fit(trainer, _STATE_SHARE * available)
        flags = " ".join(f"--dim {size}" if name == "dim" else f"--set {name}={size}" for name, size in widths.items())
        remedy = f"Use {flags}, or" if flags else "Use"
        raise TkgError(
            f"{shortage(trainer, state)}{_devices_needed(trainer)} {remedy} a longer --period or less data.{fixed}"
        )
    batch, remedy = trainer.batch_bytes()
    if state + batch >= available:
        raise TkgError(
            f"A step of {trainer.model} needs about {_gigabytes(state + batch)}, "
            f"and the device has {_gigabytes(available)}.{_devices_needed(trainer)} {remedy}{fixed}"
        )


def runs_that_fit(trainer: Trainer) -> int:
    """Estimate how many runs one device can train together. Under `vmap` each has its state once more, in a stack."""
    return max(int(_WAVE_SHARE * devices.memory_bytes() / (2 * state_bytes(trainer) + trainer.batch_bytes()[0])), 1)


def state_bytes(trainer: Trainer) -> int:
    """Return the least that one device holds: the state, its copy that waits to be saved, and the gradients."""
    per_entity, others = _state_bytes_by_kind(trainer)
    return per_entity * math.ceil(len(trainer.graph.entities) / len(trainer.table_devices)) + others


def _state_bytes_by_kind(trainer: Trainer) -> tuple[int, int]:
    """Return the bytes of one entity's rows, and those of all arrays that are no table of entities."""
    state, entities = trainer.shapes(), len(trainer.graph.entities)
    leaves = jax.tree.leaves((state, state, state.params))
    tables = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves if is_table(leaf, entities))
    return tables // entities, sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) - tables


def _devices_needed(trainer: Trainer) -> str:
    """Say how many devices would do, if more would help. Each entity costs its rows, and its scores in a batch."""
    if not trainer.shards_entities:
        return ""
    (per_entity, others), entities = _state_bytes_by_kind(trainer), len(trainer.graph.entities)
    per_entity += math.ceil(trainer.batch_bytes()[0] * devices.count() / entities)
    each_holds = (devices.memory_bytes() - others - 1) // per_entity
    return f" Sharded by entity, it needs {math.ceil(entities / each_holds):,} such devices." if each_holds > 0 else ""


def shortage(trainer: Trainer, needed: int) -> str:
    graph = trainer.graph
    return (
        f"For {len(graph.entities):,} entities, {len(graph.relations):,} relations and {graph.num_times:,} times, "
        f"{trainer.model} needs over {_gigabytes(needed)}, and the device has {_gigabytes(devices.memory_bytes())}."
    )


def _widths_that_fit(trainer: Trainer, budget: float) -> dict[str, int]:
    """Narrow whichever width costs most, until the state fits. Empty if no widths will do."""
    widths = {name: size for name, size in vars(trainer.settings).items() if name.endswith("dim")}
    changes: dict[str, int] = {}
    needed = _bytes_with(trainer, changes)
    while needed > budget:
        halved = {
            name: _bytes_with(trainer, changes | {name: size // 2})
            for name, size in widths.items()
            if size > _NARROWEST
        }
        name = min(halved, key=halved.__getitem__, default=None)
        if name is None or halved[name] >= needed:
            return {}
        # A power of two also suits the models that divide their width into parts.
        in_proportion = max(int(widths[name] * budget / needed), _NARROWEST)
        changes[name] = widths[name] = 1 << (in_proportion.bit_length() - 1)
        needed = _bytes_with(trainer, changes)
    return changes


def _bytes_with(trainer: Trainer, changes: Mapping[str, int]) -> float:
    try:
        return state_bytes(type(trainer)(trainer.model, trainer.graph, trainer.settings.updated(**changes)))
    except TkgError:  # The model takes no such width.
        return float("inf")


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.{1 if size >= 1e9 else 3}f} GB"
