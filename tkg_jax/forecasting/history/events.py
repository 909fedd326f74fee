"""The view of the last snapshot as events in waves, for a model that updates both ends of one fact after another.

No entity occurs twice in a wave, and each entity's events keep their order. A wave can therefore be applied at once.
Within a snapshot, events come in the order of their ids: the data gives them no other.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from tkg_jax.data.graph import RELATION, TIME, Facts
from tkg_jax.data.index import in_time_order
from tkg_jax.forecasting.history.snapshots import NOBODY, BySnapshot, SnapshotGraphs
from tkg_jax.forecasting.history.view import WHOLE_SNAPSHOTS, Index, Rows, View, round_up

WAVE_WIDTH = 16


class Waves(NamedTuple):
    """What the view `Events` reads: the last snapshot's facts, in groups in which no entity occurs twice.

    Attributes:
        entity: `[nodes]`, those that have a fact. They are sorted, and padded with an id past all entities.
        subject: `[waves, 16]`, a place in `entity`, or past its end in padding.
        relation: `[waves, 16]`, never an inverse.
        object: `[waves, 16]`, as `subject`.
        time: the snapshot's time.
    """

    entity: Int[Array, " nodes"]
    subject: Int[Array, "waves width"]
    relation: Int[Array, "waves width"]
    object: Int[Array, "waves width"]
    time: Int[Array, ""]


class EventTables(NamedTuple):
    nodes: BySnapshot
    events: BySnapshot
    """The four columns of the facts, and each fact's slot: its place in its snapshot's flattened waves."""
    waves: Int[ArrayLike, " waves"]
    """An array whose length tells compiled code how many waves to read."""


class EventIndex(Index):
    def __init__(self, facts: Facts, relations: int) -> None:
        graphs = SnapshotGraphs(facts)
        events = in_time_order(facts[facts[:, RELATION] < relations // 2], [])
        snapshots = np.split(events, np.searchsorted(events[:, TIME], graphs.times[1:]))
        slot = np.concatenate([_slots(snapshot) for snapshot in snapshots])
        nodes = BySnapshot.of(graphs.times, graphs.node_snapshot, graphs.entity)
        placed = BySnapshot.of(graphs.times, np.searchsorted(graphs.times, events[:, TIME]), *events.T, slot)
        self.tables = EventTables(nodes, placed, np.arange(slot.max() // WAVE_WIDTH + 1))

    def padded_tables(self) -> EventTables:
        nodes, events, waves = self.tables
        return EventTables(nodes.padded(), events.padded(), np.arange(round_up(len(waves))))

    def rows_read(self, shape: Rows) -> int:
        return shape.queries + 2 * WAVE_WIDTH * len(self.tables.waves)


def _slots(events: Facts) -> list[int]:
    """Place each event in the first wave that is not full, after the waves of its entities' earlier events."""
    next_wave: Counter[int] = Counter()
    taken: Counter[int] = Counter()
    slots = []
    for subject, _, object_, _ in events.tolist():
        wave = max(next_wave[subject], next_wave[object_])
        while taken[wave] == WAVE_WIDTH:
            wave += 1
        slots.append(wave * WAVE_WIDTH + taken[wave])
        taken[wave] += 1
        next_wave[subject] = next_wave[object_] = wave + 1
    return slots


@dataclass(frozen=True)
class Events(View):
    """The last snapshot. `advance` gets `Waves`, and `query` gets `Asked`.

    Attributes:
        relations: how many there are, with their inverses.
    """

    relations: int

    remedy: ClassVar = WHOLE_SNAPSHOTS

    def index(self, facts: Facts, names: Sequence[str]) -> EventIndex:
        return EventIndex(facts, self.relations)

    def read_shared(self, tables: EventTables, cutoff: Int[ArrayLike, ""]) -> Waves:
        size = jnp.size(tables.waves) * WAVE_WIDTH
        ((entity,),) = tables.nodes.last(1, cutoff, padding=NOBODY)
        subject, relation, object_, time, slot = (column[0] for column in tables.events.last(1, cutoff, padding=size))

        def in_waves(values: Int[Array, " events"], padding: int) -> Int[Array, "waves width"]:
            return jnp.full(size, padding).at[slot].set(values, mode="drop").reshape(-1, WAVE_WIDTH)

        subject, object_ = (in_waves(jnp.searchsorted(entity, end), len(entity)) for end in (subject, object_))
        return Waves(entity, subject, in_waves(relation, 0), object_, time[0])
