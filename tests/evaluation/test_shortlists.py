from dataclasses import replace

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
    evaluator = Evaluator(GRAPH, Protocol(filter=filter, exclude_self=exclude_self), mixed_times=True, top_answers=True)
    short, dense = evaluator(short_lists), evaluator(lambda queries: np.asarray(short_lists(queries), np.float32))
    assert short.to_dict() == dense.to_dict() and short.to_frame().equals(dense.to_frame())
    assert short.tied > 0


def test_so_they_do_among_given_candidates():
    candidates = np.random.default_rng(0).integers(-1, 9, (len(GRAPH.test), 4))
    evaluator = Evaluator(GRAPH, candidates={"object": candidates}, mixed_times=True, top_answers=True)
    assert evaluator(short_lists).to_dict() == evaluator(lambda queries: np.asarray(short_lists(queries))).to_dict()


def test_a_batch_that_lists_nothing_is_ranked_by_the_tail():
    def only_tail(queries):
        none = np.zeros(0, int)
        return replace(short_lists(queries), query=none, entity=none, score=np.zeros(0))

    evaluator = Evaluator(GRAPH, mixed_times=True)
    assert evaluator(only_tail).to_dict() == evaluator(lambda q: np.asarray(only_tail(q), np.float32)).to_dict()


def test_a_short_list_gives_its_matrix_and_its_tail_gives_groups():
    tail = Tail(np.array([0.0, 3, 1, 2]))
    lists = ShortLists(np.array([0, 0]), np.array([3, 1]), np.array([7.0, 8]), np.array([10.0, 20]), tail)
    matrix = lists.__array__(np.float32)
    assert (matrix.tolist(), matrix.dtype) == ([[10, 8, 11, 7], [20, 23, 21, 22]], np.float32)
    members, totals = zip(*tail.by_group(np.array([1, 0, 1, 0])), strict=True)
    assert np.array(members).tolist() == [[1, 3], [2, 0]]
    assert totals == pytest.approx((np.e**3 + np.e**2, np.e + 1))


@pytest.mark.parametrize("part", ["score", "offset", "tail"])
def test_a_nan_in_any_part_is_an_error(part):
    def broken(queries):
        lists = short_lists(queries)
        if part == "tail":
            return replace(lists, tail=Tail(np.append(np.nan, lists.tail.scores[1:])))
        getattr(lists, part)[0] = np.nan
        return lists

    with pytest.raises(TkgError, match="NaN or infinite"):
        Evaluator(GRAPH, mixed_times=True)(broken)


def test_a_sample_gives_the_ranks_of_its_facts():
    def by_id(queries):
        return np.tile(np.arange(9, dtype=np.float32), (len(queries.subject), 1))

    whole, sample = (Evaluator(GRAPH, mixed_times=True, sample=size)(by_id).to_frame() for size in (None, 10))
    assert len(sample) == 20 and len(sample.merge(whole.drop_duplicates())) == 20
