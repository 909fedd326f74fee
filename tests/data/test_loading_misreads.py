"""Files that invite a wrong graph, and ordinary files in less usual forms. Each gives the right graph, or a refusal."""

import json

import numpy as np
import pandas as pd
import pytest

import tkg_jax
from tests.helpers import named_facts
from tkg_jax import TkgError, TkgWarning
from tkg_jax.data import Calendar, summary
from tkg_jax.data.tables.periods import parse_for, steps_of

pytestmark = pytest.mark.filterwarnings("error::tkg_jax.TkgWarning")

HEADER = ["subject", "relation", "object", "date"]
DAYS = pd.date_range("2023-01-01", periods=60)
BY_NUMBER = dict(subject_column=1, object_column=2, time_column=3, implied_relation="r")


@pytest.fixture
def file(tmp_path):
    def write(*rows, separator=",", name="e.csv"):
        lines = (row if isinstance(row, str) else separator.join(map(str, row)) for row in rows)
        (tmp_path / name).write_text("\n".join(lines) + "\n")
        return tmp_path / name

    return write


def events(times):
    return pd.DataFrame({"subject": "a", "relation": "r", "object": "b", "time": times})


@pytest.mark.parametrize("closing", ["plain", 'Single 12"'])
@pytest.mark.parametrize("column", [0, 2, 4])
def test_a_stray_quote_swallows_no_row(file, column, closing):
    rows = [["a", "r", "b", day.date(), "note"] for day in DAYS]
    rows[10][column], rows[40][column] = '"Heroes', closing
    graph = tkg_jax.load(file([*HEADER, "note"], *rows, separator="\t"))
    assert named_facts(graph) == {(*row[:3], str(row[3])) for row in rows}
    with pytest.raises(TkgError, match=r"line 12: a quote is not closed.*--skip-bad-lines"):
        tkg_jax.load(path := file([*HEADER, "note"], *rows))
    assert tkg_jax.load(path, skip_bad_lines=True).rows == {"read": 60, "kept": 59, "dropped": {"bad line": 1}}


@pytest.mark.parametrize("separator", ",\t")
def test_a_name_keeps_quotes_that_do_not_enclose_it(file, separator):
    rows = [['"Elm, North" ', "r", '"Old Elm" Harbour', time] for time in range(3)]
    assert tkg_jax.load(file(HEADER, *rows, separator=separator)).entities == ('"Old Elm" Harbour', "Elm, North")


@pytest.mark.parametrize("as_numbers", [False, True])
@pytest.mark.parametrize("form", ["%d%m%Y", "%m%d%Y", "%d%m%y", "%m%d%y", "%y%m%d", "%d%m%Y%H%M", "%Y%j"])
def test_digits_are_not_taken_for_another_kind_of_time(form, as_numbers):
    frame, right = events(DAYS.strftime(form).astype(int if as_numbers else str)), tkg_jax.load(events(DAYS))
    if form in ("%d%m%Y", "%m%d%Y"):
        assert named_facts(tkg_jax.load(frame)) == named_facts(right)
    else:
        with pytest.raises(TkgError, match=f"several ways.*--date-format {form} "):
            tkg_jax.load(frame)
    assert named_facts(tkg_jax.load(frame, date_format=form)) == named_facts(right)


def test_training_is_told_the_first_and_last_date():
    lines = summary.describe_loading(tkg_jax.load(events(DAYS)))
    assert lines[1] == "The facts run from 2023-01-01 to 2023-03-01, in 60 periods of 1 day."


def test_columns_that_share_numbers(file):
    rows = [(1, 2, 0), (2, 1, 1), (3, 3, 2)]
    options = dict(subject_column="user", object_column="item", implied_relation="rates")
    with pytest.raises(TkgError, match=r"'user' and 'item' share numbers.*--subject-kind"):
        tkg_jax.load(path := file("user,item,time", *rows), **options)
    assert len(tkg_jax.load(path, **options, subject_kind="user", object_kind="item").entities) == 6
    assert tkg_jax.load(path, **options, subject_kind="entity", object_kind="entity").labels == ("1", "2", "3")
    for header in "src,dst,t", "head,tail,t", "FromNodeId,ToNodeId,t", "user1,user2,t", "sender_id,recipient_id,t":
        assert len(tkg_jax.load(file(header, *rows), **BY_NUMBER).entities) == 3
    with pytest.raises(TkgError, match="--subject-kind-column"):
        tkg_jax.load(file("src,dst,t,src_type,dst_type", *((*row, "user", "item") for row in rows)), **BY_NUMBER)


def test_columns_without_a_header_that_share_numbers_need_kinds(file):
    path = file(*((1 + n % 50, 1 + n % 19, n) for n in range(100)))
    with pytest.raises(TkgError, match="share numbers"):
        tkg_jax.load(path, **BY_NUMBER)
    assert len(tkg_jax.load(path, **BY_NUMBER, subject_kind="user", object_kind="item").entities) == 69
    assert len(tkg_jax.load(file(*((n, 100 + n, n) for n in range(9))), **BY_NUMBER).entities) == 18


def test_intervals_take_the_precision_of_most_cells(file):
    rows = "a,r,b,2020-01-15,2020-01-16", "c,r,b,2019-12-30,2019", "d,r,b,2020,2020-01-03"
    facts = named_facts(tkg_jax.load(file("subject,relation,object,start,end", *rows)))
    days = {"a": ["2020-01-15", "2020-01-16"], "c": ["2019-12-30", "2019-12-31"], "d": DAYS[:3].strftime("2020-%m-%d")}
    assert facts == {(subject, "r", "b", day) for subject in days for day in days[subject]}


@pytest.mark.parametrize(
    ("frequency", "calendar"),
    [
        ("MS", ("2014-01", "month")),
        ("ME", ("2014-01", "month")),
        ("BME", ("2014-01", "month")),
        ("QE", ("2014-01", "month", 3)),
        ("6MS", ("2014-01", "month", 6)),
        ("YS", ("2014", "year")),
        ("YE", ("2014", "year")),
        ("W-FRI", ("2013-12-30", "day", 7)),
        ("14D", ("2014-01-01", "day", 14)),
        ("5D", ("2014-01-01", "day", 5)),
    ],
)
def test_the_period_follows_the_spacing(frequency, calendar):
    graph = tkg_jax.load(events(pd.date_range("2014-01-01", periods=31, freq=frequency).delete(7)))
    assert (graph.calendar, graph.num_times, len(graph.facts)) == (Calendar(*calendar), 31, 30)


def test_the_spacing_of_steps_and_of_irregular_days():
    assert tkg_jax.load(events(range(48, 480, 24))).calendar == Calendar("48", "step", 24)
    for days in pd.bdate_range("2014-01-01", periods=30), ["2014-01-01", "2014-02-20", "2014-03-02"]:
        assert tkg_jax.load(events(days)).calendar == Calendar("2014-01-01", "day")


@pytest.mark.parametrize("form", ["%G-W%V-%u", "%G-W%V", "%Y-%W", "%G%V"])
def test_a_week_format_gives_weeks(form):
    graph = tkg_jax.load(events(pd.date_range("2020-01-06", periods=120, freq="7D").strftime(form)), date_format=form)
    assert (graph.calendar, graph.num_times) == (Calendar("2020-01-06", "day", 7), 120)


@pytest.mark.parametrize("form", ["%G-W%V", "%d%m%Y", "%d/%m/%y"])
@pytest.mark.parametrize("calendar", [Calendar("2020", "year"), Calendar("2020-01-06", "day", 7)])
def test_a_time_as_it_is_printed_is_read_under_any_format(calendar, form):
    texts = [calendar.label(3)]
    assert steps_of(texts, parse_for(calendar, texts, form), calendar).tolist() == [3]


def test_an_event_listed_both_ways_lands_in_one_split():
    one_way = pd.DataFrame({"subject": "a", "relation": "meets", "object": "b", "time": range(100)})
    frame = pd.concat([one_way, one_way.assign(subject="b", object="a")[3:]])
    for data in frame, tkg_jax.load(frame):
        graph = tkg_jax.load(data, split="random")
        assert [len(set(graph.split(split)[:, 3])) for split in ("train", "valid", "test")] == [80, 10, 10]


def test_names_of_dropped_rows_are_gone(file):
    rows = *(("a", "r", "b", 2000 + n, 2001 + n) for n in range(30)), "c,s,d,,", "e,t,f,2005,2001"
    graph = tkg_jax.load(file("subject,relation,object,start,end", *rows))
    assert (graph.entities, graph.relations) == (("a", "b"), ("r",))


@pytest.mark.parametrize("name", ["e.parquet", "e.xlsx", "e.csv", "e.json"])
def test_whole_numbers_stay_whole_beside_a_blank(tmp_path, name):
    frame = events(range(31)).assign(relation=[1, 2, 3] * 10 + [None])
    write = getattr(frame, {"xlsx": "to_excel"}.get(name[2:], f"to_{name[2:]}"))
    write(tmp_path / name, **{"orient": "records"} if name == "e.json" else {})
    assert tkg_jax.load(tmp_path / name).relations == ("1", "2", "3")


@pytest.mark.parametrize("options", [{}, {"tgb": True}])
def test_tgb_holds_out_less_of_yago(file, options):
    path = file("timestamp,head,tail,relation_type", *((n, 1, 2, 0) for n in range(99)), name="tkgl-yago_edgelist.csv")
    graph = tkg_jax.load(path, **options)
    assert [len(graph.train), len(graph.valid), len(graph.test)] == [79, 10, 10]


@pytest.mark.parametrize(
    ("top", "options"),
    [
        (["src dst time"], {}),
        (["# Edges by source, and date", "# src  dst time"], {}),
        (["# Nodes: 1899 Edges: 4", "% sym, 1, 2"], BY_NUMBER),
        (["# Nodes: 1899 Edges: 4"], BY_NUMBER | {"no_header": True}),
    ],
)
def test_columns_between_spaces(file, top, options):
    rows = "11 12 1", "", ' 12   "Elm Bay" 2 ', "11 12\t3"
    graph = tkg_jax.load(file(*top, *rows), **options)
    assert {(s, o, t) for s, _, o, t in named_facts(graph)} == {("11", "12", 1), ("12", "Elm Bay", 2), ("11", "12", 3)}
    for broken in "11 4", "11 Elm Bay 4 5 6", '11 "Elm 4':
        with pytest.raises(TkgError, match=f"line {len(top) + 5}: "):
            tkg_jax.load(file(*top, *rows, broken, "11 12 5"), **options)


def test_the_last_name_may_stand_for_a_list(file):
    rows = [(f"u{n % 2}", "p", n, 0.1, 0.2) for n in range(4)]
    for separator in ", ":
        assert (
            len(
                tkg_jax.load(
                    file(["src", "dst", "time", "features"], *rows, separator=separator), implied_relation="r"
                ).facts
            )
            == 4
        )
    with pytest.raises(TkgError, match="line 2: expected 4 fields"):  # As R writes, with a name for each row.
        tkg_jax.load(file("src,dst,time,weight", *((n, 7, 8, 2000 + n, 1) for n in range(4))))


def test_a_broken_line_can_be_dropped_and_counted(file):
    path = file(HEADER, *(("a", "r", "b", time) for time in range(20)), ",2")
    with pytest.raises(TkgError, match=r"line 22: .*--skip-bad-lines"):
        tkg_jax.load(path)
    assert tkg_jax.load(path, skip_bad_lines=True).rows == {"read": 21, "kept": 20, "dropped": {"bad line": 1}}


def test_json_keeps_long_ids_and_refuses_other_shapes(file):
    records = [{"src": 2**60 + n, "dst": "007", "time": n} for n in range(20)] + [{"src": None, "dst": "a", "time": 1}]
    for path in file(json.dumps(records, indent=1), name="e.json"), file(*map(json.dumps, records), name="e.jsonl"):
        assert tkg_jax.load(path).entities == ("007", *(str(2**60 + n) for n in range(20)))
    for content in "[1, 2]", '[{"src": 1', '{"src": {"0": 1}, "dst": {"0": 1}, "time": {"0": 1}}', "", "3":
        with pytest.raises(TkgError, match=r"e\.json"):
            tkg_jax.load(file(content, name="e.json"))


def test_seconds_since_the_start():
    frame = events(7001 * np.arange(20) ** 2 + np.arange(20))
    with pytest.warns(TkgWarning, match=r"20 facts lie in 2,527,381 steps.*--date-format seconds"):
        tkg_jax.load(frame)
    assert tkg_jax.load(frame, date_format="seconds", period="day").num_times == 30


def test_hours_without_minutes():
    graph = tkg_jax.load(events(["2009-12-01T05", "2009-12-01T06Z", "2009-12-01T09+01"]), period="1h")
    assert (graph.calendar.label(0), graph.facts[:, 3].tolist()) == ("2009-12-01T05:00", [0, 1, 3])


def test_sparse_first_years_are_no_slips_and_advice_counts_the_rows_that_it_drops():
    days, first_years = pd.date_range("1962", periods=200), pd.date_range("1950-03-01", periods=12, freq="366D")
    assert len(tkg_jax.load(events([*first_years, *days])).facts) == 212
    with pytest.warns(TkgWarning, match="drop 3 rows with --first-date=1950-03-01"):
        tkg_jax.load(events([*pd.date_range("1900", periods=3), *first_years, *days]))
