"""What Know-Evolve and DyRep share: a state per entity, which each event updates at both of its ends."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from tkg_jax.forecasting.baselines.layers import MLPDecoded
from tkg_jax.forecasting.forecaster import HELD_COPIES
from tkg_jax.forecasting.history.events import Events, Waves
from tkg_jax.forecasting.history.view import Asked, Rows

TIME_SCALE = 24e-4
"""The factor on the steps since an entity's last event. It is Know-Evolve's 0.0001 per hour, if a step is a day."""

_NEVER = -1
"""The `last_time` of an entity that has had no event."""


class States(NamedTuple):
    """The recurrent states of all entities, or of some, with a row for each."""

    vector: Float[Array, "rows dim"]
    last_time: Int[Array, " rows"]
    extra: PyTree
    """Whatever else the subclass keeps for each entity."""

    @property
    def is_new(self) -> Bool[Array, " rows"]:
        return self.last_time == _NEVER

    def take(self, rows: Int[Array, " taken"]) -> "States":
        return jax.tree.map(lambda table: table[rows], self)

    def put(self, rows: Int[Array, " taken"], new: "States") -> "States":
        return jax.tree.map(lambda table, values: table.at[rows].set(values, mode="drop"), self, new)


class Ends(NamedTuple):
    """The subjects and then the objects of a wave, which is a set of events that can be applied at the same time."""

    states: States
    other: States
    """The state of the entity at the event's other end."""
    other_entity: Int[Array, " ends"]
    relation: Int[Array, " ends"]
    """The event's relation for a subject, and its inverse for an object."""
    elapsed: Float[Array, "ends 1"]
    """The steps since this entity's last event times `TIME_SCALE`, or 0 if it had none."""


class EventModel(MLPDecoded):
    """A forecaster that updates two entities' states at each event.

    A subclass defines `first_vectors`, `first_extra` and `update`.
    """

    def first_vectors(self) -> Float[Array, "entities dim"]:
        """Return each entity's vector before its first event."""
        raise NotImplementedError

    def first_extra(self) -> PyTree:
        """Return each entity's `States.extra` before its first event."""
        raise NotImplementedError

    def update(self, ends: Ends, before: Float[Array, "entities dim"]) -> tuple[Float[Array, "ends dim"], PyTree]:
        """Return each end's new `vector` and `extra`. `before` holds all entities' vectors at the snapshot's start."""
        raise NotImplementedError

    def view(self) -> Events:
        return Events(self.relations)

    def start(self) -> States:
        return States(self.first_vectors(), jnp.full(self.entities, _NEVER), self.first_extra())

    def advance(self, state: States, past: Waves) -> States:
        """Return the states after all events of one snapshot, which are applied wave by wave."""
        # Until its first event an entity follows its row of the table, which training goes on changing.
        state = state._replace(vector=jnp.where(state.is_new[:, None], self.first_vectors(), state.vector))
        before = jax.lax.stop_gradient(state.vector)

        def apply_wave(active: States, wave: tuple[Array, Array, Array]) -> tuple[States, None]:
            subject, relation, object_ = wave
            end, other = jnp.concatenate([subject, object_]), jnp.concatenate([object_, subject])
            states = active.take(end)
            elapsed = TIME_SCALE * jnp.where(states.is_new, 0, past.time - states.last_time)[:, None]
            directed = jnp.concatenate([relation, relation + self.relations // 2])
            vector, extra = self.update(Ends(states, active.take(other), past.entity[other], directed, elapsed), before)
            # An entity that meets itself is updated once, as the subject.
            written = jnp.concatenate([subject, jnp.where(object_ == subject, len(past.entity), object_)])
            return active.put(written, States(vector, jnp.full(len(end), past.time), extra)), None

        # The waves work on a small table of the snapshot's entities, which keeps their gradient small too.
        active, _ = jax.lax.scan(apply_wave, state.take(past.entity), (past.subject, past.relation, past.object))
        return state.put(past.entity, active)

    def encode(self, past: States) -> Float[Array, "entities dim"]:
        return past.vector

    def query(self, encoded: Float[Array, "entities dim"], asked: Asked) -> Float[Array, "queries 3*dim"]:
        subject, relation = jnp.asarray(asked.subject), jnp.asarray(asked.relation)
        return self.decoder_input(subject, encoded[subject], relation)

    def held_floats(self, shape: Rows, rows: int) -> int:
        return HELD_COPIES * self.settings.dim * (rows + self.entities)

    def entity_vectors(self, encoded: PyTree) -> Float[Array, "entities dim"]:
        return encoded
