import json

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tkg_jax
from tests.helpers import frame_of
from tkg_jax import plots

AWKWARD = "=SUM(A1) [bold]$x^$ \x1b[2J"


@pytest.fixture(scope="module")
def run(graph, tmp_path_factory):
    events = frame_of(graph).replace("Elm Bay", AWKWARD)
    return tkg_jax.train(events, out=tmp_path_factory.mktemp("run"), dim=8, epochs=1, tensorboard=True)


def test_two_commands_then_observe(command, graph, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    events = frame_of(graph).rename(columns={"time": "on"})
    events[events["on"] < "2024-01-19"].to_csv("old.csv", index=False)
    events.to_csv("all.csv", sep=";", index=False)
    assert command("train", "old.csv", "--out", "run", "--model", "recurrency", "--time-column", "on")[0] == 0
    status, out, _ = command("predict", "run", "--subject", "Elm Bay", "--relation", "visits", "--explain", "--json")
    assert status == 0 and {"rank", "entity", "score", "evidence"} <= set(json.loads(out)[0])
    assert json.loads(command("observe", "run", "all.csv", "--json")[1])["new_facts"] == sum(
        events["on"] >= "2024-01-19"
    )
    assert "0 facts added" in command("observe", "run", "all.csv")[1]


def test_names_stay_text(command, run, tmp_path):
    query = "predict", run.path, "--subject", "Fern Bay", "--relation", "visits", "--top", 60, "--explain"
    shown = command(*query)[1]
    assert "=SUM(A1) [bold]$x^$ \\x1b[2J" in shown and "\x1b" not in shown
    assert AWKWARD in [answer["entity"] for answer in json.loads(command(*query, "--json")[1])]
    for arguments, column in (query, "entity"), (("export", run.path), "name"):
        for suffix, read, expected in (".csv", pd.read_csv, f"'{AWKWARD}"), (".parquet", pd.read_parquet, AWKWARD):
            path = tmp_path / f"{column}{suffix}"
            assert command(*arguments, "--out", path)[0] == 0
            assert expected in set(read(path)[column])
            assert "already exists" in command(*arguments, "--out", path)[2]


def test_a_file_of_queries(command, run, tmp_path):
    (path := tmp_path / "q.csv").write_text("Subject;Relation;Object\nFern Bay;visits;\n\n?;visits;Fern Bay\n")
    answers = json.loads(command("predict", run.path, "--queries", path, "--top", 1, "--json")[1])
    assert [(a["subject"], a["object"], a["time"]) for a in answers] == [
        ("Fern Bay", None, "2024-01-21"),
        (None, "Fern Bay", "2024-01-21"),
    ]
    assert "query 1, 1." in command("predict", run.path, "--queries", path, "--explain")[1]
    path.write_text(path.read_text() + "Fern Bey;visits;\n")
    assert "q.csv, line 5: Unknown entity" in command("predict", run.path, "--queries", path)[2]


@pytest.mark.parametrize(
    "arguments",
    [
        ["learning"],
        ["activity"],
        ["evidence", "--subject", AWKWARD, "--relation", "visits", "--object", "Fern Bay"],
        ["path", "--entity", AWKWARD],
    ],
    ids=lambda arguments: arguments[0],
)
def test_pictures_are_written(command, run, tmp_path, arguments):
    assert command("plot", arguments[0], run.path, *arguments[1:], "--out", tmp_path / "p.png")[0] == 0
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_pictures_show_the_runs_data(run):
    assert plots.learning_curves(run).axes[0].lines[0].get_ydata().tolist() == [entry["loss"] for entry in run.log]
    assert sum(bar.get_height() for bar in plots.activity(run).axes[0].patches) == len(run.graph.facts)
    answer = (
        tkg_jax.predict(run, subject="Fern Bay", relation="visits", top=60, explain=True)
        .nlargest(1, "evidence_count")
        .iloc[0]
    )
    timeline = plots.evidence_timeline(run, subject="Fern Bay", relation="visits", object=answer["entity"])
    assert sum(len(row.get_offsets()) for row in timeline.axes[0].collections) == answer["evidence_count"] > 0


def test_tensorboard_reads_the_log(run):
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [event.step for event in events.Tensors("valid/mrr")] == [1]
