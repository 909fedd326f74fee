"""Fitting saved weights to a graph that has gained entities, relations or times since."""

from typing import Literal

import numpy as np
from jaxtyping import PyTree

from tkg_jax._util.errors import require

Newcomers = Literal["mean", "constant"]
"""What a new row starts as: the mean of the old rows, or zero."""


def grow(saved: np.ndarray, wanted: PyTree, with_another_relation: PyTree, newcomers: Newcomers) -> np.ndarray:
    """Lengthen an array to the shape of `wanted`.

    An axis of relations is made of blocks, such as the relations and then their inverses, and each block grows.
    How much one more relation would add to the axis tells their number.
    """
    for axis, (size, larger) in enumerate(zip(wanted.shape, with_another_relation.shape, strict=True)):
        if missing := size - saved.shape[axis]:
            require(missing > 0, "its arrays do not fit the run's settings")
            blocks = max(larger - size, 1)
            parts = saved.reshape(*saved.shape[:axis], blocks, -1, *saved.shape[axis + 1 :])
            padding = [(0, missing // blocks * (other == axis + 1)) for other in range(parts.ndim)]
            saved = np.pad(parts, padding, newcomers).reshape(*saved.shape[:axis], size, *saved.shape[axis + 1 :])
    return saved
