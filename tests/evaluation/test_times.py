import numpy as np

from tests.helpers import graph_of, random_facts
from tkg_jax.evaluation import Protocol
from tkg_jax.evaluation.times import rank_times


def test_among_very_many_times_few_facts_are_scored_at_once():
    graph = graph_of(random_facts(0, 60, entities=40, times=400_000), 40, valid_from=10**5, test_from=2 * 10**5)
    sizes = []

    def earliest_first(triples):
        sizes.append(len(triples) * graph.num_times)
        return np.tile(-np.arange(graph.num_times, dtype=np.float32), (len(triples), 1))

    np.testing.assert_array_equal(rank_times(graph, Protocol(filter="raw"), earliest_first), 1 + graph.test[:, 3])
    assert max(sizes) <= 2_000_000
