"""Who was linked to whom before a given time: sparse at rest, dense per batch."""

from tkg_jax.history.expand import dense_rows
from tkg_jax.history.index import HistoryIndex
from tkg_jax.history.neighbours import Capacity, NeighbourIndex

__all__ = ["Capacity", "HistoryIndex", "NeighbourIndex", "dense_rows"]
