"""Leaving known answers out."""

import numpy as np
from jaxtyping import Float

from tkg_jax.data.index import Slices, Timeline


def strike_answers(scores: Float[np.ndarray, "queries answers"], known: Timeline, slices: Slices) -> None:
    """In place: each query's answers in its slice get minus infinity."""
    for row, start, length in zip(scores, np.asarray(slices.start), np.asarray(slices.length), strict=True):
        row[known.answers[start : start + length]] = -np.inf
