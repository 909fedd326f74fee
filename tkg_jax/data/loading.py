"""One door for all data: a catalogue name, a benchmark folder, or tables."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from tkg_jax._util.errors import require, warn_of
from tkg_jax._util.reading import SPLITTING, Reading, features_apart, flag
from tkg_jax.data.catalogue import CATALOGUE, fetch
from tkg_jax.data.folder import is_benchmark, read_folder
from tkg_jax.data.graph import Graph
from tkg_jax.data.summary import summarise, summarise_unsplit
from tkg_jax.data.tables.events import read_events
from tkg_jax.data.tables.facts import TableFacts
from tkg_jax.data.tables.features import with_features
from tkg_jax.data.tables.formats import TableData
from tkg_jax.data.tables.splits import TooLittleToSplit, split_anew, split_events
from tkg_jax.data.tables.warnings import warnings_about, warnings_about_spellings
from tkg_jax.data.tgb import read_tgb

Data = Graph | TableData | Sequence[TableData]


def load(data: Data, **reading: Any) -> Graph:
    """Read facts into a graph, and split them for training, validation and testing.

    Args:
        data: a benchmark's name or folder; a table, as a file, a folder or a DataFrame; or a list of tables.
        reading: how to read a table, as the command's options say it: `period="week"`, `time_column="when"`.
            `entity_features` and `relation_features` are each a file, a DataFrame, a dictionary from names to vectors,
            or a `FeatureTable`.
    """
    return load_with_defaults(data, reading, {})


def load_with_defaults(data: Data, reading: Mapping[str, Any], defaults: Mapping[str, Any]) -> Graph:
    """Load data with default reading options, which a benchmark ignores unless it is asked to split anew."""
    features, reading = features_apart(reading)
    graph = _ready_made(data, reading, defaults) or split_events(_events(data, {**defaults, **reading}), _name(data))
    return with_features(graph, features)


def inspect(data: Data, **reading: Any) -> dict[str, Any]:
    """Return what `tkg-jax inspect --json` prints. It also describes a table that is too small to split.

    Args:
        data: anything that `load` takes.
        reading: the keywords of `load`.
    """
    features, reading = features_apart(reading)
    if graph := _ready_made(data, reading, {}):
        return summarise(with_features(graph, features))
    events = _events(data, reading)
    try:
        return summarise(with_features(split_events(events, _name(data)), features))
    except TooLittleToSplit as reason:
        return summarise_unsplit(events, _name(data), str(reason))


def _events(data: Data, reading: Mapping[str, Any]) -> TableFacts:
    events = read_events(as_list(data), Reading.of(reading))
    warn_of(warnings_about(events))
    return events


def as_list(data: Data) -> list[Any]:
    parts = list(data) if isinstance(data, list | tuple) else [data]
    require(parts, "No data was given. Name a file, a folder or a benchmark.")
    return parts


def _name(data: Data) -> str:
    first, *others = as_list(data)
    name = "table" if isinstance(first, pd.DataFrame) else Path(first).name
    return f"{name} and {len(others)} more" if others else name


def _ready_made(data: Data, reading: Mapping[str, Any], defaults: Mapping[str, Any]) -> Graph | None:
    """Return the graph of data that has its own splits, or None for tables."""
    first, *others = as_list(data)
    if reading.get("tgb"):
        if isinstance(first, Graph) and first.reading == reading:
            return first
        is_alone = isinstance(first, str | os.PathLike) and not others and len(reading) == 1
        require(is_alone, "--tgb takes one set, and fixes how it is read. Leave the other options out.")
        return read_tgb(Path(first).expanduser()).graph
    if others or isinstance(first, pd.DataFrame):
        return None
    benchmark = CATALOGUE.get(first.lower()) if isinstance(first, str) else None
    if not (benchmark or isinstance(first, Graph) or is_benchmark(Path(first).expanduser())):
        found = Path(first).expanduser().exists()
        require(found, f"There is no file or folder {first}. Give one, or one of {', '.join(CATALOGUE)}.")
        return None
    flags = ", ".join(flag(name) for name in reading if name not in SPLITTING)
    require(not flags, f"{flags} is for tables, and this data has its own names and times. Leave it out.")
    if benchmark:
        graph = read_folder(fetch(benchmark))
        graph = replace(graph, name=benchmark.name, calendar=benchmark.calendar or graph.calendar)
    elif isinstance(first, Graph):
        graph = first
    else:
        graph = read_folder(Path(first).expanduser())
        for names in graph.entities, graph.relations:
            warn_of(warnings_about_spellings(names, (), lambda _: str(first)))
    splitting = {name: value for name, value in defaults.items() if name in SPLITTING} | dict(reading)
    return split_anew(graph, Reading.of(splitting)) if reading else graph
