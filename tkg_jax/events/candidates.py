"""Candidate events for the snapshot that follows a cutoff, and what is known of them."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from tkg_jax.answers.allowed import AllowedAnswers, is_answer
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, Side, distinct_rows
from tkg_jax.data.occurrences import is_among
from tkg_jax.evaluation.batches import default_batch_size
from tkg_jax.evaluation.protocol import Queries
from tkg_jax.evaluation.scores import Scores, largest
from tkg_jax.events.activity import COUNTS, ONE_IN_EACH, QUERY, Activity, Pairs, Triples
from tkg_jax.predictor import Predictor

QUERIES, ANSWERS = 128, 16
"""The candidates of a forecast: so many answers to so many of the busiest queries, and of the most regular facts'."""
_QUERIES_PER_EVENT = 4
"""A long list draws on this many queries for each of its events, if that is more than `QUERIES`."""
_OTHER_QUERIES = 16
"""So many quiet queries and so many unseen ones are drawn at random, so that the fit has met both kinds."""
_EXAMPLES = 256
"""The fit reads so many of a snapshot's most promising candidates, and as many of the others."""
FEATURES = 2 + COUNTS + len(ONE_IN_EACH)
_BATCH = 64
_NO_COUNT = 0.1
"""This is added to a count before its logarithm is taken. Below it, the size of a count says little."""
_RANGE_OF_A_SHARE = 4
"""Shares are stretched to about the range of a count's logarithm, so that one penalty suits both."""
_RULED_OUT = np.log(np.finfo(float).tiny)


class DescribedEvents(NamedTuple):
    """Events, with the features from which their probabilities are computed."""

    triples: Triples
    features: Float[np.ndarray, "facts features"]
    """The model's log probability of the object, that probability, the logarithms of the `Activity`'s counts, and the
    decayed shares of the snapshots that hold the fact."""

    def take(self, rows: np.ndarray) -> "DescribedEvents":
        return DescribedEvents(self.triples[rows], self.features[rows])


class Selection(NamedTuple):
    """Which events the user asks about. None stands for any."""

    entity: int | None = None
    relation: int | None = None
    new: bool = False
    fact: tuple[int, int, int] | None = None
    as_asked: tuple[int, int, int] | None = None
    """The fact in the direction that the user wrote it. Under `--mirror`, `fact` may be its reverse."""

    def keeps(self, triples: Triples, *, are_new: Bool[np.ndarray, " facts"] | bool) -> Bool[np.ndarray, " facts"]:
        is_kept = np.full(len(triples), not self.new) | are_new
        if self.entity is not None:
            is_kept &= (triples[:, SUBJECT] == self.entity) | (triples[:, OBJECT] == self.entity)
        if self.relation is not None:
            is_kept &= triples[:, RELATION] == self.relation
        if self.fact is not None:
            is_kept &= (triples == self.fact).all(axis=1)
        return is_kept


class EventCandidates:
    """Proposes and describes events. Neither the facts from the cutoff on nor their new names take any part."""

    def __init__(self, predictor: Predictor, allowed: AllowedAnswers, activity: Activity, cutoff: int) -> None:
        self._scorer, self.allowed, self.activity, self.cutoff = predictor.score, allowed, activity, cutoff
        self._batch = min(_BATCH, default_batch_size(len(predictor.graph.entities)))

    def for_a_list(self, top: int, selection: Selection) -> DescribedEvents:
        """Return the best answers to the likely queries, or to all about an entity, in the order of their ids."""
        answers = max(ANSWERS, min(top, QUERIES))
        if selection.fact is not None:
            return self.describe(np.array([selection.fact]))
        if selection.entity is not None:
            return self._about(selection.entity, selection, answers)
        if selection == Selection() and answers == ANSWERS:
            return self._usual
        queries = self.activity.likely_queries(max(QUERIES, _QUERIES_PER_EVENT * top), selection.relation)
        return self._with_features(*self._best_answers(queries, answers, selection.new))

    def examples(self) -> DescribedEvents:
        """Return the events to fit on. They are chosen blind to what happened, so the fit needs no correction."""
        triples, features = self._usual
        promise = features[:, 1] * self.activity.recent_counts(triples, QUERY)
        best = largest(promise, _EXAMPLES)
        others = np.random.default_rng(self.cutoff).permutation(np.delete(np.arange(len(triples)), best))
        return self._usual.take(np.append(best, others[:_EXAMPLES]))

    def describe(self, triples: Triples) -> DescribedEvents:
        """Return the features of any events. Each distinct (subject, relation) costs a query."""
        queries, row = np.unique(triples[:, :OBJECT], axis=0, return_inverse=True)
        scores = np.empty(len(triples))
        for number, batch in enumerate(self._batches(queries, "object")):
            rows, own = Scores.of(self._scorer(batch)), row // self._batch == number
            query = row[own] % self._batch
            scores[own] = rows.at(query, triples[own, OBJECT]) - rows.log_total(self.allowed.eligible(batch))[query]
        is_possible = is_answer(scores) & self.allowed.is_possible(triples.T, self.cutoff)
        return self._with_features(triples, np.where(is_possible, scores, _RULED_OUT))

    @cached_property
    def _usual(self) -> DescribedEvents:
        rng, activity = np.random.default_rng(self.cutoff), self.activity
        likely, quiet = activity.likely_queries(QUERIES), rng.choice(activity.seen(QUERY), _OTHER_QUERIES)[:, :OBJECT]
        unseen = np.column_stack(
            [rng.choice(activity.seen((column,))[:, column], _OTHER_QUERIES) for column in (SUBJECT, RELATION)]
        )
        # Half of them have a busy subject.
        unseen[::2, SUBJECT] = rng.choice(likely[:, SUBJECT], len(unseen[::2]))
        queries = np.unique(np.vstack([likely, quiet, unseen]), axis=0)
        return self._with_features(*self._best_answers(queries, ANSWERS, new=False))

    def _about(self, entity: int, selection: Selection, answers: int) -> DescribedEvents:
        relations = self.activity.seen((RELATION,))[:, RELATION] if selection.relation is None else selection.relation
        queries = np.column_stack(np.broadcast_arrays(entity, np.atleast_1d(relations)))
        as_subject = self._with_features(*self._best_answers(queries, answers, selection.new))
        as_object, _ = self._best_answers(queries, answers, selection.new, "subject")
        as_object = as_object[~is_among(as_subject.triples, as_object)]
        # Each of these needs a query of its own, so keep to those whose subjects are busiest under their relation.
        busiest = largest(self.activity.recent_counts(as_object, QUERY), _QUERIES_PER_EVENT * QUERIES)
        both = DescribedEvents(*map(np.vstack, zip(as_subject, self.describe(as_object[busiest]), strict=True)))
        return both.take(distinct_rows(both.triples))

    def _best_answers(
        self, queries: Pairs, count: int, new: bool, side: Side = "object"
    ) -> tuple[Triples, Float[np.ndarray, " facts"]]:
        """Return each query's likeliest facts, with the model's log probabilities. `new` leaves out past facts."""
        triples, scores = [np.zeros((0, 3), int)], [np.zeros(0)]
        for batch in self._batches(queries, side):
            rows, eligible = Scores.of(self._scorer(batch)), self.allowed.eligible(batch)
            answers, best = (rows.without(self.allowed.known(batch)) if new else rows).top(count, eligible)
            own = (best - rows.log_total(eligible)[:, None]).ravel()
            asked = np.column_stack([batch.subject, batch.relation]).repeat(answers.shape[1], axis=0)
            triples.append(np.column_stack([asked, answers.ravel()])[is_answer(own)])
            scores.append(own[is_answer(own)])
        facts = np.vstack(triples) if side == "object" else np.vstack(triples)[:, ::-1]
        once = distinct_rows(facts)
        return facts[once], np.concatenate(scores)[once]

    def _with_features(self, triples: Triples, log_probabilities: Float[np.ndarray, " facts"]) -> DescribedEvents:
        counts = self.activity.counts(triples)
        # Logarithms alone would underrate a fact that is in nearly every snapshot.
        shares = _RANGE_OF_A_SHARE * counts[:, : len(ONE_IN_EACH)] / ONE_IN_EACH
        of_model = log_probabilities, np.exp(log_probabilities)
        return DescribedEvents(triples, np.column_stack([*of_model, np.log(counts + _NO_COUNT), shares]))

    def _batches(self, queries: Pairs, side: Side) -> Iterator[Queries]:
        """Cut the queries into batches. The last is padded by repeats, so that one shape serves all."""
        for first in range(0, len(queries), self._batch):
            entity, relation = np.resize(queries[first : first + self._batch], (self._batch, 2)).astype(np.int32).T
            yield Queries(side, entity, relation, self.cutoff, self.cutoff)
