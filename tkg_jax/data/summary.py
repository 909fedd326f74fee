"""What a graph holds, in numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from tkg_jax._util.errors import counted
from tkg_jax._util.reading import FEATURE_TABLES
from tkg_jax.data.calendar import Calendar, IntervalCalendar
from tkg_jax.data.graph import OBJECT, RELATION, SPLITS, SUBJECT, TIME, Facts, Graph, distinct_rows
from tkg_jax.data.tables.account import describe_rows
from tkg_jax.data.tables.facts import TableFacts


def summarise(graph: Graph) -> dict[str, Any]:
    """Return the sizes, splits, unseen entities and repeated answers that `tkg-jax inspect --json` prints.

    Args:
        graph: as `load` returns it.
    """
    calendar = graph.calendar
    first_time = pd.DataFrame(graph.facts).groupby([SUBJECT, RELATION, OBJECT])[TIME].transform("min")
    repeated = first_time.to_numpy() < graph.facts[:, TIME]
    parts = np.split(repeated, np.cumsum([len(graph.split(split)) for split in SPLITS]))
    return {
        "name": graph.name,
        "fingerprint": graph.fingerprint,
        "entities": len(graph.entities),
        "relations": len(graph.relations),
        "facts": len(graph.facts),
        "times": len(calendar.period_times(graph.num_times)),
        **_extent(graph.facts, calendar),
        "chronological": graph.is_chronological,
        "splits": {
            split: _summarise_split(graph, graph.split(split), part) for split, part in zip(SPLITS, parts, strict=False)
        },
        "rows": _rows(graph),
        "notes": dict(graph.notes),
        **summarise_features(graph),
    }


def summarise_features(graph: Graph) -> dict[str, dict[str, int]]:
    """Return each feature table's `width` and `rows`, and how many of the graph's names are `missing` from it."""
    tables = {part: getattr(graph, part) for part in FEATURE_TABLES}
    return {
        part: {"width": table.width, "rows": len(table), "missing": graph.features.missing(part)}
        for part, table in tables.items()
        if table
    }


def describe_features(summary: Mapping[str, Any]) -> list[str]:
    """Return a line for each table in a summary."""
    lines = []
    for part, nouns in zip(FEATURE_TABLES, [("entity", "entities"), ("relation", "relations")], strict=True):
        if table := summary.get(part):
            held = f"{counted(table['width'], f'{nouns[0]} feature')} for {counted(table['rows'], 'name')}"
            lacking = f"; zeros for the {counted(table['missing'], *nouns)} without a row" if table["missing"] else ""
            lines.append(f"{held}{lacking}.")
    return lines


def describe_loading(graph: Graph) -> list[str]:
    """Return lines on the rows that were kept and dropped, their range of time, any notes, and the features."""
    first, last = graph.calendar.extent(graph.facts[:, TIME])
    times = f"The facts run from {first} to {last}"
    if graph.calendar.is_ordered:
        times += f", in {counted(graph.num_times, 'period')} of {counted(graph.calendar.stride, graph.calendar.unit)}"
    features = describe_features(summarise_features(graph))
    return [describe_rows(_rows(graph)), f"{times}.", *describe_notes(graph.notes), *features]


def describe_stretches(stretches: Sequence[Sequence[str | int]]) -> str:
    return " and ".join(f"{first} to {last}" for first, last in stretches)


def describe_notes(notes: Mapping[str, int]) -> list[str]:
    return [f"{rows:,} rows: {note}." for note, rows in notes.items()]


def _rows(graph: Graph) -> dict[str, Any]:
    return dict(graph.rows) or {"read": len(graph.facts), "kept": len(graph.facts), "dropped": {}}


def summarise_unsplit(events: TableFacts, name: str, reason: str) -> dict[str, Any]:
    facts = events.facts_of(events.spans)
    sizes = {"entities": len(events.entities), "relations": len(events.relations), "facts": len(facts)}
    times = {"times": int(facts[:, TIME].max()) + 1, **_extent(facts, events.calendar)}
    return {"name": name, **sizes, **times, "splits": {}, "not_split": reason, "rows": events.rows, "notes": {}}


def _summarise_split(graph: Graph, facts: Facts, repeated: Bool[np.ndarray, " facts"]) -> dict[str, Any]:
    entities = facts[:, [SUBJECT, OBJECT]]
    unseen = ~np.isin(entities, graph.train[:, [SUBJECT, OBJECT]])
    summary: dict[str, Any] = {
        "facts": len(facts),
        **_extent(facts, graph.calendar),
        "unseen_entities": len(np.unique(entities[unseen])),
        "facts_with_unseen_entities": int(unseen.any(axis=1).sum()),
    }
    if graph.calendar.is_ordered:
        summary["repeated_answers"] = _repeated_shares(facts, repeated)
    return summary


def _repeated_shares(facts: Facts, repeated: Bool[np.ndarray, " facts"]) -> dict[str, dict[str, float]]:
    """Return for each side the share of facts, and of distinct queries, whose answer was given at an earlier time.

    The first is the same on both sides. The second is not: a query may have many answers.
    """
    shares: dict[str, dict[str, float]] = {}
    for side, given in ("object", SUBJECT), ("subject", OBJECT):
        queries = facts[:, [given, RELATION, TIME]]
        by_query = len(distinct_rows(queries[repeated])) / len(distinct_rows(queries))
        shares[side] = {"facts": float(repeated.mean()), "queries": by_query}
    return shares


def _extent(facts: Facts, calendar: Calendar | IntervalCalendar) -> dict[str, str | int]:
    first, last = calendar.extent(facts[:, TIME])
    return {"first": first, "last": last}
