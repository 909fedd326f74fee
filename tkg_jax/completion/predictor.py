"""Scores and embeddings from a `ScoringModel` with its weights."""

import warnings
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from tkg_jax._util.errors import TkgWarning, require
from tkg_jax.completion import ranking
from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.data.graph import Facts, Side
from tkg_jax.data.time_points import TimePoints
from tkg_jax.evaluation.batches import default_batch_size
from tkg_jax.evaluation.evaluator import Evaluator
from tkg_jax.evaluation.protocol import Protocol, Queries
from tkg_jax.predictor import Explanation, HasEmbeddings, MixesTimes, ScoresTimes
from tkg_jax.tasks import Task

_LARGER_FOR_INTERVALS = 8
"""A model that embeds all entities for each bucket of a batch gets batches this many times the usual size."""


class ScoringPredictor(MixesTimes, HasEmbeddings):
    """Answers with a model that may ignore time. `variables` are those of the model, without a generator's."""

    def __init__(self, task: Task, points: TimePoints, model: ScoringModel, variables: PyTree) -> None:
        super().__init__(task)
        self._points, self._module, self._params = points, model, variables

    def score(self, queries: Queries) -> Float[Array, "queries entities"]:
        relation = queries.directed(self._points.relations)
        distinct, which = np.unique(np.broadcast_to(queries.time, relation.shape), return_inverse=True)
        offsets, times = np.array([self._points_of(time) for time in distinct.tolist()])[which].T
        return ranking.score_points(self._variables, queries.subject, relation + offsets, times, self._module)

    def explain(self, facts: Facts, side: Side, horizon: int) -> list[Explanation]:
        warnings.warn(f"{self.model} is a completion model, and has no evidence to show.", TkgWarning, stacklevel=1)
        return [Explanation(facts[:0]) for _ in facts]

    def evaluator(self, protocol: Protocol, **options: Any) -> Evaluator:
        if self._module.ranks_mixed_times():
            return super().evaluator(protocol, **options)
        if self.graph.calendar.is_ordered:
            return Evaluator(self.graph, protocol, **options)
        size = _LARGER_FOR_INTERVALS * default_batch_size(len(self.graph.entities))
        return super().evaluator(protocol, **{"batch_size": size, **options})

    def entity_vectors(self, time: int | None) -> Float[Array, "entities features"]:
        point = np.flatnonzero(self.task.is_trained_time)[-1] if time is None else self._points_of(time)[0][1]
        return ranking.embed_all(self._variables, point, self._module)

    def relation_vectors(self) -> Float[Array, "rows features"]:
        tables = [table for path, table in jax.tree.leaves_with_path(self._params) if path[-1].key == "relation"]
        if not tables:
            raise self._lacks("relations")
        return jnp.asarray(tables[0])

    def _points_of(self, time: int) -> list[tuple[int, int]]:
        return self._points.of_time(time)

    @cached_property
    def _variables(self) -> PyTree:
        return ranking.ready_to_rank(self._params, self._module)


class TemporalScoringPredictor(ScoringPredictor, ScoresTimes):
    """Answers with a model that has weights for each time, and so knows only the times that it was trained on."""

    def score_times(self, triples: Int[np.ndarray, "facts 3"]) -> Float[Array, "facts times"]:
        offsets = np.array([offset for offset, _ in self._points.of_time(self._points.askable[0])])
        return ranking.score_times(self._variables, triples, offsets, self._module)

    def _points_of(self, time: int) -> list[tuple[int, int]]:
        label, last = self.graph.calendar.label, self.graph.num_times - 1
        require(
            time < self._points.askable.stop,
            f"{self.model} never saw time {time}: it knows 0 ({label(0)}) to {last} ({label(last)}). "
            f"Ask within those, or use a forecaster.",
        )
        points = self._points.of_time(time)
        if not all(self.task.is_trained_time[point] for _, point in points):
            message = (
                f"{self.model} is asked about times that it never saw: {np.sum(~self.task.is_trained_time)} of the "
                f"{self._points.times} have no training fact. Scores there rest on untrained weights; "
                f"to predict the future, use a forecaster."
            )
            warnings.warn(message, TkgWarning, stacklevel=1)
        return points
