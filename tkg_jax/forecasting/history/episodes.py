"""The view of a subject's own last few snapshots, each with all that lies within two hops of it there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tkg_jax.data.graph import Facts, distinct_rows
from tkg_jax.data.index import Ids, Slices, Timeline
from tkg_jax.forecasting.history.snapshots import SnapshotGraphs
from tkg_jax.forecasting.history.view import WHOLE_SNAPSHOTS, Index, View, lengthened, round_up
from tkg_jax.slices import expand

_NODE_COST, _EDGE_COST = 100, 20
"""The work for one node and for one edge, in logits."""
_SCORED_AT_ONCE = 64


class EpisodeTables(NamedTuple):
    source: Int[ArrayLike, " edges"]
    """The entity at which each edge starts."""
    relation: Int[ArrayLike, " edges"]


class EpisodeQueries(NamedTuple):
    """Queries with the place of their two hops in the tables. `OwnPast` says what centres and the ring are."""

    subject: Int[ArrayLike, " queries"]
    relation: Int[ArrayLike, " queries"]
    time: Int[ArrayLike, ""]
    cutoff: Int[ArrayLike, ""]
    centre: Int[ArrayLike, "queries length"]
    exists: Bool[ArrayLike, "queries length"]
    ring_entity: Int[ArrayLike, " ring"]
    ring_edges: Slices
    centre_in_ring: Int[ArrayLike, " centres"]
    centre_edges: Slices
    source_in_ring: Int[ArrayLike, " inner_edges"]
    """The place in the ring of the source of each edge into a centre."""


class EpisodeShape(NamedTuple):
    queries: int
    centres: int
    ring: int
    inner_edges: int
    outer_edges: int


class Hop(NamedTuple):
    """Edges from one list of rows into a shorter list.

    Attributes:
        own: `[targets]`, each target's own place among the sources.
        source: `[edges]`, a place in the first list.
        target: `[edges]`, a place in the second.
        relation: `[edges]`.
        weight: `[edges]`, 1 over the target's number of edges. Padding has 0.
    """

    own: Int[Array, " targets"]
    source: Int[Array, " edges"]
    target: Int[Array, " edges"]
    relation: Int[Array, " edges"]
    weight: Float[Array, " edges"]


class OwnPast(NamedTuple):
    """What the view `Episodes` reads.

    A centre is a subject in one of its snapshots. The ring holds the centres and their neighbours, each once.

    Attributes:
        subject: `[queries]`.
        relation: `[queries]`.
        outer: from the entities into the ring.
        inner: from the ring into the centres.
        centre: `[queries, length]`, each query's centres, oldest first.
        exists: `[queries, length]`, false for the snapshots that a short history lacks.
    """

    subject: Int[Array, " queries"]
    relation: Int[Array, " queries"]
    outer: Hop
    inner: Hop
    centre: Int[Array, "queries length"]
    exists: Bool[Array, "queries length"]


class EpisodeIndex(Index):
    def __init__(self, facts: Facts, view: "Episodes") -> None:
        self._graphs = graphs = SnapshotGraphs(facts)
        self._length, self._forward = view.length, view.relations // 2
        side = graphs.relation // self._forward
        edge = distinct_rows(np.column_stack([graphs.source, side]))
        node = graphs.source[edge]
        time = graphs.times[graphs.node_snapshot[node]]
        # A timeline of (entity, side, node, time), whose answers are the nodes.
        self._episodes = Timeline(np.column_stack([graphs.entity[node], side[edge], node, time]))
        self.tables = EpisodeTables(graphs.entity[graphs.source], graphs.relation)

    def padded_tables(self) -> EpisodeTables:
        return jax.tree.map(lengthened, self.tables)

    def queries(self, subject: Ids, relation: Ids, time: int, cutoff: int) -> EpisodeQueries:
        graphs, asked = self._graphs, super().queries(subject, relation, time, cutoff)
        start, count = map(np.asarray, self._episodes.before(subject, relation // self._forward, asked.cutoff))
        position = (start + count - self._length)[:, None] + np.arange(self._length)
        exists = position >= start[:, None]
        node = self._episodes.answers[np.where(exists, position, 0)]
        centres = np.unique(node[exists])
        centre = np.where(exists, np.searchsorted(centres, node), 0)
        centre_edges = graphs.edges_into(centres)
        neighbours = graphs.source[centre_edges.entries()[1]]
        ring = np.union1d(centres, neighbours)
        centre_in_ring, source_in_ring = (np.searchsorted(ring, nodes) for nodes in (centres, neighbours))
        of_ring = graphs.entity[ring], graphs.edges_into(ring)
        return EpisodeQueries._make([*asked, centre, exists, *of_ring, centre_in_ring, centre_edges, source_in_ring])

    def needs(self, located: EpisodeQueries) -> EpisodeShape:
        vectors = located.subject, located.centre_in_ring, located.ring_entity, located.source_in_ring
        sizes = [*map(np.size, vectors), np.sum(located.ring_edges.length)]
        return EpisodeShape._make(max(int(size), 1) for size in sizes)

    def capacity(self, queries: int) -> EpisodeShape:
        """Return a shape that holds the largest snapshots whole, since no single query reads more."""
        nodes, edges = (
            round_up(np.sort(np.bincount(snapshot))[-self._length :].sum())
            for snapshot in (self._graphs.node_snapshot, self._graphs.edge_snapshot)
        )
        return EpisodeShape(_SCORED_AT_ONCE, _SCORED_AT_ONCE * self._length, nodes, edges, edges)


@dataclass(frozen=True)
class Episodes(View):
    """The last `length` snapshots in which the subject stood on the query's side. `query` gets `OwnPast`.

    Attributes:
        relations: how many there are, with their inverses.
        length: how many snapshots to read.
    """

    relations: int
    length: int

    remedy: ClassVar = WHOLE_SNAPSHOTS
    entries_of: ClassVar = {"ring_edges": "outer_edges", "centre_edges": "inner_edges"}
    axis_of: ClassVar = {
        "ring_entity": "ring",
        "ring_edges": "ring",
        "centre_in_ring": "centres",
        "centre_edges": "centres",
        "source_in_ring": "inner_edges",
    }

    def index(self, facts: Facts, names: Sequence[str]) -> EpisodeIndex:
        return EpisodeIndex(facts, self)

    def read(self, tables: EpisodeTables, located: EpisodeQueries, shape: EpisodeShape) -> OwnPast:
        (sources, relations), asked = jax.tree.map(jnp.asarray, (tables, located))

        def hop(own: Int[Array, " targets"], edges: Slices, size: int) -> Hop:
            target, edge, valid = expand(edges, size)
            weight = jnp.where(valid, 1 / jnp.maximum(edges.length, 1)[target], 0)
            return Hop(own, sources[edge], target, relations[edge], weight)

        outer = hop(asked.ring_entity, asked.ring_edges, shape.outer_edges)
        inner = hop(asked.centre_in_ring, asked.centre_edges, shape.inner_edges)._replace(source=asked.source_in_ring)
        return OwnPast(asked.subject, asked.relation, outer, inner, asked.centre, asked.exists)

    def costs(self, answers: int) -> tuple[float, ...]:
        return answers, _NODE_COST, _NODE_COST, _EDGE_COST, _EDGE_COST
