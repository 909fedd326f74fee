"""Further evidence for a stream: a graph whose times are finer, or go on for longer, than the usual scales span.

It reads the facts before the query's cutoff alone, in both tasks, and a bounded number of them.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME
from tkg_jax.data.index import first_times
from tkg_jax.tally import columns as col
from tkg_jax.tally.compiling import compiled
from tkg_jax.tally.counting import OWN_FACTS
from tkg_jax.tally.index import UNKNOWN, FactIndex, QueryRows, TallyQuery, query_of, readable

CANDIDATE_FACTS = 64
"""How many facts a query reads of each candidate, and of each partner that a walk passes."""
_WALKED = 8
"""Walks pass through so many of the subject's latest partners, and its habits are those of so many facts."""
_VANISHED = 12
"""A fact that is so many times as old as a scale is not counted at it."""


class Stream(NamedTuple):
    scales: Float[np.ndarray, " further_scales"]
    """The further scales, in steps. The last is the longest."""
    first_time: Int[np.ndarray, " entities"]


class Marks(NamedTuple):
    """What one query notes of the entities. It leaves all zero for the next."""

    place: Int[np.ndarray, " entities"]
    """1 + each candidate's place in the list."""
    walks: Float[np.ndarray, "entities 2"]
    """The weight of the walks of one hop, and of two, from the subject to each entity."""


def stream_of(index: FactIndex, shortest: float, longest: float) -> Stream:
    """Space two scales evenly in log below the usual ones, and three above, out to these two, which are in units."""
    shorter, longer = np.geomspace(shortest, col.SCALES[0], 3)[:-1], np.geomspace(col.SCALES[-1], longest, 4)[1:]
    return Stream(
        index.unit * np.append(shorter, longer), first_times(index.facts, [SUBJECT, OBJECT], len(index.group))
    )


def empty_marks(index: FactIndex) -> Marks:
    return Marks(np.zeros(len(index.group), np.int32), np.zeros((len(index.group), 2), np.float32))


@compiled
def count_stream(
    index: FactIndex,
    stream: Stream,
    marks: Marks,
    queries: QueryRows,
    candidates: Int[np.ndarray, "queries candidates"],
    out: Float[np.ndarray, "queries candidates stream_columns"],
) -> None:
    """Fill in the `STREAM_NAMES` of each query's candidates."""
    rows, of_subject = index.by_subject.rows, np.zeros(out.shape[2], np.float32)
    found, of_other = np.empty(OWN_FACTS + 1, np.int64), np.empty(CANDIDATE_FACTS + 1, np.int64)
    reached = np.empty(_WALKED * CANDIDATE_FACTS, np.int64)
    for number, row in enumerate(queries):
        query, listed = query_of(row), 0
        for entity in candidates[number]:
            if entity != UNKNOWN:
                listed += 1
                marks.place[entity] = listed
        own = readable(index, query.subject, query, OWN_FACTS, False, found)
        of_subject[:] = 0
        _describe_subject(index, stream, query, own, of_other, of_subject)
        for place in range(listed):
            for column in range(col.OF_SUBJECT, len(of_subject)):
                out[number, place, column] = of_subject[column]
        _count_order(index, stream, marks, query, own, out[number])
        ends = _walk(index, marks, query, own, of_other, reached)
        for place in range(listed):
            entity = np.int64(candidates[number, place])
            facts = readable(index, entity, query, CANDIDATE_FACTS, False, of_other)
            _describe_candidate(index, stream, marks, query, facts, out[number, place])
            marks.place[entity] = 0
        for fact in own:
            marks.walks[rows[fact, OBJECT], 0] = 0
        for entity in reached[:ends]:
            marks.walks[entity, 1] = 0


@compiled
def _nearness(stream: Stream, age: int) -> float:
    """Return the fourth root of the longest scale over an age. The scorer takes its log, so every age has a place."""
    return np.sqrt(np.sqrt(stream.scales[-1] / age))


@compiled
def _count_order(
    index: FactIndex, stream: Stream, marks: Marks, query: TallyQuery, own: np.ndarray, out: np.ndarray
) -> None:
    """Count the subject's own facts, by their age and by their order, and mark its partners."""
    rows, partners = index.by_subject.rows, 0
    for order, fact in enumerate(own):
        partner, age = rows[fact, OBJECT], query.cutoff - rows[fact, TIME]
        is_latest = marks.walks[partner, 0] == 0
        partners += is_latest
        marks.walks[partner, 0] += 1 / (1 + order)
        if not marks.place[partner]:
            continue
        place = marks.place[partner] - 1
        for scale in range(len(stream.scales)):
            if age < _VANISHED * stream.scales[scale]:
                out[place, col.MET_FURTHER + scale] += index.strength[fact] * np.exp(-(age - 1) / stream.scales[scale])
        for number, latest in enumerate(col.LATEST_FACTS):
            if order < latest:
                out[place, col.AMONG_LATEST + number] += col.WHOLE / min(latest, len(own))
        if is_latest:
            out[place, col.PARTNER_ORDER] = col.WHOLE / partners
            out[place, col.MEETING_NEARNESS] = _nearness(stream, age)
        elif out[place, col.MEETING_NEARNESS + 1] == 0:
            out[place, col.MEETING_NEARNESS + 1] = _nearness(stream, age)
        out[place, col.MEETING_NEARNESS + 2] = _nearness(stream, age)
        if rows[fact, RELATION] == query.relation and out[place, col.MEETING_NEARNESS + 3] == 0:
            out[place, col.MEETING_NEARNESS + 3] = _nearness(stream, age)
        if order + 1 < len(own):
            before = own[order + 1]
            out[place, col.CAME_NEXT] += rows[before, OBJECT] == rows[own[0], OBJECT]
            out[place, col.CAME_NEXT + 1] += rows[before, OBJECT] != partner


@compiled
def _walk(
    index: FactIndex, marks: Marks, query: TallyQuery, own: np.ndarray, found: np.ndarray, reached: np.ndarray
) -> int:
    """Mark those who met the partners of the subject's latest facts. Write them to `reached`, and return how many."""
    rows, ends = index.by_subject.rows, 0
    for order, first_hop in enumerate(own[:_WALKED]):
        partner = np.int64(rows[first_hop, OBJECT])
        for fact in readable(index, partner, query, CANDIDATE_FACTS, False, found):
            if rows[fact, OBJECT] != query.subject:
                reached[ends] = rows[fact, OBJECT]
                marks.walks[reached[ends], 1] += 1 / (1 + order)
                ends += 1
    return ends


@compiled
def _describe_facts(index: FactIndex, stream: Stream, query: TallyQuery, facts: np.ndarray, out: np.ndarray) -> None:
    """Fill in the columns that the subject and a candidate each have, from that entity's latest facts."""
    rows, read = index.by_subject.rows, min(len(facts), CANDIDATE_FACTS)
    if not read:
        return
    for number, latest in enumerate(col.LATEST_FACTS[:-1]):
        if latest <= read:
            out[number] = _nearness(stream, query.cutoff - rows[facts[latest - 1], TIME])
    first = index.by_subject.first[rows[facts[0], SUBJECT]]
    out[col.FIRST_NEARNESS] = _nearness(stream, query.cutoff - rows[first, TIME])
    out[col.FACTS] = np.sqrt(len(facts) + facts[-1] - first)
    for order in range(read):
        partner = rows[facts[order], OBJECT]
        out[col.NEWCOMERS] += col.WHOLE / read * (stream.first_time[partner] == rows[facts[order], TIME])
        out[col.REPEATS] += col.WHOLE / read * (order > 0 and partner == rows[facts[order - 1], OBJECT])


@compiled
def _describe_subject(
    index: FactIndex, stream: Stream, query: TallyQuery, own: np.ndarray, found: np.ndarray, out: np.ndarray
) -> None:
    """Describe the subject's facts, and how soon its latest came after their partners' facts with others."""
    rows = index.by_subject.rows
    _describe_facts(index, stream, query, own, out[col.OF_SUBJECT :])
    for fact in own[:_WALKED]:
        time: int = np.int64(rows[fact, TIME])  # type: ignore[assignment]
        then = TallyQuery(query.subject, query.relation, time, UNKNOWN, time, 0, query.hidden, query.muted, query.unmet)
        for before in readable(index, np.int64(rows[fact, OBJECT]), then, 1, False, found):
            if rows[before, OBJECT] != query.subject:
                out[col.REPLIES] += 1
                out[col.REPLIES + 1] += _nearness(stream, time - rows[before, TIME])
    out[col.REPLIES + 1] /= max(out[col.REPLIES], 1)


@compiled
def _describe_candidate(
    index: FactIndex, stream: Stream, marks: Marks, query: TallyQuery, facts: np.ndarray, out: np.ndarray
) -> None:
    """Describe a candidate's latest facts, and count the walks from the subject that end in them."""
    rows = index.by_subject.rows
    _describe_facts(index, stream, query, facts, out[col.OF_CANDIDATE :])
    for order, fact in enumerate(facts):
        other = rows[fact, OBJECT]
        if other == query.subject:
            out[col.ITS_SHARE] += col.WHOLE / len(facts)
            out[col.ITS_ORDER] = max(out[col.ITS_ORDER], col.WHOLE / (1 + order))
            continue
        for hops in range(2):
            out[col.WALKS + 2 * hops] += marks.walks[other, hops] / 8
            out[col.WALKS + 2 * hops + 1] += marks.walks[other, hops] / (1 + order)
        if out[col.ITS_PARTNER] == 0:
            out[col.ITS_PARTNER] = _nearness(stream, query.cutoff - rows[fact, TIME])
            out[col.ITS_PARTNER + 1] = _nearness(stream, query.cutoff - stream.first_time[other])
