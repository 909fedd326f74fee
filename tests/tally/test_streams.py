import json
import tracemalloc
from dataclasses import replace

import chex
import numpy as np
import pytest

import tkg_jax
from tests.helpers import graph_of, random_facts, trainer_of
from tkg_jax.data import Calendar
from tkg_jax.data.graph import with_inverses
from tkg_jax.evaluation import Queries
from tkg_jax.models import TallyColumns, register_columns
from tkg_jax.runs.migrate import migrate_manifest
from tkg_jax.tally import columns as col
from tkg_jax.tally.evidence import EvidenceCounter
from tkg_jax.tally.network import tally_step
from tkg_jax.tally.pretrained import load_shipped
from tkg_jax.tally.scales import span_of_scales

SPAN = 0.01, 50_000


def stream(count=400, entities=9, seed=0):
    """Bursts of events over six years of seconds. No two share a time."""
    facts, rng = random_facts(seed, count, entities), np.random.default_rng(seed)
    waits = np.where(np.arange(count) % 20, rng.integers(1, 100, count), 190_000_000 // (count // 20))
    facts[:, 3] = np.cumsum(waits) - waits[0]
    graph = graph_of(facts, entities, 3, *facts[[int(0.7 * count), int(0.85 * count)], 3])
    return replace(graph, calendar=Calendar())


def columns_of(facts, subject, relation, candidate, cutoff, unit):
    """Return a stream's columns, in float64 and from their definitions."""
    rows = with_inverses(facts[facts[:, 3] < cutoff], 3)
    rows = rows[np.argsort(-rows[:, 3], kind="stable")]
    scales = unit * np.array([SPAN[0], np.sqrt(SPAN[0] / 2), *2048 * (SPAN[1] / 2048) ** (np.arange(1, 4) / 3)])

    def of(entity):
        return rows[rows[:, 0] == entity]

    def near(times, now=cutoff):
        return (scales[-1] / (now - times[0])) ** 0.25 if len(times) else 0

    def described(all_):
        _, _, partner, time = all_[:64].T
        new = [of(other)[-1, 3] == when for other, when in zip(partner, time, strict=True)]
        shares = 8 * np.array([sum(new), sum(partner[1:] == partner[:-1])]) / len(time)
        return *(near(time[n - 1 :]) for n in (1, 2, 4, 16, 64)), near(all_[::-1, 3]), np.sqrt(len(all_)), *shares

    own, its = of(subject), of(candidate)[:64]
    partners, is_it, is_subject = own[:, 2], own[:, 2] == candidate, its[:, 2] == subject
    met, others, weight = own[is_it, 3], its[~is_subject], 1 / (1 + np.arange(len(own)))
    one_hop = np.bincount(partners, weight, 9)
    two_hops = sum(
        w * np.bincount(of(other)[:64, 2], minlength=9) for other, w in zip(partners[:8], weight, strict=False)
    )
    lately = 1 / (1 + np.flatnonzero(~is_subject))
    before = [(time, of(other)[of(other)[:, 3] < time][0]) for _, _, other, time in own[:8]]
    replies = [near(fact[3:], time) for time, fact in before if fact[2] != subject]
    return [
        *np.exp(-(cutoff - met[:, None] - 1) / scales).sum(axis=0),
        *(8 * is_it[:n].mean() for n in (1, 2, 4, 16, 64, 1500)),
        8 / len(set(partners[: is_it.argmax() + 1])) * is_it.any(),
        *map(near, (met, met[1:], met[::-1], own[is_it & (own[:, 1] == relation), 3])),
        *(np.sum(is_it[:-1] & earlier) for earlier in (partners[1:] == partners[0], partners[1:] != candidate)),
        8 * is_subject.mean(),
        8 / (1 + is_subject.argmax()) * is_subject.any(),
        *map(near, (others[:, 3], of(others[0, 2])[::-1, 3])),
        *(np.sum(hops[others[:, 2]] * by) for hops in (one_hop, two_hops) for by in (1 / 8, lately)),
        *described(of(candidate)),
        *described(own),
        len(replies),
        np.mean(replies or [0]),
    ]


def test_the_further_columns_are_those_of_plain_numpy():
    graph = stream(600)
    graph = replace(graph, **{n: (f := graph.split(n))[f[:, 0] != f[:, 2]] for n in ("train", "valid", "test")})
    counter, asked = EvidenceCounter(graph, span=SPAN), with_inverses(graph.facts[[90, 221, 400, 500]], 3)
    queries = counter.queries(*asked[:, [0, 1, 3]].T)
    evidence, candidates, _ = counter.count(queries, 9)
    usual, kept = EvidenceCounter(graph).count(queries, 9).evidence, slice(col.OF_RELATION)
    np.testing.assert_array_equal(evidence[:, 1:, kept], usual[:, 1:, kept])
    for (subject, relation, _, time), rows, listed in zip(asked, evidence, candidates, strict=True):
        earlier = with_inverses(graph.facts[graph.facts[:, 3] < time], 3)
        _, first = np.unique(earlier[(by_time := np.argsort(earlier[:, 3])), :3], axis=0, return_index=True)
        firsts = (firsts := earlier[by_time[first]])[
            (firsts[:, 1] == relation) & (firsts[:, [0, 2]] != subject).all(axis=1)
        ]
        weights = np.exp(-(time - firsts[:, 3] - 1) / (2048 * counter.index.unit))
        np.testing.assert_allclose(
            rows[1:, col.OF_RELATION + col.LONG_AGO], np.bincount(firsts[:, 2], weights, 9)[listed], atol=1e-5
        )
        expected = [columns_of(graph.facts, subject, relation, each, time, counter.index.unit) for each in listed]
        np.testing.assert_allclose(rows[1:, col.COLUMNS :], expected, rtol=1e-4, atol=1e-4)


def test_the_scales_are_the_usual_ones_until_the_data_outgrows_them():
    assert span_of_scales(graph_of(random_facts(0, times=4000), valid_from=3000, test_from=3500)) == (0.5, 2048)
    graph = stream()
    (shortest, longest), unit = span_of_scales(graph), EvidenceCounter(graph).index.unit
    assert shortest * unit < 10 and longest * unit == pytest.approx(np.ptp(graph.train[:, 3]), rel=0.05)
    saved = migrate_manifest(2, {"model": "tally", "settings": {}})["settings"]
    assert trainer_of("tally", graph, **saved).settings.span == (0.5, 2048)


def test_a_stream_starts_from_the_weights_for_streams_whatever_columns_a_user_adds(own_registry):
    def compute(self, queries, candidates):
        return 1 + candidates[..., None]

    register_columns("mine", type("Mine", (TallyColumns,), {"names": ("mine",), "compute": compute}))
    trainers = [trainer_of("tally", stream(), columns=columns) for columns in ("none", "mine")]
    plain, wider = (trainer.counter.training_batch(np.random.default_rng(0), 8)[0] for trainer in trainers)
    chex.assert_trees_all_equal(trainers[0].init().params, shipped := load_shipped("streams"))
    assert shipped["params"]["added"]["kernel"].any() and wider.shape[-1] == plain.shape[-1] + 1
    expected, found = tally_step(shipped, plain), tally_step(trainers[1].init().params, wider)
    np.testing.assert_allclose(found.log_probabilities, expected.log_probabilities, atol=1e-5)


def test_completing_a_stream_starts_from_the_weights_for_completion():
    params = trainer_of("tally-completion", stream()).init().params["params"]
    assert not params.pop("added")["kernel"].any()
    chex.assert_trees_all_equal(params, load_shipped("completion")["params"])


@pytest.mark.parametrize("two_kinds", [False, True])
def test_no_event_from_the_querys_own_second_on_changes_its_score(two_kinds):
    def as_stream(facts):
        facts = facts // [2, 1, 2, 1] * [2, 1, 2, 1] + [0, 0, 1, 0] if two_kinds else facts
        return replace(graph_of(facts, 200, 3, *times), calendar=Calendar())

    original = stream(entities=200)
    times = original.valid[0, 3], original.test[0, 3]
    now, future = original.test[5, 3], random_facts(1, 300, 200)
    future[:, 3] = now + np.arange(300) // 100
    graphs = as_stream(original.facts), as_stream(np.vstack([original.facts[original.facts[:, 3] < now], future]))
    trainers = [trainer_of("tally", graph) for graph in graphs]
    params = trainers[0].init().params
    for time, is_same in (now, True), (now + 1, False):
        queries = Queries("object", *graphs[1].test[5:69, :2].T, time, time)
        assert np.array_equal(*(trainer.predictor(params).score(queries) for trainer in trainers)) == is_same


def test_where_users_meet_only_pages_no_user_crowds_a_page_out_of_the_list():
    facts = stream(2000, 200).facts % [200, 1, 30, 2**31 - 1] + [30, 0, 0, 0]
    graph = replace(graph_of(facts, 230, 1, *facts[[1400, 1700], 3]), calendar=Calendar())
    wide, usual = (EvidenceCounter(graph, span=span) for span in (SPAN, col.USUAL_SPAN))
    queries = wide.queries(*graph.test[:, [0, 1, 3]].T)
    assert wide.count(queries, 24).candidates.max() < 30 <= usual.count(queries, 24).candidates.max()


def test_years_of_seconds_cost_nothing_by_the_empty_periods(tmp_path, command):
    rows = "".join(f"{subject},{object_},{time}\n" for subject, _, object_, time in stream().facts)
    (path := tmp_path / "edges.csv").write_text("u,i,ts\n" + rows)
    run = tmp_path / "run"
    assert command("train", path, "--tgb", "--epochs", 0, "--out", run)[0] == 0
    tracemalloc.start()
    result = json.loads(command("evaluate", run, "--tgb", path, "--average-precision", "--json")[1])
    assert tkg_jax.evaluate(run, tgb=path, data=path).metrics["mrr"] == result["mrr"]
    (_, peak), _ = tracemalloc.get_traced_memory(), tracemalloc.stop()
    assert peak < 100e6 and result["queries"] == 60 and 0.3 < result["average_precision"] < 0.7
    assert command("predict", run, "--subject", "1", "--relation", "links to", "--explain")[0] == 0
