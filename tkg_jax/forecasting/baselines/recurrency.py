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

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from tkg_jax._util.compiler import jit
from tkg_jax.data.graph import OBJECT, RELATION, TIME
from tkg_jax.data.index import Slices
from tkg_jax.slices import Entries, fold_entries

DECAYS = 0, 0.0001, 0.0005, 0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.5, 0.9, 1.0001
ALPHAS = 0, 0.00001, 0.0001, 0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999, 0.9999, 0.99999, 1

_FAINT_BITS = 100
"""Below 2 to the minus this power, psi is compressed. A float32 would round it to 0 at 126."""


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


@jit
def running_counts(
    decay: Float[ArrayLike, " relations"], facts: Int[Array, "facts 4"], by_triple: Int[Array, " facts"]
) -> Float[Array, " facts"]:
    """Return for each fact the decayed count of its triple just after it. `by_triple` sorts by triple and then time."""
    facts = facts[by_triple]
    rate = jnp.asarray(decay)[facts[:, RELATION]]

    def double_the_span(level: Int[Array, ""], counts: Float[Array, " facts"]) -> Float[Array, " facts"]:
        earlier = jnp.arange(len(facts)) - (1 << level)
        is_same = (earlier >= 0) & (facts[earlier, :TIME] == facts[:, :TIME]).all(axis=1)
        elapsed = facts[:, TIME] - facts[earlier, TIME]
        return counts + jnp.where(is_same, counts[earlier] * jnp.exp2(-rate * elapsed), 0)

    counts = jax.lax.fori_loop(0, len(facts).bit_length(), double_the_span, jnp.ones(len(facts)))
    return jnp.empty_like(counts).at[by_triple].set(counts)


def recency(count: Any, time: Any, decay: Any, cutoff: Any, xp: ModuleType = jnp) -> Any:
    """Return psi for an answer that last came at `time`, and had this decayed `count` then.

    psi is normalised by a sum over all steps, so ages may count from the cutoff instead of the query's time. Very
    small values shrink only as the reciprocal of their logarithm, which keeps their order. `xp` is the array library.
    """
    rate, steps = decay * xp.float32(math.log(2)), xp.maximum(cutoff, 1).astype(xp.float32)
    every_step = xp.where(rate > 0, xp.expm1(-rate * steps) / xp.expm1(-xp.where(rate > 0, rate, 1)), steps)
    share, halvings = count / every_step, decay * (cutoff - 1 - time).astype(xp.float32)
    bits = xp.maximum(halvings - xp.log2(share), _FAINT_BITS)
    return xp.where(bits > _FAINT_BITS, 2.0**-_FAINT_BITS * _FAINT_BITS / bits, share * xp.exp2(-halvings))


@partial(jit, static_argnames="room")
def recurrency_scores(
    params: Recurrency,
    shares: Float[Array, "rows entities"],
    share_row: Int[ArrayLike, " queries"],
    occurrences: tuple[Int[Array, " index"], Int[Array, " index"], Float[Array, " index"]],
    past: Slices,
    relation: Int[ArrayLike, " queries"],
    cutoff: int,
    room: int,
) -> Float[Array, "queries entities"]:
    """Return alpha psi + (1 - alpha) xi for each query and entity.

    `past` gives each query's slice of `occurrences`, the earlier answers, their times and their `running_counts`.
    `room` is the static capacity for the entries of those slices.
    """
    answers, times, counts = occurrences
    decay, alpha = (jnp.asarray(values)[relation] for values in params)

    by_popularity = (1 - alpha[:, None]) * shares[share_row]

    def include(scores: Float[Array, "queries entities"], entries: Entries) -> Float[Array, "queries entities"]:
        """An answer's latest occurrence gives the highest score, since its count includes the earlier ones."""
        row, position, valid = entries
        answer, psi = answers[position], recency(counts[position], times[position], decay[row], cutoff)
        score = (1 - alpha[row]) * shares[jnp.asarray(share_row)[row], answer] + alpha[row] * psi
        return scores.at[row, answer].max(jnp.where(valid, score, 0))

    return fold_entries(past, include, by_popularity, room)
