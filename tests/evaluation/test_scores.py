"""The best answers and the totals of both kinds of scores, against a loop over the matrix."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

from tkg_jax.evaluation import ShortLists, Tail
from tkg_jax.evaluation.scores import Eligible, Scores

QUERIES, ENTITIES = 40, 30


@pytest.mark.parametrize("listed_share", [0, 0.15, 1])
@pytest.mark.parametrize("stored", [lambda lists: lists, np.asarray, lambda lists: jnp.asarray(np.asarray(lists))])
def test_the_top_and_the_total_are_those_of_the_eligible_answers_and_ties_go_by_id(stored, listed_share):
    rng = np.random.default_rng(0)
    query, entity = np.nonzero(rng.random((QUERIES, ENTITIES)) < listed_share)
    score, offset, tail = (rng.integers(4, size=size).astype(float) for size in (len(query), QUERIES, ENTITIES))
    lists = ShortLists(query, entity, score, offset - 2, Tail(tail))
    group, allows = rng.integers(-1, 2, ENTITIES), rng.random((QUERIES, 2)) < 0.7
    eligible = Eligible(group, allows, rng.integers(-1, ENTITIES, QUERIES))
    is_hidden, some = rng.random((QUERIES, ENTITIES)) < 0.2, np.array([1, 4, 5, 9, 20])

    scores, matrix = Scores.of(stored(lists)), np.asarray(lists)
    totals = scores.log_total(eligible)
    for among in None, some:
        ids, best = scores.without(np.nonzero(is_hidden)).top(3, eligible, among)
        for row in range(QUERIES):
            may = [e for e in range(ENTITIES) if group[e] >= 0 and allows[row, group[e]] and e != eligible.barred[row]]
            assert totals[row] == pytest.approx(logsumexp(matrix[row, may]) if may else 0, abs=1e-5)
            shown = [e for e in may if not is_hidden[row, e] and (among is None or e in among)]
            expected = sorted(shown, key=(-matrix[row]).__getitem__)[:3]
            assert ids[row, best[row] > -np.inf].tolist() == expected
            assert best[row, : len(expected)].tolist() == matrix[row, expected].tolist()
