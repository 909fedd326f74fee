import datetime

import numpy as np
import pandas as pd
import pytest

import tkg_jax
from tests.helpers import named_facts
from tkg_jax.data.tables.dates import BadDate, parse_times

FORMS = "%Y-%m-%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%d %B %Y", "%A, %b %d, %Y", "%Y%m%d%H%M%S", "%m/%d/%Y %I:%M %p"


def events(times):
    return pd.DataFrame({"subject": "a", "relation": "r", "object": "b", "time": times})


@pytest.mark.parametrize("form", [*FORMS, "%Y-%m-%dT%H:%M:%S%z", "%Y-%m-%d %H:%M:%S.%f", "%Y-%m", "%B %Y", "%Y"])
def test_dates_agree_with_strptime(form):
    rng = np.random.default_rng(len(form))
    zones = [datetime.timezone(datetime.timedelta(minutes=15 * int(n))) for n in rng.integers(-44, 44, 200)]
    texts = [datetime.datetime.fromtimestamp(rng.integers(-3e9, 3e9), zone).strftime(form) for zone in zones]
    moments = [datetime.datetime.strptime(text, form) for text in texts]
    expected = [int(moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()) for moment in moments]
    assert parse_times(texts).value.tolist() == parse_times(texts, form).value.tolist() == expected


def test_any_text_is_a_date_or_a_named_refusal():
    rng, refused = np.random.default_rng(0), 0
    pieces = ["2014", "03", "7", "99999999999999", "-", "/", ".", " ", ":", "T", "#", "+", "May", "Z", "pm", "²", "٣"]
    for _ in range(400):
        text = "".join(rng.choice(pieces, rng.integers(1, 7)))
        try:
            assert parse_times([text]).value.shape == (1,)
        except BadDate as error:
            assert error.text == text
            refused += 1
    assert 200 < refused < 400


@pytest.mark.parametrize(
    ("times", "options", "labels", "count"),
    [
        ([2014, 2015, 2019], {}, ["2014", "2015", "2019"], 6),
        ([20140307, 20140308, 20140401], {}, ["2014-03-07", "2014-03-08", "2014-04-01"], 26),
        ([3, 4, 9], {}, [3, 4, 9], 7),
        ([3.0, 4.0, 9.0, None], {}, [3, 4, 9], 7),
        ([0, 24, 72], {"period": "24"}, [0, 24, 72], 4),
        (["2014-01", "2014-02", "2015-01"], {}, ["2014-01", "2014-02", "2015-01"], 13),
        (
            ["2014-01-01 08:00", "2014-01-01 09:00", "2014-01-02 00:00", "2014-01-03 23:59"],
            {},
            ["2014-01-01", "2014-01-02", "2014-01-03"],
            3,
        ),
        (["03/04/2014", "04/04/2014", "13/04/2014"], {}, ["2014-04-03", "2014-04-04", "2014-04-13"], 11),
        (
            ["03/04/2014", "03/05/2014", "03/06/2014"],
            {"date_format": "%m/%d/%Y"},
            ["2014-03-04", "2014-03-05", "2014-03-06"],
            3,
        ),
        (["2024-01-07", "2024-01-08", "2024-01-28"], {"period": "week"}, ["2024-01-01", "2024-01-08", "2024-01-22"], 4),
        (["2024-02-29", "2024-04-01", "2024-12-31"], {"period": "quarter"}, ["2024-01", "2024-04", "2024-10"], 4),
    ],
)
def test_periods(times, options, labels, count):
    graph = tkg_jax.load(events(times), **options)
    assert (sorted(fact[3] for fact in named_facts(graph)), graph.num_times) == (labels, count)


@pytest.mark.parametrize("seed", range(10))
def test_every_row_is_accounted_for_and_no_period_straddles_two_splits(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.choice(["a", "b", "c", ""], (300, 3)), columns=["subject", "relation", "object"])
    frame["time"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 2000, 300), "h")
    graph = tkg_jax.load(frame, period="week")
    complete = frame[(frame.iloc[:, :3] != "").all(axis=1)]
    mondays = complete["time"].dt.to_period("W").dt.start_time.dt.strftime("%Y-%m-%d")
    assert named_facts(graph) == set(complete.assign(time=mondays).itertuples(index=False))
    assert graph.rows["read"] == 300 == len(graph.facts) + sum(graph.rows["dropped"].values())
    assert graph.is_chronological


def test_splits_by_share_and_by_date():
    frame = events(pd.date_range("2020-01-01", periods=100))
    for options, sizes in [
        ({}, [80, 10, 10]),
        ({"valid_share": 0.2, "test_share": 0.05}, [75, 20, 5]),
        ({"valid_from": "2020-02", "test_from": "1 March 2020"}, [31, 29, 40]),
    ]:
        assert [split["facts"] for split in tkg_jax.inspect(frame, **options)["splits"].values()] == sizes
