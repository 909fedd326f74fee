"""What all pure steps share: their state, the update of the weights, and running on several devices."""

from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec, auto_axes, use_abstract_mesh
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from tkg_jax._util.errors import require

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

Differentiate = Callable[[PyTree], tuple[tuple[Float[Array, ""], Any], PyTree]]
"""From the weights to ((the loss, any other results), the gradients), on one batch and over all devices."""


class TrainState(NamedTuple):
    """A model's variables, and the state of its Optax optimizer."""

    params: PyTree
    optimizer: PyTree


@jax.tree_util.register_pytree_with_keys_class
class SettingsState(TrainState):
    """A `TrainState` that remembers the optimizer of the settings that it was made from. Optax's states do not."""

    made_by: Any = None
    """That setting's function from a rate to an optimizer."""

    @classmethod
    def of(cls, made_by: Any, fields: Iterable[PyTree]) -> Self:
        state = cls(*fields)
        state.made_by = made_by
        return state

    tree_unflatten = of

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, PyTree]], Any]:
        return [(jax.tree_util.GetAttrKey(name), part) for name, part in self._asdict().items()], self.made_by

    def _replace(self, **changes: PyTree) -> Self:
        return self.of(self.made_by, super()._replace(**changes))


def require_made_by(state: TrainState, make: Any, keyword: str) -> None:
    """Refuse to update a state by the settings' optimizer, `make`, unless those settings also made it."""
    require(
        isinstance(state, SettingsState),
        f"This state was not made from settings, so the step cannot know its optimizer and rate. Pass that optimizer "
        f"as `{keyword}=`, or make the state with `init_sampled` or `init_wgan`.",
    )
    require(
        getattr(state, "made_by", None) in (make, None),  # Some serialisers restore only the arrays.
        f"This state was made from settings with another {keyword}. Give the step the settings that made it.",
    )


class Hyperparameters(NamedTuple):
    """The numbers that compiled steps take as an argument, so that runs of any length and rate share one program."""

    settings: Any
    """The model's `Settings.for_steps()`. Its leaves are the traced numbers."""
    total_steps: Int[ArrayLike, ""]
    """The length of the whole training, for the schedule of the learning rate."""


def apply_gradients(
    optimizer: optax.GradientTransformation, state: TrainState, differentiate: Differentiate
) -> tuple[TrainState, Any]:
    """Take one step of any Optax optimizer. Also return the other results of `differentiate`, from before the step.

    An optimizer that asks for the loss gets it, and one that searches along a line may compute it again.
    """
    _require_fitting(optimizer, state)
    (loss, others), gradients = differentiate(state.params)
    update = partial(optax.with_extra_args_support(optimizer).update, gradients, state.optimizer, state.params)
    with jax.named_scope("update"):
        updates, optimizer_state = _call_with_accepted(
            update, {"value": loss, "grad": gradients} | _objectives(differentiate)
        )
        return state._replace(params=optax.apply_updates(state.params, updates), optimizer=optimizer_state), others


def _call_with_accepted(update: Callable[..., _Result], keywords: dict[str, Any]) -> _Result:
    """Leave out each keyword that is rejected. Optax's rule is to ignore unused ones, but its SAM does not."""
    try:
        return update(**keywords)
    except TypeError as error:
        accepted = {
            name: x for name, x in keywords.items() if f"unexpected keyword argument '{name}'" not in str(error)
        }
        if len(accepted) == len(keywords):
            raise
    return _call_with_accepted(update, accepted)


def _require_fitting(optimizer: optax.GradientTransformation, state: TrainState) -> None:
    expected: Any = jax.tree.structure(jax.eval_shape(optimizer.init, state.params))
    require(
        expected == jax.tree.structure(state.optimizer),
        "The state belongs to another optimizer than the step's. Make it with this optimizer's `init`, or give the "
        "step the optimizer that made it.",
    )
    parts = jax.tree.leaves(state.optimizer, is_leaf=lambda node: isinstance(node, optax.LookaheadState))
    require(
        not any(isinstance(part, optax.LookaheadState) for part in parts),
        "optax.lookahead needs weights of a class of its own. Use `average_weights`, or a schedule-free optimizer.",
    )


def _objectives(differentiate: Differentiate) -> dict[str, Callable[..., Any]]:
    """Return the batch's loss and its gradient as functions, under each name by which Optax asks for them."""

    # Differentiating through a sum over devices would give each device only its own part of the gradient.
    @jax.custom_jvp
    def loss_at(params: PyTree) -> Float[Array, ""]:
        return differentiate(params)[0][0]

    @loss_at.defjvp
    def _(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[Float[Array, ""], Float[Array, ""]]:
        (loss, _), gradients = differentiate(*primals)
        return loss, optax.tree.vdot(gradients, *tangents)

    # A line search refuses every keyword that `value_fn` does not take.
    def value_fn(params: PyTree, grad_fn: Any = None, obj_fn: Any = None) -> Float[Array, ""]:
        return loss_at(params)

    return {"value_fn": value_fn, "obj_fn": loss_at, "grad_fn": lambda params, _: differentiate(params)[1]}


def gradient_over_devices(
    local_loss: Callable[[PyTree], tuple[Float[Array, ""], Any]], axis_name: str | None
) -> Differentiate:
    """Differentiate a device's share of a loss, and sum all the results over the devices."""
    local = jax.value_and_grad(local_loss, has_aux=True)
    return lambda params: sum_over_devices(local(own_copy(params, axis_name)), axis_name)


def sum_over_devices(values: PyTree, axis_name: str | None) -> PyTree:
    """Sum the values over the devices of a `pmap` or `shard_map`. Without an axis, there is one device."""
    return values if axis_name is None else jax.lax.psum(values, axis_name)


def own_copy(params: PyTree, axis_name: str | None) -> PyTree:
    """Return the same weights as each device's own, so that their gradient is that device's alone.

    `jax.shard_map` would sum the gradient of shared weights over the devices, and `jax.pmap` would not.
    The compiler removes the `where`.
    """
    if axis_name is None:
        return params
    return jax.tree.map(lambda leaf: jnp.where(jax.lax.axis_index(axis_name) > 0, leaf, leaf), params)


def on_any_mesh(step: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Leave the sharding inside a step to the compiler. On an explicit mesh its results are then replicated.

    `jax.make_mesh` makes explicit axes, under which every look-up of rows would have to name its result's sharding.
    """

    @wraps(step)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)}
        meshes = (jax.typeof(array).sharding.mesh for array in leaves if isinstance(array, jax.Array))
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return step(*args, **kwargs)

        def with_arrays(arrays: dict[int, Any]) -> _Result:
            args, kwargs = jax.tree.unflatten(structure, [arrays.get(place, leaf) for place, leaf in enumerate(leaves)])
            return step(*args, **kwargs)

        with use_abstract_mesh(mesh):
            return jax.jit(auto_axes(with_arrays, out_sharding=NamedSharding(mesh, PartitionSpec())))(arrays)

    return run
