"""The publishers' files, with invented rows."""

import zipfile

import pandas as pd
import pytest

import tkg_jax
from tests.helpers import named_facts


def write(path, rows, separator="\t"):
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))
    return path


def test_icews_years_overlap_and_differ_in_form(tmp_path):
    header = ["Event ID", "Event Date", "Source Name", "Source Country", "Event Text", "CAMEO Code", "Target Name"]
    rows = [
        [1, "2016-12-30", '"Ace Elm', "Elm", "Consult", "040", "Ash"],
        [2, "2017-01-02", "Elm", "", "Host", "043", "Ash"],
    ]
    with zipfile.ZipFile(tmp_path / "2016.tab.zip", "w") as archive:
        archive.write(write(tmp_path / "2016.tab", [header, *rows]), "2016.tab")
    later = [[2, "1/2/2017", "Elm", "", "Host", "Ash"], [3, "1/3/2017", "Elm", "", '"Arrest, detain"', "Fern"]]
    write(tmp_path / "2017.tab", [[name for name in header if name != "CAMEO Code"], *later])
    graph = tkg_jax.load([tmp_path / "2016.tab.zip", tmp_path / "2017.tab"])
    assert named_facts(graph) == {
        ('"Ace Elm', "Consult", "Ash", "2016-12-30"),
        ("Elm", "Host", "Ash", "2017-01-02"),
        ("Elm", "Arrest, detain", "Fern", "2017-01-03"),
    }
    assert graph.rows == {"read": 4, "kept": 3, "dropped": {"repeats a row of an earlier table": 1}}


@pytest.mark.parametrize("width", [57, 58, 61])
def test_gdelt(width, tmp_path):
    def row(day, subject, code, object_):
        cells = {0: 900 + day, 1: f"2019010{day}", 6: subject, 26: code, 16: object_, 59: f"20190105{day:02}1500"}
        return [cells.get(column, "") for column in range(width)]

    rows = [
        row(1, "", "010", "ASH"),
        row(1, "ELM", "020", "ASH"),
        row(2, "ELM", "20", "ASH"),
        row(3, "ASH", "0211", "ELM"),
    ]
    path = write(tmp_path / "20190105.export.CSV", [*rows, row(4, "ELM", "010", "")])
    assert tkg_jax.load([path, path]).counts.tolist() == [2, 2, 2], "equal rows of two files are two events"
    graph = tkg_jax.load(path)
    assert {fact[1::2] for fact in named_facts(graph)} == {
        ("020", "2019-01-01"),
        ("20", "2019-01-02"),
        ("0211", "2019-01-03"),
    }
    assert graph.rows["dropped"] == {"blank object": 1, "blank subject": 1}
    if width == 61:
        assert ("ASH", "0211", "ELM", "2019-01-05T03:15") in named_facts(tkg_jax.load(path, period="15min"))


def test_polecat_alone_reads_none_as_missing(tmp_path):
    rows = [[f"2023-05-0{day}", "AID", "Elm", "Ash"] for day in (1, 2, 3)]
    rows += [["2023-05-04", "AID", "Elm", "None"], ["", "AID", "Elm", "Fern"]]
    path = write(tmp_path / "p.txt", [["Event Date", "Event Type", "Actor Name", "Recipient Name"], *rows])
    assert tkg_jax.load(path).rows["dropped"] == {"blank object": 1, "blank time": 1}
    assert "None" in tkg_jax.load(write(path, [["time", "relation", "subject", "object"], *rows])).entities


def test_acled_ignores_the_upload_time_and_mirrors_on_request(tmp_path):
    header = ["EVENT_DATE", "YEAR", "EVENT_TYPE", "ACTOR1", "ACTOR2", "SOURCE", "TIMESTAMP"]
    rows = [
        [f'"{day} January 2023"', 2023, "Battles", '"Elm, North"', "Ash", "Radio", 1700000000] for day in (29, 30, 31)
    ]
    path = write(tmp_path / "a.csv", [header, *rows, ["1 February 2023", 2023, "Riots", "Elm", '""', "", 1]], ",")
    graph = tkg_jax.load(path)
    assert named_facts(graph) == {("Elm, North", "Battles", "Ash", f"2023-01-{day}") for day in (29, 30, 31)}
    assert named_facts(tkg_jax.load(path, mirror=True)) == named_facts(graph) | {
        (o, r, s, t) for s, r, o, t in named_facts(graph)
    }


@pytest.mark.parametrize("zone", ["UTC", "America/Montreal", "Asia/Tokyo"])
def test_tgb_midnights_and_quantiles(zone, tmp_path):
    days = pd.date_range("2020-03-01", periods=20, tz=zone)
    rows = [[int(day.timestamp()), 5, 7, 0] for day in days]
    graph = tkg_jax.load(
        write(tmp_path / "tkgl-x_edgelist.csv", [["date", "head", "tail", "relation_type"], *rows], ",")
    )
    assert named_facts(graph) == {("5", "0", "7", day.strftime("%Y-%m-%d")) for day in days}
    assert [len(graph.train), len(graph.valid), len(graph.test)] == [14, 3, 3]


@pytest.mark.parametrize("header", ["head,relation_type,tail,timestamp", "src,relation,dst,ts", "a,b,c,date"])
def test_a_header_like_tgbs_brings_none_of_its_rules(header, tmp_path):
    days = pd.date_range("2020-03-01", periods=20).strftime("%Y-%m-%d")
    path = write(tmp_path / "e.csv", [[header], *(["a", "r", "b", f"{day} 18:00"] for day in days)], ",")
    graph = tkg_jax.load(path, subject_column=1, relation_column=2, object_column=3)
    assert named_facts(graph) == {("a", "r", "b", day) for day in days}
    assert [len(graph.train), len(graph.valid), len(graph.test)] == [16, 2, 2]


def test_tgb_years(tmp_path):
    rows = [["ts", "head", "tail", "relation_type"], *([year, "Q1", "Q2", "P6"] for year in (1900, 1950, 2020))]
    summary = tkg_jax.inspect(write(tmp_path / "tkgl-y_edgelist.csv", rows, ","))
    assert (summary["first"], summary["last"], summary["times"]) == ("1900", "2020", 121)


def intervals(*spans):
    rows = [[f"s{number}", "r", "o", *span] for number, span in enumerate(spans)]
    return pd.DataFrame(rows, columns=["subject", "relation", "object", "start", "end"])


def test_intervals():
    frame = intervals(
        ("1926-##-##", "1928-03-07"),
        ("19##-##-##", "1901-##-##"),
        ("-415-##-##", "-415-##-##"),
        ("####-##-##", "+1541-00-00T00:00:00Z"),
        ("1927-##-##", "####-##-##"),
        ("1950-##-##", "1940-##-##"),
        ("####-##-##", ""),
    )
    graph = tkg_jax.load(frame)
    years = {"s0": [1926, 1927, 1928], "s1": [1900, 1901], "s2": [-415], "s3": [1541], "s4": [1927, 1928]}
    assert {(s, int(t)) for s, _, _, t in named_facts(graph)} == {(s, year) for s in years for year in years[s]}
    assert graph.rows == {"read": 7, "kept": 5, "dropped": {"blank time": 1, "ends before it starts": 1}}


def test_a_random_split_keeps_an_interval_and_its_mirror_together():
    graph = tkg_jax.load(intervals(*[(2000, 2010)] * 30), split="random", mirror=True)
    rows = [set(graph.split(split)[:, [0, 2]].max(axis=1)) for split in ("train", "valid", "test")]
    assert list(map(len, rows)) == [24, 3, 3]
    assert len(set.union(*rows)) == 30
