"""Training on a sample of the entities, for the models that read a `Window`.

An entity without a fact in the window evolves on its own. A step may therefore leave most such entities out, and the
states of those that it keeps are exact.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from tkg_jax.forecasting.forecaster import Batch
from tkg_jax.forecasting.history.snapshots import NOBODY
from tkg_jax.forecasting.history.window import Recent


class Sample(NamedTuple):
    """A step's arguments, in which entities are numbered by their place in `past.ids`.

    Attributes:
        past: the window, over the sampled entities alone.
        batch: the batch, with its subjects and answers numbered anew.
        log_weight: `[sample]`, the logarithm of how many entities each stands for. Add it to the logits.
    """

    past: Recent
    batch: Batch
    log_weight: Float[Array, " sample"]


def sample_entities(
    module: nn.Module, past: Recent, batch: Batch, candidates: int, favour: Float[ArrayLike, " *entities"] = 1.0
) -> Sample:
    """Keep the entities of the window and of the batch, and draw others by their activity.

    The draw is the priority sampling of Duffield, Lund and Thorup (<https://doi.org/10.1145/1314690.1314696>): it has a
    fixed size, and weighted sums over it have no bias.

    Args:
        module: the model. Outside training, which has a key for dropout, all entities are kept.
        past: what the view `Window` read.
        batch: the facts of one snapshot.
        candidates: the fewest entities to draw. With 0, all are kept.
        favour: how many times as likely an entity is to be drawn as its activity alone would make it.

    Returns:
        The sample. Its weights are NaN if the batch has more entities than fit, which none of the view's own
        snapshots has.
    """
    entities, (length, widest) = len(past.ids), past.snapshots.entity.shape
    size = (length + 1) * widest + candidates
    if not candidates or size >= entities or not module.has_rng("dropout"):
        return Sample(past, batch, jnp.zeros(entities))
    needed = jnp.concatenate([past.snapshots.entity.ravel(), batch.queries.subject, batch.answer])
    importance = jnp.multiply(favour, 1.0 + past.activity).at[needed].set(jnp.inf, mode="drop")
    priority, ids = jax.lax.top_k(
        importance / (1 - jax.random.uniform(module.make_rng("dropout"), (entities,))), size + 1
    )
    ids, threshold = ids[:size], priority[size]
    log_weight = jnp.log(jnp.maximum(threshold / importance[ids], 1))

    place = jnp.full(entities, NOBODY).at[ids].set(jnp.arange(size))
    snapshots = past.snapshots._replace(entity=place.at[past.snapshots.entity].get(mode="fill", fill_value=NOBODY))
    names, activity = jax.tree.map(lambda rows: jnp.asarray(rows)[ids], (past.names, past.activity))
    queries = batch.queries._replace(subject=place[batch.queries.subject])
    renumbered = batch._replace(queries=queries, answer=place[batch.answer])
    return Sample(Recent(snapshots, names, ids, activity), renumbered, log_weight)
