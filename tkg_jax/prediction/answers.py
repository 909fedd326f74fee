"""The best answers to each question."""

import os
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, ArrayLike, Float, Int

from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts, Graph, Side, orient
from tkg_jax.data.shapes import pad
from tkg_jax.data.tables.formats import TableData
from tkg_jax.errors import TkgWarning, require
from tkg_jax.evaluation.batches import default_batch_size, make_batches
from tkg_jax.prediction.evidence import Meetings
from tkg_jax.prediction.questions import BLANK, PARTS, Wording, understand
from tkg_jax.training.methods.completion import CompletionMethod
from tkg_jax.training.run import Run, ready_to_answer

MAX_ANSWERS = 100_000_000
"""The limit on the rows of one result."""

_SIDES: dict[int, Side] = {SUBJECT: "subject", RELATION: "relation", OBJECT: "object"}
_WHEN_BATCH = 256

_Best = tuple[Int[np.ndarray, " questions"], dict[str, Any]]
"""Positions of questions, and for each its best answers' `id` and `score`, and perhaps their `copy` share."""


def predict(
    run: Run | str | os.PathLike[str],
    queries: TableData | None = None,
    *,
    subject: Any = None,
    relation: Any = None,
    object: Any = None,
    time: Any = None,
    top: int = 10,
    explain: bool = False,
    **reading: Any,
) -> pd.DataFrame:
    """The `top` answers for the part that is left out, best first. A forecaster's time defaults to the next period.

    `queries` is a table of such questions, read with the keywords of `load`; each answer then repeats its question.
    The answers to a single forecast have its date in `attrs["time"]`.
    """
    parts = dict(subject=subject, relation=relation, object=object, time=time)
    require(isinstance(top, Integral) and top >= 1, f"--top must be a whole number of at least 1, not {top!r}.")
    if queries is None:
        require(not reading, f"{', '.join(reading)} is no part of a query. Give subject, relation, object or time.")
    else:
        require(all(part is None for part in parts.values()), "Give either a table of queries or one query, not both.")
    run = ready_to_answer(run)
    graph = run.graph
    facts, asked = understand(Wording.of(**parts) if queries is None else Wording.read(queries, reading), run._method)
    count = len(facts) * min(top, max(len(graph.entities), graph.num_times))
    require(count <= MAX_ANSWERS, f"{count:,} answers are past the limit of {MAX_ANSWERS:,}. Lower --top.")
    if explain and not run.forecasts:
        message = f"{run.model} is a completion model. It scores by embeddings alone, and has no evidence to show."
        warnings.warn(message, TkgWarning, stacklevel=2)

    best = _gather(run, facts, asked, top, explain and run.forecasts)
    question, answer = best.pop("query"), best.pop("id")
    require(np.isfinite(best["score"]).all(), "The model gave NaN or infinite scores. Train it again, more slowly.")
    answered, column = facts[question], asked[question]
    answered[np.arange(len(answer)), column] = answer
    if run._method.gives_log_probabilities:
        best["probability"] = np.exp(best["score"])
    if "copy" in best:
        copy = best.pop("copy")
        best |= {"copy": copy, "generation": 1 - copy}
    if explain and run.forecasts:
        best |= Meetings(run._method).explain(answered)
    elif explain:
        best["evidence"] = [[] for _ in answer]

    is_entity = np.isin(column, (SUBJECT, OBJECT))
    entity = {"entity": _named(graph, SUBJECT, np.where(is_entity, answer, BLANK))} if is_entity.any() else {}
    if queries is None:
        found = entity or {PARTS[asked[0]]: _named(graph, asked[0], answer)}
        answers = pd.DataFrame({"rank": best.pop("rank"), **found, **best})
        if run.forecasts:
            answers.attrs["time"] = graph.calendar.label(facts[0, TIME])
        return answers
    asked_as = np.where(is_entity[:, None], facts[question], answered)
    wording = {part: _named(graph, number, asked_as[:, number]) for number, part in enumerate(PARTS)}
    return pd.DataFrame({"query": question, **wording, "rank": best.pop("rank"), **entity, **best})


def _gather(run: Run, facts: Facts, asked: np.ndarray, top: int, explain: bool) -> dict[str, Any]:
    """Columns with a row per answer, in the order of the questions."""
    pieces = []
    for column in np.unique(asked):
        own = np.flatnonzero(asked == column)
        found = _when(run, facts[own], top) if column == TIME else _who(run, _SIDES[column], facts[own], top, explain)
        for positions, values in found:
            query, rank = np.meshgrid(own[positions], 1 + np.arange(values["id"].shape[1]), indexing="ij")
            pieces.append({"query": query, "rank": rank, **values})
    columns = {name: np.concatenate([piece[name].ravel() for piece in pieces]) for name in pieces[0]}
    order = np.argsort(columns["query"], kind="stable")
    return {name: values[order] for name, values in columns.items()}


def _who(run: Run, side: Side, facts: Facts, top: int, explain: bool) -> Iterator[_Best]:
    graph, copy_shares = run.graph, run._method.copy_shares(run.params) if explain else None
    horizons, size = facts[:, TIME].clip(max=graph.num_times), default_batch_size(len(graph.entities))
    batches, pending = make_batches(side, orient(facts, side).astype(np.int32), horizons, size), []
    for queries, _, _ in batches:
        pending.append(_top(run._scorer(queries), copy_shares(queries) if copy_shares else None, top))
        # Stay one batch ahead of the device, so that it is never idle and scores do not pile up.
        jax.block_until_ready(pending[max(len(pending) - 2, 0)])
    for batch, values in zip(batches, jax.device_get(pending), strict=True):
        positions, unpadded = np.unique(batch.facts, return_index=True)
        yield positions, {name: rows[batch.row[unpadded]] for name, rows in values.items()}


def _when(run: Run, facts: Facts, top: int) -> Iterator[_Best]:
    method, size = run._method, min(len(facts), _WHEN_BATCH)
    assert isinstance(method, CompletionMethod)
    trained = np.flatnonzero(method.trained_times)
    for positions in np.split(np.arange(len(facts)), range(size, len(facts), size)):
        scores = method.scores_by_time(run.params, pad(facts[positions, :TIME], size))[:, trained]
        values = {name: np.asarray(rows)[: len(positions)] for name, rows in _top(scores, None, top).items()}
        yield positions, values | {"id": method.points.askable.start + trained[values["id"]]}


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


def _named(graph: Graph, column: int, ids: Int[np.ndarray, " rows"]) -> np.ndarray:
    distinct, which = np.unique(ids, return_inverse=True)
    names: Sequence[str] = graph.relations if column == RELATION else graph.entities
    name = graph.calendar.label if column == TIME else names.__getitem__
    return np.array([None if i == BLANK else name(i) for i in distinct.tolist()], object)[which]
