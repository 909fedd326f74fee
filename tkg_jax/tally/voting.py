"""Ranking the relation or the time of a fact, by the rules and the other facts between its two entities."""

import numpy as np
from jaxtyping import Float, Int

from tkg_jax.data.graph import OBJECT, RELATION, TIME
from tkg_jax.data.index import pack, unpack
from tkg_jax.data.time_points import TimePoints
from tkg_jax.evaluation.protocol import Queries
from tkg_jax.tally.columns import RULE_AGES
from tkg_jax.tally.counting import OWN_FACTS
from tkg_jax.tally.evidence import EvidenceCounter
from tkg_jax.tally.index import Rows, TallyQuery
from tkg_jax.tally.rules import ALL_FOLDS, RULE_AGE_LIMITS

_BACKGROUND = 0.01
"""The weight of what the entities do with others, relative to a fact between the two at the asked time."""
_NEAREST_MEETINGS = 32


def score_relations(counter: EvidenceCounter, queries: Queries) -> Float[np.ndarray, "queries relations"]:
    """Return each relation's log probability. Each fact between the two entities votes by its rules and nearness."""
    rules, relations, unit = counter.rules, counter.index.relations, counter.index.unit
    asked, seen = unpack(rules.pair)
    forward = np.flatnonzero(asked < relations)
    forward = forward[np.argsort(seen[forward], kind="stable")]
    first = np.searchsorted(seen[forward], np.arange(2 * relations + 1))
    overall = np.bincount(counter.training[:, RELATION], minlength=relations) + 1
    rows = counter.queries(queries.subject, np.zeros_like(queries.subject), queries.time).tolist()
    scores = np.empty((len(rows), relations))
    for score, query, other in zip(scores, map(TallyQuery._make, rows), queries.relation, strict=True):
        own = counter.nearest_facts(query.subject, query, OWN_FACTS)
        acts = np.bincount(own[:, RELATION], minlength=relations)[:relations] + overall / overall.sum()
        score[:] = _BACKGROUND * acts / acts.sum()
        for _, relation, _, time, *_ in own[own[:, OBJECT] == other][:_NEAREST_MEETINGS]:
            distance, rule = abs(time - query.time) / unit, forward[first[relation] : first[relation + 1]]
            hits = rules.hits[rule, np.searchsorted(RULE_AGE_LIMITS, distance)]
            score[asked[rule]] += hits / (hits.sum() + 1) / (1 + distance)
    return np.log(scores / scores.sum(axis=1, keepdims=True))


def score_times(counter: EvidenceCounter, facts: Int[np.ndarray, "facts 3"]) -> Float[np.ndarray, "facts times"]:
    """Return each time's log probability. Each fact between the two entities votes for the times around it."""
    rules, unit, times = counter.rules, counter.index.unit, TimePoints(counter.graph).times
    distance = np.abs(np.arange(1 - times, times)) / unit
    age = np.searchsorted(RULE_AGE_LIMITS, distance)
    nearness = 1 / (1 + distance)
    kernels = np.stack([nearness * (age == each) for each in range(RULE_AGES)])
    kernels /= kernels.sum(axis=1, keepdims=True).clip(min=np.finfo(float).tiny)
    scores = np.empty((len(facts), times))
    for score, (subject, relation, other) in zip(scores, facts, strict=True):
        own = counter.facts_of(subject)
        activity = _activity(own, times) * _activity(counter.facts_of(other), times)
        score[:] = _BACKGROUND * activity / activity.sum()
        meetings = own[own[:, OBJECT] == other]
        wanted = pack(relation, meetings[:, RELATION])
        found = np.searchsorted(rules.pair, wanted)
        is_rule = np.isin(wanted, rules.pair[found[found < len(rules.pair)]])
        for rule, time in zip(found[is_rule], meetings[is_rule, TIME], strict=True):
            by_age = rules.confidence[ALL_FOLDS, rule] * rules.hits[rule] / rules.hits[rule].sum()
            score += by_age @ kernels[:, times - 1 - time :][:, :times]
    return np.log(scores / scores.sum(axis=1, keepdims=True))


def _activity(facts: Rows, times: int) -> Float[np.ndarray, " times"]:
    """Return the number of facts at each time, plus as many again spread evenly, so that no time is ruled out."""
    return np.bincount(facts[:, TIME], minlength=times) + (len(facts) + 1) / times
