import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.helpers import graph_of, random_facts
from tkg_jax import Graph, TkgError
from tkg_jax._util.compile_time import count_compilations
from tkg_jax.evaluation import Evaluator, Protocol, metrics_of, rank_answers
from tkg_jax.evaluation.batches import default_batch_size

COLUMN = {"subject": 0, "relation": 1, "object": 2}
GRAPH = graph_of(random_facts(0, 400))
# Few distinct values, so that ties abound.
TABLE = np.random.default_rng(1).integers(0, 4, (9, 3, 9, 12)).astype(np.float32)


def table_scorer(queries):
    side, first, second, time, _ = queries
    by_side = {"object": TABLE, "subject": TABLE.transpose(2, 1, 0, 3), "relation": TABLE.transpose(0, 2, 1, 3)}
    return by_side[side][first, second, :, time]


def candidates_of(fact, side, filter):
    known = {tuple(f) if filter == "time-aware" else tuple(f[:3]) for f in GRAPH.facts.tolist()}
    for candidate in range(TABLE.shape[COLUMN[side]]):
        other = list(fact)
        other[COLUMN[side]] = candidate
        if other != fact and (filter == "raw" or not {tuple(other), tuple(other[:3])} & known):
            yield other


def brute_force_rank(fact, side, filter, exclude_self=False):
    is_filtered = exclude_self and side != "relation"
    others = [other for other in candidates_of(fact, side, filter) if not (is_filtered and other[0] == other[2])]
    return 1 + sum((np.sign(TABLE[*other] - TABLE[*fact]) + 1) / 2 for other in others)


@pytest.mark.parametrize("filter", ["time-aware", "raw"])
@pytest.mark.parametrize("exclude_self", [False, True])
def test_the_own_entity_and_ties_equal_brute_force(filter, exclude_self):
    result = Evaluator(GRAPH, Protocol("test", filter, exclude_self=exclude_self), relations=True, top_answers=True)(
        table_scorer
    )
    facts, self_first, tied = GRAPH.test.tolist(), [], []
    assert any(fact[0] == fact[2] for fact in facts), "an answer that is the own entity must keep its rank"
    for side in COLUMN:
        assert result.ranks[side].tolist() == [brute_force_rank(fact, side, filter, exclude_self) for fact in facts]
        for fact, top in zip(facts, result.top[side], strict=True):
            is_filtered = exclude_self and side != "relation"
            others = [
                other for other in candidates_of(fact, side, filter) if not (is_filtered and other[0] == other[2])
            ]
            assert top == max([fact, *others], key=lambda one: TABLE[*one])[COLUMN[side]]
    for fact, side in itertools.product(facts, ["subject", "object"]):
        own = [TABLE[*other] for other in candidates_of(fact, side, filter) if other[0] == other[2]]
        others = [TABLE[*other] for other in candidates_of(fact, side, filter) if other[0] != other[2]]
        self_first.append(max(own, default=-1) > max([*others, TABLE[*fact]]))
        tied.append(TABLE[*fact] in (others if exclude_self else others + own))
    assert 0 < np.mean(self_first) < np.mean(tied) < 1
    assert (result.self_first, result.tied) == pytest.approx((np.mean(self_first), np.mean(tied)))


@pytest.mark.parametrize("filter", ["time-aware", "static"])
def test_batches_of_mixed_times_rank_alike(filter):
    protocol = Protocol(filter=filter, history=None)
    mixed = Evaluator(GRAPH, protocol, mixed_times=True)
    assert [set(batch.queries.time) for batch in mixed.batches["object"]] == [{10, 11}]
    assert mixed(table_scorer).to_dict() == Evaluator(GRAPH, protocol)(table_scorer).to_dict()
    for history, cutoffs in ("single-step", {10, 11}), ("multi-step", {10}):
        (batch,) = Evaluator(GRAPH, Protocol(history=history), mixed_times=True).batches["object"]
        assert set(batch.queries.horizon) == cutoffs and (batch.queries.horizon <= batch.queries.time).all()


@pytest.mark.parametrize("widen", [lambda x: 1 + 1e-12 * x.astype(float), lambda x: 2**40 + x.astype(int)])
def test_scores_keep_all_their_digits(widen):
    assert (
        Evaluator(GRAPH)(lambda queries: widen(table_scorer(queries))).metrics == Evaluator(GRAPH)(table_scorer).metrics
    )
    assert rank_answers(widen(np.array([[1, 3, 2, 2]])), np.array([2]), np.zeros((1, 4), bool)).tolist() == [2.5]


def test_ranking_in_chunks_changes_nothing(monkeypatch):
    whole = Evaluator(GRAPH)(table_scorer).to_dict()
    monkeypatch.setattr("tkg_jax.evaluation.ranks._RANKED_AT_ONCE", 20)
    assert Evaluator(GRAPH, batch_size=7)(table_scorer).to_dict() == whole


@pytest.mark.parametrize("filter", ["time-aware", "static", "raw"])
@pytest.mark.parametrize("batch_size", [5, None])
def test_ranks_equal_brute_force(filter, batch_size):
    result = Evaluator(GRAPH, Protocol("test", filter), relations=True, batch_size=batch_size)(table_scorer)
    for side in COLUMN:
        assert result.ranks[side].tolist() == [brute_force_rank(fact, side, filter) for fact in GRAPH.test.tolist()]
    assert result.metrics["queries"] == 2 * len(GRAPH.test), "relation queries stay out of the total"
    assert len(result.to_frame()) == 3 * len(GRAPH.test)


@pytest.mark.parametrize(
    ("split", "history", "cutoffs"),
    [
        ("test", "single-step", {10: 10, 11: 11}),
        ("test", "multi-step", {10: 10, 11: 10}),
        ("test", "train-only", {10: 8, 11: 8}),
        ("valid", "single-step", {8: 8, 9: 9}),
        ("valid", "multi-step", {8: 8, 9: 8}),
    ],
)
def test_history_modes(split, history, cutoffs):
    seen = set()

    def scorer(queries):
        seen.add((queries.time, queries.horizon))
        return table_scorer(queries)

    result = Evaluator(GRAPH, Protocol(split, history=history))(scorer)
    assert seen == set(cutoffs.items())
    repeated = [
        any(other[:3] == fact[:3] and other[3] < cutoffs[fact[3]] for other in GRAPH.facts.tolist())
        for fact in GRAPH.split(split).tolist()
    ]
    ranks = np.stack([result.ranks["object"], result.ranks["subject"]])
    assert result.by_answer["repeated"] == metrics_of(ranks[:, repeated].ravel())
    assert result.by_answer["new"]["queries"] == 2 * repeated.count(False)


@pytest.mark.parametrize(("history", "unseen"), [("single-step", [0, 1, 0, 1]), (None, [0, 1, 1, 1])])
def test_scores_by_relation_and_by_unseen_entity_and_the_table_with_names(history, unseen):
    """Entity c first appears at time 2, and d at time 3. Lower ids score higher."""
    test = np.array([[1, 0, 0, 2], [0, 1, 2, 2], [2, 1, 1, 3], [3, 1, 0, 3]])
    graph = Graph(tuple("abcd"), ("r", "s"), np.array([[0, 0, 1, 0]]), np.array([[0, 0, 1, 1]]), test)
    evaluator = Evaluator(graph, Protocol(history=history), sides=["object"], top_answers=True)
    result, ranks = evaluator(lambda q: np.tile(-np.arange(4.0), (len(q.subject), 1))), np.array([1, 3, 2, 1])
    unseen = np.array(unseen, bool)
    assert result.to_dict()["by_entity"] == {"seen": metrics_of(ranks[~unseen]), "unseen": metrics_of(ranks[unseen])}
    assert list(result.to_dict()["by_relation"].items()) == [("s", metrics_of(ranks[1:])), ("r", metrics_of(ranks[:1]))]
    second = result.to_frame(names=True).iloc[1].tolist()
    assert second == ["a", "s", "c", graph.calendar.label(2), "object", False, 3, True, "a"]


def test_a_query_with_very_many_answers():
    hub = np.array([[0, 0, answer, 2] for answer in range(50)])
    graph = Graph(tuple(map(str, range(50))), ("r",), hub * [1, 1, 1, 0], hub // [1, 1, 1, 2], hub)
    result = Evaluator(graph, Protocol(filter="raw"))(lambda q: np.tile(-np.arange(50.0), (len(q.subject), 1)))
    assert result.ranks["object"].tolist() == list(range(1, 51))


@pytest.mark.parametrize(
    ("memory", "sizes"), [(None, [2048, 144, 32]), (2**34, [8192, 6704, 64])], ids=["cpu", "accelerator"]
)
def test_the_default_batch_shrinks_as_the_entities_grow(monkeypatch, memory, sizes):
    monkeypatch.setattr("tkg_jax.evaluation.batches.accelerator_bytes", lambda: memory)
    assert [default_batch_size(entities) for entities in (10, 10_000, 1_000_000)] == sizes


def test_progress_rises_evenly_to_one():
    shares = []
    Evaluator(GRAPH)(table_scorer, shares.append)
    assert shares == [0.25, 0.5, 0.75, 1]


def test_without_a_history_an_answer_is_repeated_only_if_training_has_it():
    result, trained = Evaluator(GRAPH, Protocol(history=None))(table_scorer), GRAPH.train[:, :3].tolist()
    assert result.repeated.tolist() == [triple in trained for triple in GRAPH.test[:, :3].tolist()]


def test_metrics_on_paper():
    expected = {"queries": 4, "mrr": (1 + 2 / 3 + 1 / 4 + 1 / 20) / 4, "mr": 6.625}
    expected |= {"hits@1": 0.25, "hits@3": 0.5, "hits@10": 0.75}
    assert metrics_of(np.array([1, 1.5, 4, 20])) == pytest.approx(expected)


def test_a_constant_scorer_lands_at_chance():
    result = Evaluator(GRAPH, Protocol(filter="raw"))(lambda queries: np.zeros((len(queries.subject), 9)))
    assert (result.metrics["mr"], result.metrics["hits@3"]) == (5, 0)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_non_finite_score_is_an_error(value):
    with pytest.raises(TkgError, match="NaN or infinite"):
        Evaluator(GRAPH)(lambda queries: np.where(np.arange(9) == 4, value, table_scorer(queries)))


def test_scores_of_the_wrong_shape_are_refused():
    with pytest.raises(TkgError, match="scorer must return"):
        Evaluator(GRAPH)(lambda queries: table_scorer(queries)[:, :5])


def test_compilations_do_not_grow_with_the_snapshots(compilations):
    facts = random_facts(0, 6000, entities=101, times=100)
    facts[:, 3] = np.minimum(facts[:, 3], np.roll(facts[:, 3], 1))
    evaluator = Evaluator(graph_of(facts, entities=101))
    with compilations() as compiled:
        evaluator(lambda queries: np.zeros((len(queries.subject), 101), np.float32))
    assert 1 <= len(compiled) <= 6


def test_warming_up_compiles_the_one_program_that_ranks_both_sides_of_both_splits():
    # Snapshots of very different sizes, on a number of entities that no other test has compiled for.
    rng, times = np.random.default_rng(0), np.repeat(np.arange(6), [50, 700, 300, 400, 7, 3])
    facts = np.column_stack([rng.integers(size, size=len(times)) for size in (53, 5, 53)] + [times])
    splits = (facts[times // 2 == split] for split in range(3))
    graph, asked = Graph(tuple(map(str, range(53))), tuple("abcde"), *splits), []

    def scorer(queries):
        asked.append(queries.side)
        return np.zeros((len(queries.subject), 53), np.float32)

    validator = Evaluator(graph, Protocol("valid"), batch_size=64, sample=100)
    with count_compilations(all_threads=True) as warming, ThreadPoolExecutor() as threads:
        threads.submit(validator.warm_up, scorer).result()
    assert (warming.count, asked) == (1, ["object", "subject"])
    with count_compilations() as later:
        validator(scorer), Evaluator(graph, batch_size=64)(scorer)
    assert later.names == []
