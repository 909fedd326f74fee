"""The best answers to each query, by name."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from tkg_jax._util.errors import require
from tkg_jax.answers.allowed import AllowedAnswers, is_answer
from tkg_jax.answers.evidence import evidence_columns
from tkg_jax.answers.queries import PARTS, SIDES, QueryTexts, entity_ids, named, names_of
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts, Graph, Side, orient
from tkg_jax.data.kinds import BLANK
from tkg_jax.data.shapes import pad
from tkg_jax.data.time_points import TimePoints
from tkg_jax.evaluation.batches import choose_shape, default_batch_size, make_batches
from tkg_jax.evaluation.protocol import Scorer
from tkg_jax.evaluation.scores import Scores, largest
from tkg_jax.evaluation.times import time_batch_size
from tkg_jax.predictor import Predictor, ScoresTimes

MAX_ANSWERS = 100_000_000
"""The limit on the rows of one result."""

_Best = Iterator[tuple[Int[np.ndarray, " queries"], dict[str, np.ndarray]]]
"""Batches of positions among the queries, with the ids and the scores of the best answers to each."""


class Answerer:
    """Answers queries with any predictor.

    Args:
        predictor: the model with its weights and its graph.
        relation_scorer: scores relations by the probabilities of their events, for a forecaster that can give those.
    """

    def __init__(self, predictor: Predictor, relation_scorer: Scorer | None = None) -> None:
        self._predictor, self._task, self._graph = predictor, predictor.task, predictor.graph
        self._scorers: dict[Side, Scorer] = {"relation": relation_scorer} if relation_scorer else {}
        self._scorers |= dict.fromkeys(predictor.sides, predictor.score)
        self._allowed = AllowedAnswers(self._task)
        self._horizon = self._task.next_snapshot(self._graph.num_times)

    def answer(
        self,
        texts: QueryTexts,
        *,
        top: int = 10,
        explain: bool = False,
        new: bool = False,
        candidates: Iterable[Any] | None = None,
        in_sample: bool = False,
    ) -> pd.DataFrame:
        """Return a row for each answer. `tkg_jax.predict` describes the options and the columns."""
        graph, (facts, asked) = self._graph, self._resolve(texts)
        marks = self._task.mark_in_sample(facts[:, TIME], texts.refuse, allow=in_sample)
        among = None if candidates is None else _candidate_ids(graph, candidates, texts, facts, asked)
        count = len(facts) * min(top, max(len(graph.entities), graph.num_times))
        require(count <= MAX_ANSWERS, f"{count:,} answers are past the limit of {MAX_ANSWERS:,}. Lower --top.")

        best = self._best_answers(facts, asked, top, new, among)
        query, answer, rank = best.pop("query"), best.pop("id"), best.pop("rank")
        checked = "names" if among is None else "candidates"
        texts.refuse(
            (np.bincount(query, minlength=len(facts)) == 0) & (not new),
            f"No fact has joined such entities in this way, so the query has no answer. Check the {checked} and kinds.",
        )
        answered, column = facts[query], asked[query]
        answered[np.arange(len(answer)), column] = answer
        if explain:
            best |= evidence_columns(self._predictor, answered, column, self._horizon)
        if explain and "probability" in best:
            best["condition"] = np.array(list(map(_condition, *named(graph, facts).values())), "O")[query]
        best |= {name: of_queries[query] for name, of_queries in marks.items()}

        is_entity, entity = np.isin(column, (SUBJECT, OBJECT)), {}
        if np.isin(asked, (SUBJECT, OBJECT)).any():
            entity["entity"] = names_of(graph, SUBJECT, np.where(is_entity, answer, BLANK))
        if texts.is_table:
            asked_as = np.where(is_entity[:, None], facts[query], answered)
            return pd.DataFrame({"query": query, **named(graph, asked_as), "rank": rank, **entity, **best})
        found = entity or {PARTS[asked[0]]: names_of(graph, asked[0], answer)}
        answers = pd.DataFrame({"rank": rank, **found, **best})
        answers.attrs.update(self._task.describe_time(facts[0, TIME]).items())
        return answers

    def _resolve(self, texts: QueryTexts) -> tuple[Facts, Int[np.ndarray, " queries"]]:
        """Return the queries as facts with one `BLANK`, and the column of that. Refuse what the model cannot answer."""
        task, facts, refuse, model = self._task, texts.ids(self._graph), texts.refuse, self._task.model
        texts.blank_question_marks(facts, task.askable)
        blank, ranks_relations = facts == BLANK, "relation" in self._scorers
        refuse(blank[:, :TIME].sum(axis=1) > 1, "A query needs a relation, and a subject or an object. Add one.")
        refuse(
            ~blank[:, task.askable].any(axis=1) & ranks_relations & (TIME not in task.askable),
            f"The query is a whole fact, and {model} cannot say when. For its probability, use `tkg-jax forecast`.",
        )
        refuse(~blank.any(axis=1), "The query asks for nothing. Leave out its subject, its object or its time.")
        asked = blank.argmax(axis=1)
        refuse(
            (asked == RELATION) & (not ranks_relations),
            f"This run of {model} does not predict relations. Give one, or train a forecaster such as echo.",
        )
        refuse(
            ~np.isin(asked, task.askable),
            f"{model} {task.why_not_when}, and cannot say when. "
            f"Leave the subject or the object out, or train a model such as tcomplex.",
        )
        task.refuse_untrained(facts, refuse)
        is_untimed = blank[:, TIME] & (asked != TIME)
        facts[is_untimed, TIME] = task.default_time(is_untimed, refuse)
        return facts, asked

    def _best_answers(
        self, facts: Facts, asked: Int[np.ndarray, " facts"], top: int, new: bool, among: np.ndarray | None
    ) -> dict[str, Any]:
        """Return columns with a row per answer, in the order of the queries."""
        pieces = []
        for column in np.unique(asked):
            own = np.flatnonzero(asked == column)
            if column == TIME:
                require(not new, "--new is for entities and relations. Leave it out when you ask for the time.")
                found = self._best_times(facts[own], top)
            else:
                found = self._best_of_side(SIDES[column], facts[own], top, new, among)
            for positions, values in found:
                query, rank = np.meshgrid(own[positions], 1 + np.arange(values["id"].shape[1]), indexing="ij")
                pieces.append({"query": query, "rank": rank, **values})
        columns = {name: np.concatenate([piece[name].ravel() for piece in pieces]) for name in pieces[0]}
        order = np.argsort(columns["query"], kind="stable")
        order = order[is_answer(columns["score"][order])]
        return {name: values[order] for name, values in columns.items()}

    def _best_of_side(self, side: Side, facts: Facts, top: int, new: bool, among: np.ndarray | None) -> _Best:
        oriented, cutoffs = orient(facts, side).astype(np.int32), facts[:, TIME].clip(max=self._horizon)
        shape = choose_shape([oriented], default_batch_size(len(self._graph.entities)))
        for queries, of_batch, row in make_batches(side, oriented, cutoffs, shape):
            scores, eligible = Scores.of(self._scorers[side](queries)), self._allowed.eligible(queries)
            ids, best = (scores.without(self._allowed.known(queries)) if new else scores).top(top, eligible, among)
            columns = {"id": ids, **self._predictor.score_columns(best, partial(scores.log_total, eligible))}
            positions, unpadded = np.unique(of_batch, return_index=True)
            yield positions, {name: rows[row[unpadded]] for name, rows in columns.items()}

    def _best_times(self, facts: Facts, top: int) -> _Best:
        scorer, points = ScoresTimes.of(self._predictor).score_times, TimePoints(self._graph)
        size = time_batch_size(len(facts), points.times)
        for positions in np.split(np.arange(len(facts)), range(size, len(facts), size)):
            scores = np.asarray(scorer(pad(facts[positions, :TIME], size)))[: len(positions)]
            scores = np.where(self._task.is_trained_time, scores, -np.inf)
            ids = largest(scores, top)
            columns = self._predictor.score_columns(np.take_along_axis(scores, ids, 1), partial(np.zeros, len(ids)))
            yield positions, {"id": points.askable.start + ids, **columns}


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
    """Say what a query's probabilities take for granted. None is the part that it asks for."""
    subject, relation, object, time = ("?" if part is None else part for part in query)
    return f"The probability is conditional: it assumes some fact {subject} | {relation} | {object} at {time}."
