"""The view of everyone whom a subject has met, through which relations and when.

The facts here include their inverses. An edge is a triple (subject, relation, partner), a pair is
(subject, partner) under any relation, and a role is (relation, entity): being an object of that relation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tkg_jax._util.expand import expand
from tkg_jax._util.hardware import accelerator_bytes
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts
from tkg_jax.data.index import Ids, Slices, Timeline, first_occurrences, in_time_order
from tkg_jax.forecasting.echo.hubs import EdgeLists
from tkg_jax.forecasting.echo.paths import PATHS, Paths, PathTables, closest
from tkg_jax.forecasting.echo.roles import Roles, RoleTables, UnreadRoles
from tkg_jax.forecasting.history.counts import SCALES, DecayedCounts, Past
from tkg_jax.forecasting.history.view import Index, View, lengthened, round_up

# Columns of `Pairs.counts`: the scales under any relation, and then under the query's own.
ANY_RECENT, ANY_MONTH, ANY_EVER, OWN_MONTH = 1, 3, len(SCALES) - 1, len(SCALES) + 3
_NO_COUNT = 1e-6
"""Keeps the shares of a subject without history at zero."""

_EDGE_COST, _PAIR_COST, _PATH_COST = 40, 100, 30
"""In logits."""
_SCORED_ON_CPU = 64, 250_000
"""The queries and the edges that are scored at once, unless one entity has more edges."""
_QUERIES_ON_ACCELERATOR = 1024
_BYTES_PER_EDGE = 16_000
"""Of an accelerator's memory, most of which is left to training."""
_SCORING_BYTES_ON_CPU, _BYTES_PER_LOGIT = 2**30, 64
"""Among very many entities, fewer queries are scored at once."""


class NeighbourTables(NamedTuple):
    """The part of the index that goes to the device."""

    edge_id: Int[ArrayLike, " entries"]
    """An entry per list and edge: see `EdgeLists`."""
    edge_relation: Int[ArrayLike, " entries"]
    edge_pair: Int[ArrayLike, " entries"]
    pair_entity: Int[ArrayLike, " pairs"]
    edge_counts: DecayedCounts
    roles: RoleTables
    paths: PathTables | None


class NeighbourQueries(NamedTuple):
    """Queries that share a time, with their subjects' edges and pairs before the cutoff."""

    subject: Int[ArrayLike, " queries"]
    relation: Int[ArrayLike, " queries"]
    edges: Slices
    pairs: Slices
    time: Int[ArrayLike, ""]
    cutoff: Int[ArrayLike, ""]


class Capacity(NamedTuple):
    """The padded sizes of a batch."""

    queries: int
    edges: int
    pairs: int

    @classmethod
    def of(cls, queries: NeighbourQueries) -> "Capacity":
        """The least that holds these queries."""
        edges, pairs = (max(int(np.sum(slices.length)), 1) for slices in (queries.edges, queries.pairs))
        return cls(np.size(queries.subject), edges, pairs)


class NeighbourIndex(Index):
    """Edges and pairs stand in lists by first time, so a subject's before any cutoff are a slice."""

    def __init__(self, facts: Facts, names: Sequence[str], view: "Neighbours | None" = None) -> None:
        """Without a view it keeps every edge and role, and has paths."""
        view, facts = view or Neighbours(), in_time_order(facts, [SUBJECT])
        edges, edge_of = first_occurrences(facts, [SUBJECT, RELATION, OBJECT])
        counts = DecayedCounts.build(edge_of, facts[:, TIME])
        self._lists = lists = EdgeLists(facts, edges, edge_of, counts, view.edges_per_entity)
        entries = np.column_stack([lists.list, edges[lists.edge, RELATION], edges[lists.edge, OBJECT], lists.time])
        pairs, pair_of = first_occurrences(entries, [SUBJECT, OBJECT])
        # Under one relation, a timeline holds all of a list's rows together.
        self._edges, self._pairs = (Timeline(rows * np.array([1, 0, 1, 1], np.int32)) for rows in (entries, pairs))
        facts_of_subject = np.bincount(facts[:, SUBJECT])
        self._busyness = facts_of_subject[edges[lists.edge[np.unique(lists.list, return_index=True)[1]], SUBJECT]]
        self._entities = len(names)
        roles = RoleTables.build(facts, names, view.few_roles)
        paths = PathTables.build(facts, names) if view.paths else None
        listed = (np.ascontiguousarray(column) for column in (lists.edge, entries[:, RELATION]))
        self.tables = NeighbourTables._make([*listed, pair_of, pairs[:, OBJECT].copy(), counts, roles, paths])

    def padded_tables(self) -> NeighbourTables:
        *columns, counts, roles, paths = self.tables
        parts = counts.padded(), roles.padded(), paths and paths.padded()
        return NeighbourTables._make([*map(lengthened, columns), *parts])

    def release_tables(self) -> None:
        del self.tables

    def queries(self, subject: Ids, relation: Ids, time: int, cutoff: int) -> NeighbourQueries:
        cutoff = min(cutoff, time)
        current = self._lists.current(subject, cutoff)
        edges, pairs = (line.before(current, np.zeros_like(subject), cutoff) for line in (self._edges, self._pairs))
        return NeighbourQueries(subject, relation, edges, pairs, np.int32(time), np.int32(cutoff))

    def needs(self, located: NeighbourQueries) -> Capacity:
        return Capacity.of(located)

    def room(self, queries: int) -> Capacity:
        """One shape for all scoring: room for typical queries, and for the busiest entity alone."""
        memory = accelerator_bytes()
        at_once, most = (_QUERIES_ON_ACCELERATOR, memory // _BYTES_PER_EDGE) if memory else _SCORED_ON_CPU
        at_once = min(at_once, round_up((memory or _SCORING_BYTES_ON_CPU) // (_BYTES_PER_LOGIT * self._entities)))

        def size(lengths: Int[np.ndarray, " subjects"]) -> int:
            typical = at_once * np.average(lengths, weights=self._busyness)
            return round_up(max(lengths.max(), min(typical, most)))

        return Capacity(at_once, size(self._edges.lengths()), size(self._pairs.lengths()))

    def edges_read(self, located: NeighbourQueries) -> Int[np.ndarray, " queries"]:
        return np.asarray(located.edges.length)


class Edges(NamedTuple):
    """A row for each query and edge of its subject. Padding points past the last pair."""

    query: Int[Array, " edges"]
    pair: Int[Array, " edges"]
    relation: Int[Array, " edges"]
    past: Past
    paths: Paths | None = None
    """Where they lead on to."""


class Pairs(NamedTuple):
    """A row for each query and partner of its subject. Padding has no counts."""

    query: Int[Array, " pairs"]
    entity: Int[Array, " pairs"]
    valid: Bool[Array, " pairs"]
    counts: Float[Array, "pairs 2*scales"]
    """Under any relation, then under the query's own."""
    weight: Float[ArrayLike, "*#pairs"] = 1.0
    """What each counts in a sum over partners, where those are a sample."""

    def shares(self, queries: int) -> Float[Array, "pairs 2*scales"]:
        """Each partner's part of its subject's counts."""
        return self.counts / (self.totals(queries)[self.query] + _NO_COUNT)

    def totals(self, queries: int) -> Float[Array, "queries 2*scales"]:
        return jax.ops.segment_sum(self.counts, self.query, queries)


class Neighbourhood(NamedTuple):
    """What the view `Neighbours` reads for a batch."""

    subject: Int[ArrayLike, " queries"]
    relation: Int[ArrayLike, " queries"]
    time: Int[ArrayLike, ""]
    cutoff: Int[ArrayLike, ""]
    edges: Edges
    pairs: Pairs

    @classmethod
    def of(cls, queries: NeighbourQueries, edges: Edges, pairs: Pairs) -> "Neighbourhood":
        return cls(queries.subject, queries.relation, queries.time, queries.cutoff, edges, pairs)


@dataclass(frozen=True)
class Neighbours(View):
    """Each subject's edges, with decayed counts. `encode` gets `Roles`, and `query` a `Neighbourhood`."""

    edges_per_entity: int = 0
    """The most that a query reads; 0 for all."""
    paths: bool = True
    """Whether the edges come with their `Paths`."""
    few_roles: bool = False
    """For a large graph: `encode` gets `UnreadRoles`, of which each entity has few."""

    remedy: ClassVar = "Lower --batch-size, or set a lower max_edges."

    def index(self, facts: Facts, names: Sequence[str]) -> NeighbourIndex:
        return NeighbourIndex(facts, names, self)

    def read_shared(self, tables: NeighbourTables, cutoff: Int[ArrayLike, ""]) -> Roles | UnreadRoles:
        return UnreadRoles(tables.roles, cutoff) if self.few_roles else read_roles(tables, cutoff)

    def read(self, tables: NeighbourTables, located: NeighbourQueries, shape: Capacity) -> Neighbourhood:
        return Neighbourhood.of(located, *read_neighbours(tables, located, shape))

    def paths_of(self, asked: Neighbourhood) -> Paths | None:
        return asked.edges.paths

    def costs(self, answers: int) -> tuple[float, ...]:
        return answers + self.paths * PATHS * _PATH_COST, _EDGE_COST, _PAIR_COST


def read_roles(tables: NeighbourTables, cutoff: Int[ArrayLike, ""]) -> Roles:
    return tables.roles.of_all(cutoff)


def read_neighbours(tables: NeighbourTables, queries: NeighbourQueries, capacity: Capacity) -> tuple[Edges, Pairs]:
    tables, queries = jax.tree.map(jnp.asarray, (tables, queries))
    query, edge, valid = expand(queries.edges, capacity.edges)
    first_pair = jnp.cumsum(queries.pairs.length) - queries.pairs.length
    pair = jnp.where(valid, tables.edge_pair[edge] + (first_pair - queries.pairs.start)[query], capacity.pairs)
    past = tables.edge_counts.before(tables.edge_id[edge], queries.cutoff)
    edges = Edges(query, pair, tables.edge_relation[edge], past)

    own = (edges.relation == queries.relation[query])[:, None]
    counts = jax.ops.segment_sum(jnp.hstack([edges.past.counts, own * edges.past.counts]), pair, capacity.pairs)
    query, position, valid = expand(queries.pairs, capacity.pairs)
    pairs = Pairs(query, tables.pair_entity[position], valid, counts)
    if tables.paths is None:
        return edges, pairs
    closeness = pairs.shares(len(queries.subject))[:, [ANY_RECENT, ANY_MONTH, ANY_EVER, OWN_MONTH]].sum(axis=1)
    via = closest(closeness, query, len(queries.subject))
    paths = tables.paths.read(queries.subject, queries.relation, queries.cutoff, via, pairs.entity)
    return edges._replace(paths=paths), pairs
