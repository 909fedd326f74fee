"""TGB's rules, on small files in its layout. `benchmarks/tgb_agreement.py` holds them to TGB's own code."""

import json
import os
import pickle

import numpy as np
import pandas as pd
import pytest

import tkg_jax
from tkg_jax import TkgError
from tkg_jax.data.pickles import read_arrays
from tkg_jax.data.tgb import read_tgb

EDGES = [(2000 + year, f"Q{9 - year}", f"Q{year % 3}", f"P{7 - year % 2}") for year in range(10)]


def write_set(folder, name, edges=EDGES, **dialect):
    frame = pd.DataFrame(edges, columns=["ts", "head", "tail", "relation_type"])
    frame.to_csv(folder / f"{name}_edgelist.csv", index=False, **dialect)
    (folder / f"{name}_static_edgelist.csv").write_text("head,tail,relation_type\n")
    return folder


@pytest.mark.parametrize("dialect", [{}, dict(encoding="utf-8-sig", lineterminator="\r\n\r\n", quoting=1)])
def test_ids_follow_first_appearance_and_the_split_follows_the_quantiles(tmp_path, dialect):
    graph = tkg_jax.load(write_set(tmp_path, "tkgl-smallpedia", **dialect), tgb=True)
    assert graph.entities[:4] == ("Q9", "Q0", "Q8", "Q1") and graph.relations == ("P7", "P6")
    assert graph.train[:2].tolist() == [[0, 0, 1, 0], [2, 1, 3, 1]]
    # With inverses the 0.85 quantile is 2008, and without them 2007.65.
    assert [[graph.calendar.label(time) for time in split[:, 3]] for split in (graph.valid, graph.test)] == [
        [2007, 2008],
        [2009],
    ]
    assert len(tkg_jax.load(write_set(tmp_path, "thgl-forum") / "thgl-forum_edgelist.csv", tgb=True).test) == 2


def test_local_midnights_become_days_and_numbered_relations_keep_their_numbers(tmp_path):
    days = pd.date_range("2018-03-05", periods=10, tz="America/Montreal")
    edges = [(int(day.timestamp()), 70 - number, 5, 1 - number % 2) for number, day in enumerate(days)]
    graph = tkg_jax.load(write_set(tmp_path, "tkgl-polecat", edges), tgb=True)
    assert graph.facts[:, 3].tolist() == list(range(10)) and graph.calendar.label(0) == "2018-03-05"
    assert graph.facts[:2, :3].tolist() == [[0, 1, 1], [2, 0, 1]]


def test_the_official_score_ranks_among_the_listed_rivals(tmp_path, command):
    folder, out = write_set(tmp_path, "tkgl-wikidata"), tmp_path / "run"
    assert command("train", folder, "--tgb", "--model", "recurrency", "--out", out)[0] == 0
    assert command("train", folder, "--out", out, "--resume")[0] == 0
    assert tkg_jax.train(read_tgb(folder).graph, out=out, resume=True).log
    assert "tkgl-wikidata_test_ns.pkl is missing" in command("evaluate", out, "--tgb", folder)[2]
    ((head, relation, tail, _),) = read_tgb(folder).graph.test
    negatives = {(np.int64(2009), head, relation): np.array([3, 5, 2]), (2009, tail, relation + 2): np.array([7])}
    (folder / "tkgl-wikidata_test_ns.pkl").write_bytes(pickle.dumps(negatives))
    listed = {"object": [[3, 5, 2]], "subject": [[7, -1]]}
    official = json.loads(command("evaluate", out, "--tgb", folder, "--json")[1])
    assert official == tkg_jax.evaluate(out, candidates=listed).to_dict()
    assert official["mrr"] > tkg_jax.evaluate(out).metrics["mrr"]
    assert "TGB fixes the protocol" in command("evaluate", out, "--tgb", folder, "--filter", "raw")[2]
    write_set(folder, "tkgl-wikidata", EDGES[1:])
    assert "with --tgb" in command("evaluate", out, "--tgb", folder)[2]


@pytest.mark.parametrize(
    ("edges", "cause"),
    [
        ([*EDGES, ("soon", "Q1", "Q2", "P1")], "line 12: expected a whole number"),
        ([*EDGES, (2010, "1000.0", "Q2", "P1")], "line 12: expected an id"),
        ([(1577854800000, 1, 2, 0)], "line 2: expected a year or Unix seconds"),
        ([(1, "a", "", "P1")], "line 2"),
        ([], "no edge"),
        ([(1, 1, 1, 5)], "inverses would collide"),
    ],
)
def test_a_wrong_edge_list_gets_one_line(tmp_path, edges, cause):
    with pytest.raises(TkgError, match=cause):
        tkg_jax.load(write_set(tmp_path, "tkgl-icews", edges), tgb=True)


def test_columns_in_another_order_are_refused(tmp_path):
    (tmp_path / "tkgl-icews_edgelist.csv").write_text("ts,tail,head,relation_type\n1,2,3,0\n")
    with pytest.raises(TkgError, match="line 1: expected the columns"):
        tkg_jax.load(tmp_path, tgb=True)


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_a_pickle_of_arrays_is_read_whole(tmp_path, protocol):
    arrays = {
        (np.int64(1), 2): np.arange(6, dtype=">i4").reshape(2, 3).T,
        (np.float64(3), 4): np.zeros(0),
        5: np.arange(9)[::2],
    }
    (path := tmp_path / "arrays.pkl").write_bytes(pickle.dumps(arrays, protocol))
    np.testing.assert_equal(read_arrays(path), arrays)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pickle.dumps({1: MakesAFolder()}), r"asks to run \w+\.mkdir"),
        (pickle.dumps({1: np.array([None])}), "arrays of type 'O8'"),
        (pickle.dumps({1: "text"}), "holds a str"),
        (pickle.dumps([1]), "holds a list"),
        (pickle.dumps({1: np.arange(9)})[:-30], "cut short"),
    ],
    ids=["code", "objects", "text", "list", "cut"],
)
def test_any_other_pickle_is_refused_and_runs_nothing(tmp_path, monkeypatch, content, cause):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "other.pkl").write_bytes(content)
    with pytest.raises(TkgError, match=cause):
        read_arrays(path)
    assert not (tmp_path / "ran").exists()
