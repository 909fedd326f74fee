"""The best answers to each question, by name."""

import os
import warnings
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from tkg_jax._util.errors import TkgWarning, require
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Graph
from tkg_jax.data.tables.formats import TableData
from tkg_jax.prediction.best import best_answers
from tkg_jax.prediction.evidence import Meetings
from tkg_jax.prediction.questions import BLANK, PARTS, Wording, understand
from tkg_jax.runs.run import Run, ready_to_answer

MAX_ANSWERS = 100_000_000
"""The limit on the rows of one result."""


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
    new: bool = False,
    **reading: Any,
) -> pd.DataFrame:
    """The best answers for the part of a fact that is left out.

    A forecaster's `probability` is conditional: it assumes that some such fact happens. `forecast` does not.

    Args:
        run: a run, or its folder.
        queries: a table of questions, in place of one. Each answer then repeats its question.
        subject: an entity's name.
        relation: a relation's name.
        object: an entity's name.
        time: a date. For a forecaster, by default the next period, which a single query's `attrs["time"]` gives.
        top: how many answers to each question.
        explain: add the facts behind each answer.
        new: leave out known answers: for a forecaster those of any earlier time, and else those of that time.
        **reading: keywords of `load`, for the table.
    """
    parts = dict(subject=subject, relation=relation, object=object, time=time)
    require(isinstance(top, Integral) and top >= 1, f"--top must be a whole number of at least 1, not {top!r}.")
    if queries is None:
        require(not reading, f"{', '.join(reading)} is no part of a query. Give subject, relation, object or time.")
    else:
        require(all(part is None for part in parts.values()), "Give either a table of queries or one query, not both.")
    run = ready_to_answer(run)
    graph = run.graph
    facts, asked = understand(Wording.of(**parts) if queries is None else Wording.read(queries, reading), run.trainer)
    count = len(facts) * min(top, max(len(graph.entities), graph.num_times))
    require(count <= MAX_ANSWERS, f"{count:,} answers are past the limit of {MAX_ANSWERS:,}. Lower --top.")
    if explain and not run.forecasts:
        message = f"{run.model} is a completion model. It scores by embeddings alone, and has no evidence to show."
        warnings.warn(message, TkgWarning, stacklevel=2)

    best = best_answers(run, facts, asked, top, explain and run.forecasts, new)
    question, answer = best.pop("query"), best.pop("id")
    require(np.isfinite(best["score"]).all(), "The model gave NaN or infinite scores. Train it again, more slowly.")
    answered, column = facts[question], asked[question]
    answered[np.arange(len(answer)), column] = answer
    if run.trainer.gives_log_probabilities:
        best["probability"] = np.exp(best["score"])
    if "copy" in best:
        copy = best.pop("copy")
        best |= {"copy": copy, "generation": 1 - copy}
    if explain and run.forecasts:
        best |= Meetings(run.trainer).explain(answered, column)
    elif explain:
        best["evidence"] = [[] for _ in answer]

    is_entity = np.isin(column, (SUBJECT, OBJECT))
    entity = (
        {"entity": _named(graph, SUBJECT, np.where(is_entity, answer, BLANK))}
        if np.isin(asked, (SUBJECT, OBJECT)).any()
        else {}
    )
    if queries is None:
        found = entity or {PARTS[asked[0]]: _named(graph, asked[0], answer)}
        answers = pd.DataFrame({"rank": best.pop("rank"), **found, **best})
        if run.forecasts:
            answers.attrs["time"] = graph.calendar.label(facts[0, TIME])
        return answers
    asked_as = np.where(is_entity[:, None], facts[question], answered)
    wording = {part: _named(graph, number, asked_as[:, number]) for number, part in enumerate(PARTS)}
    return pd.DataFrame({"query": question, **wording, "rank": best.pop("rank"), **entity, **best})


def _named(graph: Graph, column: int, ids: Int[np.ndarray, " rows"]) -> np.ndarray:
    distinct, which = np.unique(ids, return_inverse=True)
    names: Sequence[str] = graph.relations if column == RELATION else graph.entities
    name = graph.calendar.label if column == TIME else names.__getitem__
    return np.array([None if i == BLANK else name(i) for i in distinct.tolist()], object)[which]
