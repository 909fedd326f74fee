"""The oddities of real exports, on invented rows: each is read rightly, or gets a message whose remedy works."""

import csv
import json
import re
import shlex
import warnings

import pandas as pd
import pytest

import tkg_jax
from tests.helpers import gdelt_row, named_facts, write_rows
from tkg_jax import TkgError, TkgWarning
from tkg_jax.data.tables import text

pytestmark = pytest.mark.filterwarnings("error::tkg_jax.TkgWarning")

HEADER = ["subject", "relation", "object", "date"]
DAYS = [f"2020-05-{day:02}" for day in range(1, 21)]
ROWS = [["Elm", "visits", "Ash", day] for day in DAYS]
UCDP = ["id", "year", "type_of_violence", "side_a", "side_b", "date_start", "date_end"]
BATTLES = [
    [month, year, 1, "Elm", "Ash", f"{year}-0{month}-15 00:00:00.000", f"{year}-0{month}-16 00:00:00.000"]
    for year in (2018, 2019, 2020)
    for month in range(1, 5)
]
SIDES = dict(subject_column="side_a", relation_column="type_of_violence", object_column="side_b")
NUMBERS = dict(subject_column=1, relation_column=2, object_column=3, time_column=4)


@pytest.fixture
def table(tmp_path):
    return lambda *rows: write_rows(tmp_path / "e.csv", rows)


@pytest.fixture
def following(command):
    """Inspects a file, and again with the first remedy that the message offers. Returns that and the summary."""

    def inspect(path, remedy):
        with warnings.catch_warnings():
            warnings.simplefilter("always", TkgWarning)
            _, _, message = command("inspect", path)
            assert message.count("\n") == 1 and path.name in message
            status, out, errors = command("inspect", path, "--json", *shlex.split(re.search(remedy, message)[0]))
        assert status == 0 and not re.search(remedy, errors)
        return message, json.loads(out)

    return inspect


@pytest.mark.parametrize("options", [{}, SIDES])
def test_ucdp_is_read_by_its_days(table, options):
    graph = tkg_jax.load(table(UCDP, *BATTLES), **options)
    assert named_facts(graph) == {("Elm", "state-based conflict", "Ash", row[5][:10]) for row in BATTLES}


@pytest.mark.parametrize("finer", ["date_seen", "eventDate", "When"])
def test_a_coarse_time_beside_a_finer_one(table, finer):
    rows = [[f"s{n}", "r", "o", day[:4], day] for n, day in enumerate(row[5] for row in BATTLES)]
    path = table([*HEADER[:3], "Year", finer], *rows)
    with pytest.warns(TkgWarning, match=f"whole years.*'{finer}' may be finer.*--time-column"):
        tkg_jax.load(path)
    assert [tkg_jax.load(path, time_column=name).calendar.unit for name in ("year", finer)] == ["year", "day"]


def test_rows_that_fall_together(table):
    with pytest.warns(TkgWarning, match="12 rows fall together into 3 facts"):
        tkg_jax.load(table(UCDP, *BATTLES), time_column="year")
    assert len(tkg_jax.load(table(UCDP, *BATTLES), period="year").facts) == 3


def test_a_row_of_tags_is_counted(table):
    tags = ["", "#date+year", "", "#group+name+first", "#group +name", "#date+start", "#date+end"]
    assert tkg_jax.load(table(UCDP, tags, *BATTLES)).rows == {"read": 13, "kept": 12, "dropped": {"holds #tags": 1}}
    assert tkg_jax.load(table(HEADER, *(["#a", "#b", "#c", day] for day in DAYS))).entities == ("#a", "#c")


@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        [[2, 0, 1, time] for time in range(4, 24)],
        [list("wxyz"), *ROWS],
        [range(4), *([5, 6, 7, t] for t in range(20))],
    ],
    ids=["names", "ids", "a header", "a header of numbers"],
)
def test_numbered_columns_lose_no_row(table, rows):
    numbers = {f"{role}_column": n for n, role in enumerate([*HEADER[:3], "time"], 1)}
    if rows[0] == range(4):
        numbers = {option: number - 1 for option, number in numbers.items()}  # These are its names.
    assert tkg_jax.load(table(*rows), **numbers).rows == {"read": 20, "kept": 20, "dropped": {}}


@pytest.mark.parametrize("date", ["", "2020-13-01"])
def test_a_first_row_with_a_bad_date_is_not_lost_in_silence(table, date):
    path = table(["Oak", "visits", "Ash", date], *ROWS)
    if date:
        with pytest.raises(TkgError, match="line 1"):
            tkg_jax.load(path, **NUMBERS)
    else:
        assert tkg_jax.load(path, **NUMBERS).rows["dropped"] == {"blank time": 1}


def test_a_first_row_is_known_by_the_users_date_format(table):
    path = table(*(["a", "r", "b", f"{day}-May-20"] for day in range(1, 6)))
    assert tkg_jax.load(path, date_format="%d-%b-%y", **NUMBERS).rows["kept"] == 5


def test_rows_above_the_header_and_rows_without_a_fact_are_counted(table):
    rows = [[*row, "note"] for row in [ROWS[0], HEADER, *ROWS[1:], [""] * 4]]
    path = table(["Exported", "", "", DAYS[0]], *rows, [""] * 5)
    with pytest.raises(TkgError, match="line 2: a fact stands above the header"):
        tkg_jax.load(path)
    account = tkg_jax.load(path, skip_bad_lines=True).rows
    assert account == {"read": 21, "kept": 19, "dropped": {"bad line": 1, "blank subject": 1}}


def test_events_with_one_actor(table, following):
    path = table(HEADER, *ROWS[:3], *(["Elm", "protests", "", day] for day in DAYS), ["", "hit", "Ash", DAYS[0]])
    message, summary = following(path, "--keep-one-sided")
    assert "21 of 24 rows are dropped" in message and summary["rows"]["kept"] == 24
    facts = named_facts(tkg_jax.load(path, keep_one_sided=True))
    assert {("Elm", "protests", "(nobody)", DAYS[5]), ("(nobody)", "hit", "Ash", DAYS[0])} < facts


def test_a_remedy_that_is_in_use_is_not_offered(table):
    with pytest.warns(TkgWarning, match=r"20 \(blank subject\)\. Check the columns\.$"):
        tkg_jax.load(table(HEADER, *ROWS, *(["", "rains", "", day] for day in DAYS)), keep_one_sided=True)


@pytest.mark.parametrize("marker", ["NA", "NULL", "None; None", "#N/A", "-", r"\N"])
def test_a_marker_for_missing(table, following, marker):
    path = table(HEADER, *ROWS, *(["Elm", "visits", marker, day] for day in DAYS[:2]))
    message, summary = following(path, r"--missing=\S+(?=\.)")
    assert f"line 22: {marker!r}" in message
    assert (summary["entities"], summary["rows"]["dropped"]) == (2, {"blank object": 2})
    assert following(path, r"--as-name=.+(?=\.)")[1]["entities"] == 3
    assert tkg_jax.load(path, as_name=marker).reading == {"as_name": [marker]}


def test_a_marker_in_place_of_a_date(table, following):
    _, summary = following(table(HEADER, *ROWS, ["Elm", "visits", "Ash", "NA"]), "--missing=NA")
    assert summary["rows"]["dropped"] == {"blank time": 1}


@pytest.mark.parametrize(("name", "cause"), [("42", "'042' and '42'"), ("42.0", "zeros")])
def test_a_spreadsheet_has_changed_a_name(table, name, cause):
    with pytest.warns(TkgWarning, match=f"line 22: (?=.*spreadsheet).*{cause}"):
        graph = tkg_jax.load(table(HEADER, *(["a", "042", "b", day] for day in DAYS), ["a", name, "b", DAYS[0]]))
    assert graph.relations == ("042", name)


@pytest.mark.parametrize("fraction", ["", ".75"])
def test_a_spreadsheets_day_numbers(table, following, fraction):
    path = table(HEADER, *(["a", "r", "b", f"{43831 + day}{fraction}"] for day in range(5)))
    message, summary = following(path, "--date-format excel")
    assert "spreadsheet" in message and (summary["first"], summary["last"]) == ("2020-01-01", "2020-01-05")
    assert fraction or tkg_jax.inspect(path, date_format="step")["first"] == 43831


@pytest.mark.parametrize("stray", ["9999-12-31", "2021-05-09", "1900-01-01"])
def test_a_stray_date(table, following, stray):
    path = table(HEADER, *ROWS[:4], ["Oak", "visits", "Ash", stray], *ROWS[4:])
    message, summary = following(path, r"--(first|last)-date=[\d-]+")
    assert f"line 6: '{stray}' lies far" in message
    assert (summary["times"], summary["entities"], summary["rows"]["read"]) == (20, 2, 21)


def test_one_remedy_removes_the_strays_on_both_sides(table, following):
    path = table(HEADER, *ROWS, ["a", "r", "b", "1900-01-01"], ["a", "r", "b", "9999-01-01"])
    assert following(path, r"--\w+-date=.*\d")[1]["times"] == 20


def test_a_year_among_days(table):
    path = table(HEADER, *ROWS, ["a", "r", "b", "2021"])
    with pytest.raises(TkgError, match=r"line 22: .*train with a longer --period"):
        tkg_jax.load(path)
    assert tkg_jax.inspect(path, period="year")["facts"] == 2


@pytest.mark.parametrize(
    ("times", "options", "kept"),
    [
        (DAYS, dict(first_date="3 May 2020", last_date="2020-05-07"), DAYS[2:7]),
        (
            ["2019-12-31", *DAYS[:2], "2020-12-31 23:30", "2021-01-01"],
            dict(first_date=2020, last_date=2020),
            [*DAYS[:2], "2020-12-31"],
        ),
        (range(20), dict(first_date=0, last_date="3"), [0, 1, 2, 3]),
    ],
)
def test_the_first_and_last_date_are_included(table, times, options, kept):
    graph = tkg_jax.load(table(HEADER, *(["a", "r", "b", time] for time in times)), **options)
    assert sorted(fact[3] for fact in named_facts(graph)) == kept


@pytest.mark.parametrize("form", ["%d-%b-%y", "%d/%m/%y", "%d.%m.%y %H:%M", "%B %d, %y"])
def test_two_digit_years(table, following, form):
    path = table(HEADER, *(["a", "r", "b", pd.Timestamp(day).strftime(form)] for day in DAYS))
    _, summary = following(path, r"--date-format ('.+?'|\S+%y)")
    assert (summary["first"], summary["last"]) == (DAYS[0], DAYS[-1])


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%d.%m.%Y %I:%M %p"])
def test_the_format_offered_for_an_ambiguous_date_fits_it(table, following, form):
    path = table(HEADER, *(["a", "r", "b", pd.Timestamp(day).strftime(form)] for day in DAYS[:4]))
    assert following(path, r"--date-format ('.+?'|\S+%Y)")[1]["last"] == DAYS[3]


def test_naming_the_columns_settles_no_date(table):
    path = table(list("wxyz"), *(["a", "r", "b", f"0{day}/04/2020"] for day in range(1, 4)))
    with pytest.raises(TkgError, match="day or its month"):
        tkg_jax.load(path, subject_column="w", relation_column="x", object_column="y", time_column="z")
    path = table([*"wxy", "date"], *(["a", "r", "b", f"{day} 18:00"] for day in DAYS))
    assert tkg_jax.inspect(path, subject_column="w", relation_column="x", object_column="y")["first"] == DAYS[0]


def test_icews_dates_that_a_spreadsheet_has_respelled(table, following):
    header = ["Source Name", "Event Text", "Target Name", "Event Date"]
    assert tkg_jax.inspect(table(header, *(["a", "r", "b", f"3/{day}/2017"] for day in (1, 2))))["last"] == "2017-03-02"
    path = table(header, *(["a", "r", "b", f"0{day}.03.2017"] for day in (1, 2)))
    assert following(path, r"--date-format \S+%Y")[1]["last"] == "2017-03-02"


def test_options_leave_gdelts_layout_whole(table):
    rows = [gdelt_row(day, "ELM", code, "ASH") for day, code in zip(DAYS, ["042", "190"] * 3, strict=False)]
    assert tkg_jax.load(table(*rows), relation_column="EventRootCode").relations == ("04", "19")
    assert tkg_jax.load(table(*([*row, ""] for row in rows))).relations == ("042", "190")
    with pytest.raises(TkgError, match="Did you mean EventRootCode"):
        tkg_jax.load(table(*rows), relation_column="EventRoot")
    names = {1: "SQLDATE", 6: "Actor1Name", 16: "Actor2Name", 26: "EventCode", 59: "DATEADDED"}
    graph = tkg_jax.load(table([names.get(n, f"c{n}") for n in range(61)], *rows), period="15min")
    assert sorted(fact[3] for fact in named_facts(graph)) == [f"{day}T12:15" for day in DAYS[:6]]


def test_edge_lists(table, following):
    rows = [[1388534400 + 86400 * n, n % 3, 3, n % 2] for n in range(8)]
    graph = tkg_jax.load(table(["ts", "src", "dst", "relation_type"], *rows))
    assert (len(graph.facts), graph.relations) == (8, ("0", "1"))
    path = table(["time", "src", "dst", "weight"], *rows)
    with pytest.warns(TkgWarning, match="no relation column.*'weight'"):
        graph = tkg_jax.load(path)
    assert (len(graph.facts), graph.relations) == (8, ("links to",))
    assert tkg_jax.load(path, implied_relation="pays").relations == ("pays",)
    with pytest.raises(TkgError, match="--implied-relation"):
        tkg_jax.load(path := table(["time", "subject", "object", "verb"], *rows))
    assert tkg_jax.load(path, implied_relation="pays").relations == ("pays",)


def test_a_folder_of_exports(tmp_path):
    write_rows(tmp_path / "1.csv", [HEADER, *ROWS[:12]])
    write_rows(tmp_path / "2.tab", [HEADER, *ROWS[12:]], delimiter="\t")
    for note in "README.txt", "LICENSE", "MANIFEST.TXT":
        (tmp_path / note).write_text("Our events.")
    assert named_facts(tkg_jax.load(tmp_path)) == set(map(tuple, ROWS))
    write_rows(tmp_path / "licensing_deals.csv", [HEADER, ["Oak", "licenses", "Ash", DAYS[0]]])
    (tmp_path / "older").mkdir()
    assert "Oak" in tkg_jax.load(tmp_path).entities
    write_rows(tmp_path / "older" / "0.csv", [HEADER, *ROWS])
    with pytest.raises(TkgError, match=r"0\.csv lies in a subfolder"):
        tkg_jax.load(tmp_path)


@pytest.mark.parametrize("cell", ["x" * 200_000, "two\nlines" * 30_000], ids=["one line", "many"])
def test_a_long_cell(table, cell, monkeypatch):
    path, limit = table([*HEADER, "story"], *([*row, cell] for row in ROWS[:3])), csv.field_size_limit()
    assert len(tkg_jax.load(path).facts) == 3 and csv.field_size_limit() == limit
    monkeypatch.setattr(text, "MAX_CELL", 150_000)
    monkeypatch.setattr(text, "_TOP_CHARACTERS", 1000)
    with pytest.raises(TkgError, match=r"line 2: .*shorten the cell"):
        tkg_jax.load(path)


def test_a_long_cell_in_the_first_row_of_a_table_without_a_header(table):
    path = table(["x" * 200_000, *ROWS[0]], *(["x", *row] for row in ROWS[1:]))
    numbers = {option: number + 1 for option, number in NUMBERS.items()}
    assert tkg_jax.load(path, no_header=True, **numbers).rows["kept"] == 20


def test_too_many_rows_are_refused_before_any_is_read(table, monkeypatch):
    monkeypatch.setattr("tkg_jax.data.tables.columns.MAX_FACTS", 200)
    assert tkg_jax.load(table(HEADER, *ROWS * 10), period="day").rows["read"] == 200
    with pytest.raises(TkgError, match="over 200 rows"):
        tkg_jax.load(table(HEADER, ["a broken row"], *ROWS * 20))


def test_a_table_without_a_fact_gives_its_reasons(table):
    rows = [["a", "r", "", DAYS[0], DAYS[1]], ["a", "r", "b", DAYS[1], DAYS[0]], ["a", "r", "b", "", ""]]
    reasons = r"1 dropped \(blank object\), 1 dropped \(blank time\), 1 dropped \(ends before it starts\)"
    with pytest.raises(TkgError, match=f"3 rows read: 0 kept, {reasons}"):
        tkg_jax.load(table([*HEADER[:3], "start", "end"], *rows))
