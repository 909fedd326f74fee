"""Updating only the entities' rows that a step touches."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.core import Tracer
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jaxtyping import Array, Bool, Int, PyTree

from tkg_jax.completion.objective import Constraint, clip_weights, shorten_rows, unconstrained
from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.training.step import TrainState, sum_over_devices

_ENTITY_PATH = jax.tree_util.DictKey("params"), jax.tree_util.DictKey("entity")
_ROW_BY_ROW = unconstrained, clip_weights, shorten_rows
"""The constraints that treat each row on its own."""

_PROBED_ROWS = 4
_PROBED_STEPS = 1, 10, 100, 1_000, 10_000, 100_000
"""The step counts at which an optimizer is tried. At a single one, a schedule's rate of 0 could hide its effect."""
_PROBED_RATE = 0.5
"""The value that a traced setting takes in that trial. At 0 or 1, a decay would seem to do nothing."""


class RowwiseOptimizer(optax.GradientTransformationExtraArgs):
    """Marks an optimizer that is known to leave rows without a gradient unchanged, so that no trial is compiled."""


class TouchedRows(NamedTuple):
    """The rows of the entity table that a step reads.

    They form a small table, which is updated in place of the whole.
    """

    entities: Int[Array, " rows"]
    """The entity in each row of the small table. An entity may have several rows."""
    row_of: Int[Array, " entities"]
    """Each entity's row in the small table: the one that the step uses and writes back."""

    @classmethod
    def of(cls, ids: Int[Array, "..."], entities: int, axis_name: str | None) -> "TouchedRows":
        """Collect the ids of all devices, so that each builds the same small table."""
        if axis_name is not None:
            # A sum, since `jax.shard_map` does not see that the result of a gather is the same on all devices.
            by_device = jnp.zeros((jax.lax.axis_size(axis_name), *ids.shape), ids.dtype)
            ids = sum_over_devices(by_device.at[jax.lax.axis_index(axis_name)].set(ids), axis_name)
        ids = ids.ravel()
        return cls(ids, jnp.zeros(entities, int).at[ids].max(jnp.arange(len(ids))))

    def take(self, state: PyTree) -> PyTree:
        """Return the state with each entity table, of the parameters or the optimizer, cut down to these rows."""
        return jax.tree.map_with_path(lambda path, x: x[self.entities] if path[-2:] == _ENTITY_PATH else x, state)

    def put(self, state: PyTree, updated: PyTree) -> PyTree:
        """Return `updated` with its small tables written back into the whole tables of `state`."""
        is_used = self.row_of[self.entities] == jnp.arange(len(self.entities))
        target = jnp.where(is_used, self.entities, len(self.row_of))
        # Without the barrier, XLA copies a whole table so that one update can still read it after the other.
        return jax.tree.map_with_path(
            lambda path, old, new: old.at[target].set(new, mode="drop") if path[-2:] == _ENTITY_PATH else new,
            *jax.lax.optimization_barrier((state, updated)),
        )


def suits_sparse_updates(
    model: ScoringModel, state: TrainState, optimizer: optax.GradientTransformation, constraint: Constraint
) -> bool:
    """Return whether updating only the touched rows gives the same result as updating all rows."""
    by_entity = {path[-2:] for path, leaf in jax.tree.leaves_with_path(state) if model.sizes.entities in leaf.shape}
    has_features = bool(model.sizes.features.entity_table)
    has_one_table = by_entity == {_ENTITY_PATH} and not model.reads_graph and not has_features
    return has_one_table and constraint in _ROW_BY_ROW and _leaves_other_rows_alone(optimizer, state.params)


def _leaves_other_rows_alone(optimizer: optax.GradientTransformation, params: PyTree) -> bool:
    """Return whether the optimizer leaves rows without a gradient unchanged. Momentum and weight decay do not.

    It finds out by running the optimizer on tiny tables, while the step is being traced.
    """
    if isinstance(optimizer, RowwiseOptimizer):
        return True
    tiny = jax.tree.map(lambda leaf: np.ones(np.minimum(leaf.shape, _PROBED_ROWS).astype(int), leaf.dtype), params)
    try:
        probe = jax.make_jaxpr(jax.vmap(partial(_updates_agree, optimizer, tiny)))(np.array(_PROBED_STEPS))
        # The optimizer may hold traced rates, which have no value yet.
        numbers = [np.full(n.shape, _PROBED_RATE, n.dtype) if isinstance(n, Tracer) else n for n in probe.consts]
        with jax.core.eval_context():  # This runs it now, as one program.
            return bool(np.all(jax.jit(jaxpr_as_fun(ClosedJaxpr(probe.jaxpr, numbers)))(np.array(_PROBED_STEPS))))
    except (TypeError, ValueError):  # The optimizer does not take tables of another shape.
        return False


def _updates_agree(optimizer: optax.GradientTransformation, params: PyTree, step: Int[Array, ""]) -> Bool[Array, ""]:
    """Return whether the sparse and the dense update agree for a gradient on one row, after a step on all rows."""
    params = jax.tree.map(jnp.asarray, params)
    state = jax.tree.map(lambda leaf: leaf + step if leaf.dtype == step.dtype else leaf, optimizer.init(params))
    _, state = optimizer.update(params, state, params)

    rows = TouchedRows.of(jnp.array([0]), len(params["params"]["entity"]), None)
    zeros = jax.tree.map(jnp.zeros_like, params)
    gradients = rows.put(zeros, rows.take(params))
    dense = optimizer.update(gradients, state, params)
    sparse = rows.put((zeros, state), optimizer.update(*rows.take((gradients, state, params))))
    return jnp.array(jax.tree.leaves(jax.tree.map(partial(jnp.allclose, rtol=1e-6, atol=0), dense, sparse))).all()
