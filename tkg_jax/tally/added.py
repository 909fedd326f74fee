"""Columns that are added to Tally's evidence: their interface, and those of the graph's feature tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from jaxtyping import ArrayLike, Float, Int

from tkg_jax._util.errors import TkgError, require, require_choice
from tkg_jax._util.settings import Part, Parts
from tkg_jax.data.features import FeatureTable
from tkg_jax.data.graph import Facts, Graph

_MOST_FEATURES = 32
"""A wider table is folded into so many columns, since each one costs as much as a count does."""

Candidates = Int[np.ndarray, "queries candidates"]
AddedColumns = Float[ArrayLike, "queries candidates columns"]


@dataclass(frozen=True)
class ColumnQueries:
    """The queries (subject, relation, ?, time) that columns are computed for."""

    subject: Int[np.ndarray, " queries"]
    relation: Int[np.ndarray, " queries"]
    """A query for a subject has the inverse relation, whose id is larger by the number of relations."""
    time: Int[np.ndarray, " queries"]
    cutoff: Int[np.ndarray, " queries"]
    """A forecast may read only the facts before this time."""
    left_out: Int[np.ndarray, "queries 4"]
    """A fact that the query may not read, or -1: its own in training for completion, or one that is being explained."""
    nearest_facts: Callable[[Int[np.ndarray, "queries *n"], int], Int[np.ndarray, "queries *n most 4"]]
    """Look up so many facts of each entity, with the entity as their subject. See `EvidenceCounter.look_up`."""


class TallyColumns:
    """The base class of columns that you add to Tally's evidence. A subclass has `names`, and defines `compute`.

    Attributes:
        graph: the data, for its names and features.
        facts: the distinct facts that Tally reads. In forecasting these are all, so mind each query's cutoff.
    """

    names: ClassVar[Sequence[str]] = ()
    """The name of each column."""

    def __init__(self, graph: Graph, facts: Facts) -> None:
        self.graph, self.facts = graph, facts

    @classmethod
    def names_for(cls, graph: Graph) -> Sequence[str]:
        """Return the columns' names. Override this if they depend on the data."""
        return cls.names

    def compute(self, queries: ColumnQueries, candidates: Candidates) -> AddedColumns:
        """Return finite numbers for each candidate. Those of padding, whose id is -1, are ignored.

        This runs on the host, in several threads at once.
        """
        raise NotImplementedError


class EntityFeatures(TallyColumns):
    """The candidate's features, the subject's, and the cosine of the angle between the two."""

    @classmethod
    def names_for(cls, graph: Graph) -> Sequence[str]:
        names = _feature_names(graph.entity_features, "entity")
        return [*(f"{owner}: {name}" for owner in ("candidate", "subject") for name in names), "cosine of features"]

    def compute(self, queries: ColumnQueries, candidates: Candidates) -> AddedColumns:
        (folded, directions), subject = self._tables, queries.subject
        cosine = directions[candidates] @ directions[subject, :, None]
        return np.dstack([*np.broadcast_arrays(folded[candidates], folded[subject, None]), cosine])

    @cached_property
    def _tables(self) -> tuple[Float[np.ndarray, "entities folded"], Float[np.ndarray, "entities width"]]:
        rows = self.graph.features.of_entities(len(self.graph.entities))
        lengths = np.linalg.norm(rows.astype(np.float64), axis=1, keepdims=True)
        return _folded(rows), (rows / np.where(lengths > 0, lengths, 1)).astype(np.float32)


class RelationFeatures(TallyColumns):
    """The asked relation's features, and whether it is asked inversely. All candidates of a query share them."""

    @classmethod
    def names_for(cls, graph: Graph) -> Sequence[str]:
        return [*(f"relation: {name}" for name in _feature_names(graph.relation_features, "relation")), "is inverse"]

    def compute(self, queries: ColumnQueries, candidates: Candidates) -> AddedColumns:
        return np.repeat(self._table[queries.relation, None], candidates.shape[1], axis=1)

    @cached_property
    def _table(self) -> Float[np.ndarray, "relations columns"]:
        rows = _folded(self.graph.features.of_relations(2 * len(self.graph.relations)))
        return np.column_stack([rows, np.arange(len(rows)) >= len(self.graph.relations)])


def _feature_names(table: FeatureTable, part: str) -> Sequence[str]:
    require(
        table, f"The columns {part}-features need a table, and the graph has none. Give one with --{part}-features."
    )
    if table.columns and table.width <= _MOST_FEATURES:
        return table.columns
    return [f"feature {number}" for number in range(min(table.width, _MOST_FEATURES))]


def _folded(rows: Float[np.ndarray, "rows width"]) -> Float[np.ndarray, "rows folded"]:
    """Sum every 32nd column. Unlike principal components, this keeps its meaning when the table gains rows."""
    firsts = range(min(rows.shape[1], _MOST_FEATURES))
    return np.column_stack([rows[:, first::_MOST_FEATURES].sum(axis=1) for first in firsts])


class _SeveralParts(Parts):
    """Parts of which a setting may name several, joined by `+`. Its function is then the tuple of them."""

    def resolve(self, value: Any) -> Part:
        require(isinstance(value, str), "The setting columns takes names. Register the class with register_columns.")
        if isinstance(value, Part):
            return value
        names = [] if value == "none" else value.split("+")
        for name in names:
            require_choice(self.kind, name, self)
        return Part(value, tuple(self[name] for name in dict.fromkeys(names) if name != "none"))


ADDED_COLUMNS = _SeveralParts(
    "columns", {"none": None, "entity-features": EntityFeatures, "relation-features": RelationFeatures}
)


def feature_columns(graph: Graph) -> str:
    """Return the value of the setting `columns` that reads whichever feature tables the graph has."""
    tables = {"entity-features": graph.entity_features, "relation-features": graph.relation_features}
    return "+".join(name for name, table in tables.items() if table) or "none"


def added_names(columns: Sequence[type[TallyColumns]], graph: Graph) -> tuple[str, ...]:
    """Return the names of all these classes' columns, in order."""
    return tuple(name for each in columns for name in _checked_names(each, graph))


def _checked_names(columns: type[TallyColumns], graph: Graph) -> Sequence[str]:
    names = columns.names_for(graph)
    require(
        isinstance(names, tuple | list) and names and all(isinstance(name, str) for name in names),
        f"{columns.__name__}.names must be a tuple with a name for each column, not {names!r}.",
    )
    return names


def checked_columns(columns: TallyColumns, queries: ColumnQueries, candidates: Candidates) -> np.ndarray:
    """Compute the columns, with zeros for padding. Refuse a wrong shape, and any number that is not finite."""
    kind, values = type(columns), np.asarray(columns.compute(queries, candidates.copy()))
    names = kind.names_for(columns.graph)
    expected = [*candidates.shape, len(names)]
    require(
        list(values.shape) == expected and values.dtype.kind in "biuf",
        f"{kind.__name__}.compute must return numbers of shape [queries, candidates, columns], here {expected}, "
        f"not {values.dtype} of shape {list(values.shape)}.",
    )
    values = np.where(candidates[..., None] >= 0, values, 0).astype(np.float32, copy=False)
    if not np.isfinite(values).all():
        place = tuple(np.argwhere(~np.isfinite(values))[0])
        raise TkgError(
            f"{kind.__name__}.compute gives {values[place]} for {names[place[-1]]!r}. Return finite numbers."
        )
    return values


def register_columns(name: str, columns: type[TallyColumns]) -> None:
    """Add columns for Tally's evidence, as a value of the setting `columns`.

    Args:
        name: what the setting calls them. It takes several names joined by `+`.
        columns: a subclass of `TallyColumns`.
    """
    require(
        isinstance(columns, type) and issubclass(columns, TallyColumns),
        f"What was given for the columns {name!r} is no subclass of TallyColumns. Give the class itself.",
    )
    require(
        columns.compute is not TallyColumns.compute,
        f"{columns.__name__} lacks compute(queries, candidates). Add that to register it as {name!r}.",
    )
    require("+" not in str(name), f"A `+` joins the names of columns, so {name!r} cannot be one. Choose another.")
    ADDED_COLUMNS.register(name, columns)
