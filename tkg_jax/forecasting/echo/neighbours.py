"""Echo's view of the history: everyone whom a subject has met, through which relations and when, and whom those met.

`tkg_jax.forecasting.echo.index` builds the tables that are read here, and says what edges, pairs and roles are.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tkg_jax._util.compiler import jit
from tkg_jax._util.hardware import accelerator_bytes
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts
from tkg_jax.forecasting.echo.index import (
    FEW_ROLES,
    NO_WORD,
    Capacity,
    NeighbourIndex,
    NeighbourQueries,
    NeighbourTables,
    PathTables,
    RoleTables,
)
from tkg_jax.forecasting.history.counts import SCALES, Past, end_of_run
from tkg_jax.forecasting.history.qualifiers import Qualifier
from tkg_jax.forecasting.history.view import Index, View
from tkg_jax.slices import expand

# Columns of `Pairs.counts`: the scales under any relation, and then under the query's own.
ANY_RECENT, ANY_MONTH, ANY_EVER, OWN_MONTH = 1, 3, len(SCALES) - 1, len(SCALES) + 3
_NO_COUNT = 1e-6
"""Keeps the shares of a subject without history at zero."""

ITSELF, GROUP, FIRST_PARTNER = range(3)
PARTNERS = 4
SOURCES = FIRST_PARTNER + PARTNERS
WINDOWS, WINDOW = 2, 16
PATHS = SOURCES * WINDOWS * WINDOW
"""The number of paths that each query reads."""
_LISTED_PATHS = 3
"""The most paths in an explanation."""

_EDGE_COST, _PAIR_COST, _PATH_COST = 40, 100, 30
"""The work for one edge, one pair and one path, in logits."""


class Roles(NamedTuple):
    """How often and how lately entities have been objects of each relation, and the words of their names.

    Attributes:
        relation: `[roles]`.
        entity: `[roles]`, a row of `words`.
        counts: `[roles, 6]`, decayed as in `Past`.
        seen: `[roles]`, false for a role that begins at the cutoff or later.
        words: `[entities, words]`, those that two names had before the cutoff.
        ids: `[entities]`, which entities these are, or None for all. Padding lies past the last entity.
    """

    relation: Int[Array, " roles"]
    entity: Int[Array, " roles"]
    counts: Float[Array, "roles scales"]
    seen: Bool[Array, " roles"]
    words: Int[Array, "entities words"]
    ids: Int[Array, " entities"] | None = None


class UnreadRoles(NamedTuple):
    """The roles of a large graph, of which a training step reads only some.

    Attributes:
        tables: the roles of all times, which reach past the cutoff.
        cutoff: its methods read only facts before this step.
    """

    tables: RoleTables
    cutoff: Int[ArrayLike, ""]

    def of_all(self) -> Roles:
        """Read the roles of every entity."""
        past = self.tables.counts.before(jnp.arange(jnp.size(self.tables.entity)), self.cutoff)
        relation, entity = jnp.asarray(self.tables.relation), jnp.asarray(self.tables.entity)
        return Roles(relation, entity, past.counts, past.seen, self._words(slice(None)))

    def of_some(self, ids: Int[Array, " some"]) -> Roles:
        """Read some entities' roles, at a cost that ignores the graph's size. The view must have `few_roles`."""
        start, entity = jnp.asarray(self.tables.start), jnp.repeat(jnp.arange(len(ids)), FEW_ROLES)
        role = (start[ids, None] + jnp.arange(FEW_ROLES)).ravel()
        past = self.tables.counts.before(role, self.cutoff)
        seen = past.seen & (role < start[ids + 1][entity])
        counts = jnp.where(seen[:, None], past.counts, 0)
        return Roles(jnp.asarray(self.tables.relation)[role], entity, counts, seen, self._words(ids), ids)

    def _words(self, ids: Int[Array, " some"] | slice) -> Int[Array, "some words"]:
        words, shared_since = jnp.asarray(self.tables.words)[ids], jnp.asarray(self.tables.shared_since)[ids]
        return jnp.where(shared_since < self.cutoff, words, NO_WORD)


class Paths(NamedTuple):
    """The second hop: the latest facts of those who stand close to a subject.

    A query has a few sources: its subject, the subject's group, and its closest partners. A group is all entities with
    one qualifier, such as India, "Police (India)" and "Citizen (India)". Each source gives two windows of its facts,
    the latest first: under any relation, and under the query's own.

    Attributes:
        via: `[queries, 4]`, the pair that leads to each partner.
        fact: `[queries, sources, windows, 16, 4]`, as subject, relation, object and time.
        age: `[queries, sources, windows, 16]`, the steps from that time to the cutoff.
        valid: of the same shape, false for padding.
    """

    via: Int[Array, "queries partners"]
    fact: Int[Array, "queries sources windows window 4"]
    age: Int[Array, "queries sources windows window"]
    valid: Bool[Array, "queries sources windows window"]


class Edges(NamedTuple):
    """A row for each query and edge of its subject. An edge is a past triple.

    Attributes:
        query: `[edges]`, a row of the batch.
        pair: `[edges]`, a row of `Pairs`. Padding points past the last.
        relation: `[edges]`.
        past: each edge's counts and ages.
        paths: where they lead on to, or None if the view reads no paths.
    """

    query: Int[Array, " edges"]
    pair: Int[Array, " edges"]
    relation: Int[Array, " edges"]
    past: Past
    paths: Paths | None = None


class Pairs(NamedTuple):
    """A row for each query and partner of its subject.

    Attributes:
        query: `[pairs]`, a row of the batch.
        entity: `[pairs]`, the partner.
        valid: `[pairs]`, false for padding, which has no counts.
        counts: `[pairs, 12]`, decayed as in `Past`: under any relation, and then under the query's own.
        weight: what each counts in a sum over partners, where those are a sample.
    """

    query: Int[Array, " pairs"]
    entity: Int[Array, " pairs"]
    valid: Bool[Array, " pairs"]
    counts: Float[Array, "pairs 2*scales"]
    weight: Float[ArrayLike, "*#pairs"] = 1.0

    def shares(self, queries: int) -> Float[Array, "pairs 2*scales"]:
        """Return each partner's part of its subject's counts."""
        return self.counts / (self.totals(queries)[self.query] + _NO_COUNT)

    def totals(self, queries: int) -> Float[Array, "queries 2*scales"]:
        return jax.ops.segment_sum(self.counts, self.query, queries)


class Neighbourhood(NamedTuple):
    """What the view `Neighbours` reads for a batch.

    Attributes:
        subject: `[queries]`.
        relation: `[queries]`.
        time: the step that is asked about.
        cutoff: only facts before this step were read.
        edges: the past triples of each query's subject.
        pairs: the entities that it has met.
    """

    subject: Int[ArrayLike, " queries"]
    relation: Int[ArrayLike, " queries"]
    time: Int[ArrayLike, ""]
    cutoff: Int[ArrayLike, ""]
    edges: Edges
    pairs: Pairs


@dataclass(frozen=True)
class Neighbours(View):
    """Each subject's edges, with decayed counts. `encode` gets `Roles`, and `query` a `Neighbourhood`.

    Attributes:
        edges_per_entity: the most that a query reads; 0 for all.
        paths: whether the edges come with their `Paths`.
        few_roles: for a large graph: `encode` gets `UnreadRoles`, of which each entity has few.
        qualifier: which parentheses of a name give its group: the `last`, or the `first`.
    """

    edges_per_entity: int = 0
    paths: bool = True
    few_roles: bool = False
    qualifier: Qualifier = "last"

    entries_of: ClassVar = {"edges": "edges", "pairs": "pairs"}
    remedy: ClassVar = "Lower --batch-size, or set a lower max_edges."

    def index(self, facts: Facts, names: Sequence[str]) -> NeighbourIndex:
        return NeighbourIndex(
            facts,
            names,
            edges_per_entity=self.edges_per_entity,
            paths=self.paths,
            few_roles=self.few_roles,
            qualifier=self.qualifier,
        )

    def read_shared(self, tables: NeighbourTables, cutoff: Int[ArrayLike, ""]) -> Roles | UnreadRoles:
        roles = UnreadRoles(tables.roles, cutoff)
        return roles if self.few_roles else roles.of_all()

    def read(self, tables: NeighbourTables, located: NeighbourQueries, shape: Capacity) -> Neighbourhood:
        edges, pairs = _read_edges(tables, located, shape)
        return Neighbourhood(located.subject, located.relation, located.time, located.cutoff, edges, pairs)

    def explanations(self, index: Index, tables: NeighbourTables, facts: Facts) -> dict[str, list[list[Facts]]]:
        if not self.paths:
            return {}
        shape = index.capacity(1)

        @lru_cache(maxsize=1)  # The answers to one query come together.
        def read(subject: int, relation: int, time: int) -> Neighbourhood:
            located = index.queries(np.array([subject]), np.array([relation]), time, time)
            return jax.device_get(_compiled_read(self, tables, self.resize(located, shape), shape))

        return {"paths": [_paths_to(read(s, r, t), answer) for s, r, answer, t in facts.tolist()]}

    def costs(self, answers: int) -> tuple[float, ...]:
        return answers + self.paths * PATHS * _PATH_COST, _EDGE_COST, _PAIR_COST


_compiled_read = jit(Neighbours.read, static_argnums=(0, 3))


def _read_edges(tables: NeighbourTables, queries: NeighbourQueries, capacity: Capacity) -> tuple[Edges, Pairs]:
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
    via = _closest(closeness, query, len(queries.subject))
    paths = _read_paths(tables.paths, queries.subject, queries.relation, queries.cutoff, via, pairs.entity)
    return edges._replace(paths=paths), pairs


def _closest(
    closeness: Float[Array, " pairs"], query: Int[Array, " pairs"], queries: int
) -> Int[Array, "queries partners"]:
    """Return each query's pairs of highest positive closeness, the first of equals. A missing one is out of range."""
    position = jnp.arange(len(query))

    def take_best(left: Float[Array, " pairs"], _: None) -> tuple[Float[Array, " pairs"], Int[Array, " queries"]]:
        is_best = (left > 0) & (left == jax.ops.segment_max(left, query, queries)[query])
        best = jnp.full(queries, len(query)).at[query].min(jnp.where(is_best, position, len(query)))
        return left.at[best].set(0, mode="drop"), best

    return jax.lax.scan(take_best, closeness, length=PARTNERS, unroll=bool(accelerator_bytes()))[1].T


def _read_paths(
    tables: PathTables,
    subject: Int[Array, " queries"],
    relation: Int[Array, " queries"],
    cutoff: Int[Array, ""],
    via: Int[Array, "queries partners"],
    pair_entity: Int[Array, " pairs"],
) -> Paths:
    """Read the latest facts of each query's sources. `via` is out of range where a subject has too few partners."""
    facts, listed, start, group, strides = map(jnp.asarray, tables)
    node = jnp.column_stack([subject, group[subject], pair_entity[via]])[:, :, None, None]
    exists = jnp.pad(via < len(pair_entity), ((0, 0), (FIRST_PARTNER, 0)), constant_values=True)[:, :, None, None]
    first, end, window = start[node], start[node + 1], jnp.arange(WINDOWS)[:, None]

    def fact_at(entry: Int[Array, "*n"]) -> tuple[Int[Array, "*n 4"], Int[Array, "*n"]]:
        """Return an entry's fact, and its relation minus the query's, or 0 in the window for any relation."""
        fact = facts[listed[entry, window]]
        return fact, window * (fact[..., RELATION] - relation[:, None, None, None])

    def is_before(entry: Int[Array, "*n"]) -> Bool[Array, "*n"]:
        fact, past_relation = fact_at(entry)
        return (past_relation < 0) | ((past_relation == 0) & (fact[..., TIME] < cutoff))

    stop = end_of_run(is_before, jnp.repeat(first, WINDOWS, axis=2), end, strides)
    entry = stop - 1 - jnp.arange(WINDOW)
    fact, past_relation = fact_at(entry)
    valid = exists & (entry >= first) & (past_relation == 0)
    return Paths(via, jnp.where(valid[..., None], fact, 0), jnp.where(valid, cutoff - fact[..., TIME], 1), valid)


def _paths_to(asked: Neighbourhood, answer: int) -> list[Facts]:
    """List one query's paths to an answer, one through each third entity. Partners come first, the latest first."""
    subject, paths = np.asarray(asked.subject)[0], jax.tree.map(lambda rows: rows[0], asked.edges.paths)
    by_a_third = ~np.isin(paths.fact[..., SUBJECT], (subject, answer))
    leads_there = paths.valid & by_a_third & (paths.fact[..., OBJECT] == answer) & (answer != subject)
    partner, last_facts = np.nonzero(leads_there)[0] - FIRST_PARTNER, paths.fact[leads_there]
    by_third: dict[int, Facts] = {}
    for number in np.lexsort((-last_facts[:, TIME], partner < 0)):
        path, third = last_facts[[number]], last_facts[number, SUBJECT]
        if partner[number] >= 0:  # A member of the subject's group needs no first fact.
            edges = np.flatnonzero(asked.edges.pair == paths.via[partner[number]])
            latest = edges[asked.edges.past.age[edges].argmin()]
            time = asked.cutoff - asked.edges.past.age[latest]
            path = np.vstack([(subject, asked.edges.relation[latest], third, time), path])
        by_third.setdefault(third, path)
    return list(by_third.values())[:_LISTED_PATHS]
