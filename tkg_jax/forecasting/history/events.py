"""The view of the last snapshot as events in waves, for a model that updates both ends of one fact after another.

No entity occurs twice in a wave, and each entity's events keep their order. A wave can therefore be applied at once.
Within a snapshot, events come in the order of their ids: the data gives them no other.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from tkg_jax.data.graph import RELATION, TIME, Facts
from tkg_jax.data.index import in_time_order
from tkg_jax.forecasting.history.snapshots import NOBODY, SnapshotGraphs, Spans
from tkg_jax.forecasting.history.view import WHOLE_SNAPSHOTS, Index, Rows, View, lengthened, round_up

WAVE_WIDTH = 16


class Waves(NamedTuple):
    """What the view `Events` reads. An event's ends are places in `entity`, or past its end in padding."""

    entity: Int[Array, " nodes"]
    """Those that have a fact, sorted, and padded with an id past all entities."""
    subject: Int[Array, "waves width"]
    relation: Int[Array, "waves width"]
    object: Int[Array, "waves width"]
    time: Int[Array, ""]


class EventTables(NamedTuple):
    node_spans: Spans
    entity: Int[ArrayLike, " nodes"]
    event_spans: Spans
    events: Int[ArrayLike, "events 4"]
    seat: Int[ArrayLike, " events"]
    """Each event's place in its snapshot's waves, flattened."""
    waves: Int[ArrayLike, " waves"]
    """Its length tells compiled code how many waves to read."""


class EventIndex(Index):
    def __init__(self, facts: Facts, relations: int) -> None:
        graphs = SnapshotGraphs(facts)
        events = in_time_order(facts[facts[:, RELATION] < relations // 2], [])
        nodes = Spans.of(graphs.times, graphs.node_snapshot)
        spans = Spans.of(graphs.times, np.searchsorted(graphs.times, events[:, TIME]))
        seat = np.concatenate([_seats(snapshot) for snapshot in np.split(events, np.asarray(spans.start)[1:-1])])
        self.tables = EventTables(nodes, graphs.entity, spans, events, seat, np.arange(seat.max() // WAVE_WIDTH + 1))

    def padded_tables(self) -> EventTables:
        nodes, entity, spans, events, seat, waves = self.tables
        waves = np.arange(round_up(len(waves)))
        return EventTables(
            nodes.padded(), lengthened(entity), spans.padded(), lengthened(events), lengthened(seat), waves
        )

    def rows_read(self, shape: Rows) -> int:
        return shape.queries + 2 * WAVE_WIDTH * len(self.tables.waves)


def _seats(events: Facts) -> list[int]:
    """Each event joins the first wave that has room, after those of its entities' earlier events."""
    next_wave: Counter[int] = Counter()
    taken: Counter[int] = Counter()
    seats = []
    for subject, _, object_, _ in events.tolist():
        wave = max(next_wave[subject], next_wave[object_])
        while taken[wave] == WAVE_WIDTH:
            wave += 1
        seats.append(wave * WAVE_WIDTH + taken[wave])
        taken[wave] += 1
        next_wave[subject] = next_wave[object_] = wave + 1
    return seats


@dataclass(frozen=True)
class Events(View):
    """The last snapshot. `advance` gets `Waves`, and `query` the bare queries."""

    relations: int
    """With their inverses."""

    remedy: ClassVar = WHOLE_SNAPSHOTS

    def index(self, facts: Facts, names: Sequence[str]) -> EventIndex:
        return EventIndex(facts, self.relations)

    def read_shared(self, tables: EventTables, cutoff: Int[ArrayLike, ""]) -> Waves:
        node_spans, entities, event_spans, events, seats, waves = jax.tree.map(jnp.asarray, tables)
        (node,), (is_node,) = node_spans.last(1, cutoff)
        (event,), (is_event,) = event_spans.last(1, cutoff)
        entity = jnp.where(is_node, entities[node], NOBODY)
        subject, relation, object_, time = events[event].T
        size = len(waves) * WAVE_WIDTH
        seat = jnp.where(is_event, seats[event], size)

        def seated(values: Int[Array, " events"], padding: int) -> Int[Array, "waves width"]:
            return jnp.full(size, padding).at[seat].set(values, mode="drop").reshape(-1, WAVE_WIDTH)

        subject, object_ = (seated(jnp.searchsorted(entity, end), len(entity)) for end in (subject, object_))
        return Waves(entity, subject, seated(relation, 0), object_, time[0])
