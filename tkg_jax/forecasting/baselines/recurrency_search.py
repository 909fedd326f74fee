"""Recurrency's validation ranks for a whole grid of parameters, computed without a row of scores per query.

An entity that has never answered a query is scored by its popularity alone, and all entities of one popularity score
alike. So a rank is a count over the relation's few levels of popularity, corrected at the query's few past answers.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts, Graph, with_inverses
from tkg_jax.data.index import HistoryIndex, pack, unpack
from tkg_jax.data.shapes import cut_snapshots
from tkg_jax.evaluation.protocol import Protocol
from tkg_jax.evaluation.ranks import count_in_groups, mean_rank
from tkg_jax.forecasting.baselines.recurrency import Recurrency, recency


class _Levels(NamedTuple):
    """The distinct values that the popularity xi takes under each relation."""

    relation: Int[np.ndarray, " levels"]
    share: Float[np.ndarray, " levels"]
    entities: Int[np.ndarray, " levels"]
    """How many entities have this popularity."""


class _Cells(NamedTuple):
    """The entries of the score matrix that are scored one by one: past answers, filtered answers and true answers."""

    query: Int[np.ndarray, " cells"]
    relation: Int[np.ndarray, " cells"]
    share: Float[np.ndarray, " cells"]
    is_candidate: Bool[np.ndarray, " cells"]


class _ValidationSnapshot(NamedTuple):
    """The validation facts of one time, asked from both ends."""

    positions: Int[np.ndarray, " facts"]
    """The facts' row numbers in `with_inverses(graph.valid, ...)`."""
    cutoff: int
    levels: _Levels
    cells: _Cells
    cell_of_fact: Int[np.ndarray, " facts"]
    cell_of_past: Int[np.ndarray, " occurrences"]
    time_of_past: Int[np.ndarray, " occurrences"]

    def psi(self, decay: Float[np.ndarray, " relations"]) -> Float[np.ndarray, " cells"]:
        """Return each cell's recency score psi under these decays."""
        cell, time, decay = self.cell_of_past, self.time_of_past, decay[self.cells.relation]
        latest = np.full(len(decay), -1)
        np.maximum.at(latest, cell, time)
        counts = np.bincount(cell, np.exp2(decay[cell] * (time - latest[cell]).astype(np.float32)), len(decay))
        return np.where(counts, recency(counts.clip(min=1).astype(np.float32), latest, decay, self.cutoff, np), 0)

    def ranks(
        self, psi: Float[np.ndarray, " cells"], alpha: Float[np.ndarray, " relations"]
    ) -> Float[np.ndarray, " facts"]:
        """Return each fact's filtered rank, with ties at their mean rank, exactly as the evaluator would."""
        levels, cells, answer = self.levels, self.cells, self.cell_of_fact
        of_level = (1 - alpha[levels.relation]) * levels.share
        by_popularity = (1 - alpha[cells.relation]) * cells.share
        scores = by_popularity + alpha[cells.relation] * psi

        query, relation, score = cells.query[answer], cells.relation[answer], scores[answer]
        ahead = _count_ahead(levels.relation, of_level, levels.entities, relation, score)
        ahead = ahead - _count_ahead(cells.query, by_popularity, np.ones(len(scores)), query, score)
        ahead += _count_ahead(cells.query, scores, cells.is_candidate, query, score)
        higher, same = ahead
        # An answer that is not filtered has tied with itself.
        return mean_rank(higher, same - cells.is_candidate[answer])


def rank_validation(graph: Graph, protocol: Protocol, trials: list[Recurrency]) -> Float[np.ndarray, "trials facts"]:
    """Return the rank of each row of `with_inverses(graph.valid, ...)` under each trial's parameters."""
    ranks = np.empty((len(trials), 2 * len(graph.valid)), np.float32)
    for snapshot in _snapshots(graph, protocol):
        decay = None
        for of_trial, trial in zip(ranks, trials, strict=True):
            if trial.decay is not decay:
                decay, psi = trial.decay, snapshot.psi(np.asarray(trial.decay))
            of_trial[snapshot.positions] = snapshot.ranks(psi, np.asarray(trial.alpha))
    return ranks


def _snapshots(graph: Graph, protocol: Protocol) -> Iterator[_ValidationSnapshot]:
    known, valid = (with_inverses(facts, len(graph.relations)) for facts in (graph.facts, graph.valid))
    index, popularity = HistoryIndex(known), _Popularity(known, len(graph.entities), 2 * len(graph.relations))
    cutoffs, past, true = np.tile(protocol.cutoffs(graph), 2), index.occurrences, protocol.true_answers(index)
    for positions in cut_snapshots(valid[:, TIME], len(valid)):
        facts, cutoff = valid[positions], int(cutoffs[positions[0]])
        queries, query_of_fact = np.unique(pack(facts[:, SUBJECT], facts[:, RELATION]), return_inverse=True)
        subject, relation = unpack(queries)
        query_of_past, of_past = past.before(subject, relation, cutoff).entries()
        query_of_true, of_true = true.between(subject, relation, *protocol.filtered_span(facts[0, TIME])).entries()

        filtered = pack(query_of_true, true.answers[of_true])
        if protocol.exclude_self:
            filtered = np.append(filtered, pack(np.arange(len(queries)), subject))
        parts = pack(query_of_fact, facts[:, OBJECT]), pack(query_of_past, past.answers[of_past]), filtered
        keys = np.unique(np.concatenate(parts))
        cell_of_fact, cell_of_past, cell_of_filtered = (np.searchsorted(keys, part) for part in parts)
        query, entity = unpack(keys)
        is_candidate = np.bincount(cell_of_filtered, minlength=len(keys)) == 0

        popularity.advance(cutoff)
        cells = _Cells(query, relation[query], popularity.share(relation[query], entity), is_candidate)
        yield _ValidationSnapshot(
            positions, cutoff, popularity.levels(), cells, cell_of_fact, cell_of_past, past.times[of_past]
        )


class _Popularity:
    """Running counts for xi, kept only for the pairs of relation and object that occur."""

    def __init__(self, facts: Facts, entities: int, relations: int) -> None:
        facts = facts[np.argsort(facts[:, TIME])]
        self._entities, self._relations, self._times = entities, relations, facts[:, TIME]
        self._pairs, self._pair_of = np.unique(pack(facts[:, RELATION], facts[:, OBJECT]), return_inverse=True)
        self._relation = unpack(self._pairs)[0]
        self._counts, self._counted = np.zeros(len(self._pairs), int), 0

    def advance(self, cutoff: int) -> None:
        """Count the facts before this cutoff, which must not be earlier than the last one."""
        stop = int(np.searchsorted(self._times, cutoff))
        self._counts += np.bincount(self._pair_of[self._counted : stop], minlength=len(self._pairs))
        self._totals = np.bincount(self._relation, self._counts, self._relations).clip(min=1).astype(np.float32)
        self._counted = stop

    def share(self, relation: Int[np.ndarray, " n"], entity: Int[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
        wanted = pack(relation, entity)
        place = np.searchsorted(self._pairs, wanted).clip(max=len(self._pairs) - 1)
        counts = np.where(self._pairs[place] == wanted, self._counts[place], 0)
        return counts.astype(np.float32) / self._totals[relation]

    def levels(self) -> _Levels:
        keys, entities = np.unique(pack(self._relation, self._counts), return_counts=True)
        relation, counts = unpack(keys)
        never = self._entities - np.bincount(self._relation, minlength=self._relations)
        share = np.append(counts.astype(np.float32) / self._totals[relation], np.zeros(len(never), np.float32))
        return _Levels(np.append(relation, np.arange(len(never))), share, np.append(entities, never))


def _count_ahead(
    group: Int[np.ndarray, " items"],
    score: Float[np.ndarray, " items"],
    weight: np.ndarray,
    own_group: Int[np.ndarray, " facts"],
    own_score: Float[np.ndarray, " facts"],
) -> Float[np.ndarray, "2 facts"]:
    """Return for each fact the weight of the items in its group that outscore it, and of those that tie."""
    # Non-negative float32 values sort in the same order as their bits do as integers.
    return count_in_groups(pack(group, score.view(np.int32)), weight, pack(own_group, own_score.view(np.int32)))
