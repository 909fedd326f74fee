import itertools
import string
from dataclasses import replace

import pandas as pd
import pytest

import tkg_jax
from tests.helpers import named_facts, write_folder
from tkg_jax import TkgError, TkgWarning
from tkg_jax._util.reading import Reading
from tkg_jax.data.kinds import find_entities
from tkg_jax.data.tables.events import read_events

pytestmark = pytest.mark.filterwarnings("error::tkg_jax.TkgWarning")

CODES = ["".join(letters) for letters in itertools.product(string.ascii_uppercase[:10], string.ascii_uppercase[:20])]
NUMBERS = [str(number) for number in range(100, 300)]


def events(names, column="object"):
    frame = pd.DataFrame({"subject": "a", "relation": "r", "object": "b", "time": range(len(names))})
    return frame.assign(**{column: names})


@pytest.mark.parametrize(
    ("others", "marker", "rows", "column"),
    [
        (CODES, "NA", 20, "object"),
        (CODES, "#N/A", 1, "subject"),
        ([f"Town {code.lower()}" for code in CODES], "NULL", 2, "object"),
        (NUMBERS, "NULL", 1, "object"),
        (NUMBERS, "-9", 1, "object"),
        (NUMBERS, "-1", 9, "subject"),
        (NUMBERS, "-99", 1, "relation"),
    ],
)
def test_a_marker_that_is_common_or_stands_apart_is_refused(others, marker, rows, column):
    frame = events(others + [marker] * rows, column)
    with pytest.raises(TkgError, match=f"row 200: '{marker}' may mark a missing {column}.*--missing=.*--as-name="):
        tkg_jax.load(frame)
    assert tkg_jax.load(frame, missing=marker).rows["dropped"] == {f"blank {column}": rows}
    graph = tkg_jax.load(frame, as_name=marker)
    assert marker in graph.entities + graph.relations
    assert len(read_events([frame], Reading(), graph).spans) == len(frame)


def test_namibia_among_codes_loads():
    with pytest.warns(TkgWarning, match="'NA' may mark"):
        assert len(tkg_jax.load(events([*CODES, "NA"] * 3)).entities) == 202


def test_negative_ratings_and_ids_are_names():
    assert set(tkg_jax.load(events([-1, 1, 1, 1], "relation")).relations) == {"-1", "1"}
    assert len(tkg_jax.load(events(range(-10, 10))).entities) == 21


def test_a_number_that_a_spreadsheet_has_rounded_is_refused():
    with pytest.raises(TkgError, match=r"row 200: .*rounded .*'4\.2E\+11'"):
        tkg_jax.load(events([*NUMBERS, "4.2E+11"]))


@pytest.mark.parametrize(
    "other",
    [
        "Elm's\xa0Bay",
        "Elm's  Bay",
        "Elm\u2019s Bay",
        "Elm's\tBay",
        "Elm's Bay\0",
        "Elm's Bay\x1b[0m",
        "\u200bElm's Bay",
    ],
)
def test_typography_makes_no_second_entity(other):
    clean = tkg_jax.load(events(["Elm's Bay"] * 4))
    graph = tkg_jax.load(events([other, "Elm's Bay"] * 2))
    assert (named_facts(graph), graph.fingerprint) == (named_facts(clean), clean.fingerprint)
    assert set(read_events([events([other])], Reading(), graph).entities) == set(clean.entities)
    assert graph.entities[find_entities(graph, [other])[0]] == "Elm's Bay"


def test_a_name_with_one_spelling_loses_only_its_unusual_spaces():
    assert set(tkg_jax.load(events(["Elm\u2019s\xa0Bay"] * 3)).entities) == {"a", "Elm\u2019s Bay"}


def test_a_run_keeps_its_own_spelling():
    graph = replace(tkg_jax.load(events(["b"] * 3)), entities=("a", "Elm\xa0Bay"))
    assert set(read_events([events(["Elm Bay", "Elm\xa0Bay"])], Reading(), graph).entities) == set(graph.entities)


def test_typography_makes_no_second_entity_in_a_benchmark_folder(tmp_path):
    graph = replace(tkg_jax.load(events(["b", "c", "b"])), entities=("a", "Elm\xa0Bay", "Elm Bay"))
    assert set(tkg_jax.load(write_folder(tmp_path, graph)).entities) == {"a", "Elm Bay"}
