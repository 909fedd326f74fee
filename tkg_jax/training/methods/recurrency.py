"""Recurrency's host side. Its one epoch is a search on the validation split."""

from collections.abc import Mapping
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from tkg_jax.data.graph import ENTITY_SIDES, RELATION, Graph, with_inverses
from tkg_jax.data.shapes import pad
from tkg_jax.evaluation.evaluator import Evaluator
from tkg_jax.evaluation.protocol import Protocol, Queries, Scorer
from tkg_jax.history.index import HistoryIndex, Timeline
from tkg_jax.models.forecasting.recurrency import ALPHAS, DECAYS, Recurrency, object_shares, recurrency_scores
from tkg_jax.progress import Report, divide
from tkg_jax.settings import Settings
from tkg_jax.steps.optimizers import TrainState
from tkg_jax.training import devices
from tkg_jax.training.method import Method

_TABLE_BYTES = 32
"""For each entry of the table of shares: four float32 copies at the peak, in half of the memory."""


class RecurrencyMethod(Method[Settings]):
    fits_at_once = True

    @classmethod
    def choose_settings(cls, model: str, graph: Graph, changes: Mapping[str, Any]) -> Settings:
        return Settings(epochs=1).updated(**changes).updated(epochs=1)

    def init(self) -> TrainState:
        relations = 2 * len(self.graph.relations)
        return TrainState(Recurrency(jnp.zeros(relations), jnp.ones(relations)), {})

    def train_epoch(self, state: TrainState, epoch: int, report: Report) -> tuple[TrainState, dict[str, float]]:
        """Choose each relation's decay with alpha at 1, then its alpha. The loss is 1 minus the validation MRR."""
        params, settings, relations = self.init().params, self.settings, len(self.graph.relations)
        evaluate = Evaluator(self.graph, Protocol("valid", settings.validation_filter, settings.validation_history))
        relation = with_inverses(self.graph.valid, relations)[:, RELATION]
        for (name, grid), report_grid in divide(report, [("decay", DECAYS), ("alpha", ALPHAS)]):
            gains = np.zeros((len(grid), 2 * relations))
            for (value, gain), report_value in divide(report_grid, list(zip(grid, gains, strict=True))):
                trial = params._replace(**{name: jnp.full(2 * relations, value, jnp.float32)})
                ranks = evaluate(self.scorer(trial), report_value).ranks
                np.add.at(gain, relation, 1 / np.concatenate([ranks[side] for side in ENTITY_SIDES]))
            # Among equals, and so for a relation that validation lacks, take the best value overall.
            best = np.where(gains == gains.max(axis=0), gains.sum(axis=1, keepdims=True), -1).argmax(axis=0)
            params = params._replace(**{name: jnp.array(grid, jnp.float32)[best]})
        return TrainState(params, {}), {"loss": 1 - float(gains.max(axis=0).sum()) / len(relation), "devices": 1}

    def scorer(self, params: PyTree) -> Scorer:
        return self._reader(params, with_popularity=True)

    def copy_shares(self, params: PyTree) -> Scorer:
        whole, copied = self.scorer(params), self._reader(params, with_popularity=False)
        return lambda queries: copied(queries) / jnp.maximum(whole(queries), jnp.finfo(jnp.float32).tiny)

    def _reader(self, params: PyTree, *, with_popularity: bool) -> Scorer:
        (facts, timeline, occurrences), relations = self._history, len(self.graph.relations)
        entities, every = len(self.graph.entities), np.arange(2 * relations)
        table_fits = _TABLE_BYTES * len(every) * entities < devices.memory_bytes()

        def shares_of(wanted: Int[np.ndarray, " rows"], horizon: int) -> Float[Array, "rows entities"]:
            return object_shares(facts, wanted, horizon if with_popularity else 0, entities)

        table_at = lru_cache(maxsize=1)(partial(shares_of, every))

        def score(queries: Queries) -> Float[Array, "queries entities"]:
            relation = queries.directed(relations)
            horizon = min(queries.horizon, queries.time)
            past = timeline.before(queries.subject, relation, horizon)
            if table_fits:
                shares, row = table_at(horizon), relation
            else:  # Count the batch's own relations, which takes a pass over the facts for each batch.
                distinct, row = np.unique(relation, return_inverse=True)
                shares = shares_of(pad(distinct, len(relation), len(every)), horizon)
            return recurrency_scores(params, shares, row, occurrences, past, relation, horizon)

        return score

    @cached_property
    def _history(self) -> tuple[Int[Array, "facts 4"], Timeline, tuple[Array, Array]]:
        facts = with_inverses(self.graph.facts, len(self.graph.relations))
        timeline = HistoryIndex(facts).occurrences
        return jax.device_put(facts), timeline, jax.device_put((timeline.answers, timeline.times))
