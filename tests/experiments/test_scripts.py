"""Every script, on a tiny graph. They share one folder of runs, as they do in use."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from report import Report

import tkg_jax
from tests.helpers import frame_of, graph_of, random_facts, write_folder
from tkg_jax.data import FeatureTable
from tkg_jax.models import SCORING_MODELS, EchoSettings

FOLDER = Path(__file__).parents[2] / "experiments"
CRITIC = "--models ttranse"
PAIR = f"{CRITIC} --seeds 1 --trials 1"
SMALLEST = {
    "completion_models": "--models distmult",
    "cygnet_figure5": "--alphas 0.5",
    "cygnet_table2": "",
    "cygnet_table3": "",
    "cygnet_table4": "",
    "cygnet_table5": "",
    "echo_ablation": "--variants one-hop",
    "events": "--models cygnet",
    "forecasters": "--models cygnet --seeds 2",
    "leak_check": "--models cygnet",
    "name_features": "--sentence-model lengths",
    "online": "--models cygnet --rates 0.001",
    "sequence_models": "--models cygnet",
    "wgan_figure4": f"{CRITIC} --dims 4",
    "wgan_figure5": f"{CRITIC} --entities e0 e1",
    "wgan_generators": f"{CRITIC} --pools 4 --rates 0.01",
    "wgan_own_model": "--seeds 1 --arms generator",
    "wgan_table2": PAIR,
    "wgan_table3": PAIR,
    "wgan_table4": CRITIC,
    "wgan_table5": CRITIC,
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("experiments") / "tiny", graph_of(random_facts(0)))


@pytest.fixture
def report_of(data, monkeypatch):
    def lengths(names, model):
        return FeatureTable(tuple(names), np.array([[len(name), 1] for name in names]))

    monkeypatch.setattr(tkg_jax.data, "sentence_vectors", lengths)
    for name in "described", "seasonal":  # So that a script's registration ends with the test.
        monkeypatch.setitem(SCORING_MODELS, name, None)
        del SCORING_MODELS[name]

    def run(script, *more_data, runs=data.parent):
        path, budget = str(FOLDER / f"{script}.py"), ["--epochs", "1", "--changes", '{"dim": 4}', "--runs", str(runs)]
        monkeypatch.setattr(sys, "argv", [path, "--data", *more_data, str(data), *budget, *SMALLEST[script].split()])
        run.names = runpy.run_path(path, run_name="__main__")
        return (runs / f"{script}.md").read_text("utf-8")

    return run


def test_no_script_is_left_out():
    scripts = {path.stem for path in FOLDER.glob("*.py") if "Experiment(" in path.read_text("utf-8")}
    assert scripts == {*SMALLEST, "streams", "tally_scores", "warm_start"}


@pytest.mark.filterwarnings("ignore::tkg_jax.TkgWarning")
@pytest.mark.parametrize("script", SMALLEST)
def test_a_script_writes_its_results_with_their_origin(script, report_of, data):
    results, runs = report_of(script).split("## Runs")
    figures = re.findall(r"!\[.*\]\((.*)\)", results)
    assert figures or "| --- |" in results
    assert all((data.parent / figure).read_bytes().startswith(b"\x89PNG") for figure in figures)
    assert "nan" not in results.split("Written at")[1]
    assert re.search(r'\| tiny-.* \| 0 \| 1 \| 1 \| commit \S+ .* cores, .*"dim": 4', runs)
    if script == "echo_ablation":  # One variant has run. The others must be settings that exist, and that differ.
        variants = report_of.names["VARIANTS"].values()
        assert len({EchoSettings(**variant) for variant in variants}) == len(variants)


def test_edgebank_learns_after_each_batch_of_200(tmp_path, monkeypatch):
    # Of the 300 test rows, all of one new pair, the first 200 tie with the other new destination, below a known one.
    rows = [(0, 1)] * 1699 + [(3, 2)] + [(0, 3)] * 300
    (path := tmp_path / "edges.csv").write_text("u,i,ts\n" + "".join(f"{u},{i},{t}\n" for t, (u, i) in enumerate(rows)))
    monkeypatch.setattr(
        sys, "argv", ["streams.py", "--data", str(path), "--studies", "edgebank", "--runs", str(tmp_path)]
    )
    runpy.run_path(str(FOLDER / "streams.py"), run_name="__main__")
    assert f"| {100 * (2 / 3 / 2.5 + 1 / 3 / 1.5):.2f} |" in (tmp_path / "streams.md").read_text("utf-8")


@pytest.fixture
def figures(monkeypatch):
    drawn = []
    monkeypatch.setattr(Report, "figure", lambda self, figure, name: drawn.append(figure))
    return drawn


@pytest.mark.filterwarnings("ignore::tkg_jax.TkgWarning")
def test_the_sweep_of_the_width_draws_the_scores_of_its_table(report_of, figures):
    mrr = re.search(r"^\| ttranse \| (\S+) \|$", report_of("wgan_figure4"), re.MULTILINE)[1]
    (line,) = figures[0].axes[0].lines
    assert (line.get_label(), line.get_xydata().tolist()) == ("ttranse", [[4, float(mrr)]])


def test_the_sweep_of_alpha_draws_the_scores_of_its_table(report_of, figures):
    rows = re.findall(r"^\| 0\.5 \| (.*?) \| (\S+) \|", report_of("cygnet_figure5"), re.MULTILINE)
    drawn = {line.get_label(): line.get_xydata().tolist() for line in figures[0].axes[0].lines}
    assert len(drawn) == 4
    assert drawn == {protocol: [[0.5, float(mrr)]] for protocol, mrr in rows}


def test_the_leak_check_tells_the_future_from_the_past(report_of):
    future, control = re.search(r"\| cygnet \| (\S+) \| (\S+) \|", report_of("leak_check")).groups()
    assert float(future) < 1e-5 < 1e-2 < float(control)


def test_data_that_cannot_be_had_is_marked_and_the_rest_is_written(report_of):
    report = report_of("cygnet_table3", "no/such/folder")
    assert re.search(r"\| every cell \| not run: .*no/such/folder", report)
    assert re.search(r"time-aware, single-step \| \d+\.\d\d \|", report)


def test_a_stopped_script_measures_only_the_cells_that_are_left(report_of, tmp_path, monkeypatch):
    evaluate, asked = tkg_jax.evaluate, []

    def stopping_once(run, **protocol):
        asked.append(protocol["history"])
        if len(asked) == 2:
            raise KeyboardInterrupt
        return evaluate(run, **protocol)

    monkeypatch.setattr(tkg_jax, "evaluate", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        report_of("cygnet_table3", runs=tmp_path)
    assert report_of("cygnet_table3", runs=tmp_path) == report_of("cygnet_table3", runs=tmp_path)
    assert asked == ["train-only", "multi-step", "multi-step", "single-step"]


@pytest.mark.filterwarnings("ignore::tkg_jax.TkgWarning")
def test_a_warm_start_stands_beside_a_cold_one(tmp_path, monkeypatch, capsys):
    data = write_folder(tmp_path / "year", graph_of(random_facts(0, count=600, times=48)))
    budget = "--epochs", "1", "--changes", '{"dim": 4}', "--runs", str(tmp_path)
    monkeypatch.setattr(sys, "argv", ["warm_start", "--data", str(data), "--models", "cygnet", *budget])
    runpy.run_path(str(FOLDER / "warm_start.py"), run_name="__main__")
    out = capsys.readouterr().out
    for start in "cold", "warm":
        mrr = tkg_jax.evaluate(next(tmp_path.glob(f"*-{start}-0"))).metrics["mrr"]
        assert re.search(rf"\| {start} start.* \| {100 * mrr:.2f} \|", out)


def test_tallys_scripts_score_ablate_and_pretrain(tmp_path, monkeypatch, capsys):
    graph = graph_of(random_facts(0, count=600))
    data = write_folder(tmp_path / "tiny", graph)
    frame_of(graph).to_csv(tmp_path / "enron.tsv", sep="\t", index=False)
    frame_of(graph, graph.train).to_csv(tmp_path / "pubmed.tsv", sep="\t", index=False)

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, "--runs", *map(str, (tmp_path, *arguments))])
        runpy.run_path(str(FOLDER / f"{script}.py"), run_name="__main__")
        return capsys.readouterr().out

    budget = "--epochs", 1, "--changes", '{"batch_size": 16, "steps_per_epoch": 2}'
    out = run(
        "tally_scores", "--data", data, *budget, "--studies", "scores", "ablation", "shuffled", "--without", "rules"
    )
    mrr = tkg_jax.evaluate(next(tmp_path.glob("tiny-tally-*seed=0*"))).metrics["mrr"]
    assert f"| {100 * mrr:.2f} |" in out and "| rules |" in out and "| 31.43 |" in out  # The mean of 1/1 to 1/9.

    future, control = re.search(
        r"\| tally \| (\S+) \| (\S+) \|", run("leak_check", "--data", data, "--models", "tally", *budget)
    ).groups()
    assert float(future) < 1e-5 < 1e-2 < float(control)

    sources = "--corpus", tmp_path, "--sources", "enron", "pubmed", "--steps", 2, "--batches", 1
    out = run("tally_pretraining", *sources, "--save", tmp_path / "weights.npz", "--leave-out", "enron")
    assert re.search(r"\| enron( \| \d+\.\d\d){3} \|", out)
    assert "params.mix.kernel" in np.load(tmp_path / "weights.npz")
