"""A split's facts as batches of queries. Facts that share a query share its row of scores."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from tkg_jax._util.hardware import accelerator_bytes
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts, Side, orient
from tkg_jax.data.shapes import choose_shapes, cut_snapshots
from tkg_jax.evaluation.protocol import Queries, Scorer
from tkg_jax.evaluation.scores import Scores

_MAX_SHAPES = 3
_FACTS_PER_ROW = 16
"""A query with more answers gets further rows, which bounds the facts in a batch."""
_RANKING_COST = 0.05
"""Ranking an answer costs about this share of scoring a row."""

_SCORES_IN_CACHE = 3_000_000
"""A CPU is fastest while a batch's scores stay in its cache, unless the table is then read too often."""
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


def default_batch_size(answers: int) -> int:
    """Return how many queries to score at once on this device, if each has so many possible answers."""
    memory = accelerator_bytes()
    scores, most = (memory // _BYTES_PER_SCORE, _MOST_ON_ACCELERATOR) if memory else (_SCORES_IN_CACHE, _MOST_ON_CPU)
    return int(np.clip(scores // answers // 8 * 8, _LEAST, most))


def make_batches(
    side: Side,
    facts: Facts,
    cutoffs: Int[np.ndarray, " facts"],
    batch_size: int,
    mixed_times: bool = False,
    facts_per_row: int = _FACTS_PER_ROW,
) -> list[QueryBatch]:
    """Cut oriented facts into batches of a few shapes. A batch keeps to one time, unless `mixed_times`."""
    order = np.lexsort(facts[:, [RELATION, SUBJECT, TIME]].T)
    new_query = (np.diff(facts[order][:, [RELATION, SUBJECT, TIME]], axis=0, prepend=-1) != 0).any(axis=1)
    position = np.arange(len(order))
    new_row = (position - np.maximum.accumulate(position * new_query)) % facts_per_row == 0
    row_of, starts = np.cumsum(new_row) - 1, np.append(position[new_row], len(order))
    leaders = order[new_row]

    cuts = cut_snapshots(np.zeros_like(leaders) if mixed_times else facts[leaders, TIME], batch_size)
    spans = [slice(starts[rows[0]], starts[rows[-1] + 1]) for rows in cuts]
    needs = np.array([(len(rows), span.stop - span.start) for rows, span in zip(cuts, spans, strict=True)])
    shapes, shape_of = choose_shapes(needs, (1, _RANKING_COST), _MAX_SHAPES)

    batches = []
    for rows, span, shape in zip(cuts, spans, shape_of, strict=True):
        height, length = shapes[shape]
        subject, relation, _, time = facts[_repeat_last(leaders[rows], height)].T
        cutoff = cutoffs[_repeat_last(leaders[rows], height)]
        when = (time, cutoff) if mixed_times else (int(time[0]), int(cutoff[0]))
        queries = Queries(side, subject, relation, *when)
        row = _repeat_last(row_of[span] - rows[0], length)
        batches.append(QueryBatch(queries, _repeat_last(order[span], length), row))
    return batches


def scores_of_facts(
    scorer: Scorer, facts: Facts, side: Side, horizon: int, answers: int
) -> Float[np.ndarray, " facts"]:
    """Return the score that each fact's answer gets when this side is asked for, by the history before the horizon."""
    oriented, scores = orient(facts, side).astype(np.int32), np.empty(len(facts), np.float32)
    for batch in make_batches(side, oriented, facts[:, TIME].clip(max=horizon), default_batch_size(answers)):
        scores[batch.facts] = Scores.of(scorer(batch.queries)).at(batch.row, oriented[batch.facts, OBJECT])
    return scores


def _repeat_last(values: np.ndarray, size: int) -> np.ndarray:
    return values[np.arange(size).clip(max=len(values) - 1)]
