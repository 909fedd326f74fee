import numpy as np
import pytest

import tkg_jax
from tests.helpers import graph_of, random_facts
from tkg_jax._util.settings import Settings
from tkg_jax.evaluation import Evaluator, Protocol, Queries
from tkg_jax.forecasting.baselines.recurrency import ALPHAS, DECAYS, Recurrency
from tkg_jax.forecasting.baselines.recurrency_search import rank_validation
from tkg_jax.forecasting.baselines.recurrency_trainer import RecurrencyTrainer
from tkg_jax.training import devices


@pytest.mark.parametrize(("time", "cutoff"), [(10, 10), (11, 8)])
@pytest.mark.parametrize("table_fits", [True, False])
def test_scores_match_the_formula(time, cutoff, table_fits, monkeypatch):
    monkeypatch.setattr(devices, "memory_bytes", lambda: 10**9 if table_fits else 100)
    facts = np.unique(random_facts(0, 300), axis=0)
    decay, alpha = np.array([0, 0.1, 1.0001, 0.5, 0.02, 0]), np.array([1, 0.9, 0.5, 0, 0.99, 0.1])
    params = Recurrency(*(np.float32(values) for values in (decay, alpha)))
    scorer = RecurrencyTrainer("recurrency", graph_of(facts), Settings()).predictor(params).score
    subjects, relations = np.divmod(np.arange(27), 3)
    for side, (known, asked, offset) in {"object": (0, 2, 0), "subject": (2, 0, 3)}.items():
        expected = np.zeros((27, 9))
        for row, s, r in zip(expected, subjects, relations, strict=True):
            past, rate = facts[(facts[:, 1] == r) & (facts[:, 3] < cutoff)], decay[r + offset]
            own = past[past[:, known] == s]
            psi = np.bincount(own[:, asked], 2 ** (-rate * (time - own[:, 3])), 9)
            psi = psi / np.sum(2 ** (-rate * (time - np.arange(cutoff))))
            row[:] = alpha[r + offset] * psi + (1 - alpha[r + offset]) * np.bincount(past[:, asked], None, 9) / len(
                past
            )
        np.testing.assert_allclose(scorer(Queries(side, subjects, relations, time, cutoff)), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("filter", "history"), [("time-aware", "single-step"), ("static", "multi-step"), ("raw", "single-step")]
)
@pytest.mark.parametrize("exclude_self", [False, True])
def test_the_search_ranks_as_the_evaluator_does(filter, history, exclude_self):
    graph = graph_of(random_facts(1, 150), entities=11, relations=4)
    protocol = Protocol("valid", filter, history, exclude_self=exclude_self)
    rng, trainer = np.random.default_rng(0), RecurrencyTrainer("recurrency", graph, Settings())
    trials = [Recurrency(*np.float32([rng.choice(DECAYS, 8), rng.choice([0, 0.1, 0.9, 1], 8)])) for _ in range(6)]
    for trial, found in zip(trials, rank_validation(graph, protocol, trials), strict=True):
        ranks = Evaluator(graph, protocol)(trainer.predictor(trial).score).ranks
        assert found.tolist() == [*ranks["object"], *ranks["subject"]]


def test_old_answers_keep_their_order():
    """Entity 1 came once, and 2 earlier but three times. Their weights are near 2^-500, which no float32 holds."""
    past = [[0, 0, 1, 4], [0, 0, 2, 1], [0, 0, 2, 2], [0, 0, 2, 3], [0, 0, 3, 0]]
    asked = [[0, 0, answer, 1000] for answer in (1, 2, 3)]
    graph = graph_of(np.array([*past, *asked, [0, 0, 1, 1001]]), valid_from=1000, test_from=1001)
    params, protocol = Recurrency(np.full(6, 0.5, np.float32), np.ones(6, np.float32)), Protocol("valid", "raw")
    scorer = RecurrencyTrainer("recurrency", graph, Settings()).predictor(params).score
    assert Evaluator(graph, protocol)(scorer).ranks["object"].tolist() == [2, 1, 3]
    assert rank_validation(graph, protocol, [params])[0, :3].tolist() == [2, 1, 3]


def test_the_grids_rise_from_zero_to_one():
    """From no decay to halving at each step, and from popularity alone to recurrence alone."""
    for grid in DECAYS, ALPHAS:
        assert (np.diff(grid) > 0).all() and (grid[0], grid[-1]) == pytest.approx((0, 1), abs=1e-3)


def test_each_relation_gets_its_own_decay(tmp_path):
    """Relation 0 has moved on to a new object; relation 1 has a habit, and one late exception."""
    moved = [[0, 0, 1 if time < 6 else 2, time] for time in range(12)]
    habit = [[0, 1, 2 if time == 7 else 1, time] for time in range(12)]
    run = tkg_jax.train(graph_of(np.array(moved + habit)), "recurrency", out=tmp_path, progress=False)
    assert run.params.decay[0] >= 0.5
    assert run.params.decay[1] < 0.9
    assert run.log[0]["valid"]["mrr"] == 1
