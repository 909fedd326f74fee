"""From text files, workbooks, Parquet and DataFrames to the same thing: the fact's columns, as text."""

import codecs
import csv
import datetime
import io
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tkg_jax.data.cells import Cells
from tkg_jax.data.graph import MAX_FACTS
from tkg_jax.data.tables.layouts import Header, Layout, find_header
from tkg_jax.data.tables.sources import Source, open_sources, unpacking
from tkg_jax.errors import TkgError, import_extra, require, require_choice
from tkg_jax.reading import Reading

TableData = str | os.PathLike[str] | pd.DataFrame

_SEPARATORS = "\t,;|"
_TOP_LINES, _LONGEST_LINE = 100, 100_000
_CHUNK = 500
"""Rows at a time: few, so that their cells are still in the processor's cache when they are looked up."""


class Table(NamedTuple):
    layout: Layout
    cells: Cells
    """A column per role. Empty rows are gone."""
    repeated_headers: int = 0


@dataclass(frozen=True)
class TableReader:
    reading: Reading
    partial: bool = False
    clock: bool = False
    """See `find_header`."""

    def read(self, data: TableData) -> Iterator[Table]:
        if isinstance(data, pd.DataFrame):
            frame = data.reset_index(allow_duplicates=True) if any(data.index.names) else data
            header = self._header("The DataFrame", [(0, "", list(map(str, frame.columns)))])
            yield _typed("The DataFrame", header, frame.iloc[:, list(header.positions.values())], 0)
            return
        for source in open_sources(Path(data).expanduser()):
            require(source.suffix not in (".xls", ".ods"), f"{source.label} cannot be read. Save it as .xlsx or .csv.")
            readers = {".parquet": self._parquet, ".pq": self._parquet, ".xlsx": self._excel, ".xlsm": self._excel}
            with unpacking(source.label):
                yield readers.get(source.suffix, self._text)(source)

    def _header(self, label: str, candidates: Iterable[tuple[int, str, Sequence[str]]]) -> Header:
        return find_header(label, candidates, self.reading, partial=self.partial, clock=self.clock)

    def _parquet(self, source: Source) -> Table:
        parquet = import_extra("pyarrow.parquet", "parquet")
        try:
            file = parquet.ParquetFile(source.stream)
            require(file.metadata.num_rows <= MAX_FACTS, f"{source.label} has over {MAX_FACTS:,} rows. Use a part.")
            header = self._header(source.label, [(0, "", file.schema_arrow.names)])
            names = [header.cells[position] for position in header.positions.values()]
            frame = file.read(names).to_pandas(ignore_metadata=True)[names]
        except (import_extra("pyarrow", "parquet").ArrowException, OSError) as error:
            raise TkgError(f"{source.label} is no readable Parquet file: {error}. Save it again.") from None
        return _typed(source.label, header, frame, 1)

    def _excel(self, source: Source) -> Table:
        import_extra("openpyxl", "excel")
        try:
            sheets = pd.read_excel(source.stream, None, header=None, dtype=object, na_filter=False, engine="openpyxl")
        except (ValueError, KeyError, OSError, SyntaxError) as error:
            raise TkgError(f"{source.label} is no readable workbook: {error}. Save it again.") from None
        if self.reading.sheet is not None:
            require_choice("sheet", self.reading.sheet, sheets)
            sheets = {self.reading.sheet: sheets[self.reading.sheet]}

        def header_of(name: str) -> Header:
            rows = enumerate(sheets[name].head(_TOP_LINES).to_numpy(), 1)
            return self._header(f"{source.label}:{name}", ((n, "", list(map(text_of, row))) for n, row in rows))

        fitting = []
        for name in sheets:
            with suppress(TkgError):
                header_of(name)
                fitting.append(name)
        require(len(fitting) < 2, f"{source.label} has facts on the sheets {fitting}. Choose one with --sheet.")
        name = fitting[0] if fitting else max(sheets, key=lambda name: sheets[name].size)
        header = header_of(name)
        frame = sheets[name].iloc[header.lines_above :, list(header.positions.values())]
        return _typed(f"{source.label}:{name}", header, frame, header.lines_above + 1)

    def _text(self, source: Source) -> Table:
        try:
            encoding = codecs.lookup(self.reading.encoding or "utf-8").name
            text = io.TextIOWrapper(source.stream, "utf-8-sig" if encoding == "utf-8" else encoding, newline="")
        except LookupError:
            raise TkgError(f"Unknown --encoding {self.reading.encoding!r}. Try cp1252 or utf-16.") from None
        try:
            top = enumerate(islice(iter(lambda: text.readline(_LONGEST_LINE), ""), _TOP_LINES), 1)
            splits = ((n, s, _split(line, s)) for n, line in top for s in sorted(_SEPARATORS, key=line.count)[::-1])
            header = self._header(source.label, splits)
            columns = _Columns(header)
            for lines, rows in _chunks(source.label, text, header):
                columns.add(lines, zip(*rows, strict=True))
            return columns.table(source.label, "line")
        except UnicodeError as error:
            near = f" near {error.object[max(error.start - 20, 0) : error.end + 20]!r}" if error.args[1:] else ""  # type: ignore[attr-defined]
            raise TkgError(
                f"{source.label} is not {encoding.upper()} text{near}. "
                f"Name its encoding, as in --encoding cp1252 or --encoding utf-16."
            ) from None


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.rstrip("\r\n")], delimiter=separator, skipinitialspace=True), [])


def _is_unquoted(header: Header) -> bool:
    return header.layout.stray_quotes and header.separator == "\t"


def _chunks(label: str, text: io.TextIOWrapper, header: Header) -> Iterator[tuple[list[int], list[tuple[str, ...]]]]:
    """Line numbers and fact cells. Unlike pandas, `csv` tells a short row from a blank cell, and counts true lines."""
    width, needed, pick = len(header.cells), max(header.positions.values()), itemgetter(*header.positions.values())
    lines: list[int] = []
    rows: list[tuple[str, ...]] = []
    for line, cells in _records(label, text, header):
        if len(cells) != width and (len(cells) <= needed or any(map(str.strip, cells[width:]))):
            if any(map(str.strip, cells)):
                problem = f"expected {width} fields, but found {len(cells)}"
                raise TkgError(
                    f"{label}, line {line}: {problem}. Correct that line, and quote any separator in a name."
                )
            continue
        lines.append(line)
        rows.append(pick(cells))
        if len(rows) == _CHUNK:
            yield lines, rows
            lines, rows = [], []
    if rows:
        yield lines, rows


def _records(label: str, text: io.TextIOWrapper, header: Header) -> Iterator[tuple[int, list[str]]]:
    # A quote that is never closed swallows the lines below it, so a file with such records is checked strictly.
    for strict in False, True:
        text.seek(0)
        reader = csv.reader(
            islice(text, header.lines_above, None),
            delimiter=header.separator,
            skipinitialspace=True,
            quoting=csv.QUOTE_NONE if _is_unquoted(header) else csv.QUOTE_MINIMAL,
            strict=strict,
        )
        line, records = header.lines_above + 1, 0
        try:
            for cells in reader:
                if not strict:
                    yield line, cells
                line, records = header.lines_above + reader.line_num + 1, records + 1
        except csv.Error as error:
            raise TkgError(f"{label}, line {line}: {error}. Close the quote that opens there.") from None
        if records == reader.line_num:
            return


def text_of(value: Any) -> str:
    """A typed cell as it would be written."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode()
    if pd.isna(value) is True:
        return ""
    if isinstance(value, datetime.date):
        return value.isoformat()
    return str(int(value)) if isinstance(value, float | np.floating) and value % 1 == 0 else str(value)


def _typed(label: str, header: Header, frame: pd.DataFrame, first_row: int) -> Table:
    columns = _Columns(header)
    try:
        columns.add(first_row + np.arange(len(frame)), [frame.iloc[:, i] for i in range(frame.shape[1])])
        return columns.table(label, "row")
    except (TypeError, UnicodeError) as error:
        raise TkgError(f"{label} has a cell that is no name or date: {error}. Give one value per cell.") from None


class _Columns:
    """Gathers the fact's columns, holding each distinct text once."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self._lines: list[np.ndarray] = [np.zeros(0, int)]
        self._codes: dict[str, list[np.ndarray]] = {role: [np.zeros(0, np.int32)] for role in header.positions}
        self._values: dict[str, dict[Any, int]] = {role: defaultdict(count().__next__) for role in header.positions}

    def add(self, lines: Sequence[int] | np.ndarray, columns: Iterable[pd.Series | tuple[str, ...]]) -> None:
        self._lines.append(np.asarray(lines))
        for (role, known), column in zip(self._values.items(), columns, strict=True):
            if isinstance(column, pd.Series):
                codes, values = pd.factorize(column, use_na_sentinel=False)
                self._codes[role].append(np.fromiter(map(known.__getitem__, values), np.int32)[codes])
            else:
                self._codes[role].append(np.fromiter(map(known.__getitem__, column), np.int32))

    def table(self, label: str, unit: str) -> Table:
        frame = pd.DataFrame({role: self._column(role) for role in self._codes}, np.concatenate(self._lines))
        names = [self._clean(self._header.cells[position]) for position in self._header.positions.values()]
        is_header = np.logical_and.reduce([frame[role] == name for role, name in zip(frame, names, strict=True)])
        is_header &= not any(character.isdigit() for character in "".join(names[3:]))
        return Table(self._header.layout, Cells(label, frame[~is_header], unit), int(is_header.sum()))

    def _column(self, role: str) -> pd.Categorical:
        codes, texts = pd.factorize(np.array([self._clean(text_of(value)) for value in self._values[role]], object))
        return pd.Categorical.from_codes(codes[np.concatenate(self._codes[role])], pd.Index(texts, dtype=object))

    def _clean(self, text: str) -> str:
        text = text.strip()
        if text[:1] == text[-1:] == '"' and _is_unquoted(self._header) and '"' not in text[1:-1].replace('""', ""):
            text = text[1:-1].replace('""', '"').strip()
        return "" if text == self._header.layout.missing else unicodedata.normalize("NFC", text)
