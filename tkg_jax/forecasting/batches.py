"""Snapshots cut into batches of bounded memory, and padded to a few shapes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from tkg_jax.data.graph import OBJECT, TIME, Facts
from tkg_jax.data.index import FOREVER
from tkg_jax.data.shapes import cut_snapshots, deal, pad
from tkg_jax.forecasting.forecaster import Batch, Forecaster
from tkg_jax.forecasting.history.view import Asked, Index, fits
from tkg_jax.forecasting.step import EpochPlan, StepShape, resize_batch

_IDLE_WEIGHT = 1e-12
"""The weight of the filler facts on a device without a query. It is above 0 to avoid 0/0."""


class _Part(NamedTuple):
    """The facts of one step."""

    facts: Facts
    turn: Int[np.ndarray, " facts"]
    """The position of each fact's query in the order in which queries are dealt to the devices."""


class Batches:
    """The steps of an epoch over oriented or directed facts. Each device gets a share of each step's queries."""

    shapes: tuple[StepShape, ...]
    """The sizes that steps are padded to."""
    _in_order: EpochPlan

    def __init__(
        self, facts: Facts, model: Forecaster, index: Index, devices: int = 1, online: bool = False, padded: bool = True
    ) -> None:
        """Cut the facts into batches. Unless `padded` is set, they stay unpadded until `pad_alike` is called.

        With `online`, the facts come after training. All then have a history, and they are taken in time order.
        """
        self._model, self.index, self._devices = model, index, devices
        self._batching, self._is_sequential = model.batching(), model.carries_state() or online
        self.answers = self._batching.answers or model.answers
        if self._batching.skip_first and not online:
            facts = facts[facts[:, TIME] > facts[:, TIME].min()]
        parts = self._cut_facts(facts) if self._batching.cut == "facts" else self._deal_queries(facts)
        shares = [share for part in parts for share in shares_of(*part, index, devices)]
        self._unpadded, self._counts = zip(*shares, strict=True)
        self.facts, self.steps = len(facts), len(shares) // devices
        self._sizes = np.array([len(batch.queries.subject) for batch in self._unpadded]).reshape(self.steps, devices)
        if padded:
            self.pad_alike([self])

    @staticmethod
    def pad_alike(group: Sequence["Batches"]) -> None:
        """Pad the batches of equal models to the same few shapes, so that one compiled loop serves them all.

        All devices take a step in the same shape, so a model may sum over them inside it.
        """
        first, shares = group[0], [(own.index, batch) for own in group for batch in own._unpadded]
        needs = [index.needs(batch.queries) for index, batch in shares]
        of_steps = np.reshape(needs, (-1, first._devices, len(needs[0]))).max(axis=1)
        costs, batching = first._model.view().costs(first.answers), first._batching
        sizes, shape_of = batching.choose_shapes(of_steps, costs, len(group) * batching.max_shapes, batching.compiling)
        shape_of, facts = np.repeat(shape_of, first._devices), np.ones(len(sizes), int)
        np.maximum.at(facts, shape_of, [np.size(batch.row) for _, batch in shares])
        shapes = tuple(StepShape(needs[0]._make(size), most) for size, most in zip(sizes, facts.tolist(), strict=True))
        ends = np.cumsum([len(own._unpadded) for own in group])
        for own, own_shape_of in zip(group, np.split(shape_of, ends[:-1]), strict=True):
            own.shapes = shapes
            own._in_order, own._unpadded = own._stack(own_shape_of), ()

    @property
    def largest(self) -> StepShape:
        """The least shape that holds all the others."""
        return jax.tree.map(lambda *sizes: max(sizes), *self.shapes)

    def epoch(self, seed: int, number: int) -> EpochPlan:
        """Draw the plan of an epoch. It depends on the arguments alone, so a resumed run gets the same."""
        rng, shuffles = np.random.default_rng([seed, number]), self._batching.shuffle and not self._is_sequential
        order = self._batching.order(self.steps, number, rng) if shuffles else np.arange(self.steps)
        plan = jax.tree.map(lambda stacked: stacked[:, order], self._in_order)
        for step, time in enumerate(plan.batches.queries.time[0].tolist()):
            plan.seed[:, step] = rng.integers(2**31) ^ np.arange(self._devices)
            cutoff = self._batching.cutoff(time, rng)
            if cutoff < time and not self._is_sequential:
                for device, size in enumerate(self._sizes[order[step]]):
                    self._end_history(plan, (device, step), size, time, cutoff)
        return plan

    def _end_history(self, plan: EpochPlan, at: tuple[int, int], size: int, time: int, cutoff: int) -> None:
        """End one batch's history at the cutoff, in place, unless that earlier past does not fit the batch's shape."""
        stacked = plan.batches.queries
        earlier = self.index.queries(stacked.subject[at][:size], stacked.relation[at][:size], time, cutoff)
        if fits(self.index.needs(earlier), self.shapes[np.asarray(plan.shape_of)[at]].view):
            for rows, values in zip(jax.tree.leaves(stacked), jax.tree.leaves(earlier), strict=True):
                rows[at] = pad(values, rows.shape[2]) if np.ndim(values) else values

    def _cut_facts(self, facts: Facts) -> Iterator[_Part]:
        for rows in cut_snapshots(facts[:, TIME], self._model.settings.batch_size):
            yield _Part(facts[rows], distinct_queries(facts[rows])[1])

    def _deal_queries(self, facts: Facts) -> Iterator[_Part]:
        snapshots = [facts[rows] for rows in cut_snapshots(facts[:, TIME], len(facts))]
        queries, rows = zip(*map(distinct_queries, snapshots), strict=True)
        times = np.unique(facts[:, TIME]).tolist()
        asked = [Asked(subject, relation, time, time) for (subject, relation), time in zip(queries, times, strict=True)]
        divided = self._batching.divide(asked, self.index, self._model.settings.batch_size)
        for snapshot, row, (steps, position) in zip(snapshots, rows, divided, strict=True):
            turn, step_of = np.divmod(position[row], steps)
            for step in range(steps):
                yield _Part(snapshot[step_of == step], turn[step_of == step])

    def _stack(self, shape_of: Int[np.ndarray, " shares"]) -> EpochPlan:
        """Pad and stack the devices' shares, which are listed step by step."""
        largest, view = self.largest, self._model.view()
        padded = [resize_batch(batch, largest, view) for batch in self._unpadded]
        stacked = jax.tree.map(lambda *shares: np.stack(shares), *padded)
        time = stacked.queries.time
        ends_snapshot = time != np.append(time[self._devices :], np.full(self._devices, -1))
        counts, seeds = np.array(self._counts, np.float32), np.zeros(len(time), np.int32)
        plan = EpochPlan(stacked, shape_of, counts, seeds, ends_snapshot)
        return jax.tree.map(lambda rows: rows.reshape(-1, self._devices, *rows.shape[1:]).swapaxes(0, 1), plan)


def batch_of(facts: Facts, index: Index, cutoff: int = FOREVER) -> Batch:
    """Make an unpadded batch of oriented or directed facts that share their time."""
    (subject, relation), row = distinct_queries(facts)
    queries = index.queries(subject, relation, int(facts[0, TIME]), min(cutoff, int(facts[0, TIME])))
    return Batch(queries, row, facts[:, OBJECT], np.ones(len(facts), np.float32))


def shares_of(facts: Facts, turn: Int[np.ndarray, " facts"], index: Index, devices: int) -> Iterator[tuple[Batch, int]]:
    """Yield each device's batch, and the number of its facts."""
    for own, count in deal(turn, devices):
        batch = batch_of(facts[own], index)
        yield batch if count else batch._replace(weight=np.full_like(batch.weight, _IDLE_WEIGHT)), count


def distinct_queries(facts: Facts) -> tuple[Int[np.ndarray, "2 queries"], Int[np.ndarray, " facts"]]:
    """Return the subjects and relations of the distinct queries, and each fact's position among them."""
    distinct, row = np.unique(facts[:, :OBJECT], axis=0, return_inverse=True)
    return distinct.T, row
