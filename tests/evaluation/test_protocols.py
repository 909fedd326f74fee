"""Online learning, the time of a fact, and scores and candidates from elsewhere."""

import json
from dataclasses import replace

import numpy as np
import pytest

import tkg_jax
from tests.helpers import files_in, graph_of, random_facts, trainer_of, weights_of, write_folder
from tkg_jax import TkgError
from tkg_jax.data import Graph, orient
from tkg_jax.evaluation import Evaluator, Protocol, Queries

FACTS = random_facts(0)
GRAPH, SIDES = graph_of(FACTS), ("object", "subject")
RNG = np.random.default_rng(0)
SCORES = {side: RNG.integers(4, size=(len(GRAPH.test), 9)) for side in SIDES}
LISTED = {side: RNG.integers(-1, 9, size=(len(GRAPH.test), 5)) for side in SIDES}


def by_hand(side, filter, exclude_self, scores, listed=None):
    known = orient(FACTS, side).tolist()
    for number, (s, r, o, t) in enumerate(orient(GRAPH.test, side).tolist()):
        true = {
            c for *query, c, when in known if query == [s, r] and filter != "raw" and (when == t or filter == "static")
        }
        struck = true | {o, -1} | ({s} if exclude_self else set())
        row, candidates = scores[number], range(9) if listed is None else listed[number]
        rivals = np.array([row[c] for c in candidates if c not in struck])
        yield 1 + np.sum(rivals > row[o]) + np.sum(rivals == row[o]) / 2


@pytest.mark.parametrize(("filter", "exclude_self"), [("time-aware", False), ("static", True), ("raw", False)])
def test_given_scores_and_candidates_are_ranked_as_by_hand(filter, exclude_self):
    protocol = dict(filter=filter, exclude_self=exclude_self)
    answers = {side: orient(GRAPH.test, side)[:, 2:3] for side in SIDES}
    of_lists = {side: np.take_along_axis(SCORES[side], np.hstack([answers[side], LISTED[side]]), 1) for side in SIDES}
    of_lists["object"] = np.where(np.hstack([answers["object"], LISTED["object"]]) < 0, np.nan, of_lists["object"])
    among_all = tkg_jax.evaluate_scores(GRAPH, SCORES, **protocol)
    among_listed = tkg_jax.evaluate_scores(GRAPH, of_lists, candidates=LISTED, **protocol)
    table = RNG.integers(4, size=(9, 9))
    of_scorer = Evaluator(GRAPH, Protocol(**protocol), candidates=LISTED)(lambda queries: table[queries.subject])
    for side in SIDES:
        assert among_all.ranks[side].tolist() == list(by_hand(side, *protocol.values(), SCORES[side]))
        assert among_listed.ranks[side].tolist() == list(by_hand(side, *protocol.values(), SCORES[side], LISTED[side]))
        rows = table[orient(GRAPH.test, side)[:, 0]]
        assert of_scorer.ranks[side].tolist() == list(by_hand(side, *protocol.values(), rows, LISTED[side]))
    assert among_listed.to_dict()["protocol"]["rivals"] == "listed" and "rivals" not in among_all.to_dict()["protocol"]


def test_another_program_gets_the_facts_and_returns_scores(command, tmp_path):
    data = write_folder(tmp_path / "data", GRAPH)
    assert command("facts", data, "--out", tmp_path / "facts.npz")[0] == 0
    with np.load(tmp_path / "facts.npz") as facts:
        np.savez(tmp_path / "scores.npz", object=np.eye(len(facts["entities"]))[facts["test"][:, 2]])
    result = json.loads(command("score", data, "--scores", tmp_path / "scores.npz", "--json")[1])
    assert (result["mrr"], result["queries"], list(result["by_side"])) == (1, len(GRAPH.test), ["object"])


@pytest.mark.parametrize(
    ("scores", "candidates", "cause"),
    [
        ({"object": SCORES["object"].T}, None, rf"Give \({len(GRAPH.test)}, 9\)"),
        ({"object": SCORES["object"][0]}, None, "Give a matrix"),
        ({"object": np.where(np.arange(len(GRAPH.test))[:, None] == 3, np.nan, SCORES["object"])}, None, r"NaN.*\[3\]"),
        ({"object": SCORES["object"].astype(str)}, None, "Give real numbers"),
        ({"tail": SCORES["object"]}, None, "Name them object and subject"),
        (SCORES["object"], None, "name no side"),
        (SCORES, {"object": LISTED["object"]}, "for the same sides"),
        (SCORES, LISTED, "the answer's score before"),
        (SCORES, {side: LISTED[side] + 1 for side in SIDES}, "Use ids from 0 to 8"),
        (SCORES, {side: [[1], [1, 2]] for side in SIDES}, "differ in length"),
        (__file__, None, "no archive of numbers"),
    ],
)
def test_wrong_scores_get_one_line(scores, candidates, cause):
    with pytest.raises(TkgError, match=cause):
        tkg_jax.evaluate_scores(GRAPH, scores, candidates=candidates)


def test_on_a_random_split_an_answer_is_repeated_if_training_has_it():
    graph = Graph(GRAPH.entities, GRAPH.relations, FACTS[:120], FACTS[120:160], FACTS[160:])
    result = Evaluator(graph)(lambda queries: np.zeros((len(queries.subject), 9), np.float32))
    assert result.repeated.tolist() == [triple in graph.train[:, :3].tolist() for triple in graph.test[:, :3].tolist()]


def test_the_time_of_a_fact_is_ranked_among_the_times_at_which_it_does_not_hold(runs):
    run = runs("tcomplex")
    graph, known = run.graph, run.graph.facts.tolist()
    scores = np.asarray(run.predictor.score_times(graph.test[:, :3]))
    expected = [
        1 + sum(row[other] > row[t] for other in range(graph.num_times) if [s, r, o, other] not in known)
        for (s, r, o, t), row in zip(graph.test.tolist(), scores, strict=True)
    ]
    result = tkg_jax.evaluate(run, times=True)
    assert result.ranks["time"].tolist() == expected and result.metrics == tkg_jax.evaluate(run).metrics
    for model in "distmult", "cygnet":
        with pytest.raises(TkgError, match="cannot say when"):
            tkg_jax.evaluate(runs(model), times=True)


def test_online_evaluation_learns_and_leaves_the_run_as_it_was(cygnet_run):
    files, plain = files_in(cygnet_run.path), tkg_jax.evaluate(cygnet_run).ranks["object"]
    resting, learning = (tkg_jax.evaluate(cygnet_run, history="online", online_rate=rate) for rate in (0, 0.05))
    assert learning.protocol.history == "online" and (learning.ranks["object"] != plain).any()
    np.testing.assert_array_equal(resting.ranks["object"], plain)
    np.testing.assert_array_equal(tkg_jax.evaluate(cygnet_run).ranks["object"], plain)
    assert files_in(cygnet_run.path) == files


@pytest.mark.parametrize("model", ["cygnet", "know-evolve"])
def test_no_online_score_has_learned_from_its_own_snapshot(model):
    def scores_at_10(facts, rate=0.1):
        trainer = trainer_of(model, graph_of(facts), dim=4)
        scorer, ids = trainer.predictor(weights_of(trainer)).online_scorer(rate), np.arange(3)
        return [np.array(scorer(Queries("object", ids, ids, time, time))) for time in (9, 10)][-1]

    answers_shuffled = np.column_stack([FACTS[:, :2], (FACTS[:, 2] + 1) % 9, FACTS[:, 3]]).astype(np.int32)
    found = scores_at_10(FACTS)
    np.testing.assert_allclose(scores_at_10(np.where(FACTS[:, 3:] < 10, FACTS, answers_shuffled)), found, atol=1e-4)
    assert np.abs(scores_at_10(FACTS, rate=0) - found).max() > 0.01


def test_what_cannot_learn_online_says_so(runs):
    for model, cause in ("recurrency", "cannot learn online"), ("distmult", "reads no history"):
        with pytest.raises(TkgError, match=cause):
            tkg_jax.evaluate(runs(model), history="online")
    with pytest.raises(TkgError, match="--online-rate is for --history online"):
        tkg_jax.evaluate(runs("recurrency"), online_rate=0.1)
    assert replace(Protocol(), history="online").cutoffs(GRAPH).tolist() == GRAPH.test[:, 3].tolist()
