import datetime

import numpy as np
import pandas as pd
import pytest

import tkg_jax
from tests.helpers import named_facts
from tkg_jax import TkgError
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
    as_written = [int(moment.replace(tzinfo=datetime.UTC).timestamp()) for moment in moments]
    for date_format in None, form:
        assert parse_times(texts, date_format, utc=True).value.tolist() == expected
        assert parse_times(texts, date_format).value.tolist() == as_written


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
        ([1901, 1903, 1904, 1915], {"period": "4year"}, ["1900", "1904", "1912"], 4),
        ([1799, 1899, 1900], {"period": "100 years"}, ["1700", "1800", "1900"], 3),
        (["2020-01", "2021-07", "2023-02"], {"period": "18month"}, ["2019-07", "2021-01", "2022-07"], 3),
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


def intervals(*spans):
    rows = [[f"s{number}", "r", "o", *span] for number, span in enumerate(spans)]
    return pd.DataFrame(rows, columns=["subject", "relation", "object", "start", "end"])


def times_of(graph):
    return sorted(fact[3] for fact in named_facts(graph))


@pytest.mark.parametrize(
    ("form", "date_format"),
    [
        ("2021-01-0{} 00:00:00+01:00", None),
        ("2021-01-0{}T23:30-08", None),
        ("2021-01-0{}T00:00:00.123456789+01:00[Europe/Berlin]", None),
        ("2021-01-0{}T00:00Z[UTC]", None),
        ("0{}-01-2021 00:00+0100", "%d-%m-%Y %H:%M%z"),
        ("0{}-01-2021 00:00Z", "%d-%m-%Y %H:%M%z"),
        ("Jan 0{} 00:00 +0100 2021", "%b %d %H:%M %z %Y"),
        ("2021-01-0{} 00:00 Europe/Berlin", "%Y-%m-%d %H:%M %Z"),
    ],
)
@pytest.mark.parametrize("period", [None, "24h"])
def test_a_time_with_an_offset_counts_on_the_date_that_it_names(form, date_format, period):
    graph = tkg_jax.load(events([form.format(day) for day in (1, 2, 3)]), date_format=date_format, period=period)
    assert [time[:10] for time in times_of(graph)] == ["2021-01-01", "2021-01-02", "2021-01-03"]


def test_periods_below_a_day_are_in_utc():
    times = pd.date_range("2021-01-01", periods=4, freq="h", tz="Europe/Berlin")
    graph = tkg_jax.load(events(times), period="1h", last_date="2021-01-01T02:00+01:00")
    assert times_of(graph) == ["2020-12-31T23:00", "2021-01-01T00:00", "2021-01-01T01:00"]


@pytest.mark.parametrize("per_second", [1, 10**3, 10**6, 10**9])
def test_unix_times_in_any_unit(per_second):
    graph = tkg_jax.load(events([(1_704_067_200 + 86_401 * day) * per_second for day in range(3)]))
    assert times_of(graph) == ["2024-01-01", "2024-01-02", "2024-01-03"]


def test_a_spreadsheets_day_numbers_are_refused_until_they_are_named():
    frame = events([43831, 43832, 43840])
    with pytest.raises(TkgError, match=r"row 0: '43831' .*--date-format excel or --date-format step"):
        tkg_jax.load(frame)
    assert times_of(tkg_jax.load(frame, date_format="excel")) == ["2020-01-01", "2020-01-02", "2020-01-10"]
    assert times_of(tkg_jax.load(frame, date_format="step")) == [43831, 43832, 43840]


def test_years_written_as_the_first_of_january():
    spans = [(f"{year}-01-01T00:00:00Z", f"{year + 1}-01-01T00:00:00Z") for year in range(2000, 2004)]
    graph = tkg_jax.load(intervals(*spans, ("2003-07-16T00:00:00Z", "2003-01-01T00:00:00Z")))
    assert times_of(graph) == ["2000", "2001", "2001", "2002", "2002", "2003", "2003", "2003", "2004"]
    one_new_year = intervals(("2020-01-01", ""), ("2020-01-01", ""), ("2020-01-01", "2020-01-03"))
    assert tkg_jax.load(one_new_year).calendar.unit == "day"


def test_intervals_that_would_swell_by_days_need_a_period():
    frame = intervals(("2000-03-03", "2004-05-07"), ("2001-08-09", "2005-02-03"))
    with pytest.raises(TkgError, match=r"from 2 rows to 2,802 facts\. Give --period month or quarter or year;"):
        tkg_jax.load(frame)
    assert [len(tkg_jax.load(frame, period=period).facts) for period in ("year", "day")] == [10, 2802]


@pytest.mark.parametrize(
    "end",
    ["9999-12-31", "9999-12-31 23:59:59", "31.12.9999", "99991231", "9999", "infinity", "0000-00-00", "1900-01-01"],
)
def test_the_usual_ways_to_write_no_end(end):
    graph = tkg_jax.load(intervals(("2020-01-01", "2020-01-05"), ("2020-01-03", end)))
    assert (len(graph.facts), graph.num_times, len(graph.open_triples)) == (8, 5, 1)


def test_9999_is_no_end_among_years_and_a_step_among_steps():
    assert len(tkg_jax.load(intervals((2000, 2004), (2002, 9999), (2003, 9999))).facts) == 10
    assert len(tkg_jax.load(intervals((9990, 9999), (9998, 10_003)), date_format="step").facts) == 16


@pytest.mark.parametrize("ends", [(1901, -7, 1908), ("", -7, -7)])
def test_a_code_among_years_is_named_with_its_remedy(ends):
    frame = intervals(*zip((1901, 1905, 1907), ends, strict=True))
    with pytest.raises(TkgError, match=r"row 1: '-7' .*--missing=-7"):
        tkg_jax.load(frame)
    assert tkg_jax.load(frame, missing="-7").rows["kept"] == 3


@pytest.mark.parametrize("end", [0, 253402214400])
def test_no_end_among_unix_times(end):
    graph = tkg_jax.load(intervals((1577836800, 1578009600), (1577836800, 1578096000), (1577923200, end)))
    assert (len(graph.facts), len(graph.open_triples)) == (10, 1)


def test_starts_that_look_like_steps_beside_ends_that_look_like_years():
    frame = intervals((800, 1200), (1100, 1900), (1400, 1950))
    with pytest.raises(TkgError, match=r"row 0: '800' .*--date-format year"):
        tkg_jax.load(frame)
    assert len(tkg_jax.load(frame, date_format="year").facts) == 401 + 801 + 551


@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Tokyo"])
@pytest.mark.filterwarnings("ignore::tkg_jax.TkgWarning")
def test_times_to_the_second_read_alike_as_objects_and_as_text_of_any_spelling(zone):
    milliseconds = np.random.default_rng(0).integers(-(10**9), 10**9, 50)
    times = pd.Series(pd.to_datetime(milliseconds, unit="ms")).dt.tz_localize(zone)
    rows = pd.DataFrame({"subject": "a", "relation": "r", "object": [f"e{n}" for n in range(50)], "time": times})
    expected = tkg_jax.load(rows.assign(time=times.dt.strftime("%d %b %Y %H:%M:%S")))
    with_blank = pd.concat([rows, rows[:1].assign(time=times[:1].where([False]))])
    for table in with_blank, rows.assign(time=times.map(pd.Timestamp.isoformat)):
        graph = tkg_jax.load(table)
        assert (graph.calendar, graph.fingerprint) == (expected.calendar, expected.fingerprint)
        np.testing.assert_array_equal(graph.occurrences.rows, expected.occurrences.rows)
    with pytest.raises(TkgError, match="row 49: '1970-02-30T00:00:00' is no possible date"):
        tkg_jax.load(rows.assign(time=["1970-01-01T00:00:00"] * 49 + ["1970-02-30T00:00:00"]))
