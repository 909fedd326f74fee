"""The everyday forms of a table read the same as the clean one."""

import csv
import gzip
import io
import time
import zipfile

import numpy as np
import pandas as pd
import pytest

import tkg_jax
from tests.helpers import named_facts

pytestmark = pytest.mark.filterwarnings("ignore::tkg_jax.TkgWarning")  # The names are awkward on purpose.

HEADER = ["subject", "relation", "object", "time"]
ROWS = [
    ["NA", "020", "None", "2014-03-01"],
    ["nan", "20", "null", "2014-03-02"],
    ["007", "20", "7", "2014-03-02"],
    ["Zoë, of Elm; Bay", "#1", 'The "Ash"', "2014-03-05"],
    ["=1+1", "020", "NA", "2014-03-14"],
]
CLEAN = {tuple(row) for row in ROWS}


def text(rows=ROWS, header=HEADER, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return buffer.getvalue()


def dated(form):
    return text([[*row[:3], pd.Timestamp(row[3]).strftime(form)] for row in ROWS])


FORMS = {
    "clean": text(),
    **{f"separator {separator!r}": text(delimiter=separator) for separator in "\t;|"},
    "crlf": text(lineterminator="\r\n"),
    "cr": text(lineterminator="\r"),
    "byte-order mark": "\ufeff" + text(),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "column order": text([row[::-1] for row in ROWS], HEADER[::-1]),
    "header case": text(header=["SUBJECT", "Relation", "oBject", "Time"]),
    "other names": text(header=["head", "predicate", "tail", "date"]),
    "more names": text(header=["source", "relation", "target", "timestamp"]),
    "spaces": text([[f" {cell} " for cell in row] for row in ROWS], [f" {name} " for name in HEADER]),
    "blank lines": "\n" + text().replace("\n", "\n\n"),
    "empty rows": text([[""] * 4, *ROWS, [""] * 4]),
    "title": "Events of March, by subject\nExported;;;\n\n" + text(delimiter=";"),
    "row order": text(ROWS[::-1]),
    "other columns": text([[1, *row, "a note\nof two lines"] for row in ROWS], ["id", *HEADER, "note"]),
    "no last newline": text().rstrip(),
    "decomposed accents": text().replace("ë", "e\u0308"),
    **{form: dated(form) for form in ("%Y%m%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %B %Y")},
    **{form: dated(form) for form in ("%b %d, %Y", "%Y-%m-%dT23:59:59Z", "%Y-%m-%d 01:30:00+01:00", "%d-%b-%Y")},
    "unix": text([[*row[:3], int(pd.Timestamp(row[3]).timestamp())] for row in ROWS]),
}


@pytest.fixture(scope="module")
def clean():
    return tkg_jax.load(pd.DataFrame(ROWS, columns=HEADER))


def assert_same(graph, clean):
    assert named_facts(graph) == CLEAN
    assert (graph.fingerprint, graph.calendar, graph.rows) == (clean.fingerprint, clean.calendar, clean.rows)


@pytest.mark.parametrize("form", FORMS)
def test_text(form, clean, tmp_path):
    (path := tmp_path / "events.csv").write_bytes(FORMS[form].encode())
    assert_same(tkg_jax.load(path), clean)


def zipped(frame, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.csv", text(ROWS[:2]))
        archive.writestr("more/b.tsv", text(ROWS[2:], delimiter="\t"))
        archive.writestr("__MACOSX/._a.csv", b"\0\5")
        archive.writestr("README.txt", "Our events.")


WRITERS = {
    "e.parquet": lambda frame, path: frame.to_parquet(path),
    "e.XLSX": lambda frame, path: workbook(frame, path),
    "e.csv.gz": lambda frame, path: path.write_bytes(gzip.compress(text().encode())),
    "e.zip": zipped,
}


def workbook(frame, path):
    with path.open("wb") as file, pd.ExcelWriter(file, engine="openpyxl") as book:
        pd.DataFrame({"About": ["Our events"]}).to_excel(book, sheet_name="Notes")
        frame.to_excel(book, sheet_name="Events", index=False, startrow=2)
        book.sheets["Events"]["A8"].data_type = "s"


@pytest.mark.parametrize("name", WRITERS)
def test_other_formats(name, clean, tmp_path):
    WRITERS[name](pd.DataFrame(ROWS, columns=HEADER).astype({"time": "datetime64[ns]"}), tmp_path / name)
    assert_same(tkg_jax.load(tmp_path / name), clean)


def test_several_files_and_frames(clean, tmp_path):
    (tmp_path / "a.csv").write_text(text(ROWS[3:]), "utf-8")
    frame = pd.DataFrame(ROWS[:3], columns=HEADER).astype({"subject": "category"}).set_index("time")
    assert_same(tkg_jax.load([tmp_path / "a.csv", frame]), clean)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding_is_never_guessed(encoding, clean, tmp_path):
    (path := tmp_path / "e.csv").write_text(text(), encoding)
    with pytest.raises(tkg_jax.TkgError, match="--encoding"):
        tkg_jax.load(path)
    assert_same(tkg_jax.load(path, encoding=encoding), clean)


def test_columns_can_be_named_or_numbered(clean, tmp_path):
    (path := tmp_path / "e.csv").write_text(text(header=["Who", "Did", "To whom", "When"]), "utf-8")
    options = [f"{role}_column" for role in HEADER]
    assert_same(tkg_jax.load(path, **dict(zip(options, ["who", "Did", "to_whom", 4], strict=True))), clean)
    path.write_text(text(ROWS[1:], ROWS[0]), "utf-8")
    assert_same(tkg_jax.load(path, no_header=True, **dict(zip(options, range(1, 5), strict=True))), clean)


@pytest.mark.parametrize("form", ["unix", "%Y-%m-%dT23:59:59Z", "clean"])
def test_the_machines_zone_is_ignored(form, clean, tmp_path):
    (path := tmp_path / "e.csv").write_text(FORMS[form], "utf-8")
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", "WEST+11")
            time.tzset()
            assert_same(tkg_jax.load(path, date_format="%Y-%m-%d" if form == "clean" else None), clean)
    finally:
        time.tzset()


@pytest.mark.parametrize("seed", range(20))
def test_any_names_survive_any_dialect(seed, tmp_path):
    rng = np.random.default_rng(seed)
    letters = list("ab0é東 ,;|\t\"'#\\\n=")
    rows = [[*(f"<{''.join(rng.choice(letters, 4))}>" for _ in range(3)), f"2020-01-{day:02}"] for day in range(1, 20)]
    dialect = dict(delimiter=rng.choice(list(",;|\t")), quoting=int(rng.integers(2)), lineterminator="\r\n")
    (path := tmp_path / "e.txt").write_bytes(text(rows, **dialect).encode())
    assert named_facts(tkg_jax.load(path)) == set(map(tuple, rows))


@pytest.mark.parametrize("other", ["elm bay", "Elm Bay.", "\uff25lm Bay"])
def test_names_that_look_alike_stay_apart_with_a_warning(other):
    rows = [(name, "visits", "Oak", f"2024-01-{day:02}") for day in range(1, 21) for name in ("Elm Bay", other)]
    with pytest.warns(tkg_jax.TkgWarning, match="1 of the names .* 'Elm Bay'"):
        graph = tkg_jax.load(pd.DataFrame(rows, columns=["subject", "relation", "object", "time"]))
    assert set(graph.entities) == {"Elm Bay", other, "Oak"}
