import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import tkg_jax
from tests.helpers import frame_of, graph_of, named_facts, random_facts
from tkg_jax import TkgError, TkgWarning
from tkg_jax.data import IntervalCalendar
from tkg_jax.evaluation import Queries

FORECASTERS = ["echo", "cygnet", "recurrency"]
ASK = dict(subject="Elm Bay", relation="visits")


def scores_of(run, side, name, relation, step):
    ids = np.array([run.graph.entities.index(name)]), np.array([run.graph.relations.index(relation)])
    return pd.Series(np.array(run.score(Queries(side, *ids, step, min(step, 20)))[0]), run.graph.entities)


@pytest.mark.parametrize(("given", "side"), [("subject", "object"), ("object", "subject")])
@pytest.mark.parametrize("model", [*FORECASTERS, "tcomplex", "distmult"])
def test_answers_are_the_best_scores(runs, model, given, side):
    run = runs(model)
    answers = tkg_jax.predict(run, **{given: " Elm Bay"}, relation="visits", time="20 Jan 2024", top=5)
    scores = scores_of(run, side, "Elm Bay", "visits", 19).drop("Elm Bay").astype(float)
    if "probability" in answers:
        scores -= np.log(np.exp(scores).sum())
    assert answers["rank"].tolist() == [1, 2, 3, 4, 5]
    np.testing.assert_allclose(answers["score"], scores.nlargest(5), rtol=1e-4, atol=1e-7)
    np.testing.assert_allclose(answers["score"], scores[answers["entity"]], rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("model", FORECASTERS)
def test_forecasts_reach_any_later_date(runs, model):
    run = runs(model)
    assert tkg_jax.predict(run, **ASK).equals(tkg_jax.predict(run, **ASK, time="2024-01-21"))
    answers = tkg_jax.predict(run, **ASK, time=pd.Timestamp("2031-06-01"), top=1000)
    assert set(answers["entity"]) == set(run.graph.entities) - {"Elm Bay"}
    assert model == "recurrency" or answers["probability"].sum() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("model", FORECASTERS)
def test_evidence_is_exactly_the_earlier_facts(runs, graph, model):
    facts = frame_of(graph).query("time < '2024-01-20'")
    answers = tkg_jax.predict(runs(model), object="Elm Bay", relation="visits", time="2024-01-20", top=60, explain=True)
    assert answers["evidence_count"].any()
    for answer in answers.itertuples():
        forward = (facts["subject"] == answer.entity) & (facts["object"] == "Elm Bay")
        backward = (facts["object"] == answer.entity) & (facts["subject"] == "Elm Bay")
        expected = facts[(forward | backward) if model == "echo" else forward & (facts["relation"] == "visits")]
        assert sorted(tuple(fact.values()) for fact in answer.evidence) == sorted(expected.itertuples(index=False))
        assert 0 <= answer.copy <= 1 and answer.copy + answer.generation == pytest.approx(1)
        assert answer.evidence or answer.copy < 1e-6


def test_echos_paths_are_named_and_lead_from_the_query_to_its_answer(runs, command):
    run = runs("echo")
    queries = pd.DataFrame({"subject": ["Elm Bay", "?"], "relation": "visits", "object": ["?", "Fern Bay"]})
    answers, known = tkg_jax.predict(run, queries, explain=True).explode("paths"), named_facts(run.graph)
    answers = answers[answers["paths"].str.len() == 2]
    assert set(answers["query"]) == {0, 1}
    for answer in answers.itertuples():
        first, last = ({fact["subject"], fact["object"]} for fact in answer.paths)
        assert ("Elm Bay", "Fern Bay")[answer.query] in first and answer.entity in last and first & last
        assert {tuple(fact.values()) for fact in answer.paths} <= known
    shown = command("predict", run.path, "--subject", "Elm Bay", "--relation", "visits", "--explain")[1]
    first = "{time}  {subject} | {relation} | {object}".format(**answers["paths"].iloc[0][0])
    assert f"by way of a partner:\n        {first}" in shown


def test_cygnets_copied_probabilities_sum_to_alpha(runs):
    run = runs("cygnet")
    answers = tkg_jax.predict(run, **ASK, top=60, explain=True)
    probabilities = np.exp(scores_of(run, "object", "Elm Bay", "visits", 20)[answers["entity"]])
    assert answers["copy"] @ probabilities.to_numpy() == pytest.approx(run.settings.alpha, abs=1e-4)


def test_a_completion_model_says_that_it_has_no_evidence(runs):
    with pytest.warns(TkgWarning, match="no evidence"):
        answers = tkg_jax.predict(runs("distmult"), **ASK, top=2, explain=True)
    assert answers["evidence"].tolist() == [[], []]


def test_when_is_the_mean_of_both_directions(runs):
    run = runs("tcomplex")
    answers = tkg_jax.predict(run, **ASK, object="Fern Bay", top=99).set_index("time")["score"]
    assert answers.is_monotonic_decreasing and len(answers) == 20
    forward, backward = (
        scores_of(run, "object", "Elm Bay", "visits", 4),
        scores_of(run, "subject", "Fern Bay", "visits", 4),
    )
    assert answers["2024-01-05"] == pytest.approx((forward["Fern Bay"] + backward["Elm Bay"]) / 2, rel=1e-3)


def test_relations(runs):
    answers = tkg_jax.predict(runs("cygnet"), subject="Elm Bay", object="Fern Bay")
    assert sorted(answers["relation"]) == sorted(runs("cygnet").graph.relations)


@pytest.mark.parametrize("model", ["recurrency", "tcomplex"])
def test_a_table_gives_what_its_rows_give_alone(runs, graph, model):
    queries = frame_of(graph).sample(12, random_state=0).iloc[[*range(12), 0]].reset_index(drop=True)
    parts = ["object", "subject"] + ["time"] * (model == "tcomplex")
    for row in queries.index:
        queries.loc[row, parts[row % len(parts)]] = [None, "?"][row % 2]
    together = tkg_jax.predict(runs(model), queries, top=3, in_sample=True)
    assert together["query"].tolist() == np.repeat(queries.index, 3).tolist()
    for row, query in queries.iterrows():
        alone = tkg_jax.predict(runs(model), **query, top=3, in_sample=True)
        found = together[together["query"] == row]
        assert found[alone.columns[1]].tolist() == alone.iloc[:, 1].tolist()
        np.testing.assert_allclose(found["score"], alone["score"], rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(
    ("model", "query", "message"),
    [
        ("recurrency", ASK | {"subject": "elm bey"}, "Unknown entity 'elm bey'. Did you mean Elm Bay"),
        ("recurrency", ASK | {"relation": "visit"}, "Unknown relation 'visit'. Did you mean visits"),
        ("recurrency", {"subject": "Elm Bay"}, "needs a relation"),
        ("recurrency", ASK | {"object": "Fern Bay"}, "cannot say when"),
        ("recurrency", ASK | {"object": "Fern Bay", "time": "2024-01-05"}, "asks for nothing"),
        ("recurrency", {"subject": "Elm Bay", "object": "Fern Bay"}, "does not predict relations"),
        ("recurrency", ASK | {"time": "2024-02-30"}, "no possible date"),
        ("recurrency", ASK | {"time": "03/04/2024"}, "day or its month"),
        ("recurrency", ASK | {"time": "2023-12-31"}, "before the data"),
        ("recurrency", ASK | {"time": 2025}, "whole year"),
        ("recurrency", ASK | {"top": 0}, "--top"),
        ("recurrency", {"queries": pd.DataFrame([ASK, ASK | {"subject": "X"}])}, "row 1: Unknown entity 'X'"),
        ("distmult", ASK | {"object": "Fern Bay"}, "ignores time"),
        ("tcomplex", ASK, "at a time"),
        ("tcomplex", ASK | {"time": "2024-01-21"}, "never saw 2024-01-21.*forecaster"),
    ],
)
def test_refusals(runs, model, query, message):
    with pytest.raises(TkgError, match=message):
        tkg_jax.predict(runs(model), **query)


@pytest.mark.filterwarnings("ignore:.*may mark a missing value")
def test_a_question_mark_that_is_a_name(graph, tmp_path):
    events = frame_of(graph).replace("Fern Bay", "?")
    run = tkg_jax.train(events, "recurrency", out=tmp_path, reading={"as_name": "?"}, progress=False)
    rows = [("Elm Bay", "?"), ("Elm Bay", ""), ("?", "Elm Bay"), ("", "Elm Bay"), ("?", "")]
    queries = pd.DataFrame(rows, columns=["subject", "object"]).assign(relation="visits", time="2024-01-20")
    asked = tkg_jax.predict(run, queries, top=1)[["subject", "object"]].fillna("")
    assert list(asked.itertuples(index=False)) == [rows[1], rows[1], rows[3], rows[3], rows[4]]
    with pytest.raises(TkgError, match="also a name"):
        tkg_jax.predict(run, subject="?", relation="visits", object="?")


@pytest.mark.parametrize("pattern", ["%d%m%Y", "%y%m%d"])
def test_a_time_is_read_as_the_data_writes_it_or_as_the_run_prints_it(runs, tmp_path, pattern):
    events = frame_of(runs("recurrency").graph)
    events["time"] = pd.to_datetime(events["time"]).dt.strftime(pattern)
    run = tkg_jax.train(events, "recurrency", out=tmp_path, reading={"date_format": pattern}, progress=False)
    for time in pd.Timestamp("2024-02-03").strftime(pattern), "2024-02-03":
        assert tkg_jax.predict(run, **ASK, time=time).attrs["time"] == "2024-02-03"


def test_a_moved_run_needs_no_source(graph, tmp_path):
    frame_of(graph).to_csv(source := tmp_path / "events.csv")
    before = tkg_jax.predict(tkg_jax.train(source, "recurrency", out=tmp_path / "run"), **ASK, explain=True)
    source.unlink()
    assert tkg_jax.predict(shutil.move(tmp_path / "run", tmp_path / "moved"), **ASK, explain=True).equals(before)


def test_a_benchmark_of_intervals_is_asked_by_year(tmp_path):
    ends = ((0, 0), (0, 1), (1, -1)) * 4
    calendar = IntervalCalendar(tuple((str(n), str(n)) for n in range(12)), ((-40, 1900), (1901, 1950)), ends)
    run = tkg_jax.train(
        replace(graph_of(random_facts(0)), calendar=calendar), "tcomplex", out=tmp_path, dim=4, epochs=1
    )
    early, late, later = (tkg_jax.predict(run, subject="e0", relation="r0", time=t) for t in (-3, 1901, "1950-06-01"))
    assert late.equals(later) and not late.equals(early)
    assert set(tkg_jax.predict(run, subject="e0", relation="r0", object="e1")["time"]) == {"-40/1900", "1901/1950"}
    with pytest.raises(TkgError, match="outside the years"):
        tkg_jax.predict(run, subject="e0", relation="r0", time=1951)


def test_embeddings_carry_their_names(runs):
    run = runs("distmult")
    weights = run.params["critic"]["params"]
    for kind, table in ("entities", "entity"), ("relations", "relation"):
        vectors, names = tkg_jax.embeddings(run, kind), getattr(run.graph, kind)
        np.testing.assert_array_equal(vectors.loc[list(names)], weights[table][: len(names)])
    assert not tkg_jax.embeddings(runs("echo"), time="2024-01-03").equals(tkg_jax.embeddings(runs("echo")))
    with pytest.raises(TkgError, match="no embeddings"):
        tkg_jax.embeddings(runs("recurrency"))
