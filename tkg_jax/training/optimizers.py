"""The optimizers and schedules that settings can name."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from tkg_jax._util.errors import require
from tkg_jax._util.settings import PASSED, Parts

Rate: TypeAlias = float | optax.Schedule
MakeSchedule = Callable[[float, Int[ArrayLike, ""]], Rate]

MAX_NORM = 1.0
"""The models that clip their gradient clip it to this norm."""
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
    """Each matrix with its singular values about equal.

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
        return "muon" if path[-1].key == "kernel" and min(leaf.shape) >= _NARROWEST else "adam"

    return jax.tree.map_with_path(choose, params)


def constant(peak: float, steps: Int[ArrayLike, ""]) -> Rate:
    return peak


def warm_cosine(peak: float, steps: Int[ArrayLike, ""]) -> optax.Schedule:
    """Up in a line, then down to zero in half a cosine. Unlike Optax's own, it takes a traced number of steps."""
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
"""As a setting: a name, or a function from a rate to an Optax optimizer."""
Schedule = Annotated[Any, SCHEDULES]
"""As a setting: a name, or a `MakeSchedule`."""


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
    """`train` also takes a finished Optax optimizer as `optimizer`, and an Optax schedule as `learning_rate`."""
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
    """A manifest cannot hold an object, so training goes on only if it is passed again."""
    for setting in "optimizer", "schedule", "generator_optimizer", "loss", "sampler", "constraint":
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
