"""The second hop: the latest facts of those who stand close to a subject.

A query has a few sources: its subject, the subject's group, and its closest partners. A group is all entities with one
qualifier, such as India, "Police (India)" and "Citizen (India)". Each source gives two windows of its latest facts:
under any relation, and under the query's own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tkg_jax._util.hardware import accelerator_bytes
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts
from tkg_jax.data.index import pack
from tkg_jax.forecasting.history.qualifiers import name_parts
from tkg_jax.forecasting.history.search import end_of_run, strides_over
from tkg_jax.forecasting.history.view import lengthened

ITSELF, GROUP, FIRST_PARTNER = range(3)
PARTNERS = 4
SOURCES = FIRST_PARTNER + PARTNERS
WINDOWS, WINDOW = 2, 16
PATHS = SOURCES * WINDOWS * WINDOW
"""Per query."""


class Paths(NamedTuple):
    """Each path ends with a fact of a source. The last axis holds that window's facts, the latest first."""

    via: Int[Array, "queries partners"]
    """The pair that leads to each partner."""
    fact: Int[Array, "queries sources windows window 4"]
    age: Int[Array, "queries sources windows window"]
    valid: Bool[Array, "queries sources windows window"]


class PathTables(NamedTuple):
    """A node is an entity, or a group of several."""

    facts: Int[ArrayLike, "facts 4"]
    listed: Int[ArrayLike, "entries windows"]
    """Each node's facts in two orders: by time, and by relation and then time."""
    start: Int[ArrayLike, " nodes+1"]
    group: Int[ArrayLike, " entities"]
    """The node of each entity's group. One that is alone in it is its own."""
    strides: Int[ArrayLike, " halvings"]
    """They span the longest node."""

    @classmethod
    def build(cls, facts: Facts, names: Sequence[str]) -> "PathTables":
        """The facts are distinct, and include their inverses."""
        facts = facts[np.lexsort(facts.T[[SUBJECT, RELATION, OBJECT, TIME]])].astype(np.int32)
        qualifiers = np.asarray(name_parts(names).part)[:, 1]
        _, label, members = np.unique(qualifiers, return_inverse=True, return_counts=True)
        group = np.where(members[label] > 1, len(names) + label, np.arange(len(names))).astype(np.int32)
        in_groups = np.flatnonzero(group[facts[:, SUBJECT]] >= len(names))
        fact = np.append(np.arange(len(facts)), in_groups).astype(np.int32)
        node = np.append(facts[:, SUBJECT], group[facts[in_groups, SUBJECT]])
        orders = (np.argsort(key, kind="stable") for key in (node, pack(node, facts[fact, RELATION])))
        lengths = np.bincount(node, minlength=2 * len(names))
        strides = strides_over(lengths.max())
        start = np.append(0, np.cumsum(lengths)).astype(np.int32)
        return cls(facts, np.column_stack([fact[order] for order in orders]), start, group, strides)

    def padded(self) -> "PathTables":
        return self._replace(facts=lengthened(self.facts), listed=lengthened(self.listed))

    def read(
        self,
        subject: Int[Array, " queries"],
        relation: Int[Array, " queries"],
        cutoff: Int[Array, ""],
        via: Int[Array, "queries partners"],
        pair_entity: Int[Array, " pairs"],
    ) -> Paths:
        """`via` points past the pairs where a subject has too few partners."""
        facts, listed, start, group, strides = map(jnp.asarray, self)
        node = jnp.column_stack([subject, group[subject], pair_entity[via]])[:, :, None, None]
        exists = jnp.pad(via < len(pair_entity), ((0, 0), (FIRST_PARTNER, 0)), constant_values=True)[:, :, None, None]
        first, end, window = start[node], start[node + 1], jnp.arange(WINDOWS)[:, None]

        def fact_at(entry: Int[Array, "*n"]) -> tuple[Int[Array, "*n 4"], Int[Array, "*n"]]:
            """Also how far its relation lies past the query's; 0 in the window that takes any."""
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


def closest(
    closeness: Float[Array, " pairs"], query: Int[Array, " pairs"], queries: int
) -> Int[Array, "queries partners"]:
    """Each query's pairs with the highest closeness above 0; the first of equals. Past the pairs if there is none."""
    position = jnp.arange(len(query))

    def take_best(left: Float[Array, " pairs"], _: None) -> tuple[Float[Array, " pairs"], Int[Array, " queries"]]:
        is_best = (left > 0) & (left == jax.ops.segment_max(left, query, queries)[query])
        best = jnp.full(queries, len(query)).at[query].min(jnp.where(is_best, position, len(query)))
        return left.at[best].set(0, mode="drop"), best

    return jax.lax.scan(take_best, closeness, length=PARTNERS, unroll=bool(accelerator_bytes()))[1].T
