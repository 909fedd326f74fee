"""Which answers a query may get: kinds, the query's own entity, and times that the weights have seen."""

import json
import shutil

import pandas as pd
import pytest

import tkg_jax
from tkg_jax import TkgError, plots

ASK = dict(subject="Elm Bay", relation="visits")
DAYS = pd.date_range("2024-01-01", periods=20).strftime("%Y-%m-%d")


def recurrency_on(rows, out, **reading):
    events = pd.DataFrame(rows, columns=["subject", "relation", "object", "time"])
    return tkg_jax.train(events, "recurrency", out=out, reading=reading, progress=False)


def test_an_entity_answers_itself_only_once_its_relation_has_had_such_a_fact(tmp_path, command):
    ends = [(("Hub", f"Guest {n}", day), (f"Guest {n}", "Hub", day)) for n, day in enumerate(DAYS)]
    run = recurrency_on([(s, "rates", o, day) for pair in ends for s, o, day in pair], tmp_path)
    status, out, _ = command("predict", tmp_path, "--subject", "Hub", "--top", 99, "--json")
    assert status == 0 and {answer["entity"] for answer in json.loads(out)} == {f"Guest {n}" for n in range(20)}

    loop = dict(subject=["Guest 0"], relation="rates", object="Guest 0", time="2024-01-21")
    tkg_jax.observe(run, pd.DataFrame(loop))
    queries = pd.DataFrame({"subject": "Hub", "object": "?", "time": ["2024-01-21", "2024-01-22"]})
    answers = tkg_jax.predict(run, queries, top=99)
    assert answers.loc[answers["entity"] == "Hub", "time"].tolist() == ["2024-01-22"]


def test_answers_are_of_the_kinds_that_the_relation_has_had(tmp_path, command):
    rows = [(n % 3, "rates", n % 4, day) for n, day in enumerate(DAYS)]
    run = recurrency_on(rows, tmp_path, subject_kind="user", object_kind="item")
    items, users = {f"item:{n}" for n in range(4)}, {f"user:{n}" for n in range(3)}
    answers = tkg_jax.predict(run, subject=1, explain=True)
    assert set(answers["entity"]) == items and answers["evidence"][0][0]["subject"] == "user:1"
    assert set(tkg_jax.predict(run, object="item:1")["entity"]) == users
    shown = command("predict", tmp_path, "--subject", 1, "--subject-kind", "user", "--json")[1]
    assert [answer["entity"] for answer in json.loads(shown)] == answers["entity"].tolist()
    with pytest.raises(TkgError, match=r"no answer.*kinds"):
        tkg_jax.predict(run, subject=1, subject_kind="item")
    with pytest.raises(TkgError, match=r"Several kinds.*Write (user:1 or item:1|item:1 or user:1)"):
        plots.entity_path(run, 1)


@pytest.mark.parametrize(
    ("model", "query", "fitted_on"),
    [
        ("echo", ASK, "train"),
        ("recurrency", ASK, "valid"),
        ("cygnet", dict(subject="Elm Bay", object="Fern Bay"), "train"),
    ],
)
def test_a_time_that_the_weights_have_seen_is_refused(runs, model, query, fitted_on):
    run = runs(model)
    last = run.graph.split(fitted_on)[:, 3].max()
    with pytest.raises(TkgError, match=f"up to {DAYS[last]}.*Ask for {DAYS[last + 1]} or later, or add --in-sample"):
        tkg_jax.predict(run, **query, time=DAYS[last])
    assert "in_sample" not in tkg_jax.predict(run, **query, time=DAYS[last + 1])


def test_resuming_after_observe_moves_that_time_and_observing_alone_does_not(runs, tmp_path):
    path = shutil.copytree(runs("recurrency").path, tmp_path / "run")
    news = pd.DataFrame(ASK | {"object": "Fern Bay", "time": pd.date_range("2024-01-21", periods=200)})
    tkg_jax.observe(path, news)
    assert len(tkg_jax.predict(path, **ASK, time="2024-01-21")) == 10
    tkg_jax.train(None, out=path, resume=True, progress=False)
    with pytest.raises(TkgError, match="--in-sample"):
        tkg_jax.predict(path, **ASK, time="2024-01-21")


def test_in_sample_answers_are_labelled_in_every_output(runs, command, tmp_path):
    pd.DataFrame(ASK | {"object": "?", "time": [DAYS[9], DAYS[-1]]}).to_csv(queries := tmp_path / "q.csv", index=False)
    run = runs("recurrency")
    ask = "predict", run.path, "--queries", queries, "--top", 1
    status, _, refusal = command(*ask)
    assert status == 2 and "q.csv, line 2" in refusal
    assert "in-sample answers are no forecasts" in command(*ask, "--in-sample")[1]
    assert [answer["in_sample"] for answer in json.loads(command(*ask, "--in-sample", "--json")[1])] == [True, False]
    for name, read in ("a.csv", pd.read_csv), ("a.parquet", pd.read_parquet):
        assert "in-sample" in command(*ask, "--in-sample", "--out", tmp_path / name)[1]
        assert read(tmp_path / name)["in_sample"].tolist() == [True, False]

    fact = ASK | {"object": "Fern Bay", "time": DAYS[9]}
    with pytest.raises(TkgError, match="--in-sample"):
        plots.evidence_timeline(run, **fact)
    assert "in-sample answer for 2024-01-10" in plots.evidence_timeline(run, **fact, in_sample=True).get_suptitle()
