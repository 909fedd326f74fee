import jax
import numpy as np
import pytest

from tests.helpers import random_facts
from tkg_jax import TkgError
from tkg_jax.data.index import HistoryIndex, Slices
from tkg_jax.slices import dense_counts, expand

SLICES = Slices(start=np.array([7, 3, 1]), length=np.array([2, 0, 3]))


@pytest.mark.parametrize(
    ("skip", "rows", "positions", "valid"),
    [(0, [0, 0, 2, 2], [7, 8, 1, 2], [1, 1, 1, 1]), (3, [2, 2, 2, 2], [2, 3, 0, 0], [1, 1, 0, 0])],
)
def test_slices_are_laid_end_to_end_and_then_padded(skip, rows, positions, valid):
    entries = jax.jit(expand, static_argnums=1)(SLICES, 4, skip)
    assert [column.tolist() for column in entries] == [rows, positions, valid]


def test_dense_counts_equal_a_scan_of_the_past():
    facts, (subject, relation, _, cutoff) = np.unique(random_facts(0, 600), axis=0), random_facts(1, 20, entities=11).T
    past = HistoryIndex(facts).occurrences

    def scan(half_life):
        counts = np.zeros((20, 9))
        for s, r, o, t in facts:
            counts[:, o] += ((subject == s) & (relation == r) & (t < cutoff)) * 2 ** ((t + 1 - cutoff) / half_life)
        return counts

    assert scan(np.inf).max() > 1
    np.testing.assert_array_equal(dense_counts(past, subject, relation, cutoff, 9), scan(np.inf))
    found, slope = jax.jvp(lambda half_life: dense_counts(past, subject, relation, cutoff, 9, half_life), [3.0], [1.0])
    np.testing.assert_allclose(found, scan(3), rtol=1e-5)
    np.testing.assert_allclose(slope, (scan(3 + 1e-5) - scan(3 - 1e-5)) / 2e-5, atol=1e-5)
    with pytest.raises(TkgError, match="half_life must be above 0"):
        dense_counts(past, subject, relation, cutoff, 9, 0)
