"""A graph that goes on: new events join its history, and later its splits."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, zip_longest
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from tkg_jax._util.errors import require
from tkg_jax.data.graph import TIME, Facts, Graph, distinct_rows
from tkg_jax.data.kinds import ids_of
from tkg_jax.data.tables.events import MAX_EXPANDED, Events
from tkg_jax.data.tables.splits import split_in_time


class Extent(NamedTuple):
    """How far a graph has grown. It grows only at its ends, so this is enough to take it back."""

    entities: int
    relations: int
    observed: int
    open_triples: int = 0

    @classmethod
    def of(cls, graph: Graph) -> "Extent":
        return cls(len(graph.entities), len(graph.relations), len(graph.observed), len(graph.open_triples))


def cut_back(graph: Graph, extent: Extent) -> tuple[Graph, dict[str, Any]]:
    """The graph as it was at that extent, and an account of what it loses."""
    earlier = replace(
        graph,
        entities=graph.entities[: extent.entities],
        kinds=graph.kinds[: extent.entities],
        relations=graph.relations[: extent.relations],
        observed=graph.observed[: extent.observed],
        open_triples=graph.open_triples[: extent.open_triples],
    )
    return earlier, {
        "removed_facts": len(graph.observed) - extent.observed,
        "removed_entities": len(graph.entities) - extent.entities,
        "removed_relations": len(graph.relations) - extent.relations,
        "last": earlier.calendar.label(earlier.num_times - 1),
    }


def with_events(graph: Graph, events: Events) -> tuple[Graph, dict[str, Any]]:
    """The graph with the facts that it lacked, and an account of them. It is the same object if nothing is new.

    New names get the next ids. The graph's open intervals hold on to the new end of its history.
    """
    known, given = (list(zip_longest(part.entities, part.kinds)) for part in (graph, events))
    entities, entity_id = _appended(known, given)
    relations, relation_id = _appended(graph.relations, events.relations)

    def renumbered(rows: np.ndarray) -> np.ndarray:
        return np.column_stack([entity_id[rows[:, 0]], relation_id[rows[:, 1]], entity_id[rows[:, 2]], rows[:, TIME:]])

    facts = renumbered(events.facts_of(events.spans))
    lacking = _not_among(graph.facts, facts)
    opened = _not_among(graph.open_triples, renumbered(events.open_triples))
    continued = _continued(graph, last=int(facts[:, TIME].max(initial=0)))
    new = np.vstack([lacking, _not_among(lacking, continued)])
    grown = graph
    if len(new) or len(opened):
        grown = replace(
            graph,
            entities=tuple(name for name, _ in entities),
            kinds=tuple(kind for _, kind in entities) if graph.kinds else (),
            relations=tuple(relations),
            observed=np.vstack([graph.observed, new[np.argsort(new[:, TIME], kind="stable")]]),
            open_triples=np.vstack([graph.open_triples, opened]),
        )
    return grown, {
        "rows": events.rows,
        "new_facts": len(new),
        "known_facts": len(facts) - len(lacking),
        "new_entities": len(grown.entities) - len(graph.entities),
        "new_relations": len(grown.relations) - len(graph.relations),
        "last": grown.calendar.label(grown.num_times - 1),
    }


def _appended(known: Sequence[Any], given: Sequence[Any]) -> tuple[list[Any], Int[np.ndarray, " given"]]:
    """The known names and then the new ones, and the position there of each that is given."""
    names = [*known, *compress(given, ids_of(known, given) < 0)]
    return names, ids_of(names, given)


def _not_among(known: np.ndarray, rows: np.ndarray) -> np.ndarray:
    firsts = distinct_rows(np.vstack([known, rows])) - len(known)
    return rows[np.sort(firsts[firsts >= 0])]


def _continued(graph: Graph, last: int) -> Facts:
    """The facts of the open intervals, from the end of the history to the step `last`."""
    triples, times = graph.open_triples, np.arange(graph.num_times, last + 1)
    require(
        len(triples) * len(times) <= MAX_EXPANDED,
        f"Up to {graph.calendar.label(last)}, the run's open intervals would pass the limit of {MAX_EXPANDED:,} facts. "
        f"Check the new dates.",
    )
    return np.column_stack([np.tile(triples, (len(times), 1)), times.repeat(len(triples))])


def with_observed_in_splits(graph: Graph) -> Graph:
    """Splits in time move forward and keep their shares, so what was trained on is never tested. Else, train on all."""
    if not len(graph.observed):
        return graph
    if not graph.is_chronological:
        return replace(graph, train=np.vstack([graph.train, graph.observed]), observed=graph.observed[:0])
    facts, total = graph.facts, len(graph.facts) - len(graph.observed)
    shares = len(graph.valid) / total, len(graph.test) / total
    moved = split_in_time(facts, shares)
    firsts = (
        int(max(new[:, TIME].min(), old[:, TIME].min()))
        for new, old in zip(moved[1:], (graph.valid, graph.test), strict=True)
    )
    train, valid, test = split_in_time(facts, shares, *firsts)
    return replace(graph, train=train, valid=valid, test=test, observed=facts[:0])
