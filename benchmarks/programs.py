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
from tkg_jax.training.devices import AXIS, Steps
from tkg_jax.training.trainer import Trainer


class Program(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[PyTree, ...]
    """Only their shapes and types count."""
    steps: int
    """In an epoch, or in a validation."""
    is_loop: bool
    """Whether the function is a loop over steps, which consumes its first argument."""

    def trace(self, device: jax.Device) -> Traced:
        """As `pmap` runs it on one device, which need not be present."""
        mesh, whole = Mesh(np.array([device]), AXIS), PartitionSpec()
        placed = NamedSharding(mesh, whole)
        shapes = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=placed), self.arguments
        )
        mapped = jax.shard_map(self.function, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
        return jax.jit(mapped, donate_argnums=0 if self.is_loop else ()).trace(*shapes)


def training_program(trainer: Trainer) -> Program | None:
    """Of the first side, where each has a model. None for a model without gradients."""
    loops = trainer.steps(_zeros(trainer), 1)
    if not loops:
        return None
    first = loops[0]
    function = partial(first.function, **first.static, axis_name=None)
    return Program(function, arguments_of(first), sum(part.length for part in loops), True)


def arguments_of(steps: Steps) -> tuple[PyTree, ...]:
    """Return what one device passes to the steps' function. Only the shapes and types count."""

    def of_one_device(leaf: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape[1:], jax.dtypes.canonicalize_dtype(leaf.dtype))

    data = steps.data if steps.entities else jax.tree.map(of_one_device, steps.data)
    plan, numbers = jax.tree.map(of_one_device, next(iter(steps.plans))), jax.device_put(steps.hyperparameters)
    return steps.state, data, plan, numbers, np.zeros(2, np.int32)


def ranking_program(trainer: Trainer) -> Program:
    """Scoring and ranking the largest batch of validation, with the encoding of its history if there is one."""
    params = _zeros(trainer).params
    evaluator = trainer.predictor(params).evaluator(trainer.task.protocol("valid"))
    batches = evaluator.batches["object"]
    number = int(np.argmax([len(batch.queries.subject) for batch in batches]))

    def rank(params: PyTree) -> Any:
        return evaluator.rank_batch(trainer.predictor(params).score, "object", number)

    # A carried state is replayed once for the whole validation, and so is no part of a step.
    with mock.patch.object(NetworkScorer, "state_at", lambda reader, _: start(reader._params, reader._model)):
        traced = jax.make_jaxpr(rank)(params)

    def step(tables: list[jax.Array], weights: list[jax.Array]) -> Any:
        """The tables are arguments, or the compiler would fold them into the program."""
        return jaxpr_as_fun(ClosedJaxpr(traced.jaxpr, tables))(*weights)

    steps = sum(map(len, evaluator.batches.values()))
    return Program(step, (list(traced.consts), jax.tree.leaves(params)), steps, False)


def _zeros(trainer: Trainer) -> PyTree:
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(trainer.init))
