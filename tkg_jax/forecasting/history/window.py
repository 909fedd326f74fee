"""The view of the last few snapshots, whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tkg_jax.data.graph import TIME, Facts, distinct_rows
from tkg_jax.forecasting.history.qualifiers import NameParts, name_parts
from tkg_jax.forecasting.history.snapshots import NOBODY, SnapshotGraphs, Spans
from tkg_jax.forecasting.history.view import WHOLE_SNAPSHOTS, Index, Rows, View, lengthened


class Snapshots(NamedTuple):
    """Graphs, oldest first. An edge's ends are places in its snapshot's `entity`. Padding has weight 0."""

    entity: Int[Array, "length nodes"]
    """Those that have a fact, sorted, and padded with an id past all entities."""
    source: Int[Array, "length edges"]
    target: Int[Array, "length edges"]
    relation: Int[Array, "length edges"]
    weight: Float[Array, "length edges"]
    """1 over the target's number of edges: a weighted sum is the mean over them."""
    member_weight: Float[Array, "length edges"]
    """A weighted sum of the sources, over a relation and its inverse, is the mean of its distinct entities."""
    exists: Bool[Array, " length"]
    """False for the snapshots that a short history lacks."""


class Recent(NamedTuple):
    """What the view `Window` reads."""

    snapshots: Snapshots
    names: NameParts


class _EdgeTable(NamedTuple):
    source: Int[ArrayLike, " edges"]
    target: Int[ArrayLike, " edges"]
    relation: Int[ArrayLike, " edges"]
    weight: Float[ArrayLike, " edges"]
    member_weight: Float[ArrayLike, " edges"]


class WindowTables(NamedTuple):
    node_spans: Spans
    entity: Int[ArrayLike, " nodes"]
    edge_spans: Spans
    edges: _EdgeTable
    names: NameParts


class WindowIndex(Index):
    def __init__(self, facts: Facts, names: Sequence[str], view: "Window") -> None:
        graphs = SnapshotGraphs(facts)
        nodes, edges = (Spans.of(graphs.times, rows) for rows in (graphs.node_snapshot, graphs.edge_snapshot))
        first_node = np.asarray(nodes.start)[graphs.edge_snapshot]
        weights = np.array([1 / graphs.degree[graphs.target], _member_weights(graphs, view.relations // 2)], np.float32)
        table = _EdgeTable(graphs.source - first_node, graphs.target - first_node, graphs.relation, *weights)
        self.tables = WindowTables(nodes, graphs.entity, edges, table, name_parts(names))
        self._rows = view.length * (np.size(nodes.slots) + np.size(edges.slots))

    def padded_tables(self) -> WindowTables:
        nodes, entity, edges, table, names = self.tables
        return WindowTables(nodes.padded(), lengthened(entity), edges.padded(), jax.tree.map(lengthened, table), names)

    def rows_read(self, shape: Rows) -> int:
        return shape.queries + self._rows


def _member_weights(graphs: SnapshotGraphs, relations: int) -> Float[np.ndarray, " edges"]:
    """Each entity at either end of a relation's facts is the source of some edge. One of those stands for it."""
    undirected = graphs.relation % relations
    standing = distinct_rows(np.column_stack([graphs.source, undirected]))
    groups = graphs.edge_snapshot[standing] * relations + undirected[standing]
    _, group, members = np.unique(groups, return_inverse=True, return_counts=True)
    weights = np.zeros(len(undirected))
    weights[standing] = 1 / members[group]
    return weights


@dataclass(frozen=True)
class Window(View):
    """The last `length` snapshots that have facts. `encode` gets `Recent`, and `query` the bare queries."""

    relations: int
    """With their inverses."""
    length: int

    remedy: ClassVar = WHOLE_SNAPSHOTS

    def index(self, facts: Facts, names: Sequence[str]) -> WindowIndex:
        return WindowIndex(facts, names, self)

    def read_shared(self, tables: WindowTables, cutoff: Int[ArrayLike, ""]) -> Recent:
        node, is_node = tables.node_spans.last(self.length, cutoff)
        edge, is_edge = tables.edge_spans.last(self.length, cutoff)
        entity = jnp.where(is_node, jnp.asarray(tables.entity)[node], NOBODY)
        edges = (jnp.where(is_edge, jnp.asarray(column)[edge], 0) for column in tables.edges)
        return Recent(Snapshots._make([entity, *edges, is_node[:, 0]]), tables.names)

    def evidence(
        self, fact: Int[np.ndarray, " 4"], meetings: Facts, times: Int[np.ndarray, " snapshots"]
    ) -> Bool[np.ndarray, " facts"]:
        return np.isin(meetings[:, TIME], times[times < fact[TIME]][-self.length :])
