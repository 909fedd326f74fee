"""How often and how lately each entity has been an object of each relation, and the words of its name."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tkg_jax.data.graph import MAX_IDS, OBJECT, RELATION, TIME, Facts
from tkg_jax.data.index import FOREVER, first_occurrences, in_time_order
from tkg_jax.forecasting.echo.words import last_words, shared_since, shared_words
from tkg_jax.forecasting.history.counts import DecayedCounts
from tkg_jax.forecasting.history.view import lengthened

FEW_ROLES = 8
"""On a large graph, an entity has at most this many: its first ones, and one for all the later."""
OTHER_RELATIONS = 2 * MAX_IDS
"""The relation of that last role. It lies past every table's rows."""


class Roles(NamedTuple):
    relation: Int[Array, " roles"]
    entity: Int[Array, " roles"]
    """A row of `words`."""
    counts: Float[Array, "roles scales"]
    seen: Bool[Array, " roles"]
    """False for a role that begins at the cutoff or later."""
    words: Int[Array, "entities words"]
    """Those that the entity's name shares with any other, even a later one: see `shared_words`."""
    past_words: Int[Array, "entities words"]
    """Those of its last words that two names had before the cutoff."""
    ids: Int[Array, " entities"] | None = None
    """Which entities these are, unless they are all."""


class RoleTables(NamedTuple):
    """Sorted by entity."""

    relation: Int[ArrayLike, " roles"]
    entity: Int[ArrayLike, " roles"]
    counts: DecayedCounts
    start: Int[ArrayLike, " entities+1"]
    words: Int[ArrayLike, "entities words"]
    last_words: Int[ArrayLike, "entities words"]
    shared_since: Int[ArrayLike, "entities words"]

    @classmethod
    def build(cls, facts: Facts, names: Sequence[str], few: bool) -> "RoleTables":
        facts = in_time_order(facts, [OBJECT])
        roles, role_of = first_occurrences(facts, [RELATION, OBJECT])
        if few:
            place = np.arange(len(roles)) - np.searchsorted(roles[:, OBJECT], roles[:, OBJECT])
            roles[place >= FEW_ROLES - 1, RELATION] = OTHER_RELATIONS
            roles, role_of = roles[place < FEW_ROLES], np.cumsum(place < FEW_ROLES)[role_of] - 1
        first_time = np.full(len(names), FOREVER)
        np.minimum.at(first_time, roles[:, OBJECT], roles[:, TIME])
        start, words = np.searchsorted(roles[:, OBJECT], np.arange(len(names) + 1)).astype(np.int32), last_words(names)
        counts = DecayedCounts.build(role_of, facts[:, TIME])
        of_names = shared_words(names), words.ids, shared_since(words, first_time)
        return cls(roles[:, RELATION], roles[:, OBJECT], counts, start, *of_names)

    def padded(self) -> "RoleTables":
        relation, entity = lengthened(self.relation), lengthened(self.entity)
        return self._replace(relation=relation, entity=entity, counts=self.counts.padded())

    def of_all(self, cutoff: Int[ArrayLike, ""]) -> Roles:
        past = self.counts.before(jnp.arange(jnp.size(self.entity)), cutoff)
        relation, entity = jnp.asarray(self.relation), jnp.asarray(self.entity)
        return Roles(relation, entity, past.counts, past.seen, *self._words(slice(None), cutoff))

    def of_some(self, ids: Int[Array, " some"], cutoff: Int[ArrayLike, ""]) -> Roles:
        """For tables that were built with few roles. The work does not depend on the size of the graph."""
        start, entity = jnp.asarray(self.start), jnp.repeat(jnp.arange(len(ids)), FEW_ROLES)
        role = (start[ids, None] + jnp.arange(FEW_ROLES)).ravel()
        past = self.counts.before(role, cutoff)
        seen = past.seen & (role < start[ids + 1][entity])
        counts = jnp.where(seen[:, None], past.counts, 0)
        return Roles(jnp.asarray(self.relation)[role], entity, counts, seen, *self._words(ids, cutoff), ids)

    def _words(self, ids: Int[Array, " some"] | slice, cutoff: Int[ArrayLike, ""]) -> tuple[Array, Array]:
        words, last, since = (jnp.asarray(table)[ids] for table in (self.words, self.last_words, self.shared_since))
        return words, jnp.where(since < cutoff, last, 0)


class UnreadRoles(NamedTuple):
    """The roles of a large graph, of which a training step reads only some."""

    tables: RoleTables
    cutoff: Int[ArrayLike, ""]
