import math
from functools import partial

import chex
import jax
import numpy as np
import pytest

from tests.completion.formulas import FORMULAS, R
from tests.helpers import float64, log_softmax, numerical_gradient, randomised
from tkg_jax import TkgError
from tkg_jax.completion.epoch import plan_epoch
from tkg_jax.completion.samplers import Sampling, Shared, draw_others, query_keys
from tkg_jax.completion.step import critic_optimizer
from tkg_jax.completion.wgan.generator import BlockSoftmax, _padding
from tkg_jax.completion.wgan.gradients import _row_of_sample, gumbel_rows, noisy_logits_of_draws, straight_through
from tkg_jax.models import SCORING_MODELS, Sizes
from tkg_jax.steps import CompletionSettings, Examples, Frequencies, Negatives, sampled_step
from tkg_jax.training.step import SettingsState

N = 5
MODEL = SCORING_MODELS["ttranse"](Sizes(N, R, 3), dim=2)
BATCH = Examples(*np.array([[0, 1, 4], [0, 4, 2], [2, 3, 1], [0, 1, 2]]), np.array([1.0, 1, 0]))
NEGATIVES = np.array([[1, 3, 3], [0, 2, 4], [0, 0, 0]])
LOSSES = {
    "wasserstein": lambda pos, neg, w: w @ neg - pos,
    "margin": lambda pos, neg, w: w @ np.maximum(0, 0.7 - pos + neg),
    "logistic": lambda pos, neg, w: (np.logaddexp(0, -pos - 0.7) + w @ np.logaddexp(0, neg + 0.7)) / 2,
    "softmax": lambda pos, neg, w: np.log(np.exp(pos) + len(neg) * w @ np.exp(neg)) - pos,
}


@pytest.mark.parametrize("sampler", ["uniform", "self-adversarial", "none"])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_step_descends_the_formula(sampler, loss):
    settings = CompletionSettings(
        sampler=sampler, loss=loss, margin=0.7, adversarial_scale=2, n3=0.1, smoothness=0.3, constraint="clip", bound=99
    ).updated(optimizer="sgd", learning_rate=1)
    params = randomised(jax.eval_shape(MODEL.init, jax.random.key(0), *BATCH[:2], BATCH.time, NEGATIVES))

    def reference(variables):
        p, losses = variables["params"], []
        for s, r, o, t, drawn in list(zip(*BATCH[:4], NEGATIVES, strict=True))[:2]:
            others = np.delete(np.arange(N), o) if sampler == "none" else drawn
            now, before = (np.array([FORMULAS["ttranse"](q, s, r, c, t) for c in range(N)]) for q in (p, start))
            weights = np.exp(log_softmax(2 * before[others] * (sampler == "self-adversarial")))
            n3 = np.sum(np.abs([p["entity"][s], p["relation"][r % R], p["time"][t], p["entity"][o]]) ** 3)
            losses.append(LOSSES[loss](now[o], now[others], weights) + 0.1 * n3)
        return np.mean(losses) + 0.3 * np.sum(np.abs(np.diff(p["time"], axis=0)) ** 3) / 2

    start = float64(params)["params"]
    negatives = None if sampler == "none" else Negatives(NEGATIVES, np.ones((3, 3)))
    state = SettingsState(params, critic_optimizer(settings).init(params))
    state, info = jax.jit(partial(sampled_step, model=MODEL, settings=settings))(
        state, jax.random.key(0), BATCH, negatives
    )
    assert float(info.loss) == info["loss"] / 2 == pytest.approx(reference(float64(params)), rel=1e-5)
    gaps = []
    for s, r, o, t, drawn in list(zip(*BATCH[:4], NEGATIVES, strict=True))[:2]:
        scores = np.array([FORMULAS["ttranse"](start, s, r, c, t) for c in range(N)])
        gaps.append(scores[o] - (np.delete(scores, o) if sampler == "none" else scores[drawn]).mean())
    assert info.wasserstein == pytest.approx(np.mean(gaps), rel=1e-4)
    moved = jax.tree.map(np.subtract, params, state.params)
    chex.assert_trees_all_close(moved, numerical_gradient(reference, params), atol=1e-5)


def test_the_lipschitz_penalty_follows_the_formula():
    settings = CompletionSettings(sampler="uniform", loss="wasserstein", lipschitz=0.5)
    params = randomised(jax.eval_shape(MODEL.init, jax.random.key(0), *BATCH[:2], BATCH.time, NEGATIVES))
    score = partial(FORMULAS["ttranse"], float64(params)["params"])
    facts = list(zip(*BATCH[:4], NEGATIVES, strict=True))[:2]
    leads = np.array([[score(s, r, o, t) - score(s, r, c, t) for c in drawn] for s, r, o, t, drawn in facts])
    assert leads.min() < 0.5 < leads.max()

    state = SettingsState(params, critic_optimizer(settings).init(params))
    step = jax.jit(partial(sampled_step, model=MODEL, settings=settings))
    _, info = step(state, jax.random.key(0), BATCH, Negatives(NEGATIVES, np.ones((3, 3))))
    assert float(info.loss) == pytest.approx(np.mean(np.maximum(0, leads - 0.5) - leads), rel=1e-4)


def test_objects_reach_the_step_without_being_registered():
    def doubled_gap(scores, margin):
        return 2 * (scores.mean(scores.negative) - scores.positive)

    def weighted(key, batch, sampling):
        return Negatives(NEGATIVES[:, : sampling.count], np.tile([0.0, 1, 0], (3, 1)))

    parts = dict(loss=doubled_gap, sampler=weighted, constraint=lambda table, bound: 0 * table + bound)
    settings = CompletionSettings(**parts, negatives=3, bound=7)
    params = randomised(jax.eval_shape(MODEL.init, jax.random.key(0), *BATCH[:2], BATCH.time, NEGATIVES))
    start, p = SettingsState(params, critic_optimizer(settings).init(params)), float64(params)["params"]
    state, info = jax.jit(partial(sampled_step, model=MODEL, settings=settings))(start, jax.random.key(0), BATCH)
    f = partial(FORMULAS["ttranse"], p)
    assert info.loss == pytest.approx(f(0, 0, 3, 0) - f(0, 0, 2, 0) + f(1, 4, 2, 1) - f(1, 4, 3, 1), rel=1e-5)
    assert all((table == 7).all() for table in jax.tree.leaves(state.params))
    with pytest.raises(TkgError, match="needs a generator"):
        sampled_step(start, jax.random.key(0), BATCH, model=MODEL, settings=CompletionSettings(sampler="wgan"))


def shares(draws, size):
    return np.bincount(np.ravel(draws), minlength=size) / np.size(draws)


LOGITS = np.array([0, 1, -1e4, 2, -1, 0.5, -1e4, 1, 0, -2, 1.5], np.float32)
KEYS = query_keys(jax.random.key(0), 20_000, None)


def test_padding_to_whole_blocks_keeps_their_size():
    assert all((n + _padding(n)) % math.isqrt(n + _padding(n)) == 0 for n in range(1, 3000))


def test_draws_follow_the_softmax():
    softmax = jax.jit(BlockSoftmax.of)(np.tile(LOGITS, (len(KEYS), 1)))
    np.testing.assert_allclose(softmax.log_total, np.log(np.exp(LOGITS).sum()), rtol=1e-5)
    drawn = jax.jit(BlockSoftmax.draw, static_argnums=2)(softmax, KEYS, 3)
    found = shares(drawn, 11)
    np.testing.assert_allclose(found, np.exp(log_softmax(LOGITS)), atol=0.006)
    assert found[2] == found[6] == 0


def test_uniform_draws_skip_the_answer():
    np.testing.assert_allclose(
        shares(draw_others(KEYS, np.full(len(KEYS), 2), 3, 5), 5), [0.25, 0.25, 0, 0.25, 0.25], atol=0.006
    )


def test_straight_through_is_one_hot_forwards_and_gumbel_softmax_backwards():
    noise = gumbel_rows(jax.random.key(0), (len(KEYS), 11), None)
    samples = np.array(jax.jit(straight_through)(LOGITS + noise, 0.5))
    assert set(np.unique(samples)) == {0, 1}
    np.testing.assert_allclose(samples.mean(axis=0), np.exp(log_softmax(LOGITS)), atol=0.01)
    soft = np.exp(log_softmax((LOGITS + float64(noise[0])) / 0.5))
    jacobian = jax.jit(jax.jacobian(lambda logits: straight_through(logits + noise[:1], 0.5)[0]))(LOGITS)
    np.testing.assert_allclose(jacobian, (np.diag(soft) - np.outer(soft, soft)) / 0.5, atol=1e-5)


def test_a_samples_row_has_the_straight_through_gradient():
    rng = np.random.default_rng(0)
    noisy, table, pull = (rng.normal(size=shape).astype("f") for shape in ((3, 11), (11, 4), (3, 4)))
    row, back = jax.vjp(lambda noisy: _row_of_sample(noisy / 0.5, jax.numpy.asarray(table)), noisy)
    soft, slopes = np.exp(log_softmax(float64(noisy) / 0.5)), float64(pull) @ table.T
    np.testing.assert_array_equal(row, table[noisy.argmax(axis=1)])
    expected = soft * (slopes - np.sum(soft * slopes, axis=1, keepdims=True)) / 0.5
    np.testing.assert_allclose(back(pull)[0], expected, atol=1e-5)


@pytest.mark.parametrize("temperature", [0.5, 3])
def test_the_noisy_logits_of_draws_give_the_gumbel_softmax(temperature):
    rng, logits, rows = np.random.default_rng(0), np.array([0, 1, -0.5, 0.3]), 8000
    drawn = rng.choice(4, (rows, 64), p=np.exp(log_softmax(logits)))
    noisy = float64(jax.jit(noisy_logits_of_draws)(KEYS[:rows], drawn))
    found = np.einsum("bk,bke->be", np.exp(log_softmax(noisy / temperature)), np.eye(4)[drawn])
    expected = np.exp(log_softmax((logits + rng.gumbel(size=(100_000, 4))) / temperature))
    assert (noisy.argmax(axis=1) == 0).all()
    np.testing.assert_allclose(found.mean(axis=0), expected.mean(axis=0), atol=0.01)
    np.testing.assert_allclose(found.std(axis=0), expected.std(axis=0), atol=0.01)


@pytest.mark.parametrize("uniform_share", [0, 0.25])
def test_frequent_negatives_are_corrected_to_the_full_softmax(uniform_share):
    answers = np.repeat(np.arange(N), [1, 2, 10, 4, 3])
    settings = CompletionSettings(negatives=40_000, correct_proposal=True, uniform_share=uniform_share)
    draw = jax.jit(Frequencies.of(answers, N).draw, static_argnums=2)
    entities, weight = map(np.array, draw(jax.random.key(0), BATCH, settings))
    for answer, drawn, weights in zip(BATCH.answer, entities, weight, strict=True):
        frequent = shares(answers, N) + shares(answers, N)[answer] / (N - 1)
        expected = ((1 - uniform_share) * frequent + uniform_share / (N - 1)) * (np.arange(N) != answer)
        np.testing.assert_allclose(shares(drawn, N), expected, atol=0.01)
        # Weighted, every other entity counts alike, as in the full softmax. N stands for N - 1 in the uniform part.
        counted = np.delete(np.bincount(drawn, weights, N), answer)
        np.testing.assert_allclose(counted / counted.mean(), 1, atol=0.08)
    plain = draw(jax.random.key(0), BATCH, settings.updated(correct_proposal=False))
    assert (plain.weight == 1).all()


def test_a_few_shared_negatives_give_the_loss_of_their_pool_and_on_average_its_slopes():
    settings = CompletionSettings(negatives=7, hard_negatives=2, correct_proposal=True, uniform_share=0.25)
    answers, key = np.repeat(np.arange(N), [1, 2, 10, 4, 3]), jax.random.key(0)
    params = randomised(jax.eval_shape(MODEL.init, key, *BATCH[:2], BATCH.time, NEGATIVES), scale=1)
    frequencies, copies = Frequencies.of(answers, N), jax.tree.map(lambda column: np.tile(column, 3000), BATCH)

    @jax.jit
    def draw(key):
        sampling = Sampling(settings.negatives, MODEL.bind(jax.device_put(params)), None, settings, None)
        pool = frequencies.draw_pool(jax.random.split(key)[0], settings)
        return pool, Shared().draw_by(frequencies, key, copies, sampling)

    pool, (entities, weight) = jax.device_get(draw(key))
    assert len(set(pool)) > 2 and set(pool) & set(BATCH.answer)
    proposal, p = 0.75 * shares(answers, N) + 0.25 / N, float64(params)["params"]
    for query, (s, r, o, t) in enumerate(zip(*BATCH[:4], strict=True)):
        odds = np.exp([FORMULAS["ttranse"](p, s, r, c, t) for c in range(N)])
        expected = np.bincount(pool, minlength=N) * (np.arange(N) != o) * proposal[o] / proposal * odds
        drawn = entities[query::3]
        terms = weight[query::3] * odds[drawn]
        np.testing.assert_allclose(terms.sum(axis=1), expected.sum(), rtol=1e-4)
        found = np.bincount(drawn.ravel(), terms.ravel(), N)
        np.testing.assert_allclose(found / found.sum(), expected / expected.sum(), atol=0.015)


@pytest.mark.parametrize("examples", [None, np.array([[0, 0, 4, 0]] * 9 + [[0, 0, 0, 0]])])
def test_a_step_counts_frequencies_in_the_examples_or_else_in_its_batch(examples):
    settings = CompletionSettings(sampler="frequency", negatives=3, correct_proposal=True, uniform_share=0.25)
    key = jax.random.key(0)
    params = randomised(jax.eval_shape(MODEL.init, key, BATCH.subject, BATCH.relation, BATCH.time, NEGATIVES))
    state = SettingsState(params, critic_optimizer(settings).init(params))
    frequencies = Frequencies.of(BATCH.answer if examples is None else examples[:, 2], N)
    negatives = jax.jit(frequencies.draw, static_argnums=2)(jax.random.split(key)[1], BATCH, settings)
    step = jax.jit(partial(sampled_step, state, key, BATCH, model=MODEL, settings=settings))
    chex.assert_trees_all_close(step(examples=examples)[1], step(negatives)[1], rtol=1e-5)


@pytest.mark.parametrize("both_sides", [True, False])
@pytest.mark.parametrize("by_time", [True, False])
def test_an_epoch_is_one_pass_with_the_same_steps_for_every_sampler(both_sides, by_time):
    examples = np.tile(np.random.default_rng(0).integers(0, 4, (101, 4)), (2, 1))
    settings = CompletionSettings(batch_size=16, both_sides=both_sides, batch_by_time=by_time)
    plain, adversarial = (plan_epoch(examples, settings, 1, steps) for steps in (1, 5))
    taken = plain.example[plain.weight > 0]
    assert sorted(taken if both_sides else taken % 101) == list(range(202 if both_sides else 101))
    assert adversarial.example.shape[1] == 5
    assert adversarial.example[adversarial.weight > 0].tolist() == taken.tolist()
    assert (np.ptp(examples[plain.example, 3], axis=2) == 0).all() == by_time
    assert not np.array_equal(plain.example, plan_epoch(examples, settings, 2).example)
