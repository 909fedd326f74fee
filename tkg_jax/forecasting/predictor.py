"""Scores, explanations and embeddings from any `Forecaster` with its weights."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import cast

import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from tkg_jax._util.errors import require_choice
from tkg_jax._util.sharding import shard
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts, Side, with_inverses
from tkg_jax.data.index import Meetings, first_times
from tkg_jax.evaluation.batches import scores_of_facts
from tkg_jax.evaluation.protocol import Queries, Scorer
from tkg_jax.forecasting.forecaster import Forecaster
from tkg_jax.forecasting.networks import Histories, Networks, of_side
from tkg_jax.forecasting.online import OnlineScorer
from tkg_jax.forecasting.padding import padded_weights, unpadded_scores
from tkg_jax.forecasting.scoring import IndexedHistory, NetworkScorer
from tkg_jax.predictor import Explanation, GivesProbabilities, HasEmbeddings, LearnsOnline
from tkg_jax.tasks import Task
from tkg_jax.training import devices


class ForecasterPredictor(GivesProbabilities, HasEmbeddings, LearnsOnline):
    """A forecaster with its weights. `is_newcomer` marks the `entities` and `relations` that they never saw."""

    def __init__(
        self,
        task: Task,
        networks: Networks,
        histories: Histories,
        params: PyTree,
        is_newcomer: Mapping[str, Bool[np.ndarray, " ids"]],
    ) -> None:
        super().__init__(task)
        networks.require_memory_to_score(histories, "Use fewer relations, or a larger device.")
        self._networks, self._histories, self._params, self._is_newcomer = networks, histories, params, is_newcomer
        self.sides = networks.model.sides() or self.sides

    def score(self, queries: Queries) -> Float[Array, "queries answers"]:
        return self._read(self._scorers, "log_probabilities", queries)

    def explain(self, facts: Facts, side: Side, horizon: int) -> list[Explanation]:
        view, times = self._networks.model.view(), np.unique(self.graph.facts[:, TIME])
        copy_shares = [None] * len(facts)
        if self._networks.model.defines("explain") and side in self.sides:
            copied = partial(self._read, self._scorers, "explain")
            copy_shares = scores_of_facts(copied, facts, side, horizon, len(self.graph.entities)).tolist()
        chains, explanations = self._chains(facts, side), []
        for number, fact in enumerate(facts):
            meetings = self._meetings.before(fact)
            own_chains = {kind: by_fact[number] for kind, by_fact in chains.items()}
            explanations.append(
                Explanation(meetings[view.evidence(fact, meetings, times)], copy_shares[number], own_chains)
            )
        return explanations

    def entity_vectors(self, time: int | None) -> Float[Array, "entities features"]:
        side, module = next(iter(self._networks.by_side.items()))
        if not module.defines("entity_vectors"):
            raise self._lacks("entities")
        cutoff = self.graph.num_times if time is None else min(time + 1, self.graph.num_times)
        encoded = self._scorers[side].encoded(cutoff)
        return module.bind(of_side(self._params, side)).entity_vectors(encoded)[: module.entities]

    def relation_vectors(self) -> Float[Array, "rows features"]:
        side, module = next(iter(self._networks.by_side.items()))
        if not module.defines("relation_vectors"):
            raise self._lacks("relations")
        return module.bind(of_side(self._params, side)).relation_vectors()

    def online_scorer(self, rate: float | None) -> Scorer:
        settings = self._networks.settings
        rate = self.default_rate_share * settings.learning_rate if rate is None else rate
        settings = settings.updated(optimizer="adam", schedule="constant").for_steps().with_rates(learning_rate=rate)
        last_trained, scorers = int(self.graph.train[:, TIME].max()), {}
        for side, module in self._networks.by_side.items():
            # Without padded entities, which would take a share of the gradient.
            facts = self._networks.directed(self.graph.facts, side)
            history = IndexedHistory(module, facts, self.graph.entities)
            params, known_since = of_side(self._params, side), self._known_since(module)
            scorers[side] = OnlineScorer(module, params, history, facts, last_trained, settings, known_since)
        return partial(self._read, scorers, "log_probabilities")

    def _read(
        self, scorers: Mapping[Side | None, NetworkScorer], method: str, queries: Queries
    ) -> Float[Array, "queries answers"]:
        if None in scorers:
            scorer, relation = scorers[None], queries.directed(len(self.graph.relations))
        else:
            require_choice("side", queries.side, self.sides)
            scorer, relation = scorers[queries.side], queries.relation
        scores = scorer.read(method, queries.subject, relation, queries.time, queries.horizon)
        if scores.shape[1] > self.graph.sizes(queries.side)[2]:
            return cast(Array, unpadded_scores(scores, len(self.graph.entities)))
        return scores

    @cached_property
    def _scorers(self) -> dict[Side | None, NetworkScorer]:
        networks, scorers = self._networks, {}
        for side, module in networks.by_side.items():
            params = of_side(self._params, side)
            if networks.padding:
                module = module.clone(entities=module.entities + networks.padding)
                params = padded_weights(params, of_side(networks.padded_shapes(networks.padding).params, side))
            # On this host's devices, since the others may not be scoring.
            params = shard(params, module.entities, devices.local_in_use()[: None if module.shards_entities else 1])
            scorers[side] = NetworkScorer(
                module, params, networks.settings.for_steps(), self._histories[side], self._known_since(module)
            )
        return scorers

    def _known_since(self, module: Forecaster) -> Int[np.ndarray, " answers"] | None:
        """Return the time of each newcomer's first fact, and -1 for the other answers. None if there are only those."""
        kind, columns = ("relations", [RELATION]) if module.side == "relation" else ("entities", [SUBJECT, OBJECT])
        is_newcomer = self._is_newcomer.get(kind, np.zeros(len(getattr(self.graph, kind)), bool))
        if len(is_newcomer) == module.answers and not is_newcomer.any():
            return None
        first = first_times(self.graph.facts, columns, module.answers)  # Padding never has a fact.
        first[np.flatnonzero(~is_newcomer)] = -1
        return first

    def _chains(self, facts: Facts, side: Side) -> dict[str, list[list[Facts]]]:
        """Return the view's own kinds of support. Each has, for each fact, some chains of earlier facts."""
        if None not in self._networks.by_side:
            return {}
        history, relations = self._histories[None], len(self.graph.relations)
        directed = with_inverses(facts, relations)[len(facts) :] if side == "subject" else facts
        found = self._networks.model.view().explanations(history.index, history.tables, directed)
        return {
            kind: [[_undirected(chain, relations) for chain in chains if side != "relation"] for chains in by_fact]
            for kind, by_fact in found.items()
        }

    @cached_property
    def _meetings(self) -> Meetings:
        return Meetings(self.graph.facts)


def _undirected(facts: Facts, relations: int) -> Facts:
    """Replace each inverse fact by the fact that it stands for."""
    turned = facts[:, [OBJECT, RELATION, SUBJECT, TIME]]
    turned[:, RELATION] -= relations
    return np.where(facts[:, [RELATION]] < relations, facts, turned)
