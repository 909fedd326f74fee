"""The best answers to queries, by id."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from tkg_jax._util.compiler import one_ahead
from tkg_jax._util.errors import require
from tkg_jax.data.graph import TIME, Facts, Side, orient
from tkg_jax.data.shapes import pad
from tkg_jax.data.time_points import TimePoints
from tkg_jax.evaluation.batches import default_batch_size, make_batches
from tkg_jax.evaluation.times import time_batch_size
from tkg_jax.prediction.allowed import AllowedAnswers, Masks, is_answer, top_answers
from tkg_jax.prediction.events import relation_scorer
from tkg_jax.prediction.queries import SIDES, trained_points
from tkg_jax.prediction.schedule import Schedule
from tkg_jax.predictor import ScoresTimes
from tkg_jax.runs.run import Run

_Best = tuple[Int[np.ndarray, " queries"], dict[str, Any]]
"""Positions of queries, and their `top_answers`."""


class Wanted(NamedTuple):
    """Which of a query's answers are listed."""

    top: int
    new: bool
    among: Int[np.ndarray, " candidates"] | None


def best_answers(run: Run, facts: Facts, asked: Int[np.ndarray, " facts"], wanted: Wanted) -> dict[str, Any]:
    """Columns with a row per answer, in the order of the queries."""
    pieces = []
    for column in np.unique(asked):
        own = np.flatnonzero(asked == column)
        if column == TIME:
            require(not wanted.new, "--new is for entities and relations. Leave it out when you ask for the time.")
            found = _best_times(run, facts[own], wanted.top)
        else:
            found = _best_of_side(run, SIDES[column], facts[own], wanted)
        for positions, values in found:
            query, rank = np.meshgrid(own[positions], 1 + np.arange(values["id"].shape[1]), indexing="ij")
            pieces.append({"query": query, "rank": rank, **values})
    shared = [name for name in pieces[0] if all(name in piece for piece in pieces)]
    columns = {name: np.concatenate([piece[name].ravel() for piece in pieces]) for name in shared}
    order = np.argsort(columns["query"], kind="stable")
    order = order[is_answer(columns["score"][order])]
    return {name: values[order] for name, values in columns.items()}


def horizon_of(run: Run) -> int:
    """Return the time before which a query about the future has its history: that of the next expected snapshot."""
    return run.cached(Schedule).next_snapshot(run.graph.num_times)


def _best_of_side(run: Run, side: Side, facts: Facts, wanted: Wanted) -> Iterator[_Best]:
    scorer = run.predictor.score if side in run.predictor.sides else relation_scorer(run)
    allowed, normalise = run.cached(AllowedAnswers), run.predictor.gives_log_probabilities
    cutoffs, size = facts[:, TIME].clip(max=horizon_of(run)), default_batch_size(len(run.graph.entities))
    batches = make_batches(side, orient(facts, side).astype(np.int32), cutoffs, size)
    options = wanted._asdict() | {"normalise": normalise}
    pending = list(one_ahead(allowed.best(scorer(batch.queries), batch.queries, **options) for batch in batches))
    for batch, values in zip(batches, jax.device_get(pending), strict=True):
        positions, unpadded = np.unique(batch.facts, return_index=True)
        yield positions, {name: rows[batch.row[unpadded]] for name, rows in values.items()}


def _best_times(run: Run, facts: Facts, top: int) -> Iterator[_Best]:
    scorer, size = ScoresTimes.of(run.predictor).score_times, time_batch_size(len(facts), TimePoints(run.graph).times)
    is_trained, first_time = run.cached(trained_points)[None], TimePoints(run.graph).askable.start
    for positions in np.split(np.arange(len(facts)), range(size, len(facts), size)):
        best = top_answers(scorer(pad(facts[positions, :TIME], size)), top, Masks(is_trained, is_trained))
        values = {name: np.asarray(rows)[: len(positions)] for name, rows in best.items()}
        yield positions, values | {"id": first_time + values["id"]}
