"""The rank of an answer among its rivals."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int


class Standing(NamedTuple):
    """How many rivals score higher than the answer, and how many the same."""

    higher: Float[Array, " queries"]
    """NaN where the row has a non-finite score."""
    tied: Float[Array, " queries"]

    @property
    def rank(self) -> Float[Array, " queries"]:
        return 1 + self.higher + self.tied / 2


def count_rivals(
    scores: Float[ArrayLike, "queries answers"],
    answer: Int[ArrayLike, " queries"],
    removed: Bool[ArrayLike, "queries answers"],
) -> Standing:
    """The rivals are all candidates but the answer and those `removed`."""
    scores, column = jnp.asarray(scores), jnp.asarray(answer)[:, None]
    of_answer = jnp.take_along_axis(scores, column, axis=1)
    is_rival = ~jnp.asarray(removed) & (jnp.arange(scores.shape[1]) != column)
    higher = jnp.where(jnp.isfinite(scores), is_rival & (scores > of_answer), jnp.nan)
    tied = is_rival & (scores == of_answer)
    return Standing(higher.sum(axis=1), tied.sum(axis=1, dtype=higher.dtype))


@jax.jit
def rank_answers(
    scores: Float[ArrayLike, "queries answers"],
    answer: Int[ArrayLike, " queries"],
    removed: Bool[ArrayLike, "queries answers"],
) -> Float[Array, " queries"]:
    """1 + the rivals that score higher + half of those that tie. NaN where a row has a non-finite score.

    The rivals are all candidates but the answer and those `removed`.
    """
    return count_rivals(scores, answer, removed).rank
