"""What a graph holds, in numbers."""

from typing import Any

import numpy as np
import pandas as pd

from tkg_jax.data.calendar import Calendar, IntervalCalendar
from tkg_jax.data.graph import ENTITY_SIDES, OBJECT, SPLITS, SUBJECT, TIME, Facts, Graph, orient


def summarise(graph: Graph) -> dict[str, Any]:
    """Sizes, splits, unseen entities and repeated answers: what `tkg-jax inspect --json` prints."""
    calendar = graph.calendar
    return {
        "name": graph.name,
        "fingerprint": graph.fingerprint,
        "entities": len(graph.entities),
        "relations": len(graph.relations),
        "facts": len(graph.facts),
        "times": graph.num_times if isinstance(calendar, Calendar) else len(calendar.buckets),
        **_extent(graph.facts, calendar),
        "chronological": graph.is_chronological,
        "splits": {split: _summarise_split(graph, graph.split(split)) for split in SPLITS},
        "rows": {"read": len(graph.facts), "kept": len(graph.facts), "dropped": {}},
        "notes": dict(graph.notes),
    }


def _summarise_split(graph: Graph, facts: Facts) -> dict[str, Any]:
    entities = facts[:, [SUBJECT, OBJECT]]
    unseen = ~np.isin(entities, graph.train[:, [SUBJECT, OBJECT]])
    summary: dict[str, Any] = {
        "facts": len(facts),
        **_extent(facts, graph.calendar),
        "unseen_entities": len(np.unique(entities[unseen])),
        "facts_with_unseen_entities": int(unseen.any(axis=1).sum()),
    }
    if isinstance(graph.calendar, Calendar):
        summary["repeated_answers"] = _repeated_shares(facts, graph.facts)
    return summary


def _repeated_shares(facts: Facts, known: Facts) -> dict[str, dict[str, float]]:
    """Per side, the share of facts and of distinct queries with an answer that was given at an earlier time.

    The first is the same on both sides. The second is not: a query may have many answers.
    """
    shares: dict[str, dict[str, float]] = {}
    triple, columns = ["known", "relation", "answer"], ["known", "relation", "answer", "time"]
    for side in ENTITY_SIDES:
        first = pd.DataFrame(orient(known, side), columns=columns).groupby(triple)["time"].min().rename("first")
        rows = pd.DataFrame(orient(facts, side), columns=columns).join(first, on=triple)
        repeated = rows["first"] < rows["time"]
        by_query = repeated.groupby([rows["known"], rows["relation"], rows["time"]]).any()
        shares[side] = {"facts": float(repeated.mean()), "queries": float(by_query.mean())}
    return shares


def _extent(facts: Facts, calendar: Calendar | IntervalCalendar) -> dict[str, str | int]:
    times = facts[:, TIME]
    if isinstance(calendar, Calendar):
        return {"first": calendar.label(times.min()), "last": calendar.label(times.max())}
    ends = np.array(calendar.ends)[times]
    first, last = calendar.buckets[ends[ends >= 0].min()][0], calendar.buckets[ends.max()][1]
    return {"first": f"{first:05}" if first < 0 else f"{first:04}", "last": f"{last:04}"}
