"""The probability that an event happens."""

import ast
import inspect
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import tkg_jax
from tests.helpers import SMALL_CYGNET, files_in, graph_of, named_facts, random_facts
from tkg_jax import TkgError, TkgWarning
from tkg_jax.data import Calendar
from tkg_jax.events import regression
from tkg_jax.events.activity import PARTS, GroupedHistory
from tkg_jax.events.candidates import Selection
from tkg_jax.events.regression import logistic_regression, rising_fit
from tkg_jax.events.schedule import Span

NAMES = ["subject", "relation", "object"]


@pytest.fixture(scope="module")
def habits(tmp_path_factory):
    """Entity i always picks i + 1, and acts on a share i / 10 of the days. Its conditional probability is 1."""
    day, entity = np.nonzero(np.random.default_rng(0).random((150, 10)) < np.arange(10) / 10)
    graph = graph_of(np.column_stack([entity, 0 * day, (entity + 1) % 10, day]), 10, 2, valid_from=60, test_from=110)
    return tkg_jax.train(graph, "cygnet", out=tmp_path_factory.mktemp("run"), progress=False, **SMALL_CYGNET)


@pytest.fixture(scope="module")
def monthly(tmp_path_factory):
    """Facts on the first of 120 months, in periods of a day. Three users always pay, and one in every other month."""
    months = pd.date_range("2014-01-01", periods=120, freq="MS")
    days = (months - months[0]).days
    facts = np.array([(user, 0, 4 + user, day) for user in range(4) for day in days[:: 1 + (user == 3)]])
    graph = graph_of(facts, 10, 1, valid_from=days[96], test_from=days[108])
    graph = replace(graph, calendar=Calendar("2014-01-01", "day"), kinds=["user"] * 4 + ["bank"] * 6)
    return tkg_jax.train(graph, "cygnet", out=tmp_path_factory.mktemp("run"), progress=False, **SMALL_CYGNET)


def snapshots_of(facts):
    return GroupedHistory(graph_of(facts).facts)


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
    history = snapshots_of(facts)
    for earlier in 11, 3:  # Counted afresh, and then on from an earlier cutoff.
        history.activity(earlier)
        np.testing.assert_allclose(history.activity(7).counts(asked), np.reshape(expected, (40, -1)), rtol=1e-5)


def test_the_regression_finds_the_minimum_of_its_objective():
    rng = np.random.default_rng(0)
    features = rng.normal(2, 3, (300, 3))
    happened = rng.random(300) < 1 / (1 + np.exp(3 - features @ [1, -1, 0.5]))

    def objective(weights):
        logits = features @ weights[:3] + weights[3]
        return (
            np.sum(np.logaddexp(0, logits) - happened * logits)
            + (0.004 * 300 * weights[:3] @ weights[:3] + 0.01 * logits.mean() ** 2) / 2
        )

    np.testing.assert_allclose(
        logistic_regression(features, happened), optimize.minimize(objective, np.zeros(4)).x, atol=1e-4
    )
    assert np.isfinite(logistic_regression(features, np.zeros(300, bool))).all()


def test_a_span_between_two_fits_mixes_them_and_a_longer_one_repeats_the_longest(habits):
    forecaster = habits.event_forecaster
    calibration, events = forecaster.calibration, forecaster.candidates(150).for_a_list(1, Selection())
    near, between, far = (calibration.fit(150, Span(150, 150, gap=gap)) for gap in (0, 3**0.5 - 1, 2))
    np.testing.assert_allclose(between, (near + far) / 2, atol=1e-9)
    none_in = {length: 1 - calibration(events, 150, Span(150, 150, length=length)) for length in (0.5, 1, 7, 14)}
    np.testing.assert_allclose([none_in[14], none_in[1]], [none_in[7] ** 2, none_in[0.5] ** 2], atol=1e-9)


def test_a_probability_is_how_often_the_subject_acts_and_not_whom_it_would_pick(habits):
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


def test_empty_periods_do_not_dilute_a_probability(monthly):
    def probability(**when):
        return tkg_jax.forecast(monthly, subject="e0", object="e4", **when)["probability"][0]

    assert probability(time="2024-01-01") > 0.95 and probability(time="2024-02-01") > 0.95
    assert probability(time="2024-01-02") < 0.01 and probability(until="2023-12-31") < 0.01
    assert probability(until="2024-01-15") == pytest.approx(probability(time="2024-01-01"), abs=1e-3)


def test_only_snapshots_are_scored_and_the_baseline_counts_the_same(monthly):
    result = tkg_jax.evaluate_forecasts(monthly, top=3).to_dict()
    assert result["periods"] == 12 and result["frequency"]["mean_probability"] == result["frequency"]["precision"] == 1
    assert result["model"]["mean_probability"] == pytest.approx(result["model"]["precision"], abs=0.05)


def test_scores_on_validation_are_refused_or_labelled(monthly, command):
    arguments = "evaluate", monthly.path, "--forecasts", "--split", "valid"
    assert "--in-sample" in command(*arguments)[2] and "in-sample" in command(*arguments, "--in-sample")[1]
    result = tkg_jax.evaluate_forecasts(monthly, split="valid", in_sample=True)
    assert result.to_dict()["in_sample"] and result.events["in_sample"].all()
    assert "in-sample" in result.plot().axes[0].get_title()


def test_the_reliability_plot_draws_each_bin(monthly):
    result = tkg_jax.evaluate_forecasts(monthly)
    lines = {line.get_label(): line.get_xydata() for line in result.plot().axes[0].lines}
    for method in "model", "frequency":
        bins = result.events.groupby((result.events[method] * 10).astype(int).clip(upper=9))
        np.testing.assert_allclose(lines[method], bins[[method, "happened"]].mean())


def test_events_are_of_the_kinds_that_their_relation_has_had(monthly):
    pairs = {(f"e{user}", "r0", f"e{bank}") for user in range(4) for bank in range(4, 8)}  # The others have no facts.
    assert set(triples_of(tkg_jax.forecast(monthly, time="2024-01-01", top=100))) == pairs
    assert set(triples_of(tkg_jax.forecast(monthly, entity="e4"))) == {pair for pair in pairs if "e4" in pair}
    assert tkg_jax.forecast(monthly, time="2024-01-01", subject="e4", object="e0")["probability"][0] == 0


def test_a_saved_fit_that_counted_empty_periods_is_fitted_anew(monthly, tmp_path):
    final = tkg_jax.finish(monthly, out=tmp_path, progress=False)
    (final.path / "chances.json").write_text(json.dumps({"gaps": [0], "lengths": [1], "weights": [[[0] * 39]]}))
    with pytest.warns(TkgWarning, match=r"out of date.*tkg-jax finish"):
        assert tkg_jax.forecast(final, time="2024-01-01")["probability"][0] > 0.95


def test_what_the_model_rules_out_does_not_become_certain():
    features = np.random.default_rng(0).normal(size=(200, 2))
    happened = features[:, 1] - features[:, 0] > 0
    assert logistic_regression(features, happened)[0] < -1
    np.testing.assert_allclose(rising_fit(features, happened), logistic_regression(features * [0, 1], happened), 1e-4)
    np.testing.assert_array_equal(rising_fit(-features, happened), logistic_regression(-features, happened))


def test_the_query_of_a_regular_fact_is_asked_though_others_are_busier():
    facts = np.array(
        [fact for day in range(12) for fact in [(0, 0, 1, day), (2, 0, day % 9, day), (2, 0, (day + 4) % 9, day)]]
    )
    assert snapshots_of(facts).activity(12).likely_queries(1).tolist() == [[0, 0], [2, 0]]


def test_events_can_be_kept_to_an_entity_and_to_new_ones(habits, command):
    about = json.loads(command("forecast", habits.path, "--entity", "e8", "--top", 99, "--json")[1])
    triples = [tuple(event[name] for name in NAMES) for event in about]
    assert set(triples[:2]) == {("e7", "r0", "e8"), ("e8", "r0", "e9")} and len(set(triples)) == len(triples) == 18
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
    assert len(answers) == 8
    relations = tkg_jax.predict(habits, subject="e2", object="e3", explain=True)
    assert relations["relation"].tolist() == ["r0", "r1"] and relations["probability"].sum() == pytest.approx(1)
    assert tkg_jax.predict(habits, subject="e2", object="e3", new=True)["relation"].tolist() == ["r1"]
    with pytest.raises(TkgError, match="up to 2020-02-29"):  # The last day of training.
        tkg_jax.predict(habits, subject="e2", object="e3", time="2020-02-29")
    assert "conditional" in command("predict", habits.path, "--subject", "e2", "--relation", "r0")[1]
    subject, relation, answer, time = min(named_facts(runs("tcomplex").graph), key=lambda fact: fact[3][::-1] + fact[0])
    found = tkg_jax.predict(runs("tcomplex"), subject=subject, relation=relation, time=time, top=99, new=True)
    assert answer not in set(found["entity"]) and len(found) > 50


def test_a_finished_run_has_trained_on_all_facts_and_still_forecasts(habits, command, tmp_path):
    before = files_in(habits.path)
    assert command("finish", habits.path, "--out", tmp_path)[0] == 0 and files_in(habits.path) == before
    final = tkg_jax.open_run(tmp_path)
    assert len(final.log) == habits.best_epoch and not any("valid" in entry for entry in final.log)
    assert len(final.trainer.task.training_facts) == len(habits.graph.facts)
    with pytest.raises(TkgError, match="fitted on facts up to 2020-05-29"):
        tkg_jax.predict(final, subject="e2", relation="r0", time="2020-05-29")
    assert tkg_jax.forecast(final)["subject"][0] in ("e8", "e9")
    for flags in [], ["--forecasts"]:
        assert "none is held out" in command("evaluate", tmp_path, *flags)[2]
    expected, saved = tkg_jax.forecast(final), json.loads((tmp_path / "chances.json").read_text())
    (tmp_path / "chances.json").write_text(json.dumps({name: saved[name] for name in ("gaps", "lengths", "weights")}))
    assert tkg_jax.forecast(tmp_path).equals(expected)
    known_to_0_2, forecasts = 38, []
    shorter = np.delete(saved["weights"], np.s_[known_to_0_2:-1], axis=-1)
    with_zeros = np.array(saved["weights"])
    with_zeros[..., known_to_0_2:-1] = 0
    for weights in shorter, with_zeros:
        (tmp_path / "chances.json").write_text(json.dumps(saved | {"weights": weights.tolist()}))
        forecasts.append(tkg_jax.forecast(tmp_path))
    assert forecasts[0].equals(forecasts[1]) and not forecasts[0].equals(expected)
    (tmp_path / "chances.json").unlink()
    assert "tkg-jax finish" in command("forecast", tmp_path)[2]
    assert command("finish", habits.path, "--out", tmp_path)[0] == command("forecast", tmp_path)[0] == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(time="2020-05-28"), "not after the history, which ends at 2020-05-29"),
        (dict(time="2020-06-02", until="2020-06-01"), "is empty"),
        (dict(entity="E1x"), "Unknown entity 'E1x'"),
        (dict(subject="e1"), "A whole fact needs"),
        (dict(top=10**9), "--top must be"),
    ],
)
def test_a_wrong_question_gets_one_line(habits, options, cause):
    with pytest.raises(TkgError, match=cause):
        tkg_jax.forecast(habits, **options)


def test_a_far_date_warns_and_a_model_without_probabilities_names_one_with_them(habits, runs):
    with pytest.warns(TkgWarning, match="not checked at that distance"):
        tkg_jax.forecast(habits, time="2021-01-01")
    for model in "recurrency", "distmult":
        with pytest.raises(TkgError, match=r"cannot give the probability.*echo"):
            tkg_jax.forecast(runs(model))


@pytest.mark.filterwarnings("error::tkg_jax.TkgWarning")
def test_a_completion_model_can_be_finished_too(runs, tmp_path):
    final = tkg_jax.finish(runs("distmult"), out=tmp_path, progress=False)
    assert len(final.trainer.task.training_facts) == len(final.graph.facts) and not (tmp_path / "chances.json").exists()


def test_the_regression_leaves_blas_and_its_threads_alone():
    nodes = list(ast.walk(ast.parse(inspect.getsource(regression))))
    assert not any(isinstance(node, ast.MatMult) or getattr(node, "attr", "") in ("dot", "matmul") for node in nodes)
