"""How the facts of an epoch become steps."""

import jax
import numpy as np
import pytest

from tests.helpers import random_facts
from tkg_jax.data import with_inverses
from tkg_jax.forecasting.batches import Batches
from tkg_jax.history import NeighbourIndex
from tkg_jax.models import Echo, EchoSettings

N, R = 9, 3
NAMES = [""] * N
FACTS = np.unique(with_inverses(random_facts(0, 150), R), axis=0)


def test_later_epochs_end_on_late_snapshots():
    facts = with_inverses(random_facts(0, 900, times=100), R)
    batches = Batches(facts, Echo(N, 2 * R, EchoSettings(stale_share=0)), NeighbourIndex(facts, NAMES))
    first, second = (batches.epoch(0, number).batches.queries.time[0] for number in (1, 2))
    assert sorted(first) == sorted(second) != second.tolist()
    assert first[-20:].mean() < 70 < second[-20:].mean()


@pytest.mark.parametrize("seed", range(3))
def test_batches_respect_their_limits_and_hold_every_fact_once(seed):
    facts = with_inverses(random_facts(seed, 600, entities=12), R)
    settings = EchoSettings(batch_size=16, max_edges=200, stale_share=0.5, seed=seed)
    batches = Batches(facts, Echo(12, 2 * R, settings), NeighbourIndex(facts, [""] * 12))
    (queries, row, answer, weight), shape_of, *_ = jax.tree.map(lambda leaf: leaf[0], batches.epoch(seed, 1))
    capacities = np.array([shape.view for shape in batches.shapes])
    assert (capacities[:, :2] <= [16, 200]).all()
    assert (queries.edges.length.sum(axis=1) <= capacities[shape_of, 1]).all()
    assert (queries.cutoff <= queries.time).all()
    assert (queries.cutoff < queries.time).any()
    step, slot = np.nonzero(weight)
    found = [values[step, row[step, slot]] for values in (queries.subject, queries.relation)]
    found = np.column_stack([*found, answer[step, slot], queries.time[step]])
    assert sorted(found.tolist()) == sorted(facts[facts[:, 3] > 0].tolist())


def test_a_query_with_more_than_max_edges_gets_a_step_with_room_for_it():
    index = NeighbourIndex(FACTS, NAMES)
    batches = Batches(FACTS, Echo(N, 2 * R, EchoSettings(max_edges=1, stale_share=0)), index)
    schedule = batches.epoch(0, 1)
    edges = schedule.batches.queries.edges.length
    assert edges.sum(axis=2).max() == edges.max() <= batches.shapes[0].view.edges
    assert schedule.facts.sum() == (FACTS[:, 3] > 0).sum()


def test_each_device_has_its_own_dropout_key():
    seeds = Batches(FACTS, Echo(N, 2 * R), NeighbourIndex(FACTS, NAMES), devices=3).epoch(0, 1).seed
    assert len(np.unique(seeds)) == seeds.size == 3 * 11
