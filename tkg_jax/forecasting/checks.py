"""Checking a forecaster and its view on a history of one fact, which also lets Flax create its weights."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Key, PyTree

from tkg_jax._util.errors import require
from tkg_jax.forecasting.forecaster import Batch, Forecaster
from tkg_jax.forecasting.history.combined import Views
from tkg_jax.forecasting.history.view import Asked, Index, Located, Shape, View

_ONE_FACT = np.zeros((1, 4), np.int32)
_ZEROS = np.zeros(2, np.int32)
_TWO_QUERIES = _ZEROS, _ZEROS, 1, 1


def initial_variables(model: Forecaster, key: Key[Array, ""]) -> PyTree:
    """Create the model's variables, and refuse a view or a result that does not fit."""
    view = model.view()
    _check_view(view, model, f"{type(model).__name__}.view")
    index = view.index(_ONE_FACT, [""] * model.entities)
    located = index.queries(*_TWO_QUERIES)
    batch = Batch(view.read(index.tables, located, index.needs(located)), _ZEROS, _ZEROS, np.ones(2, np.float32))

    def call_methods(model: Forecaster, past: PyTree) -> None:
        if model.carries_state():
            past = model.checked_advance(model.start(), past)
        scores = model.match_all if model.defines("match") else model.log_probabilities
        scores(model.encode(past), batch.queries)
        if model.defines("loss"):
            model.loss_and_metrics(past, batch)

    return model.init(key, view.read_shared(index.tables, 1), method=call_methods)


def _check_view(view: object, model: Forecaster, source: str) -> None:
    require(
        isinstance(view, View),
        f"{source} must be a View, not {_described(view)}. Give one such as Answers(self.entities), "
        f"or several as Views(recent=..., answers=...).",
    )
    assert isinstance(view, View)
    if isinstance(view, Views):
        for name, part in view.parts:
            _check_view(part, model, f"The view {name} of {type(model).__name__}")
        return
    name = type(view).__name__
    for size in "entities", "relations", "answers":
        expected = getattr(model, size)
        found = getattr(view, size, expected)
        require(
            found == expected,
            f"The view {name} of {type(model).__name__} must have {size}={expected}, not {found}. Give it self.{size}.",
        )
    length = getattr(view, "length", 1)
    require(length >= 1, f"The view {name} must have a length of at least 1, not {length}.")
    index = view.index(_ONE_FACT, [""] * model.entities)
    require(
        isinstance(index, Index), f"{name}.index must return an Index, not {_described(index)}. Return Index(tables)."
    )
    for table in jax.tree.leaves(index.tables):
        require(
            np.asarray(table).dtype.kind in "biuf", f"The tables of {name} must hold numbers, not {_described(table)}."
        )

    located, of_index = index.queries(*_TWO_QUERIES), type(index).__name__
    _require_fields(f"{of_index}.queries", located, Asked._fields)
    shape = index.needs(located)
    _require_fields(f"{of_index}.needs", shape, ("queries",))
    _require_fields(f"{of_index}.capacity", index.capacity(2), shape._fields)
    _require_sizes(view, located, shape, model.answers)
    padded = view.resize(located, shape)
    asked = jax.eval_shape(lambda tables, rows: view.read(tables, rows, shape), index.tables, padded)
    require(
        {"subject", "relation"} <= set(dir(asked)),
        f"{name}.read must return a named tuple with the fields subject and relation, not {_described(asked)}.",
    )


def _require_fields(method: str, result: object, first: tuple[str, ...]) -> None:
    require(
        getattr(result, "_fields", ())[: len(first)] == first,
        f"{method} must return a named tuple that begins with ({', '.join(first)}), not {_described(result)}.",
    )


def _require_sizes(view: View, located: Located, shape: Shape, answers: int) -> None:
    name = type(view).__name__
    for table in "axis_of", "entries_of":
        for field, size in getattr(view, table).items():
            require(
                field in located._fields and size in shape._fields,
                f"{name}.{table} must lead from a field of {_described(located)} to one of {_described(shape)}, "
                f"not from {field} to {size}.",
            )
    costs = len(view.costs(answers))
    require(
        costs == len(shape), f"{name}.costs must return a number for each size of {_described(shape)}, not {costs}."
    )


def _described(value: Any) -> str:
    """Describe a value for an error message."""
    if isinstance(value, type):
        return f"the class {value.__name__}"
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype}"
    return f"{type(value).__name__}({', '.join(value._fields)})" if hasattr(value, "_fields") else type(value).__name__
