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


LINKS = [
    (2, 0, 0),
    (0, 1, 7),
    (0, 1, 7),
    (1, 1, 9),
    (2, 0, 20),
    (2, 1, 21),
    (0, 0, 50),
    (1, 0, 51),
    (1, 2, 80),
    (1, 2, 80),
]
LINKS.append((2, 2, 16_000_000))


def write_links(path, header, row):
    path.write_text("\n".join([header, *(row.format(*link) for link in LINKS)]))
    return path


@pytest.mark.parametrize(
    ("file", "header", "row", "name", "ends"),
    [
        (
            "tgbl-wiki_edgelist_v2.csv",
            "user_id,item_id,timestamp,state,features",
            "{},{},{}.0,0,.1,.2",
            "tgbl-wiki",
            [2, 3, 0, 4],
        ),
        ("tgbl-coin_edgelist_v2.csv", "day,src,dst,weight", "{2},0xa{0},0xa{1},8.0", "tgbl-coin", [0, 1, 1, 2]),
        ("ml_mooc.csv", ",u,i,ts,label,idx", "0,{},{},{}.25,0,1", "mooc", [2, 0, 0, 1]),
        ("mail.csv", "from,to,time", "{},{},{}", "mail", [0, 1, 1, 2]),
    ],
)
def test_edges_keep_the_benchmarks_ids_their_repeats_and_their_seconds(tmp_path, file, header, row, name, ends):
    path = write_links(tmp_path / file, header, row)
    graph = tkg_jax.load(path if name == "mail" else tmp_path, tgb=True)
    assert graph.name == name and graph.train[:2, [0, 2]].ravel().tolist() == ends
    assert [split[:, 3].tolist() for split in (graph.train, graph.valid, graph.test)] == [
        [0, 7, 7, 9, 20, 21, 50, 51],
        [80, 80],
        [16_000_000],
    ]


def test_the_candidates_of_edges_are_the_sets_negatives_or_all_destinations_of_a_bare_file(tmp_path):
    path = write_links(tmp_path / "tgbl-review_edgelist_v2.csv", "ts,source,target", "{2},u{0},i{1}")
    assert read_tgb(path).candidates("valid")["object"].tolist() == [[1, 3, 5]] * 2
    with pytest.raises(TkgError, match=r"tgbl-review_val_ns_v2.pkl is missing"):
        read_tgb(tmp_path).candidates("valid")
    for split in "val", "test":
        (tmp_path / f"tgbl-review_{split}_ns_v2.pkl").write_bytes(pickle.dumps({(4, 5, 80): np.array([3])}))
    assert read_tgb(tmp_path).candidates("valid")["object"].tolist() == [[3]] * 2
    with pytest.raises(TkgError, match=r"no negatives for \(source, destination, time\) \(0, 5, 16000000\)"):
        read_tgb(tmp_path).candidates("test")


@pytest.mark.parametrize(
    ("header", "row", "cause"),
    [
        ("a,b,c", "{},{},{}", "line 1: expected a source"),
        ("u,i,ts", "-{},{},{}", "line 2: expected an id of at least 0"),
        ("u,i,ts", "{}0000000,{},{}", "over 10,000,000 ids"),
        ("u,i,ts", "{},{},soon", "line 2: expected a whole number"),
        ("ts,head,tail,relation", "{2},{0},{1},0", "has relations"),
    ],
)
def test_a_wrong_file_of_edges_gets_one_line(tmp_path, header, row, cause):
    with pytest.raises(TkgError, match=cause):
        tkg_jax.load(write_links(tmp_path / "edges.csv", header, row), tgb=True)


@pytest.mark.filterwarnings("ignore::tkg_jax.TkgWarning")
@pytest.mark.parametrize(
    ("model", "flags", "advice"),
    [("cygnet", ["--tgb"], "--date-format seconds --period hour"), ("tcomplex", [], "--period 10000")],
)
def test_a_model_of_periods_refuses_a_stream_and_names_a_period_that_does(tmp_path, command, model, flags, advice):
    (path := tmp_path / "edges.csv").write_text(
        "u,i,ts\n" + "".join(f"{n % 7},{n % 5},{n * n * 1600 + n}\n" for n in range(100))
    )
    status, _, error = command("train", path, *flags, "--model", model, "--out", tmp_path / "run")
    assert status == 2 and f"{advice}." in error and not (tmp_path / "run").exists()
    assert json.loads(command("inspect", path, *advice.split(), "--json")[1])["times"] <= 5000
