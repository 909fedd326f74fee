import re
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

import tkg_jax
from tests.helpers import float64, graph_of, log_softmax, random_facts, randomised, trainer_of, weights_of
from tkg_jax.cli.tables import print_answers
from tkg_jax.data.graph import with_inverses
from tkg_jax.evaluation import Queries
from tkg_jax.forecasting.batches import Batches
from tkg_jax.forecasting.echo.loss import lenient_loss
from tkg_jax.forecasting.echo.words import shared_words
from tkg_jax.forecasting.step import forecast_step
from tkg_jax.history import Capacity, NeighbourIndex
from tkg_jax.models import Echo, EchoSettings
from tkg_jax.steps import EchoBatch, echo_step
from tkg_jax.training import devices
from tkg_jax.training.memory import state_bytes

N, R = 9, 3
SCALES = np.array([0.5, 2, 7, 30, 120, 10_000])
NAMES = "Navy (Elm)", "Court (Elm)", "Elm", "Navy (Ash)", "Ash", "Court of Ash", "Mayor", "Press", "Press (Elm)"
GRAPH = replace(graph_of(random_facts(0, 150, entities=8)), entities=NAMES)
WORDS = np.array([np.bincount(row[row > 0], minlength=4096) for row in shared_words(NAMES)])
FACTS = np.unique(with_inverses(GRAPH.facts, R), axis=0)
SMALL = dict(dim=4, edge_dim=3, copy_dim=5, path_dim=3, partner_dim=2)
GROUPS = "Elm", "Elm", "Elm", "Ash", "Ash", "Court of Ash", "Mayor", "Press", "Elm"


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def dense(layer, x):
    return x @ layer["kernel"] + layer.get("bias", 0)


def words_before(past):
    """Those of all names that two entities with a fact have. No name here has more than four."""
    return WORDS * (WORDS[np.unique(past[:, 0])].sum(axis=0) > 1)


def second_hop(p, past, s, r, cutoff, pair, shares, context):
    """Equations 17 to 19: the summed messages at each entity, and whether any path ends there."""
    closeness = shares[:, [1, 3, 5, 9]].sum(axis=1)
    partners = [c for c in np.argsort(-closeness)[:4] if closeness[c]]
    sources = [[s], [e for e in range(N) if GROUPS[e] == GROUPS[s]], *([c] for c in partners)]
    first_hops = [np.zeros(24), np.zeros(24), *(np.hstack([np.log1p(pair[c]), np.sqrt(shares[c])]) for c in partners)]
    summed, reached = np.zeros((N, 3)), np.zeros(N, bool)
    for k, (members, first_hop) in enumerate(zip(sources, first_hops, strict=True)):
        of_source = dense(p["source"], context).reshape(6, 2, 3)[k] + dense(p["first_hop"], first_hop).reshape(2, 3)
        facts = sorted((t, c, met, e) for e, met, c, t in past.tolist() if e in members)
        for window, listed in enumerate([facts, [fact for fact in facts if fact[2] == r]]):
            for t, c, met, _ in listed[-16:]:
                x = np.array([np.log(cutoff - t) / 3, 1 / (cutoff - t), met == r, abs(met - r) == R])
                summed[c] += np.maximum(of_source[window] + dense(p["fact"], x) + 3 * p["relation"]["rows"][met], 0)
                reached[c] = True
    return summed / np.sqrt(1 + summed), reached


def reference_logits(p, s, r, time, cutoff):
    """The equations of docs/echo.md for one query, over dense counts."""
    past = FACTS[FACTS[:, 3] < cutoff]
    counts = np.zeros((N, 2 * R, N, 6))
    np.add.at(counts, tuple(past[:, :3].T), np.exp(-(cutoff - past[:, 3:] - 1) / SCALES))
    roles, activity, world = np.log1p(counts.sum(axis=0)), np.log1p(counts.sum(axis=(0, 1))), p["describe"]
    hidden = np.einsum("rnk,rkd->nd", roles[..., 1::2], world["role"]["rows"]) + dense(world["Dense_0"], activity / 3)
    words, is_known = words_before(past), activity.any(axis=1)[:, None]
    hidden += 3 * words @ world["word"]["rows"]
    vectors = 0.3 * dense(world["Dense_1"], gelu(hidden)) + world["entity"]["rows"] * is_known

    pair = np.hstack([counts[s].sum(axis=0), counts[s, r]])
    shares, relation = pair / (pair.sum(axis=0) + 1e-6), 3 * p["ask"]["relation"]["rows"][r]
    situation = np.hstack([relation, np.log1p(pair.sum(axis=0)) / 3, np.log1p(time - cutoff)])
    inputs = np.hstack([vectors[s], situation, shares[:, 1] @ vectors, shares[:, 9] @ vectors])
    query = vectors[s] * relation + dense(p["ask"]["Dense_1"], gelu(dense(p["ask"]["Dense_0"], inputs)))
    context = np.hstack([situation, query / 10])
    generation = np.where(is_known, vectors, world["stranger"]["rows"]) @ query + activity @ dense(
        p["activity_weights"], context
    )
    popularity = roles[r] @ (world["popularity"] + world["own_popularity"]["rows"][r])
    generation += popularity
    gates = 1 + dense(p["compare_names"]["Dense_0"], context)
    bag = gates[0] * words[s] + shares[:, [1, 5, 9]] @ gates[1:] @ words
    generation += (words * is_known) @ (bag * (0.3 + 3 * p["compare_names"]["importance"]["rows"][:, 0]))

    generation[s] += 3 * dense(p["own_logit"], context)[0]

    hop = p["second_hop"]
    paths, reached = second_hop(hop, past, s, r, cutoff, pair, shares, context)
    hidden = dense(hop["summed"], paths) + dense(hop["end"], np.column_stack([activity / 3, generation / 5]))
    with_paths = (
        generation + reached * dense(hop["logit"], np.maximum(hidden + dense(hop["context"], context), 0))[:, 0]
    )

    logits, edge, copy = with_paths.copy(), p["read_edges"], p["copy_mode"]
    partners, hidden = np.flatnonzero(pair.any(axis=1)), np.zeros((N, 5))
    for c in partners:
        summed = 0
        for met in np.flatnonzero(counts[s, :, c].any(axis=1)):
            times = past[(past[:, :3] == (s, met, c)).all(axis=1), 3]
            age, same, inverse = cutoff - times[-1], met == r, abs(met - r) == R
            timing = (np.log(age) / 3, 1 / age, np.log(cutoff - times[0]) / 3, np.log1p(times[-1] - times[-2:][0]) / 3)
            flags = same, same / age, inverse, inverse / age
            x = np.hstack([np.log1p(counts[s, met, c]), timing, flags, 3 * edge["rule"]["rows"][r, met]])
            (a, a_gate), (b, b_gate) = (
                np.split(dense(edge["Dense_0"], context), 2),
                np.split(3 * edge["relation"]["rows"][met], 2),
            )
            summed += np.maximum(dense(edge["Dense_1"], x) + a + b, 0) * (1 + a_gate * b_gate)
        evidence = (
            np.log1p(pair[c]),
            np.sqrt(shares[c]),
            activity[c] / 3,
            generation[c] / 5,
            paths[c],
            summed / np.sqrt(1 + abs(summed)),
            dense(p["read_partner"], vectors[c]),
            popularity[c] / 3,
        )
        hidden[c] = np.maximum(dense(copy["Dense_0"], np.hstack(evidence)) + dense(copy["Dense_1"], context), 0)
    mixed = dense(copy["Dense_2"], hidden) + dense(copy["rivals"], np.hstack([shares[:, 1] @ hidden, context]))
    logits[partners] += dense(copy["Dense_3"], hidden + np.maximum(mixed, 0))[partners, 0]
    return logits, with_paths


def method_with(graph=GRAPH, **changes):
    return trainer_of("echo", graph, **SMALL, **changes)


def test_step_and_scorer_match_numpy():
    trainer, time, cutoff = method_with(), 9, 7
    params = randomised(jax.eval_shape(trainer.init).params, scale=0.3)
    subject, relation, answer = np.array([0, 3, 3, 8]), np.array([1, 0, 2, 1]), np.array([2, 5, 1, 0, 7])
    row, index = np.array([0, 1, 2, 3, 1]), NeighbourIndex(FACTS, NAMES)
    batch = EchoBatch(index.queries(subject, relation, time, cutoff), row, answer, np.array([1.0, 1, 1, 1, 0]))

    def reference(params):
        rows = [reference_logits(params["params"], s, r, time, cutoff) for s, r in zip(subject, relation, strict=True)]
        logits, generation = np.swapaxes(rows, 0, 1)
        return logits, generation, -log_softmax(logits)[row[:4], answer[:4]].mean()

    def step(params, capacity=Capacity(4, 90, 40)):
        output = echo_step(params, batch, index.tables, model=Echo(N, 2 * R, trainer.settings), capacity=capacity)
        return output.loss, output

    gradient, output = jax.jit(jax.grad(step, has_aux=True))(params)
    expected = reference(float64(params))
    for found, wanted in zip(output, expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
    scores = trainer.scorer(params)(Queries("object", subject, relation, time, cutoff))
    np.testing.assert_allclose(scores, log_softmax(expected[0]), rtol=1e-4, atol=1e-5)

    direction = float64(randomised(params, seed=1))
    above, below = (
        reference(jax.tree.map(lambda p, d, h=h: p + h * d, float64(params), direction))[2] for h in (1e-6, -1e-6)
    )
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    assert slope == pytest.approx((above - below) / 2e-6, rel=1e-3)
    assert np.isnan(step(params, Capacity(4, 5, 40))[0]), "too small a capacity must not pass in silence"


@pytest.mark.parametrize("leniency", [0, 0.15, 0.5])
def test_the_loss_matches_numpy_and_is_least_at_the_true_chances(leniency):
    chances, log_weight = np.array([0.6, 0.3, 0.1]), np.log([1.0, 1.0, 4.0])
    batch = EchoBatch(None, np.zeros(3, int), np.arange(3), chances)
    logits = np.random.default_rng(0).normal(size=(1, 3))
    p = np.exp(log_softmax(logits / (1 - leniency) + log_weight))[0]
    expected = chances @ ((1 - p**leniency) / leniency if leniency else -np.log(p))
    assert lenient_loss(logits, log_weight, batch, leniency) == pytest.approx(expected, rel=1e-5)
    slope = jax.grad(lenient_loss)(np.log(chances)[None], 0.0, batch, leniency)
    np.testing.assert_allclose(slope, 0, atol=1e-6)


def test_later_epochs_end_on_late_snapshots():
    facts = with_inverses(random_facts(0, 900, times=100), R)
    batches = Batches(facts, Echo(N, 2 * R, EchoSettings(stale_share=0)), NeighbourIndex(facts, NAMES))
    first, second = (batches.epoch(0, number).batches.queries.time[0] for number in (1, 2))
    assert sorted(first) == sorted(second) != second.tolist()
    assert first[-20:].mean() < 70 < second[-20:].mean()


@pytest.mark.parametrize("seed", range(3))
def test_batches_respect_their_limits_and_hold_every_fact_once(seed):
    facts = with_inverses(random_facts(seed, 600, entities=12), R)
    settings = EchoSettings(batch_size=16, max_edges=200, stale_share=0.5, seed=seed)
    batches = Batches(facts, Echo(12, 2 * R, settings), NeighbourIndex(facts, [""] * 12))
    (queries, row, answer, weight), shape_of, *_ = jax.tree.map(lambda leaf: leaf[0], batches.epoch(seed, 1))
    capacities = np.array([shape.view for shape in batches.shapes])
    assert (capacities[:, :2] <= [16, 200]).all()
    assert (queries.edges.length.sum(axis=1) <= capacities[shape_of, 1]).all()
    assert (queries.cutoff <= queries.time).all()
    assert (queries.cutoff < queries.time).any()
    step, slot = np.nonzero(weight)
    found = [values[step, row[step, slot]] for values in (queries.subject, queries.relation)]
    found = np.column_stack([*found, answer[step, slot], queries.time[step]])
    assert sorted(found.tolist()) == sorted(facts[facts[:, 3] > 0].tolist())


@pytest.mark.parametrize("part", ["copy", "edges", "partners", "popularity", "embeddings", "names"])
def test_each_ablation_removes_weights(part):
    full, ablated = (jax.eval_shape(trainer.init).params for trainer in (method_with(), method_with(without=part)))
    assert sum(leaf.size for leaf in jax.tree.leaves(ablated)) < sum(leaf.size for leaf in jax.tree.leaves(full))


def test_only_words_that_names_share_count():
    assert (WORDS @ WORDS.T)[0].tolist() == [2, 1, 1, 1, 0, 0, 0, 0, 1]
    assert not WORDS[NAMES.index("Mayor")].any()
    assert not shared_words(["1", "2", "1 2"]).any(), "ids are no words"


def test_a_query_with_more_than_max_edges_gets_a_step_with_room_for_it():
    index = NeighbourIndex(FACTS, NAMES)
    batches = Batches(FACTS, Echo(N, 2 * R, EchoSettings(max_edges=1, stale_share=0)), index)
    schedule = batches.epoch(0, 1)
    edges = schedule.batches.queries.edges.length
    assert edges.sum(axis=2).max() == edges.max() <= batches.shapes[0].view.edges
    assert schedule.facts.sum() == (FACTS[:, 3] > 0).sum()


@pytest.mark.parametrize("later_names", [False, True])
def test_the_name_of_a_later_entity_changes_no_earlier_score(later_names):
    """Entity 8 first occurs at time 11. Each of its names shares other words, and another group, with the rest."""
    facts, ids = np.vstack([GRAPH.facts, (8, 0, 1, 11)]), np.arange(8)
    params = weights_of(method_with(later_names=later_names))

    def scores(name, time):
        trainer = method_with(replace(graph_of(facts), entities=(*NAMES[:8], name)), later_names=later_names)
        return trainer.scorer(params)(Queries("object", ids, ids % R, time, time))

    for time, may_differ in (11, later_names), (12, True):
        change = np.abs(scores("Press (Elm)", time) - scores("Mayor of Oak (Ash)", time)).max()
        assert change > 1e-3 if may_differ else change < 1e-6


def sampled_losses(candidates, keys):
    """On a graph of 300 entities: the loss against all of them, and against a sample for each key."""
    facts = with_inverses(random_facts(0, 900, entities=300, times=60), R)
    plain = dict(dropout=0.0, entity_dropout=0.0, leniency=0.0)
    model = Echo(300, 2 * R, EchoSettings(**SMALL, **plain, candidates=candidates))
    index = model.view().index(facts, [f"Navy ({'Elm' if i % 9 else 'Ash'}) {i}" for i in range(300)])
    subject, relation, answer, _ = facts[facts[:, 3] == 59][:6].T
    batch = EchoBatch(index.queries(subject, relation, 59, 59), np.arange(6), answer, np.ones(6))
    trainer = method_with(graph_of(facts[:900], entities=300, valid_from=50, test_from=55), candidates=candidates)
    step = partial(
        forecast_step, weights_of(trainer), batch, index.tables, model=model, shape=index.needs(batch.queries)
    )
    return float(step().loss), np.array([step(jax.random.key(key)).loss for key in range(keys)])


def test_a_sample_that_holds_every_entity_gives_the_full_loss():
    full, sampled = sampled_losses(600, 1)
    np.testing.assert_allclose(sampled, full, rtol=1e-5)


def test_a_small_sample_gives_about_the_full_loss():
    """The softmax's sum has no bias, and its logarithm has, so the mean is taken before the logarithm."""
    full, sampled = sampled_losses(60, 400)
    assert sampled.std() > 1e-3
    assert np.log(np.exp(sampled).mean()) == pytest.approx(full, abs=0.15), "unweighted, it is far lower"


def test_a_large_graph_trains_on_samples_and_has_no_array_of_relations_by_entities():
    entities, relations = 30_011, 1_013
    graph = replace(GRAPH, entities=tuple(map(str, range(entities))), relations=tuple(map(str, range(relations))))
    trainer = method_with(graph)
    batches, replicated = trainer._training[None]
    batch = jax.tree.map(lambda stacked: stacked[0, 0], batches.epoch(0, 1).batches)
    tables = jax.tree.map(lambda copies: np.asarray(copies)[0], replicated)
    arguments = trainer.shapes().params, batch, tables, jax.random.key(0)
    program = str(forecast_step.trace(*arguments, model=trainer.modules[None], shape=batches.shapes[0].view).jaxpr)
    assert set(re.findall(rf"\[(\d+),{entities}\]|\[{entities},(\d+)\]", program)) <= {("", "1"), ("", "4")}


def test_explain_shows_the_dated_path_to_an_answer_that_was_never_met(tmp_path, capsys):
    names = "Ann (Elm)", "Bob", "Cy", "Di (Elm)", "Eve", "Fay", "Gus", "Hal", "Ivy"
    facts = [(0, 0, 1, 2), (0, 1, 1, 4), (2, 2, 1, 3), (3, 1, 4, 5), *((5, 0, 6, time) for time in range(12))]
    graph = replace(graph_of(np.array(facts)), entities=names)
    run = tkg_jax.train(graph, "echo", out=tmp_path, epochs=1, optimizer="sgd", progress=False, **SMALL)
    relations = graph.relations

    def fact(subject, relation, object_, time):
        parts = names[subject], relations[relation], names[object_], graph.calendar.label(time)
        return dict(zip(("subject", "relation", "object", "time"), parts, strict=True))

    for known in "subject", "object":
        answers = tkg_jax.predict(run, **{known: names[0]}, relation=relations[0], top=9, explain=True)
        found = {name: paths for name, paths in zip(answers.entity, answers.paths, strict=True) if paths}
        assert found == {"Cy": [[fact(0, 1, 1, 4), fact(2, 2, 1, 3)]], "Eve": [[fact(3, 1, 4, 5)]]}
    print_answers(answers)
    assert f"by way of a partner:\n        {graph.calendar.label(4)}  Ann (Elm) | " in capsys.readouterr().out


def test_a_growing_run_seldom_compiles_and_scores_as_if_it_had_no_spare_entities(compilations, monkeypatch):
    """Each day brings facts and a new entity."""
    known = graph_of(random_facts(0, 800, entities=100, times=20), entities=100, valid_from=16, test_from=18)
    news, ids = random_facts(1, 30, entities=100), np.arange(3)
    news[:, 3] = 20 + np.arange(30) // 3
    news[::3, 2] = 100 + np.arange(10)

    def scores(day, of="scorer"):
        trainer = method_with(
            replace(known, entities=tuple(f"e{i}" for i in range(100 + day)), observed=news[: 3 * day])
        )
        params = jax.tree.map(lambda leaf: leaf[: 100 + day] if len(leaf) == 110 else leaf, weights)
        queries = Queries("object", news[ids, 0], ids, 20 + day, 20 + day)
        return getattr(trainer, of)(params)(queries)

    weights = weights_of(method_with(graph_of(known.facts, entities=110)))
    with compilations() as compiled:
        padded = [scores(day) for day in range(1, 11)]
    assert 0 < compiled.count("_read") <= 3, "only when a table outgrows its padding"
    shares = scores(10, "copy_shares")
    monkeypatch.setattr(Echo, "ignores_spare_entities", False)
    np.testing.assert_allclose(padded[-1], scores(10), rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(shares, scores(10, "copy_shares"), rtol=1e-4, atol=1e-5)


def test_each_device_has_its_own_dropout_key():
    seeds = Batches(FACTS, Echo(N, 2 * R), NeighbourIndex(FACTS, NAMES), devices=3).epoch(0, 1).seed
    assert len(np.unique(seeds)) == seeds.size == 3 * 11


def test_refusals_name_the_setting(tmp_path, monkeypatch):
    with pytest.raises(tkg_jax.TkgError, match=r"too short a history.*--model recurrency"):
        tkg_jax.train(graph_of(GRAPH.facts, valid_from=2), "echo", out=tmp_path)
    monkeypatch.setattr(devices, "memory_bytes", lambda: 4_000_000)
    with pytest.raises(tkg_jax.TkgError, match=r"needs over .* GB.*--dim"):
        tkg_jax.train(GRAPH, "echo", out=tmp_path)
    just_the_state = state_bytes(trainer_of("echo", GRAPH, **SMALL | {"edge_dim": 100})) + 1
    monkeypatch.setattr(devices, "memory_bytes", lambda: just_the_state)
    with pytest.raises(tkg_jax.TkgError, match=r"needs about .* GB.*--batch-size"):
        tkg_jax.train(GRAPH, "echo", out=tmp_path, **SMALL | {"edge_dim": 100})
    assert not any(tmp_path.iterdir())
