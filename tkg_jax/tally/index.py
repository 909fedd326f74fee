"""The facts that Tally reads, sorted so that those nearest to any time lie side by side."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, with_inverses
from tkg_jax.data.index import first_occurrences, first_times, pack, unpack
from tkg_jax.tally.columns import AGES, SCALES, Ties
from tkg_jax.tally.compiling import compiled

Rows = Int[np.ndarray, "facts 6"]
"""Directed facts: (subject, relation, object, time, end, id). A fact and its inverse share their id."""
END, ID = TIME + 1, TIME + 2
UNKNOWN = -1
"""Stands for a missing end, id or relation."""

_NEGLIGIBLE = 1e-4
"""Squaring a smaller weight would soon reach subnormal floats, which are slow."""


class SortedFacts(NamedTuple):
    """Facts sorted by an owner, such as their subject, and then by time. `first` says where each owner's begin."""

    first: Int[np.ndarray, " owners+1"]
    rows: Rows


class Totals(NamedTuple):
    """Decayed counts of the facts of each (owner, label), at each time at which it has any."""

    first: Int[np.ndarray, " owners+1"]
    key: Int[np.ndarray, " entries"]
    """The label and the time, packed."""
    at: Float[np.ndarray, " entries"]
    """The number of facts at that time."""
    up_to: Float[np.ndarray, "entries scales"]
    """The decayed counts of the facts at that time and before."""
    onwards: Float[np.ndarray, "entries scales"]
    """The same for that time and after. It is empty in forecasting."""


class FactIndex(NamedTuple):
    """A graph's facts, in each order that counting reads them in."""

    facts: Rows
    """The facts in the order of their ids, without their inverses."""
    by_subject: SortedFacts
    strength: Float[np.ndarray, " rows"]
    """What each row of `by_subject` adds to the counts between its two entities. See `strengths`."""
    by_group: SortedFacts
    by_relation: SortedFacts
    activity: Totals
    popularity: Totals
    """Totals by entity and relation. Here and in `activity`, the owner after the last entity stands for all."""
    group: Int[np.ndarray, " entities"]
    relations: int
    """The number of relations, without their inverses."""
    unit: float
    """The unit of time, in steps. See `unit_of_time`."""
    cycle: int
    """The steps in a week, a year or a day, or 0 if the calendar has no such cycle."""
    completes: bool
    """Whether a query also reads the facts at and after its time."""
    forecasts_stream: bool
    """Whether the list is chosen as a stream's is. Then `by_relation` has only the first fact of each triple."""
    answer_since: Int[np.ndarray, "2 entities"]
    """After which time each entity is a likely object, and a likely subject. See `answer_times`."""


class TallyQuery(NamedTuple):
    """A query (subject, relation, ?, time). Each of the last three fields is `UNKNOWN` unless it leaves facts out."""

    subject: int
    relation: int
    time: int
    end: int
    """The end of its interval, or `UNKNOWN`."""
    cutoff: int
    """A forecast reads the facts before this time. In completion it equals `time`."""
    fold: int
    """The rules that it reads were counted without this fold."""
    hidden: int
    """The id of a fact that no count may include."""
    muted: int
    """A relation whose rule is switched off: the subject's facts under it are not read."""
    unmet: int
    """An entity whose facts with the subject are not read."""


QueryRows = Shaped[np.ndarray, " queries"]
"""A structured array with the fields of `TallyQuery`."""


def query_rows(**fields: Int[np.ndarray, " queries"] | int) -> QueryRows:
    """Return queries with these fields, which broadcast. The other fields are `UNKNOWN`."""
    rows = np.full(np.broadcast(*fields.values()).size, UNKNOWN, [(name, np.int64) for name in TallyQuery._fields])
    for name, values in fields.items():
        rows[name] = values
    return rows


def build_index(
    facts: Rows,
    tie_breaker: Int[np.ndarray, " facts"],
    strength: Float[np.ndarray, " facts"],
    group: Int[np.ndarray, " entities"],
    relations: int,
    unit: float,
    cycle: int,
    completes: bool,
    forecasts_stream: bool,
    answer_since: Int[np.ndarray, "2 entities"],
) -> FactIndex:
    entities, rows = len(group), with_inverses(facts, relations)
    rows = rows[np.argsort(pack(rows[:, TIME], np.tile(tie_breaker, 2)), kind="stable")]
    in_groups = rows[(np.bincount(group) > 1)[group[rows[:, SUBJECT]]]]
    by_subject = _sorted_by(rows, rows[:, SUBJECT], entities)
    # Most of a stream's events repeat one just before, and say little of whom a subject will meet anew.
    of_relations = first_occurrences(rows, [SUBJECT, RELATION, OBJECT])[0] if forecasts_stream else rows
    return FactIndex(
        facts,
        by_subject,
        strength.astype(np.float32)[by_subject.rows[:, ID]],
        _sorted_by(in_groups, group[in_groups[:, SUBJECT]], entities),
        _sorted_by(of_relations, of_relations[:, RELATION], 2 * relations),
        _totals(rows, np.zeros(len(rows), np.int32), entities, unit, completes),
        _totals(rows, rows[:, RELATION], entities, unit, completes),
        group,
        relations,
        unit,
        cycle,
        completes,
        forecasts_stream,
        answer_since,
    )


def answer_times(facts: Rows, training: Rows, entities: int, is_stream: bool) -> Int[np.ndarray, "2 entities"]:
    """Return when each entity was first an object, and a subject; or else -1, so that all may always be either.

    Times are given for a stream in which no entity is both, as with users and pages. There, partners of partners are
    never the answer, and would fill the list.
    """
    if is_stream and not np.isin(training[:, SUBJECT], training[:, OBJECT]).any():
        return np.stack([first_times(facts, [end], entities) for end in (OBJECT, SUBJECT)])
    return np.full((2, entities), UNKNOWN, np.int32)


def strengths(
    counts: Float[np.ndarray, " facts"], of_training: Float[np.ndarray, " some"]
) -> Float[np.ndarray, " facts"]:
    """Return (1 + log2(1 + count / usual)) / 2, where `usual` is the median of the positive training counts.

    So the usual fact has strength 1 whatever the weights' unit, and one of weight 0, which still happened, has half.
    """
    positive = of_training[of_training > 0]
    with np.errstate(divide="ignore"):  # In logs, since the ratio of two finite weights can overflow.
        log_ratio = np.log2(counts) - np.log2(np.median(positive) if len(positive) else 1)
    return (1 + np.logaddexp2(0, log_ratio)) / 2


def tie_breakers(
    facts: Rows, entities: Sequence[str], relations: Sequence[str], ties: Ties
) -> Int[np.ndarray, " facts"]:
    """Return a hash of each fact, to order those of one time so that any part of a snapshot is a fair sample."""
    subject, relation, object_, time = facts[:, :END].T
    if ties == "names":
        of_entity, of_relation = (
            np.array([zlib.crc32(name.encode(errors="surrogatepass")) for name in names])
            for names in (entities, relations)
        )
        subject, relation, object_ = of_entity[subject], of_relation[relation], of_entity[object_]
    golden_ratio, mixed = np.uint64(0x9E3779B97F4A7C15), np.zeros(len(facts), np.uint64)
    for column in subject, relation, object_, time:
        mixed = (mixed + column.astype(np.uint64)) * golden_ratio
        mixed ^= mixed >> np.uint64(32)
    return mixed.astype(np.uint32).astype(np.int64)


def _sorted_by(rows: Rows, owner: Int[np.ndarray, " facts"], owners: int) -> SortedFacts:
    return SortedFacts(_first_of_each(owner, owners), rows[np.argsort(pack(owner, np.arange(len(owner))))])


def _first_of_each(owner: Int[np.ndarray, " entries"], owners: int) -> Int[np.ndarray, " owners+1"]:
    return np.append(0, np.cumsum(np.bincount(owner, minlength=owners)))


def _totals(rows: Rows, label: Int[np.ndarray, " facts"], entities: int, unit: float, completes: bool) -> Totals:
    """Return the decayed counts of each (object, label), and of each label over all objects."""
    keys, key_of, of_all = np.unique(pack(label, rows[:, TIME]), return_inverse=True, return_counts=True)
    entries, of_one = np.unique(pack(rows[:, OBJECT], key_of), return_counts=True)
    object_, key_of_entry = unpack(entries)
    owner = np.append(object_, np.full(len(keys), entities))
    key, count = np.append(keys[key_of_entry], keys), np.append(of_one, of_all).astype(np.float32)
    label, time = unpack(key)
    series = pack(owner, label)
    up_to = _running_counts(series, time, count, unit)
    onwards = up_to[:0]
    if completes:
        onwards = _running_counts(series[::-1].copy(), -time[::-1], count[::-1].copy(), unit)[::-1].copy()
    return Totals(_first_of_each(owner, entities + 1), key, count, up_to, onwards)


@compiled
def _running_counts(
    series: Int[np.ndarray, " entries"], time: Int[np.ndarray, " entries"], count: np.ndarray, unit: float
) -> Float[np.ndarray, "entries scales"]:
    """Return each entry's count plus the decayed counts of the earlier entries of its series."""
    running = np.empty((len(count), len(SCALES)), np.float32)
    for i in range(len(count)):
        goes_on = i > 0 and series[i] == series[i - 1]
        kept = decay(time[i] - time[i - 1] + 1 if goes_on else 0, unit)
        for scale in range(len(SCALES)):
            running[i, scale] = count[i] + (running[i - 1, scale] * kept[1 + scale] if goes_on else 0)
    return running


@compiled
def decay(age: int, unit: float) -> tuple[float, ...]:
    """Return a fact's weight in each of the `AGES` columns. The scales are such that one `exp` serves all."""
    if age == 0:
        return 1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    ever = np.exp(-(age - 1) / (SCALES[-1] * unit))
    season = _fourth_power(_fourth_power(ever))
    month = _fourth_power(season)
    week = _fourth_power(month)
    recent = _fourth_power(week)
    return 0.0, _fourth_power(recent), recent, week, month, season, ever


@compiled
def _fourth_power(weight: float) -> float:
    return (weight * weight) ** 2 if weight > _NEGLIGIBLE else 0.0


@compiled
def age_of(time: int, query: TallyQuery) -> int:
    return abs(query.cutoff - time)


@compiled
def nearest(
    by_owner: SortedFacts, owner: int, query: TallyQuery, most: int, completes: bool, found: np.ndarray
) -> np.ndarray:
    """Return the places of the `most` facts of an owner that are nearest to the cutoff, as a slice of `found`.

    The earlier ones come first, the latest leading. In completion, half are those from the cutoff on.
    """
    rows, first, stop = by_owner.rows, by_owner.first[owner], by_owner.first[owner + 1]
    middle, high = first, stop
    while middle < high:
        probe = (middle + high) // 2
        middle, high = (probe + 1, high) if rows[probe, TIME] < query.cutoff else (middle, probe)
    each_way, count = most // 2 if completes else most, 0
    for direction in range(2 if completes else 1):
        place, step, limit = (middle, 1, count + each_way) if direction else (middle - 1, -1, each_way)
        while first <= place < stop and count < limit:
            found[count] = place
            count += rows[place, ID] != query.hidden
            place += step
    return found[:count]


@compiled
def query_of(row: np.record) -> TallyQuery:
    return TallyQuery(
        row.subject, row.relation, row.time, row.end, row.cutoff, row.fold, row.hidden, row.muted, row.unmet
    )


@compiled
def copy_nearest(
    index: FactIndex,
    queries: QueryRows,
    entities: Int[np.ndarray, "queries n"],
    out: Int[np.ndarray, "queries n most 4"],
) -> None:
    """Write each entity's `readable` facts to `out`."""
    rows, found = index.by_subject.rows, np.empty(out.shape[2] + 1, np.int64)
    for number, row in enumerate(queries):
        query = query_of(row)
        for column in range(entities.shape[1]):
            entity = np.int64(entities[number, column])
            if entity == UNKNOWN:
                continue
            for written, fact in enumerate(readable(index, entity, query, out.shape[2], index.completes, found)):
                for part in range(END):
                    out[number, column, written, part] = rows[fact, part]


@compiled
def readable(
    index: FactIndex, entity: int, query: TallyQuery, most: int, completes: bool, found: np.ndarray
) -> np.ndarray:
    """Return an entity's `nearest` facts, less those between the subject and others that the query leaves out."""
    rows, facts, kept = index.by_subject.rows, nearest(index.by_subject, entity, query, most, completes, found), 0
    if query.muted == UNKNOWN and query.unmet == UNKNOWN:
        return facts
    for fact in facts:
        relation, other = rows[fact, RELATION], rows[fact, OBJECT]
        inverse = (relation + index.relations) % (2 * index.relations)
        if entity == query.subject and (relation == query.muted or other == query.unmet):
            continue
        if other == query.subject and (inverse == query.muted or entity == query.unmet):
            continue
        found[kept] = fact
        kept += 1
    return found[:kept]


@compiled
def add_totals(
    totals: Totals, owner: int, label: int, query: TallyQuery, unit: float, out: np.ndarray, column: int
) -> None:
    """Add the owner's decayed counts, as the query sees them, to `AGES` columns of `out`."""
    key, first, stop = totals.key, totals.first[owner], totals.first[owner + 1]
    wanted, place, high = np.int64(label) << 32 | query.cutoff, first, stop
    while place < high:
        probe = (place + high) // 2
        place, high = (probe + 1, high) if key[probe] < wanted else (place, probe)
    if place > first and key[place - 1] >> 32 == label:
        weights = decay(wanted - key[place - 1], unit)
        for age in range(1, AGES):
            out[column + age] += weights[age] * totals.up_to[place - 1, age - 1]
    if not len(totals.onwards):
        return
    if place < stop and key[place] == wanted:
        out[column] += totals.at[place]
        place += 1
    if place < stop and key[place] >> 32 == label:
        weights = decay(key[place] - wanted, unit)
        for age in range(1, AGES):
            out[column + age] += weights[age] * totals.onwards[place, age - 1]
