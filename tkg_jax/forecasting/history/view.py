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

from tkg_jax.data.graph import Facts
from tkg_jax.data.index import Ids
from tkg_jax.data.shapes import pad

Located = Any
"""A named tuple with the fields of `Asked`, and with where these queries' past lies in the tables."""
Shape = Any
"""A named tuple of padded sizes, of which the first is `queries`."""

WHOLE_SNAPSHOTS = "It reads whole snapshots: lower --dim and --batch-size, or use a shorter --period."


class Asked(NamedTuple):
    """Queries (subject, relation, ?, time) that share their time."""

    subject: Int[ArrayLike, " queries"]
    relation: Int[ArrayLike, " queries"]
    time: Int[ArrayLike, ""]
    cutoff: Int[ArrayLike, ""]
    """Only facts before this time are read."""


class Rows(NamedTuple):
    """The shape of a batch whose queries have no past of their own to read."""

    queries: int


class Index(ABC):
    """The host's side of a view. The defaults suit a view in which all queries read the same past."""

    tables: PyTree
    """The arrays that go to the device."""

    @abstractmethod
    def padded_tables(self) -> PyTree:
        """The tables at sizes that seldom change as the history grows, so that compiled code stays valid."""

    def release_tables(self) -> None:  # noqa: B027
        """The device has its own copy. An index that never reads `tables` itself may now free them."""

    def queries(self, subject: Ids, relation: Ids, time: int, cutoff: int) -> Located:
        """An index that locates more starts from these fields, so that no cutoff lies past its query."""
        return Asked(subject, relation, np.int32(time), np.int32(min(cutoff, time)))

    def needs(self, located: Located) -> Shape:
        """The least shape that holds these queries."""
        return Rows(len(located.subject))

    def room(self, queries: int) -> Shape:
        """The shape in which to score about this many queries. Any single query fits it."""
        return Rows(queries)

    def rows_read(self, shape: Shape) -> int:
        """How many edges, entities and the like a batch of this shape reads. A model holds vectors for each."""
        return sum(shape)

    def edges_read(self, located: Located) -> Int[np.ndarray, " queries"]:
        """What each query counts towards a batch's `max_edges`."""
        return np.zeros(len(located.subject), int)


@dataclass(frozen=True)
class View(ABC):
    """The device's side. It holds only sizes, so that compiled code can depend on it."""

    axis_of: ClassVar[Mapping[str, str]] = {}
    """For each vector of `Located` that has no entry per query, the field of `Shape` that gives its length."""
    entries_of: ClassVar[Mapping[str, str]] = {}
    """For each `Slices` of `Located`, the field of `Shape` that must hold all its entries."""
    remedy: ClassVar[str] = "Lower --dim and --batch-size."
    """For a step that needs too much memory."""

    @abstractmethod
    def index(self, facts: Facts, names: Sequence[str]) -> Index:
        """`names` are those of the entities."""

    def read_shared(self, tables: PyTree, cutoff: Int[ArrayLike, ""]) -> PyTree:
        """What all queries with this cutoff read: the argument of a forecaster's `encode`."""
        return None

    def read(self, tables: PyTree, located: Located, shape: Shape) -> PyTree:
        """The queries with their own past: the argument of a forecaster's `query`."""
        return located

    def costs(self, answers: int) -> tuple[float, ...]:
        """The work per unit of each axis of the shape, in logits."""
        return (answers,)

    def evidence(
        self, fact: Int[np.ndarray, " 4"], meetings: Facts, times: Int[np.ndarray, " snapshots"]
    ) -> Bool[np.ndarray, " facts"]:
        """Which of the earlier facts between a forecast's two entities stand behind it."""
        return np.ones(len(meetings), bool)

    def explanations(self, index: Index, tables: PyTree, facts: Facts) -> dict[str, list[list[Facts]]]:
        """Further support for each forecast fact, by its kind: chains of earlier facts, which may be inverses."""
        return {}

    def holds(self, located: Located, shape: Shape) -> Bool[Array, ""]:
        """Whether `read` has room for all the past of these queries."""
        has_room = [
            getattr(located, name).length.sum() <= getattr(shape, axis) for name, axis in self.entries_of.items()
        ]
        return jnp.array(has_room, bool).all()

    def resize(self, located: Located, shape: Shape) -> Located:
        """Cut each vector to its length in the shape, or pad it with zeros."""

        def resized(name: str, field: PyTree) -> PyTree:
            size = getattr(shape, self.axis_of.get(name, "queries"))
            return jax.tree.map(lambda values: _resized(values, size), field)

        return type(located)(*(resized(name, field) for name, field in located._asdict().items()))


def _resized(values: np.ndarray, size: int) -> np.ndarray:
    if not np.ndim(values):
        return values
    return values[:size] if len(values) >= size else pad(values, size)


def fits(needed: Shape, shape: Shape) -> bool:
    return all(need <= size for need, size in zip(needed, shape, strict=True))


def round_up(size: int) -> int:
    """The next of 2, 3, 4, 6, 8, 12 and so on: a size that doubles passes through only two of them."""
    power = 1 << (max(int(size), 2) - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 and power > 2 else power


def lengthened(table: ArrayLike, fill: float = 0) -> np.ndarray:
    table = np.asarray(table)
    return pad(table, round_up(len(table)), fill)
