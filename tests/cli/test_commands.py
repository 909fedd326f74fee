import json
import subprocess
import sys

import pandas as pd
import pytest

from tests.helpers import write_folder


@pytest.fixture
def data(graph, tmp_path):
    return write_folder(tmp_path / "data", graph)


def test_inspect(command, graph, data):
    status, out, _ = command("inspect", data, "--json")
    summary = json.loads(out)
    assert (status, summary["first"], summary["last"]) == (0, "2024-01-01", "2024-01-20")
    assert summary["rows"] == {"read": len(graph.facts), "kept": len(graph.facts), "dropped": {}}
    assert "a set for forecasting" in command("inspect", data)[1]


def test_train_then_evaluate(command, graph, data, tmp_path):
    run, ranks = tmp_path / "run", tmp_path / "ranks.csv"
    assert command("train", data, "--model", "recurrency", "--out", run, "--seed", 3, "--set", "patience=7")[0] == 0
    settings = json.loads((run / "manifest.json").read_text())["settings"]
    assert (settings["seed"], settings["patience"]) == (3, 7)
    assert {"epoch", "loss", "train_seconds", "devices", "valid"} <= set(json.loads((run / "log.jsonl").read_text()))

    status, out, _ = command(
        "evaluate", run, "--json", "--filter", "static", "--history", "train-only", "--ranks", ranks
    )
    result = json.loads(out)
    assert result["protocol"] == {"split": "test", "filter": "static", "history": "train-only", "ties": "mean"}
    assert (status, result["queries"], set(result["by_side"])) == (0, 2 * len(graph.test), {"object", "subject"})
    assert (1 / pd.read_csv(ranks)["rank"]).mean() == pytest.approx(result["mrr"])
    assert "already exists" in command("evaluate", run, "--ranks", ranks)[2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("inspect nowhere", "no file or folder nowhere"),
        ("inspect data/train.txt", "--no-header"),
        ("inspect data --period week", "--period is for tables"),
        ("train --out run", "No data"),
        ("train data --out run --hosts 2", "--coordinator"),
        ("train data --out run --precision half", "bfloat16"),
        ("train data", "--out"),
        ("train data --out run --epochs many", "--epochs"),
        ("train data --model cygnet --out run --epochs 0", "epochs must be"),
        ("train data --out run --model cygnet --alpha 2", "alpha must be a number from 0 to 1"),
        ("train data --out run --model cygnet --alpha nan", "alpha must be"),
        ("train data --out run --model cygent", "Did you mean cygnet"),
        ("train data --out run --set patience", "NAME=VALUE"),
        ("train data --out run --set self=1", "Unknown setting 'self'"),
        ("train data --out run --model distmult --set self=1", "Unknown setting 'self'"),
        ("train data --out data", "already exists"),
        ("train data --out data/train.txt/run --model cygnet", "Not a directory"),
        ("evaluate data", "no run in data"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(command, data, monkeypatch, arguments, cause):
    monkeypatch.chdir(data.parent)
    status, out, err = command(*arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_help_and_the_commands_on_data_do_not_load_jax(data, tmp_path):
    for arguments in ["train", "--help"], ["inspect", data], ["facts", data, "--out", tmp_path / "facts.csv"]:
        result = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "tkg_jax", *arguments], capture_output=True, text=True
        )
        assert result.returncode == 0
        assert " typer\n" in result.stderr
        assert " jax\n" not in result.stderr
