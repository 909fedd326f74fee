"""The history as one graph per snapshot. The facts here include their inverses."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, Shaped

from tkg_jax.data.graph import MAX_IDS, OBJECT, RELATION, SUBJECT, TIME, Facts, distinct_rows
from tkg_jax.data.index import FOREVER, Ids, Slices
from tkg_jax.forecasting.history.view import lengthened, round_up

NOBODY = MAX_IDS
"""The entity of padding. It is past all others, so a scatter drops it and sorted ids stay sorted."""


class SnapshotGraphs:
    """A node is an entity at a time at which it has a fact. An edge leads from a fact's subject to its object.

    Nodes are sorted by time and entity, and edges by their target, so those of a snapshot or of a node are a slice.
    """

    def __init__(self, facts: Facts) -> None:
        edges = facts[distinct_rows(facts[:, [TIME, OBJECT, SUBJECT, RELATION]])]
        self.times, snapshot = np.unique(edges[:, TIME], return_inverse=True)
        keys, self.target = np.unique(snapshot * MAX_IDS + edges[:, OBJECT], return_inverse=True)
        self.source = np.searchsorted(keys, snapshot * MAX_IDS + edges[:, SUBJECT])
        self.relation, self.edge_snapshot = edges[:, RELATION], snapshot
        self.node_snapshot, self.entity = np.divmod(keys, MAX_IDS)
        self.degree = np.bincount(self.target)
        self._first_edge = np.cumsum(self.degree) - self.degree

    def edges_into(self, nodes: Ids) -> Slices:
        return Slices(self._first_edge[nodes].astype(np.int32), self.degree[nodes].astype(np.int32))


class BySnapshot(NamedTuple):
    """A table whose rows are sorted by time, so that the last snapshots' can be read on the device."""

    times: Int[ArrayLike, " snapshots"]
    start: Int[ArrayLike, " snapshots+1"]
    slots: Int[ArrayLike, " widest"]
    """The numbers 0, 1, 2 and so on. This array's length tells compiled code how many rows to read."""
    columns: tuple[Shaped[ArrayLike, " rows"], ...]

    @classmethod
    def of(cls, times: Int[np.ndarray, " snapshots"], snapshot: Ids, *columns: np.ndarray) -> "BySnapshot":
        start = np.searchsorted(snapshot, np.arange(len(times) + 1))
        return cls(times, start, np.arange(np.diff(start).max()), columns)

    def padded(self) -> "BySnapshot":
        slots, columns = np.arange(round_up(np.size(self.slots))), tuple(map(lengthened, self.columns))
        return BySnapshot(lengthened(self.times, FOREVER), lengthened(self.start), slots, columns)

    def is_before(self, cutoff: Int[ArrayLike, ""]) -> Bool[Array, " rows"]:
        snapshots = jnp.sum(jnp.asarray(self.times) < cutoff)
        return jnp.arange(jnp.size(self.columns[0])) < jnp.asarray(self.start)[snapshots]

    def last(self, count: int, cutoff: Int[ArrayLike, ""], padding: int) -> list[Shaped[Array, "count widest"]]:
        """Read each column for the last snapshots before the cutoff, oldest first."""
        times, start, slots, columns = jax.tree.map(jnp.asarray, self)
        snapshot = jnp.sum(times < cutoff) - count + jnp.arange(count)[:, None]
        rows = start[snapshot.clip(min=0)] + slots
        is_real = (snapshot >= 0) & (rows < start[snapshot + 1])
        return [jnp.where(is_real, column[rows], padding) for column in columns]
