import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tkg_jax
from tests.helpers import frame_of, full_disk
from tkg_jax.cli.output import write_table

AWKWARD = "=SUM(A1) [bold]$x^$ \x1b[2J"


@pytest.fixture(scope="module")
def awkward(runs):
    graph = runs("recurrency").graph
    return replace(graph, entities=[AWKWARD if name == "Elm Bay" else name for name in graph.entities])


@pytest.fixture(scope="module")
def run(awkward, tmp_path_factory):
    return tkg_jax.train(awkward, "recurrency", out=tmp_path_factory.mktemp("run"), tensorboard=True)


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
    in_csv = r"'=SUM(A1) [bold]$x^$ \x1b[2J"
    for name, read, expected in ("a.csv", pd.read_csv, in_csv), ("a.parquet", pd.read_parquet, AWKWARD):
        assert command(*query, "--out", tmp_path / name)[0] == 0
        assert expected in set(read(tmp_path / name)["entity"])
        assert "already exists" in command(*query, "--out", tmp_path / name)[2]


def test_a_csv_has_no_control_character_and_keeps_negative_numbers_and_years(tmp_path):
    evidence = [{"subject": "é\x9b\u202e\n"}]
    cells = {"entity": ["-5", "-5+cmd", "\t=1"], "time": ["-370", "-370-01-01", "-40/1900"], "evidence": [evidence] * 3}
    write_table(pd.DataFrame(cells), path := tmp_path / "a.csv")
    assert path.read_text("utf-8").replace("\n", "").isprintable()
    read = pd.read_csv(path, dtype=str)
    assert read["entity"].tolist() == ["-5", "'-5+cmd", r"\t=1"] and read["time"].tolist() == cells["time"]
    assert json.loads(read["evidence"][0]) == evidence


def test_embeddings_are_exported_by_name(command, runs, tmp_path):
    expected = tkg_jax.embeddings(runs("distmult"))
    for name, read in ("e.csv", pd.read_csv), ("e.parquet", pd.read_parquet):
        assert command("export", runs("distmult").path, "--out", tmp_path / name)[0] == 0
        np.testing.assert_allclose(read(tmp_path / name).set_index("name").loc[expected.index], expected, rtol=1e-6)


def test_the_evidence_for_a_table_of_queries_names_a_predicted_time(command, runs, tmp_path):
    (path := tmp_path / "q.csv").write_text("subject,relation,object,time\nFern Bay,visits,Elm Bay,?\n")
    query = "predict", runs("tcomplex").path, "--queries", path, "--top", 1
    (answer,) = json.loads(command(*query, "--json")[1])
    assert f"query 0, 1. visits, {answer['time']}:" in command(*query, "--explain")[1]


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
        [
            "evidence",
            "--subject",
            AWKWARD,
            "--relation",
            "visits",
            "--object",
            "Fern Bay",
            "--time",
            "2024-01-09",
            "--in-sample",
        ],
        ["path", "--entity", "Elm Bay"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_pictures_are_written(command, run, runs, tmp_path, arguments):
    path = (runs("echo") if arguments[0] == "path" else run).path
    assert command("plot", arguments[0], path, *arguments[1:], "--out", tmp_path / "p.png")[0] == 0
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "arguments", ["export e.csv", "export e.parquet", "plot learning e.png", "plot activity e.pdf"]
)
def test_a_full_disk_leaves_no_file_in_the_way(command, runs, tmp_path, arguments):
    *words, name = arguments.split()
    arguments = *words, runs("distmult").path, "--out", tmp_path / name
    assert command(*arguments)[0] == 0
    (tmp_path / name).unlink()
    with full_disk(500):
        status, _, errors = command(*arguments)
    assert (status, errors.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])
    assert f"{name}'" in errors and "free space" in errors


def test_tensorboard_reads_the_log(run):
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [event.step for event in events.Tensors("valid/mrr")] == [1]


def test_one_of_a_thing_is_singular(command, tmp_path):
    (path := tmp_path / "talks.csv").write_text(
        "subject,relation,object,time\n" + "".join(f"a,r,b,{t}\n" for t in range(9))
    )
    assert "2 entities, 1 relation, 9 facts" in command("inspect", path)[1]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Users and items share their numbers."""
    rows = pd.DataFrame({"subject": np.arange(60) % 4, "relation": "buys", "object": np.arange(60) % 3})
    reading = {"subject_kind": "user", "object_kind": "item"}
    return tkg_jax.train(
        rows.assign(time=np.arange(60) // 3), "recurrency", out=tmp_path_factory.mktemp("shop"), reading=reading
    )


def test_a_bare_candidate_is_of_the_kind_that_is_asked_for(command, shop):
    for given, kind in ("--object", "user"), ("--subject", "item"):
        status, out, _ = command("predict", shop.path, given, 1, "--candidate", 2, "--json")
        assert status == 0 and [answer["entity"] for answer in json.loads(out)] == [f"{kind}:2"]


def test_named_ranks_show_the_kinds(command, shop, tmp_path):
    assert command("evaluate", shop.path, "--ranks", tmp_path / "ranks.csv", "--names")[0] == 0
    ranks = pd.read_csv(tmp_path / "ranks.csv", dtype=str)
    assert set(ranks["object"]) == {"item:0", "item:1", "item:2"} and ranks["top"].str.contains(":").all()


def test_the_facts_of_a_run_are_written_as_arrays_or_by_name(command, shop, tmp_path):
    path = shutil.copytree(shop.path, tmp_path / "run")
    tkg_jax.observe(path, pd.DataFrame({"subject": [9, 9], "relation": "buys", "object": 1, "time": 20}))
    for name in "facts.npz", "facts.csv":
        assert command("facts", path, "--out", tmp_path / name)[0] == 0
    with np.load(tmp_path / "facts.npz") as arrays:
        assert arrays["train"].tolist() == shop.graph.train.tolist() and len(arrays["observed"]) == 1
    table = pd.read_csv(tmp_path / "facts.csv")
    assert len(table) == 61 and table.iloc[-1].tolist() == ["user:9", "buys", "item:1", 20, 2, "observed"]
