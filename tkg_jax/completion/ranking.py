"""A trained scoring model's scores of all entities, for queries at points in time or over intervals."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from tkg_jax._util.compiler import jit
from tkg_jax._util.hardware import accelerator_bytes
from tkg_jax._util.sharding import partitioned, shard
from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.data.shapes import cut_snapshots, pad
from tkg_jax.training import devices

_GROUP_ON_CPU = 32
"""The number of points that a CPU scores in one call. Every call has the same shape, and so compiles once."""


def ready_to_rank(variables: PyTree, model: ScoringModel) -> PyTree:
    """Shard the variables by entity over this host's devices, and add the arrays of `model.encode`."""
    variables = shard(variables, model.sizes.entities, devices.local_in_use())
    encodes = model.reads_graph or type(model).encode is not ScoringModel.encode
    return variables | {"encoded": _encode(variables, model)} if encodes else variables


@partial(jit, static_argnames="model")
@partitioned(axis=-1)
def _encode(variables: PyTree, model: ScoringModel) -> dict[str, PyTree]:
    with jax.default_matmul_precision("highest"):
        return model.bind(variables).encode()


def score_points(
    variables: PyTree,
    subject: Int[np.ndarray, " queries"],
    relations: Int[np.ndarray, "points queries"],
    times: Int[np.ndarray, "points queries"],
    model: ScoringModel,
) -> Float[Array, "queries entities"]:
    """Return each query's scores, summed over its points in time: one, or the two ends of an interval.

    An end that stands for both is scored once. A model that needs one time per call gets the points bucket by bucket,
    whichever intervals they belong to.
    """
    mixes_times = model.ranks_mixed_times()
    if len(times) == 1 and (mixes_times or np.ptp(times) == 0):
        return _score(variables, subject, relations[0], times[0], model)

    queries = np.broadcast_to(np.arange(len(subject)), times.shape)
    points, repeats = np.unique(np.stack([queries, relations, times]).reshape(3, -1), axis=1, return_counts=True)
    query, relation, time = points
    size = min(len(subject), len(subject) if accelerator_bytes() else _GROUP_ON_CPU)
    scores = _zeros(variables, (len(subject), model.sizes.entities))
    for group in cut_snapshots(np.zeros_like(time) if mixes_times else time, size):
        padded, weight = pad(group, size, group[0]), pad(repeats[group], size).astype(np.float32)
        group_scores = _score(variables, subject[query[padded]], relation[padded], time[padded], model)
        scores = _add_rows(scores, query[padded], weight, group_scores)
    return scores


@partial(jit, static_argnames="model")
@partitioned(axis=-1)
def _score(
    variables: PyTree,
    subject: Int[Array, " queries"],
    relation: Int[Array, " queries"],
    time: Int[Array, " queries"],
    model: ScoringModel,
) -> Float[Array, "queries entities"]:
    bound = model.bind(variables)
    with jax.default_matmul_precision("highest"):
        return bound.rank_all(bound.lookup(subject), relation, time if model.ranks_mixed_times() else time[0])


@partial(jit, static_argnames="shape", keep_unused=True)
@partitioned(axis=-1)
def _zeros(variables: PyTree, shape: tuple[int, int]) -> Float[Array, "queries entities"]:
    """Return zeros on the devices that hold the variables."""
    return jnp.zeros(shape)


@partial(jit, donate_argnums=0)
@partitioned(axis=-1)
def _add_rows(
    scores: Float[Array, "queries entities"],
    query: Int[Array, " group"],
    weight: Float[Array, " group"],
    rows: Float[Array, "group entities"],
) -> Float[Array, "queries entities"]:
    return scores.at[query].add(weight[:, None] * rows)


@partial(jit, static_argnames="model")
@partitioned(axis=None)
def embed_all(variables: PyTree, time: Int[Array, ""], model: ScoringModel) -> Float[Array, "entities features"]:
    bound = model.bind(variables)
    return bound.embed(bound.entity_table(), jnp.full(model.sizes.entities, time))


@partial(jit, static_argnames="model")
@partitioned(axis=None)
def score_times(
    variables: PyTree, facts: Int[Array, "facts 3"], offsets: Int[Array, " points"], model: ScoringModel
) -> Float[Array, "facts times"]:
    """Return each triple's score at each of the model's times, as the mean of its two directions."""

    def at(time: Int[Array, ""]) -> Float[Array, " facts"]:
        bound, (subject, relation, answer), times = model.bind(variables), facts.T, jnp.full(len(facts), time)
        forward = [bound(subject, relation + offset, times, answer[:, None]) for offset in offsets]
        backward = [bound(answer, bound.inverse_of(relation + offset), times, subject[:, None]) for offset in offsets]
        return jnp.hstack(forward + backward).sum(axis=1) / 2

    with jax.default_matmul_precision("highest"):
        return jax.lax.map(at, jnp.arange(model.sizes.times)).T
