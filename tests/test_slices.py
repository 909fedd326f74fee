import jax
import numpy as np
import pytest

from tkg_jax.data.index import Slices
from tkg_jax.slices import expand

SLICES = Slices(start=np.array([7, 3, 1]), length=np.array([2, 0, 3]))


@pytest.mark.parametrize(
    ("skip", "rows", "positions", "valid"),
    [(0, [0, 0, 2, 2], [7, 8, 1, 2], [1, 1, 1, 1]), (3, [2, 2, 2, 2], [2, 3, 0, 0], [1, 1, 0, 0])],
)
def test_slices_are_laid_end_to_end_and_then_padded(skip, rows, positions, valid):
    entries = jax.jit(expand, static_argnums=1)(SLICES, 4, skip)
    assert [column.tolist() for column in entries] == [rows, positions, valid]
