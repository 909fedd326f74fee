"""A split's facts as batches of queries. Facts that share a query share its row of scores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from tkg_jax._util.hardware import accelerator_bytes
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts, Side, orient
from tkg_jax.evaluation.protocol import Queries, Scorer
from tkg_jax.evaluation.scores import Scores

_FACTS_PER_ROW = 16
"""A query with more answers gets further rows, which bounds the facts in a batch."""
_ROOM_FOR_FACTS = 1.25
"""A batch holds so many times the facts that its queries have on average. One with more ends early."""
_COST_OF_A_CALL = 1 / 8
"""A call to the scorer costs as much as this share of the largest batch's rows, whatever its size."""
_MULTIPLE = 8

_SCORES_ON_CPU = 1_500_000
"""The scores in a batch on a CPU. With twice as many, each batch got fresh pages and ranking took 2.5 times as long."""
_BYTES_PER_SCORE = 256
"""The accelerator's memory to allow for one score. A model holds several floats for it, and training needs most."""
_LEAST, _MOST_ON_CPU, _MOST_ON_ACCELERATOR = 32, 2048, 8192


class QueryBatch(NamedTuple):
    """Queries, and the facts that answer them. Padding repeats the last of each, so it only ranks a fact twice."""

    queries: Queries
    facts: Int[np.ndarray, " facts"]
    """The position of each fact in its split."""
    row: Int[np.ndarray, " facts"]
    """The query that each fact answers."""


class BatchShape(NamedTuple):
    """The size of every batch. One shape for all means that the scorer and the ranking each compile once."""

    queries: int
    facts: int
    mixed_times: bool
    """Whether a batch may hold queries of several times."""
    facts_per_row: int


def default_batch_size(answers: int) -> int:
    """Return how many queries to score at once on this device, if each has so many possible answers."""
    memory = accelerator_bytes()
    scores, most = (memory // _BYTES_PER_SCORE, _MOST_ON_ACCELERATOR) if memory else (_SCORES_ON_CPU, _MOST_ON_CPU)
    return int(np.clip(scores // answers // 8 * 8, _LEAST, most))


def choose_shape(
    fact_sets: Sequence[Facts], batch_size: int, mixed_times: bool = False, facts_per_row: int = _FACTS_PER_ROW
) -> BatchShape:
    """Return the shape, of at most `batch_size` queries, in which all these sets of oriented facts cost least."""
    rows = [_rows_of(facts, mixed_times, facts_per_row) for facts in fact_sets]
    sizes, repeats = np.unique(np.concatenate([np.diff(breaks) for _, _, breaks in rows]), return_counts=True)
    heights = np.arange(min(_MULTIPLE, batch_size), min(batch_size + 1, sizes.max() + _MULTIPLE), _MULTIPLE)
    height = heights[np.argmin(-(-sizes // heights[:, None]) @ repeats * (heights + _COST_OF_A_CALL * batch_size))]
    answers = np.concatenate([np.diff(starts) for _, starts, _ in rows])
    length = np.ceil(_ROOM_FOR_FACTS * height * answers.mean() / _MULTIPLE) * _MULTIPLE
    return BatchShape(int(height), int(length.clip(answers.max(), height * answers.max())), mixed_times, facts_per_row)


def make_batches(side: Side, facts: Facts, cutoffs: Int[np.ndarray, " facts"], shape: BatchShape) -> list[QueryBatch]:
    """Cut oriented facts into batches, in the order of time. They are among those that the shape was chosen for."""
    order, starts, breaks = _rows_of(facts, shape.mixed_times, shape.facts_per_row)
    batches, first = [], 0
    while first < breaks[-1]:
        with_room = np.searchsorted(starts, starts[first] + shape.facts, "right") - 1
        stop = min(first + shape.queries, with_room, breaks[np.searchsorted(breaks, first, "right")])
        leaders = _repeat_last(order[starts[first:stop]], shape.queries)
        (subject, relation, _, time), cutoff = facts[leaders].T, cutoffs[leaders]
        when = (time, cutoff) if shape.mixed_times else (int(time[0]), int(cutoff[0]))
        own, row = (
            order[starts[first] : starts[stop]],
            np.arange(stop - first).repeat(np.diff(starts[first : stop + 1])),
        )
        queries = Queries(side, subject, relation, *when)
        batches.append(QueryBatch(queries, _repeat_last(own, shape.facts), _repeat_last(row, shape.facts)))
        first = stop
    return batches


def _rows_of(
    facts: Facts, mixed_times: bool, facts_per_row: int
) -> tuple[Int[np.ndarray, " facts"], Int[np.ndarray, " rows+1"], Int[np.ndarray, " breaks"]]:
    """Return the facts' order, where each row of scores starts in it, and the rows at which a batch must end."""
    order = np.lexsort(facts[:, [RELATION, SUBJECT, TIME]].T)
    is_new_query = (np.diff(facts[order][:, [RELATION, SUBJECT, TIME]], axis=0, prepend=-1) != 0).any(axis=1)
    position = np.arange(len(order))
    starts = position[(position - np.maximum.accumulate(position * is_new_query)) % facts_per_row == 0]
    breaks = [0] if mixed_times else np.flatnonzero(np.diff(facts[order[starts], TIME], prepend=-1))
    return order, np.append(starts, len(order)), np.append(breaks, len(starts))


def scores_of_facts(
    scorer: Scorer, facts: Facts, side: Side, horizon: int, answers: int
) -> Float[np.ndarray, " facts"]:
    """Return the score that each fact's answer gets when this side is asked for, by the history before the horizon."""
    oriented, scores = orient(facts, side).astype(np.int32), np.empty(len(facts), np.float32)
    shape = choose_shape([oriented], default_batch_size(answers))
    for batch in make_batches(side, oriented, facts[:, TIME].clip(max=horizon), shape):
        scores[batch.facts] = Scores.of(scorer(batch.queries)).at(batch.row, oriented[batch.facts, OBJECT])
    return scores


def _repeat_last(values: np.ndarray, size: int) -> np.ndarray:
    return values[np.arange(size).clip(max=len(values) - 1)]
