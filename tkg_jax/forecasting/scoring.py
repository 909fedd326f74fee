"""Scoring with a trained forecaster: padded to few compiled shapes, at full precision, from facts before the cutoff."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from tkg_jax._util.compiler import jit
from tkg_jax._util.sharding import partitioned
from tkg_jax.data.graph import TIME, Facts
from tkg_jax.data.index import Ids
from tkg_jax.forecasting.forecaster import KNOWN_ANSWERS, Forecaster, ForecasterSettings
from tkg_jax.forecasting.history.view import Located, Shape, fits


class IndexedHistory:
    """All the facts that a model may read, as its view holds them."""

    def __init__(self, model: Forecaster, facts: Facts, names: tuple[str, ...]) -> None:
        self.index = model.view().index(facts, names)
        self.tables = jax.device_put(self.index.padded_tables())
        self.times = np.unique(facts[:, TIME])
        self.alike = [self.index]
        """The indexes of all sides that share this model's compiled code."""

    def capacity(self, queries: int) -> Shape:
        """Return the shape in which to score about this many queries. Sides that share code get the same one."""
        shapes = [index.capacity(queries) for index in self.alike]
        return shapes[0]._make(map(max, zip(*shapes, strict=True)))


class NetworkScorer:
    """A model with its weights and history. It keeps the latest cutoff's encoding, as batches come in time order.

    The softmax leaves out each answer whose `known_since` is not before the cutoff. With None, it leaves out none.
    `settings` come from `Settings.for_steps`.
    """

    def __init__(
        self,
        model: Forecaster,
        params: PyTree,
        settings: ForecasterSettings,
        history: IndexedHistory,
        known_since: Int[np.ndarray, " answers"] | None = None,
    ) -> None:
        self._model, self._params, self._history, self._known_since = model, params, history, known_since
        self._settings = jax.device_put(settings)
        self._cutoff: int | None = None
        self._encoded: PyTree = None
        self._state: PyTree = None
        self._snapshots_in_state = 0

    def read(self, method: str, subject: Ids, relation: Ids, time: int, cutoff: int) -> Float[Array, "queries answers"]:
        """Apply the model's `log_probabilities` or `explain` to queries that share their time."""
        index, cutoff = self._history.index, min(cutoff, time)
        shape, encoded = self._history.capacity(len(subject)), self.encoded(cutoff)
        known = None if self._known_since is None else self._known_since < cutoff

        def scores_of(located: Located) -> Float[Array, "queries answers"]:
            padded = self._model.view().resize(located, shape)
            return self._call(_read, encoded, self._history.tables, padded, known, shape=shape, method=method)

        if shape.queries == len(subject):
            whole = index.queries(subject, relation, time, cutoff)
            if fits(index.needs(whole), shape):
                return scores_of(whole)
        distinct, row = np.unique(np.column_stack([subject, relation]), axis=0, return_inverse=True)
        scores = jnp.zeros((len(row), self._model.answers))
        for first, part in self._parts(distinct, time, cutoff, shape):
            scores = _fill(scores, scores_of(part), row - first)
        return scores

    def _parts(
        self, queries: Int[np.ndarray, "queries 2"], time: int, cutoff: int, shape: Shape
    ) -> Iterator[tuple[int, Located]]:
        """Yield as many consecutive queries at a time as fit the shape, with the position of the first of them."""
        index, first = self._history.index, 0

        def up_to(stop: int) -> Located:
            return index.queries(queries[first:stop, 0], queries[first:stop, 1], time, cutoff)

        def overflows(stop: int) -> bool:
            return not fits(index.needs(up_to(stop)), shape)

        while first < len(queries):
            stop = min(first + shape.queries, len(queries))
            if overflows(stop):
                stop = bisect_left(range(stop), True, first + 2, key=overflows) - 1
            yield first, up_to(stop)
            first = stop

    def encoded(self, cutoff: int) -> PyTree:
        """Return what the model's `encode` makes of the history before the cutoff."""
        if cutoff != self._cutoff and self._model.defines("encode"):
            state = self.state_at(cutoff) if self._model.carries_state() else None
            self._encoded = self._call(_encode, self._history.tables, np.int32(cutoff), state)
            self._cutoff = cutoff
        return self._encoded

    def state_at(self, cutoff: int) -> PyTree:
        """Return the carried state, replayed from the last one if that is no later, or else from the start."""
        times = self._history.times[self._history.times < cutoff]
        if self._state is None or self._snapshots_in_state > len(times):
            self._state, self._snapshots_in_state = self._call(start), 0
        for time in times[self._snapshots_in_state :]:
            self._state = self._call(_advance, self._history.tables, np.int32(time + 1), self._state)
            self._snapshots_in_state += 1
        return self._state

    def _call(self, function: Callable[..., PyTree], *arguments: PyTree, **static: Any) -> PyTree:
        return function(self._params, self._settings, *arguments, model=self._model, **static)


@partial(jit, static_argnames="model")
@partitioned(axis=0)
def start(params: PyTree, settings: ForecasterSettings, model: Forecaster) -> PyTree:
    return model.clone(settings=settings).bind(params).start()


@partial(jit, static_argnames="model", donate_argnames="state")
@partitioned(axis=0)
def _advance(
    params: PyTree,
    settings: ForecasterSettings,
    tables: PyTree,
    cutoff: Int[Array, ""],
    state: PyTree,
    model: Forecaster,
) -> PyTree:
    with jax.default_matmul_precision("highest"):
        return (
            model.clone(settings=settings).bind(params).checked_advance(state, model.view().read_shared(tables, cutoff))
        )


@partial(jit, static_argnames="model")
@partitioned(axis=0)
def _encode(
    params: PyTree,
    settings: ForecasterSettings,
    tables: PyTree,
    cutoff: Int[Array, ""],
    state: PyTree,
    model: Forecaster,
) -> PyTree:
    with jax.default_matmul_precision("highest"):
        past = state if model.carries_state() else model.view().read_shared(tables, cutoff)
        return model.clone(settings=settings).bind(params).encode(past)


@partial(jit, static_argnames=("model", "shape", "method"))
@partitioned(axis=-1)
def _read(
    params: PyTree,
    settings: ForecasterSettings,
    encoded: PyTree,
    tables: PyTree,
    located: Located,
    known: Bool[Array, " answers"] | None,
    model: Forecaster,
    shape: Shape,
    method: str,
) -> Float[Array, "queries answers"]:
    collection, name = KNOWN_ANSWERS
    bound = model.clone(settings=settings).bind(params if known is None else {**params, collection: {name: known}})
    with jax.default_matmul_precision("highest"):
        scores = getattr(bound, method)(encoded, model.view().read(tables, located, shape))
    scores = model.checked(method, scores, (shape.queries, model.answers))
    # A model's own `log_probabilities` may have normalised over all answers.
    return bound.log_softmax(scores) if known is not None and method == "log_probabilities" else scores


@partial(jit, donate_argnames="scores")
@partitioned(axis=-1)
def _fill(
    scores: Float[Array, "queries answers"], part: Float[Array, "part answers"], row: Int[np.ndarray, " queries"]
) -> Float[Array, "queries answers"]:
    """Copy a part's scores to its queries' rows. Later rows get padding, which their own part then overwrites."""
    return jnp.where((row >= 0)[:, None], part[row.clip(0, len(part) - 1)], scores)
