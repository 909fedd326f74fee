"""Counting a query's evidence. It reads a bounded number of facts, so its cost does not grow with the graph."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME
from tkg_jax.tally import columns as col
from tkg_jax.tally.compiling import compiled
from tkg_jax.tally.index import (
    END,
    UNKNOWN,
    FactIndex,
    QueryRows,
    SortedFacts,
    TallyQuery,
    add_totals,
    age_of,
    decay,
    nearest,
    query_of,
)
from tkg_jax.tally.rules import Rules, look_up, rule_age

OWN_FACTS, GROUP_FACTS, RELATION_FACTS = 1500, 200, 200
"""The most facts that a query reads of its subject, of its group, and of its relation."""
FIRST_FACTS = 500
"""How many of its relation's facts a query reads in a stream, where these are the first of their triples."""
NEIGHBOURS, NEIGHBOUR_FACTS = 8, 48
"""How many of the subject's closest partners and closest peers a query reads, and how many facts of each."""
POOL = 1 + OWN_FACTS + GROUP_FACTS + max(RELATION_FACTS, FIRST_FACTS) + 2 * NEIGHBOURS * NEIGHBOUR_FACTS
"""The most entities that one query's facts can name."""

PRIOR_WEIGHTS = (
    *((col.BY_LIFT + age, 1.0) for age in (col.SAME_TIME, col.RECENT, col.SEASON)),
    *((col.BY_LIFT + col.EVER, 0.3), (col.MET_AS_ASKED + col.LATEST, 1.0), (col.MET_AS_ASKED + col.EVER, 1.0)),
    *((col.OF_PARTNERS + col.LONG_AGO, 0.2), (col.OF_PEERS + col.AS_ASKED, 0.2), (col.OF_RELATION + col.LONG_AGO, 0.3)),
    *((col.OF_GROUP + col.LONG_AGO, 0.4), (col.OF_GROUP + col.AS_ASKED, 0.2), (col.IS_SUBJECT, 0.01)),
)
"""A candidate's prior is the weighted sum of its shares of these columns' totals."""
_OF_ANY_AGE, _FEW_PARTNERS = 0.5, 8
"""The prior weight that a subject's partners share equally in a stream, and the number added to their count."""

NEAR, CONFIDENT = 30, 5
"""Factors that bring nearness and the best rule's confidence, which are at most 1, to the size of the other counts."""
_STILL_HOLDS = 0.5
"""A fact still holds if its count at the shortest time scale, under the asked relation, is above this."""


class Pool(NamedTuple):
    """The entities that one query's facts name, with their counts. The next query reuses the arrays."""

    size: Int[np.ndarray, " 1"]
    entity: Int[np.ndarray, " pool"]
    place: Int[np.ndarray, " entities"]
    """1 + each entity's place in the pool, or 0."""
    counts: Float[np.ndarray, "pool counts"]
    met_by: Int[np.ndarray, " pool"]
    """The relation of the first fact that was read between the subject and each partner."""
    closeness: Float[np.ndarray, "2 pool"]
    """How close each entity is to the subject: as a partner, and as a peer."""
    group_met: Float[np.ndarray, "entities 3"]
    """The subject's counts with each group, at three time scales."""
    found: Int[np.ndarray, " facts"]
    """The buffer that `nearest` writes to."""
    known_rules: Int[np.ndarray, "relations 2"]
    """The cache of `look_up`."""


_PARTNER, _PEER = range(2)


def empty_pool(index: FactIndex) -> Pool:
    entities = len(index.group)
    return Pool(
        size=np.zeros(1, np.int64),
        entity=np.zeros(POOL, np.int32),
        place=np.zeros(entities, np.int32),
        counts=np.zeros((POOL, col.COUNTS), np.float32),
        met_by=np.zeros(POOL, np.int32),
        closeness=np.zeros((2, POOL), np.float32),
        group_met=np.zeros((entities, 3), np.float32),
        found=np.zeros(OWN_FACTS + 1, np.int64),
        known_rules=np.zeros((2 * index.relations, 2), np.int32),
    )


@compiled
def count_evidence(
    index: FactIndex,
    rules: Rules,
    pool: Pool,
    queries: QueryRows,
    evidence: Float[np.ndarray, "queries 1+candidates columns"],
    candidates: Int[np.ndarray, "queries candidates"],
    holding: Int[np.ndarray, " queries"],
) -> None:
    """Fill in each query's evidence and candidates, and how many partners still hold under its relation."""
    for number, row in enumerate(queries):
        query = query_of(row)
        _count_meetings(index, rules, pool, query)
        partners = pool.size[0]
        _count_partners_groups(index, pool, partners)
        _count_neighbours(index, pool, query, _PARTNER)
        _count_neighbours(index, pool, query, _PEER)
        group, relation = index.group[query.subject], query.relation
        _count_others(index, pool, query, index.by_group, group, GROUP_FACTS, col.OF_GROUP, 1.0, UNKNOWN)
        most = FIRST_FACTS if index.forecasts_stream else RELATION_FACTS
        _count_others(index, pool, query, index.by_relation, relation, most, col.OF_RELATION, 1.0, UNKNOWN)
        _describe_query(index, rules, pool, query, evidence[number, 0])
        if index.forecasts_stream:
            _adapt_priors(index, pool, query, partners)
        _list_best(index, pool, query, evidence[number], candidates[number])
        for place in range(pool.size[0]):
            holding[number] += pool.counts[place, col.MET_AS_ASKED + col.LATEST] > _STILL_HOLDS
            pool.place[pool.entity[place]] = 0
            pool.group_met[index.group[pool.entity[place]]] = 0
        pool.size[0] = 0


@compiled
def _enter(pool: Pool, entity: int) -> int:
    """Add an entity to the pool with counts of zero, and return its place."""
    place = pool.size[0]
    pool.size[0] += 1
    pool.entity[place], pool.place[entity], pool.met_by[place] = entity, place + 1, UNKNOWN
    pool.closeness[_PARTNER, place] = pool.closeness[_PEER, place] = 0
    for column in range(col.COUNTS):
        pool.counts[place, column] = 0
    pool.counts[place, col.IS_LISTED] = 1
    return place


@compiled
def _count_meetings(index: FactIndex, rules: Rules, pool: Pool, query: TallyQuery) -> None:
    """Add each of the subject's own facts to the counts of the partner that it names."""
    rows, counts, unit = index.by_subject.rows, pool.counts, index.unit
    inverse = (query.relation + index.relations) % (2 * index.relations)
    counts[_enter(pool, query.subject), col.IS_SUBJECT] = 1
    last_age, weights = 0, decay(0, unit)
    for fact in nearest(index.by_subject, query.subject, query, OWN_FACTS, index.completes, pool.found):
        relation, partner, time = rows[fact, RELATION], rows[fact, OBJECT], rows[fact, TIME]
        if relation == query.muted or partner == query.unmet:
            continue
        place = pool.place[partner] - 1 if pool.place[partner] else _enter(pool, partner)
        if pool.met_by[place] == UNKNOWN:
            pool.met_by[place] = relation
        age = age_of(time, query)
        if age != last_age:
            last_age, weights = age, decay(age, unit)
        rule = query.fold, look_up(rules.pair, query.relation, relation, pool.known_rules), rule_age(age, unit)
        lift, confidence, nearness = rules.lift[rule], rules.confidence[rule], NEAR / (1 + age / unit)
        strength = index.strength[fact]
        for scale in range(col.AGES):
            weight = strength * weights[scale]
            counts[place, col.MET + scale] += weight
            counts[place, col.BY_LIFT + scale] += lift * weight
            counts[place, col.BY_CONFIDENCE + scale] += confidence * weight
        counts[place, col.BEST_RULE] = max(counts[place, col.BEST_RULE], CONFIDENT * confidence)
        counts[place, col.NEARNESS] = max(counts[place, col.NEARNESS], nearness)
        if relation == inverse:
            for scale in range(col.AGES):
                counts[place, col.MET_INVERSELY + scale] += strength * weights[scale]
        if relation == query.relation:
            for scale in range(col.AGES):
                counts[place, col.MET_AS_ASKED + scale] += strength * weights[scale]
            counts[place, col.NEARNESS_AS_ASKED] = max(counts[place, col.NEARNESS_AS_ASKED], nearness)
            if time < query.cutoff:
                _extend_run(counts, place, age / unit)
        if index.cycle and (query.time - time) % index.cycle == 0:
            counts[place, col.IN_CYCLE] += weights[col.MONTH]
        if time > query.time:
            counts[place, col.LATER] += weights[col.RECENT]
            counts[place, col.LATER + 1] += weights[col.MONTH]
            counts[place, col.LATER + 2] += weights[col.MONTH] * (relation == query.relation)
        if query.end != UNKNOWN or rows[fact, END] != UNKNOWN:
            _compare_intervals(counts, place, query, time, rows[fact, END])


@compiled
def _extend_run(counts: np.ndarray, place: int, age: float) -> None:
    """Update a partner's run, last gap and oldest age by a fact under the asked relation. Facts come latest first."""
    oldest, run = counts[place, col.OLDEST_AS_ASKED], counts[place, col.RUN_AS_ASKED]
    gap = np.float32(age) - oldest
    if run == 0:
        counts[place, col.RUN_AS_ASKED] = 1
    elif gap > 0:
        if counts[place, col.GAP_AS_ASKED] == 0:
            counts[place, col.GAP_AS_ASKED] = gap
        latest = NEAR / counts[place, col.NEARNESS_AS_ASKED] - 1
        counts[place, col.RUN_AS_ASKED] += age < latest + run + 0.5
    counts[place, col.OLDEST_AS_ASKED] = age


@compiled
def _compare_intervals(counts: np.ndarray, place: int, query: TallyQuery, start: int, end: int) -> None:
    """Count whether a fact's interval ends with the query's, meets it end to start, or overlaps it."""
    counts[place, col.INTERVALS] += end == query.end
    counts[place, col.INTERVALS + 1] += end == query.time or start == query.end
    counts[place, col.INTERVALS + 2] += (end == UNKNOWN or query.time < end) and (
        query.end == UNKNOWN or start < query.end
    )


@compiled
def _count_partners_groups(index: FactIndex, pool: Pool, partners: int) -> None:
    """Sum the partners' counts by group, and set each partner's closeness."""
    counts = pool.counts
    for place in range(partners):
        group = index.group[pool.entity[place]]
        pool.group_met[group, 0] += counts[place, col.MET + col.SAME_TIME] + counts[place, col.MET + col.LATEST]
        pool.group_met[group, 1] += counts[place, col.MET + col.WEEK]
        pool.group_met[group, 2] += counts[place, col.MET + col.EVER]
        now = counts[place, col.BY_LIFT + col.SAME_TIME] + counts[place, col.BY_LIFT + col.RECENT]
        before = 0.2 * counts[place, col.BY_LIFT + col.MONTH] + 0.02 * counts[place, col.BY_LIFT + col.EVER]
        pool.closeness[_PARTNER, place] = (now + before) * (place > 0)


@compiled
def _count_neighbours(index: FactIndex, pool: Pool, query: TallyQuery, kind: int) -> None:
    """Count the facts of the closest partners or peers, weighted by each one's share of all closeness."""
    closeness, column = pool.closeness[kind, : pool.size[0]], col.OF_PEERS if kind == _PEER else col.OF_PARTNERS
    total = closeness.sum()
    for _ in range(NEIGHBOURS):
        place = closeness.argmax()
        if closeness[place] == 0:
            return
        weight, closeness[place] = 3 * closeness[place] / total, 0
        like_subject = (pool.met_by[place] + index.relations) % (2 * index.relations) if kind == _PARTNER else UNKNOWN
        owner = pool.entity[place]
        _count_others(index, pool, query, index.by_subject, owner, NEIGHBOUR_FACTS, column, weight, like_subject)


@compiled
def _count_others(
    index: FactIndex,
    pool: Pool,
    query: TallyQuery,
    by_owner: SortedFacts,
    owner: int,
    most: int,
    column: int,
    weight: float,
    like_subject: int,
) -> None:
    """Count an owner's facts that do not name the subject. One under `like_subject` makes its object a peer."""
    rows, counts = by_owner.rows, pool.counts
    facts = nearest(by_owner, owner, query, most, index.completes, pool.found)
    last_age, weights = 0, decay(0, index.unit)
    for fact in facts:
        entity, age = rows[fact, OBJECT], age_of(rows[fact, TIME], query)
        if entity == query.subject or rows[fact, SUBJECT] == query.subject:
            continue
        place = pool.place[entity] - 1 if pool.place[entity] else _enter(pool, entity)
        if age != last_age:
            last_age, weights = age, decay(age, index.unit)
        ever = weights[col.SAME_TIME] + weights[col.EVER]
        season = weights[col.SAME_TIME] + weights[col.SEASON]
        counts[place, column + col.NOW] += weight * (weights[col.SAME_TIME] + 0.3 * weights[col.LATEST])
        counts[place, column + col.LATELY] += weight * weights[col.RECENT]
        counts[place, column + col.LONG_AGO] += weight * ever
        counts[place, column + col.AS_ASKED] += weight * season * (rows[fact, RELATION] == query.relation)
        counts[place, column + col.UNWEIGHTED] += weights[col.WEEK]
        if rows[fact, RELATION] == like_subject:
            recency = weights[col.SAME_TIME] + weights[col.WEEK] + 0.1 * ever
            pool.closeness[_PEER, place] += weight * recency / len(facts)


@compiled
def _describe_query(index: FactIndex, rules: Rules, pool: Pool, query: TallyQuery, totals: np.ndarray) -> None:
    """Fill in the first row of the evidence, and the pool's priors."""
    counts, size = pool.counts, pool.size[0]
    for place in range(size):
        for column in range(col.COUNTS):
            totals[column] += counts[place, column]
    for column, weight in PRIOR_WEIGHTS:
        share = weight / (totals[column] + 1)
        totals[col.PRIOR] += share * totals[column]
        for place in range(size):
            counts[place, col.PRIOR] += share * counts[place, column]
    totals[col.SAME_GROUP] = 1
    totals[col.GROUP_MET] = totals[col.MET + col.SAME_TIME] + totals[col.MET + col.LATEST]
    totals[col.GROUP_MET + 1] = totals[col.MET + col.WEEK]
    totals[col.GROUP_MET + 2] = totals[col.MET + col.EVER]
    _count_popularity(index, query, len(index.group), totals)
    for rate in range(col.RATES):
        totals[col.REPEAT_RATES + rate] = rules.rates[query.fold, query.relation, rate]
    totals[col.STALENESS] = (query.time - query.cutoff) / index.unit


@compiled
def _adapt_priors(index: FactIndex, pool: Pool, query: TallyQuery, partners: int) -> None:
    """Keep a stream's partners in the list when they are older than the scales, and drop what is never the answer."""
    since = index.answer_since[query.relation // index.relations]
    for place in range(pool.size[0]):
        if 0 < place < partners:
            pool.counts[place, col.PRIOR] += _OF_ANY_AGE / (partners + _FEW_PARTNERS)
        if since[pool.entity[place]] >= query.cutoff:
            pool.counts[place, col.PRIOR] = 0


@compiled
def _list_best(index: FactIndex, pool: Pool, query: TallyQuery, evidence: np.ndarray, candidates: np.ndarray) -> None:
    """Write out the entities with the highest priors, and their evidence. Ties go to those that were read first."""
    priors = pool.counts[: pool.size[0], col.PRIOR].copy()
    least = _nth_highest(priors, min(len(candidates), len(priors)))
    room_for_equals, listed = len(candidates), 0
    for prior in priors:
        room_for_equals -= prior > least
    for place in range(len(priors)):
        if listed == len(candidates):
            break
        prior, entity = pool.counts[place, col.PRIOR], pool.entity[place]
        if prior < least or (prior == least and room_for_equals == 0):
            continue
        room_for_equals -= prior == least
        candidates[listed] = entity
        listed += 1
        row, group = evidence[listed], index.group[entity]
        for column in range(col.COUNTS):
            row[column] = pool.counts[place, column]
        row[col.SAME_GROUP] = group == index.group[query.subject]
        for scale in range(3):
            row[col.GROUP_MET + scale] = pool.group_met[group, scale]
        _count_popularity(index, query, entity, row)


@compiled
def _nth_highest(values: np.ndarray, n: int) -> float:
    """Return the n-th highest value, and reorder the values. Numba's `np.partition` takes many seconds to compile."""
    low, high = 0, len(values) - 1
    while low < high:
        pivot, left, right = values[n - 1], low, high
        while left <= right:
            while values[left] > pivot:
                left += 1
            while values[right] < pivot:
                right -= 1
            if left <= right:
                values[left], values[right] = values[right], values[left]
                left, right = left + 1, right - 1
        low, high = (left if right < n - 1 else low), (right if left > n - 1 else high)
    return values[n - 1]


@compiled
def _count_popularity(index: FactIndex, query: TallyQuery, entity: int, row: np.ndarray) -> None:
    """Fill in an entity's activity and popularity, less any hidden fact. The id after the last means all entities."""
    add_totals(index.activity, entity, 0, query, index.unit, row, col.ACTIVITY)
    add_totals(index.popularity, entity, query.relation, query, index.unit, row, col.POPULARITY)
    if query.hidden == UNKNOWN:
        return
    fact, is_all = index.facts[query.hidden], entity == len(index.group)
    as_object, as_subject = int(is_all or entity == fact[OBJECT]), int(is_all or entity == fact[SUBJECT])
    if as_object or as_subject:
        forward, backward = query.relation == fact[RELATION], query.relation == fact[RELATION] + index.relations
        weights = decay(age_of(fact[TIME], query), index.unit)
        for scale in range(col.AGES):
            activity, popularity = col.ACTIVITY + scale, col.POPULARITY + scale
            row[activity] = max(row[activity] - weights[scale] * (as_object + as_subject), 0)
            row[popularity] = max(row[popularity] - weights[scale] * (as_object * forward + as_subject * backward), 0)
