"""Several views as one."""

from collections import namedtuple
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree

from tkg_jax._util.errors import require
from tkg_jax.data.graph import Facts
from tkg_jax.data.index import Ids
from tkg_jax.forecasting.history.view import Asked, Index, Located, Shape, View


class CombinedIndex(Index):
    def __init__(self, parts: Mapping[str, Index]) -> None:
        super().__init__({name: index.tables for name, index in parts.items()})
        self.parts = parts

    def padded_tables(self) -> PyTree:
        return {name: index.padded_tables() for name, index in self.parts.items()}

    def queries(self, subject: Ids, relation: Ids, time: int, cutoff: int) -> Located:
        located = {name: index.queries(subject, relation, time, cutoff) for name, index in self.parts.items()}
        return _record(**super().queries(subject, relation, time, cutoff)._asdict(), **located)

    def needs(self, located: Located) -> Shape:
        return _joined({name: index.needs(getattr(located, name)) for name, index in self.parts.items()})

    def capacity(self, queries: int) -> Shape:
        fewest = min(index.capacity(queries).queries for index in self.parts.values())
        return _joined({name: index.capacity(fewest) for name, index in self.parts.items()})

    def rows_read(self, shape: Shape) -> int:
        return sum(index.rows_read(own) for index, own in zip(self.parts.values(), _split(shape), strict=True))


@dataclass(frozen=True, init=False)
class Views(View):
    """Several views, each under a name of your choice.

    With `Views(recent=Window(...), answers=Answers(...))`, `encode` gets `past.recent` and `past.answers`. `query` gets
    `asked.recent` and `asked.answers`, beside the fields of `Asked`.

    Attributes:
        parts: each name with its view.
    """

    parts: tuple[tuple[str, View], ...]

    def __init__(self, **views: View) -> None:
        require(views, "Views needs at least one view, by name, as in Views(answers=Answers(self.entities)).")
        for name in views:
            require(
                name not in Asked._fields and not name.startswith("_"),
                f"A view cannot be named {name!r}. Choose a name without a leading _, and none of {Asked._fields}.",
            )
        object.__setattr__(self, "parts", tuple(views.items()))

    @property
    def remedy(self) -> str:  # type: ignore[override]
        return " ".join(dict.fromkeys(view.remedy for _, view in self.parts))

    def index(self, facts: Facts, names: Sequence[str]) -> CombinedIndex:
        return CombinedIndex({name: view.index(facts, names) for name, view in self.parts})

    def read_shared(self, tables: PyTree, cutoff: Int[ArrayLike, ""]) -> PyTree:
        return _record(**{name: view.read_shared(tables[name], cutoff) for name, view in self.parts})

    def read(self, tables: PyTree, located: Located, shape: Shape) -> PyTree:
        read = {name: view.read(tables[name], *own) for name, view, own in self._each(located, shape)}
        return located._replace(**read)

    def holds(self, located: Located, shape: Shape) -> Bool[Array, ""]:
        return jnp.array([view.holds(*own) for _, view, own in self._each(located, shape)]).all()

    def resize(self, located: Located, shape: Shape) -> Located:
        asked = super().resize(Asked._make(located[: len(Asked._fields)]), shape)
        return located._make([*asked, *(view.resize(*own) for _, view, own in self._each(located, shape))])

    def costs(self, answers: int) -> tuple[float, ...]:
        """Join the views' costs. They share the axis of the queries, so its logits count only once."""
        costs = [view.costs(answers) for _, view in self.parts]
        return answers + sum(first - answers for first, *_ in costs), *(cost for _, *rest in costs for cost in rest)

    def evidence(
        self, fact: Int[np.ndarray, " 4"], meetings: Facts, times: Int[np.ndarray, " snapshots"]
    ) -> Bool[np.ndarray, " facts"]:
        return np.logical_or.reduce([view.evidence(fact, meetings, times) for _, view in self.parts])

    def explanations(self, index: Index, tables: PyTree, facts: Facts) -> dict[str, list[list[Facts]]]:
        assert isinstance(index, CombinedIndex)
        found = [view.explanations(index.parts[name], tables[name], facts) for name, view in self.parts]
        return {kind: chains for of_view in found for kind, chains in of_view.items()}

    def _each(self, located: Located, shape: Shape) -> Iterator[tuple[str, View, tuple[Located, Shape]]]:
        for (name, view), own in zip(self.parts, _split(shape), strict=True):
            yield name, view, (getattr(located, name), own)


def _record(**fields: PyTree) -> Any:
    return _record_type(tuple(fields))(**fields)


@cache
def _record_type(names: tuple[str, ...]) -> Any:
    """Return the same named tuple type for the same names, so that compiled code is found again."""
    return namedtuple("Combined", names)


def _joined(shapes: Mapping[str, Shape]) -> Shape:
    """Join shapes into a flat one: `queries`, and then the other axes of each view."""
    parts: tuple[tuple[str, Any], ...] = tuple((name, type(shape)) for name, shape in shapes.items())
    joined = _shape_type(parts)
    queries = min(shape.queries for shape in shapes.values())
    return joined(queries, *(size for shape in shapes.values() for size in shape[1:]))


@cache
def _shape_type(parts: tuple[tuple[str, Any], ...]) -> Any:
    axes = [f"{name}_{axis}" for name, kind in parts for axis in kind._fields[1:]]
    joined: Any = namedtuple("Shapes", ["queries", *axes], rename=True)  # type: ignore[misc]
    joined.kinds = [kind for _, kind in parts]  # type: ignore[attr-defined]
    return joined


def _split(shape: Shape) -> list[Shape]:
    sizes = iter(shape[1:])
    return [kind(shape.queries, *islice(sizes, len(kind._fields) - 1)) for kind in shape.kinds]
