"""Recurrency's trainer, whose one epoch is a search on the validation split, and its predictor."""

from collections.abc import Mapping
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.progress import Report, divide
from tkg_jax._util.settings import Settings
from tkg_jax.data.graph import RELATION, SUBJECT, TIME, Facts, Graph, Side, distinct_rows, with_inverses
from tkg_jax.data.index import Meetings, Timeline, in_time_order, repeats
from tkg_jax.data.shapes import pad
from tkg_jax.evaluation.batches import scores_of_facts
from tkg_jax.evaluation.protocol import Queries
from tkg_jax.forecasting.baselines.recurrency import (
    ALPHAS,
    DECAYS,
    Recurrency,
    object_shares,
    recurrency_scores,
    running_counts,
)
from tkg_jax.forecasting.baselines.recurrency_search import rank_validation
from tkg_jax.predictor import Explanation, Predictor
from tkg_jax.slices import room_for
from tkg_jax.tasks import Forecasting, Task
from tkg_jax.training import devices
from tkg_jax.training.step import TrainState
from tkg_jax.training.trainer import IsNewcomer, Trainer

_BYTES_PER_TABLE_ENTRY = 32
"""The bytes per entry of the popularity table: four float32 copies, doubled to leave half of the memory free."""


class _FittedOnValidation(Forecasting):
    """One search on the validation split learns all that can be learned from a set of facts."""

    def epochs_to_reach(self, asked: int, done: int, has_new_facts: bool) -> int:
        return done + 1 if has_new_facts else 1

    def how_to_go_on(self, flags: str) -> str:
        return f"{self.model} needs no more epochs. It is fitted anew if you resume after an observe."

    def require_finishable(self) -> None:
        raise TkgError(f"{self.model} reads all facts as it is, and has nothing to finish.")

    @property
    def last_fitted_time(self) -> int:
        return int(self.graph.valid[:, TIME].max())


class RecurrencyTrainer(Trainer[Settings]):
    task_type = _FittedOnValidation

    def __init__(self, model: str, graph: Graph, settings: Settings) -> None:
        super().__init__(model, graph, settings)
        self.facts_per_epoch = len(graph.valid)

    @classmethod
    def choose_settings(cls, model: str, graph: Graph, changes: Mapping[str, Any]) -> Settings:
        require(changes.get("train_on") != "all", "Recurrency is fitted on validation. Leave train_on out.")
        return Settings(epochs=1).updated(**changes).updated(epochs=1)

    def init(self, params: PyTree = None) -> TrainState:
        relations = 2 * len(self.graph.relations)
        untuned = Recurrency(np.zeros(relations, np.float32), np.ones(relations, np.float32))
        return TrainState(jax.device_put(params or untuned), {})

    def train_epoch(self, state: TrainState, epoch: int, report: Report) -> tuple[TrainState, dict[str, float]]:
        """Choose each relation's decay with alpha at 1, then its alpha. The loss is 1 minus the validation MRR."""
        protocol, relations = self.task.validation_protocol(self.settings), 2 * len(self.graph.relations)
        relation = with_inverses(self.graph.valid, len(self.graph.relations))[:, RELATION]
        params = Recurrency(np.zeros(relations, np.float32), np.ones(relations, np.float32))
        for (name, grid), report_grid in divide(report, [("decay", DECAYS), ("alpha", ALPHAS)]):
            trials = [params._replace(**{name: np.full(relations, value, np.float32)}) for value in grid]
            ranks = rank_validation(self.graph, protocol, trials)
            gains = np.array([np.bincount(relation, 1 / of_trial, relations) for of_trial in ranks])
            # Break ties by the value that is best over all relations. That also serves a relation without facts.
            best = np.where(gains == gains.max(axis=0), gains.sum(axis=1, keepdims=True), -1).argmax(axis=0)
            params = params._replace(**{name: np.array(grid, np.float32)[best]})
            report_grid(1)
        loss = 1 - float(gains.max(axis=0).sum()) / len(relation)
        return TrainState(jax.device_put(params), {}), {"loss": loss, "devices": 1}

    def predictor(self, params: PyTree, is_newcomer: IsNewcomer | None = None) -> "RecurrencyPredictor":
        return RecurrencyPredictor(self.task, params)


class RecurrencyPredictor(Predictor):
    def __init__(self, task: Task, params: Recurrency) -> None:
        super().__init__(task)
        facts = with_inverses(self.graph.facts, len(self.graph.relations))
        distinct = in_time_order(facts, [SUBJECT, RELATION])  # The order of a timeline.
        self._params, self._timeline = params, Timeline(distinct)
        counts = running_counts(params.decay, distinct, distinct_rows(distinct))
        self._facts, self._occurrences = jax.device_put((facts, (self._timeline.answers, self._timeline.times, counts)))
        self._table_at = lru_cache(maxsize=2)(partial(self._shares, np.arange(2 * len(self.graph.relations))))

    def score(self, queries: Queries, *, with_popularity: bool = True) -> Float[Array, "queries entities"]:
        relations = 2 * len(self.graph.relations)
        relation, cutoff = queries.directed(relations // 2), min(queries.horizon, queries.time)
        past, popular_until = self._timeline.before(queries.subject, relation, cutoff), cutoff * with_popularity
        if _BYTES_PER_TABLE_ENTRY * relations * len(self.graph.entities) < devices.memory_bytes():
            shares, row = self._table_at(popular_until), relation
        else:  # Count the batch's own relations, which takes a pass over the facts for each batch.
            distinct, row = np.unique(relation, return_inverse=True)
            shares = self._shares(pad(distinct, len(relation), relations), popular_until)
        return recurrency_scores(self._params, shares, row, self._occurrences, past, relation, cutoff, room_for(past))

    def explain(self, facts: Facts, side: Side, horizon: int) -> list[Explanation]:
        whole, copied = (
            scores_of_facts(scorer, facts, side, horizon, len(self.graph.entities))
            for scorer in (self.score, partial(self.score, with_popularity=False))
        )
        shares, earlier = copied / whole.clip(min=np.finfo(np.float32).tiny), map(self._meetings.before, facts)
        return [
            Explanation(meetings[repeats(fact, meetings)], share)
            for fact, meetings, share in zip(facts, earlier, shares.tolist(), strict=True)
        ]

    def _shares(self, relations: Int[np.ndarray, " rows"], cutoff: int) -> Float[Array, "rows entities"]:
        return object_shares(self._facts, relations, cutoff, len(self.graph.entities))

    @cached_property
    def _meetings(self) -> Meetings:
        return Meetings(self.graph.facts)
