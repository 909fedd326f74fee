import numpy as np
import pytest

from tkg_jax import TkgError, load
from tkg_jax.data import sample_graph
from tkg_jax.data.intervals import parse_year, year_buckets
from tkg_jax.data.time_points import TimePoints


@pytest.mark.parametrize(
    ("date", "year"), [("2010-##-##", 2010), ("-415-##-##", -415), ("19##-##-##", 1900), ("19-##-##", 19)]
)
def test_years(date, year):
    assert parse_year(date) == year


def test_buckets_close_at_the_threshold_and_the_leftover_joins_the_last():
    years = np.array([-5, 3, 3, 10, 11, 20, 20, 21, 30])
    assert year_buckets(years, 3) == [(-5, 3), (4, 30)]
    assert year_buckets(years, 100) == [(-5, 30)]


def interval_folder(folder, test="a\tr\tb\t####-##-##\t2000-##-##\n"):
    train = "a\tr\tb\t1900-##-##\t1900-##-##\n" * 50 + "a\tr\tc\t2000-01-01\t####-##-##\n" * 100
    (folder / "train.txt").write_text(train + "b\tr\tc\t2000-##-##\t1900-##-##\nc\tr\ta\t307-13047-09\t####-##-##\n")
    (folder / "valid.txt").write_text("a\tr\tb\t1900-##-##\t2000-##-##\na\tr\tb\t1900-05-##\t2000-##-##\n")
    (folder / "test.txt").write_text(test)
    return folder


def test_odd_rows_are_kept_and_counted(tmp_path):
    graph = load(interval_folder(tmp_path))
    assert graph.calendar.buckets == ((1900, 1900), (1901, 2000))
    assert len(graph.train) == 152
    assert {note.split(",")[0]: rows for note, rows in graph.notes.items()} == {
        "impossible month or day": 1,
        "ends before it starts": 1,
        "year outside the training years": 1,
    }
    assert graph.valid[0, 3] != graph.valid[1, 3], "intervals filter each other only if spelled alike"


def test_an_interval_becomes_two_points(tmp_path):
    graph = load(interval_folder(tmp_path))
    points = TimePoints(graph)
    assert points.of_facts(graph.valid[:1]).tolist() == [[0, 0, 1, 0], [0, 1, 1, 1]]
    assert points.of_facts(graph.test).tolist() == [[0, 1, 1, 1], [0, 1, 1, 1]]
    assert points.dates().tolist() == [[1900, 1, 1], [1901, 1, 1]]


@pytest.mark.parametrize(
    ("row", "message"), [("####-##-##\t####-##-##", "neither a start nor an end"), ("soon\t2000-##-##", "'soon'")]
)
def test_unusable_intervals_name_their_line(tmp_path, row, message):
    with pytest.raises(TkgError, match=f"test.txt, line 1: .*{message}"):
        load(interval_folder(tmp_path, f"a\tr\tb\t{row}\n"))


def test_dates_of_days_cross_a_leap_day():
    dates = TimePoints(sample_graph(days=62, facts_per_day=2)).dates()
    assert dates[[0, 59, 60]].tolist() == [[2024, 1, 1], [2024, 2, 29], [2024, 3, 1]]
