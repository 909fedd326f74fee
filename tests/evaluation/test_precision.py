import numpy as np
import pytest

from tests.helpers import graph_of, random_facts
from tkg_jax.evaluation import Evaluator
from tkg_jax.evaluation.precision import object_pairs


def area_under_steps(true, false):
    """The sum over the thresholds of the precision times the gain in recall."""
    area = recall = 0
    for threshold in sorted({*true, *false}, reverse=True):
        found, wrong = np.sum(true >= threshold), np.sum(false >= threshold)
        area, recall = area + (found / len(true) - recall) * found / (found + wrong), found / len(true)
    return area


def test_the_average_precision_is_the_mean_over_batches_of_200_with_ties():
    facts = random_facts(0, count=2000)
    graph, table = graph_of(facts[facts[:, 2] > 1]), np.random.default_rng(0).integers(5, size=(9, 3, 9)).astype(float)
    result = Evaluator(graph, sides=["object"], precision=True)(
        lambda queries: table[queries.subject, queries.relation]
    )
    pairs = object_pairs(graph, "test")
    assert 200 < len(pairs) < 400 and set(pairs[:, 1]) == set(range(2, 9))
    scores = table[graph.test[:, [0]], graph.test[:, [1]], pairs]
    expected = np.mean([area_under_steps(*batch.T) for batch in (scores[:200], scores[200:])])
    assert result.to_dict()["average_precision"] == pytest.approx(expected)
