"""Reading each file format into a table of text: delimited text, JSON, Parquet, Excel, or a DataFrame."""

import codecs
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from tkg_jax._util.errors import TkgError, import_extra, require, require_choice
from tkg_jax._util.reading import Reading
from tkg_jax.data.tables.columns import ColumnCollector, FactTable, require_rows, text_of
from tkg_jax.data.tables.header import TOP_LINES, Candidate, Header, find_header
from tkg_jax.data.tables.sources import InputFile, open_sources, reading_parquet, unpacking
from tkg_jax.data.tables.text import long_cells, read_rows, top_rows

TableData = str | os.PathLike[str] | pd.DataFrame

_BLOCK_BYTES = 1 << 20
_NOT_SPACE = re.compile(r"\S")


@dataclass(frozen=True)
class TableReader:
    """Reads the tables behind a path or a DataFrame, with the user's options."""

    reading: Reading
    partial: bool = False
    """The table holds queries, so two of a fact's columns are enough."""
    clock: bool = False
    """Prefer a column with times of day, where a layout has one."""

    def read(self, data: TableData) -> Iterator[FactTable]:
        if isinstance(data, pd.DataFrame):
            frame = data.reset_index(allow_duplicates=True) if any(data.index.names) else data
            yield self._frame("The DataFrame", frame, 0)
            return
        for source in open_sources(Path(data).expanduser()):
            require(source.suffix not in (".xls", ".ods"), f"{source.label} cannot be read. Save it as .xlsx or .csv.")
            readers = {".parquet": self._parquet, ".pq": self._parquet, ".xlsx": self._excel, ".xlsm": self._excel}
            readers |= dict.fromkeys((".json", ".jsonl", ".ndjson"), self._json)
            with unpacking(source.label):
                yield readers.get(source.suffix, self._text)(source)

    def _header(self, label: str, candidates: Iterable[Candidate]) -> Header:
        return find_header(label, candidates, self.reading, partial=self.partial, clock=self.clock)

    def _frame(self, label: str, frame: pd.DataFrame, first_row: int) -> FactTable:
        header = self._header(label, [Candidate(0, "", list(map(str, frame.columns)))])
        return self._typed(
            label, header, frame.iloc[:, list(header.positions.values())].reset_index(drop=True), first_row
        )

    def _typed(self, label: str, header: Header, frame: pd.DataFrame, first_row: int) -> FactTable:
        """Turn a frame of the fact's columns into text. Its index counts the rows from 0."""
        columns = ColumnCollector(label, header, self.reading)
        try:
            columns.add(first_row + frame.index.to_numpy(), [frame.iloc[:, i] for i in range(frame.shape[1])])
            return columns.table("row")
        except (TypeError, UnicodeError) as error:
            raise TkgError(f"{label} has a cell that is no name or date: {error}. Give one value per cell.") from None

    def _parquet(self, source: InputFile) -> FactTable:
        with reading_parquet(source.label) as parquet:
            file = parquet.ParquetFile(source.stream)
            require_rows(source.label, file.metadata.num_rows)
            header = self._header(source.label, [Candidate(0, "", file.schema_arrow.names)])
            names = [file.schema_arrow.names[position] for position in header.positions.values()]
            frame = file.read(names).to_pandas(ignore_metadata=True, integer_object_nulls=True)[names]
        return self._typed(source.label, header, frame, 1)

    def _excel(self, source: InputFile) -> FactTable:
        import_extra("openpyxl", "excel")
        try:
            sheets = pd.read_excel(source.stream, None, header=None, dtype=object, na_filter=False, engine="openpyxl")
        except (ValueError, KeyError, OSError, SyntaxError) as error:
            raise TkgError(f"{source.label} is no readable workbook: {error}. Save it again.") from None
        if self.reading.sheet is not None:
            require_choice("sheet", self.reading.sheet, sheets)
            sheets = {self.reading.sheet: sheets[self.reading.sheet]}

        def header_of(name: str) -> Header:
            rows = enumerate(sheets[name].head(TOP_LINES).to_numpy(), 1)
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

    def _json(self, source: InputFile) -> FactTable:
        with self._decoded(source) as text:
            records = _json_records(source, text.read())
        try:
            frame = pd.json_normalize(records).astype(object)
        except UnicodeError as error:
            raise TkgError(f"{source.label} holds broken text: {error}. Save it again.") from None
        return self._frame(source.label, frame, 1)

    def _text(self, source: InputFile) -> FactTable:
        _require_few_lines(source)
        with self._decoded(source) as text, long_cells():
            top = top_rows(text)
            return read_rows(source.label, text, self._header(source.label, top), top, self.reading)

    @contextmanager
    def _decoded(self, source: InputFile) -> Iterator[io.TextIOWrapper]:
        try:
            encoding = codecs.lookup(self.reading.encoding or "utf-8").name
            text = io.TextIOWrapper(source.stream, "utf-8-sig" if encoding == "utf-8" else encoding, newline="")
        except LookupError:
            raise TkgError(f"Unknown --encoding {self.reading.encoding!r}. Try cp1252 or utf-16.") from None
        try:
            yield text
        except UnicodeError as error:
            near = f" near {error.object[max(error.start - 20, 0) : error.end + 20]!r}" if error.args[1:] else ""  # type: ignore[attr-defined]
            raise TkgError(
                f"{source.label} is not {encoding.upper()} text{near}. "
                f"Name its encoding, as in --encoding cp1252 or --encoding utf-16."
            ) from None
        finally:
            text.detach()  # The stream is its source's to close.


def _json_records(source: InputFile, content: str) -> list[dict[str, Any]]:
    """Return the records of a list, of a list inside one object, or of a file with a record on each line."""
    remedy = "Give a list of records, or a record on each line."
    decoder = json.JSONDecoder(parse_int=str, strict=False)  # As numbers, long ids beside a null would be rounded.
    values, position = [], 0
    try:
        while following := _NOT_SPACE.search(content, position):
            value, position = decoder.raw_decode(content, following.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise TkgError(f"{source.label} is no readable JSON: {error}. {remedy}") from None
    if len(values) == 1 and (source.suffix == ".json" or isinstance(values[0], list)):
        lists = dict(_lists_of_records(values[0]))
        require(len(lists) < 2, f"{source.label} holds several lists of records: {list(lists)}. Save one alone.")
        values = next(iter(lists.values()), values)
    require(all(isinstance(record, dict) for record in values), f"{source.label} is other JSON. {remedy}")
    return values


def _lists_of_records(value: Any, path: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Yield each list of objects in a JSON value, with its dotted path."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        yield path, value
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _lists_of_records(inner, f"{path}.{key}" if path else key)


def _require_few_lines(source: InputFile) -> None:
    """Refuse a file with too many lines before parsing it. Counting them is quick, and takes no memory."""
    lines = 0
    while block := source.stream.read(_BLOCK_BYTES):
        lines += block.count(b"\n")
        require_rows(source.label, lines - TOP_LINES)
    source.stream.seek(0)
