"""Everyone whom a subject has met, through which relations and when: the raw material of Echo.

The facts here include their inverses. An edge is a triple (subject, relation, partner), a pair is
(subject, partner) under any relation, and a role is (relation, entity): being an object of that relation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts
from tkg_jax.data.words import shared_words
from tkg_jax.history.counts import DecayedCounts, Past
from tkg_jax.history.expand import expand
from tkg_jax.history.index import Slices, Timeline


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


class NeighbourIndex:
    """Edges and pairs are sorted by subject and first time, so those before any horizon are a slice."""

    def __init__(self, facts: Facts, names: Sequence[str]) -> None:
        facts = facts[np.lexsort(facts[:, [OBJECT, RELATION, TIME, SUBJECT]].T)]
        facts = facts[(np.diff(facts, axis=0, prepend=-1) != 0).any(axis=1)]
        edges, edge_of = _first_occurrences(facts, [SUBJECT, RELATION, OBJECT])
        pairs, pair_of = _first_occurrences(edges, [SUBJECT, OBJECT])
        roles, role_of = _first_occurrences(facts, [RELATION, OBJECT])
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

    def queries(
        self, subject: Int[np.ndarray, " queries"], relation: Int[np.ndarray, " queries"], time: int, horizon: int
    ) -> NeighbourQueries:
        horizon = min(horizon, time)
        edges, pairs = (line.before(subject, np.zeros_like(subject), horizon) for line in (self._edges, self._pairs))
        return NeighbourQueries(subject, relation, edges, pairs, np.int32(time), np.int32(horizon))


def _first_occurrences(facts: Facts, columns: list[int]) -> tuple[Facts, Int[np.ndarray, " facts"]]:
    """The first row with each value of the columns, in the given order, and each row's place among those."""
    group = np.zeros(len(facts), np.int64)
    for column in columns:
        _, first, group = np.unique(group << 32 | facts[:, column], return_index=True, return_inverse=True)
    return facts[np.sort(first)], np.argsort(np.argsort(first))[group].astype(np.int32)


class Roles(NamedTuple):
    relation: Int[Array, " roles"]
    entity: Int[Array, " roles"]
    counts: Float[Array, "roles scales"]
    seen: Bool[Array, " roles"]
    words: Int[Array, "entities words"]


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
