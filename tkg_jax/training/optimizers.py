"""The optimizers and schedules that settings can name, and the weights that an optimizer keeps for evaluation."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Annotated, Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from tkg_jax._util.compiler import jit
from tkg_jax._util.errors import require
from tkg_jax._util.settings import PASSED, Parts
from tkg_jax.training.step import TrainState

Rate: TypeAlias = float | optax.Schedule
MakeSchedule = Callable[[float, Int[ArrayLike, ""]], Rate]

MAX_NORM = 1.0
"""The models that clip their gradient clip it to this norm."""
_STATISTICS = (jax.tree_util.DictKey("batch_stats"),)
_MOMENTUM = 0.9
_MUON_STEP = 0.6
"""The root mean square of a layer's step, over the learning rate."""
_NARROWEST = 10
"""A layer with fewer inputs or outputs has too few directions to gain from Muon."""
_TILE = 32
"""Layers are stacked if their shorter sides round up to the same multiple of this."""
_WARM_UP_STEPS = 50
_WARM_UP_PARTS = 10
"""A short training warms up for the first of this many parts."""


def adagrad(learning_rate: Rate) -> optax.GradientTransformation:
    """PyTorch's Adagrad. Optax's own starts the accumulator at 0.1, which all but stops the first steps.

    Args:
        learning_rate: a number or a schedule. It acts in a step that is passed this optimizer.
    """
    return optax.adagrad(learning_rate, initial_accumulator_value=0, eps=1e-20)


def amsgrad(
    learning_rate: Rate, *, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8
) -> optax.GradientTransformation:
    """PyTorch's AMSGrad, which corrects the bias after taking the maximum.

    `optax.amsgrad` corrects it before, which makes its later steps several times shorter than PyTorch's.

    Args:
        learning_rate: a number, or a schedule.
        b1: the decay of the gradient's running mean.
        b2: the decay of its running square.
        eps: added to the root of that square, against a division by zero.
    """
    uncorrected = partial(optax.scale_by_amsgrad, b1, b2, bias_correction_mu=False, bias_correction_nu=False)

    def update(gradients: PyTree, state: optax.ScaleByAmsgradState, params: PyTree = None) -> tuple[PyTree, PyTree]:
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        of_mean, of_root = 1 - b1 ** (state.count + 1), jnp.sqrt(1 - b2 ** (state.count + 1))
        moves, state = uncorrected(eps=eps * of_root).update(gradients, state)
        return optax.tree.scale(-rate * of_root / of_mean, moves), state

    return optax.GradientTransformation(uncorrected().init, update)


def muon_and_adam(learning_rate: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024) for the linear layers, and Adam for the rest. Both decay the weights as AdamW does."""
    muon = optax.chain(optax.trace(_MOMENTUM, nesterov=True), optax.stateless(_orthogonalised))
    return optax.chain(
        optax.multi_transform({"muon": muon, "adam": optax.scale_by_adam()}, _optimizer_of_each),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )


def _orthogonalised(momenta: PyTree, _: PyTree) -> PyTree:
    """Return each matrix with its singular values about equal.

    Layers of a like size go through as one stack, which spares compiling, and an accelerator hundreds of launches.
    Padding with zeros leaves the result as it is.
    """
    muon = optax.contrib.scale_by_muon(beta=0, nesterov=False)  # Without momentum, it has no state worth keeping.
    layers, tree = jax.tree.flatten(momenta)
    stacks: defaultdict[int, dict[int, Array]] = defaultdict(dict)
    for number, layer in enumerate(layers):
        stacks[math.ceil(min(layer.shape) / _TILE)][number] = layer if len(layer) == min(layer.shape) else layer.T
    for stack in stacks.values():
        zeros = jnp.zeros(np.max([wide.shape for wide in stack.values()], axis=0))
        padded = jnp.stack([jax.lax.dynamic_update_slice(zeros, wide, (0, 0)) for wide in stack.values()])
        moves, _ = jax.vmap(muon.update, (0, None))(padded, muon.init(zeros))
        for (number, wide), move in zip(stack.items(), moves, strict=True):
            rows, columns = wide.shape
            move = _MUON_STEP * math.sqrt(columns) * move[:rows, :columns]
            layers[number] = move if wide is layers[number] else move.T
    return jax.tree.unflatten(tree, layers)


def _optimizer_of_each(params: PyTree) -> PyTree:
    def choose(path: jax.tree_util.KeyPath, leaf: Array) -> str:
        is_layer = path[-1] == jax.tree_util.DictKey("kernel") and leaf.ndim == 2
        return "muon" if is_layer and min(leaf.shape) >= _NARROWEST else "adam"

    return jax.tree.map_with_path(choose, params)


class WeightAverage(NamedTuple):
    """The state of `average_weights`."""

    steps: Int[Array, ""]
    average: PyTree


def average_weights(decay: float = 0.999) -> optax.GradientTransformation:
    """Keep a moving average of the weights, which a run validates and saves. Put it last in an `optax.chain`.

    It changes no update. `optax.ema` is something else: it averages the updates.

    Args:
        decay: the weight of a step in the average, relative to that of the next step. From 0 to below 1.
    """
    require(not isinstance(decay, Real) or 0 <= decay < 1, f"The decay must be from 0 to below 1, not {decay}.")

    def init(params: PyTree) -> WeightAverage:
        return WeightAverage(jnp.zeros((), jnp.int32), jax.tree.map(jnp.copy, params))

    def update(updates: PyTree, state: WeightAverage, params: PyTree) -> tuple[PyTree, WeightAverage]:
        steps = optax.safe_increment(state.steps)
        share = (1 - decay) / (1 - decay**steps)  # The starting weights have no part in the average.
        average = optax.incremental_update(optax.apply_updates(params, updates), state.average, share)
        return updates, WeightAverage(steps, average)

    return optax.GradientTransformation(init, update)


def evaluation_params(state: TrainState) -> PyTree:
    """Return the weights to evaluate: those of a schedule-free optimizer or of `average_weights`, or `state.params`.

    Args:
        state: any state of training, including a run's, which may hold dictionaries by player or by side.
    """
    return _evaluation_params(state) if with_own_weights(state.optimizer) else state.params


@jit
def _evaluation_params(state: TrainState) -> PyTree:
    params, optimizer = state
    if isinstance(optimizer, Mapping) and isinstance(params, Mapping) and optimizer.keys() == params.keys():
        return {name: _evaluation_params(TrainState(params[name], optimizer[name])) for name in params}
    weights = dict(jax.tree.leaves_with_path(params))
    for part in with_own_weights(optimizer):
        # Under `optax.multi_transform`, an optimizer holds only some of the arrays.
        for path, own in jax.tree.leaves_with_path(part.average if isinstance(part, WeightAverage) else part.z):
            if path[:1] == _STATISTICS:  # The step writes these, and not the optimizer.
                continue
            if isinstance(part, WeightAverage):
                weights[path] = own
            else:
                weights[path] = optax.contrib.schedule_free_eval_params(part._replace(z=own), weights[path])
    return jax.tree.unflatten(jax.tree.structure(params), weights.values())


def with_own_weights(optimizer: optax.OptState) -> list[Any]:
    """Return the parts of an optimizer's state that define weights for evaluation."""

    def has_weights(node: PyTree) -> bool:
        return isinstance(node, WeightAverage | optax.contrib.ScheduleFreeState)

    return list(filter(has_weights, jax.tree.leaves(optimizer, is_leaf=has_weights)))


def constant(peak: float, steps: Int[ArrayLike, ""]) -> Rate:
    return peak


def warm_cosine(peak: float, steps: Int[ArrayLike, ""]) -> optax.Schedule:
    """Rise linearly, then fall to zero in half a cosine. Unlike Optax's schedule, it takes a traced length."""
    warm_up = jnp.minimum(_WARM_UP_STEPS, jnp.asarray(steps) // _WARM_UP_PARTS)

    def rate(step: Int[Array, ""]) -> Float[Array, ""]:
        decayed = jnp.minimum((step - warm_up) / (steps - warm_up), 1)
        return peak * jnp.where(step < warm_up, step / jnp.maximum(warm_up, 1), (1 + jnp.cos(jnp.pi * decayed)) / 2)

    return rate


# A run that was trained with objects opens and answers with the stand-ins under `PASSED`.
OPTIMIZERS = Parts(
    "optimizer",
    {"adagrad": adagrad, "adam": optax.adam, "sgd": optax.sgd, PASSED: optax.sgd, "own": None, "same": None},
)
SCHEDULES = Parts("schedule", {"constant": constant, "cosine": warm_cosine, PASSED: constant})

Optimizer = Annotated[Any, OPTIMIZERS]
"""The type of the setting: a name, or a function from a rate to an Optax optimizer."""
Schedule = Annotated[Any, SCHEDULES]
"""The type of the setting: a name, or a `MakeSchedule`."""


def register_optimizer(name: str, make: Callable[[Rate], optax.GradientTransformation]) -> None:
    """Add an optimizer for all models, as a value of the setting `optimizer`.

    Args:
        name: what the setting calls it.
        make: from a learning rate or a schedule to an Optax optimizer, as `optax.lion` is.
    """
    OPTIMIZERS.register(name, make)


def register_schedule(name: str, make: MakeSchedule) -> None:
    """Add a course for the learning rate, as a value of the setting `schedule`.

    Args:
        name: what the setting calls it.
        make: from the setting `learning_rate` and the number of steps in the whole training, to a function from a
            step's number to its rate. Both arguments are traced, so use `jax.numpy` on them.
    """
    SCHEDULES.register(name, make)


def with_objects_as_parts(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a finished Optax optimizer under `optimizer`, and a schedule under `learning_rate`, into settings."""
    changes = dict(changes)
    require_objects_again(changes, changes)
    if isinstance(changes.get("optimizer"), optax.GradientTransformation):
        require(
            not changes.keys() & {"learning_rate", "schedule"},
            "The optimizer holds its own rate. Leave learning_rate and schedule out, or pass a function such as "
            "optax.adam, without calling it.",
        )
        changes["optimizer"] = _Always(changes["optimizer"])
    if callable(changes.get("learning_rate")):
        changes["schedule"] = _Always(changes.pop("learning_rate"))
    return changes


def require_objects_again(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
    """Refuse to resume without the objects that were passed to `train`, which a manifest cannot hold."""
    of_generator = "generator_optimizer", "generator_gradient", "relaxation", "mask"
    for setting in "optimizer", "schedule", "loss", "sampler", "constraint", *of_generator:
        keyword = "learning_rate" if setting == "schedule" and setting not in changes else setting
        given = changes.get(keyword)
        is_object = isinstance(given, optax.GradientTransformation) or (callable(given) and not isinstance(given, str))
        require(
            settings.get(setting) != PASSED or is_object,
            f"The {setting} is an object that was passed to `train`. Pass it again, as `train(..., {keyword}=...)`.",
        )


@dataclass(frozen=True)
class _Always:
    """Makes the same object from any arguments. Two of them are equal if their objects are."""

    made: Any

    def __call__(self, *_: Any) -> Any:
        return self.made
