"""A view of the history: which part of the past a forecaster reads.

A view has no weights and no cursor. Its index builds tables once and locates a batch's part of them, on the host.
The view then reads that part on the device, in arrays of a fixed shape.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree

from tkg_jax._util.errors import TkgError
from tkg_jax.data.graph import Facts
from tkg_jax.data.index import Ids
from tkg_jax.data.shapes import pad

Located = Any
"""A named tuple with the fields of `Asked`, and with where these queries' past lies in the tables."""
Shape = Any
"""A named tuple of padded sizes, of which the first is `queries`."""

WHOLE_SNAPSHOTS = "It reads whole snapshots: lower --dim and --batch-size, or use a shorter --period."


class Asked(NamedTuple):
    """Queries (subject, relation, ?, time) that share their time.

    Attributes:
        subject: `[queries]`, entity ids. Padding has 0.
        relation: `[queries]`, relation ids, which may be inverses. Padding has 0.
        time: the step that is asked about.
        cutoff: only facts before this step are read. It is at most `time`.
    """

    subject: Int[ArrayLike, " queries"]
    relation: Int[ArrayLike, " queries"]
    time: Int[ArrayLike, ""]
    cutoff: Int[ArrayLike, ""]


class Rows(NamedTuple):
    """The shape of a batch whose queries have no past of their own to read.

    Attributes:
        queries: how many, with padding.
    """

    queries: int


class Index:
    """The host's side of a view. As it is, it suits a view in which all queries read the same past.

    To give each query a past of its own, a subclass defines `queries`, `needs` and `capacity`.

    Attributes:
        tables: any tree of arrays. They go to the device once.
    """

    def __init__(self, tables: PyTree) -> None:
        self.tables = tables

    def padded_tables(self) -> PyTree:
        """Return the tables for scoring. With sizes that are rounded up, `observe` seldom needs to compile again."""
        return self.tables

    def queries(self, subject: Ids, relation: Ids, time: int, cutoff: int) -> Located:
        """Return the queries as `Asked`. A subclass adds fields that say where their past lies in the tables."""
        return Asked(subject, relation, np.int32(time), np.int32(min(cutoff, time)))

    def needs(self, located: Located) -> Shape:
        """Return the least shape that holds these queries: a named tuple of sizes, of which the first is `queries`."""
        return Rows(len(located.subject))

    def capacity(self, queries: int) -> Shape:
        """Return the shape in which to score about this many queries. Any single query fits it."""
        return Rows(queries)

    def rows_read(self, shape: Shape) -> int:
        """Count the edges, entities and the like that a batch of this shape reads. A model holds vectors for each."""
        return sum(shape)


@dataclass(frozen=True)
class View(ABC):
    """Which part of the past a forecaster reads. A subclass defines `index`, and `read_shared` or `read`.

    It is a frozen dataclass that holds only sizes, so that compiled code can depend on it. A field named `entities`,
    `relations` or `answers` must equal the model's.
    """

    axis_of: ClassVar[Mapping[str, str]] = {}
    """Maps each field of the located queries that lacks a row per query to the size in the shape that pads it."""
    entries_of: ClassVar[Mapping[str, str]] = {}
    """Maps each `Slices` field of the located queries to the size in the shape that must hold all its entries."""
    remedy: ClassVar[str] = "Lower --dim and --batch-size."
    """What to tell the user if a step needs too much memory."""

    @abstractmethod
    def index(self, facts: Facts, names: Sequence[str]) -> Index:
        """Build the tables.

        Args:
            facts: `[facts, 4]`, with their inverses. They reach past any cutoff: the view must leave those out.
            names: the entities' names.
        """

    def read_shared(self, tables: PyTree, cutoff: Int[ArrayLike, ""]) -> PyTree:
        """Read the past that all queries with this cutoff share: the argument of a forecaster's `encode`."""
        return None

    def read(self, tables: PyTree, located: Located, shape: Shape) -> PyTree:
        """Read each query's own past: the argument of a forecaster's `query`."""
        return located

    def costs(self, answers: int) -> tuple[float, ...]:
        """Return the work per unit of each size in the shape, in logits. It decides which shapes are compiled."""
        return (answers,)

    def evidence(
        self, fact: Int[np.ndarray, " 4"], meetings: Facts, times: Int[np.ndarray, " snapshots"]
    ) -> Bool[np.ndarray, " facts"]:
        """Mark those of the earlier facts between a forecast's two entities that this view reads."""
        return np.ones(len(meetings), bool)

    def explanations(self, index: Index, tables: PyTree, facts: Facts) -> dict[str, list[list[Facts]]]:
        """Return further support for each forecast fact, by kind: chains of earlier facts, which may be inverses."""
        return {}

    def holds(self, located: Located, shape: Shape) -> Bool[Array, ""]:
        """Tell whether the shape is large enough for all the past of these queries."""
        is_held = [
            getattr(located, name).length.sum() <= getattr(shape, axis) for name, axis in self.entries_of.items()
        ]
        return jnp.array(is_held, bool).all()

    def resize(self, located: Located, shape: Shape) -> Located:
        """Cut each vector to its length in the shape, or pad it with zeros."""

        def resized(name: str, field: PyTree) -> PyTree:
            size = getattr(shape, self.axis_of.get(name, "queries"))
            for values in () if name in self.axis_of else jax.tree.leaves(field):
                if np.ndim(values) and len(values) != len(located.subject):
                    raise TkgError(
                        f"The field {name} of {type(self).__name__}'s queries must have a row for each of the "
                        f"{len(located.subject)} queries, not {len(values)}. Or name its own size in axis_of."
                    )
            return jax.tree.map(lambda values: resized_rows(values, size), field)

        return type(located)(*(resized(name, field) for name, field in located._asdict().items()))


def resized_rows(values: Any, size: int) -> Any:
    """Cut an array to this many rows, or pad it with zeros. A scalar stays as it is."""
    if not np.ndim(values):
        return values
    return values[:size] if len(values) >= size else pad(values, size)


def fits(needed: Shape, shape: Shape) -> bool:
    return all(need <= size for need, size in zip(needed, shape, strict=True))


def round_up(size: int) -> int:
    """Round up to one of 2, 3, 4, 6, 8, 12 and so on. A size that doubles passes through only two of them."""
    power = 1 << (max(int(size), 2) - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 and power > 2 else power


def lengthened(table: ArrayLike, fill: float = 0) -> np.ndarray:
    """Pad a table to a rounded number of rows."""
    table = np.asarray(table)
    return pad(table, round_up(len(table)), fill)
