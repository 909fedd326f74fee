"""The rank of an answer, from counts of the candidates that score higher and of those that tie."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tkg_jax._util.compiler import jit
from tkg_jax._util.sharding import Sharded, partitioned
from tkg_jax.data.index import Slices, pack
from tkg_jax.slices import fill_entries

_RANKED_AT_ONCE = 64_000_000
"""The most scores that are compared at once. Queries with many answers would otherwise copy their row for each."""


class Question(NamedTuple):
    """The facts whose answers are to be ranked in a matrix of scores, and what is filtered out."""

    row: Int[np.ndarray, " facts"]
    answer: Int[np.ndarray, " facts"]
    own: Int[np.ndarray, " queries"]
    """The column of each query's own entity. It lies past the last one where the answers are relations."""
    removed: Slices
    """Each query's filtered answers."""
    exclude_self: bool


class RankCounts(NamedTuple):
    """How many other candidates score higher than each fact's answer, and how many tie with it."""

    higher: Int[Array | np.ndarray, " facts"]
    tied: Int[Array | np.ndarray, " facts"]
    is_finite: Bool[Array | np.ndarray, " facts"]
    """Whether all the scores that were compared are finite."""
    self_first: Bool[Array | np.ndarray, " facts"] | Float[Array | np.ndarray, " facts"]
    """Whether the query's own entity beats all others. It is NaN among given candidates, which may lack that entity."""
    top: Int[np.ndarray, " facts"] | None = None
    """The top prediction after filtering, if that was asked for."""


def mean_rank(higher: Any, tied: Any) -> Any:
    """Return the rank of an answer, which is the mean of those that it and the candidates that tie with it span."""
    return (1 + higher + tied / 2).astype(np.float32)


def rank_answers(
    scores: Float[ArrayLike, "queries answers"],
    answer: Int[ArrayLike, " queries"],
    removed: Bool[ArrayLike, "queries answers"],
) -> Float[Array, " queries"]:
    """Return 1 + the candidates that score higher + half of those that tie, or NaN for a row with a non-finite score.

    Args:
        scores: a score for every candidate. Higher is better.
        answer: each query's true column.
        removed: the candidates that are filtered out, such as other true answers. The answer itself never is.
    """
    with unrounded(scores) as scores:
        return _rank_unmasked(scores, answer, removed)


@contextmanager
def unrounded(scores: ArrayLike) -> Iterator[Float[ArrayLike, "..."]]:
    """Yield the scores as floats, in a context that keeps all their digits. JAX would round float64 into ties."""
    scores = scores if isinstance(scores, jax.Array | Sharded) else np.asarray(scores)
    is_narrow = jnp.issubdtype(scores.dtype, jnp.floating) and scores.dtype.itemsize <= 4
    if is_narrow or isinstance(scores, jax.core.Tracer):
        yield scores
    else:
        with jax.enable_x64():
            yield np.asarray(scores, np.float64)


@jit
def _rank_unmasked(scores: Array, answer: Array, removed: Array) -> Float[Array, " queries"]:
    row = jnp.arange(len(scores))
    rank = mean_rank(*_count(jnp.where(removed, -jnp.inf, scores), row, answer, scores[row, answer]))
    return jnp.where(jnp.isfinite(scores).all(axis=1), rank, jnp.nan)


@partial(jit, static_argnames="room")
@partitioned(axis=None)
@jax.named_scope("rank")
def count_in_rows(
    scores: Float[Array, "queries answers"], question: Question, true_answers: Int[Array, " index"], room: int
) -> RankCounts:
    """Compare each fact's answer with its whole row. `question.removed` slices `true_answers`, padded to `room`."""
    row, answer, own, removed, exclude_self = jax.tree.map(jnp.asarray, question)
    of_answer, at_own = scores[row, answer], (jnp.arange(len(scores)), own)
    # 0 times a score is NaN just where that is not finite. A CPU sums floats far faster than it reduces booleans.
    is_finite = jnp.sum(0 * scores, axis=1) == 0
    filtered = fill_entries(scores, true_answers, removed, -jnp.inf, room)

    of_own = filtered.at[at_own].get(mode="fill", fill_value=-jnp.inf)[row]
    others = filtered.at[at_own].set(-jnp.inf, mode="drop")
    self_first = of_own > jnp.maximum(others.max(axis=1)[row], of_answer)

    higher, tied = _count(others, row, answer, of_answer)
    own_competes = ~exclude_self & (own[row] != answer)
    higher, tied = higher + (own_competes & (of_own > of_answer)), tied + (own_competes & (of_own == of_answer))
    return RankCounts(higher, tied, is_finite[row], self_first)


@jit
@partitioned(axis=None)
@jax.named_scope("rank")
def count_in_columns(
    scores: Float[Array, "queries answers"],
    row: Int[ArrayLike, " facts"],
    columns: Int[ArrayLike, "facts listed"],
    competes: Bool[ArrayLike, "facts listed"],
) -> RankCounts:
    """Compare the first of each fact's columns, which is its answer's, with the others that compete."""
    listed, facts = scores[jnp.asarray(row)[:, None], columns], jnp.arange(jnp.size(row))
    higher, tied = _count(jnp.where(competes, listed, -jnp.inf), facts, jnp.zeros_like(facts), listed[:, 0])
    is_finite = jnp.isfinite(listed[:, 0]) & (jnp.isfinite(listed) | ~jnp.asarray(competes)).all(axis=1)
    return RankCounts(higher, tied, is_finite, jnp.full(len(facts), jnp.nan))


def _count(
    others: Float[Array, "queries answers"],
    row: Int[Array, " facts"],
    answer: Int[Array, " facts"],
    of_answer: Float[Array, " facts"],
) -> tuple[Int[Array, " facts"], Int[Array, " facts"]]:
    """Count the candidates above each answer, and those that tie. Filtered columns, even the answer's, are -inf."""

    def count(fact: tuple[Array, Array]) -> tuple[Array, Array]:
        row, score = fact
        return jnp.sum(others[row] > score, dtype=jnp.int32), jnp.sum(others[row] == score, dtype=jnp.int32)

    higher, same = jax.lax.map(count, (row, of_answer), batch_size=max(_RANKED_AT_ONCE // others.shape[1], 1))
    return higher, same - (others[row, answer] == of_answer)


def count_in_groups(
    items: Int[np.ndarray, " items"], weights: np.ndarray, facts: Int[np.ndarray, " facts"]
) -> Float[np.ndarray, "2 facts"]:
    """Sum the weights of the items in each fact's group that score higher than it, and of those that score the same.

    Each item and fact is `pack(group, level)`, where the level is a whole number that rises with the score.
    """
    order = np.argsort(items)
    items, running = items[order], np.append(0, np.cumsum(weights[order]))
    below, up_to, end = (running[np.searchsorted(items, key)] for key in (facts, facts + 1, pack((facts >> 32) + 1, 0)))
    return np.stack([end - up_to, up_to - below])
