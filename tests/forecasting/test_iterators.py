"""The batches that a loop of the user's own gets."""

import jax
import numpy as np
import pytest

from tests.helpers import random_facts
from tkg_jax.data import with_inverses
from tkg_jax.models import CyGNet, CyGNetSettings, Echo, EchoSettings
from tkg_jax.steps import SnapshotBatch, forecast_batches, snapshot_batches, snapshot_step

N, R, TIMES = 9, 3, 24
FACTS = np.unique(with_inverses(random_facts(0, 400, times=TIMES), R), axis=0)


def shapes_of(inputs):
    return tuple(np.shape(leaf) for leaf in jax.tree.leaves(inputs))


def test_snapshot_batches_give_each_snapshots_loss_in_a_few_shapes():
    epoch = list(snapshot_batches(FACTS, N))
    assert len(epoch) == TIMES
    by_hand = SnapshotBatch.from_facts(FACTS[:1])
    assert {(type(batch), type(batch.queries)) for batch, _ in epoch} == {(SnapshotBatch, type(by_hand.queries))}
    assert len({shapes_of(inputs) for inputs in epoch}) <= 6 < len(set(np.bincount(FACTS[:, 3])))

    settings = CyGNetSettings(dim=4)
    params = CyGNet((N, 2 * R, N), settings).init(jax.random.key(0), epoch[0][0].queries, epoch[0][1])
    for time in 0, 11, TIMES - 1:
        now, past = FACTS[FACTS[:, 3] == time], set(map(tuple, FACTS[FACTS[:, 3] < time, :3]))
        history = np.array([[(s, r, o) in past for o in range(N)] for s, r, _, _ in now])
        by_hand = snapshot_step(params, SnapshotBatch.from_facts(now), history, settings=settings).loss
        assert snapshot_step(params, *epoch[time], settings=settings).loss == pytest.approx(float(by_hand), rel=1e-5)


def test_forecast_batches_hold_every_fact_once_in_another_order_each_epoch():
    model = Echo(N, 2 * R, EchoSettings(stale_share=0))
    index = model.view().index(FACTS, [""] * N)
    first, second = (list(forecast_batches(model, index, FACTS, epoch=epoch)) for epoch in (1, 2))
    held = [
        (queries.subject[row], queries.relation[row], answer, queries.time)
        for (queries, *columns), _ in first
        for row, answer, weight in zip(*columns, strict=True)
        if weight
    ]
    assert sorted(held) == sorted(map(tuple, FACTS[FACTS[:, 3] > 0]))
    assert [batch.queries.time for batch, _ in first] != [batch.queries.time for batch, _ in second]
    assert len({(shapes_of(batch), shape) for batch, shape in first + second}) <= 6
