"""A graph as named arrays, and the way back from a graph to an earlier one."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tkg_jax._util.reading import FEATURE_TABLES
from tkg_jax.data.features import FeatureTable
from tkg_jax.data.graph import SPLITS, Graph
from tkg_jax.data.occurrences import Occurrences

_ROWS = *SPLITS, "observed", "open_triples", "open_since", "known_ends"

Arrays = dict[str, np.ndarray]


def arrays_of(graph: Graph) -> Arrays:
    """Return all of a graph that is numbers. The names and columns of a table of features are JSON, as bytes."""
    arrays = {part: getattr(graph, part) for part in _ROWS}
    arrays |= {"occurrences": graph.occurrences.rows, "weights": graph.occurrences.weights}
    arrays["observed_until"] = np.array([graph.observed_until], np.int64)
    for part in FEATURE_TABLES:
        table = getattr(graph, part)
        keys = json.dumps([table.columns, table.names]).encode()
        arrays |= {part: table.values, f"{part}_keys": np.frombuffer(keys, np.uint8)}
    return arrays


def fields_from(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Return the fields of a `Graph` that `arrays_of` holds."""
    fields: dict[str, Any] = {part: arrays[part] for part in _ROWS}
    fields["observed_until"] = int(arrays["observed_until"][0])
    for part in FEATURE_TABLES:
        columns, names = json.loads(arrays[f"{part}_keys"].tobytes())
        fields[part] = FeatureTable(names, arrays[part], columns)
    return fields | {"occurrences": Occurrences(arrays["occurrences"], arrays["weights"])}


class Undo(NamedTuple):
    """What takes one `observe` back. Arrays change mostly at their ends, so little of them need be kept."""

    entities: int
    relations: int
    kept: dict[str, int]
    """The number of leading rows that stayed the same, in each array that changed."""
    tails: Arrays
    """The rows that followed those, if any did."""

    @classmethod
    def between(cls, earlier: Graph, later: Graph) -> "Undo":
        kept, tails, now = {}, {}, arrays_of(later)
        for part, before in arrays_of(earlier).items():
            shared = _shared_rows(before, now[part])
            if not shared == len(before) == len(now[part]):
                kept[part] = shared
            if shared < len(before):
                tails[part] = before[shared:]
        return cls(len(earlier.entities), len(earlier.relations), kept, tails)


def _shared_rows(some: np.ndarray, others: np.ndarray) -> int:
    length = min(len(some), len(others))
    differs = (some[:length] != others[:length]).any(axis=tuple(range(1, some.ndim)))
    return int(np.append(differs, True).argmax())


def undone(graph: Graph, undos: Sequence[Undo]) -> Graph:
    """Return the graph as it was before its last observes, which are given in the order in which they were made."""
    arrays = arrays_of(graph)
    for undo in reversed(undos):
        arrays |= {part: arrays[part][:rows] for part, rows in undo.kept.items()}
        arrays |= {part: np.concatenate([arrays[part], tail]) for part, tail in undo.tails.items()}
    entities, relations = slice(undos[0].entities), slice(undos[0].relations)
    return replace(
        graph,
        entities=graph.entities[entities],
        kinds=graph.kinds[entities],
        relations=graph.relations[relations],
        **fields_from(arrays),
    )
