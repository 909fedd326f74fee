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

from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts
from tkg_jax.data.words import shared_words
from tkg_jax.hardware import accelerator_bytes
from tkg_jax.history.counts import DecayedCounts, Past
from tkg_jax.history.expand import expand
from tkg_jax.history.index import Ids, Slices, Timeline, first_occurrences, in_time_order
from tkg_jax.history.view import Index, View, lengthened, round_up

_EDGE_COST, _PAIR_COST = 40, 100
"""In logits."""
_SCORED_ON_CPU = 64, 250_000
"""The queries and the edges that are scored at once, unless one entity has more edges."""
_QUERIES_ON_ACCELERATOR = 1024
_BYTES_PER_EDGE = 16_000
"""Of an accelerator's memory, most of which is left to training."""


class NeighbourTables(NamedTuple):
    """The part of the index that goes to the device."""

    edge_relation: Int[ArrayLike, " edges"]
    edge_pair: Int[ArrayLike, " edges"]
    edge_counts: DecayedCounts
    pair_entity: Int[ArrayLike, " pairs"]
    role_relation: Int[ArrayLike, " roles"]
    role_entity: Int[ArrayLike, " roles"]
    role_counts: DecayedCounts
    words: Int[ArrayLike, "entities words"]


class NeighbourQueries(NamedTuple):
    """Queries that share a time, with their subjects' edges and pairs before the horizon."""

    subject: Int[ArrayLike, " queries"]
    relation: Int[ArrayLike, " queries"]
    edges: Slices
    pairs: Slices
    time: Int[ArrayLike, ""]
    horizon: Int[ArrayLike, ""]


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
    """Edges and pairs are sorted by subject and first time, so those before any horizon are a slice."""

    def __init__(self, facts: Facts, names: Sequence[str]) -> None:
        facts = in_time_order(facts, [SUBJECT])
        edges, edge_of = first_occurrences(facts, [SUBJECT, RELATION, OBJECT])
        pairs, pair_of = first_occurrences(edges, [SUBJECT, OBJECT])
        roles, role_of = first_occurrences(facts, [RELATION, OBJECT])
        self._facts_of = np.unique(facts[:, SUBJECT], return_counts=True)[1]
        # Under one relation, a timeline holds all of a subject's rows together.
        self._edges, self._pairs = (Timeline(rows * np.array([1, 0, 1, 1])) for rows in (edges, pairs))
        self.tables = NeighbourTables(
            edges[:, RELATION],
            pair_of,
            DecayedCounts.build(edge_of, facts[:, TIME]),
            pairs[:, OBJECT],
            roles[:, RELATION],
            roles[:, OBJECT],
            DecayedCounts.build(role_of, facts[:, TIME]),
            shared_words(names),
        )

    def padded_tables(self) -> NeighbourTables:
        *tables, words = self.tables
        padded = (table.padded() if isinstance(table, DecayedCounts) else lengthened(table) for table in tables)
        return NeighbourTables._make([*padded, words])

    def queries(self, subject: Ids, relation: Ids, time: int, horizon: int) -> NeighbourQueries:
        horizon = min(horizon, time)
        edges, pairs = (line.before(subject, np.zeros_like(subject), horizon) for line in (self._edges, self._pairs))
        return NeighbourQueries(subject, relation, edges, pairs, np.int32(time), np.int32(horizon))

    def needs(self, located: NeighbourQueries) -> Capacity:
        return Capacity.of(located)

    def room(self, queries: int) -> Capacity:
        """One shape for all scoring: room for typical queries, and for the busiest entity alone."""
        memory = accelerator_bytes()
        at_once, most = (_QUERIES_ON_ACCELERATOR, memory // _BYTES_PER_EDGE) if memory else _SCORED_ON_CPU

        def size(lengths: Int[np.ndarray, " subjects"]) -> int:
            typical = at_once * np.average(lengths, weights=self._facts_of)
            return round_up(max(lengths.max(), min(typical, most)))

        return Capacity(at_once, size(self._edges.lengths()), size(self._pairs.lengths()))

    def edges_read(self, located: NeighbourQueries) -> Int[np.ndarray, " queries"]:
        return np.asarray(located.edges.length)


class Roles(NamedTuple):
    """How often and how lately each entity has been an object of each relation."""

    relation: Int[Array, " roles"]
    entity: Int[Array, " roles"]
    counts: Float[Array, "roles scales"]
    seen: Bool[Array, " roles"]
    """False for a role that begins at the horizon or later."""
    words: Int[Array, "entities words"]
    """Of the entities' names: see `shared_words`."""


class Edges(NamedTuple):
    """A row for each query and edge of its subject. Padding points past the last pair."""

    query: Int[Array, " edges"]
    pair: Int[Array, " edges"]
    relation: Int[Array, " edges"]
    past: Past


class Pairs(NamedTuple):
    """A row for each query and partner of its subject. Padding has no counts."""

    query: Int[Array, " pairs"]
    entity: Int[Array, " pairs"]
    valid: Bool[Array, " pairs"]
    counts: Float[Array, "pairs 2*scales"]
    """Under any relation, then under the query's own."""


class Neighbourhood(NamedTuple):
    """What the view `Neighbours` reads for a batch."""

    subject: Int[ArrayLike, " queries"]
    relation: Int[ArrayLike, " queries"]
    time: Int[ArrayLike, ""]
    horizon: Int[ArrayLike, ""]
    edges: Edges
    pairs: Pairs

    @classmethod
    def of(cls, queries: NeighbourQueries, edges: Edges, pairs: Pairs) -> "Neighbourhood":
        return cls(queries.subject, queries.relation, queries.time, queries.horizon, edges, pairs)


@dataclass(frozen=True)
class Neighbours(View):
    """Each subject's edges, with decayed counts. `encode` gets `Roles`, and `query` a `Neighbourhood`."""

    remedy: ClassVar = "Lower --batch-size, or set a lower max_edges."

    def index(self, facts: Facts, names: Sequence[str]) -> NeighbourIndex:
        return NeighbourIndex(facts, names)

    def read_shared(self, tables: NeighbourTables, horizon: Int[ArrayLike, ""]) -> Roles:
        return read_roles(tables, horizon)

    def read(self, tables: NeighbourTables, located: NeighbourQueries, shape: Capacity) -> Neighbourhood:
        return Neighbourhood.of(located, *read_neighbours(tables, located, shape))

    def costs(self, answers: int) -> tuple[float, ...]:
        return answers, _EDGE_COST, _PAIR_COST


def read_roles(tables: NeighbourTables, horizon: Int[ArrayLike, ""]) -> Roles:
    past = tables.role_counts.before(jnp.arange(jnp.size(tables.role_entity)), horizon)
    relation, entity, words = map(jnp.asarray, (tables.role_relation, tables.role_entity, tables.words))
    return Roles(relation, entity, past.counts, past.seen, words)


def read_neighbours(tables: NeighbourTables, queries: NeighbourQueries, capacity: Capacity) -> tuple[Edges, Pairs]:
    tables, queries = jax.tree.map(jnp.asarray, (tables, queries))
    query, edge, valid = expand(queries.edges, capacity.edges)
    first_pair = jnp.cumsum(queries.pairs.length) - queries.pairs.length
    pair = jnp.where(valid, tables.edge_pair[edge] + (first_pair - queries.pairs.start)[query], capacity.pairs)
    edges = Edges(query, pair, tables.edge_relation[edge], tables.edge_counts.before(edge, queries.horizon))

    own = (edges.relation == queries.relation[query])[:, None]
    counts = jax.ops.segment_sum(jnp.hstack([edges.past.counts, own * edges.past.counts]), pair, capacity.pairs)
    query, position, valid = expand(queries.pairs, capacity.pairs)
    return edges, Pairs(query, tables.pair_entity[position], valid, counts)
