"""CyGNet's training step on a batch from one snapshot."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from tkg_jax._util.errors import require
from tkg_jax._util.meshes import on_any_mesh
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts
from tkg_jax.forecasting.cygnet.network import Affine, CyGNet, CyGNetSettings, SnapshotQueries, copy_logit, mix
from tkg_jax.forecasting.history.answers import HistoryColumns


class SnapshotBatch(NamedTuple):
    """Fact i says that `answer[i]` answers query `row[i]`. Padding has weight 0."""

    queries: SnapshotQueries
    row: Int[ArrayLike, " facts"]
    answer: Int[ArrayLike, " facts"]
    weight: Float[ArrayLike, " facts"]
    columns: HistoryColumns | None = None
    """The history again, as a list of its ones. With it the loss skips most of the copy logits."""

    @classmethod
    def from_facts(cls, facts: Facts) -> "SnapshotBatch":
        """A batch with one query, and so one row of history, per fact."""
        require(len(set(facts[:, TIME])) == 1, "A batch holds one snapshot. Give facts that share their time.")
        relations, slot = np.unique(facts[:, RELATION], return_inverse=True)
        queries = SnapshotQueries(facts[:, SUBJECT], slot, relations, facts[0, TIME])
        return cls(queries, np.arange(len(facts)), facts[:, OBJECT], np.ones(len(facts), np.float32))


class SnapshotOutput(NamedTuple):
    copy_logits: Float[Array, "queries answers"]
    generation_logits: Float[Array, "queries answers"]
    loss: Float[Array, ""]


@partial(jax.jit, static_argnames="settings")
@on_any_mesh
def snapshot_step(
    params: PyTree,
    batch: SnapshotBatch,
    history: Bool[ArrayLike, "queries answers"],
    *,
    settings: CyGNetSettings = CyGNetSettings(),
) -> SnapshotOutput:
    """Both modes' logits, and the mean negative log probability of the batch's facts plus the penalty.

    A caller that uses only the loss, under `jit`, pays only for what the loss needs.

    Args:
        params: the model's variables, as `init` returns them.
        batch: the distinct queries of one snapshot, and its facts.
        history: the dense matrix H: true where an entity has answered the query before.
        settings: alpha, the penalty's weight and the ablations.
    """
    model = CyGNet.of(params, settings).bind(params)
    copy_logits, generation_logits = model(batch.queries, history)
    if batch.columns is None:
        log_copy = _log_probability(copy_logits, batch)
    else:
        log_copy = _sparse_log_copy(model.affine_maps(batch.queries)[0], batch, history, batch.columns)
    log_mixture = mix(log_copy, _log_probability(generation_logits, batch), settings.alpha)
    loss = -jnp.average(log_mixture, weights=batch.weight) + model.penalty()
    return SnapshotOutput(copy_logits, generation_logits, loss)


def _log_probability(logits: Float[Array, "queries answers"], batch: SnapshotBatch) -> Float[Array, " facts"]:
    return logits[batch.row, batch.answer] - jax.nn.logsumexp(logits, axis=1)[batch.row]


def _sparse_log_copy(
    copy: Affine, batch: SnapshotBatch, history: Bool[ArrayLike, "queries answers"], columns: HistoryColumns
) -> Float[Array, " facts"]:
    """The copy softmax over the history alone: each term left out is below e^-98 of one kept.

    An empty history lowers all logits alike, which is the same as a full one.
    The logits are a tanh, so `exp` cannot overflow.
    """
    queries = len(copy.subject)
    of_ones = copy_logit(copy.at(columns.row, columns.column), True)
    totals = jax.ops.segment_sum(jnp.where(columns.valid, jnp.exp(of_ones), 0), columns.row, queries)
    is_empty = totals == 0
    of_empty_rows = copy_logit(copy.rows(columns.empty_rows.clip(max=queries - 1)), True)
    totals = totals.at[columns.empty_rows].add(jnp.exp(of_empty_rows).sum(axis=1), mode="drop")
    in_history = jnp.asarray(history, bool)[batch.row, batch.answer] | is_empty[batch.row]
    return copy_logit(copy.at(batch.row, batch.answer), in_history) - jnp.log(totals[batch.row])
