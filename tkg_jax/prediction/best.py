"""Finding the best answers to questions, by id."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from tkg_jax._util.errors import require
from tkg_jax.completion.trainer import CompletionTrainer
from tkg_jax.data.calendar import Calendar
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts, Side, orient
from tkg_jax.data.index import FOREVER, Timeline
from tkg_jax.data.shapes import pad
from tkg_jax.evaluation.batches import default_batch_size, make_batches
from tkg_jax.prediction.events.activity import among
from tkg_jax.prediction.events.chances import Span, chances_of
from tkg_jax.prediction.events.forecasting import chance_of
from tkg_jax.prediction.events.outlook import Outlook
from tkg_jax.prediction.known import strike_answers
from tkg_jax.runs.run import Run

_SIDES: dict[int, Side] = {SUBJECT: "subject", RELATION: "relation", OBJECT: "object"}
_WHEN_BATCH = 256

_Best = tuple[Int[np.ndarray, " questions"], dict[str, Any]]
"""Positions of questions, and for each its best answers' `id` and `score`, and perhaps their `copy` share."""


def best_answers(run: Run, facts: Facts, asked: np.ndarray, top: int, explain: bool, new: bool) -> dict[str, Any]:
    """Columns with a row per answer, in the order of the questions."""
    pieces = []
    for column in np.unique(asked):
        own = np.flatnonzero(asked == column)
        if column == TIME:
            found = _when(run, facts[own], top, new)
        elif column == RELATION and not run.trainer.predicts_relations:
            found = _which_relation(run, facts[own], top, new)
        else:
            found = _who(run, _SIDES[column], facts[own], top, explain, new)
        for positions, values in found:
            query, rank = np.meshgrid(own[positions], 1 + np.arange(values["id"].shape[1]), indexing="ij")
            pieces.append({"query": query, "rank": rank, **values})
    shared = [name for name in pieces[0] if all(name in piece for piece in pieces)]
    columns = {name: np.concatenate([piece[name].ravel() for piece in pieces]) for name in shared}
    order = np.argsort(columns["query"], kind="stable")
    if new:
        order = order[columns["score"][order] != -np.inf]
    return {name: values[order] for name, values in columns.items()}


def _who(run: Run, side: Side, facts: Facts, top: int, explain: bool, new: bool) -> Iterator[_Best]:
    graph, copy_shares = run.graph, run.trainer.copy_shares(run.params) if explain else None
    cutoffs, size = facts[:, TIME].clip(max=graph.num_times), default_batch_size(len(graph.entities))
    batches, pending = make_batches(side, orient(facts, side).astype(np.int32), cutoffs, size), []
    known = Timeline(orient(graph.facts, side)) if new else None
    for queries, _, _ in batches:
        scores = run.scorer(queries)
        if known:
            span = (0, queries.time) if run.forecasts else _span_of_completion(run, queries.time)
            strike_answers(scores := np.array(scores), known, known.between(queries.subject, queries.relation, *span))
        pending.append(_top(scores, copy_shares(queries) if copy_shares else None, top))
        # Stay one batch ahead of the device, so that it is never idle and scores do not pile up.
        jax.block_until_ready(pending[max(len(pending) - 2, 0)])
    for batch, values in zip(batches, jax.device_get(pending), strict=True):
        positions, unpadded = np.unique(batch.facts, return_index=True)
        yield positions, {name: rows[batch.row[unpadded]] for name, rows in values.items()}


def _span_of_completion(run: Run, time: int) -> tuple[int, int]:
    """A static model is asked about no time in particular, and a bucket is no fact's time."""
    assert isinstance(run.trainer, CompletionTrainer)
    is_timed = run.trainer.critic.reads_time and isinstance(run.graph.calendar, Calendar)
    return (time, time + 1) if is_timed else (0, FOREVER)


def _which_relation(run: Run, facts: Facts, top: int, new: bool) -> Iterator[_Best]:
    """By each relation's share of the chances that these two entities meet."""
    chances, relations = chances_of(run), np.arange(len(run.graph.relations))
    cutoffs = facts[:, TIME].clip(max=run.graph.num_times)
    require(
        cutoffs.min() > run.graph.facts[:, TIME].min(),
        "A relation is forecast from earlier facts. Ask for a later time.",
    )
    for cutoff, time in np.unique(np.column_stack([cutoffs, facts[:, TIME]]), axis=0).tolist():
        positions, outlook = np.flatnonzero(facts[:, TIME] == time), Outlook(run, cutoff)
        triples = facts[positions, :TIME].repeat(len(relations), axis=0)
        triples[:, RELATION] = np.tile(relations, len(positions))
        chance = chance_of(triples, outlook, chances, Span(time - cutoff, 1)).clip(min=np.finfo(float).tiny)
        chance = chance.reshape(len(positions), -1)
        scores = np.log(chance / chance.sum(axis=1, keepdims=True))
        if new:
            scores[among(triples, outlook.activity.past).reshape(scores.shape)] = -np.inf
        yield positions, _top(scores, None, top)


def _when(run: Run, facts: Facts, top: int, new: bool) -> Iterator[_Best]:
    trainer, size = run.trainer, min(len(facts), _WHEN_BATCH)
    assert isinstance(trainer, CompletionTrainer)
    require(not new, "--new is for entities and relations. Leave it out when you ask for the time.")
    trained = np.flatnonzero(trainer.trained_times)
    for positions in np.split(np.arange(len(facts)), range(size, len(facts), size)):
        scores = trainer.scores_by_time(run.params, pad(facts[positions, :TIME], size))[:, trained]
        values = {name: np.asarray(rows)[: len(positions)] for name, rows in _top(scores, None, top).items()}
        yield positions, values | {"id": trainer.points.askable.start + trained[values["id"]]}


def _top(
    scores: Float[ArrayLike, "queries answers"], copy_shares: Float[ArrayLike, "queries answers"] | None, top: int
) -> dict[str, Any]:
    """Scores on the host stay there: a run that meets new names every day would compile this every day."""
    if not isinstance(scores, np.ndarray):
        return _top_on_device(scores, copy_shares, top)
    ids = np.argsort(-scores, axis=1, kind="stable")[:, :top]
    columns = {"score": scores} if copy_shares is None else {"score": scores, "copy": np.asarray(copy_shares)}
    return {"id": ids, **{name: np.take_along_axis(rows, ids, axis=1) for name, rows in columns.items()}}


@partial(jax.jit, static_argnames="top")
def _top_on_device(
    scores: Float[Array, "queries answers"], copy_shares: Float[Array, "queries answers"] | None, top: int
) -> dict[str, Array]:
    score, ids = jax.lax.top_k(scores, min(top, scores.shape[1]))
    copied = {} if copy_shares is None else {"copy": jnp.take_along_axis(copy_shares, ids, axis=1)}
    return {"id": ids, "score": score, **copied}
