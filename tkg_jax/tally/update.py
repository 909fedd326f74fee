"""Tally's settings, and its updates on all devices."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Annotated, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree

from tkg_jax._util.compiler import jit, pmap
from tkg_jax._util.progress import Report
from tkg_jax._util.settings import Count, CountOrZero, Positive, Range, Settings, Weight
from tkg_jax.tally import evidence as e
from tkg_jax.tally.evidence import TallyBatch
from tkg_jax.tally.network import tally_step
from tkg_jax.training import devices
from tkg_jax.training.optimizers import MAX_NORM, Optimizer, Schedule, muon_and_adam
from tkg_jax.training.step import Pace, TrainState, descend, total

_QUERIES_IN_CACHE = 8
"""A CPU takes a gradient about twice as fast in parts of this size."""


@dataclass(frozen=True, kw_only=True)
class TallySettings(Settings):
    """The same for both tasks."""

    epochs: CountOrZero = 2
    """With 0, the run keeps the weights that it starts from."""
    steps_per_epoch: Count = 300
    """Or as many as one pass over the training facts takes, in both directions, if that is fewer."""
    batch_size: Count = 256
    """Queries per step, over all devices."""
    learning_rate: Positive = 0.002
    weight_decay: Weight = 0.05
    leniency: Annotated[float, Range(0.01, 0.9)] = 0.15
    """See `tally_step`."""
    optimizer: Optimizer = "own"
    schedule: Schedule = "cosine"
    pretrained: bool = True
    """Start from the weights that ship with the package, and not from random ones."""
    validation_facts: Count = 10_000
    """Training validates on a fixed sample of at most so many facts."""
    predict_relations: bool = False
    """In completion: `evaluate` also ranks each fact's relation."""
    ties: e.Ties = "names"
    """Facts of one time are ordered by a hash of their names, or of their ids: a benchmark's ids never move."""
    without: Literal["nothing", e.Kind, "counts"] = "nothing"
    """A kind of evidence to leave out, for ablations."""

    traced: ClassVar = "learning_rate", "weight_decay", "leniency"


def initial_state(params: PyTree, settings: TallySettings) -> TrainState:
    return _initial_state(params, Pace(1, settings.rates()), settings.for_compiling())


@partial(jit, static_argnames="settings")
def _initial_state(params: PyTree, pace: Pace, settings: TallySettings) -> TrainState:
    return TrainState(params, _optimizer(settings, pace).init(params))


def train_on(
    batches: Iterable[TallyBatch], state: TrainState, settings: TallySettings, all_steps: int, report: Report
) -> tuple[TrainState, float]:
    """A step on each batch, on all devices, consuming the state. Returns the last state and the mean loss.

    `all_steps` is the length of the whole training. `report` gets the number of steps taken.
    """
    update = _on_all_devices(settings.for_compiling())
    placed, pace = devices.replicate((state, Pace(np.int32(all_steps), settings.rates())))
    losses: list[Array] = []
    for batch in batches:
        shares = devices.place([rows.reshape(jax.device_count(), -1, *rows.shape[1:]) for rows in batch])
        placed, loss = update(placed, *shares, pace)
        # Stay one step ahead of the device, so that it is never idle and batches do not pile up.
        jax.block_until_ready(losses[-1:])
        losses.append(loss)
        report(len(losses))
    return devices.first_replica(placed), float(np.mean([loss.addressable_data(0) for loss in losses]))


def update_on_one_device(state: TrainState, batch: TallyBatch, settings: TallySettings) -> TrainState:
    """Take one step at a constant rate, on a batch of any size."""
    pace = Pace(1, settings.rates())
    state, _ = _on_one_device(state, *batch, pace, settings=settings.for_compiling(), axis_name=None)
    return state


@lru_cache(maxsize=8)
def _on_all_devices(settings: TallySettings) -> Any:
    return pmap(partial(_update, settings=settings, axis_name=devices.AXIS), devices.AXIS)


def _update(
    state: TrainState,
    evidence: Array | np.ndarray,
    labels: Array | np.ndarray,
    pace: Pace,
    *,
    settings: TallySettings,
    axis_name: str | None,
) -> tuple[TrainState, Float[Array, ""]]:
    size = math.gcd(len(labels), _QUERIES_IN_CACHE) if jax.default_backend() == "cpu" else len(labels)
    share = size / len(labels) / total(1, axis_name)

    @jax.value_and_grad
    def loss_and_gradient(params: PyTree, part: tuple[Array, Array]) -> Float[Array, ""]:
        return share * tally_step(params, *part, pace.rates["leniency"]).loss

    def add(summed: PyTree, part: tuple[Array, Array]) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, summed, loss_and_gradient(state.params, part)), None

    parts = jax.tree.map(lambda rows: rows.reshape(-1, size, *rows.shape[1:]), (evidence, labels))
    summed, _ = jax.lax.scan(add, (jnp.zeros(()), jax.tree.map(jnp.zeros_like, state.params)), parts)
    loss, gradients = total(summed, axis_name)
    return descend(_optimizer(settings, pace), state, gradients), loss


_on_one_device = jit(_update, static_argnames=("settings", "axis_name"))


def _optimizer(settings: TallySettings, pace: Pace) -> optax.GradientTransformation:
    rate = settings.schedule(pace.rates["learning_rate"], pace.all_steps)
    if settings.optimizer != "own":
        return settings.optimizer(rate)
    return optax.chain(optax.clip_by_global_norm(MAX_NORM), muon_and_adam(rate, pace.rates.get("weight_decay", 0)))
