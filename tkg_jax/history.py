"""Who was linked to whom before a given time: sparse at rest, dense per batch."""

from tkg_jax.data.index import HistoryIndex
from tkg_jax.evaluation.expand import dense_rows
from tkg_jax.forecasting.echo.index import Capacity, NeighbourIndex
from tkg_jax.forecasting.echo.neighbours import Neighbours
from tkg_jax.forecasting.history.answers import Answers
from tkg_jax.forecasting.history.episodes import Episodes
from tkg_jax.forecasting.history.events import Events
from tkg_jax.forecasting.history.window import Window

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
