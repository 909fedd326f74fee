"""The best answers to each query, by name."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from tkg_jax._util.errors import require
from tkg_jax._util.reading import KIND_ROLES
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts, Graph
from tkg_jax.data.tables.formats import TableData
from tkg_jax.prediction.evidence import evidence_columns
from tkg_jax.prediction.queries import BLANK, PARTS, QueryTexts, entity_ids, flag_in_sample, named, names_of, resolve
from tkg_jax.prediction.ranking import Wanted, best_answers, horizon_of
from tkg_jax.runs.run import RunOrPath, ready_to_answer

MAX_ANSWERS = 100_000_000
"""The limit on the rows of one result."""


def predict(
    run: RunOrPath,
    queries: TableData | None = None,
    *,
    subject: Any = None,
    relation: Any = None,
    object: Any = None,
    time: Any = None,
    top: int = 10,
    explain: bool = False,
    new: bool = False,
    candidates: Iterable[Any] | None = None,
    in_sample: bool = False,
    **reading: Any,
) -> pd.DataFrame:
    """The best answers for the part of a fact that is left out.

    A forecaster's `probability` is conditional: it assumes that some such fact happens. `forecast` does not.
    Answers are of the kinds that the relation has had, and an entity answers itself only if the relation has done that.

    Args:
        run: a run, or its folder.
        queries: a table of queries, in place of one. Each answer then repeats its query.
        subject: an entity's name, or `kind:name`.
        relation: a relation's name. A graph with one relation needs none.
        object: an entity's name, or `kind:name`.
        time: a date. For a forecaster, by default the next period, which a single query's `attrs["time"]` gives.
        top: how many answers to each query.
        explain: add the facts behind each answer.
        new: leave out known answers: for a forecaster those of any earlier time, and else those of that time.
        candidates: list only these entities, by name. They keep their scores and probabilities.
        in_sample: let a forecaster answer for a time that it was fitted on. A column `in_sample` marks such answers.
        **reading: keywords of `load`, for the table. One query takes `subject_kind` and `object_kind`.

    Returns:
        A row per answer, the best first: its `rank`, the answer, its `score`, and what else the model can give.
    """
    parts = dict(subject=subject, relation=relation, object=object, time=time)
    require(isinstance(top, Integral) and top >= 1, f"--top must be a whole number of at least 1, not {top!r}.")
    if queries is None:
        unused = ", ".join(name for name in reading if name not in KIND_ROLES)
        require(not unused, f"{unused} is no part of a query. Give subject, relation, object or time.")
    else:
        require(all(part is None for part in parts.values()), "Give either a table of queries or one query, not both.")
    run = ready_to_answer(run)
    graph = run.graph
    texts = QueryTexts.of(**parts, **reading) if queries is None else QueryTexts.read(queries, reading)
    facts, asked = resolve(texts, run)
    is_in_sample = flag_in_sample(texts, run, facts[:, TIME], allow=in_sample)
    among = None if candidates is None else _candidate_ids(graph, candidates, texts, facts, asked)
    count = len(facts) * min(top, max(len(graph.entities), graph.num_times))
    require(count <= MAX_ANSWERS, f"{count:,} answers are past the limit of {MAX_ANSWERS:,}. Lower --top.")

    best = best_answers(run, facts, asked, Wanted(top, new, among))
    query, answer, rank = best.pop("query"), best.pop("id"), best.pop("rank")
    checked = "names" if among is None else "candidates"
    texts.refuse(
        (np.bincount(query, minlength=len(facts)) == 0) & (not new),
        f"No fact has joined such entities in this way, so the query has no answer. Check the {checked} and kinds.",
    )
    answered, column = facts[query], asked[query]
    answered[np.arange(len(answer)), column] = answer
    if run.predictor.gives_log_probabilities:
        best["probability"] = np.exp(best["score"])
    if explain:
        best |= evidence_columns(run.predictor, answered, column, horizon_of(run))
    if explain and "probability" in best:
        best["condition"] = np.array(list(map(_condition, *named(graph, facts).values())), "O")[query]
    if in_sample and run.forecasts:
        best["in_sample"] = is_in_sample[query]

    is_entity, entity = np.isin(column, (SUBJECT, OBJECT)), {}
    if np.isin(asked, (SUBJECT, OBJECT)).any():
        entity["entity"] = names_of(graph, SUBJECT, np.where(is_entity, answer, BLANK))
    if queries is None:
        found = entity or {PARTS[asked[0]]: names_of(graph, asked[0], answer)}
        answers = pd.DataFrame({"rank": rank, **found, **best})
        if run.forecasts:
            answers.attrs["time"] = graph.calendar.label(facts[0, TIME])
        return answers
    asked_as = np.where(is_entity[:, None], facts[query], answered)
    return pd.DataFrame({"query": query, **named(graph, asked_as), "rank": rank, **entity, **best})


def _candidate_ids(
    graph: Graph, names: Iterable[Any], queries: QueryTexts, facts: Facts, asked: Int[np.ndarray, " queries"]
) -> Int[np.ndarray, " candidates"]:
    queries.refuse(~np.isin(asked, (SUBJECT, OBJECT)), "Candidates are entities. Ask for a subject or an object.")
    names = [names] if isinstance(names, str) else list(names)
    require(names, "The list of candidates is empty. Name one or more, or leave it out.")
    # Only kinds make a name depend on the query.
    ends = np.unique(np.column_stack([asked, facts[:, RELATION]]), axis=0)[: None if graph.kinds else 1]
    return np.unique([entity_ids(graph, names, column, relation) for column, relation in ends.tolist()])


def _condition(*query: Any) -> str:
    """What a query's probabilities take for granted, in words. None is the part that it asks for."""
    subject, relation, object, time = ("?" if part is None else part for part in query)
    return f"The probability is conditional: it assumes some fact {subject} | {relation} | {object} at {time}."
