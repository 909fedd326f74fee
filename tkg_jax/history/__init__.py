"""Who was linked to whom before a given time: sparse at rest, dense per batch."""

from tkg_jax.history.answers import Answers
from tkg_jax.history.episodes import Episodes
from tkg_jax.history.events import Events
from tkg_jax.history.expand import dense_rows
from tkg_jax.history.index import HistoryIndex
from tkg_jax.history.neighbours import Capacity, NeighbourIndex, Neighbours
from tkg_jax.history.window import Window

__all__ = [
    "Answers",
    "Capacity",
    "Episodes",
    "Events",
    "HistoryIndex",
    "NeighbourIndex",
    "Neighbours",
    "Window",
    "dense_rows",
]
