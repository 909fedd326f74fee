"""The rank of an answer among its rivals."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int


@jax.jit
def rank_answers(
    scores: Float[ArrayLike, "queries answers"],
    answer: Int[ArrayLike, " queries"],
    removed: Bool[ArrayLike, "queries answers"],
) -> Float[Array, " queries"]:
    """1 + the rivals that score higher + half of those that tie. NaN where a row has a non-finite score.

    The rivals are all candidates but the answer and those `removed`.
    """
    scores, column = jnp.asarray(scores), jnp.asarray(answer)[:, None]
    own = jnp.take_along_axis(scores, column, axis=1)
    is_rival = ~jnp.asarray(removed) & (jnp.arange(scores.shape[1]) != column)
    ahead = jnp.where(scores > own, 1.0, jnp.where(scores == own, 0.5, 0.0))
    return 1 + jnp.where(jnp.isfinite(scores), jnp.where(is_rival, ahead, 0.0), jnp.nan).sum(axis=1)
