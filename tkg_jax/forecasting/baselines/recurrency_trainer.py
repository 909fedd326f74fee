"""The trainer of Recurrency. Its one epoch is a grid search on the validation split."""

from collections.abc import Mapping
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from tkg_jax._util.errors import require
from tkg_jax._util.progress import Report, divide
from tkg_jax._util.settings import Settings
from tkg_jax.data.graph import RELATION, TIME, Graph, with_inverses
from tkg_jax.data.index import HistoryIndex, Timeline
from tkg_jax.data.shapes import pad
from tkg_jax.evaluation.expand import room_for
from tkg_jax.evaluation.protocol import Queries, Scorer
from tkg_jax.forecasting.baselines.recurrency import ALPHAS, DECAYS, Recurrency, object_shares, recurrency_scores
from tkg_jax.forecasting.baselines.recurrency_search import rank_validation
from tkg_jax.training import devices
from tkg_jax.training.step import TrainState
from tkg_jax.training.trainer import Trainer

_BYTES_PER_TABLE_ENTRY = 32
"""The memory needed per entry of the popularity table: four float32 copies, doubled to leave half of it free."""


class RecurrencyTrainer(Trainer[Settings]):
    fits_at_once = True

    @classmethod
    def choose_settings(cls, model: str, graph: Graph, changes: Mapping[str, Any]) -> Settings:
        require(changes.get("train_on") != "all", "Recurrency is fitted on validation. Leave train_on out.")
        return Settings(epochs=1).updated(**changes).updated(epochs=1)

    @property
    def last_fitted_time(self) -> int:
        return int(self.graph.valid[:, TIME].max())

    def init(self) -> TrainState:
        relations = 2 * len(self.graph.relations)
        return TrainState(Recurrency(jnp.zeros(relations), jnp.ones(relations)), {})

    def train_epoch(self, state: TrainState, epoch: int, report: Report) -> tuple[TrainState, dict[str, float]]:
        """Choose each relation's decay with alpha at 1, then its alpha. The loss is 1 minus the validation MRR."""
        protocol, relations = self.validation_protocol(), 2 * len(self.graph.relations)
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

    def scorer(self, params: PyTree) -> Scorer:
        return self._make_scorer(params, with_popularity=True)

    def copy_shares(self, params: PyTree) -> Scorer:
        whole, copied = self.scorer(params), self._make_scorer(params, with_popularity=False)
        return lambda queries: copied(queries) / jnp.maximum(whole(queries), jnp.finfo(jnp.float32).tiny)

    def _make_scorer(self, params: PyTree, *, with_popularity: bool) -> Scorer:
        """Return a scorer. Without popularity, it gives only the part of the score that comes from earlier answers."""
        (facts, timeline, occurrences), relations = self._history, len(self.graph.relations)
        entities, every = len(self.graph.entities), np.arange(2 * relations)
        table_fits = _BYTES_PER_TABLE_ENTRY * len(every) * entities < devices.memory_bytes()

        def shares_of(wanted: Int[np.ndarray, " rows"], cutoff: int) -> Float[Array, "rows entities"]:
            return object_shares(facts, wanted, cutoff if with_popularity else 0, entities)

        table_at = lru_cache(maxsize=1)(partial(shares_of, every))

        def score(queries: Queries) -> Float[Array, "queries entities"]:
            relation = queries.directed(relations)
            cutoff = min(queries.horizon, queries.time)
            past = timeline.before(queries.subject, relation, cutoff)
            if table_fits:
                shares, row = table_at(cutoff), relation
            else:  # Count the batch's own relations, which takes a pass over the facts for each batch.
                distinct, row = np.unique(relation, return_inverse=True)
                shares = shares_of(pad(distinct, len(relation), len(every)), cutoff)
            return recurrency_scores(params, shares, row, occurrences, past, relation, cutoff, room_for(past))

        return score

    @cached_property
    def _history(self) -> tuple[Int[Array, "facts 4"], Timeline, tuple[Array, Array]]:
        """Return all facts with their inverses, their index by query, and a copy of that index on the device."""
        facts = with_inverses(self.graph.facts, len(self.graph.relations))
        timeline = HistoryIndex(facts).occurrences
        return jax.device_put(facts), timeline, jax.device_put((timeline.answers, timeline.times))
