import re
from dataclasses import replace
from functools import cache, partial

import flax.linen as nn
import jax
import numpy as np
import pytest

import tkg_jax
from tests.forecasting.echo import formulas
from tests.forecasting.echo.formulas import Formulas
from tests.forecasting.small import FACTS, NAMES, RELATIONS, SMALL, SUBJECTS, N, R, asked_at, small, step_arguments
from tests.helpers import copy_shares, float64, graph_of, log_softmax, random_facts, randomised, trainer_of, weights_of
from tkg_jax.data import with_inverses
from tkg_jax.evaluation import Queries
from tkg_jax.forecasting.echo import forecaster
from tkg_jax.forecasting.echo.forecaster import lenient_loss, sample_candidates
from tkg_jax.forecasting.echo.index import name_words
from tkg_jax.forecasting.predictor import ForecasterPredictor
from tkg_jax.history import Capacity, Neighbours
from tkg_jax.models import Echo, EchoSettings
from tkg_jax.steps import Batch, forecast_step
from tkg_jax.training import devices
from tkg_jax.training.memory import state_bytes

BOTH_WAYS = with_inverses(FACTS, R)
TIME, CUTOFF = 11, 9
assert_close = partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-5)


@pytest.fixture(scope="module")
def params():
    return randomised(small("echo").shapes().params, scale=0.3)


def test_scores_and_copy_shares_match_numpy(params):
    trainer = small("echo")
    for side, offset, time, cutoff in ("object", 0, TIME, CUTOFF), ("subject", R, 1, 1):
        expected = Formulas(float64(params), BOTH_WAYS, cutoff, trainer.settings)
        logits, uncopied = expected.of_queries(SUBJECTS, RELATIONS + offset, time)
        queries = Queries(side, SUBJECTS, RELATIONS, time, cutoff)
        assert_close(trainer.predictor(params).score(queries), log_softmax(logits))
        assert_close(copy_shares(trainer.predictor(params), queries), (1 - np.exp(uncopied - logits)).clip(min=0))
        assert_close(trainer.predictor(params).entity_vectors(cutoff - 1), expected.vectors)


def test_the_training_loss_and_its_gradient_match_numpy(params):
    trainer, (subject, relation, answer, _) = small("echo"), asked_at(TIME).T
    (_, *arguments), static = step_arguments(trainer, params, TIME, CUTOFF)
    loss_and_gradient = jax.jit(jax.value_and_grad(lambda *given: forecast_step(*given, **static).loss))
    loss, gradient = loss_and_gradient(params, *arguments)

    def expected(step):
        moved = jax.tree.map(lambda p, d: p + step * d, float64(params), direction)
        logits, _ = Formulas(moved, BOTH_WAYS, CUTOFF, trainer.settings).of_queries(subject, relation, TIME)
        return formulas.lenient_loss(logits, answer, 0.15)

    direction = float64(randomised(params, seed=1))
    assert loss == pytest.approx(expected(0), rel=1e-5)
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    assert slope == pytest.approx((expected(1e-6) - expected(-1e-6)) / 2e-6, rel=1e-3)


@cache
def what_is_read():
    view = Neighbours()
    index = view.index(BOTH_WAYS, NAMES)
    located = index.queries(SUBJECTS[::5], RELATIONS[::5], TIME, CUTOFF)
    return jax.jit(lambda tables: (view.read_shared(tables, CUTOFF), view.read(tables, located, index.needs(located))))(
        index.tables
    )


def logits_of(model, past, asked, candidates=slice(None)):
    encoded = model.encode(past)
    return model.match(encoded, model.query(encoded, asked), candidates)


@pytest.mark.parametrize("part", ["copy", "edges", "partners", "popularity", "embeddings", "names", "groups"])
def test_each_ablation_matches_numpy(part):
    hops = 2 if part in ("copy", "groups") else 1
    model = Echo(N, 2 * R, EchoSettings(**SMALL["echo"], without=part, hops=hops, max_staleness=1))
    shapes = jax.eval_shape(partial(model.init, method=logits_of), jax.random.key(0), *what_is_read())
    params, candidates = randomised(shapes, scale=0.3), np.array([8, 2, 2, 0, 7, 5, 1, 3, 4, 6])
    found = jax.jit(partial(model.apply, method=logits_of))(params, *what_is_read(), candidates)
    expected, _ = Formulas(float64(params), BOTH_WAYS, CUTOFF, model.settings).of_queries(
        SUBJECTS[::5], RELATIONS[::5], TIME
    )
    assert_close(found, expected[:, candidates])


def test_dropout_acts_on_the_entities_the_words_and_the_hidden_layer(params):
    """Here a dropout layer multiplies by 1 + its rate, and by 2 more if it takes whole rows."""

    def scale(call, arguments, keywords, context):
        if not isinstance(layer := context.module, nn.Dropout) or layer.deterministic:
            return call(*arguments, **keywords)
        return arguments[0] * (1 + layer.rate) * (2 if layer.broadcast_dims == (1,) else 1)

    model, scaled = (
        Echo(N, 2 * R, EchoSettings(**SMALL["echo"] | dict(dropout=0.2, entity_dropout=0.1))),
        float64(params),
    )
    scaled["params"]["describe"]["entity"]["rows"] *= 1.2 * 1.1 * 2
    scaled["params"]["describe"]["word"]["rows"] *= 1.2
    scaled["params"]["ask"]["Dense_1"]["kernel"] *= 1.2
    with nn.intercept_methods(scale):
        found = jax.jit(partial(model.apply, method=logits_of))(
            params, *what_is_read(), rngs={"dropout": jax.random.key(0)}
        )
    assert_close(
        found, Formulas(scaled, BOTH_WAYS, CUTOFF, model.settings).of_queries(SUBJECTS[::5], RELATIONS[::5], TIME)[0]
    )


@pytest.mark.parametrize("leniency", [0, 0.5])
def test_the_loss_matches_numpy_and_is_least_at_the_true_probabilities(leniency):
    answers, log_weight = np.array([0, 0, 0, 0, 0, 0, 1, 1, 1, 2]), np.log([1.0, 1.0, 4.0])
    batch, logits = Batch(None, np.zeros(3, int), np.arange(3), np.bincount(answers) / 10), np.array([[0.3, -1, 2]])
    loss_and_slope = jax.jit(jax.value_and_grad(partial(lenient_loss, batch=batch, leniency=leniency)))
    expected = formulas.lenient_loss(logits.repeat(10, axis=0), answers, leniency, log_weight)
    assert loss_and_slope(logits, log_weight)[0] == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(loss_and_slope(np.log(batch.weight)[None], 0 * log_weight)[1], 0, atol=1e-6)


class WithOwnTables(Echo):
    """Each method reads a table of its own by the ids that it gets."""

    def setup(self):
        super().setup()
        self.own = self.param("own", nn.initializers.zeros, (3, self.entities))

    def encode(self, past):
        return super().encode(past), self.own[0]

    def query(self, encoded, asked):
        return super().query(encoded[0], asked), self.own[1][asked.subject] + encoded[0].vectors[asked.subject, 0]

    def match(self, encoded, query, candidates):
        own = query[1][:, None] * self.own[2][candidates] + encoded[1][candidates]
        return super().match(encoded[0], query[0], candidates) + own


DENSE = with_inverses(random_facts(0, 150, relations=R), R)
"""Some of its entities have more roles than a large graph keeps."""
SUBJECT, RELATION, ANSWER = np.array([[7, 4, 7], [1, 6, 2], [5, 7, 5]])


def sampled_batch():
    index = Neighbours(few_roles=True).index(DENSE, NAMES)
    return index, Batch(index.queries(SUBJECT, RELATION, TIME, TIME), np.arange(3), ANSWER, np.ones(3))


def test_the_sampled_loss_matches_numpy_and_a_subclass_gets_the_graphs_ids(params, monkeypatch):
    (index, batch), samples = sampled_batch(), []

    def noted(*arguments):
        sample = sample_candidates(*arguments)
        jax.debug.callback(samples.append, sample)
        return sample

    monkeypatch.setattr(forecaster, "sample_candidates", noted)
    model, own = WithOwnTables(N, 2 * R, EchoSettings(**SMALL["echo"], candidates=3)), randomised(np.zeros((3, N)))
    params = {"params": params["params"] | {"own": own}}
    for key in map(jax.random.key, range(4)):
        loss = forecast_step(params, batch, index.tables, key, model=model, shape=index.needs(batch.queries)).loss
        jax.effects_barrier()
        weight = np.float64(samples[-1].drawn_weight)
        counts = np.where(np.isin(range(N), [*SUBJECT, *ANSWER]), 1, weight)
        expected = Formulas(float64(params), DENSE, TIME, model.settings, weight)
        logits = expected.of_queries(SUBJECT, RELATION, TIME)[0] + own[0]
        logits += (own[1, SUBJECT] + expected.vectors[SUBJECT, 0])[:, None] * own[2]
        assert loss == pytest.approx(formulas.lenient_loss(logits, ANSWER, 0.15, np.log(counts + 1e-300)), rel=1e-5)
    assert any(np.asarray(sample.ids)[2] > 2 for sample in samples), "some entity must have moved up in a sample"


@pytest.mark.parametrize("candidates", [3, 2 * N])
def test_each_entity_is_drawn_by_its_closeness_and_counts_once_on_average(params, candidates):
    (index, batch), expected = sampled_batch(), Formulas(float64(params), DENSE, TIME, EchoSettings())
    closeness = np.zeros(N)
    for s, r in zip(SUBJECT, RELATION, strict=True):
        closeness += expected.pair(s, r)[1].mean(axis=1)
        closeness += np.bincount([end for *_, end, _ in expected.paths(s, r)], minlength=N) / 192
    probability = np.minimum(candidates / 2 * (1 / N + np.sqrt(closeness) / np.sqrt(closeness).sum()), 1)

    @jax.jit
    def draw(tables, keys):
        read = batch._replace(queries=Neighbours().read(tables, batch.queries, index.needs(batch.queries)))
        return jax.vmap(lambda key: sample_candidates(key, read, N, candidates))(keys)

    samples = jax.device_get(draw(index.tables, jax.random.split(jax.random.key(0), 4000)))
    assert_close(samples.drawn_weight.max(axis=0), 1 / probability)
    np.testing.assert_allclose(samples.drawn_weight.mean(axis=0), 1, atol=0.1)
    np.testing.assert_allclose(
        np.bincount(samples.ids.ravel(), np.exp(samples.log_weight.ravel()))[:N] / 4000, 1, atol=0.1
    )


def test_a_large_graph_trains_on_samples_and_has_no_array_of_relations_by_entities():
    entities, relations = 30_011, 1_013
    trainer = trainer_of("echo", graph_of(FACTS, entities=entities, relations=relations), **SMALL["echo"])
    arguments, static = step_arguments(trainer, trainer.shapes().params, TIME, key=jax.random.key(0))
    program = str(forecast_step.trace(*arguments, **static).jaxpr)
    widths = {
        int(before or after) for before, after in re.findall(rf"\[(\d+),{entities}\]|\[{entities},(\d+)\]", program)
    }
    assert widths <= {1, 4, len(formulas.SCALES)}


def test_the_estimate_of_memory_follows_the_hops_and_the_sample():
    def held(entities, **changes):
        return Echo(entities, 2 * R, EchoSettings(**changes)).held_floats(Capacity(512, 9000, 4000), 0)

    assert held(50_000, hops=1) < held(50_000) < held(500_000)
    assert held(50_000, candidates=2048) == held(500_000, candidates=2048) < held(50_000)


def test_a_word_counts_from_the_time_that_a_second_name_has_it():
    names = "Navy (Elm)", "elm elm", "Elm", "one two three four Navy", "12 7", "one"
    ids, since = name_words(names, np.array([5, 1, 3, 8, 0, 0]))
    assert (ids > 0).sum(axis=1).tolist() == [2, 1, 1, 4, 0, 1], "the last four distinct words; numbers are none"
    assert ids[0, -1] == ids[1, -1] != ids[0, -2] == ids[3, -1]
    assert [row[(words > 0) & (row < 99)].tolist() for words, row in zip(ids, since, strict=True)] == [
        [8, 3],
        [3],
        [3],
        [8],
        [],
        [],
    ]


def test_the_name_of_a_later_entity_changes_no_earlier_score(params):
    """Entity 8 first occurs at time 11. Each of its names shares other words, and another group, with the rest."""

    def scores(name, time):
        trainer = small("echo", np.vstack([FACTS, (8, 0, 1, 11)]), (*NAMES[:8], name))
        return trainer.predictor(params).score(Queries("object", SUBJECTS % 8, RELATIONS, time, time))

    assert np.abs(scores("Press (Elm)", 11) - scores("Mayor of Oak (Ash)", 11)).max() < 1e-6
    assert np.abs(scores("Press (Elm)", 12) - scores("Mayor of Oak (Ash)", 12)).max() > 1e-3


def chains_of(trainer, facts, side):
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), trainer.shapes().params)
    return [explanation.chains for explanation in trainer.predictor(params).explain(facts, side, 12)]


def test_an_answer_that_was_never_met_is_explained_by_a_dated_path():
    names = "Ann (Elm)", "Bob", "Cy", "Di (Elm)", "Eve", "Fay", "Gus", "Hal", "Ivy"
    facts = [(0, 0, 1, 2), (0, 1, 1, 4), (2, 2, 1, 3), (2, 1, 1, 1), (3, 1, 4, 5), (3, 0, 2, 6)]
    trainer = small("echo", np.array([*facts, *((5, 0, 6, time) for time in range(12))]), names)
    answered = np.array([(0, 0, answer, 12) for answer in range(N)])
    for side, asked in ("object", answered), ("subject", answered[:, [2, 1, 0, 3]]):
        by_answer = zip(names, [chains["paths"] for chains in chains_of(trainer, asked, side)], strict=True)
        found = {name: [path.tolist() for path in paths] for name, paths in by_answer if paths}
        assert found == {"Cy": [[[0, 1, 1, 4], [2, 2, 1, 3]], [[3, 0, 2, 6]]], "Eve": [[[3, 1, 4, 5]]]}
    assert chains_of(trainer, answered, "relation") == [{"paths": []}] * N
    assert chains_of(small("echo", hops=1), answered, "relation") == [{}] * N


def test_a_growing_run_seldom_compiles_and_scores_as_if_it_had_no_padding(compilations, monkeypatch):
    """Each day brings facts and a new entity."""
    known = graph_of(random_facts(0, 800, entities=100, times=20), entities=100, valid_from=16, test_from=18)
    news, ids = random_facts(1, 30, entities=100), np.arange(3)
    news[:, 3] = 20 + np.arange(30) // 3
    news[::3, 2] = 100 + np.arange(10)

    trainer_with = partial(trainer_of, "echo", **SMALL["echo"], hops=1)

    def scores(day, of=ForecasterPredictor.score):
        trainer = trainer_with(
            replace(known, entities=tuple(f"e{i}" for i in range(100 + day)), observed=news[: 3 * day])
        )
        params = jax.tree.map(lambda leaf: leaf[: 100 + day] if len(leaf) == 110 else leaf, weights)
        queries = Queries("object", news[ids, 0], ids, 20 + day, 20 + day)
        return of(trainer.predictor(params), queries)

    weights = weights_of(trainer_with(graph_of(known.facts, entities=110)))
    with compilations() as compiled:
        padded = [scores(day) for day in range(1, 11)]
    assert 0 < compiled.count("_read") <= 3, "only when a table outgrows its padding"
    shares = scores(10, copy_shares)
    monkeypatch.setattr(Echo, "ignores_spare_entities", False)
    np.testing.assert_allclose(padded[-1], scores(10), rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(shares, scores(10, copy_shares), rtol=1e-4, atol=1e-5)


def test_refusals_name_the_setting(tmp_path, monkeypatch):
    with pytest.raises(tkg_jax.TkgError, match=r"too short a history.*--model recurrency"):
        tkg_jax.train(graph_of(FACTS, valid_from=2), "echo", out=tmp_path)
    monkeypatch.setattr(devices, "memory_bytes", lambda: 4_000_000)
    with pytest.raises(tkg_jax.TkgError, match=r"needs over .* GB.*--dim"):
        tkg_jax.train(graph_of(FACTS), "echo", out=tmp_path)
    just_the_state = (
        state_bytes(trainer_of("echo", graph_of(FACTS), **SMALL["echo"] | {"edge_dim": 100, "hops": 1})) + 1
    )
    monkeypatch.setattr(devices, "memory_bytes", lambda: just_the_state)
    with pytest.raises(tkg_jax.TkgError, match=r"needs about .* GB.*--batch-size"):
        tkg_jax.train(graph_of(FACTS), "echo", out=tmp_path, **SMALL["echo"] | {"edge_dim": 100, "hops": 1})
    assert not any(tmp_path.iterdir())
