import re
import subprocess
import sys
from functools import cache, partial
from unittest import mock

import chex
import jax
import numpy as np
import optax
import pytest

import tkg_jax
from tests.completion.formulas import DATES, FORMULAS, R
from tests.helpers import float64, log_softmax, random_facts, randomised
from tkg_jax.completion.recipes import choose_settings
from tkg_jax.completion.step import critic_optimizer
from tkg_jax.completion.wgan.generator import CandidateSample, GeneratorBatch
from tkg_jax.completion.wgan.gradients import gumbel_rows, standardised
from tkg_jax.completion.wgan.round import _Round, generator_optimizer_of
from tkg_jax.data import Graph
from tkg_jax.data.graph import with_inverses
from tkg_jax.models import SCORING_MODELS, Generator, Sizes
from tkg_jax.steps import CompletionSettings, Examples, WganState, init_wgan, sampled_step, training_set, wgan_round
from tkg_jax.training.step import SettingsState

N = 9
SIZES = Sizes(N, R, 4, DATES)
CRITIC, GENERATOR = (SCORING_MODELS["tcomplex"](SIZES, dim=3), Generator(SCORING_MODELS["ttranse"](SIZES, dim=2)))
EXAMPLES = with_inverses(random_facts(0, 60, times=4), R)
ROWS = np.arange(0, 120, 3).reshape(5, 8)
BATCHES = Examples(*EXAMPLES[ROWS].transpose(2, 0, 1), np.ones((5, 8), np.float32))
ALL_KNOWN = training_set(EXAMPLES).known
KNOWN = ALL_KNOWN.of(ROWS)
FIRST = jax.tree.map(lambda values: values[0], BATCHES)
KEY = jax.random.key(0)
SETTINGS = CompletionSettings(
    sampler="wgan", loss="wasserstein", negatives=2, constraint="clip", bound=0.4, optimizer="adam"
)


@cache
def generator_shapes(generator):
    return jax.eval_shape(
        partial(init_wgan, critic=CRITIC, generator=generator, settings=SETTINGS), KEY
    ).generator.params


def proposed(state, settings, generator=GENERATOR, key=KEY):
    """Return what the round draws for the first batch."""
    this = _Round(CRITIC, generator, settings, None, BATCHES, KNOWN)
    return jax.jit(lambda state: this.propose(state, key, 0))(state)


def initial(settings=SETTINGS):
    query = FIRST.subject, FIRST.relation, FIRST.time
    critic = randomised(jax.eval_shape(CRITIC.init, KEY, *query, FIRST.answer[:, None]))
    generator = randomised(generator_shapes(GENERATOR), seed=1)
    return WganState(
        SettingsState(critic, critic_optimizer(settings).init(critic)),
        SettingsState(generator, generator_optimizer_of(settings).init(generator)),
    )


def compiled(settings, generator=GENERATOR):
    """Settings that differ only in their rates share the code."""
    return partial(_round, settings, generator)


@partial(jax.jit, static_argnums=1)
def _round(settings, generator, *arguments):
    return wgan_round(*arguments, critic=CRITIC, generator=generator, settings=settings)


def play(settings=SETTINGS, batches=BATCHES):
    return compiled(settings)(initial(settings), KEY, batches, KNOWN)


def generator_logits(params):
    p = float64(params)["params"]
    tables = p["backbone"]
    rows = tables["entity"][FIRST.subject], tables["relation"][FIRST.relation % R], tables["time"][FIRST.time]
    return np.column_stack([*rows, FIRST.relation >= R]) @ p["weight"].T + p["bias"]


def true_answers(any_time):
    same = (EXAMPLES[:, 0] == FIRST.subject[:, None]) & (EXAMPLES[:, 1] == FIRST.relation[:, None])
    return (same & (any_time | (EXAMPLES[:, 3] == FIRST.time[:, None]))) @ np.eye(N)[EXAMPLES[:, 2]] > 0


@pytest.mark.parametrize("real_batches", [5, 2, 0])
def test_update_counts(real_batches):
    state, info = play(
        batches=BATCHES._replace(weight=BATCHES.weight * (np.arange(5) < real_batches)[:, None].astype("f"))
    )
    assert state.critic.optimizer[0].count == real_batches
    assert state.generator.optimizer[0].count == 1
    assert np.isfinite(jax.tree.leaves(info)).all()
    assert np.isfinite(state.generator.params["params"]["bias"]).all()
    assert info["queries"] == 8 * real_batches


def critic_scores(params):
    """Of every entity, for the first batch."""
    p = float64(params)["params"]
    return np.array(
        [[FORMULAS["tcomplex"](p, s, r, c, t) for c in range(N)] for s, r, _, t, _ in zip(*FIRST, strict=True)]
    )


FOLLOWING = SETTINGS.updated(
    backbone="critic",
    relaxation="drawn",
    mask="none",
    entropy_bonus=0.5,
    optimizer="sgd",
    bound=9,
    temperature=2,
    negatives=200,
)
FOLLOWER = Generator(None, gain=2)
ONE_BATCH = jax.tree.map(lambda values: values[:1], BATCHES)


def follow(weight, settings):
    """One round of one batch, from a layer whose last column meets the flag for the side."""
    params = {"params": {"weight": np.pad(weight, ((0, 0), (0, 1))), "bias": np.zeros(N, np.float32)}}
    start = WganState(initial(settings).critic, SettingsState(params, generator_optimizer_of(settings).init(params)))
    return start, *compiled(settings, FOLLOWER)(start, KEY, ONE_BATCH, KNOWN.of(np.arange(1)))


def test_the_generator_rests_just_at_the_critics_softmax():
    settings = FOLLOWING.updated(learning_rate=1e-20, generator_learning_rate=1)
    table = initial().critic.params["params"]["entity"]
    start, state, info = follow(table, settings)
    chex.assert_trees_all_close(state.generator.params, start.generator.params, atol=1e-6)

    # From the uniform distribution, it climbs the mean score as a float64 Gumbel-Softmax over all entities does.
    moved = []
    start, state, info = follow(0 * table, settings)
    assert info.entropy == pytest.approx(np.log(N))
    for seed in range(300):
        state, _ = compiled(settings, FOLLOWER)(start, jax.random.key(seed), ONE_BATCH, KNOWN.of(np.arange(1)))
        moved.append(state.generator.params["params"]["bias"])
    soft = np.exp(log_softmax(np.random.default_rng(0).gumbel(size=(20_000, 8, N)) / 2))
    scores = critic_scores(start.critic.params)
    expected = np.mean(soft * (scores - np.sum(soft * scores, axis=2, keepdims=True)) / 2, axis=(0, 1))
    np.testing.assert_allclose(np.mean(moved, axis=0), expected, atol=0.1 * np.abs(expected).max())


def test_standardised_scores_follow_the_formula_and_equal_ones_give_no_reward():
    scores = np.random.default_rng(0).normal(5, 30, (4, 7))
    expected = (scores - scores.mean(axis=1, keepdims=True)) / scores.std(axis=1, keepdims=True)
    np.testing.assert_allclose(standardised(scores.astype(np.float32)), expected, atol=1e-5)
    np.testing.assert_array_equal(standardised(np.full((1, 4), 2, np.float32)), 0)


def test_a_standardised_generator_takes_the_same_step_at_any_scale_of_the_critic():
    settings = FOLLOWING.updated(standardise=True, learning_rate=1e-20, generator_learning_rate=1, bound=1e3)
    play, weight = compiled(settings, Generator(None, normalised=True)), initial().critic.params["params"]["entity"]
    params = {"params": {"weight": np.pad(weight, ((0, 0), (0, 1))), "bias": np.zeros(N, np.float32)}}
    generator, critic = SettingsState(params, generator_optimizer_of(settings).init(params)), initial(settings).critic
    moved = []
    for scale in 1, 10:
        scaled = critic._replace(params=jax.tree.map(partial(np.multiply, np.float32(scale)), critic.params))
        moved.append(play(WganState(scaled, generator), KEY, ONE_BATCH, KNOWN.of(np.arange(1)))[0].generator.params)
    assert np.abs(moved[0]["params"]["bias"]).max() > 1e-3
    chex.assert_trees_all_close(*moved, atol=1e-5)


@pytest.mark.parametrize(("entities", "most"), [(9, 0), (9, 4), (50, 7), (12, 100)])
def test_every_entity_is_a_candidate_equally_often(entities, most):
    stride = CandidateSample.draw(KEY, entities, most).stride
    drawn = np.asarray(
        jax.vmap(lambda key: CandidateSample.draw(key, entities, most).entities)(jax.random.split(KEY, 4000))
    )
    np.testing.assert_allclose(np.bincount(drawn.ravel())[:entities] / len(drawn), 1 / stride, atol=0.03)
    assert np.sum(drawn < entities, axis=2).max() <= (most or entities)


def test_the_critic_descends_the_wasserstein_loss_as_its_control_does():
    settings = FOLLOWING
    start, state, info = follow(initial().critic.params["params"]["entity"], settings)
    negatives = proposed(start, settings, FOLLOWER, first_draw_key()).negatives

    scores = critic_scores(start.critic.params)
    loss = np.take_along_axis(scores, np.array(negatives.entities), 1).mean() - scores[range(8), FIRST.answer].mean()
    assert info.loss == pytest.approx(loss, rel=1e-4)
    assert info.wasserstein == pytest.approx(-loss, rel=1e-4)
    is_true = np.take_along_axis(true_answers(any_time=False), np.array(negatives.entities), 1)
    assert info.false_negatives == pytest.approx(is_true.mean(), rel=1e-5)
    step = jax.jit(partial(sampled_step, model=CRITIC, settings=settings.updated(sampler="uniform")))
    chex.assert_trees_all_close(step(start.critic, KEY, FIRST, negatives)[0], state.critic, atol=1e-6)


@pytest.mark.parametrize(("constraint", "order"), [("clip", np.inf), ("norm", 2)])
def test_each_tables_bound_holds_after_every_step(constraint, order):
    settings = SETTINGS.updated(constraint=constraint, bounds="time:0.1, relation:0.7", learning_rate=0.5)
    state = initial(settings)
    for step in range(5):
        one = np.array([step])
        batch = jax.tree.map(lambda values, one=one: values[one], BATCHES)
        state, _ = compiled(settings)(state, jax.random.key(step), batch, KNOWN.of(one))
        sizes = {
            name: np.linalg.norm(table, order, axis=1).max() for name, table in state.critic.params["params"].items()
        }
        assert sizes == pytest.approx({"entity": 0.4, "relation": 0.7, "time": 0.1})


def test_the_straight_through_gradient_over_all_entities_follows_the_formula():
    """A product critic's slope towards each entity's row is that entity's score."""
    settings = SETTINGS.updated(optimizer="sgd", temperature=2)
    (state, _), start = play(settings), initial(settings).generator.params
    noise = float64(jax.jit(gumbel_rows, static_argnums=1)(jax.random.split(KEY)[1], (8, N), None))
    soft = np.exp(log_softmax((np.where(true_answers(any_time=False), -1e4, generator_logits(start)) + noise) / 2))
    scores = critic_scores(state.critic.params)
    gradient = soft * (scores - np.sum(soft * scores, axis=1, keepdims=True)) / 2
    moved = state.generator.params["params"]["bias"] - start["params"]["bias"]
    np.testing.assert_allclose(moved, 0.1 * gradient.mean(axis=0), atol=1e-6)


def test_no_gradient_crosses_between_the_players():
    settings = SETTINGS.updated(optimizer="sgd", generator_gradient="exact", entropy_bonus=0.5)
    (state, info), start = play(settings), initial(settings).generator.params

    # The generator's objective does not move the critic ...
    other = play(SETTINGS.updated(optimizer="sgd", generator_learning_rate=9))[0]
    chex.assert_trees_all_close(other.critic, state.critic, atol=1e-7)
    assert not np.allclose(other.generator.params["params"]["bias"], start["params"]["bias"])

    # ... and the generator moves by the gradient of its own objective alone.
    scores = critic_scores(state.critic.params)
    log_probabilities = log_softmax(np.where(true_answers(any_time=False), -1e4, generator_logits(start)))
    probabilities, gain = np.exp(log_probabilities), scores - 0.5 * log_probabilities
    gradient = probabilities * (gain - np.sum(probabilities * gain, axis=1, keepdims=True))
    moved = state.generator.params["params"]["bias"] - start["params"]["bias"]
    np.testing.assert_allclose(moved, 0.1 * gradient.mean(axis=0), atol=1e-6)
    assert info.entropy == pytest.approx(-np.sum(probabilities * log_probabilities, axis=1).mean(), rel=1e-5)


def first_draw_key():
    return jax.random.split(jax.random.fold_in(jax.random.split(KEY)[0], 0))[0]


@pytest.mark.parametrize("negatives", [1, 3])
def test_reinforce_follows_the_formula(negatives):
    settings = SETTINGS.updated(
        optimizer="sgd", generator_gradient="reinforce", negatives=negatives, entropy_bonus=0.5, mask="none"
    )
    start = initial(settings)
    state, _ = compiled(settings)(start, KEY, ONE_BATCH, KNOWN.of(np.arange(1)))
    drawn = np.array(proposed(start, settings, key=first_draw_key()).drawn)
    log_probs = log_softmax(generator_logits(start.generator.params))
    gain = np.take_along_axis(critic_scores(state.critic.params) - 0.5 * log_probs, drawn, 1)
    baseline = gain.mean() if negatives == 1 else (gain.sum(axis=1, keepdims=True) - gain) / 2
    gradient = (gain - baseline)[:, :, None] * (np.eye(N)[drawn] - np.exp(log_probs)[:, None])
    moved = state.generator.params["params"]["bias"] - start.generator.params["params"]["bias"]
    np.testing.assert_allclose(moved, 0.1 * gradient.mean(axis=(0, 1)), atol=1e-6)


@pytest.mark.parametrize("flat", [False, True])
def test_on_a_large_graph_only_the_candidates_rows_are_updated_unless_the_optimizers_state_has_no_rows(
    flat, monkeypatch
):
    """Momentum moves every row that is updated, with or without a gradient."""
    monkeypatch.setattr("tkg_jax.completion.wgan.round._LONGEST_DENSE_STRIDE", 1)

    def with_momentum(rate):
        return optax.flatten(optax.sgd(rate, momentum=0.5)) if flat else optax.sgd(rate, momentum=0.5)

    settings = SETTINGS.updated(
        generator_optimizer=with_momentum, generator_candidates=5, generator_gradient="exact", mask="none"
    )
    start = initial(settings)
    start = start._replace(
        generator=start.generator._replace(optimizer=jax.tree.map(np.ones_like, start.generator.optimizer))
    )
    state, _ = compiled(settings)(start, KEY, ONE_BATCH, KNOWN.of(np.arange(1)))
    is_candidate = np.isin(np.arange(N), CandidateSample.draw(jax.random.fold_in(first_draw_key(), 3), N, 5).entities)

    probabilities = np.exp(log_softmax(np.where(is_candidate, generator_logits(start.generator.params), -np.inf)))
    scores = critic_scores(state.critic.params)
    gradient = np.mean(probabilities * (scores - np.sum(probabilities * scores, axis=1, keepdims=True)), axis=0)
    moved = state.generator.params["params"]["bias"] - start.generator.params["params"]["bias"]
    np.testing.assert_allclose(moved, 0.1 * (gradient - 0.5 * (is_candidate | flat)), atol=1e-6)


def test_no_operation_of_the_wasserstein_recipes_round_but_a_scatter_makes_a_table_of_all_entities():
    critic = SCORING_MODELS["tcomplex"](Sizes(100_003, R, 4), dim=3)
    players = dict(critic=critic, settings=choose_settings(type(critic), "", {"recipe": "wasserstein"}))
    state = jax.eval_shape(partial(init_wgan, **players), KEY)
    text = str(jax.make_jaxpr(partial(wgan_round, **players))(state, KEY, ONE_BATCH, KNOWN.of(np.arange(1))))
    operations = set(re.findall(r"f32\[(?:\d+,)*100003[\d,]*\] = (\w+)", text))
    assert "scatter" in operations and operations <= {"scatter", "stop_gradient", "optimization_barrier", "scan"}


@pytest.mark.parametrize(("mask", "share"), [("none", 0), ("same-time", 0), ("any-time", 0.25)])
def test_samples_follow_the_masked_softmax(mask, share):
    settings = SETTINGS.updated(mask=mask, uniform_share=share, negatives=20_000, loss="softmax", correct_proposal=True)
    params = initial().generator.params
    proposal = proposed(initial(), settings)
    negatives, false_share = proposal.negatives, KNOWN.of(0).true_share(proposal.negatives.entities)
    logits, is_answer = generator_logits(params), np.eye(N)[FIRST.answer]
    allowed = np.exp(logits) * ((mask == "none") | ~true_answers(mask == "any-time"))
    expected = (1 - share) * allowed / allowed.sum(axis=1, keepdims=True) + share * (1 - is_answer) / (N - 1)
    found = np.eye(N)[negatives.entities].mean(axis=1)
    np.testing.assert_allclose(found, expected, atol=0.015)
    np.testing.assert_allclose(false_share, np.sum(found * true_answers(any_time=False), axis=1), atol=1e-4)

    of_drawn = np.take_along_axis(allowed / allowed.sum(axis=1, keepdims=True), np.array(proposal.drawn), 1)
    np.testing.assert_allclose(np.exp(proposal.log_prob), of_drawn, rtol=1e-4)

    probability = (1 - share) * np.exp(logits) / allowed.sum(axis=1, keepdims=True) + share / N
    weights = np.sum(probability * is_answer, axis=1, keepdims=True) / np.take_along_axis(
        probability, np.array(negatives.entities), 1
    )
    np.testing.assert_allclose(negatives.weight, weights, rtol=1e-4)


@pytest.mark.parametrize("name", ["ta-distmult", "de-simple"])
def test_other_backbones_see_entity_relation_side_and_time(name):
    generator = Generator(SCORING_MODELS[name](SIZES, dim=4))
    query = np.array([0, 1, 0, 0, 0]), np.array([0, 0, 1, R, 0]), np.array([0, 0, 0, 0, 1])

    @jax.jit
    def logits_of(params):
        batch = GeneratorBatch.of(*query, CRITIC, None)
        return generator.apply(params, batch, batch.candidates.entities)

    logits = logits_of(randomised(generator_shapes(generator)))
    assert (np.abs(logits[1:] - logits[0]).max(axis=1) > 1e-3).all()


ON_FOUR_DEVICES = """
import sys, jax
jax.config.update("jax_num_cpu_devices", 4)
import pytest, tkg_jax
from tests.completion.wgan.test_round import UNDER_SGD, train_under_sgd
for name in UNDER_SGD:
    run = train_under_sgd(f"{sys.argv[1]}/{name}", name)
with pytest.raises(tkg_jax.TkgError, match="batch of 30 does not divide over 4 devices. Use --batch-size 32"):
    tkg_jax.train(run.graph, "ttranse", out=sys.argv[1] + "-odd", batch_size=30)
"""

UNDER_SGD = {
    "wgan": dict(sampler="wgan", generator_gradient="straight-through"),
    "wasserstein": dict(recipe="wasserstein", generator_optimizer="sgd", generator_candidates=5),
    "kbgan": dict(
        recipe="wasserstein", generator="kbgan", negatives=1, generator_optimizer="sgd", generator_learning_rate=1
    ),
    "frequency": dict(sampler="frequency", negatives=4),
}


def train_under_sgd(out, name):
    """An adaptive optimizer would hide a gradient that is too large by the number of devices."""
    facts = random_facts(0, 100, times=4)
    graph = Graph(tuple("abcdefghi"), tuple("rst"), facts, facts[:9], facts[:9])
    settings = UNDER_SGD[name] | dict(optimizer="sgd", smoothness=0.5, dim=4, epochs=2, batch_size=16)
    with mock.patch("tkg_jax.completion.wgan.round._LONGEST_DENSE_STRIDE", 1):  # As on a large graph.
        return tkg_jax.train(graph, "ttranse", out=out, progress=False, **settings)


def test_four_devices_agree_with_one(tmp_path, request):
    subprocess.run([sys.executable, "-c", ON_FOUR_DEVICES, tmp_path / "four"], check=True, cwd=request.config.rootpath)
    for name in UNDER_SGD:
        one, four = train_under_sgd(tmp_path / name, name), tkg_jax.open_run(tmp_path / "four" / name)
        assert (one.log[-1]["devices"], four.log[-1]["devices"]) == (1, 4)
        chex.assert_trees_all_close(four.params, one.params, atol=1e-5)
        for figure in "loss", "wasserstein", *("entropy", "false_negatives") * (name != "frequency"):
            assert four.log[-1][figure] == pytest.approx(one.log[-1][figure], rel=1e-4)
