import chex
import jax
import numpy as np
import pytest

from tests.helpers import float64, log_softmax, numerical_gradient, random_facts, randomised
from tkg_jax import TkgError
from tkg_jax.models import CyGNet, CyGNetSettings
from tkg_jax.steps import SnapshotBatch, amsgrad, snapshot_step
from tkg_jax.steps.optimizers import TrainState, descend
from tkg_jax.steps.snapshot_epoch import MAX_SHAPES, pack_epoch, train_steps, unpack

N, R = 9, 3
FACTS = random_facts(0, 120, times=5)
VARIANTS = [{}, {"alpha": 0.8, "train_time": True}, {"alpha": 1.0}, {"alpha": 0.0}, {"generation_new": True}]


def history_of(facts):
    rows = np.zeros((len(facts), N), bool)
    for row, (s, r, _, t) in zip(rows, facts, strict=True):
        row[FACTS[(FACTS[:, 0] == s) & (FACTS[:, 1] == r) & (FACTS[:, 3] < t), 2]] = True
    return rows


def initial_params(entities=N, dim=3):
    queries = SnapshotBatch.from_facts(FACTS[:1]).queries
    model = CyGNet((entities, R, entities), CyGNetSettings(dim=dim))
    return jax.jit(model.init)(jax.random.key(0), queries, np.zeros((1, entities)))


@pytest.fixture(scope="module")
def params():
    return randomised(initial_params())


def paper(params, facts, history, settings, time_unit):
    """Equations 2 to 9 as they are written."""
    p, (s, r, o, t) = params["params"], facts.T
    time = (t[:, None] + 1) * (p["time_unit"] if settings.train_time else time_unit)
    inputs = np.hstack([p["entity"][s], p["relation"][r], time])
    copy, generation = (
        inputs @ np.hstack([p[mode][block] for block in ("subject", "relation", "time")]).T + p[mode]["bias"]
        for mode in ("copy_mode", "generation_mode")
    )
    copy = np.tanh(copy) - 100 * ~history
    generation = generation - 100 * history * settings.generation_new
    mixture = settings.alpha * np.exp(log_softmax(copy)) + (1 - settings.alpha) * np.exp(log_softmax(generation))
    penalty = 0.01 * sum(np.mean(p[table] ** 2) for table in ("entity", "relation", "time_unit"))
    return copy, generation, -np.log(mixture[np.arange(len(o)), o]).mean() + penalty


@pytest.mark.parametrize("changes", VARIANTS, ids=str)
def test_dense_and_sparse_steps_match_numpy(params, changes):
    settings, facts = CyGNetSettings(**changes), FACTS[FACTS[:, 3] == 2]
    history, time_unit = history_of(facts), float64(params)["params"]["time_unit"]
    assert {*history.any(axis=1)} == {*history[np.arange(len(facts)), facts[:, 2]]} == {True, False}
    expected = paper(float64(params), facts, history, settings, time_unit)
    gradient = numerical_gradient(lambda p: paper(p, facts, history, settings, time_unit)[2], params)

    schedule, shapes, vocabulary = pack_epoch(FACTS, N, 1024)
    third = jax.tree.map(lambda stacked: stacked[0, 2], schedule.batches)
    padded = shapes[0]._replace(empty_rows=shapes[0].empty_rows + 5, ones=shapes[0].ones + 7)
    sparse = jax.jit(unpack, static_argnums=(2, 3))(third, vocabulary, padded, N)
    dense = SnapshotBatch.from_facts(facts), history

    chex.assert_trees_all_close(tuple(snapshot_step(params, *dense, settings=settings)), expected, rtol=1e-5, atol=1e-5)
    for arguments in dense, sparse:
        loss, found = jax.jit(jax.value_and_grad(lambda p, a: snapshot_step(p, *a, settings=settings).loss))(
            params, arguments
        )
        np.testing.assert_allclose(loss, expected[2], rtol=1e-5)
        chex.assert_trees_all_close(found, gradient, atol=2e-5)


def test_the_trainer_descends_the_dense_step_in_order(params, monkeypatch):
    settings = CyGNetSettings(batch_size=16, learning_rate=0.01)
    optimizer = amsgrad(settings.learning_rate)

    @jax.jit
    def update(state, batch, history):
        return descend(optimizer, state, jax.grad(lambda p: snapshot_step(p, batch, history).loss)(state.params))

    expected = TrainState(params, optimizer.init(params))
    for time in range(5):
        snapshot = FACTS[FACTS[:, 3] == time]
        for facts in np.split(snapshot, range(16, len(snapshot), 16)):
            filled = np.resize(facts, (16, 4))
            batch = SnapshotBatch.from_facts(filled)._replace(weight=1.0 * (np.arange(16) < len(facts)))
            expected = update(expected, batch, history_of(filled))

    monkeypatch.setattr("tkg_jax.steps.snapshot_epoch.COMPILING_A_STEP", 0)
    schedule, shapes, vocabulary = pack_epoch(FACTS, N, 16)
    schedule = jax.tree.map(lambda stacked: jax.device_put(stacked[0]), schedule)
    start = TrainState(jax.device_put(params), optimizer.init(params))
    found, _ = train_steps(
        start, schedule, jax.device_put(vocabulary), (0, len(schedule.facts)), shapes=shapes, settings=settings
    )
    assert len(shapes) > 1
    chex.assert_trees_all_close(found.params, expected.params, atol=1e-4)


def test_snapshots_of_any_size_need_few_shapes():
    facts = random_facts(0, 20_000, entities=500, times=300)
    facts[:, 3] = facts[:, 3] ** 2 // 300
    facts[:, 3] = np.minimum(facts[:, 3], np.roll(facts[:, 3], 1))
    assert len(set(np.bincount(facts[:, 3]))) > 50
    assert len(pack_epoch(facts, 500, 1024)[1]) <= MAX_SHAPES


def test_initial_weights_have_the_authors_ranges():
    weights = initial_params(entities=500, dim=40)["params"]
    assert np.abs(weights["entity"]).max() == pytest.approx(np.sqrt(2 * 6 / 540), rel=0.01)
    for values in jax.tree.leaves([weights["copy_mode"], weights["generation_mode"]]):
        assert np.abs(values).max() == pytest.approx(1 / np.sqrt(120), rel=0.02)


def test_mismatched_arguments_are_refused(params):
    with pytest.raises(TkgError, match="one snapshot"):
        SnapshotBatch.from_facts(FACTS)
    with pytest.raises(TkgError, match=r"history must be \(1, 9\)"):
        snapshot_step(params, SnapshotBatch.from_facts(FACTS[:1]), np.zeros((1, 1)))
