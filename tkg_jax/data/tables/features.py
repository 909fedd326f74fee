"""Reading a table of features, and joining it to a graph."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from tkg_jax._util.errors import TkgError, counted, require
from tkg_jax._util.reading import flag
from tkg_jax.data.features import FeatureTable
from tkg_jax.data.graph import Graph
from tkg_jax.data.kinds import AMBIGUOUS, find_entities
from tkg_jax.data.spelling import respellings
from tkg_jax.data.tables.columns import text_of
from tkg_jax.data.tables.layouts import normalised
from tkg_jax.data.tables.sources import InputFile, open_sources, reading_parquet, unpacking
from tkg_jax.data.tables.text import long_cells, top_rows

FeatureData = str | os.PathLike[str] | pd.DataFrame | Mapping[str, Any] | FeatureTable

_Rows = Iterator[tuple[str, Sequence[Any]]]
"""Each row's place, such as `line 3`, and its cells. The header comes first."""

_FRACTION = re.compile(r"[-+]?\d*\.\d+(e[-+]?\d+)?", re.IGNORECASE)
_ROUNDING = 1e-4
"""Values that differ by less than this share of their size are the same ones, computed or printed again."""


def with_features(graph: Graph, given: Mapping[str, FeatureData]) -> Graph:
    """Return the graph with these feature tables in place of its own. They are keyed by the graph's field."""
    for part, data in given.items():
        label, table = _read(data, part, graph)
        names = graph.labels if part == "entity_features" else graph.relations
        graph = replace(graph, **{part: table})  # type: ignore[arg-type]
        require(
            graph.features.missing(part) < len(names),
            f"{label} has none of the graph's names. Expected names such as {names[0]!r}, but found "
            f"{table.names[0]!r}. Spell them alike, in the first column or in one called name.",
        )
    return graph


def with_more_features(graph: Graph, given: Mapping[str, FeatureData], replacing: bool) -> Graph:
    """Return the graph with the feature rows that it lacked. It is the same object if nothing is new."""
    for part, data in given.items():
        known = getattr(graph, part)
        require(known, f"The run has no {part.replace('_', ' ')}. To use some, train with {flag(part)}.")
        label, table = _read(data, part, graph)
        extended = _extended(known, table.names, _in_the_columns_of(known, table, label), label, replacing)
        graph = graph if extended == known else replace(graph, **{part: extended})  # type: ignore[arg-type]
    return graph


def _in_the_columns_of(known: FeatureTable, table: FeatureTable, label: str) -> Float[np.ndarray, "names width"]:
    """Return a table's values, with the columns in the order of the `known` table."""
    require(
        table.width == known.width,
        f"{label} does not fit the run. Expected {counted(known.width, 'feature')} for each name, but found "
        f"{table.width:,}. Make them as those of training were made.",
    )
    if not (known.columns and table.columns):
        return table.values
    own, given = (list(map(normalised, each.columns)) for each in (known, table))
    for column, name in zip(known.columns, own, strict=True):
        require(
            name in given,
            f"{label} does not fit the run. Expected the column {column!r}, but found "
            f"{str(list(table.columns))[:200]}. Rename its columns.",
        )
    return table.values if own == given else table.values[:, list(map(given.index, own))]


def _extended(
    known: FeatureTable, names: Sequence[str], values: Float[np.ndarray, "names width"], label: str, replacing: bool
) -> FeatureTable:
    """Return the known table with the new names' rows. A changed row is refused, unless `replacing`."""
    positions = known.positions(names)
    is_new, before = positions < 0, known.rows(names)
    tolerance = _ROUNDING * np.abs(known.values).mean(axis=0)
    differs = ~is_new & ~np.isclose(values, before, _ROUNDING, tolerance).all(axis=1)
    for row in np.flatnonzero(differs & (not replacing))[:1]:
        column = np.abs(values[row] - before[row]).argmax()
        raise TkgError(
            f"{label} has other features than the run for {counted(differs.sum(), 'name')}. For {names[row]!r} "
            f"expected {before[row, column]:g}, but found {values[row, column]:g}. Make them as those of training "
            f"were made, or add --replace if they are corrections."
        )
    rows = np.vstack([known.values, values[is_new]])
    rows[positions[differs]] = values[differs]
    return FeatureTable((*known.names, *compress(names, is_new)), rows, known.columns)


def _read(data: FeatureData, part: str, graph: Graph) -> tuple[str, FeatureTable]:
    """Return what messages call a feature table, and the table itself."""
    label = str(data) if isinstance(data, str | os.PathLike) else f"The table of {part.replace('_', ' ')}"
    names = {*graph.labels, *graph.entities} if part == "entity_features" else set(graph.relations)
    role = part.removesuffix("_features")
    table = data if isinstance(data, FeatureTable) else _table(label, _rows_of(data, label), role, names)
    require(table and table.width, f"{label} holds no features. Give rows of a name and some numbers.")
    if part == "entity_features" and graph.kinds:
        for row in np.flatnonzero(find_entities(graph, table.names) == AMBIGUOUS)[:1]:
            raise TkgError(f"{label}: entities of several kinds are called {table.names[row]!r}. Write KIND:NAME.")
    known = {*names, *getattr(graph, part).names}
    table = _spelled_as(known, table)
    _refuse_near_misses(label, set(table.names) - known, names - {*table.names, *getattr(graph, part).names})
    return label, table


def _spelled_as(known: set[str], table: FeatureTable) -> FeatureTable:
    """Return the table with the graph's typography in its names, unless two of its rows would then share a name."""
    spelled, given = respellings(table.names, known), set(table.names)
    changes = {old: new for new, old in {new: old for old, new in spelled.items() if new not in given}.items()}
    return FeatureTable(tuple(changes.get(name, name) for name in table.names), table.values, table.columns)


def _refuse_near_misses(label: str, unused: set[str], without_row: set[str]) -> None:
    """Refuse an unused row whose name nearly matches a name of the graph that has no row."""
    lacking = {normalised(name): name for name in sorted(without_row)}
    if near := sorted(name for name in unused if normalised(name) in lacking):
        raise TkgError(
            f"{label}: {len(near):,} of its names differ from the graph's only in case or underscores, such as "
            f"{near[0]!r} and {lacking[normalised(near[0])]!r}. Spell them as the graph does, or leave those rows out."
        )


def _table(label: str, rows: _Rows, role: str, known: Collection[str]) -> FeatureTable:
    """Parse rows of a name and some numbers. A first row that has a `known` name is no header."""
    place, first = next(rows, ("", []))
    header = [text_of(cell).strip() for cell in first]
    require(len(header) > 1, f"{label} holds no features. Give rows of a name and some numbers.")
    key = next((i for i, name in enumerate(header) if normalised(name) in ("name", role)), 0)
    if normalised(header[key]) not in ("name", role) and (_name(header[0]) in known or _FRACTION.fullmatch(header[-1])):
        rows, header = chain([(place, first)], rows), ["name", *map(str, range(len(header) - 1))]
    # A column without a name holds the row numbers that pandas and R write, or follows a last separator.
    columns = [i for i, name in enumerate(header) if name and i != key]
    values: dict[str, np.ndarray] = {}
    for place, cells in rows:
        where = f"{label}, {place}"
        fits = len(cells) > max([key, *columns]) and not any(text_of(cell).strip() for cell in cells[len(header) :])
        require(fits, f"{where}: expected {len(header)} fields, but found {len(cells)}. Correct it.")
        name = _name(cells[key])
        require(name, f"{where}: expected a name, but found a blank. Correct it.")
        row = _numbers([cells[i] for i in columns], where, [header[i] for i in columns])
        is_same = np.array_equal(values.setdefault(name, row), row)
        require(is_same, f"{where}: {name!r} already has other features. Keep one row for each name.")
    names, titles = sorted(values), [header[i] for i in columns]
    is_numbered = titles == list(map(str, range(len(titles))))
    matrix = np.array([values[name] for name in names]).reshape(len(names), len(columns))
    return FeatureTable(tuple(names), matrix, () if is_numbered else tuple(titles))


def _name(cell: Any) -> str:
    return unicodedata.normalize("NFC", text_of(cell).strip())


def _numbers(cells: Sequence[Any], where: str, columns: Sequence[str]) -> Float[np.ndarray, " width"]:
    def finite(cells: Sequence[Any]) -> np.ndarray | None:
        try:
            with np.errstate(over="ignore"):
                row = np.array(cells, np.float32)
        except (ValueError, TypeError):
            return None
        return row if row.ndim == 1 and np.isfinite(row).all() else None

    if (row := finite(cells)) is not None:
        return row
    column, text = next((name, text_of(c)) for name, c in zip(columns, cells, strict=True) if finite([c]) is None)
    found = repr(text[:50]) if text.strip() else "a blank"
    raise TkgError(
        f"{where}: expected a number such as 1234.5 in the column {column!r}, but found {found}. "
        f"Correct it, or leave that row or column out."
    )


def _rows_of(data: Any, label: str) -> _Rows:
    if isinstance(data, Mapping):
        vectors = {name: np.ravel(vector) for name, vector in data.items()}
        yield "", ["name", *range(len(next(iter(vectors.values()), [])))]
        yield from ((f"at {name!r}", [name, *vector]) for name, vector in vectors.items())
    elif isinstance(data, pd.DataFrame):
        has_names = any(data.index.names) or not pd.api.types.is_integer_dtype(data.index)
        frame = data.reset_index(allow_duplicates=True) if has_names else data
        yield "", list(frame.columns)
        yield from ((f"row {n}", cells) for n, cells in enumerate(frame.itertuples(index=False, name=None)))
    else:
        kinds = "a file, a DataFrame, or a dictionary from names to vectors"
        require(isinstance(data, str | os.PathLike), f"{label} is a {type(data).__name__}. Give {kinds}.")
        for number, source in enumerate(open_sources(Path(data).expanduser())):
            require(not number, f"{label} holds several tables. Give one.")
            with unpacking(source.label):
                yield from _parquet_rows(source) if source.suffix in (".parquet", ".pq") else _text_rows(source)


def _parquet_rows(source: InputFile) -> _Rows:
    with reading_parquet(source.label) as parquet:
        frame = parquet.read_table(source.stream).to_pandas()
    return _rows_of(frame, source.label)


def _text_rows(source: InputFile) -> _Rows:
    """Yield the rows of a text file, from the first line that has as many cells as most lines have."""
    try:
        with io.TextIOWrapper(source.stream, "utf-8-sig", newline="") as text, long_cells():
            top = [row for row in top_rows(text) if len(row.cells) > 1 and any(map(str.strip, row.cells[1:]))]
            if not top:
                return
            # Commas also stand in names and in numbers, so of two separators that fit, the other is the one.
            shapes = Counter((row.separator, len(row.cells)) for row in top)
            shape = max(shapes, key=lambda shape: (shapes[shape], shape[0] != ","))
            first = next(row for row in top if (row.separator, len(row.cells)) == shape)
            yield f"line {first.line}", first.cells
            reader = csv.reader(text, delimiter=first.separator, skipinitialspace=True)
            for cells in reader:
                if reader.line_num > first.line and any(map(str.strip, cells)):
                    yield f"line {reader.line_num}", cells
    except (UnicodeError, csv.Error):
        raise TkgError(f"{source.label} is no table of UTF-8 text. Save it as that, or as Parquet.") from None
