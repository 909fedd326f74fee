from dataclasses import replace
from functools import partial

import chex
import jax
import numpy as np
import optax
import pytest

from tests.helpers import (
    copy_shares,
    float64,
    graph_of,
    log_softmax,
    numerical_gradient,
    random_facts,
    randomised,
    trainer_of,
)
from tkg_jax import TkgError
from tkg_jax._util.progress import ignore_progress
from tkg_jax.evaluation import Queries
from tkg_jax.forecasting import cygnet
from tkg_jax.forecasting.batches import Batches
from tkg_jax.forecasting.history.answers import SnapshotQueries
from tkg_jax.forecasting.step import Carry, forecast_step, train_steps
from tkg_jax.models import CyGNet, CyGNetSettings
from tkg_jax.steps import SnapshotBatch, amsgrad, snapshot_batches, snapshot_step
from tkg_jax.training.step import Hyperparameters, TrainState

N, R = 9, 3
FACTS = random_facts(0, 120, times=5)
VARIANTS = [
    {"alpha": 0.8, "train_time": True},
    {"alpha": 1.0},
    {"alpha": 0.0},
    {"generation_new": True, "regularisation": 0.3},
]


def history_of(facts):
    rows = np.zeros((len(facts), N), bool)
    for row, (s, r, _, t) in zip(rows, facts, strict=True):
        row[FACTS[(FACTS[:, 0] == s) & (FACTS[:, 1] == r) & (FACTS[:, 3] < t), 2]] = True
    return rows


def initial_params(entities=N, dim=3):
    queries = SnapshotBatch.from_facts(FACTS[:1]).queries
    model = CyGNet((entities, R, entities), CyGNetSettings(dim=dim))
    return model.init(jax.random.key(0), queries, np.zeros((1, entities)))


def batches_of(facts, entities=N, **changes):
    model = cygnet.CyGNetForecaster(entities, R, CyGNetSettings(**{"dim": 3} | changes), "object")
    return model, Batches(facts, model, model.view().index(facts, ()))


@pytest.fixture(scope="module")
def params():
    return randomised(jax.eval_shape(initial_params))


def paper(params, facts, history, settings, time_unit, alpha=None):
    """Equations 2 to 9 as they are written."""
    p, (s, r, o, t) = params["params"], facts.T
    time = (t[:, None] + 1) * (p["time_unit"] if settings.train_time else time_unit)
    inputs = np.hstack([p["entity"][s], p["relation"][r], time])
    copy, generation = (
        inputs @ np.hstack([p[mode][block] for block in ("subject", "relation", "time")]).T + p[mode]["bias"]
        for mode in ("copy_mode", "generation_mode")
    )
    history, alpha = np.clip(history, 0.0, 1.0), settings.alpha if alpha is None else alpha
    copy = np.tanh(copy) - 100 * (1 - history)
    generation = generation - 100 * history * settings.generation_new
    mixture = alpha * np.exp(log_softmax(copy)) + (1 - alpha) * np.exp(log_softmax(generation))
    penalty = settings.regularisation * sum(np.mean(p[table] ** 2) for table in ("entity", "relation", "time_unit"))
    return copy, generation, -np.log(mixture[np.arange(len(o)), o]).mean() + penalty


@pytest.mark.parametrize("changes", VARIANTS, ids=str)
def test_dense_and_sparse_steps_match_numpy(params, changes):
    settings, facts = CyGNetSettings(**changes), FACTS[FACTS[:, 3] == 2]
    history, time_unit = history_of(facts), float64(params)["params"]["time_unit"]
    assert {*history.any(axis=1)} == {*history[np.arange(len(facts)), facts[:, 2]]} == {True, False}
    expected = paper(float64(params), facts, history, settings, time_unit)
    gradient = numerical_gradient(lambda p: paper(p, facts, history, settings, time_unit)[2], params)

    model, batches = batches_of(FACTS, **changes)
    third, shape = jax.tree.map(lambda stacked: stacked[0, 2], batches.epoch(0, 1).batches), batches.largest.view
    padded = shape._replace(empty_rows=shape.empty_rows + 5, ones=shape.ones + 7)
    dense = SnapshotBatch.from_facts(facts), history

    @jax.jit
    def both_ways(params):
        of_dense = jax.value_and_grad(lambda p: snapshot_step(p, *dense, settings=settings).loss)
        of_sparse = jax.value_and_grad(
            lambda p: forecast_step(p, third, batches.index.tables, model=model, shape=padded).loss
        )
        return snapshot_step(params, *dense, settings=settings), of_dense(params), of_sparse(params)

    output, *ways = both_ways(params)
    chex.assert_trees_all_close(tuple(output), expected, rtol=1e-5, atol=1e-5)
    for loss, found in ways:
        np.testing.assert_allclose(loss, expected[2], rtol=1e-5)
        chex.assert_trees_all_close(found, gradient, atol=2e-5)


def test_a_soft_history_and_an_alpha_per_query_match_numpy(params):
    facts, settings, rng = FACTS[FACTS[:, 3] == 2][:8], CyGNetSettings(generation_new=True), np.random.default_rng(0)
    history = rng.choice([-0.5, 0.97, 0.98, 0.99, 1.5], (len(facts), N), p=[0.1, 0.25, 0.25, 0.3, 0.1])
    history[np.arange(len(facts)), facts[:, 2]] = 0.985
    given, time_unit = {"history": history, "alpha": rng.uniform(0.1, 0.9, len(facts))}, params["params"]["time_unit"]

    def formula(given):
        return paper(float64(params), facts, given["history"], settings, time_unit, given["alpha"][:, None])[2]

    @jax.jit
    @jax.value_and_grad
    def step(given):
        return snapshot_step(params, SnapshotBatch.from_facts(facts), **given, settings=settings).loss

    chex.assert_trees_all_close(step(given), (formula(given), numerical_gradient(formula, given)), rtol=1e-3, atol=1e-4)
    at_the_ends = {"history": 1.0 * history_of(facts), "alpha": np.arange(len(facts)) % 2 * 1.0}
    chex.assert_tree_all_finite(step(at_the_ends))
    # At a bound, the history has the gradient of its inner side.
    at_one, inside = (step(given | {"history": np.full_like(history, value)})[1] for value in (1.0, 0.999))
    np.testing.assert_allclose(at_one["history"], inside["history"], rtol=1e-3, atol=1e-4)


def test_a_soft_history_is_not_replaced_by_the_batchs_columns(params):
    batch, history = list(snapshot_batches(FACTS, N))[2]
    soft, bare = history * np.linspace(0.9, 1, N), batch._replace(queries=batch.queries._replace(columns=None))
    assert snapshot_step(params, batch, soft).loss == pytest.approx(float(snapshot_step(params, bare, soft).loss))


def test_both_sides_and_all_values_of_alpha_and_regularisation_share_their_programs(compilations):
    def train_and_score(**changes):
        trainer = trainer_of("cygnet", graph_of(random_facts(0), entities=10), dim=2, **changes)
        with compilations() as compiled:
            state, figures = trainer.train_epoch(trainer.init(), 1, ignore_progress)
            score = trainer.predictor(state.params).score
            scores = [score(Queries(side, *FACTS[:4, :2].T, 9, 9)) for side in ("object", "subject")]
        return compiled, figures["loss"], scores[1]

    compiled, loss, scores = train_and_score()
    assert len(compiled) == 3, "to initialise, to train and to score"
    for changes in {"alpha": 0.0}, {"alpha": 1.0}, {"regularisation": 0.0}, {"seed": 1}:
        compiled, other_loss, other_scores = train_and_score(**changes)
        assert compiled == [] and other_loss != loss and not np.array_equal(other_scores, scores)


def test_scores_copy_shares_and_vectors_match_numpy(params):
    trainer, facts = (
        trainer_of("cygnet", graph_of(FACTS, valid_from=3, test_from=4), dim=3, alpha=0.8),
        FACTS[FACTS[:, 3] == 2],
    )
    logits = paper(float64(params), facts, history_of(facts), trainer.settings, params["params"]["time_unit"])[:2]
    copied, generated = 0.8 * np.exp(log_softmax(logits[0])), 0.2 * np.exp(log_softmax(logits[1]))
    both, queries = {"object": params, "subject": params}, Queries("object", facts[:, 0], facts[:, 1], 2, 2)
    np.testing.assert_allclose(trainer.predictor(both).score(queries), np.log(copied + generated), atol=1e-5)
    np.testing.assert_allclose(copy_shares(trainer.predictor(both), queries), copied / (copied + generated), atol=1e-5)
    np.testing.assert_array_equal(trainer.predictor(both).entity_vectors(None), params["params"]["entity"])
    np.testing.assert_array_equal(trainer.predictor(both).relation_vectors(), params["params"]["relation"])


class Gated(cygnet.CyGNetForecaster):
    def gate(self, params, queries):
        return (1 + queries.relation) / 4


def test_a_subclasss_gate_reaches_the_loss_the_scores_and_the_copy_shares(params):
    params, facts, (stock, batches) = jax.device_put(params), FACTS[FACTS[:, 3] == 2], batches_of(FACTS)
    model, alpha = Gated(N, R, stock.settings, "object"), (1 + facts[:, [1]]) / 4
    *logits, loss = paper(
        float64(params), facts, history_of(facts), stock.settings, params["params"]["time_unit"], alpha
    )
    copied, generated = alpha * np.exp(log_softmax(logits[0])), (1 - alpha) * np.exp(log_softmax(logits[1]))
    third, shape = jax.tree.map(lambda stacked: stacked[0, 2], batches.epoch(0, 1).batches), batches.largest.view

    @jax.jit
    def results(tables):
        asked, row = model.view().read(tables, third.queries, shape), third.row[: len(facts)]
        scores, shares = (
            model.apply(params, None, asked, method=name)[row] for name in ("log_probabilities", "explain")
        )
        return forecast_step(params, third, tables, model=model, shape=shape).loss, scores, shares

    expected = loss, np.log(copied + generated), copied / (copied + generated)
    chex.assert_trees_all_close(results(batches.index.tables), expected, rtol=1e-5, atol=1e-5)


def test_the_steps_work_bare_and_under_jit_vmap_and_pmap(params):
    facts, (model, batches) = FACTS[FACTS[:, 3] == 2], batches_of(FACTS)
    third = jax.tree.map(lambda stacked: stacked[0, 2], batches.epoch(0, 1).batches)
    expected = paper(float64(params), facts, history_of(facts), model.settings, params["params"]["time_unit"])[2]
    for step, arguments in [
        (snapshot_step, (params, SnapshotBatch.from_facts(facts), history_of(facts))),
        (partial(forecast_step, model=model, shape=batches.largest.view), (params, third, batches.index.tables)),
    ]:
        stacked = jax.tree.map(lambda leaf: np.asarray(leaf)[None], arguments)
        for output in step(*arguments), jax.jit(step)(*arguments), jax.vmap(step)(*stacked), jax.pmap(step)(*stacked):
            np.testing.assert_allclose(output.loss, expected, rtol=1e-5)


@pytest.mark.parametrize(("data", "alpha"), [("icews14s", 0.8), ("ICEWS18", 0.8), ("gdelt", 0.7), ("icews05-15", 0.5)])
def test_alpha_is_the_papers_on_its_data(data, alpha):
    assert trainer_of("cygnet", replace(graph_of(random_facts(0)), name=data)).settings.alpha == alpha


def test_the_trainer_descends_the_dense_step_in_order(params, monkeypatch):
    settings = CyGNetSettings(batch_size=16, learning_rate=0.01)
    optimizer = amsgrad(settings.learning_rate)

    @jax.jit
    def update(state, batch, history):
        gradients = jax.grad(lambda p: snapshot_step(p, batch, history).loss)(state.params)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer)
        return TrainState(optax.apply_updates(state.params, updates), optimizer_state)

    expected = TrainState(params, optimizer.init(params))
    for time in range(5):
        snapshot = FACTS[FACTS[:, 3] == time]
        for facts in np.split(snapshot, range(16, len(snapshot), 16)):
            filled = np.resize(facts, (16, 4))
            queries = SnapshotQueries(filled[:, 0], filled[:, 1], np.arange(R), time)
            batch = SnapshotBatch(queries, np.arange(16), filled[:, 2], 1.0 * (np.arange(16) < len(facts)))
            expected = update(expected, batch, history_of(filled))

    monkeypatch.setattr(cygnet, "_COMPILING", 0)
    model, batches = batches_of(FACTS, batch_size=16, learning_rate=0.01)
    schedule = jax.tree.map(lambda stacked: jax.device_put(stacked[0]), batches.epoch(0, 1))
    start = Carry(TrainState(jax.device_put(params), optimizer.init(params)), None)
    found, _ = train_steps(
        start,
        batches.index.tables,
        schedule,
        Hyperparameters(model.settings, 0),
        (0, batches.steps),
        model=model,
        shapes=batches.shapes,
    )
    assert len(batches.shapes) > 1
    chex.assert_trees_all_close(found.trained.params, expected.params, atol=1e-4)


def test_dense_history_trains_through_the_dense_step_to_the_same_loss(monkeypatch):
    def epoch(**changes):
        trainer = trainer_of("cygnet", graph_of(random_facts(0)), dim=3, learning_rate=0.01, **changes)
        return trainer.train_epoch(trainer.init(), 1, ignore_progress)

    sparse_state, sparse = epoch()
    monkeypatch.delattr(cygnet, "_sparse_log_copy")
    dense_state, dense = epoch(dense_history=True)
    assert dense["loss"] == pytest.approx(sparse["loss"], rel=1e-5)
    chex.assert_trees_all_close(dense_state.params, sparse_state.params, atol=1e-4)


def test_snapshots_of_any_size_need_few_shapes():
    facts = random_facts(0, 20_000, entities=500, times=300)
    facts[:, 3] = facts[:, 3] ** 2 // 300
    facts[:, 3] = np.minimum(facts[:, 3], np.roll(facts[:, 3], 1))
    assert len(set(np.bincount(facts[:, 3]))) > 50
    batches = batches_of(facts, entities=50_000, dim=200)[1]
    schedule = batches.epoch(0, 1)
    assert 1 < len(batches.shapes) <= 6
    padded = np.array([shape.view.queries for shape in batches.shapes])[schedule.shape_of]
    assert padded.sum() < 1.5 * schedule.facts.sum()


def test_initial_weights_have_the_authors_ranges():
    weights = jax.jit(lambda: initial_params(entities=500, dim=40))()["params"]
    assert np.abs(weights["entity"]).max() == pytest.approx(np.sqrt(2 * 6 / 540), rel=0.01)
    for values in jax.tree.leaves([weights["copy_mode"], weights["generation_mode"]]):
        assert np.abs(values).max() == pytest.approx(1 / np.sqrt(120), rel=0.02)


def test_mismatched_arguments_are_refused(params):
    with pytest.raises(TkgError, match="one snapshot"):
        SnapshotBatch.from_facts(FACTS)
    with pytest.raises(TkgError, match=r"history must be \(1, 9\)"):
        snapshot_step(params, SnapshotBatch.from_facts(FACTS[:1]), np.zeros((1, 1)))
    with pytest.raises(TkgError, match="alpha as one number, or as one for each query"):
        snapshot_step(params, SnapshotBatch.from_facts(FACTS[:1]), np.zeros((1, N)), alpha=np.ones((1, 1)))
