"""The chance that an event happens."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import optimize

import tkg_jax
from tests.helpers import SMALL_CYGNET, files_in, graph_of, named_facts, random_facts
from tkg_jax import TkgError, TkgWarning
from tkg_jax.prediction.events.activity import PARTS, Activity
from tkg_jax.prediction.events.chances import Chances, Span, logistic_regression

NAMES = ["subject", "relation", "object"]


@pytest.fixture(scope="module")
def habits(tmp_path_factory):
    """Entity i always picks i + 1, and acts on a share i / 10 of the days. Its conditional probability is 1."""
    day, entity = np.nonzero(np.random.default_rng(0).random((150, 10)) < np.arange(10) / 10)
    graph = graph_of(np.column_stack([entity, 0 * day, (entity + 1) % 10, day]), 10, 2, valid_from=60, test_from=110)
    return tkg_jax.train(graph, "cygnet", out=tmp_path_factory.mktemp("run"), progress=False, **SMALL_CYGNET)


def triples_of(events):
    return list(events[NAMES].itertuples(index=False, name=None))


def test_counts_follow_their_formula_and_end_at_the_cutoff():
    facts, asked = np.unique(random_facts(0), axis=0), random_facts(1, 40, entities=10)[:, :3]
    past, scales = facts[facts[:, 3] < 7], np.array([0.5, 2, 7, 30, 120, 10_000])
    expected = [
        [
            np.exp(-(7 - past[(past[:, part] == triple[list(part)]).all(axis=1), 3:] - 1) / scales).sum(0)
            for part in PARTS
        ]
        for triple in asked
    ]
    np.testing.assert_allclose(Activity(graph_of(facts), 7).counts(asked), np.reshape(expected, (40, -1)), rtol=1e-5)


def test_the_regression_finds_the_minimum_of_its_objective():
    rng = np.random.default_rng(0)
    features = rng.normal(2, 3, (300, 3))
    happened = rng.random(300) < 1 / (1 + np.exp(3 - features @ [1, -1, 0.5]))

    def objective(weights):
        logits = features @ weights[:3] + weights[3]
        return (
            np.sum(np.logaddexp(0, logits) - happened * logits)
            + (weights[:3] @ weights[:3] + 0.01 * logits.mean() ** 2) / 2
        )

    np.testing.assert_allclose(
        logistic_regression(features, happened), optimize.minimize(objective, np.zeros(4)).x, atol=1e-4
    )
    assert np.isfinite(logistic_regression(features, np.zeros(300, bool))).all()


def test_a_span_between_two_fits_mixes_them_and_a_longer_one_repeats_the_longest():
    chances = Chances(np.array([0, 3]), np.array([1]), np.array([[[0.0]], [[2.0]]]))
    assert chances(np.zeros((1, 0)), Span(1, 1)) == pytest.approx(1 / (1 + np.exp(-1)))
    assert chances(np.zeros((1, 0)), Span(0, 2)) == pytest.approx(0.75)


def test_a_chance_is_how_often_the_subject_acts_and_not_whom_it_would_pick(habits):
    events = tkg_jax.forecast(habits, top=9)
    assert set(triples_of(events)) == {(f"e{i}", "r0", f"e{(i + 1) % 10}") for i in range(1, 10)}
    assert events["probability"].is_monotonic_decreasing and events.attrs["time"] == "2020-05-30"
    truth = events["subject"].str[1].astype(int) / 10
    assert np.abs(events["probability"] - truth).mean() < 0.15
    rare = dict(subject="e2", relation="r0")
    assert tkg_jax.predict(habits, **rare)["probability"][0] > 0.5
    (one_day,) = tkg_jax.forecast(habits, **rare, object="e3")["probability"]
    assert one_day == pytest.approx(events.set_index("subject")["probability"]["e2"], rel=1e-4)
    in_three_days = tkg_jax.forecast(habits, until="2020-06-01", top=9)
    truth = 1 - (1 - in_three_days["subject"].str[1].astype(int) / 10) ** 3
    assert np.abs(in_three_days["probability"] - truth).mean() < 0.15


def test_events_can_be_kept_to_an_entity_and_to_new_ones(habits, command):
    about = json.loads(command("forecast", habits.path, "--entity", "e8", "--top", 99, "--json")[1])
    triples = [tuple(event[name] for name in NAMES) for event in about]
    assert set(triples[:2]) == {("e7", "r0", "e8"), ("e8", "r0", "e9")} and len(set(triples)) == len(triples) == 2 * 19
    known = {fact[:3] for fact in named_facts(habits.graph)}
    for entity in None, "e8":
        new = triples_of(tkg_jax.forecast(habits, new=True, entity=entity))
        assert len(new) == 10 and not known & set(new)


def test_forecasts_are_scored_beside_frequency(habits, command, tmp_path):
    flags = "--forecasts", "--top", 3, "--plot", tmp_path / "reliability.png", "--json"
    check, test = json.loads(command("evaluate", habits.path, *flags)[1]), habits.graph.test
    assert check["periods"] == 40 and (tmp_path / "reliability.png").exists()
    assert check["frequency"]["precision"] == pytest.approx(np.sum(test[:, 0] >= 7) / 120, abs=0.03)
    assert check["model"]["mean_probability"] == pytest.approx(check["model"]["precision"], abs=0.1)
    assert 0.1 < check["model"]["brier"] < 0.25


def test_no_forecast_depends_on_its_own_period_or_on_the_later_test(habits, tmp_path):
    later = np.where(habits.graph.test[:, 3:] > 110, habits.graph.test[:, [2, 1, 0, 3]], habits.graph.test)
    other = tkg_jax.train(
        replace(habits.graph, test=later[later[:, 3] < 113]), "cygnet", out=tmp_path, progress=False, **SMALL_CYGNET
    )
    first, second = (tkg_jax.evaluate_forecasts(run).events.query("time == 111") for run in (habits, other))
    np.testing.assert_allclose(first["model"], second["model"], rtol=1e-4)
    assert first["happened"].tolist() != second["happened"].tolist()


def test_predict_leaves_out_known_answers_and_asks_for_the_relation(habits, runs, command):
    assert "e3" not in set(answers := tkg_jax.predict(habits, subject="e2", relation="r0", new=True)["entity"])
    assert len(answers) == 9
    relations = tkg_jax.predict(habits, subject="e2", object="e3", explain=True)
    assert relations["relation"].tolist() == ["r0", "r1"] and relations["probability"].sum() == pytest.approx(1)
    assert tkg_jax.predict(habits, subject="e2", object="e3", new=True)["relation"].tolist() == ["r1"]
    assert "conditional" in command("predict", habits.path, "--subject", "e2", "--relation", "r0")[1]
    subject, relation, answer, time = min(named_facts(runs("tcomplex").graph), key=lambda fact: fact[3][::-1] + fact[0])
    found = tkg_jax.predict(runs("tcomplex"), subject=subject, relation=relation, time=time, top=99, new=True)
    assert answer not in set(found["entity"]) and len(found) > 50


def test_a_finished_run_has_trained_on_all_facts_and_still_forecasts(habits, command, tmp_path):
    before = files_in(habits.path)
    assert command("finish", habits.path, "--out", tmp_path)[0] == 0 and files_in(habits.path) == before
    final = tkg_jax.open_run(tmp_path)
    assert len(final.log) == habits.best_epoch and not any("valid" in entry for entry in final.log)
    assert final.trainer._training["object"][0].facts == len(habits.graph.facts)
    assert tkg_jax.forecast(final)["subject"][0] in ("e8", "e9")
    for flags in [], ["--forecasts"]:
        assert "none is held out" in command("evaluate", tmp_path, *flags)[2]
    (tmp_path / "chances.json").unlink()
    assert "tkg-jax finish" in command("forecast", tmp_path)[2]
    assert command("finish", habits.path, "--out", tmp_path)[0] == command("forecast", tmp_path)[0] == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(time="2020-05-29"), "not after the history, which ends at 2020-05-29"),
        (dict(time="2020-06-02", until="2020-06-01"), "is empty"),
        (dict(entity="E1x"), "Unknown entity 'E1x'"),
        (dict(subject="e1"), "A whole fact needs"),
        (dict(top=10**9), "--top must be"),
    ],
)
def test_a_wrong_question_gets_one_line(habits, options, cause):
    with pytest.raises(TkgError, match=cause):
        tkg_jax.forecast(habits, **options)


def test_a_far_date_warns_and_a_model_without_chances_names_one_with_them(habits, runs):
    with pytest.warns(TkgWarning, match="not checked at that distance"):
        tkg_jax.forecast(habits, time="2021-01-01")
    for model in "recurrency", "distmult":
        with pytest.raises(TkgError, match=r"cannot give the chance.*echo"):
            tkg_jax.forecast(runs(model))


@pytest.mark.filterwarnings("error::tkg_jax.TkgWarning")
def test_a_completion_model_can_be_finished_too(runs, tmp_path):
    final = tkg_jax.finish(runs("distmult"), out=tmp_path, progress=False)
    assert len(final.trainer._examples) == 2 * len(final.graph.facts) and not (tmp_path / "chances.json").exists()
