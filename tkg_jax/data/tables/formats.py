"""From text files, workbooks, Parquet and DataFrames to the same thing: the fact's columns, as text."""

import codecs
import csv
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from pathlib import Path

import pandas as pd

from tkg_jax._util.errors import TkgError, import_extra, require, require_choice
from tkg_jax._util.reading import Reading
from tkg_jax.data.tables.columns import Columns, Table, is_unquoted, require_rows, text_of
from tkg_jax.data.tables.header import Candidate, Header, find_header
from tkg_jax.data.tables.sources import Source, open_sources, unpacking

TableData = str | os.PathLike[str] | pd.DataFrame

MAX_CELL = 50_000_000
"""The limit on a cell's characters. It stops a quote that is never closed from filling the memory."""

_SEPARATORS = "\t,;|"
_TOP_LINES, _TOP_CHARACTERS = 100, 1_000_000
"""The header is looked for within these."""
_BLOCK_BYTES = 1 << 20
_CHUNK = 500
"""Rows at a time: few, so that their cells are still in the processor's cache when they are looked up."""


@dataclass(frozen=True)
class TableReader:
    reading: Reading
    partial: bool = False
    clock: bool = False
    """See `find_header`."""

    def read(self, data: TableData) -> Iterator[Table]:
        if isinstance(data, pd.DataFrame):
            frame = data.reset_index(allow_duplicates=True) if any(data.index.names) else data
            header = self._header("The DataFrame", [Candidate(0, "", list(map(str, frame.columns)))])
            yield self._typed(
                "The DataFrame", header, frame.iloc[:, list(header.positions.values())].reset_index(drop=True), 0
            )
            return
        for source in open_sources(Path(data).expanduser()):
            require(source.suffix not in (".xls", ".ods"), f"{source.label} cannot be read. Save it as .xlsx or .csv.")
            readers = {".parquet": self._parquet, ".pq": self._parquet, ".xlsx": self._excel, ".xlsm": self._excel}
            with unpacking(source.label):
                yield readers.get(source.suffix, self._text)(source)

    def _header(self, label: str, candidates: Iterable[Candidate]) -> Header:
        return find_header(label, candidates, self.reading, partial=self.partial, clock=self.clock)

    def _typed(self, label: str, header: Header, frame: pd.DataFrame, first_row: int) -> Table:
        """`frame` has the header's columns of a fact, and its index counts the rows from 0."""
        columns = Columns(label, header, self.reading)
        try:
            columns.add(first_row + frame.index.to_numpy(), [frame.iloc[:, i] for i in range(frame.shape[1])])
            return columns.table("row")
        except (TypeError, UnicodeError) as error:
            raise TkgError(f"{label} has a cell that is no name or date: {error}. Give one value per cell.") from None

    def _parquet(self, source: Source) -> Table:
        parquet = import_extra("pyarrow.parquet", "parquet")
        try:
            file = parquet.ParquetFile(source.stream)
            require_rows(source.label, file.metadata.num_rows)
            header = self._header(source.label, [Candidate(0, "", file.schema_arrow.names)])
            names = [file.schema_arrow.names[position] for position in header.positions.values()]
            frame = file.read(names).to_pandas(ignore_metadata=True)[names]
        except (import_extra("pyarrow", "parquet").ArrowException, OSError) as error:
            raise TkgError(f"{source.label} is no readable Parquet file: {error}. Save it again.") from None
        return self._typed(source.label, header, frame, 1)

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
            return self._header(
                f"{source.label}:{name}", (Candidate(n, "", list(map(text_of, row))) for n, row in rows)
            )

        fitting = []
        for name in sheets:
            with suppress(TkgError):
                header_of(name)
                fitting.append(name)
        require(len(fitting) < 2, f"{source.label} has facts on the sheets {fitting}. Choose one with --sheet.")
        name = fitting[0] if fitting else max(sheets, key=lambda name: sheets[name].size)
        header = header_of(name)
        rows = sheets[name].iloc[header.lines_above :]
        frame = rows[(rows != "").any(axis=1)].iloc[:, list(header.positions.values())]
        return self._typed(f"{source.label}:{name}", header, frame, 1)

    def _text(self, source: Source) -> Table:
        try:
            encoding = codecs.lookup(self.reading.encoding or "utf-8").name
            text = io.TextIOWrapper(source.stream, "utf-8-sig" if encoding == "utf-8" else encoding, newline="")
        except LookupError:
            raise TkgError(f"Unknown --encoding {self.reading.encoding!r}. Try cp1252 or utf-16.") from None
        try:
            _require_few_lines(source)
            with _long_cells():
                header = self._header(source.label, _candidates(text.read(_TOP_CHARACTERS)))
                columns = Columns(source.label, header, self.reading)
                for lines, rows in _chunks(source.label, text, header):
                    columns.add(lines, zip(*rows, strict=True))
            return columns.table("line")
        except UnicodeError as error:
            near = f" near {error.object[max(error.start - 20, 0) : error.end + 20]!r}" if error.args[1:] else ""  # type: ignore[attr-defined]
            raise TkgError(
                f"{source.label} is not {encoding.upper()} text{near}. "
                f"Name its encoding, as in --encoding cp1252 or --encoding utf-16."
            ) from None
        finally:
            text.detach()  # The stream is its source's to close.


def _require_few_lines(source: Source) -> None:
    """Counting takes a hundredth of the time of reading, and no memory."""
    lines = 0
    while block := source.stream.read(_BLOCK_BYTES):
        lines += block.count(b"\n")
        require_rows(source.label, lines - _TOP_LINES)
    source.stream.seek(0)


def _candidates(top: str) -> Iterator[Candidate]:
    """Each line split by each separator, its commonest first."""
    for number, line in enumerate(islice(io.StringIO(top, newline=""), _TOP_LINES), 1):
        for separator in sorted(_SEPARATORS, key=line.count)[::-1]:
            records = csv.reader([line.rstrip("\r\n")], delimiter=separator, skipinitialspace=True)
            yield Candidate(number, separator, next(records, []))


def _chunks(label: str, text: io.TextIOWrapper, header: Header) -> Iterator[tuple[list[int], list[tuple[str, ...]]]]:
    """Line numbers and fact cells. Unlike pandas, `csv` tells a short row from a blank cell, and counts true lines."""
    width, needed, pick = len(header.names), max(header.positions.values()), itemgetter(*header.positions.values())
    lines: list[int] = []
    rows: list[tuple[str, ...]] = []
    for line, cells in _records(label, text, header):
        # Most rows show by their first cell that they are not empty.
        if not (cells and cells[0].strip()) and not any(map(str.strip, cells)):
            continue
        if len(cells) != width and (len(cells) <= needed or any(map(str.strip, cells[width:]))):
            problem = f"expected {width} fields, but found {len(cells)}"
            raise TkgError(f"{label}, line {line}: {problem}. Correct that line, and quote any separator in a name.")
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
            quoting=csv.QUOTE_NONE if is_unquoted(header) else csv.QUOTE_MINIMAL,
            strict=strict,
        )
        line, records = header.lines_above + 1, 0
        try:
            for cells in reader:
                if not strict:
                    yield line, cells
                line, records = header.lines_above + reader.line_num + 1, records + 1
        except csv.Error as error:
            raise TkgError(
                f"{label}, line {line}: {error}. Close the quote that opens there, or shorten the cell."
            ) from None
        if records == reader.line_num:
            return


@contextmanager
def _long_cells() -> Iterator[None]:
    """The limit of `csv` belongs to the whole process, so it is put back afterwards."""
    before = csv.field_size_limit(MAX_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(before)
