"""Asking a run by name: for answers, for its rules and for its embeddings."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, Literal

import numpy as np
import pandas as pd

from tkg_jax._util.errors import require, require_choice
from tkg_jax._util.reading import KIND_ROLES
from tkg_jax.answers.queries import QueryTexts, time_id
from tkg_jax.data.kinds import BLANK
from tkg_jax.data.tables.formats import TableData
from tkg_jax.predictor import HasEmbeddings, HasRules
from tkg_jax.runs.run import RunOrPath, as_run, ready_to_answer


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
    """Return the best answers for the part of a fact that is left out.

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
    _require_top(top)
    if queries is None:
        unused = ", ".join(name for name in reading if name not in KIND_ROLES)
        require(not unused, f"{unused} is no part of a query. Give subject, relation, object or time.")
    else:
        require(all(part is None for part in parts.values()), "Give either a table of queries or one query, not both.")
    answerer = as_run(run).answerer
    texts = QueryTexts.of(**parts, **reading) if queries is None else QueryTexts.read(queries, reading)
    return answerer.answer(texts, top=top, explain=explain, new=new, candidates=candidates, in_sample=in_sample)


def rules(run: RunOrPath, *, top: int = 20, relation: str | None = None) -> pd.DataFrame:
    """Return the strongest rules of a Tally run, which were counted on its training facts.

    Args:
        run: a run of `tally` or `tally-completion`, or its folder.
        top: how many rules.
        relation: only the rules that predict this relation.

    Returns:
        A row per rule, the strongest first: the `rule`, which of its ends is `asked`, `when` its fact lies, how often
        that fact's partner was the answer (`confidence`), how many times more often than the subject's other partners
        (`lift`), and its weighted `hits`.
    """
    predictor = HasRules.of(as_run(run).predictor)
    _require_top(top)
    if relation is not None:
        require_choice("relation", relation, predictor.graph.relations)
    return predictor.strongest_rules(None if relation is None else predictor.graph.relations.index(relation)).head(top)


def embeddings(run: RunOrPath, of: Literal["entities", "relations"] = "entities", *, time: Any = None) -> pd.DataFrame:
    """Return the embeddings, as a row of numbers for each name.

    Args:
        run: a run, or its folder.
        of: entities or relations.
        time: the date at which the model sees the entities. By default, the latest.
    """
    require_choice("kind of embedding", of, ("entities", "relations"))
    require(of == "entities" or time is None, "Relations are exported without time. Leave the time out.")
    run = ready_to_answer(run)
    step, predictor = time_id(run.graph, time), HasEmbeddings.of(run.predictor)
    if of == "entities":
        names = run.graph.labels
        vectors = predictor.entity_vectors(None if step == BLANK else step)
    else:
        names = run.graph.relations
        vectors = predictor.relation_vectors()[: len(names)]
    return pd.DataFrame(np.array(vectors).reshape(len(names), -1), pd.Index(names, name="name"))


def _require_top(top: int) -> None:
    require(isinstance(top, Integral) and top >= 1, f"--top must be a whole number of at least 1, not {top!r}.")
