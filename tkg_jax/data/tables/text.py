"""Splitting text into rows of cells, so that no line is lost and each keeps its number."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain, islice, tee
from operator import itemgetter
from typing import TextIO

import numpy as np
import pandas as pd

from tkg_jax._util.errors import TkgError
from tkg_jax._util.reading import Reading
from tkg_jax.data.tables.columns import ColumnCollector, FactTable
from tkg_jax.data.tables.dates import is_time
from tkg_jax.data.tables.header import TOP_LINES, Candidate, Header

MAX_CELL = 50_000_000
"""The limit on a cell's characters. It stops a quote that is never closed from filling the memory."""

_SEPARATORS, _SPACES = "\t,;|", " "
_TOP_CHARACTERS = 1_000_000
_COMMENT = re.compile(r"[#%]+(?: |$)")
_CHUNK = 500
"""The number of rows handled at a time. It is small, so that their cells are still in the processor's cache."""


@contextmanager
def long_cells() -> Iterator[None]:
    """Raise the `csv` module's limit on a cell, and put it back afterwards, since the whole process shares it."""
    before = csv.field_size_limit(MAX_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def top_rows(text: TextIO) -> list[Candidate]:
    """Split each of the first lines by each separator, the commonest first, and by spaces if separators are rare."""
    lines = [line.rstrip("\r\n") for line in islice(io.StringIO(text.read(_TOP_CHARACTERS), newline=""), TOP_LINES)]
    text.seek(0)

    def split(number: int, line: str, separator: str) -> Candidate:
        comment = _COMMENT.match(line)
        line = line[comment.end() :] if comment else line
        line = " ".join(line.split()) if separator == _SPACES else line
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        return Candidate(number, separator, cells, is_comment=bool(comment))

    rows = [
        split(number, line, separator)
        for number, line in enumerate(lines, 1)
        for separator in sorted(_SEPARATORS, key=line.count)[::-1]
    ]
    is_plain = [set(line).isdisjoint(_SEPARATORS) for line in lines if line.strip() and not _COMMENT.match(line)]
    if any(is_plain[:1]) or 2 * sum(is_plain) > len(is_plain):
        rows += [split(number, line, _SPACES) for number, line in enumerate(lines, 1)]
    return rows


def read_rows(label: str, text: TextIO, header: Header, top: Sequence[Candidate], reading: Reading) -> FactTable:
    """Read the rows below the header into a table."""
    columns, lines = ColumnCollector(label, header, reading), islice(text, header.lines_above, None)
    if header.separator == _SPACES:
        _add_spaced(columns, lines, header, _ends_in_list(header, top))
    else:
        _add_delimited(columns, lines, header, _ends_in_list(header, top), reading.date_format)
    return columns.table("line")


def _ends_in_list(header: Header, top: Sequence[Candidate]) -> bool:
    """Tell whether the header's last name stands for several numbers in every row, as in JODIE's files."""
    width = len(header.names)
    below = (row.cells for row in top if row.separator == header.separator and row.line > header.lines_above)
    rows = [cells for cells in below if any(cells)]
    if width - 1 in header.positions.values() or not rows or min(map(len, rows)) <= width:
        return False
    # R writes row names as a first column that has no cell in the header.
    may_have_row_names = max(map(len, rows)) == width + 1 and len({cells[0] for cells in rows}) == len(rows)
    lists = pd.to_numeric(pd.Series([cell for cells in rows for cell in cells[width - 1 :]]), errors="coerce")
    return not may_have_row_names and lists.notna().mean() > 0.5


def _add_spaced(columns: ColumnCollector, lines: Iterator[str], header: Header, ends_in_list: bool) -> None:
    """Add the rows of a file whose cells are set off by spaces."""
    width = len(header.names)
    # One name more than the table has columns, to catch the lines that are too long.
    content = io.BytesIO()
    content.write(" ".join(map(str, range(width + 1))).encode() + b"\n")
    content.writelines(line.strip().encode() + b"\n" for line in lines)
    content.write(b'\n"x"')  # It closes any quote that is still open.
    content.seek(0)
    frame = pd.read_csv(
        content,
        sep=r"\s+",
        usecols=range(width + 1),
        index_col=False,
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
    )
    numbers = header.lines_above + 1 + np.arange(len(frame))
    for row in np.flatnonzero(np.logical_or.reduce([frame[name].str.contains("\n") for name in frame]))[:1]:
        raise TkgError(f"{columns.label}, line {numbers[row]}: a quote is not closed. Correct that line.")
    is_filled = frame.ne("").to_numpy()[:-1]
    fits = is_filled[:, width - 1] & (ends_in_list | ~is_filled[:, width])
    for row in np.flatnonzero(is_filled.any(axis=1) & ~fits):
        found = "more" if is_filled[row, width] else "fewer"
        columns.reject(numbers[row], f"expected {width} fields between spaces, but found {found}")
    rows = np.flatnonzero(fits)
    columns.add(numbers[rows], [frame.iloc[rows, position] for position in header.positions.values()])


def _add_delimited(
    columns: ColumnCollector, source: Iterator[str], header: Header, ends_in_list: bool, date_format: str | None
) -> None:
    """Add the rows of a file whose cells are set off by a separator, and reject those of the wrong width."""
    width, needed, pick = len(header.names), max(header.positions.values()), itemgetter(*header.positions.values())
    lines: list[int] = []
    rows: list[tuple[str, ...]] = []
    for line, cells in _records(columns, source, header, date_format):
        # Most rows show by their first cell that they are not empty.
        if not (cells and cells[0].strip()) and not any(map(str.strip, cells)):
            continue
        if len(cells) != width and (len(cells) <= needed or (not ends_in_list and any(map(str.strip, cells[width:])))):
            columns.reject(line, f"expected {width} fields, but found {len(cells)}")
            continue
        lines.append(line)
        rows.append(pick(cells))
        if len(rows) == _CHUNK:
            columns.add(lines, zip(*rows, strict=True))
            lines, rows = [], []
    if rows:
        columns.add(lines, zip(*rows, strict=True))


def _records(
    columns: ColumnCollector, lines: Iterator[str], header: Header, date_format: str | None
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and cells.

    Unlike pandas, `csv` tells a short row from a blank cell, and counts true lines. Where a quote breaks the rules of
    CSV, or swallows other rows, its line is split alone and reading starts anew.
    """
    is_row = partial(_is_row, header=header, is_time=cache(partial(is_time, date_format=date_format)))
    number = header.lines_above
    for line in lines:  # Up to the first quote, splitting is quicker than `csv`.
        if '"' in line or len(line) > MAX_CELL:
            lines = chain([line], lines)
            break
        number += 1
        yield number, line.rstrip("\r\n").split(header.separator)
    while True:
        ahead, lines = tee(lines)
        reader = csv.reader(ahead, delimiter=header.separator, skipinitialspace=True, strict=True)
        start = number
        try:
            for cells in reader:
                spanned = start + reader.line_num - number
                if spanned > 1:
                    record, lines = tee(lines)
                    if sum(map(is_row, islice(record, spanned))) > 1:
                        break
                    next(islice(lines, spanned - 1, spanned - 1), None)
                next(lines)
                yield number + 1, cells
                number += spanned
            else:
                return
        except csv.Error as error:
            if "limit" in str(error):
                remedy = "Close the quote that opens there, or shorten the cell."
                raise TkgError(f"{columns.label}, line {number + 1}: {error}. {remedy}") from None
        number += 1
        cells, is_closed = _split_alone(next(lines), header.separator)
        # Tab-separated files often have no quoting at all. Elsewhere, an open quote may hide a separator.
        if is_closed or header.separator == "\t":
            yield number, cells
        else:
            columns.reject(number, "a quote is not closed")


def _split_alone(line: str, separator: str) -> tuple[list[str], bool]:
    """Return one line's cells, and whether all its quotes are closed.

    Quotes that do not enclose a whole cell belong to it, as in `"Old Elm" Harbour`.
    """
    escaped = re.escape(separator)
    found = re.findall(rf'(?: *"((?:[^"]|"")*)" *|([^{escaped}]*)){escaped}', line.rstrip("\r\n") + separator)
    is_open = any(plain.lstrip().startswith('"') and plain.count('"') % 2 for _, plain in found)
    return [plain or quoted.replace('""', '"') for quoted, plain in found], not is_open


def _is_row(line: str, header: Header, is_time: Callable[[str], bool]) -> bool:
    """Tell whether a line inside a quoted cell looks like a row of its own."""
    cells, _ = _split_alone(line, header.separator)
    if len(cells) <= max(header.positions.values()):
        return False
    times = [text for position in header.time_positions if (text := cells[position].strip(' "'))]
    return any(re.search(r"\d", text) and is_time(text) for text in times) if times else len(cells) == len(header.names)
