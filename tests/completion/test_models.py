"""What every scoring model must do. A new registry line inherits it, and needs its formula in formulas.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tkg_jax
from tests.completion.formulas import (
    DATES,
    FORMULAS,
    RANKINGS,
    TRIPLES,
    R,
    as_matrices,
    complex_of,
    de_distmult,
    rgcn,
    rotate,
    tied,
    ttranse,
)
from tests.helpers import float64, random_facts, randomised
from tkg_jax.completion import scoring
from tkg_jax.data import Calendar, Graph, with_inverses
from tkg_jax.models import SCORING_MODELS, Sizes

N = 7
SIZES = Sizes(N, R, len(DATES), DATES).with_edges(with_inverses(np.pad(TRIPLES, ((0, 0), (0, 1))), R))
S, REL, T = np.array([0, 6, 3, 3, 1, 2]), np.arange(2 * R), np.array([0, 1, 2, 3, 1, 2])
EVERYONE = np.tile(np.arange(N), (len(S), 1))
# The sine of a year times a frequency loses digits in float32.
CLOSE = dict(rtol=1e-3, atol=5e-4)


def build(name, **options):
    model = SCORING_MODELS[name](SIZES, dim=8, **options)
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


def test_single_soft_and_all_entity_scores_equal_the_formula(name, monkeypatch):
    monkeypatch.setattr(scoring, "_CHUNK_VALUES_ON_CPU", 100)
    model, params = build(name)

    def scores(m):
        subject, shared = m.lookup(S), jnp.array(1)
        soft = m.score(m.lookup(jax.nn.one_hot(S, N)), REL, T, m.lookup(jax.nn.one_hot(EVERYONE, N)))
        mixed = m(S, REL, T, EVERYONE), soft, m.score_all(subject, REL, T)
        return mixed, m.score_all(subject, REL, shared), m.rank_all(subject, REL, shared)

    mixed, shared, ranking = run(model, params, scores)
    for found in mixed:
        np.testing.assert_allclose(found, table_of(FORMULAS[name], params), **CLOSE)
    np.testing.assert_allclose(shared, table_of(FORMULAS[name], params, [1] * len(S)), **CLOSE)
    np.testing.assert_allclose(ranking, table_of(RANKINGS[name], params, [1] * len(S)), **CLOSE)


def test_gradients_are_finite_even_at_zero_and_reach_every_table(name):
    model, variables = build(name, dropout=0.1)
    params = variables["params"]

    @jax.jit
    @jax.grad
    def gradient(params):
        m = model.bind(variables | {"params": params}, rngs={"dropout": jax.random.key(0)}, mutable="batch_stats")
        subject, roughness = m.lookup(S), m.roughness()
        scores = m(S, REL, T, EVERYONE).sum() + m.score_all(subject, REL, T).sum()
        return scores + m.n3(subject, REL, T, subject).sum() + (0 if roughness is None else roughness)

    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(gradient(params)))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient(jax.tree.map(np.zeros_like, params))))


def test_it_trains_against_the_generator_and_reloads(name, tmp_path):
    facts = random_facts(0, 100, entities=N, times=4)
    graph = Graph(tuple("abcdefg"), tuple("rst"), facts, facts[:20], facts[20:40], Calendar("2014-01-01", "day"))
    trained = tkg_jax.train(graph, name, out=tmp_path, sampler="wgan", dim=6, epochs=8, batch_size=32, progress=False)
    assert trained.log[-1]["loss"] < trained.log[0]["loss"]
    reloaded = tkg_jax.evaluate(tmp_path, split="valid")
    assert reloaded.metrics == trained.log[trained.best_epoch - 1]["valid"]


@pytest.mark.parametrize(
    ("name", "options", "formula"),
    [
        ("ttranse", dict(norm="l1"), tied(lambda *fact: ttranse(*fact, order=1))),
        ("rotate", dict(norm="l2"), tied(lambda *fact: rotate(*fact, order=2))),
        ("rgcn", dict(layers=2, bases=3), tied(rgcn)),
        ("de-distmult", dict(relative_years=True), tied(lambda *fact: de_distmult(*fact, first_year=DATES[0][0]))),
        ("tero", dict(trains_inverse=True), RANKINGS["tero"]),
    ],
)
def test_options(name, options, formula):
    model, params = build(name, **options)
    expected = table_of(formula, params)
    np.testing.assert_allclose(run(model, params, lambda m: m.score_all(m.lookup(S), REL, T)), expected, **CLOSE)


def cubes(values):
    return np.sum(np.abs(values) ** 3, axis=-1)


def penalties(name):
    model, params = build(name)
    return float64(params)["params"], *run(
        model, params, lambda m: (m.n3(m.lookup(S), REL, T, m.lookup(T)), m.roughness())
    )


@pytest.mark.parametrize(("name", "entity_weight"), [("tcomplex", 1), ("tntcomplex", 2)])
def test_complex_regularisers(name, entity_weight):
    p, n3, roughness = penalties(name)
    p = {table: complex_of(rows) for table, rows in p.items()}
    expected = entity_weight * (cubes(p["entity"][S]) + cubes(p["entity"][T])) + cubes(
        p["relation"][REL] * p["time"][T]
    )
    np.testing.assert_allclose(
        n3, expected + (cubes(p["static_relation"][REL]) if entity_weight == 2 else 0), rtol=1e-5
    )
    np.testing.assert_allclose(roughness, cubes(np.diff(p["time"], axis=0)).mean(), rtol=1e-5)


def test_telm_regularisers():
    p, n3, roughness = penalties("telm")
    for found, s, r, t in zip(n3, S, REL, T, strict=True):
        factors = (
            as_matrices(p["entity"][s]),
            as_matrices(p["relation"][r]) @ as_matrices(p["time"][t]),
            as_matrices(p["entity"][t]),
        )
        assert found == pytest.approx(
            sum(cubes(np.linalg.norm(m, axis=(1, 2)) / np.sqrt(2)) for m in factors), rel=1e-5
        )
    np.testing.assert_allclose(roughness, cubes(complex_of(np.diff(p["time"], axis=0) - p["drift"])).mean(), rtol=1e-5)


def test_boxte_smoothness():
    p, _, roughness = penalties("boxte")
    np.testing.assert_allclose(roughness, np.mean(np.sum(np.diff(p["time"], axis=0) ** 4, axis=2)), rtol=1e-5)
