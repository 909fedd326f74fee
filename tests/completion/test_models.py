"""What every scoring model must do. A new registry line inherits it, and needs its formula in formulas.py."""

import json
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import tkg_jax
from tests.completion import formulas
from tests.completion.formulas import DATES, FORMULAS, RANKINGS, TEMPORAL_REGULARISERS, TRIPLES, R, tied
from tests.helpers import float64, graph_of, random_facts, randomised, trainer_of
from tkg_jax._util.progress import ignore_progress
from tkg_jax.completion import scoring
from tkg_jax.completion.models.diachronic import sine
from tkg_jax.completion.recipes import setting_names
from tkg_jax.data import Calendar, Graph, with_inverses
from tkg_jax.models import SCORING_MODELS, Sizes
from tkg_jax.runs.folder import RunFolder
from tkg_jax.runs.run import restore

N = 7
SIZES = Sizes(N, R, len(DATES), DATES).with_edges(with_inverses(np.pad(TRIPLES, ((0, 0), (0, 1))), R))
S, REL, T = np.array([0, 6, 3, 3, 1, 2]), np.arange(2 * R), np.array([0, 1, 2, 3, 1, 2])
EVERYONE = np.tile(np.arange(N), (len(S), 1))
# The sine of a year times a frequency loses digits in float32.
CLOSE = dict(rtol=1e-3, atol=5e-4)
KEY, CALENDAR = jax.random.key(0), Calendar("2014-01-01", "day")
FIRST_WEIGHTS = json.loads(Path(__file__).with_name("first_weights.json").read_text())


@cache
def build(name, **options):
    model = SCORING_MODELS[name](SIZES, **{"dim": 8} | options)
    params = randomised(jax.eval_shape(model.init, jax.random.key(0), S, REL, T, EVERYONE))
    return model, params | {"batch_stats": jax.tree.map(np.exp, params.get("batch_stats", {}))}


def table_of(formula, params, times=T):
    p = float64(params["params"] | {"batch_stats": params["batch_stats"]})
    return np.array([[formula(p, s, r, o, t) for o in range(N)] for s, r, t in zip(S, REL, times, strict=True)])


def run(model, params, function):
    return jax.jit(lambda params: function(model.bind(params)))(params)


@pytest.fixture(params=SCORING_MODELS)
def name(request):
    return request.param


def test_scores_embeddings_and_regularisers_equal_their_formulas(name, monkeypatch):
    monkeypatch.setattr(scoring, "_CHUNK_VALUES_ON_CPU", 100)
    model, params = build(name)

    def scores(m):
        subject, shared = m.lookup(S), jnp.array(1)
        soft = m.score(m.lookup(jax.nn.one_hot(S, N)), REL, T, m.lookup(jax.nn.one_hot(EVERYONE, N)))
        mixed = m(S, REL, T, EVERYONE), soft, m.score_all(subject, REL, T)
        mixed += (m.score_shared(subject, REL, T, m.entity_table()),)
        others = m.embed(subject, T), m.n3(subject, REL, T, m.lookup(T)), m.roughness()
        return mixed, m.score_all(subject, REL, shared), m.rank_all(subject, REL, shared), *others

    mixed, shared, ranking, embedded, n3, temporal = run(model, params, scores)
    p, expected = float64(params["params"]), table_of(FORMULAS[name], params)
    for found in mixed:
        np.testing.assert_allclose(found, expected, **CLOSE)
    np.testing.assert_allclose(shared, table_of(FORMULAS[name], params, [1] * len(S)), **CLOSE)
    np.testing.assert_allclose(ranking, table_of(RANKINGS[name], params, [1] * len(S)), **CLOSE)
    assert model.reads_time != np.allclose(shared, mixed[0], **CLOSE)
    assert temporal == (pytest.approx(TEMPORAL_REGULARISERS[name](p), 1e-5) if name in TEMPORAL_REGULARISERS else None)
    if not model.reads_graph:
        facts = list(zip(S, REL, T, strict=True))
        np.testing.assert_allclose(embedded, [formulas.embedding(name, p, s, t) for s, _, t in facts], **CLOSE)
        np.testing.assert_allclose(n3, [formulas.n3(name, p, s, r, t, t) for s, r, t in facts], **CLOSE)


def test_gradients_are_finite_even_at_zero_and_reach_every_table_and_dropout_acts(name):
    model, variables = build(name)
    params = variables["params"]

    @jax.jit
    @jax.value_and_grad
    def descend(params, dropout):
        m = model.clone(dropout=dropout).bind(
            variables | {"params": params}, rngs={"dropout": KEY}, mutable="batch_stats"
        )
        subject, temporal = m.lookup(S), m.roughness()
        scores = m(S, REL, T, EVERYONE).sum() + m.score_all(subject, REL, T).sum()
        return scores + m.n3(subject, REL, T, subject).sum() + (0 if temporal is None else temporal)

    value, gradient = descend(params, 0.3)
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(float64(gradient)))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(descend(jax.tree.map(np.zeros_like, params), 0.3)))
    assert float(descend(params, 0.0)[0]) != pytest.approx(float(value), rel=1e-4)


def test_dropout_masks_its_share_and_keeps_the_mean_only_in_training():
    model, params = build("distmult", dropout=0.25)
    dropped = np.asarray(model.bind(params, rngs={"dropout": KEY}).drop(np.ones(20_000, np.float32)))
    assert (np.mean(dropped == 0), dropped.mean()) == pytest.approx((0.25, 1), abs=0.02)
    assert (model.bind(params).drop(np.ones(100)) == 1).all()


def test_it_starts_as_pinned_trains_against_the_generator_and_reloads(name, tmp_path):
    """Published figures rest on the first weights, so each table's shape and absolute sum are pinned."""
    facts = random_facts(0, 20, entities=N, times=4)
    graph = Graph(tuple("abcdefg"), tuple("rst"), np.tile(facts, (16, 1)), facts, facts, CALENDAR)
    run = tkg_jax.train(graph, name, out=tmp_path, sampler="wgan", dim=6, epochs=2, batch_size=32, progress=False)
    assert run.log[-1]["loss"] < run.log[0]["loss"]
    assert tkg_jax.evaluate(tmp_path, split="valid").metrics == run.log[run.best_epoch - 1]["valid"]
    assert first_weights(run.trainer) == FIRST_WEIGHTS[name]


def first_weights(trainer):
    tables = flatten_dict(float64(trainer.init().params["critic"]["params"]), sep="/")
    return {name: [list(table.shape), pytest.approx(np.abs(table).sum(), abs=1e-3)] for name, table in tables.items()}


def test_the_query_vector_of_a_distance_critic_is_the_row_that_it_likes_best():
    model, params = build("tero")
    best = run(model, params, lambda m: m.score(m.lookup(S), REL, T, m.query_vector(m.lookup(S), REL, T)[:, None]))
    np.testing.assert_allclose(best, 0, atol=1e-5)

    def points_and_middles(m):
        base, bump, subject_box, object_box = m.query(m.lookup(S), REL, T)
        return jnp.hstack([bump, base]) + m.query_vector(m.lookup(S), REL, T), [object_box.middle, subject_box.middle]

    points, middles = run(*build("boxte"), points_and_middles)
    np.testing.assert_allclose(points, np.hstack(middles), atol=1e-5)


def test_the_quick_sine_and_its_slope_are_as_exact_as_float32():
    angles = np.float32(np.geomspace(1e-3, 1e4, 5000) * (-1) ** np.arange(5000))
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(sine)))(angles)
    np.testing.assert_allclose(values, np.sin(float64(angles)), atol=1e-6)
    np.testing.assert_allclose(slopes, np.cos(float64(angles)), atol=2e-6)


def changed(formula, **options):
    return tied(partial(formula, **options))


DIACHRONIC = dict(static_share=0.5, relative_years=True), dict(share=0.5, first_year=DATES[0][0])
OWN_SETTINGS = {
    "transe": (dict(norm="l1"), changed(formulas.transe, order=1)),
    "rotate": (dict(norm="l2"), changed(formulas.rotate, order=2)),
    "conve": (dict(filters=3), FORMULAS["conve"]),
    "rgcn": (dict(layers=2, bases=3), FORMULAS["rgcn"]),
    "ttranse": (dict(norm="l1"), changed(formulas.ttranse, order=1)),
    "hyte": (dict(norm="l2"), changed(formulas.hyte, order=2)),
    "ta-transe": (dict(norm="l1"), changed(formulas.ta_transe, order=1)),
    "de-transe": (DIACHRONIC[0], changed(formulas.de_transe, **DIACHRONIC[1])),
    "de-distmult": (DIACHRONIC[0], changed(formulas.de_distmult, **DIACHRONIC[1])),
    "de-simple": (DIACHRONIC[0], changed(formulas.de_simple, **DIACHRONIC[1])),
    "tero": (dict(trains_inverse=True), RANKINGS["tero"]),
    "telm": (dict(complex_epochs=2), FORMULAS["telm"]),
    "boxte": (dict(time_vectors=3), FORMULAS["boxte"]),
}
OF_THE_SHAPES = "dim", "filters", "layers", "bases", "time_vectors"


def test_each_of_its_settings_reaches_it_and_has_its_effect(name):
    """The formulas read sizes from the weights, so for those settings it is the shapes that must change."""
    own, formula = OWN_SETTINGS.get(name, ({}, None))
    options = own | dict(dim=12, dropout=0.15)
    assert options.keys() == setting_names(SCORING_MODELS[name]).keys(), "list each field in OWN_SETTINGS"
    critic = trainer_of(name, graph_of(random_facts(0)), **options).critic
    assert {field: getattr(critic, field) for field in options} == options

    plain = jax.tree.map(np.shape, build(name)[1])
    for field in options.keys() & OF_THE_SHAPES:
        assert jax.tree.map(np.shape, build(name, **{field: options[field]})[1]) != plain
    if own:
        model, params = build(name, **own)
        found = run(model, params, lambda m: (m(S, REL, T, EVERYONE), m.score_all(m.lookup(S), REL, jnp.array(1))))
        np.testing.assert_allclose(found, [table_of(formula, params), table_of(formula, params, [1] * len(S))], **CLOSE)


def test_telms_first_epochs_train_only_its_complex_part():
    trainer = trainer_of("telm", graph_of(random_facts(0)), dim=1, complex_epochs=1)
    state, moved = trainer.init(), []
    for epoch in 1, 2:
        before = jax.tree.map(np.array, state.params["critic"]["params"])
        state, _ = trainer.train_epoch(state, epoch, ignore_progress)
        after = state.params["critic"]["params"]
        moved.append({tuple(np.atleast_2d(after[name] != before[name]).any(axis=0).tolist()) for name in before})
    assert moved == [{(True, False, False, True)}, {(True, True, True, True)}]


def test_telms_full_model_starts_with_a_fresh_adagrad_also_after_a_resume(tmp_path):
    """Adagrad's first step moves every weight that has a gradient by exactly the rate. An epoch is one step here."""
    graph = graph_of(random_facts(0))
    trainer = trainer_of("telm", graph, dim=1, complex_epochs=1)
    state, tables = trainer.init(), []
    for epoch in 1, 2, 3:
        state, _ = trainer.train_epoch(state, epoch, ignore_progress)
        tables.append(np.array(state.params["critic"]["params"]["entity"]))
    first_move, second_move = np.abs(np.diff(tables, axis=0))
    np.testing.assert_allclose(first_move, 0.1, rtol=1e-3)
    assert second_move.min() < 0.05, "it starts afresh only once"

    tkg_jax.train(graph, "telm", out=tmp_path, dim=1, complex_epochs=1, epochs=1, progress=False)
    run = tkg_jax.train(None, out=tmp_path, resume=True, epochs=2, progress=False)
    resumed = restore(RunFolder(tmp_path), run.trainer, 2, "params")
    np.testing.assert_array_equal(resumed["critic"]["params"]["entity"], tables[1])


def test_the_schedule_goes_on_when_telms_optimizer_starts_afresh():
    trainer = trainer_of("telm", graph_of(random_facts(0)), dim=1, complex_epochs=1, schedule="cosine", epochs=2)
    state, _ = trainer.train_epoch(trainer.init(), 1, ignore_progress)
    before = np.array(state.params["critic"]["params"]["entity"])
    state, _ = trainer.train_epoch(state, 2, ignore_progress)
    halfway_down_the_cosine = 0.1 / 2
    np.testing.assert_allclose(abs(state.params["critic"]["params"]["entity"] - before), halfway_down_the_cosine, 1e-3)
