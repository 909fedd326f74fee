import numpy as np
import pytest

from tests.helpers import graph_of, random_facts
from tkg_jax import TkgError
from tkg_jax.evaluation import Evaluator, Protocol, ShortLists, Tail

GRAPH = graph_of(random_facts(0, count=400))


def short_lists(queries):
    """Small whole numbers, so that ties of every sort occur."""
    rng = np.random.default_rng([*queries.subject, *queries.relation])
    query, entity = np.nonzero(rng.random((len(queries.subject), 9)) < 0.4)
    scores, offsets, tail = (rng.integers(4, size=size).astype(float) for size in (len(query), len(queries.subject), 9))
    return ShortLists(query, entity, scores, offsets - 2, Tail(tail))


@pytest.mark.parametrize("exclude_self", [False, True])
@pytest.mark.parametrize("filter", ["time-aware", "static", "raw"])
def test_short_lists_rank_as_their_matrix_does(filter, exclude_self):
    evaluator = Evaluator(GRAPH, Protocol(filter=filter, exclude_self=exclude_self), mixed_times=True)
    short, dense = evaluator(short_lists), evaluator(lambda queries: np.asarray(short_lists(queries), np.float32))
    assert short.to_dict() == dense.to_dict() and short.to_frame().equals(dense.to_frame())
    assert short.tied > 0


def test_so_they_do_among_given_candidates():
    candidates = np.random.default_rng(0).integers(-1, 9, (len(GRAPH.test), 4))
    evaluator = Evaluator(GRAPH, candidates={"object": candidates}, mixed_times=True)
    assert evaluator(short_lists).to_dict() == evaluator(lambda queries: np.asarray(short_lists(queries))).to_dict()


def test_a_listed_nan_is_an_error():
    def broken(queries):
        lists = short_lists(queries)
        lists.score[0] = np.nan
        return lists

    with pytest.raises(TkgError, match="NaN or infinite"):
        Evaluator(GRAPH, mixed_times=True)(broken)


def test_a_sample_gives_the_ranks_of_its_facts():
    def by_id(queries):
        return np.tile(np.arange(9, dtype=np.float32), (len(queries.subject), 1))

    whole, sample = (Evaluator(GRAPH, mixed_times=True, sample=size)(by_id).to_frame() for size in (None, 10))
    assert len(sample) == 20 and len(sample.merge(whole.drop_duplicates())) == 20
