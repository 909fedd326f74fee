"""A model's training step and ranking step, as functions that can be compiled for any device."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Traced
from jaxtyping import PyTree

from tkg_jax.forecasting.scoring import NetworkScorer, start
from tkg_jax.training.devices import AXIS, for_each_run
from tkg_jax.training.trainer import Trainer


class Program(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[PyTree, ...]
    """Only their shapes and types count."""
    steps: int
    """Their number in an epoch, or in a validation."""
    is_loop: bool
    """Whether the function is a loop over steps, which consumes its first argument."""

    def trace(self, device: jax.Device) -> Traced:
        """Trace the function as `pmap` runs it on one device, which need not be present."""
        mesh, whole = Mesh(np.array([device]), AXIS), PartitionSpec()
        placed = NamedSharding(mesh, whole)
        shapes = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=placed), self.arguments
        )
        mapped = jax.shard_map(self.function, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
        return jax.jit(mapped, donate_argnums=0 if self.is_loop else ()).trace(*shapes)


def training_program(trainer: Trainer, members: int = 1, **static: Any) -> Program | None:
    """Return the loop of the model's first network for so many runs, or None for a model without gradients."""
    loops = trainer.steps(_zeros(trainer), 1)
    if not loops:
        return None
    steps = loops[0]
    plan = jax.tree.map(lambda leaf: _shape_like(leaf, leaf.shape[1:]), next(iter(steps.plans)))
    numbers = jax.device_put(steps.hyperparameters)
    if members > 1:
        common = {field: getattr(plan, field) for field in steps.unmapped}
        plan, numbers = jax.tree.map(lambda leaf: _shape_like(leaf, (members, *leaf.shape)), (plan, numbers))
        plan = plan._replace(**common) if common else plan
    function = for_each_run(partial(steps.function, **steps.static | static, axis_name=None), steps.unmapped)
    arguments = [steps.state] * members, steps.data, plan, numbers, np.zeros(2, np.int32)
    return Program(function, arguments, sum(part.length for part in loops), True)


def _shape_like(leaf: Any, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(leaf.dtype))


def ranking_program(trainer: Trainer) -> Program:
    """Return the program that scores and ranks the largest batch of validation, and encodes its history."""
    params = _zeros(trainer).params
    evaluator = trainer.predictor(params).evaluator(trainer.task.protocol("valid"))
    batches = evaluator.batches["object"]
    number = int(np.argmax([len(batch.queries.subject) for batch in batches]))

    def rank(params: PyTree) -> Any:
        return evaluator.rank_batch(trainer.predictor(params).score, "object", number)

    # A carried state is replayed once for the whole validation, and so is no part of a step.
    with mock.patch.object(NetworkScorer, "state_at", lambda scorer, _: scorer._call(start)):
        traced = jax.make_jaxpr(rank)(params)

    def step(tables: list[jax.Array], weights: list[jax.Array]) -> Any:
        """The tables are arguments, or the compiler would fold them into the program."""
        return jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, tables))(*weights)

    steps = sum(map(len, evaluator.batches.values()))
    return Program(step, (list(traced.consts), jax.tree.leaves(params)), steps, False)


def _zeros(trainer: Trainer) -> PyTree:
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(trainer.init))
