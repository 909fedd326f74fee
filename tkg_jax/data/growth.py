"""A graph that goes on: new events join its history, and later its splits."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tkg_jax.data.graph import TIME, Graph, distinct_rows
from tkg_jax.data.tables.events import Events
from tkg_jax.data.tables.splits import split_in_time


class Extent(NamedTuple):
    """How far a graph has grown. It grows only at its ends, so this is enough to take it back."""

    entities: int
    relations: int
    observed: int

    @classmethod
    def of(cls, graph: Graph) -> "Extent":
        return cls(len(graph.entities), len(graph.relations), len(graph.observed))


def cut_back(graph: Graph, extent: Extent) -> tuple[Graph, dict[str, Any]]:
    """The graph as it was at that extent, and an account of what it loses."""
    entities, relations = graph.entities[: extent.entities], graph.relations[: extent.relations]
    earlier = replace(graph, entities=entities, relations=relations, observed=graph.observed[: extent.observed])
    return earlier, {
        "removed_facts": len(graph.observed) - extent.observed,
        "removed_entities": len(graph.entities) - extent.entities,
        "removed_relations": len(graph.relations) - extent.relations,
        "last": earlier.calendar.label(earlier.num_times - 1),
    }


def with_events(graph: Graph, events: Events) -> tuple[Graph, dict[str, Any]]:
    """The graph with the facts that it lacked, and an account of them. New names get the next ids."""
    entities = tuple(dict.fromkeys(graph.entities + events.entities))[len(set(graph.entities)) :]
    relations = tuple(dict.fromkeys(graph.relations + events.relations))[len(set(graph.relations)) :]
    entity_id = ids_of(graph.entities + entities, events.entities)
    subject, relation, object_, time = events.facts_of(events.spans).T
    relation = ids_of(graph.relations + relations, events.relations)[relation]
    facts = np.column_stack([entity_id[subject], relation, entity_id[object_], time])
    firsts = distinct_rows(np.vstack([graph.facts, facts])) - len(graph.facts)
    new = facts[np.sort(firsts[firsts >= 0])]
    grown = graph
    if len(new):
        names: dict[str, Any] = {"entities": graph.entities + entities, "relations": graph.relations + relations}
        grown = replace(graph, **names, observed=np.vstack([graph.observed, new]))
    return grown, {
        "rows": events.rows,
        "new_facts": len(new),
        "known_facts": len(facts) - len(new),
        "new_entities": len(grown.entities) - len(graph.entities),
        "new_relations": len(grown.relations) - len(graph.relations),
        "last": grown.calendar.label(grown.num_times - 1),
    }


def ids_of(names: tuple[str, ...], wanted: Any) -> np.ndarray:
    """The first position of each wanted name, or -1."""
    distinct = pd.Series(np.arange(len(names)), pd.Index(names, dtype=object))
    return distinct[~distinct.index.duplicated()].reindex(pd.Index(wanted, dtype=object), fill_value=-1).to_numpy()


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
