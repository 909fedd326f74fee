import numpy as np
from cygnet_protocol import faulty_ranks

from tkg_jax import Graph


def test_an_answer_scored_earlier_in_the_batch_is_no_longer_filtered_out():
    test = np.array([[0, 0, 1, 2], [0, 0, 2, 2], [0, 0, 3, 3], [0, 0, 3, 4]])
    graph = Graph(tuple("abcde"), ("r",), np.array([[0, 0, 0, 0]]), np.array([[4, 0, 4, 1]]), test)

    def scorer(queries):
        return np.tile(-np.arange(5.0), (len(queries.subject), 1))

    assert faulty_ranks(scorer, graph, "object").tolist() == [1, 2, 3, 3]
    assert faulty_ranks(scorer, graph, "object", batch_rows=2).tolist() == [1, 2, 1, 1]
