"""Ranking the relation or the time of a fact, by the rules and the other facts between its two entities."""

import numpy as np
from jaxtyping import Float, Int

from tkg_jax.data.graph import OBJECT, RELATION, TIME
from tkg_jax.data.index import pack, unpack
from tkg_jax.data.points import Points
from tkg_jax.evaluation.protocol import Queries
from tkg_jax.tally.counter import Counter
from tkg_jax.tally.counting import OWN_FACTS
from tkg_jax.tally.evidence import RULE_AGES
from tkg_jax.tally.rules import RULE_AGE_LIMITS

_BACKGROUND = 0.01
"""The weight of what each entity does with others, beside a meeting at the asked time."""


def score_relations(counter: Counter, queries: Queries) -> Float[np.ndarray, "queries relations"]:
    """Log probabilities. Each meeting votes for the relations whose answer it has been, the more the nearer it is."""
    rules, relations, unit = counter.rules, counter.index.relations, counter.index.unit
    asked, seen = unpack(rules.pair)
    forward = np.flatnonzero(asked < relations)
    forward = forward[np.argsort(seen[forward], kind="stable")]
    first = np.searchsorted(seen[forward], np.arange(2 * relations + 1))
    overall = np.bincount(counter.training[:, RELATION], minlength=relations) + 1
    rows = counter.queries(queries.subject, np.zeros_like(queries.subject), queries.time)
    scores = np.empty((len(rows), relations))
    for score, query, other in zip(scores, rows, queries.relation, strict=True):
        own = counter.nearest_facts(query[0], query, OWN_FACTS)
        acts = np.bincount(own[:, RELATION], minlength=relations)[:relations] + overall / overall.sum()
        score[:] = _BACKGROUND * acts / acts.sum()
        for _, relation, _, time, *_ in own[own[:, OBJECT] == other][:_NEAREST_MEETINGS]:
            distance, rule = abs(time - query[2]) / unit, forward[first[relation] : first[relation + 1]]
            hits = rules.hits[rule, np.searchsorted(RULE_AGE_LIMITS, distance)]
            score[asked[rule]] += hits / (hits.sum() + 1) / (1 + distance)
    return np.log(scores / scores.sum(axis=1, keepdims=True))


_NEAREST_MEETINGS = 32


def score_times(counter: Counter, facts: Int[np.ndarray, "facts 3"]) -> Float[np.ndarray, "facts times"]:
    """Log probabilities. Each meeting spreads its rule's hits over the times around it, by their age."""
    rules, unit, times = counter.rules, counter.index.unit, Points(counter.graph).times
    distance = np.abs(np.arange(1 - times, times)) / unit
    age = np.searchsorted(RULE_AGE_LIMITS, distance)
    nearness = 1 / (1 + distance)
    kernels = np.stack([nearness * (age == each) for each in range(RULE_AGES)])
    kernels /= kernels.sum(axis=1, keepdims=True).clip(min=np.finfo(float).tiny)
    scores = np.empty((len(facts), times))
    for score, (subject, relation, other) in zip(scores, facts, strict=True):
        own, others = counter.facts_of(subject), counter.facts_of(other)
        activity = np.prod(
            [np.bincount(rows[:, TIME], minlength=times) + len(rows) / times + 1e-3 for rows in (own, others)], 0
        )
        score[:] = _BACKGROUND * activity / activity.sum()
        meetings = own[own[:, OBJECT] == other]
        wanted = pack(relation, meetings[:, RELATION])
        rule = np.searchsorted(rules.pair, wanted)
        is_rule = np.append(rules.pair, -1)[rule] == wanted
        meetings, rule = meetings[is_rule], rule[is_rule]
        for strengths, time in zip(
            rules.confidence[-1, rule] * rules.hits[rule] / rules.hits[rule].sum(axis=1, keepdims=True),
            meetings[:, TIME],
            strict=True,
        ):
            score += strengths @ kernels[:, times - 1 - time :][:, :times]
    return np.log(scores / scores.sum(axis=1, keepdims=True))
