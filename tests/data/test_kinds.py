import pandas as pd
import pytest

import tkg_jax
from tkg_jax import TkgError
from tkg_jax._util.reading import Reading
from tkg_jax.data.growth import with_events
from tkg_jax.data.kinds import AMBIGUOUS, NOT_FOUND, find_entities, relation_kinds
from tkg_jax.data.tables.events import read_events
from tkg_jax.data.undo import Undo, undone

COLUMNS = ["a", "subject", "relation", "b", "object", "time"]
ROWS = [["user", 1, "rates", "item", 1, 0], ["user", 2, "follows", "user", 1, 1], ["user", 1, "rates", "shop", 7, 2]]
BY_COLUMN = dict(subject_kind_column="a", object_kind_column="b")


@pytest.fixture(scope="module")
def graph():
    return tkg_jax.load(pd.DataFrame([*ROWS, ["", 9, "rates", "item", 1, 2]], columns=COLUMNS), **BY_COLUMN)


def test_names_are_unique_within_a_kind(graph):
    assert (graph.entities, graph.kinds) == (("1", "7", "1", "2"), ("item", "shop", "user", "user"))
    assert graph.labels == ("item:1", "shop:7", "user:1", "user:2")
    assert graph.facts.tolist() == [[2, 1, 0, 0], [3, 0, 2, 1], [2, 1, 1, 2]]
    assert graph.rows["dropped"] == {"blank subject kind": 1}


def test_looking_up(graph):
    assert find_entities(graph, ["user:1", "7", "1", "item:2"]).tolist() == [2, 1, AMBIGUOUS, NOT_FOUND]
    assert find_entities(graph, ["1", "item:1", "7"], {"user"}).tolist() == [2, 0, 1]


def test_the_kinds_that_a_relation_has_had(graph):
    assert relation_kinds(graph, "object") == [{"user"}, {"item", "shop"}]
    assert relation_kinds(graph, "subject") == [{"user"}, {"user"}]


def test_observing_follows_kinds_and_can_be_undone(graph):
    news = pd.DataFrame([[2, "rates", 2, 3]], columns=["subject", "relation", "object", "time"])
    grown, _ = with_events(graph, read_events([news], Reading(subject_kind="user", object_kind="item"), graph))
    assert (grown.labels[4:], grown.observed.tolist()) == (("item:2",), [[3, 1, 4, 3]])
    assert undone(grown, [Undo.between(graph, grown)]).labels == graph.labels
    with pytest.raises(TkgError, match="have kinds"):
        read_events([news], Reading(), graph)
    with pytest.raises(TkgError, match="both ends"):
        tkg_jax.load(news, subject_kind="user")
