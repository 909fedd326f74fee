"""Scores, explanations and rules from Tally's counts and weights, for either task."""

from copy import copy
from typing import Any

import numpy as np
import optax
import pandas as pd
from jaxtyping import Float, Int, PyTree

from tkg_jax._util.compiler import jit
from tkg_jax.data.graph import ENTITY_SIDES, TIME, Facts, Side
from tkg_jax.evaluation.evaluator import Evaluator
from tkg_jax.evaluation.protocol import Protocol, Queries, Scorer
from tkg_jax.predictor import Explanation, GivesProbabilities, HasRules, LearnsOnline, MixesTimes, ScoresTimes
from tkg_jax.tally import explaining, voting
from tkg_jax.tally.epoch import initial_state, update
from tkg_jax.tally.evidence import EvidenceCounter
from tkg_jax.tally.settings import TallySettings
from tkg_jax.tally.shortlists import ShortLister
from tkg_jax.tasks import Task
from tkg_jax.training.step import Hyperparameters

_RANKED_AT_ONCE = 2048

_update = jit(update)


class TallyPredictor(GivesProbabilities, MixesTimes, HasRules, LearnsOnline):
    def __init__(self, task: Task, counter: EvidenceCounter, params: PyTree, settings: TallySettings) -> None:
        super().__init__(task)
        self._counter, self._settings = counter, settings
        self._lister = ShortLister(counter, settings.scorer.function, params)

    def score(self, queries: Queries) -> Any:
        return self._lister(self._counter.ask(queries))

    def explain(self, facts: Facts, side: Side, horizon: int) -> list[Explanation]:
        return explaining.explain(self._lister, facts, side, horizon)

    def evaluator(self, protocol: Protocol, **options: Any) -> Evaluator:
        options |= {"relations": self._settings.predict_relations and options.get("relations", False)}
        is_mixed = protocol.history != "online"
        return Evaluator(self.graph, protocol, mixed_times=is_mixed, batch_size=_RANKED_AT_ONCE, **options)

    def strongest_rules(self, relation: int | None) -> pd.DataFrame:
        return explaining.strongest_rules(self._counter, relation)

    def online_scorer(self, rate: float | None) -> Scorer:
        """Return a scorer that takes a step of Adam, on one device, whenever the history has grown by a batch."""
        rate = self.default_rate_share * self._settings.learning_rate if rate is None else rate
        settings = self._settings.updated(optimizer=lambda _: optax.adam(rate)).for_steps()
        counter, size, rng = self._counter, settings.batch_size, np.random.default_rng(self._settings.seed)
        lister, state = copy(self._lister), initial_state(self._lister.params, settings)
        later = np.arange(len(counter.training), len(counter.facts))
        waiting = later[np.argsort(counter.facts[later, TIME], kind="stable")].repeat(2)

        def score(queries: Queries) -> Any:
            nonlocal state, waiting
            while len(waiting) >= size and counter.facts[waiting[size - 1], TIME] < min(queries.horizon, queries.time):
                batch = counter.batch_of(waiting[:size], np.arange(size) % 2 == 1, rng)
                state, _ = _update(state, batch, Hyperparameters(settings, 1))
                lister.params, waiting = state.params, waiting[size:]
            return lister(counter.ask(queries))

        return score


class TallyCompletionPredictor(TallyPredictor, ScoresTimes):
    """Also ranks relations and times, by the meetings of the two entities alone."""

    sides = *ENTITY_SIDES, "relation"

    def score(self, queries: Queries) -> Any:
        return voting.score_relations(self._counter, queries) if queries.side == "relation" else super().score(queries)

    def score_times(self, triples: Int[np.ndarray, "facts 3"]) -> Float[np.ndarray, "facts times"]:
        return voting.score_times(self._counter, triples)
