"""Which answers a query may get."""

from functools import cache, lru_cache
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from tkg_jax._util.errors import require
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, orient
from tkg_jax.data.index import FOREVER, Timeline, first_times
from tkg_jax.evaluation.protocol import Queries
from tkg_jax.evaluation.scores import NO_ANSWER, Eligible, Entries
from tkg_jax.tasks import Task


class AllowedAnswers:
    """Constraints on a query's candidate answers, inferred from the facts.

    A relation's subject and object must be of kinds (entity types) that it has had on that side.
    They may be the same entity only if the relation has had a self-loop.
    Only facts that a query may read count: those before a forecaster's cutoff, or else the training facts.
    A forecaster cannot answer with an entity or a relation that first appears after training until it has appeared.
    With `seen_only`, no entity or relation may be in a query or an answer before its first fact.
    """

    def __init__(self, task: Task, *, seen_only: bool = False) -> None:
        self._task, graph, facts = task, task.graph, task.readable_facts
        kinds, self._kind_of = np.unique(np.array(graph.kinds or [""] * len(graph.entities)), return_inverse=True)
        self._kinds, entities, relations = len(kinds), len(graph.entities), len(graph.relations)

        self._first_self_loop = first_times(facts[facts[:, SUBJECT] == facts[:, OBJECT]], [RELATION], relations)
        self._first_of_kind = {}
        for end in (SUBJECT, OBJECT) if graph.kinds else ():
            paired = facts.copy()
            paired[:, end] = facts[:, RELATION] * len(kinds) + self._kind_of[facts[:, end]]
            self._first_of_kind[end] = first_times(paired, [end], relations * len(kinds)).reshape(relations, -1)

        firsts = first_times(facts, [SUBJECT, OBJECT], entities), first_times(facts, [RELATION], relations)
        trained_until = task.cutoff(int(graph.train[:, TIME].max()))
        self._entity_seen_after, self._relation_seen_after = (np.where(seen_only, first, -1) for first in firsts)
        self._entity_answers_after, self._relation_answers_after = (
            np.where(seen_only | ((first > trained_until) & (first < FOREVER)), first, -1) for first in firsts
        )
        self._groups = lru_cache(maxsize=1)(
            lambda cutoff: np.where(self._entity_answers_after < cutoff, self._kind_of, -1)
        )
        self._timeline = cache(lambda side: Timeline(orient(graph.facts, side)))

    def is_seen(self, triples: Any, cutoff: int) -> Bool[np.ndarray, "*shape"]:
        """Return whether each triple passes the `seen_only` rule. `triples` holds subjects, relations and objects."""
        has_subject, has_object = (self._entity_seen_after[triples[end]] < cutoff for end in (SUBJECT, OBJECT))
        return has_subject & (self._relation_seen_after[triples[RELATION]] < cutoff) & has_object

    def is_possible(self, triples: Any, cutoff: int) -> Bool[np.ndarray, "*shape"]:
        """Return whether each triple is allowed. `triples` holds subjects, relations and objects, which broadcast."""
        cutoff, relation = self._task.cutoff(cutoff), triples[RELATION]
        possible = (triples[SUBJECT] != triples[OBJECT]) | (self._first_self_loop[relation] < cutoff)
        for end in self._first_of_kind:
            possible &= self._kinds_at(end, cutoff)[relation, self._kind_of[triples[end]]]
        return possible & self.is_seen(triples, cutoff)

    def eligible(self, queries: Queries) -> Eligible:
        """Return the answers that some queries of one time may get."""
        own, relation, cutoff = queries.subject, queries.relation, self._task.cutoff(queries.horizon)
        if queries.side == "relation":
            # In a relation query, the field `relation` holds the object.
            answers, objects = np.arange(len(self._first_self_loop)), queries.relation
            allows = self.is_possible((own[:, None], answers, objects[:, None]), cutoff)
            group = np.where(self._relation_answers_after < cutoff, answers, -1)
            return Eligible(group, allows, np.full_like(own, NO_ANSWER))
        given, asked = (SUBJECT, OBJECT) if queries.side == "object" else (OBJECT, SUBJECT)
        can_ask = (
            self.is_seen((own, relation, own), cutoff) & self._kinds_at(given, cutoff)[relation, self._kind_of[own]]
        )
        barred = np.where(self._first_self_loop[relation] < cutoff, NO_ANSWER, own)
        return Eligible(self._groups(cutoff), can_ask[:, None] & self._kinds_at(asked, cutoff)[relation], barred)

    def known(self, queries: Queries) -> Entries:
        """Return the known answers of queries that share their time, as pairs of a query's index and an answer."""
        timeline, span = self._timeline(queries.side), self._task.span_of_known(queries.time)
        query, position = timeline.between(queries.subject, queries.relation, *span).entries()
        return query, timeline.answers[position]

    def _kinds_at(self, end: int, cutoff: int) -> Bool[np.ndarray, "relations kinds"]:
        """Return the kinds that each relation may have at this end. A relation without a fact may have any."""
        if end not in self._first_of_kind:
            return np.ones((len(self._first_self_loop), self._kinds), bool)
        has_had = self._first_of_kind[end] < cutoff
        return has_had | ~has_had.any(axis=1, keepdims=True)


def is_answer(scores: Float[np.ndarray, " answers"]) -> Bool[np.ndarray, " answers"]:
    """Return which scores from `Scores.top` belong to an answer, and are no padding."""
    require((scores < np.inf).all(), "The model gave NaN or infinite scores. Train it with a lower learning rate.")
    return scores > -np.inf
