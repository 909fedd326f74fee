import numpy as np
import pytest

from tests.helpers import random_facts
from tkg_jax.history import HistoryIndex, dense_rows


@pytest.mark.parametrize("seed", range(5))
def test_dense_rows_equal_a_scan_of_the_past(seed):
    facts, queries = random_facts(seed, 60), random_facts(seed + 100, 50, entities=11)
    index = HistoryIndex(facts)
    expected = np.zeros((50, 11), bool)
    for row, (s, r, _, t) in zip(expected, queries, strict=True):
        row[facts[(facts[:, 0] == s) & (facts[:, 1] == r) & (facts[:, 3] < t), 2]] = True
    for timeline in index.vocabulary, index.occurrences:
        slices = timeline.before(queries[:, 0], queries[:, 1], queries[:, 3])
        np.testing.assert_array_equal(dense_rows(timeline.answers, slices, 11), expected)
    np.testing.assert_array_equal(index.is_repeated(queries, queries[:, 3]), expected[np.arange(50), queries[:, 2]])


def test_slices_longer_than_a_chunk():
    facts = np.array([[s, 0, o, 0] for s in range(3) for o in range(s, 9000, s + 1)])
    timeline = HistoryIndex(facts).vocabulary
    rows = dense_rows(timeline.answers, timeline.before(np.array([2, 7, 0, 1]), np.zeros(4, int), 1), 9001)
    assert rows.sum(axis=1).tolist() == [3000, 0, 9000, 4500]
    assert np.flatnonzero(rows[0]).tolist() == list(range(2, 9000, 3))


def test_large_ids_do_not_collide():
    facts = np.array([[9_999_999, 9_999_999, 1, 9_999_998], [9_999_999, 0, 2, 0]], np.int32)
    timeline = HistoryIndex(facts).vocabulary
    start, count = timeline.before(facts[:, 0], facts[:, 1], 9_999_999)
    assert (timeline.answers[start].tolist(), count.tolist()) == ([1, 2], [1, 1])
