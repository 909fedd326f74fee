"""The view of the last few snapshots, whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tkg_jax.data.graph import TIME, Facts, distinct_rows
from tkg_jax.forecasting.history.qualifiers import NameParts, name_parts
from tkg_jax.forecasting.history.snapshots import NOBODY, BySnapshot, SnapshotGraphs
from tkg_jax.forecasting.history.view import WHOLE_SNAPSHOTS, Index, Rows, View


class Snapshots(NamedTuple):
    """Graphs, oldest first. A fact gives an edge from its subject to its object, and its inverse an edge back.

    Attributes:
        entity: `[length, nodes]`, those that have a fact. They are sorted, and padded with an id past all entities.
        source: `[length, edges]`, a place in the snapshot's `entity`.
        target: `[length, edges]`, likewise.
        relation: `[length, edges]`.
        weight: `[length, edges]`, 1 over the target's number of edges, so a weighted sum is a mean. Padding has 0.
        member_weight: `[length, edges]`. A sum of the sources with these weights, over a relation and its inverse, is
            the mean of the relation's distinct entities.
        exists: `[length]`, false for the snapshots that a short history lacks.
    """

    entity: Int[Array, "length nodes"]
    source: Int[Array, "length edges"]
    target: Int[Array, "length edges"]
    relation: Int[Array, "length edges"]
    weight: Float[Array, "length edges"]
    member_weight: Float[Array, "length edges"]
    exists: Bool[Array, " length"]

    def each(self) -> list["Snapshots"]:
        """Return the snapshots one by one, without the first axis."""
        return [Snapshots(*(field[number] for field in self)) for number in range(len(self.exists))]


class Recent(NamedTuple):
    """What the view `Window` reads.

    Attributes:
        snapshots: the last before the cutoff.
        names: the parts of the entities' names.
        ids: `[entities]`, their ids in the graph: 0, 1, 2 and so on, unless they come from `sample_entities`.
        activity: `[entities]`, in how many of all snapshots before the cutoff each had a fact.
    """

    snapshots: Snapshots
    names: NameParts
    ids: Int[Array, " entities"]
    activity: Int[Array, " entities"]


class WindowTables(NamedTuple):
    """The nodes and the edges of all snapshots. Their columns are the fields of `Snapshots`."""

    nodes: BySnapshot
    edges: BySnapshot
    names: NameParts


class WindowIndex(Index):
    def __init__(self, facts: Facts, names: Sequence[str], view: "Window") -> None:
        graphs = SnapshotGraphs(facts)
        nodes = BySnapshot.of(graphs.times, graphs.node_snapshot, graphs.entity)
        ends = np.array([graphs.source, graphs.target]) - np.asarray(nodes.start)[graphs.edge_snapshot]
        weights = np.array([1 / graphs.degree[graphs.target], _member_weights(graphs, view.relations // 2)], np.float32)
        edges = BySnapshot.of(graphs.times, graphs.edge_snapshot, *ends, graphs.relation, *weights)
        self.tables = WindowTables(nodes, edges, name_parts(names, "first"))
        self._rows = view.length * (np.size(nodes.slots) + np.size(edges.slots))

    def padded_tables(self) -> WindowTables:
        nodes, edges, names = self.tables
        return WindowTables(nodes.padded(), edges.padded(), names)

    def rows_read(self, shape: Rows) -> int:
        return shape.queries + self._rows


def _member_weights(graphs: SnapshotGraphs, relations: int) -> Float[np.ndarray, " edges"]:
    """Return `Snapshots.member_weight`. Only one edge of each entity under each relation gets a weight above 0."""
    undirected = graphs.relation % relations
    standing = distinct_rows(np.column_stack([graphs.source, undirected]))
    groups = graphs.edge_snapshot[standing] * relations + undirected[standing]
    _, group, members = np.unique(groups, return_inverse=True, return_counts=True)
    weights = np.zeros(len(undirected))
    weights[standing] = 1 / members[group]
    return weights


@dataclass(frozen=True)
class Window(View):
    """The last `length` snapshots that have facts. `encode` gets `Recent`, and `query` gets `Asked`.

    Attributes:
        relations: how many there are, with their inverses.
        length: how many snapshots to read.
    """

    relations: int
    length: int

    remedy: ClassVar = WHOLE_SNAPSHOTS

    def index(self, facts: Facts, names: Sequence[str]) -> WindowIndex:
        return WindowIndex(facts, names, self)

    def read_shared(self, tables: WindowTables, cutoff: Int[ArrayLike, ""]) -> Recent:
        (entity,) = tables.nodes.last(self.length, cutoff, padding=NOBODY)
        edges = tables.edges.last(self.length, cutoff, padding=0)
        snapshots = Snapshots._make([entity, *edges, entity[:, 0] != NOBODY])
        ids = jnp.arange(jnp.shape(tables.names.part)[0])
        activity = jnp.zeros_like(ids).at[tables.nodes.columns[0]].add(tables.nodes.is_before(cutoff))
        return Recent(snapshots, tables.names, ids, activity)

    def evidence(
        self, fact: Int[np.ndarray, " 4"], meetings: Facts, times: Int[np.ndarray, " snapshots"]
    ) -> Bool[np.ndarray, " facts"]:
        return np.isin(meetings[:, TIME], times[times < fact[TIME]][-self.length :])
