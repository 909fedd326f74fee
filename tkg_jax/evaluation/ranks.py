"""The rank of an answer among the candidates."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tkg_jax._util.compiler import jit
from tkg_jax._util.sharding import Sharded, partitioned
from tkg_jax.data.index import Slices
from tkg_jax.slices import fill_entries

_RANKED_AT_ONCE = 64_000_000
"""Scores. Queries with many answers would otherwise copy their row for each."""


class Outcome(NamedTuple):
    rank: Float[Array | np.ndarray, " facts"]
    """NaN where the row has a non-finite score."""
    is_tied: Bool[Array | np.ndarray, " facts"]
    self_first: Bool[Array | np.ndarray, " facts"] | Float[Array | np.ndarray, " facts"]
    """NaN among listed candidates, where the query's own entity need not be."""
    top: Int[Array | np.ndarray, " facts"] | None = None
    """The best-scored of the answer and the candidates that compete with it, if that was asked for."""


class Question(NamedTuple):
    """What is to be ranked in a matrix of scores."""

    row: Int[ArrayLike, " facts"]
    answer: Int[ArrayLike, " facts"]
    own: Int[ArrayLike, " queries"]
    """The column of each query's own entity. It lies past the last one where the answers are relations."""
    removed: Slices
    """Each query's filtered answers."""


def rank_answers(
    scores: Float[ArrayLike, "queries answers"],
    answer: Int[ArrayLike, " queries"],
    removed: Bool[ArrayLike, "queries answers"],
) -> Float[Array, " queries"]:
    """1 + the candidates that score higher + half of those that tie. NaN where a row has a non-finite score.

    Args:
        scores: of every candidate. Higher is better.
        answer: each query's true column.
        removed: the candidates that are filtered out, such as other true answers. The answer itself never is.
    """
    with unrounded(scores) as scores:
        return _rank_rows(scores, answer, removed)


@contextmanager
def unrounded(scores: ArrayLike) -> Iterator[Float[ArrayLike, "..."]]:
    """The scores as floats, in a context that keeps all their digits. JAX would round float64 into ties."""
    scores = scores if isinstance(scores, jax.Array | Sharded) else np.asarray(scores)
    is_narrow = jnp.issubdtype(scores.dtype, jnp.floating) and scores.dtype.itemsize <= 4
    if is_narrow or isinstance(scores, jax.core.Tracer):
        yield scores
    else:
        with jax.enable_x64():
            yield np.asarray(scores, np.float64)


@jit
def _rank_rows(scores: Array, answer: Array, removed: Array) -> Float[Array, " queries"]:
    row = jnp.arange(len(scores))
    rank, _ = _rank(jnp.where(removed, -jnp.inf, scores), row, answer, scores[row, answer])
    return jnp.where(jnp.isfinite(scores).all(axis=1), rank, jnp.nan)


@partial(jit, static_argnames="room")
@partitioned(axis=None)
def rank_batch(
    scores: Float[Array, "queries answers"],
    question: Question,
    true_answers: Int[Array, " index"],
    exclude_self: Bool[ArrayLike, ""],
    room: int,
) -> Outcome:
    """`question.removed` slices `true_answers`, and has at most `room` entries."""
    row, answer, own, removed = jax.tree.map(jnp.asarray, question)
    of_answer, at_own = scores[row, answer], (jnp.arange(len(scores)), own)
    # 0 times a score is NaN just where that is not finite. A CPU sums floats far sooner than it reduces booleans.
    is_finite = jnp.sum(0 * scores, axis=1) == 0
    filtered = fill_entries(scores, true_answers, removed, -jnp.inf, room)

    of_own = filtered.at[at_own].get(mode="fill", fill_value=-jnp.inf)
    others = filtered.at[at_own].set(-jnp.inf, mode="drop")
    self_first = of_own[row] > jnp.maximum(others.max(axis=1)[row], of_answer)

    rank, is_tied = _rank(others, row, answer, of_answer)
    own_competes = ~jnp.asarray(exclude_self) & (own[row] != answer)
    own_ties = own_competes & (of_own[row] == of_answer)
    rank += (own_competes & (of_own[row] > of_answer)) + own_ties / 2
    return Outcome(jnp.where(is_finite[row], rank, jnp.nan).astype(jnp.float32), is_tied | own_ties, self_first)


@jit
@partitioned(axis=None)
def rank_listed(
    scores: Float[Array, "queries answers"],
    row: Int[ArrayLike, " facts"],
    columns: Int[ArrayLike, "facts listed"],
    competes: Bool[ArrayLike, "facts listed"],
) -> Outcome:
    """Among some columns of each fact's row, of which the first is its answer's."""
    listed, facts = scores[jnp.asarray(row)[:, None], columns], jnp.arange(jnp.size(row))
    rank, is_tied = _rank(jnp.where(competes, listed, -jnp.inf), facts, jnp.zeros_like(facts), listed[:, 0])
    is_finite = jnp.isfinite(listed[:, 0]) & (jnp.isfinite(listed) | ~jnp.asarray(competes)).all(axis=1)
    return Outcome(jnp.where(is_finite, rank, jnp.nan), is_tied, jnp.full_like(rank, jnp.nan))


@partial(jit, static_argnames="room")
@partitioned(axis=None)
def top_of_batch(
    scores: Float[Array, "queries answers"],
    question: Question,
    true_answers: Int[Array, " index"],
    exclude_self: Bool[ArrayLike, ""],
    room: int,
) -> Int[Array, " facts"]:
    """`Outcome.top`, from the arguments of `rank_batch`. The answer wins a tie, and otherwise the lowest id."""
    row, answer, own, removed = jax.tree.map(jnp.asarray, question)
    is_excluded = exclude_self & (jnp.arange(scores.shape[1]) == own[:, None])
    others = jnp.where(is_excluded, -jnp.inf, fill_entries(scores, true_answers, removed, -jnp.inf, room))
    return jnp.where(scores[row, answer] >= others.max(axis=1)[row], answer, others.argmax(axis=1)[row])


def top_of_listed(
    scores: Float[np.ndarray, "facts listed"],
    columns: Int[np.ndarray, "facts listed"],
    competes: Bool[np.ndarray, "facts listed"],
) -> Int[np.ndarray, " facts"]:
    """`Outcome.top`, where the first column is the answer's. An earlier column wins a tie."""
    is_answer = np.arange(columns.shape[1]) == 0
    return columns[np.arange(len(columns)), np.where(competes | is_answer, scores, -np.inf).argmax(axis=1)]


def _rank(
    others: Float[Array, "queries answers"],
    row: Int[Array, " facts"],
    answer: Int[Array, " facts"],
    of_answer: Float[Array, " facts"],
) -> tuple[Float[Array, " facts"], Bool[Array, " facts"]]:
    """The ranks, and whether they are tied. Whatever is filtered out is minus infinity; the answer may be either."""

    def count(fact: tuple[Array, Array]) -> tuple[Array, Array]:
        row, score = fact
        return jnp.sum(others[row] > score, dtype=jnp.int32), jnp.sum(others[row] == score, dtype=jnp.int32)

    higher, same = jax.lax.map(count, (row, of_answer), batch_size=max(_RANKED_AT_ONCE // others.shape[1], 1))
    tied = same - (others[row, answer] == of_answer)
    return (1 + higher + tied / 2).astype(jnp.float32), tied > 0
