"""The Recurrency baseline: Gastinger, Meilicke, Errica, Sztyler, Schuelke and Stuckenschmidt, "History
Repeats Itself", IJCAI 2024.

An entity's score is alpha psi + (1 - alpha) xi. psi sums its earlier answers to the same query, each decayed by its
age. xi is its popularity: its share of all earlier answers under the query's relation. Only the decay and alpha are
learned, for each relation.

<https://arxiv.org/abs/2404.16726>
"""

import math
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from tkg_jax._util.compiler import jit
from tkg_jax.data.graph import OBJECT, RELATION, TIME
from tkg_jax.data.index import Slices
from tkg_jax.slices import Entries, fold_entries

DECAYS = 0, 0.0001, 0.0005, 0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.5, 0.9, 1.0001
ALPHAS = 0, 0.00001, 0.0001, 0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999, 0.9999, 0.99999, 1


class Recurrency(NamedTuple):
    """The model's parameters, with a value for each relation and each inverse relation."""

    decay: Float[Array | np.ndarray, " relations"]
    alpha: Float[Array | np.ndarray, " relations"]


@partial(jit, static_argnames="entities")
def object_shares(
    facts: Int[Array, "facts 4"], relations: Int[ArrayLike, " rows"], cutoff: int, entities: int
) -> Float[Array, "rows entities"]:
    """Return xi: each entity's share of each relation's objects before the cutoff. `relations` must be sorted."""
    relations = jnp.asarray(relations)
    row = jnp.searchsorted(relations, facts[:, RELATION]).clip(max=len(relations) - 1)
    counted = (relations[row] == facts[:, RELATION]) & (facts[:, TIME] < cutoff)
    counts = jnp.zeros((len(relations), entities)).at[row, facts[:, OBJECT]].add(counted)
    return counts / counts.sum(axis=1, keepdims=True).clip(min=1)


def recency_weights(decay: Any, time: Any, cutoff: Any, xp: ModuleType = jnp) -> Any:
    """Return what an earlier answer at `time` adds to psi. `xp` is the array library: `jax.numpy` or NumPy.

    The weights are normalised by their sum over all steps, so ages may count from the cutoff instead of the query's
    time.
    """
    rate, steps = decay * xp.float32(math.log(2)), xp.maximum(cutoff, 1).astype(xp.float32)
    every_step = xp.where(rate > 0, xp.expm1(-rate * steps) / xp.expm1(-xp.where(rate > 0, rate, 1)), steps)
    return xp.exp(-rate * (cutoff - 1 - time).astype(xp.float32)) / every_step


@partial(jit, static_argnames="room")
def recurrency_scores(
    params: Recurrency,
    shares: Float[Array, "rows entities"],
    share_row: Int[ArrayLike, " queries"],
    occurrences: tuple[Int[Array, " index"], Int[Array, " index"]],
    past: Slices,
    relation: Int[ArrayLike, " queries"],
    cutoff: int,
    room: int,
) -> Float[Array, "queries entities"]:
    """Return alpha psi + (1 - alpha) xi for each query and entity.

    `past` gives each query's slice of `occurrences`, the earlier answers and their times. `room` is the static capacity
    for the entries of those slices.
    """
    answers, times = occurrences
    decay, alpha = (jnp.asarray(values)[relation] for values in params)

    def add(scores: Float[Array, "queries entities"], entries: Entries) -> Float[Array, "queries entities"]:
        row, position, valid = entries
        psi = recency_weights(decay[row], times[position], cutoff)
        return scores.at[row, answers[position]].add(jnp.where(valid, alpha[row] * psi, 0))

    return fold_entries(past, add, (1 - alpha[:, None]) * shares[share_row], room)
