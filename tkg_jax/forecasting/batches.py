"""Snapshots cut into batches of bounded memory, and padded to a few shapes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from tkg_jax.data.graph import OBJECT, TIME, Facts
from tkg_jax.data.index import FOREVER
from tkg_jax.data.shapes import choose_shapes, cut_snapshots, deal, pad
from tkg_jax.forecasting.forecaster import Batch, Forecaster
from tkg_jax.forecasting.history.view import Index, fits
from tkg_jax.forecasting.step import EpochPlan, StepShape

_LOOSENESS = 0.15
"""Under `latest_last`, how far a step strays from its place in time: a standard deviation, as a share of the epoch."""
_IDLE_WEIGHT = 1e-12
"""Of the facts that a device without a query repeats. They count in no sum over devices, yet their mean is finite."""


class _Part(NamedTuple):
    """The facts of one step."""

    facts: Facts
    turn: Int[np.ndarray, " facts"]
    """The order in which their queries are dealt to the devices."""


class Batches:
    """The steps of an epoch over oriented or directed facts. Each device gets a share of each step's queries."""

    def __init__(self, facts: Facts, model: Forecaster, index: Index, devices: int = 1, online: bool = False) -> None:
        """`online` is for facts that come after training, and so all have a history."""
        self._model, self.index, self._devices = model, index, devices
        self._plan = model.batching()
        self.answers = self._plan.answers or model.answers
        if model.carries_state() or online:
            self._plan = replace(self._plan, shuffle=False, stale_share=0)
        if self._plan.skip_first and not online:
            facts = facts[facts[:, TIME] > facts[:, TIME].min()]
        parts = self._cut_facts(facts) if self._plan.cut == "facts" else self._deal_queries(facts)
        shares = [share for part in parts for share in shares_of(*part, index, devices)]
        batches, counts = zip(*shares, strict=True)
        self.facts = len(facts)
        self.steps = len(batches) // devices
        self.shapes, shape_of = self._choose_shapes(batches)
        self._sizes = np.array([len(batch.queries.subject) for batch in batches]).reshape(self.steps, devices)
        self._in_order = self._stack(batches, shape_of, np.array(counts, np.float32))

    def epoch(self, seed: int, number: int) -> EpochPlan:
        """It depends on its arguments alone, so a resumed run gets the same."""
        plan, rng = self._plan, np.random.default_rng([seed, number])
        order = self._order(rng, number)
        schedule = jax.tree.map(lambda stacked: stacked[:, order], self._in_order)
        for step, time in enumerate(schedule.batches.queries.time[0].tolist()):
            schedule.seed[:, step] = rng.integers(2**31) ^ np.arange(self._devices)
            staleness = int(rng.integers(min(plan.max_staleness, time // 2) + 1))
            if rng.random() < plan.stale_share and staleness:
                for device, size in enumerate(self._sizes[order[step]]):
                    self._make_stale(schedule, (device, step), size, time, time - staleness)
        return schedule

    def _order(self, rng: np.random.Generator, epoch: int) -> Int[np.ndarray, " steps"]:
        if not self._plan.shuffle:
            return np.arange(self.steps)
        if self._plan.latest_last and epoch > 1:
            return np.argsort(rng.normal(np.arange(self.steps), _LOOSENESS * self.steps))
        return rng.permutation(self.steps)

    def _make_stale(self, schedule: EpochPlan, at: tuple[int, int], size: int, time: int, cutoff: int) -> None:
        """End one batch's history early, in place. In some views an earlier past may not fit, and is then not used."""
        stacked = schedule.batches.queries
        stale = self.index.queries(stacked.subject[at][:size], stacked.relation[at][:size], time, cutoff)
        if fits(self.index.needs(stale), self.shapes[np.asarray(schedule.shape_of)[at]].view):
            for rows, values in zip(jax.tree.leaves(stacked), jax.tree.leaves(stale), strict=True):
                rows[at] = pad(values, rows.shape[2]) if np.ndim(values) else values

    def _cut_facts(self, facts: Facts) -> Iterator[_Part]:
        for rows in cut_snapshots(facts[:, TIME], self._model.settings.batch_size):
            yield _Part(facts[rows], distinct_queries(facts[rows])[1])

    def _deal_queries(self, facts: Facts) -> Iterator[_Part]:
        """By their number of edges, so that a snapshot's batches are alike in size and in kind."""
        snapshots = [facts[rows] for rows in cut_snapshots(facts[:, TIME], len(facts))]
        wholes = [batch_of(snapshot, self.index) for snapshot in snapshots]
        edges_read = [self.index.edges_read(whole.queries) for whole in wholes]
        limit = max(self._plan.max_edges, *(edges.max() for edges in edges_read))
        for snapshot, whole, edges in zip(snapshots, wholes, edges_read, strict=True):
            place = np.argsort(np.argsort(-edges, kind="stable"))
            count = int(np.ceil(max(len(edges) / self._model.settings.batch_size, edges.sum() / limit)))
            while np.bincount(place % count, edges).max() > limit:
                count += 1
            turn, part_of = np.divmod(place[np.asarray(whole.row)], count)
            for part in range(count):
                yield _Part(snapshot[part_of == part], turn[part_of == part])

    def _choose_shapes(self, batches: tuple[Batch, ...]) -> tuple[tuple[StepShape, ...], Int[np.ndarray, " batches"]]:
        """All devices take a step in the same shape, so that a model may sum over them inside it."""
        needs = [self.index.needs(batch.queries) for batch in batches]
        of_steps = np.reshape(needs, (self.steps, self._devices, -1)).max(axis=1)
        costs = self._model.view().costs(self.answers)
        sizes, shape_of = choose_shapes(of_steps, costs, self._plan.max_shapes, self._plan.compiling)
        shape_of = np.repeat(shape_of, self._devices)
        facts = np.ones(len(sizes), int)
        np.maximum.at(facts, shape_of, [np.size(batch.row) for batch in batches])
        shapes = (StepShape(needs[0]._make(size), most) for size, most in zip(sizes, facts.tolist(), strict=True))
        return tuple(shapes), shape_of

    def _stack(self, batches: tuple[Batch, ...], shape_of: np.ndarray, counts: np.ndarray) -> EpochPlan:
        """From the shares in order: those of the first step, then those of the second."""
        largest = self.shapes[0].view
        longest = max(shape.facts for shape in self.shapes)
        padded = [
            Batch(self._model.view().resize(queries, largest), *(pad(np.asarray(column), longest) for column in facts))
            for queries, *facts in batches
        ]
        stacked = jax.tree.map(lambda *shares: np.stack(shares), *padded)
        time = stacked.queries.time
        ends_snapshot = time != np.append(time[self._devices :], np.full(self._devices, -1))
        schedule = EpochPlan(stacked, shape_of, counts, np.zeros(len(time), np.int32), ends_snapshot)
        return jax.tree.map(lambda rows: rows.reshape(-1, self._devices, *rows.shape[1:]).swapaxes(0, 1), schedule)


def batch_of(facts: Facts, index: Index, cutoff: int = FOREVER) -> Batch:
    """From oriented or directed facts of one time."""
    (subject, relation), row = distinct_queries(facts)
    queries = index.queries(subject, relation, int(facts[0, TIME]), min(cutoff, int(facts[0, TIME])))
    return Batch(queries, row, facts[:, OBJECT], np.ones(len(facts), np.float32))


def shares_of(facts: Facts, turn: Int[np.ndarray, " facts"], index: Index, devices: int) -> Iterator[tuple[Batch, int]]:
    """Each device's batch, and the number of its facts."""
    for own, count in deal(turn, devices):
        batch = batch_of(facts[own], index)
        yield batch if count else batch._replace(weight=np.full_like(batch.weight, _IDLE_WEIGHT)), count


def distinct_queries(facts: Facts) -> tuple[Int[np.ndarray, "2 queries"], Int[np.ndarray, " facts"]]:
    """Their subjects and relations, and each fact's query."""
    distinct, row = np.unique(facts[:, :OBJECT], axis=0, return_inverse=True)
    return distinct.T, row
