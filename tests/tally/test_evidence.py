from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import graph_of, random_facts
from tests.tally import formulas
from tkg_jax import TkgError
from tkg_jax.data import IntervalCalendar
from tkg_jax.data.occurrences import Occurrences
from tkg_jax.tally import columns as col
from tkg_jax.tally import rules
from tkg_jax.tally.counting import _nth_highest
from tkg_jax.tally.evidence import EvidenceCounter
from tkg_jax.tally.index import strengths
from tkg_jax.tally.scales import unit_of_time

NAMES = "Peru", "Police (Peru)", "Army_(Peru)", "Chad", "Police (Chad)", "Fiji", "Mali", "Oman", "Togo"


def small_graph(seed, stride=1):
    """Two entities meet at most once a step, so that no order within a step matters."""
    facts = random_facts(seed, count=70, times=20)
    _, once = np.unique(np.column_stack([np.sort(facts[:, [0, 2]]), facts[:, 3]]), axis=0, return_index=True)
    graph = graph_of(facts[once] * [1, 1, 1, stride], valid_from=15 * stride, test_from=17 * stride)
    return replace(graph, entities=NAMES)


def busy_graph(seed, count=4000):
    """Each source has more facts than a query reads, and there are more entities than a list holds."""
    facts = random_facts(seed, count, entities=150, times=30)
    facts[::2, 0] = 0
    graph = graph_of(facts, entities=150, valid_from=24, test_from=27)
    return replace(graph, entities=tuple(f"e{i} (g{i % 7})" for i in range(150)))


@pytest.mark.parametrize("completes", [False, True])
@pytest.mark.parametrize(("seed", "stride"), [(0, 1), (1, 1), (2, 3)])
def test_the_counts_are_those_of_plain_numpy(seed, stride, completes):
    graph = small_graph(seed, stride)
    weights = np.random.default_rng(seed).choice([0, 10, 10, 10, 30, 700] if seed else [1], len(graph.facts))
    occurrences = Occurrences(np.pad(graph.facts, [(0, 0), (0, 1)]), weights).merged(np.add)
    strength = (1 + np.log2(1 + weights / 10)) / 2 if seed else weights
    counter = EvidenceCounter(replace(graph, occurrences=occurrences), completes=completes)
    unit, read = counter.index.unit, graph.train if completes else graph.facts
    counted = formulas.rules_of(graph.train, 3, unit, completes, lambda fact: True)
    for s, r, t, staleness in np.random.default_rng(seed).integers([0, 0, 4, 0], [9, 6, 20, 3], (15, 4)) * [
        1,
        1,
        stride,
        1,
    ]:
        cutoff = t if completes else t - staleness
        group = np.array([0, 0, 0, 3, 3, 5, 6, 7, 8])
        totals, rows = formulas.evidence_of(
            read, group, 3, unit, 7, completes, counted, s, r, t, cutoff, strength[: len(read)]
        )
        (evidence,), (candidates,), _ = counter.count(counter.queries(s[None], r[None], t, cutoff), 9)
        listed = candidates[candidates >= 0]
        assert sorted(listed) == np.flatnonzero(rows[:, col.IS_LISTED]).tolist()
        np.testing.assert_allclose(evidence[: 1 + len(listed)], [totals, *rows[listed]], rtol=1e-4, atol=1e-4)
        assert not evidence[1 + len(listed) :].any()


def test_a_training_query_reads_rules_of_the_other_folds():
    graph = small_graph(0)
    counter = EvidenceCounter(graph)
    last_of_fold = np.quantile(graph.train[:, 3], 0.8)
    lift, confidence, rates = formulas.rules_of(
        graph.train, 3, counter.index.unit, False, lambda f: f[3] <= last_of_fold
    )
    fact = counter.training[:, 3].argmax()
    s, r, _, t = counter.training[fact]
    group, counted = counter.index.group, (lift, confidence, rates)
    totals, _ = formulas.evidence_of(graph.facts, group, 3, counter.index.unit, 7, False, counted, s, r, t, t)
    evidence, _ = counter.batch_of(np.array([fact]), np.array([False]), np.random.default_rng(0))
    np.testing.assert_allclose(evidence[0, 0], totals, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("most", [0, 10, 25])
def test_too_many_rules_are_cut_to_those_with_the_most_support_outside_a_querys_fold(most, monkeypatch):
    graph = small_graph(0)
    facts, fold = formulas.directed(graph.train, 3), np.quantile(graph.train[:, 3], [0.2, 0.4, 0.6, 0.8]).searchsorted
    support = np.zeros((5, 6, 6), int)
    for s, r, o, t in facts:
        support[fold(t), r, list({p for a, p, c, k in facts if (a, c) == (s, o) and k < t})] += 1
    least = next(n for n in range(1, 99) if np.sum(support.sum(axis=0) >= n) <= most)
    asked, seen = np.nonzero(support.sum(axis=0) >= least)
    whole = EvidenceCounter(graph).rules
    monkeypatch.setattr(rules, "MAX_RULES", most)
    cut = EvidenceCounter(graph).rules
    assert least > 1 and cut.pair.tolist() == (asked << 32 | seen).tolist()
    is_rule = support.sum(axis=0)[asked, seen] - support[:, asked, seen] >= least
    lift = whole.lift[:5, np.searchsorted(whole.pair, cut.pair)]
    np.testing.assert_array_equal(cut.lift[:5, :-1], np.where(is_rule[..., None], lift, 0.5))


def test_a_training_querys_evidence_is_that_of_a_graph_without_its_fact():
    graph = busy_graph(0)
    counter = EvidenceCounter(graph, completes=True)
    loop = np.flatnonzero(counter.training[:, 0] == counter.training[:, 2])[0]
    for fact, inverted in (loop, False), (5, False), (900, True), (len(counter.training) - 1, True):
        evidence, labels = counter.batch_of(np.array([fact]), np.array([inverted]), np.random.default_rng(0))
        without = EvidenceCounter(replace(graph, train=np.delete(counter.training, fact, axis=0)), completes=True)
        without.rules = counter.rules
        s, r, o, t = counter.training[fact, :, None]
        query = without.queries(*((o, r + 3) if inverted else (s, r)), t)
        query["fold"] = np.searchsorted(np.quantile(counter.training[:, 3], [0.2, 0.4, 0.6, 0.8]), t)
        expected = without.count(query)
        if expected.width[0] > 64:
            answer, rng = (s if inverted else o)[0], np.random.default_rng(0)
            sample = without._sample_of_long_list(query, expected.width[0], answer, rng)
            expected = expected._replace(evidence=sample[0][None], candidates=sample[1][None])
        np.testing.assert_allclose(evidence, expected.evidence, rtol=1e-5)
        true = counter.training[
            (counter.training[:, [2 if inverted else 0, 1, 3]] == [*query["subject"], *r, *t]).all(axis=1)
        ]
        is_answer, is_true = (
            expected.candidates == (s if inverted else o),
            np.isin(expected.candidates, true[:, 2 - 2 * inverted]),
        )
        assert labels.tolist() == np.where(is_answer, 1, -1 * is_true).tolist()


@pytest.mark.parametrize("completes", [False, True])
def test_held_out_facts_reach_no_count_that_must_not_read_them(completes):
    graph, other = busy_graph(0), busy_graph(1, count=6000)
    changed = replace(graph, test=other.test, valid=other.valid if completes else graph.valid)
    subject, relation, _, _ = graph.test[:40].T

    def evidence(graph, time):
        counter = EvidenceCounter(graph, completes=completes)
        return counter.count(counter.queries(subject, relation, time)).evidence

    assert np.array_equal(evidence(graph, 27), evidence(changed, 27))
    assert np.array_equal(evidence(graph, 28), evidence(changed, 28)) == completes


def test_the_list_holds_the_highest_priors_whatever_else_is_asked():
    counter = EvidenceCounter(busy_graph(0))
    queries = counter.queries(np.arange(20), np.arange(20) % 6, 25)
    short, whole = counter.count(queries), counter.count(queries, 150)
    priors = [np.sort(counted.evidence[:, 1:, col.PRIOR])[:, -64:] for counted in (short, whole)]
    assert np.array_equal(*priors) and np.array_equal(short.evidence[::-1], counter.count(queries[::-1]).evidence)


def test_a_hub_trains_on_a_sample_of_its_long_list():
    lasting = np.array([[0, 0, entity, time] for entity in range(1, 101) for time in range(5, 24)])
    ended = np.array([[0, 0, entity, 2] for entity in range(101, 150)])
    counter = EvidenceCounter(replace(busy_graph(0), train=np.vstack([lasting, ended])))
    latest = np.flatnonzero(counter.training[:, 3] == 12)
    _, labels = counter.batch_of(latest, np.zeros(100, bool), np.random.default_rng(0))
    assert ((labels == 1).sum(axis=1) == 1).all() and 15 < (labels == 0).sum(axis=1).mean() < 27


def test_selection_agrees_with_sorting():
    for seed in range(50):
        values = np.random.default_rng(seed).integers(8, size=1 + seed % 13).astype(np.float32)
        assert [_nth_highest(values.copy(), n + 1) for n in range(len(values))] == sorted(values, reverse=True)


def test_intervals_are_compared_by_their_ends():
    ends = (2, 5), (0, 2), (3, 5), (6, -1), (-1, 1)
    calendar = IntervalCalendar((("a", "b"),) * 5, tuple((year, year) for year in range(7)), ends)
    facts = np.array([[0, 0, time, time] for time in range(1, 5)])
    counter = EvidenceCounter(replace(graph_of(random_facts(0)), train=facts, calendar=calendar), completes=True)
    (evidence,), (candidates,), _ = counter.count(counter.queries(np.array([0]), np.array([0]), 0))
    by_entity = dict(zip(candidates, evidence[1:, col.INTERVALS : col.INTERVALS + 3].tolist(), strict=True))
    assert [by_entity[entity] for entity in range(1, 5)] == [[0, 1, 0], [1, 0, 1], [0, 0, 0], [0, 0, 0]]


def test_the_unit_of_time_follows_the_data():
    facts = random_facts(0)
    assert [unit_of_time(facts * [1, 1, 1, stride]) for stride in (1, 3600)] == [1, 3600]


def with_weights(graph, weights):
    return replace(graph, occurrences=Occurrences(np.pad(graph.facts, [(0, 0), (0, 1)]), weights).merged(np.add))


def generated_graph(rng):
    """From one entity to more than a list holds, with hubs, loops, names without facts, and long waits."""
    entities, relations = rng.choice([1, 2, 70, 3000]), rng.choice([1, 40])
    facts = random_facts(rng, rng.choice([3, 300, 4000]), entities, relations, times=rng.choice([3, 30, 9_000_000]))
    facts[rng.random(len(facts)) < rng.choice([0, 0.5]), 0] = 0
    facts[:3, 3] = 0, 1, 2
    graph = replace(graph_of(facts, entities, relations, 1, 2), train=facts)
    return replace(graph, entities=tuple(f"e{i} (g{rng.integers(5)})" for i in range(entities)))


def test_the_tests_run_with_bounds_checks():
    with pytest.raises(IndexError):
        _nth_highest(np.zeros(3, np.float32)[:1], 2)


@pytest.mark.parametrize("seed", range(24))
def test_counts_stay_finite_and_in_bounds_for_any_graph_and_weights(seed):
    rng = np.random.default_rng(seed)
    graph, shares = generated_graph(rng), [[0.1, 0.6, 0.1, 0.1, 0.1], [0.2] * 5, [1, 0, 0, 0, 0]][seed % 3]
    weights = rng.choice([0, 5e-324, 1e-310, 0.5, 1e100], len(graph.facts), p=shares)
    counter = EvidenceCounter(with_weights(graph, weights), completes=seed % 2 == 1)
    sizes = len(graph.entities), 2 * len(graph.relations), graph.num_times + 9
    queries = counter.queries(*rng.integers(sizes, size=(20, 3)).T)
    for width in 1, 64, 1024:
        evidence, candidates, _ = counter.count(queries, width)
        assert np.isfinite(evidence).all() and evidence.min() >= 0
        assert np.array_equal(candidates >= 0, evidence[:, 1:, col.IS_LISTED] == 1) and (candidates[:, 0] >= 0).all()
    assert np.isfinite(counter.training_batch(rng, 8)[0]).all()


def test_a_strength_is_exact_however_far_a_weight_is_from_the_usual():
    found = strengths(np.array([0, 2.0**-1030, 3 * 2.0**-1030, 2.0**300]), np.array([0, 2.0**-1030]))
    np.testing.assert_allclose(found, [0.5, 1, 1.5, 1331 / 2])


def test_priors_that_are_no_numbers_cannot_overrun_the_list():
    counter = EvidenceCounter(busy_graph(0))
    counter.index.strength[:] = np.nan
    assert counter.count(counter.queries(np.arange(5), np.arange(5), 25), 8).candidates.min() >= 0


@pytest.mark.parametrize(("subject", "relation"), [(-1, 0), (9, 0), (0, -1), (0, 6)])
def test_an_id_out_of_range_never_reaches_compiled_code(subject, relation):
    counter = EvidenceCounter(small_graph(0))
    with pytest.raises(TkgError, match="ids"):
        counter.count(counter.queries(np.array([subject]), np.array([relation]), 5))
