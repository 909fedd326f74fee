"""The one evaluator, for any function from queries to scores."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tkg_jax.data.graph import ENTITY_SIDES, MAX_IDS, OBJECT, Graph, Side, orient
from tkg_jax.errors import require
from tkg_jax.evaluation.batches import default_batch_size, make_batches
from tkg_jax.evaluation.metrics import Evaluation
from tkg_jax.evaluation.protocol import Protocol, Queries, Scorer
from tkg_jax.evaluation.ranks import Outcome, Question, rank_batch, unrounded
from tkg_jax.history.expand import room_for
from tkg_jax.history.index import FOREVER, HistoryIndex, Timeline
from tkg_jax.progress import Report, divide, ignore_progress


class _Filter(NamedTuple):
    """What ranking needs for the batches of one side."""

    true_answers: jax.Array
    questions: list[Question]
    rooms: dict[tuple[int, int], int]
    """By a batch's shape: how many filtered answers it may have. So the filter adds no compilation."""


class Evaluator:
    """Prepares a split's batches and filters once. Call it with a scorer to get an `Evaluation`.

    Args:
        graph: the data. The filter knows all of its facts.
        protocol: the split, the filter and the history.
        relations: also ask for each fact's relation.
        batch_size: the most queries in a batch. By default it suits the device.
        mixed_times: fill each batch with queries of any time, for a scorer that reads no history and takes
            `queries.time` as an array. Where snapshots are small, this is several times quicker.
    """

    def __init__(
        self,
        graph: Graph,
        protocol: Protocol = Protocol(),
        *,
        relations: bool = False,
        batch_size: int | None = None,
        mixed_times: bool = False,
    ) -> None:
        require(
            not mixed_times or protocol.history is None,
            "Queries of mixed times have no common horizon. Use Protocol(history=None), or leave mixed_times out.",
        )
        self.graph, self.protocol = graph, protocol
        self.sides: tuple[Side, ...] = (*ENTITY_SIDES, "relation") if relations else ENTITY_SIDES
        self._facts, horizons = graph.split(protocol.split), protocol.horizons(graph)
        size = batch_size or default_batch_size(len(graph.entities))
        self.batches = {
            side: make_batches(side, orient(self._facts, side), horizons, size, mixed_times) for side in self.sides
        }

        indexes = {side: HistoryIndex(orient(graph.facts, side)) for side in self.sides}
        self._filters = {side: self._filter(side, protocol.true_answers(index)) for side, index in indexes.items()}
        if protocol.history is None:
            self._repeated = HistoryIndex(graph.train).is_repeated(self._facts, FOREVER)
        else:
            self._repeated = indexes["object"].is_repeated(self._facts, horizons)

    def __call__(self, scorer: Scorer, report: Report = ignore_progress) -> Evaluation:
        outcomes = {side: self._rank(scorer, side, part) for side, part in divide(report, self.sides)}
        ranks = {side: np.asarray(outcome.rank) for side, outcome in outcomes.items()}
        self_first = float(np.mean([outcomes[side].self_first for side in ENTITY_SIDES]))
        tied = float(np.mean([outcomes[side].is_tied for side in ENTITY_SIDES]))
        return Evaluation(self.protocol, self.graph.fingerprint, self._facts, ranks, self._repeated, self_first, tied)

    def rank_batch(self, scorer: Scorer, side: Side, number: int) -> Outcome:
        """One step: score and rank `batches[side][number]`, without waiting for the device."""
        queries, (true_answers, questions, rooms) = self.batches[side][number].queries, self._filters[side]
        scores, expected = scorer(queries), (len(queries.subject), self.graph.sizes(side)[2])
        require(jnp.shape(scores) == expected, f"The scorer must return {expected}, not {jnp.shape(scores)}.")
        question = questions[number]
        with unrounded(scores) as scores:
            return rank_batch(scores, question, true_answers, self.protocol.exclude_self, rooms[_shape(question)])

    def _rank(self, scorer: Scorer, side: Side, report: Report) -> Outcome:
        batches, pending = self.batches[side], []
        for number in range(len(batches)):
            pending.append(self.rank_batch(scorer, side, number))
            # Stay one batch ahead of the device, so that it is never idle and scores do not pile up.
            jax.block_until_ready(pending[max(number - 1, 0)])
            report(len(pending) / len(batches))

        # Padding repeats facts, so take each fact's first place in the batches.
        _, place = np.unique(np.concatenate([batch.facts for batch in batches]), return_index=True)
        outcome = jax.tree.map(lambda *parts: np.concatenate(parts)[place], *jax.device_get(pending))
        failed = np.isnan(outcome.rank).sum()
        require(
            not failed,
            f"The model gave NaN or infinite scores to {failed} {side} queries. "
            f"If it diverged, train it with a lower learning rate.",
        )
        return outcome

    def _filter(self, side: Side, true_answers: Timeline) -> _Filter:
        answer, questions = orient(self._facts, side)[:, OBJECT], []
        rooms: dict[tuple[int, int], int] = {}
        for queries, facts, row in self.batches[side]:
            span = self.protocol.filtered_span(queries.time)
            removed = true_answers.between(queries.subject, queries.relation, *span)
            question = Question(row, answer[facts], _own_columns(queries), removed)
            rooms[_shape(question)] = max(rooms.get(_shape(question), 0), room_for(removed))
            questions.append(question)
        return _Filter(jax.device_put(true_answers.answers), questions, rooms)


def _own_columns(queries: Queries) -> np.ndarray:
    return queries.subject if queries.side in ENTITY_SIDES else np.full_like(queries.subject, MAX_IDS)


def _shape(question: Question) -> tuple[int, int]:
    return np.size(question.own), np.size(question.row)
