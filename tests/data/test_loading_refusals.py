import gzip
import zipfile

import pandas as pd
import pytest

import tkg_jax
from tkg_jax import TkgError
from tkg_jax.data.tables import sources

HEADER = "subject,relation,object,time\n"
GOOD = HEADER + "a,r,b,2014-01-01\n\na,r,b,2014-01-02\na,r,b,2014-01-03\n"
INTERVALS = "subject,relation,object,start,end\n"


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        (HEADER, {}, "no complete fact"),
        (GOOD + "a,r,b\n", {}, "e.csv, line 6: expected 4 fields, but found 3"),
        (GOOD + "Elm, North,r,b,2014-01-04\n", {}, "e.csv, line 6: expected 4 fields, but found 5"),
        (GOOD + '"a,r,b,2014-01-04\na,r,b,2014-01-05\n', {}, "e.csv, line 6"),
        (GOOD + '"two\nlines",r,b,2014-01-04\na,r,b,2014-02-30\n', {}, "e.csv, line 8: '2014-02-30' is no possible"),
        ("A title\n" + GOOD + "a,r,b,soon\n", {}, "e.csv, line 7: 'soon'"),
        (GOOD + "a,r,b,2014\n", {}, "line 6: '2014' names a whole year"),
        (HEADER + "a,r,b,03/04/2014\n", {}, "line 2.*day or its month.*--date-format"),
        (HEADER + "a,r,b,13/04/2014\na,r,b,14/04/2014\na,r,b,04/13/2014\n", {}, "line 4"),
        ("who,relation,object,time\n", {}, "no subject column.*--subject-column"),
        ("subject,source,relation,object,time\n", {}, "could each be the subject.*--subject-column"),
        ("subject,relation,object,date,timestamp\n", {}, "--time-column"),
        ("subject,relation,object,time,start,end\n", {}, "--time-column or --start-column"),
        (GOOD, {"time_column": "when"}, "no time column"),
        (GOOD, {"period": "0min"}, "is empty"),
        (GOOD, {"period": "99999 years"}, "longer than any calendar"),
        (GOOD, {"period": "fortnight"}, "Unknown --period"),
        (GOOD, {"period": "year"}, "needs three"),
        (GOOD, {"perod": "year"}, "Did you mean period"),
        (GOOD, {"valid_share": 10.0}, "between 0 and 1"),
        (GOOD, {"test_from": "2015-01-01"}, "leave a split without facts"),
        (
            HEADER + "a,r,b,1000-01-01 00:00\na,r,b,2014-01-01 00:00\n",
            {"period": "15min"},
            "limit of 33,000,000 periods",
        ),
        (
            INTERVALS + "".join(f"a{i},r,b,1000-01-01,2000-01-01\n" for i in range(200)),
            {"period": "day"},
            "limit of 50,000,000",
        ),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_refusal_names_its_cause(content, options, message, tmp_path):
    (path := tmp_path / "e.csv").write_text(content)
    with pytest.raises(TkgError, match=message):
        tkg_jax.load(path, **options)


@pytest.mark.parametrize("suffix", ["zip", "csv.gz", "xlsx", "parquet", "xls"])
def test_a_broken_file(suffix, tmp_path):
    (path := tmp_path / f"e.{suffix}").write_text(GOOD)
    with pytest.raises(TkgError, match=f"e.{suffix} .*[Ss]ave it"):
        tkg_jax.load(path)


def test_the_limit_on_unpacked_size(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "UNPACKED_BYTES", 1000)
    content = GOOD + "\n" * 1_000_000
    (tmp_path / "e.csv.gz").write_bytes(gzip.compress(content.encode()))
    with zipfile.ZipFile(tmp_path / "e.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("e.csv", content)
    for path in tmp_path.iterdir():
        with pytest.raises(TkgError, match="unpacks to more than the limit"):
            tkg_jax.load(path)


def test_the_limit_on_names(tmp_path, monkeypatch):
    monkeypatch.setattr("tkg_jax.data.tables.columns.MAX_IDS", 1)
    (path := tmp_path / "e.csv").write_text(GOOD)
    with pytest.raises(TkgError, match="over 1 different"):
        tkg_jax.load(path)


def test_two_sheets_need_a_choice(tmp_path):
    frame = pd.DataFrame({"subject": "a", "relation": "r", "object": "b", "time": [1, 2, 3, 4]})
    with pd.ExcelWriter(path := tmp_path / "e.xlsx") as book:
        frame.to_excel(book, sheet_name="All")
        frame[:3].to_excel(book, sheet_name="Some")
    with pytest.raises(TkgError, match="--sheet"):
        tkg_jax.load(path)
    assert len(tkg_jax.load(path, sheet="Some").facts) == 3


def test_a_table_too_small_to_split_can_be_inspected(tmp_path):
    (path := tmp_path / "e.csv").write_text(GOOD + HEADER)
    summary = tkg_jax.inspect(path, period="year")
    assert (summary["facts"], summary["splits"]) == (1, {})
    assert summary["rows"]["dropped"] == {"repeats a fact within its period": 2, "repeats the header": 1}
