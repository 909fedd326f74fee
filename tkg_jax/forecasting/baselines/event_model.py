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
"""Of the steps since an entity's last event: Know-Evolve's 0.0001 per hour, if a step is a day."""

_NEVER = -1


class States(NamedTuple):
    """A row for each entity, of all or of some."""

    vector: Float[Array, "rows dim"]
    last_time: Int[Array, " rows"]
    own: PyTree
    """What else the model keeps."""

    @property
    def is_new(self) -> Bool[Array, " rows"]:
        return self.last_time == _NEVER

    def take(self, rows: Int[Array, " taken"]) -> "States":
        return jax.tree.map(lambda table: table[rows], self)

    def put(self, rows: Int[Array, " taken"], new: "States") -> "States":
        return jax.tree.map(lambda table, values: table.at[rows].set(values, mode="drop"), self, new)


class Ends(NamedTuple):
    """The ends of a wave's events: first the subjects, then the objects."""

    states: States
    other: States
    """Of the event's other end."""
    other_entity: Int[Array, " ends"]
    relation: Int[Array, " ends"]
    """Inverse at an object."""
    elapsed: Float[Array, "ends 1"]
    """Since this end's last event, scaled. 0 if it had none."""


class EventModel(MLPDecoded):
    """A subclass defines `first_vectors`, `first_own` and `update`."""

    def first_vectors(self) -> Float[Array, "entities dim"]:
        raise NotImplementedError

    def first_own(self) -> PyTree:
        raise NotImplementedError

    def update(self, ends: Ends, before: Float[Array, "entities dim"]) -> tuple[Float[Array, "ends dim"], PyTree]:
        """Each end's new `vector` and `own`, from the old ones. `before` holds all vectors as the snapshot began."""
        raise NotImplementedError

    def view(self) -> Events:
        return Events(self.relations)

    def start(self) -> States:
        return States(self.first_vectors(), jnp.full(self.entities, _NEVER), self.first_own())

    def advance(self, state: States, past: Waves) -> States:
        # Until its first event an entity follows its row of the table, which training goes on changing.
        state = state._replace(vector=jnp.where(state.is_new[:, None], self.first_vectors(), state.vector))
        before = jax.lax.stop_gradient(state.vector)

        def apply_wave(active: States, wave: tuple[Array, Array, Array]) -> tuple[States, None]:
            subject, relation, object_ = wave
            end, other = jnp.concatenate([subject, object_]), jnp.concatenate([object_, subject])
            states = active.take(end)
            elapsed = TIME_SCALE * jnp.where(states.is_new, 0, past.time - states.last_time)[:, None]
            directed = jnp.concatenate([relation, relation + self.relations // 2])
            vector, own = self.update(Ends(states, active.take(other), past.entity[other], directed, elapsed), before)
            # An entity that meets itself is updated once, as the subject.
            written = jnp.concatenate([subject, jnp.where(object_ == subject, len(past.entity), object_)])
            return active.put(written, States(vector, jnp.full(len(end), past.time), own)), None

        # The waves work on a small table of the snapshot's entities, which keeps their gradient small too.
        active, _ = jax.lax.scan(apply_wave, state.take(past.entity), (past.subject, past.relation, past.object))
        return state.put(past.entity, active)

    def encode(self, past: States) -> Float[Array, "entities dim"]:
        return past.vector

    def query(self, encoded: Float[Array, "entities dim"], asked: Asked) -> Float[Array, "queries 3*dim"]:
        subject, relation = jnp.asarray(asked.subject), jnp.asarray(asked.relation)
        return self.joined(subject, encoded[subject], relation)

    def held_floats(self, shape: Rows, rows: int) -> int:
        return HELD_COPIES * self.settings.dim * (rows + self.entities)

    def entity_vectors(self, encoded: PyTree) -> Float[Array, "entities dim"]:
        return encoded
