import csv
import sys
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import tkg_jax
from tests.helpers import frame_of, graph_of, random_facts
from tkg_jax import TkgError
from tkg_jax.data import FeatureTable, sentence_vectors
from tkg_jax.data.tables.features import with_more_features

GRAPH = graph_of(random_facts(0))
TABLE = pd.DataFrame({"name": ["e2", "Elm, North", "e0", "NA"], "size": [1.5, 2, -3, 4], "age": [0.25, 1e3, 7, 8]})
EXPECTED = np.zeros((9, 2))
EXPECTED[[2, 0]] = [1.5, 0.25], [-3, 7]
WRITERS = {
    "plain.csv": lambda path: TABLE.to_csv(path, index=False),
    "numbered.csv.gz": TABLE.to_csv,
    "excel.csv": lambda path: TABLE.to_csv(path, sep=";", index=False, encoding="utf-8-sig", quoting=csv.QUOTE_ALL),
    "reordered.tsv": lambda path: TABLE[::-1][["size", "name", "age"]].to_csv(path, sep="\t", index=False),
    "titled.csv": lambda path: path.write_text("Sizes, by name\n\n" + TABLE.to_csv(index=False) + ",,\n"),
    "headless.txt": lambda path: TABLE.to_csv(path, sep=" ", index=False, header=False),
    "indexed.parquet": TABLE.set_index("name").to_parquet,
}


def rows_of(table, graph=GRAPH):
    return tkg_jax.load(graph, entity_features=table).features.of_entities(len(graph.entities))


@pytest.mark.parametrize("name", WRITERS)
def test_rows_are_found_by_name_and_the_others_are_zero(tmp_path, name):
    WRITERS[name](tmp_path / name)
    np.testing.assert_array_equal(rows_of(tmp_path / name), EXPECTED)


def test_frames_dictionaries_and_tables_are_read_alike():
    by_name = TABLE.set_index("name")
    vectors = dict(zip(by_name.index, by_name.to_numpy(), strict=True))
    for table in TABLE, by_name, by_name.rename_axis(None), vectors, FeatureTable(by_name.index, by_name):
        np.testing.assert_array_equal(rows_of(table), EXPECTED)


def test_padding_has_zeros_and_an_inverse_has_its_relations_row():
    features = tkg_jax.load(GRAPH, entity_features=TABLE, relation_features={"r1": [5], "r2": [6]}).features
    assert features.of_relations(6).ravel().tolist() == [0, 5, 6, 0, 5, 6]
    np.testing.assert_array_equal(features.of_entities(11), np.pad(EXPECTED, [(0, 2), (0, 0)]))
    with pytest.raises(TkgError, match=r"has none.*--entity-features"):
        GRAPH.features.of_entities(9)


def test_the_fingerprint_follows_the_values_and_not_the_order():
    same, reordered, other = (tkg_jax.load(GRAPH, entity_features=t) for t in (TABLE, TABLE[::-1], TABLE.assign(age=1)))
    assert same.fingerprint == reordered.fingerprint != other.fingerprint != GRAPH.fingerprint
    assert same.features == reordered.features != other.features
    assert same.facts_fingerprint == GRAPH.fingerprint


def test_names_without_features_are_counted(command, tmp_path):
    frame_of(GRAPH).drop_duplicates().to_csv(events := tmp_path / "events.csv")
    TABLE.to_csv(table := tmp_path / "table.csv")
    assert tkg_jax.inspect(events, entity_features=table)["entity_features"] == {"width": 2, "rows": 4, "missing": 7}
    printed = command("inspect", events, "--entity-features", table)[1]
    assert "2 entity features for 4 names; zeros for the 7 entities without a row" in printed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,a\ne0,1\ne1,high\n", "line 3: expected a number such as 1234.5 in the column 'a', but found 'high'"),
        ("name,a,b\ne0,1,2\n\ne1,,2\n", "line 4: expected a number .* 'a', but found a blank"),
        ("name;a\ne0;0,5\ne1;1,5\n", "line 2: expected a number .* found '0,5'"),
        ("name,a\ne0,nan\n", "line 2: expected a number"),
        ("name,a\ne0,1e60\n", "line 2: expected a number"),
        ("name,a\ne0,1\ne1,1,2\n", "line 3: expected 2 fields, but found 3"),
        ("name,a\ne0,1\n,2\n", "line 3: expected a name"),
        ("name,a\ne0,1\ne0,2\n", "line 3: 'e0' already has other features"),
        ("name,a\nE 0,1\n", "none of the graph's names. Expected names such as 'e0', but found 'E 0'"),
        ("name,a\n", "holds no features"),
        ("", "holds no features"),
        ("name,a\nZo\xeb,1\n", "no table of UTF-8 text"),
    ],
)
def test_a_table_that_does_not_fit_is_named_with_what_was_expected_and_found(tmp_path, text, message):
    (path := tmp_path / "t.csv").write_bytes(text.encode("cp1252"))
    with pytest.raises(TkgError, match=f"t.csv.*{message}"):
        rows_of(path)


def test_names_that_nearly_match_are_refused():
    with pytest.raises(TkgError, match=r"1 of its names differ .* 'E1' and 'e1'"):
        rows_of({"e0": [1], "E1": [2]})


def test_typography_makes_no_difference():
    rows = pd.DataFrame({"subject": "Elm Bay", "relation": "r", "object": "Ash's", "time": range(3)})
    graph = tkg_jax.load(rows, entity_features={"Elm\xa0Bay": [1], "Ash\u2019s": [2]})
    assert graph.entity_features.rows(["Elm Bay", "Ash's"]).tolist() == [[1], [2]]


def test_kinds_keep_namesakes_apart():
    rows = pd.DataFrame({"subject": ["1", "2", "2"], "relation": "r", "object": ["1", "7", "1"], "time": range(3)})
    graph = tkg_jax.load(rows, subject_kind="user", object_kind="item")
    found = rows_of({"user:1": [1], "2": [2], "item:7": [3]}, graph).ravel()
    assert dict(zip(graph.labels, found, strict=True)) == {"user:1": 1, "user:2": 2, "item:7": 3, "item:1": 0}
    with pytest.raises(TkgError, match="several kinds are called '1'"):
        rows_of({"1": [1]}, graph)


def test_more_rows_must_fit_those_that_are_there():
    graph = tkg_jax.load(GRAPH, entity_features=TABLE)

    def extended(table, replacing=False):
        return with_more_features(graph, {"entity_features": table}, replacing)

    assert extended(TABLE.assign(age=TABLE["age"] * (1 + 1e-6))) is graph
    more = pd.DataFrame({"name": ["e1", "e2"], "Age": [9, 0.25], "size": [8, 1.5]})
    assert extended(more).features.of_entities(9)[:3].tolist() == [[-3, 7], [8, 9], [1.5, 0.25]]
    assert extended({"e0": [5, 7]}, replacing=True).features.of_entities(9)[0].tolist() == [5, 7]
    for table, message in [
        ({"e0": [5, 7]}, "for 1 name. For 'e0' expected -3, but found 5"),
        ({"e1": [1, 2, 3]}, "Expected 2 features for each name, but found 3"),
        (more.rename(columns={"size": "mass"}), r"Expected the column 'size', but found \['Age', 'mass'\]"),
    ]:
        with pytest.raises(TkgError, match=message):
            extended(table)
    with pytest.raises(TkgError, match="train with --relation-features"):
        with_more_features(graph, {"relation_features": {"r0": [1]}}, False)


def test_sentence_vectors_come_from_the_named_model_and_need_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", library := mock.Mock())
    library.SentenceTransformer.return_value.encode = lambda texts, **_: [[len(text.split())] for text in texts]
    table = sentence_vectors(["Police_(Peru)", "Chad", "Chad"], "folder")
    assert (table.names, table.values.tolist()) == (("Chad", "Police_(Peru)"), [[1], [2]])
    library.SentenceTransformer.assert_called_once_with("folder")
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(TkgError, match=r"extra \[text\]"):
        sentence_vectors(["Chad"], "folder")
