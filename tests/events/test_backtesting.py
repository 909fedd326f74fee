"""Forecasts with a track record."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import tkg_jax
from tests.helpers import files_in, frame_of, graph_of, named_facts
from tkg_jax import TkgError
from tkg_jax.events.activity import GroupedHistory
from tkg_jax.events.candidates import EventCandidates
from tkg_jax.events.seasons import Seasons

NAMES = ["subject", "relation", "object"]
DAYS = pd.date_range("2020-01-01", periods=200).strftime("%Y-%m-%d").tolist()
TRAINED = 70


def habits(days, seed=0):
    """Entity i picks i + 1 on a share i / 10 of the days. Entity 0 picks 5 on Mondays, under another relation."""
    day, entity = np.nonzero(np.random.default_rng(seed).random((len(days), 10)) < np.arange(10) / 10)
    mondays = [(0, 1, 5, day) for day in days if day % 7 == 5]
    return np.vstack([np.column_stack([entity, 0 * day, (entity + 1) % 10, np.array(days)[day]]), *mondays])


def table(*rows):
    return pd.DataFrame([(*triple, DAYS[day]) for *triple, day in rows], columns=[*NAMES, "time"])


def triples_of(events):
    return list(events[NAMES].itertuples(index=False, name=None))


GRAPH = graph_of(habits(range(TRAINED)), 10, 2, valid_from=30, test_from=60)
LATER = pd.concat(
    [
        frame_of(GRAPH, habits([70, 71, 73, 74, 77, 78], seed=1)),
        table(("new", "r0", "e1", 71), ("new", "r0", "e1", 73), ("e9", "r2", "newer", 74), ("e9", "r2", "newer", 77)),
    ]
).sort_values("time")
"""With empty days, new entities and a new relation."""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return tkg_jax.train(GRAPH, out=tmp_path_factory.mktemp("run"), epochs=0, progress=False)


@pytest.fixture(scope="module")
def copy(trained, tmp_path_factory):
    def with_events(events=None):
        run = tkg_jax.open_run(shutil.copytree(trained.path, tmp_path_factory.mktemp("copy") / "run"))
        if events is not None:
            tkg_jax.observe(run, events)
        return run

    return with_events


@pytest.fixture(scope="module")
def observed(copy):
    return copy(LATER)


@pytest.mark.filterwarnings("ignore:The probabilities were not checked")
def test_a_backtest_equals_a_loop_of_forecast_and_observe(copy, observed):
    filters = [{}, {"entity": "e1"}, {"relation": "r1"}, {"new": True}, dict(subject="e8", relation="r0", object="e9")]
    records = [tkg_jax.backtest(observed, start=DAYS[TRAINED], top=4, **own) for own in filters]
    run = copy()
    for number, day in enumerate(DAYS[TRAINED:79]):
        events = LATER[LATER["time"] == day]
        for own, record in zip(filters, records, strict=True):
            by_hand = tkg_jax.forecast(run, time=day, top=4, **own)
            listed = record.to_frame().query("time == @day and listed_by_model")
            assert triples_of(listed) == triples_of(by_hand)
            np.testing.assert_allclose(listed["model"], by_hand["probability"], rtol=1e-4)
            precision = np.mean([triple in triples_of(events) for triple in triples_of(by_hand)])
            assert record.by_period().iloc[number]["precision"] == precision
        tkg_jax.observe(run, events if len(events) else None, through=day)


def test_altering_later_facts_changes_no_earlier_period(copy, observed):
    strangers = table(*((f"x{i}", f"s{i % 3}", "e1", 74 + i % 9) for i in range(40)), ("e2", "r0", "e2", 74))
    altered = copy(pd.concat([LATER[LATER["time"] < DAYS[74]], strangers]))
    first, second = (tkg_jax.backtest(run, start=DAYS[68]).to_frame() for run in (observed, altered))
    pd.testing.assert_frame_equal(*(own[own["time"] < DAYS[74]] for own in (first, second)), rtol=1e-6)
    of_the_day = [own[own["time"] == DAYS[74]] for own in (first, second)]
    pd.testing.assert_frame_equal(*(own.drop(columns="happened") for own in of_the_day), rtol=1e-6)
    assert of_the_day[0]["happened"].any() and not of_the_day[1]["happened"].any()


def test_the_figures_follow_their_formulas(observed, command, tmp_path):
    before, files = files_in(observed.path), ("--out", tmp_path / "e.csv", "--plot", tmp_path / "p.png")
    record = json.loads(command("backtest", observed.path, "--top", 3, "--json", *files)[1])
    assert files_in(observed.path) == before and (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert [period["time"] for period in record["periods"]] == DAYS[60:79]
    events, facts = pd.read_csv(tmp_path / "e.csv"), named_facts(observed.graph)
    assert events["happened"].tolist() == [tuple(row) in facts for row in events[[*NAMES, "time"]].values]
    for method, figures in ("model", record), ("frequency", record["frequency"]):
        listed = events[events[f"listed_by_{method}"]]
        assert figures["precision"] == pytest.approx(listed["happened"].sum() / (3 * 19))
        assert figures["recall"] == pytest.approx(listed["happened"].sum() / sum(f[3] >= DAYS[60] for f in facts))
        assert figures["mean_probability"] == pytest.approx(listed[method].mean())
        assert figures["brier"] == pytest.approx(np.mean((events[method] - events["happened"]) ** 2))
        error = listed.groupby("time")["happened"].mean().sem()
        assert np.ptp(figures["intervals"]["precision"]) == pytest.approx(2 * 2.1 * error, rel=0.1)
    assert record["brier_lead"] == pytest.approx(record["frequency"]["brier"] - record["brier"])
    empty = record["periods"][12]
    assert (empty["happened"], empty["precision"], empty["recall"]) == (0, 0, None)
    assert "Brier score" in command("backtest", observed.path, "--new", "--from", DAYS[76])[1]


def test_the_picture_draws_each_period(observed):
    record = tkg_jax.backtest(observed, start=DAYS[75])
    lines = {line.get_label(): line.get_xydata() for line in record.plot().axes[0].lines}
    np.testing.assert_allclose(lines["model: happened"], record.by_period()["precision"].reset_index())
    np.testing.assert_allclose(lines["model: forecast"][:, 1], record.by_period()["mean_probability"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(start=DAYS[10]), f"first date that it can score is {DAYS[60]}"),
        (dict(start=DAYS[59]), f"first date that it can score is {DAYS[60]}"),
        (dict(until=DAYS[TRAINED]), "nothing to score.*observe"),
        (dict(start=DAYS[65], until=DAYS[64]), "is empty"),
        (dict(relation="r9"), "Unknown relation"),
    ],
)
def test_a_wrong_backtest_gets_one_line(trained, options, cause):
    with pytest.raises(TkgError, match=cause):
        tkg_jax.backtest(trained, **options)


def test_too_many_snapshots_are_refused_with_the_last_date_that_fits(trained, monkeypatch):
    monkeypatch.setattr("tkg_jax.events.backtesting._MOST_SCORED", 3)
    for score in tkg_jax.backtest, tkg_jax.evaluate_forecasts:
        with pytest.raises(TkgError, match=f"at most 3 periods with facts.*--until {DAYS[62]}"):
            score(trained)
    assert len(tkg_jax.backtest(trained, until=DAYS[62]).by_period()) == 3


def test_a_finished_run_is_scored_on_what_it_observes(trained, tmp_path):
    final = tkg_jax.finish(trained, out=tmp_path, progress=False)
    with pytest.raises(TkgError, match=f"nothing to score at {DAYS[TRAINED]}"):
        tkg_jax.backtest(final)
    first = tkg_jax.forecast(final)
    tkg_jax.observe(final, LATER)
    listed = tkg_jax.backtest(final).events.query("time == @TRAINED and listed_by_model")
    np.testing.assert_allclose(listed["model"], first["probability"], rtol=1e-4)


def test_the_fit_follows_the_latest_periods(copy):
    """From day 70 on, whatever happened yesterday does not happen today."""
    taking_turns = np.array([(i, 0, (i + 1) % 10, day) for day in range(70, 110) for i in range(day % 2, 10, 2)])
    brier = tkg_jax.backtest(copy(frame_of(GRAPH, taking_turns)), start=DAYS[72]).by_period()["brier"]
    assert brier.iloc[:3].mean() > 0.15 and brier.iloc[-5:].mean() < 0.02


def test_probabilities_know_the_weekday(trained):
    fact = dict(subject="e0", relation="r1", object="e5")
    monday, tuesday = (tkg_jax.forecast(trained, time=DAYS[day], **fact)["probability"][0] for day in (75, 76))
    assert monday > 0.4 and tuesday < 0.15


def test_seasonal_features_follow_their_formula():
    facts = np.array([(0, 0, 1 + (day % 365 > 330), day) for day in range(800)] + [(3, 0, 1, 340)])
    features = Seasons(GroupedHistory(facts), GRAPH.calendar).features(np.array([[0, 0, 2]]), 700, np.array([710]))
    days = np.arange(710 - 182)  # Half a year is left out. Day 710 is in December, as are the days 335 to 365.
    in_december, share = np.sum((days >= 335) & (days <= 365) & (days % 365 > 330)), 31 / len(days)
    expected = np.log(np.array([in_december + 1, 32, 33]) / (share * np.array([34, len(days), len(days) + 1]) + 1))
    np.testing.assert_allclose(features[0, -3:], expected)


def test_surprises_are_the_least_expected_events_and_the_missed_ones(copy, command):
    expected = tkg_jax.forecast(run := copy(), top=99).set_index(NAMES)["probability"]
    happened = [("e9", "r0", "e0"), ("e7", "r0", "e8"), ("e4", "r0", "e2"), ("new", "r0", "e1")]
    tkg_jax.observe(run, table(*((*triple, TRAINED) for triple in happened)))
    events = tkg_jax.surprises(run, top=2)
    missed = [triple for triple in expected.index if triple not in happened][:2]
    assert triples_of(events) == [happened[2], min(happened[:2], key=expected.get), *missed]
    assert events["happened"].tolist() == [True, True, False, False] and events.attrs["with_new_names"] == 1
    np.testing.assert_allclose(events["probability"][1:], expected[triples_of(events)[1:]], rtol=1e-4)
    assert "1 other event brought a new name" in command("surprises", run.path, "--relation", "r0")[1]
    assert "first date that it can score" in command("surprises", run.path, "--time", DAYS[3])[2]


def test_a_period_that_has_begun_is_forecast_for_the_events_that_it_has_not_had(copy, command):
    whole = tkg_jax.forecast(run := copy(), top=5)
    tkg_jax.observe(run, table((*triples_of(whole)[0], TRAINED)))
    rest = tkg_jax.forecast(run, time=DAYS[TRAINED], top=4)
    assert triples_of(rest) == triples_of(whole)[1:] and rest.attrs["so_far"] == 1
    sizes = np.bincount(GRAPH.facts[:, 3])[-28:]
    left = np.mean(1 - 1 / sizes[sizes > 1])
    np.testing.assert_allclose(rest["probability"], 1 - (1 - whole["probability"][1:]) ** left, rtol=1e-4)
    assert tkg_jax.forecast(run, time=DAYS[TRAINED], **whole.loc[0, NAMES])["probability"][0] == 1
    assert "has begun, with 1 fact so far" in command("forecast", run.path, "--time", DAYS[TRAINED])[1]


def test_the_run_keeps_what_the_fit_has_scored(copy, monkeypatch):
    scored, examples = [], EventCandidates.examples
    monkeypatch.setattr(EventCandidates, "examples", lambda self: scored.append(self.cutoff) or examples(self))

    def forecast(path):
        scored.clear()
        return tkg_jax.forecast(path)

    (cache := (path := copy().path) / "scored.npz").unlink(missing_ok=True)
    first = forecast(path)
    assert len(scored) == 28
    pd.testing.assert_frame_equal(forecast(path), first, rtol=1e-9)
    assert not scored
    cache.write_bytes(cache.read_bytes()[:999])
    assert forecast(path).equals(first) and len(scored) == 28
    tkg_jax.observe(path, LATER[LATER["time"] == DAYS[TRAINED]])
    forecast(path)
    assert scored == [69]
    tkg_jax.observe(path, table(("e3", "r0", "e1", 66)))
    forecast(path)
    assert scored == [67, 68, 69]


def test_a_forecast_keeps_to_a_relation_and_gives_its_reasons(trained, command):
    events = tkg_jax.forecast(trained, relation="r1", explain=True)
    assert set(events["relation"]) == {"r1"} and triples_of(events)[0] == ("e0", "r1", "e5")
    assert {fact["time"] for fact in events["evidence"][0]} == set(DAYS[5:TRAINED:7])
    shown = command("forecast", trained.path, "--relation", "r1", "--entity", "e5", "--explain")[1]
    assert "1. e0 | r1 | e5: 10 facts" in shown and f"{DAYS[68]}  e0 | r1 | e5" in shown


def test_an_explained_answer_says_what_its_probability_assumes(trained, command):
    ask, words = ("predict", trained.path, "--subject", "e2", "--relation", "r0", "--explain"), "it assumes some fact"
    assert f"{words} e2 | r0 | ? at {DAYS[TRAINED]}" in command(*ask)[1]
    assert words in json.loads(command(*ask, "--json")[1])[0]["condition"]


@pytest.mark.parametrize("model", ["tally", "cygnet"])
def test_answers_can_be_limited_to_candidates(trained, runs, command, tmp_path, model):
    run = trained if model == "tally" else runs(model)
    query = dict(subject=run.graph.entities[2], relation=run.graph.relations[0])
    everyone = tkg_jax.predict(run, **query, top=999)
    assert everyone["probability"].sum() == pytest.approx(1, abs=1e-5)
    wanted = everyone.iloc[[1, 4, -1]]
    (path := tmp_path / "names.txt").write_text("\n".join(wanted["entity"][:0:-1]) + "\n\n")
    flags = "--subject", query["subject"], "--relation", query["relation"], "--json", "--candidates", path
    answers = pd.DataFrame(json.loads(command("predict", run.path, *flags, "--candidate", wanted["entity"][1])[1]))
    assert answers["entity"].tolist() == wanted["entity"].tolist() and answers["rank"].tolist() == [1, 2, 3]
    np.testing.assert_allclose(answers["probability"], wanted["probability"], rtol=1e-5)
    for names, cause in (["nobody"], "Unknown entity 'nobody'"), ([], "empty"), ([query["subject"]], "the candidates"):
        with pytest.raises(TkgError, match=cause):
            tkg_jax.predict(run, **query, candidates=names)


def test_a_period_that_has_only_begun_is_not_read_as_a_quiet_one(copy, command):
    """Each of 50 facts holds for a while, and changes its state on 4% of the days. Day 110 has brought two so far."""
    rng = np.random.default_rng(0)
    holds = np.logical_xor.accumulate(np.vstack([rng.random(50) < 0.5, rng.random((40, 50)) < 0.04]))
    day, number = np.nonzero(holds)
    lasting = np.column_stack([number // 5, 1 + 0 * day, (number // 5 + number % 5 + 1) % 10, TRAINED + day])
    so_far = np.sum(day < 40) + 2
    run, to_come = (
        copy(frame_of(GRAPH, lasting[:so_far])),
        frame_of(GRAPH, lasting[so_far:][holds[39, number[so_far:]]]),
    )
    after = tkg_jax.forecast(run, top=len(to_come))
    assert after.attrs["time"] == DAYS[111] and after["probability"].mean() == pytest.approx(0.92, abs=0.1)
    np.testing.assert_allclose(tkg_jax.forecast(run, after[NAMES])["probability"], after["probability"], rtol=1e-4)
    assert tkg_jax.backtest(run, start=DAYS[108]).happened.index.tolist() == [108, 109]

    assert f"Observed through {DAYS[110]}.\n" == command("observe", run.path, "--through", DAYS[110])[1]
    assert tkg_jax.forecast(run.path, to_come[NAMES])["probability"].mean() < 0.5
    with pytest.raises(TkgError, match=f"Ask for {DAYS[111]} or later"):
        tkg_jax.forecast(run.path, time=DAYS[110])


def test_silence_is_evidence(copy):
    run = copy()
    assert tkg_jax.forecast(run)["probability"][0] > 0.7
    assert tkg_jax.observe(run, through=DAYS[169])["through"] == DAYS[169]
    events = tkg_jax.forecast(run.path)
    assert events.attrs["time"] == DAYS[170] and events["probability"][0] < 0.01
    assert tkg_jax.predict(run, subject="e1", relation="r0").attrs["time"] == DAYS[170]
    for silent in run, copy(table(("e1", "r0", "e2", 170))):
        record = tkg_jax.backtest(silent, start=DAYS[140], until=DAYS[169])
        assert len(record.happened) == 30 and record.figures()["mean_probability"] < 0.01


def test_a_long_silence_is_sampled_and_weighs_in_full(copy, monkeypatch):
    run = copy()
    tkg_jax.observe(run, through="2120-01-01", force=True)
    monkeypatch.setattr("tkg_jax.events.backtesting._EMPTY_PERIODS", 0)
    record, days = tkg_jax.backtest(run, top=2), run.graph.next_time - 60
    assert len(record.happened) == 10 + 20
    hits = record.events.query("listed_by_model")["happened"].sum()
    assert hits > 10 and record.figures()["precision"] == pytest.approx(hits / (2 * days))


def test_the_baseline_keeps_up_with_a_change(copy):
    """Every ten days, three other facts take over. The most frequent of all time are never among them."""
    shifts = np.array([(i, 1, (i + day // 10 - 6) % 10, day) for day in range(70, 120) for i in range(3)])
    record = tkg_jax.backtest(copy(frame_of(GRAPH, shifts)), start=DAYS[112], top=3)
    assert record.figures("frequency")["precision"] == 1


def test_a_share_has_at_least_the_binomial_interval(observed):
    record = tkg_jax.backtest(observed, start=DAYS[70], until=DAYS[75], subject="e1", relation="r0", object="e9")
    figures = record.figures()
    assert figures["reliability"][0]["events"] == 6
    for interval in figures["intervals"]["precision"], figures["reliability"][0]["interval"]:
        assert interval == pytest.approx([0, 1 - 0.025 ** (1 / 6)])


def test_new_weights_alone_outdate_what_the_run_has_scored(copy):
    rows = frame_of(GRAPH, GRAPH.facts[GRAPH.facts[:, 3] >= 50])
    tkg_jax.forecast(run := copy())
    tkg_jax.observe(run, rows.assign(n=1 + 30 * (np.arange(len(rows)) % 3)), replace=True, weight_column="n")
    with_the_file = tkg_jax.forecast(run.path)
    (run.path / "scored.npz").unlink()
    pd.testing.assert_frame_equal(with_the_file, tkg_jax.forecast(run.path), rtol=1e-6)


def test_a_mirrored_fact_is_one_event(tmp_path):
    rows = frame_of(GRAPH, GRAPH.facts[GRAPH.facts[:, 3] < 30])
    run = tkg_jax.train(rows, out=tmp_path, epochs=0, reading={"mirror": True}, progress=False)
    events, record = tkg_jax.forecast(run, top=6), tkg_jax.backtest(run, top=6)
    assert len({(frozenset([s, o]), r) for s, r, o in triples_of(events)}) == 6
    for facts in events[NAMES], events[NAMES].rename(columns={"subject": "object", "object": "subject"}):
        np.testing.assert_allclose(tkg_jax.forecast(run, facts)["probability"], events["probability"], rtol=1e-4)
    listed = [(frozenset([s, o]), r, time) for s, r, o, time in record.to_frame()[[*NAMES, "time"]].values]
    assert len(set(listed)) == len(listed) and record.happened.sum() == len(run.graph.test) / 2
    one, other = (tkg_jax.backtest(run, subject=s, relation="r0", object=o) for s, o in [("e8", "e9"), ("e9", "e8")])
    assert one.events.equals(other.events) and one.events["happened"].any()


def test_a_table_of_whole_facts_is_scored_in_one_call(trained, command, tmp_path):
    facts = table(("e9", "r0", "e0", 72), ("e0", "r1", "e5", 70), ("e9", "r0", "e0", 70))
    facts.to_csv(path := tmp_path / "facts.csv", index=False)
    scored = pd.DataFrame(json.loads(command("forecast", trained.path, "--queries", path, "--json")[1]))
    one_by_one = [tkg_jax.forecast(trained, **fact)["probability"][0] for fact in facts.to_dict("records")]
    assert scored[facts.columns].values.tolist() == facts.values.tolist()
    np.testing.assert_allclose(scored["probability"], one_by_one, rtol=1e-4)
    assert "query 1, e0 | r1 | e5" in command("forecast", trained.path, "--queries", path, "--explain")[1]
    assert "tkg-jax forecast" in command("predict", trained.path, "--queries", path)[2]
    for wrong, cause in (facts.replace("e5", ""), "is not whole"), (facts.replace(DAYS[70], DAYS[9]), "not after"):
        with pytest.raises(TkgError, match=f"row 1: .*{cause}"):
            tkg_jax.forecast(trained, wrong)


def test_an_interval_that_ends_with_the_history_is_not_expected_to_go_on(tmp_path):
    jobs = [
        (f"p{n}", "works at", f"f{k}", 2000 + 5 * k, 2004 + 5 * k if k < 2 else "") for n in range(8) for k in range(3)
    ]
    rows = pd.DataFrame([*jobs, ("z", "works at", "f0", 2010, 2020)], columns=[*NAMES, "start", "end"])
    run = tkg_jax.train(rows, out=tmp_path, epochs=0, progress=False)
    tkg_jax.observe(run, rows[2:3].assign(end=2020))
    probability = tkg_jax.forecast(run.path, top=99).set_index(["subject", "object"])["probability"]
    assert probability["p1", "f2"] > 0.9 and probability["p0", "f2"] == probability["z", "f0"] == pytest.approx(
        0.5 / 17
    )
