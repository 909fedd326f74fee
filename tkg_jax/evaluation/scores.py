"""The scores of every answer to some queries, and all that is read from them: ranks, the best answers and totals."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tkg_jax.evaluation.ranks import Question, RankCounts, count_in_columns, count_in_rows, unrounded

Entries = tuple[Int[np.ndarray, " entries"], Int[np.ndarray, " entries"]]
"""Entries of a matrix of scores, as their queries and their answers."""
Columns = Int[np.ndarray, "#queries columns"]
"""Some answers to each query, or one row of them for all queries."""
NO_ANSWER = -1


class Eligible(NamedTuple):
    """The answers that each of some queries may get. A query allows whole groups, such as the entities of a kind."""

    group: Int[np.ndarray, " answers"]
    """Each answer's group, or -1 if no query may get it."""
    allows: Bool[np.ndarray, "queries groups"]
    barred: Int[np.ndarray, " queries"]
    """One answer that the query may not get even so, usually its own entity; or `NO_ANSWER`."""

    def mask(self, answers: Columns) -> Bool[np.ndarray, "queries columns"]:
        """Return which of these answers each query may get."""
        group = np.where(answers == NO_ANSWER, -1, self.group[answers])
        allows = np.column_stack([self.allows, np.zeros(len(self.allows), bool)])  # The last is for the group -1.
        is_allowed = allows[:, group[0]] if len(group) == 1 else np.take_along_axis(allows, group, axis=1)
        return is_allowed & (answers != self.barred[:, None])


class Scores(ABC):
    """A matrix with a row per query and a column per answer, which is stored whole or as short lists."""

    @staticmethod
    def of(scores: Any) -> "Scores":
        """Wrap whatever a scorer has returned."""
        return scores if isinstance(scores, Scores) else DenseScores(scores)

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def at(self, query: Int[np.ndarray, "*#n"], answer: Int[np.ndarray, "*#n"]) -> Float[np.ndarray, "*n"]:
        """Return some entries of the matrix."""

    @abstractmethod
    def without(self, entries: Entries) -> "Scores":
        """Return the same scores, with minus infinity at these entries."""

    @abstractmethod
    def rank(self, question: Question, true_answers: Int[Array, " index"], room: int) -> RankCounts:
        """Rank each fact's answer among all answers. `question.removed` slices `true_answers`, within `room`."""

    def rank_among(
        self, row: Int[np.ndarray, " facts"], columns: Columns, competes: Bool[np.ndarray, "facts columns"]
    ) -> RankCounts:
        """Rank the first of each fact's columns among the others that compete."""
        places = np.broadcast_to(np.arange(columns.shape[1]), columns.shape)
        return DenseScores(self.at(row[:, None], columns.clip(min=0))).rank_among(np.arange(len(row)), places, competes)

    def top(
        self, count: int, eligible: Eligible, among: Int[np.ndarray, " candidates"] | None = None
    ) -> tuple[Int[np.ndarray, "queries top"], Float[np.ndarray, "queries top"]]:
        """Return each query's best eligible answers and their scores, optionally `among` some sorted ids alone.

        Ties go in the order of the ids. Where a query has too few answers, the rest score minus infinity.
        """
        if among is None:
            answers, scores = self._contenders(count, eligible)
        else:
            answers, scores = among[None], self.at(np.arange(self.shape[0])[:, None], among)
        scores = np.where(eligible.mask(answers), scores, -np.inf)
        best = largest(scores, count)
        return np.take_along_axis(answers, best, axis=1), np.take_along_axis(scores, best, axis=1)

    def log_total(self, eligible: Eligible) -> Float[np.ndarray, " queries"]:
        """Return each query's log-sum-exp over its eligible answers, or 0 if it has none."""
        answers, scores = self._contenders(0, eligible)
        is_eligible = eligible.mask(answers)
        scores, of_others = np.where(is_eligible, scores, -np.inf), self._log_others(answers, is_eligible, eligible)
        highest = np.maximum(scores.max(axis=1), of_others)
        highest[is_empty := highest == -np.inf] = 0
        return highest + np.log(np.exp(scores - highest[:, None]).sum(axis=1) + np.exp(of_others - highest) + is_empty)

    @abstractmethod
    def _contenders(self, count: int, eligible: Eligible) -> tuple[Columns, Float[np.ndarray, "queries columns"]]:
        """Return answers that include each query's `count` best, in the order of their ids, and their scores."""

    def _log_others(
        self, contenders: Columns, is_eligible: Bool[np.ndarray, "queries columns"], eligible: Eligible
    ) -> Float[np.ndarray, " queries"] | float:
        """Return the log-sum-exp over the eligible answers that are not among the contenders."""
        return -np.inf


class DenseScores(Scores):
    """A whole matrix. It is ranked on its device, and copied to the host for all else."""

    def __init__(self, matrix: Float[ArrayLike, "queries answers"]) -> None:
        self._matrix = matrix

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self._matrix)

    def at(self, query: Int[np.ndarray, "*#n"], answer: Int[np.ndarray, "*#n"]) -> Float[np.ndarray, "*n"]:
        return np.asarray(self._matrix)[query, answer]

    def without(self, entries: Entries) -> Scores:
        matrix = np.asarray(self._matrix)
        matrix = matrix.astype(np.promote_types(matrix.dtype, np.float32))
        matrix[entries] = -np.inf
        return DenseScores(matrix)

    def rank(self, question: Question, true_answers: Int[Array, " index"], room: int) -> RankCounts:
        with unrounded(self._matrix) as matrix:
            return count_in_rows(matrix, question, true_answers, room)

    def rank_among(
        self, row: Int[np.ndarray, " facts"], columns: Columns, competes: Bool[np.ndarray, "facts columns"]
    ) -> RankCounts:
        with unrounded(self._matrix) as matrix:
            return count_in_columns(matrix, row, columns, competes)

    def _contenders(self, count: int, eligible: Eligible) -> tuple[Columns, Float[np.ndarray, "queries columns"]]:
        return np.arange(self.shape[1])[None], np.asarray(self._matrix)


def as_array(scores: Any) -> Float[Array, "queries answers"]:
    """Return a scorer's result as one JAX array, even if it is short lists or is sharded."""
    return scores if isinstance(scores, jax.Array) else jax.device_put(np.asarray(scores))


def largest(values: Float[np.ndarray, "*rows items"], count: int) -> Int[np.ndarray, "*rows count"]:
    """Return the positions of each row's largest values, the largest first. Ties keep their order, and NaN leads."""
    values = np.where(np.isnan(values), np.inf, values)
    if not 0 < count < values.shape[-1]:
        return np.argsort(-values, kind="stable")[..., :count]
    least = np.partition(values, -count)[..., -count, None]
    is_taken = values >= least
    if np.count_nonzero(is_taken) > least.size * count:  # Of the values that tie for the last place, take the first.
        ties, surplus = values == least, is_taken.sum(axis=-1, keepdims=True) - count
        is_taken &= ~ties | (ties.cumsum(axis=-1, dtype=np.int32) <= ties.sum(axis=-1, keepdims=True) - surplus)
    taken = (np.flatnonzero(is_taken) % values.shape[-1]).reshape(*values.shape[:-1], count)
    return np.take_along_axis(taken, np.argsort(-np.take_along_axis(values, taken, -1), kind="stable"), -1)
