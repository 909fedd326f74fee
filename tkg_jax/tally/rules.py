"""Rules: how often a subject's fact under one relation points to its answer under another.

They carry what a relation means, so that the scorer needs no weight for it. A pair of relations is a rule if it has
enough support: the number of training queries in which such a fact pointed to the answer.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME
from tkg_jax.tally.columns import RATES, RULE_AGES
from tkg_jax.tally.compiling import compiled
from tkg_jax.tally.index import END, ID, UNKNOWN, FactIndex, Rows, TallyQuery, age_of, nearest

FOLDS = 5
"""The training period is cut into folds. A query reads the rules of the others, or it would see its answer in them."""
ALL_FOLDS = FOLDS
"""The fold of a query that is no training query."""

MAX_RULES = 400_000
"""A support of 1 makes a rule. Where that gives more rules than this, it takes the least support that does not."""

_FACTS_READ = 400
RULE_AGE_LIMITS = 0, 1, 7
"""The greatest age in each class of `RULE_AGES` but the last, in units of time."""
_HITS, _EXPECTED, _SEEN = range(3)
_LIFT_PRIOR, _CONFIDENCE_PRIOR, _RATE_PRIOR = 0.5, 2, 3
"""Pseudo-counts, which draw a rare rule towards chance, and a rare relation towards the mean of all."""


class Rules(NamedTuple):
    pair: Int[np.ndarray, " rules"]
    """The asked and the seen relation, packed and sorted."""
    lift: Float[np.ndarray, "folds+1 rules+1 rule_ages"]
    """How many times more often the fact's partner was the answer than that of any fact of its age."""
    confidence: Float[np.ndarray, "folds+1 rules+1 rule_ages"]
    """The share of such facts whose partner was the answer. Here and in `lift`, the last row is for no rule."""
    hits: Float[np.ndarray, "rules rule_ages"]
    """The weighted number of such facts whose partner was the answer, over all folds."""
    rates: Float[np.ndarray, "folds+1 relations rates"]
    """How often each relation's answer had been met before, in each way that `REPEAT_RATES` lists."""


def count_rules(index: FactIndex, examples: Rows, fold: Int[np.ndarray, " examples"]) -> Rules:
    """Count the rules on `examples`: directed training facts, sorted by relation, each asked as a query."""
    examples = examples.astype(np.int64)  # As other queries are, so that they share compiled code.
    pair, is_rule = _choose_rules(index, examples, fold)
    counts = np.zeros((FOLDS, len(pair) + 1, RULE_AGES, 3), np.float32)
    repeats = np.zeros((FOLDS, 2 * index.relations, RATES + 1), np.float32)
    _count(index, examples, fold, pair, counts, repeats)
    hits, expected, seen = np.moveaxis(_without_each_fold(counts), -1, 0)
    usual = (is_rule * hits).sum(axis=1, keepdims=True) / ((is_rule * seen).sum(axis=1, keepdims=True) + 1)
    lift = np.where(is_rule, (hits + _LIFT_PRIOR) / (expected + _LIFT_PRIOR), _LIFT_PRIOR)
    confidence = np.where(is_rule, (hits + _CONFIDENCE_PRIOR * usual) / (seen + _CONFIDENCE_PRIOR), usual / 2)
    repeated, asked = np.split(_without_each_fold(repeats), [RATES], axis=-1)
    usual_rate = repeated.sum(axis=1, keepdims=True) / asked.sum(axis=1, keepdims=True).clip(min=1)
    rates = (repeated + _RATE_PRIOR * usual_rate) / (asked + _RATE_PRIOR)
    return Rules(pair, *(np.ascontiguousarray(x, np.float32) for x in (lift, confidence, hits[-1, :-1], rates)))


def _choose_rules(
    index: FactIndex, examples: Rows, fold: Int[np.ndarray, " examples"]
) -> tuple[Int[np.ndarray, " rules"], Bool[np.ndarray, "folds+1 rules+1 1"]]:
    """Return the sorted pairs that have enough support, and whether each still has it without each fold."""
    pair, support = np.zeros(MAX_RULES, np.int64), np.zeros((MAX_RULES, FOLDS), np.int32)
    with_at_least = np.cumsum(_count_support(index, examples, fold, 1, pair, support)[::-1])[::-1]
    least = 1 + int(np.argmax(with_at_least[1:] <= MAX_RULES))
    if least > 1:
        _count_support(index, examples, fold, least, pair, support)
    order = np.argsort(pair[: with_at_least[least]])
    # A pair that owes its support to a query's own fold must look like no rule to that query.
    is_rule = _without_each_fold(support[order].T) >= least
    return pair[order], np.pad(is_rule, [(0, 0), (0, 1)])[..., None]


def _without_each_fold(counts: Float[np.ndarray, "folds ..."]) -> Float[np.ndarray, "folds+1 ..."]:
    """Return the sum over all folds but one, for each fold, and then the sum over all."""
    return np.stack([counts[np.arange(FOLDS) != fold].sum(axis=0) for fold in range(FOLDS + 1)])


@compiled
def rule_age(age: int, unit: float) -> int:
    """Return which of the `RULE_AGES` a fact of this age belongs to."""
    same_time, latest, week = RULE_AGE_LIMITS
    return int(age > same_time) + int(age > latest * unit) + int(age > week * unit)


@compiled
def look_up(pair: np.ndarray, asked: int, seen: int, known: Int[np.ndarray, "relations 2"]) -> int:
    """Return a pair's rule, or the row for none. By seen relation, `known` caches 1 + the asked one, and the rule."""
    if known[seen, 0] != asked + 1:
        wanted, rule, high = np.int64(asked) << 32 | seen, 0, len(pair)
        while rule < high:
            probe = (rule + high) // 2
            rule, high = (probe + 1, high) if pair[probe] < wanted else (rule, probe)
        known[seen, 0] = asked + 1
        known[seen, 1] = rule if rule < len(pair) and pair[rule] == wanted else len(pair)
    return known[seen, 1]


@compiled
def _as_query(example: np.ndarray) -> TallyQuery:
    time = example[TIME]
    subject, relation, end, hidden = example[SUBJECT], example[RELATION], example[END], example[ID]
    return TallyQuery(subject, relation, time, end, time, ALL_FOLDS, hidden, UNKNOWN, UNKNOWN)


@compiled
def _count_support(
    index: FactIndex,
    examples: Rows,
    fold: Int[np.ndarray, " examples"],
    least: int,
    pair: Int[np.ndarray, " capacity"],
    support: Int[np.ndarray, "capacity folds"],
) -> Int[np.ndarray, " examples+2"]:
    """Write the pairs with the `least` support or more, as many as fit. Return how many pairs have each support."""
    rows, found = index.by_subject.rows, np.empty(_FACTS_READ + 1, np.int64)
    # These describe the pairs of one asked relation, by their seen relation.
    hits, last_hit = np.zeros((2 * index.relations, FOLDS), np.int32), np.full(2 * index.relations, UNKNOWN)
    pointing, distinct, first = np.empty(2 * index.relations, np.int64), 0, 0
    histogram, written = np.zeros(len(examples) + 2, np.int64), 0
    for number, example in enumerate(examples):
        query = _as_query(example)
        for place in nearest(index.by_subject, query.subject, query, _FACTS_READ, index.completes, found):
            seen = rows[place, RELATION]
            if rows[place, OBJECT] == example[OBJECT] and last_hit[seen] != number:
                if last_hit[seen] < first:
                    pointing[distinct] = seen
                    distinct += 1
                last_hit[seen] = number
                hits[seen, fold[number]] += 1
        if number + 1 < len(examples) and examples[number + 1, RELATION] == query.relation:
            continue
        for seen in pointing[:distinct]:
            total = hits[seen].sum()
            histogram[total] += 1
            if total >= least and written < len(pair):
                pair[written] = query.relation << 32 | seen
                for part in range(FOLDS):
                    support[written, part] = hits[seen, part]
                written += 1
            hits[seen] = 0
        distinct, first = 0, number + 1
    return histogram


@compiled
def _count(
    index: FactIndex, examples: Rows, fold: np.ndarray, pair: np.ndarray, counts: np.ndarray, repeats: np.ndarray
) -> None:
    """Add each example's hits, expected hits and facts to `counts`, and how its answer had been met to `repeats`."""
    rows, found = index.by_subject.rows, np.empty(_FACTS_READ + 1, np.int64)
    known = np.zeros((2 * index.relations, 2), np.int32)
    facts, hits, repeated = np.zeros(RULE_AGES), np.zeros(RULE_AGES), np.zeros(RATES + 1)
    for number, example in enumerate(examples):
        query, answer = _as_query(example), example[OBJECT]
        inverse = (query.relation + index.relations) % (2 * index.relations)
        places = nearest(index.by_subject, query.subject, query, _FACTS_READ, index.completes, found)
        facts[:] = 0
        hits[:] = 0
        repeated[:] = 0
        for place in places:
            age = rule_age(age_of(rows[place, TIME], query), index.unit)
            facts[age] += 1
            if rows[place, OBJECT] == answer:
                hits[age] += 1
                repeated[age] = 1
                if rows[place, RELATION] == query.relation:
                    repeated[RULE_AGES + age] = 1
                if rows[place, RELATION] == inverse:
                    repeated[2 * RULE_AGES + age] = 1
        repeated[RATES - 1], repeated[RATES] = answer == query.subject, 1
        for rate in range(RATES + 1):
            repeats[fold[number], query.relation, rate] += repeated[rate]
        for place in places:
            age = rule_age(age_of(rows[place, TIME], query), index.unit)
            rule = look_up(pair, query.relation, rows[place, RELATION], known)
            if rule < len(pair):
                weight = 1 / np.sqrt(facts[age])  # A busy subject must not drown the others.
                counts[fold[number], rule, age, _HITS] += weight * (rows[place, OBJECT] == answer)
                counts[fold[number], rule, age, _EXPECTED] += weight * hits[age] / facts[age]
                counts[fold[number], rule, age, _SEEN] += weight
