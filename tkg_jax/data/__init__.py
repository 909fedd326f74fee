"""Graphs and where they come from. Nothing here imports JAX."""

from tkg_jax.data.calendar import Calendar, IntervalCalendar
from tkg_jax.data.catalogue import CATALOGUE
from tkg_jax.data.features import FeatureTable, sentence_vectors
from tkg_jax.data.graph import Graph, orient, with_inverses
from tkg_jax.data.loading import inspect, load
from tkg_jax.data.sample import sample_graph
from tkg_jax.data.summary import summarise

__all__ = [
    "CATALOGUE",
    "Calendar",
    "FeatureTable",
    "Graph",
    "IntervalCalendar",
    "inspect",
    "load",
    "orient",
    "sample_graph",
    "sentence_vectors",
    "summarise",
    "with_inverses",
]
