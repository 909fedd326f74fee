"""The views of the history, the records that they give a forecaster, and the interface for a view of your own."""

from tkg_jax.data.index import HistoryIndex, Slices, Timeline
from tkg_jax.forecasting.echo.index import Capacity, NeighbourIndex
from tkg_jax.forecasting.echo.neighbours import Edges, Neighbourhood, Neighbours, Pairs, Paths, Roles, UnreadRoles
from tkg_jax.forecasting.history.answers import Answers, EarlierAnswers, HistoryColumns
from tkg_jax.forecasting.history.combined import Views
from tkg_jax.forecasting.history.counts import Past
from tkg_jax.forecasting.history.episodes import Episodes, Hop, OwnPast
from tkg_jax.forecasting.history.events import Events, Waves
from tkg_jax.forecasting.history.qualifiers import NameParts
from tkg_jax.forecasting.history.view import Asked, Index, Rows, View
from tkg_jax.forecasting.history.window import Recent, Snapshots, Window
from tkg_jax.slices import dense_counts, dense_rows

__all__ = [
    "Answers",
    "Asked",
    "Capacity",
    "EarlierAnswers",
    "Edges",
    "Episodes",
    "Events",
    "HistoryColumns",
    "HistoryIndex",
    "Hop",
    "Index",
    "NameParts",
    "NeighbourIndex",
    "Neighbourhood",
    "Neighbours",
    "OwnPast",
    "Pairs",
    "Past",
    "Paths",
    "Recent",
    "Roles",
    "Rows",
    "Slices",
    "Snapshots",
    "Timeline",
    "UnreadRoles",
    "View",
    "Views",
    "Waves",
    "Window",
    "dense_counts",
    "dense_rows",
]
