"""The Recurrency baseline: Gastinger, Meilicke, Errica, Sztyler, Schuelke and Stuckenschmidt, "History
Repeats Itself", IJCAI 2024. It counts, and learns only two numbers per relation."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from tkg_jax.data.graph import OBJECT, RELATION, TIME
from tkg_jax.history.expand import Entries, fold_entries
from tkg_jax.history.index import Slices

DECAYS = 0, 0.0001, 0.0005, 0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.5, 0.9, 1.0001
ALPHAS = 0, 0.00001, 0.0001, 0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999, 0.9999, 0.99999, 1


class Recurrency(NamedTuple):
    """A value for each relation and each inverse relation."""

    decay: Float[Array, " relations"]
    alpha: Float[Array, " relations"]


@partial(jax.jit, static_argnames="entities")
def object_shares(
    facts: Int[Array, "facts 4"], relations: Int[ArrayLike, " rows"], horizon: int, entities: int
) -> Float[Array, "rows entities"]:
    """xi: each entity's share of the objects of each of these relations, before the horizon. They must be sorted."""
    relations = jnp.asarray(relations)
    row = jnp.searchsorted(relations, facts[:, RELATION]).clip(max=len(relations) - 1)
    counted = (relations[row] == facts[:, RELATION]) & (facts[:, TIME] < horizon)
    counts = jnp.zeros((len(relations), entities)).at[row, facts[:, OBJECT]].add(counted)
    return counts / counts.sum(axis=1, keepdims=True).clip(min=1)


@jax.jit
def recurrency_scores(
    params: Recurrency,
    shares: Float[Array, "rows entities"],
    share_row: Int[ArrayLike, " queries"],
    occurrences: tuple[Int[Array, " index"], Int[Array, " index"]],
    past: Slices,
    relation: Int[ArrayLike, " queries"],
    horizon: int,
) -> Float[Array, "queries entities"]:
    """alpha psi + (1 - alpha) xi. `past` slices each query's earlier answers and their times.

    psi is a ratio, so ages may count from the horizon instead of the query's time.
    """
    (answers, times), rate, alpha = occurrences, params.decay[relation] * jnp.log(2), params.alpha[relation]
    steps = jnp.maximum(horizon, 1)
    every_step = jnp.where(rate > 0, jnp.expm1(-rate * steps) / jnp.expm1(-rate), steps)

    def add(scores: Float[Array, "queries entities"], entries: Entries) -> Float[Array, "queries entities"]:
        row, position, valid = entries
        psi = jnp.exp(-rate[row] * (horizon - 1 - times[position])) / every_step[row]
        return scores.at[row, answers[position]].add(jnp.where(valid, alpha[row] * psi, 0))

    return fold_entries(past, add, (1 - alpha[:, None]) * shares[share_row])
