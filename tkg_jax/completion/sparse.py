"""Updating only the entities' rows that a step touches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.training.optimizers import TrainState, total

_TABLE = jax.tree_util.DictKey("params"), jax.tree_util.DictKey("entity")


def suits_sparse_updates(model: ScoringModel, params: PyTree, settings: CompletionSettings, touched: int) -> bool:
    """Whether they are quicker and give the same result. Adam also moves rows that have no gradient."""
    entities = model.sizes.entities
    by_entity = [path for path, leaf in jax.tree.leaves_with_path(params) if entities in leaf.shape]
    rests_without_gradient = settings.optimizer in ("adagrad", "sgd")
    return 2 * touched <= entities and rests_without_gradient and not model.reads_graph and by_entity == [_TABLE]


class TouchedRows(NamedTuple):
    """A small table that stands in for the whole, in the parameters and in the optimizer's state."""

    entities: Int[Array, " rows"]
    row_of: Int[Array, " entities"]
    """Of the rows that repeat an entity, the one that counts."""

    @classmethod
    def of(cls, ids: Int[Array, "..."], entities: int, axis_name: str | None) -> "TouchedRows":
        if axis_name is not None:
            # A sum, since `jax.shard_map` does not see that the result of a gather is the same on all devices.
            by_device = jnp.zeros((jax.lax.axis_size(axis_name), *ids.shape), ids.dtype)
            ids = total(by_device.at[jax.lax.axis_index(axis_name)].set(ids), axis_name)
        ids = ids.ravel()
        return cls(ids, jnp.zeros(entities, int).at[ids].max(jnp.arange(len(ids))))

    def take(self, state: TrainState) -> TrainState:
        return jax.tree.map_with_path(lambda path, leaf: leaf[self.entities] if path[-2:] == _TABLE else leaf, state)

    def put(self, state: TrainState, updated: TrainState) -> TrainState:
        counts = self.row_of[self.entities] == jnp.arange(len(self.entities))
        target = jnp.where(counts, self.entities, len(self.row_of))
        # Without the barrier, XLA copies a whole table so that one update can still read it after the other.
        return jax.tree.map_with_path(
            lambda path, old, new: old.at[target].set(new, mode="drop") if path[-2:] == _TABLE else new,
            *jax.lax.optimization_barrier((state, updated)),
        )
