"""Scores as a short list per query, and a tail for all other entities. They cost no more with more entities."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tkg_jax.data.index import pack, unpack
from tkg_jax.evaluation.ranks import Question, RankCounts, count_in_groups
from tkg_jax.evaluation.scores import NO_ANSWER, Columns, Eligible, Entries, Scores


class Tail:
    """A score for each entity, by which all queries order the entities that they do not list."""

    def __init__(self, scores: Float[np.ndarray, " entities"]) -> None:
        self.scores = np.asarray(scores, np.float64)
        self.is_finite = np.isfinite(self.scores).all()
        self.best_first = np.argsort(-self.scores, kind="stable")
        self._ascending = self.scores[self.best_first[::-1]]
        self._grouped: tuple[np.ndarray, list[tuple[np.ndarray, float]]] | None = None

    def by_group(self, group: Int[np.ndarray, " entities"]) -> list[tuple[Int[np.ndarray, " members"], float]]:
        """Return each group's entities, the best first, and the sum of their exponentiated scores."""
        if self._grouped is None or self._grouped[0] is not group:  # Many batches in a row pass the same array.
            members = [self.best_first[group[self.best_first] == each] for each in range(max(group.max(), 0) + 1)]
            self._grouped = group, [(entities, np.exp(self.scores[entities]).sum()) for entities in members]
        return self._grouped[1]

    def count(self, scores: Float[np.ndarray, " n"]) -> Int[np.ndarray, "2 n"]:
        """Count the entities that score higher than each of these scores, and those that score the same."""
        below, up_to = (np.searchsorted(self._ascending, scores, side) for side in ("left", "right"))
        return np.stack([len(self.scores) - up_to, up_to - below])


@dataclass(frozen=True, eq=False)
class ShortLists(Scores):
    """What a scorer may return in place of a matrix of scores, which `np.asarray` makes of it.

    Attributes:
        query: for each listed entry, the query's row.
        entity: its entity. A query lists none twice.
        score: its score.
        offset: for each query, what it adds to the tail's scores.
        tail: the scores of the entities that a query does not list.
    """

    query: Int[np.ndarray, " entries"]
    entity: Int[np.ndarray, " entries"]
    score: Float[np.ndarray, " entries"]
    offset: Float[np.ndarray, " queries"]
    tail: Tail

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.offset), len(self.tail.scores)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Float[np.ndarray, "queries entities"]:
        scores = self.offset[:, None] + self.tail.scores
        scores[self.query, self.entity] = self.score
        return scores.astype(dtype or scores.dtype, copy=False)

    def at(self, query: Int[np.ndarray, "*#n"], answer: Int[np.ndarray, "*#n"]) -> Float[np.ndarray, "*n"]:
        return self._above_offset(query, answer) + self.offset[query]

    def without(self, entries: Entries) -> Scores:
        keys, first = np.unique(np.append(pack(*entries), pack(self.query, self.entity)), return_index=True)
        query, entity = unpack(keys)
        return replace(
            self, query=query, entity=entity, score=np.append(np.full(len(entries[0]), -np.inf), self.score)[first]
        )

    def rank(self, question: Question, true_answers: Int[Array, " index"], room: int) -> RankCounts:
        """Count over the tail, and correct the counts for the entities that a query lists or filters out."""
        row, answer, own, removed, exclude_self = question
        queries, of_answer = np.arange(len(own)), self._above_offset(row, answer)
        removed_query, position = removed.entries()
        filtered, own_key = pack(removed_query, np.asarray(true_answers)[position]), pack(queries, own)
        keys = np.unique(np.concatenate([self._keys[0], filtered, own_key, pack(row, answer)]))
        query, entity = unpack(keys)
        scores, competes = self._above_offset(query, entity), ~np.isin(keys, filtered)

        of_own, own_competes = self._above_offset(queries, own), competes[np.searchsorted(keys, own_key)]
        of_others = np.maximum(of_answer, self._best_other(keys, competes, own)[row])
        self_first = own_competes[row] & (of_own[row] > of_others)
        if exclude_self:
            competes[np.searchsorted(keys, own_key)] = False

        steps = np.unique(of_answer)

        def levelled(query: np.ndarray, score: np.ndarray) -> Int[np.ndarray, " keys"]:
            # A level is odd where the score equals one of the answers', and even between them.
            return pack(query, np.searchsorted(steps, score) + np.searchsorted(steps, score, "right"))

        items = np.append(levelled(query, self.tail.scores[entity]), levelled(query[competes], scores[competes]))
        signs = np.repeat([-1, 1], [len(keys), competes.sum()])
        higher, same = self.tail.count(of_answer) + count_in_groups(items, signs, levelled(row, of_answer))
        tied = same - competes[np.searchsorted(keys, pack(row, answer))]
        is_finite = np.isfinite(self.offset) & (np.bincount(self.query, ~np.isfinite(self.score), len(own)) == 0)
        return RankCounts(higher, tied, is_finite[row] & self.tail.is_finite, self_first)

    def _contenders(self, count: int, eligible: Eligible) -> tuple[Columns, Float[np.ndarray, "queries columns"]]:
        """Return each query's listed entities, and enough of the tail's first in each group. Repeats are no answer."""
        query, entity = unpack(self._keys[0])
        place = np.arange(len(query)) - np.searchsorted(query, query)
        listed = np.full((len(self.offset), place.max(initial=0) + 1), NO_ANSWER)
        scores = np.zeros(listed.shape)
        listed[query, place], scores[query, place] = entity, self._keys[1]
        if not count:
            return listed, scores + self.offset[:, None]
        enough = count + listed.shape[1] + 1  # The listed entities and the barred one may be among the first.
        heads = np.concatenate([members[:enough] for members, _ in self.tail.by_group(eligible.group)])
        answers = np.hstack([listed, np.tile(heads, (len(listed), 1))])
        scores = np.hstack([scores, np.tile(self.tail.scores[heads], (len(listed), 1))]) + self.offset[:, None]
        order = np.argsort(answers, kind="stable")
        answers, scores = np.take_along_axis(answers, order, axis=1), np.take_along_axis(scores, order, axis=1)
        return np.where(np.diff(answers, prepend=NO_ANSWER) == 0, NO_ANSWER, answers), scores

    def _log_others(
        self, contenders: Columns, is_eligible: Bool[np.ndarray, "queries columns"], eligible: Eligible
    ) -> Float[np.ndarray, " queries"]:
        of_groups = np.array([total for _, total in self.tail.by_group(eligible.group)])
        barred, none = eligible.barred[:, None], np.full_like(eligible.barred, NO_ANSWER)
        counted = np.hstack([is_eligible, eligible._replace(barred=none).mask(barred)])
        of_counted = np.sum(np.exp(self.tail.scores[np.hstack([contenders, barred])]), axis=1, where=counted)
        with np.errstate(divide="ignore"):
            return self.offset + np.log((eligible.allows[:, : len(of_groups)] @ of_groups - of_counted).clip(min=0))

    def _best_other(self, keys: np.ndarray, competes: np.ndarray, own: Int[np.ndarray, " queries"]) -> np.ndarray:
        """Return each query's best score above its offset, among the competing entities other than its own."""
        query, entity = unpack(keys)
        best, among = np.full(len(own), -np.inf), competes & (entity != own[query])
        np.fmax.at(best, query[among], self._above_offset(query, entity)[among])
        waiting = np.arange(len(own))
        for entity in self.tail.best_first:
            wanted = pack(waiting, entity)
            is_taken = keys.take(np.searchsorted(keys, wanted), mode="clip") == wanted
            best[waiting[~is_taken]] = best[waiting[~is_taken]].clip(min=self.tail.scores[entity])
            if not len(waiting := waiting[is_taken]):
                break
        return best

    def _above_offset(self, query: Int[np.ndarray, "*#n"], entity: Int[np.ndarray, "*#n"]) -> Float[np.ndarray, "*n"]:
        """Return entries less their query's offset. Adding it would round some of the tail's scores into ties."""
        (keys, scores), wanted = self._keys, pack(query, entity)
        if not len(keys):
            return np.broadcast_to(self.tail.scores[entity], wanted.shape)
        place = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        return np.where(keys[place] == wanted, scores[place], self.tail.scores[entity])

    @cached_property
    def _keys(self) -> tuple[Int[np.ndarray, " entries"], Float[np.ndarray, " entries"]]:
        keys = pack(self.query, self.entity)
        order = np.argsort(keys)
        return keys[order], (self.score - self.offset[self.query].astype(np.float64))[order]
