"""Each of Echo's features against a brute-force version."""

import jax
import numpy as np
import pytest

from tests.helpers import random_facts
from tkg_jax.forecasting.echo.index import FEW_ROLES, OTHER_RELATIONS, Capacity, NeighbourIndex
from tkg_jax.forecasting.echo.neighbours import Neighbours
from tkg_jax.forecasting.echo.network import edge_features

SCALES = np.array([0.5, 2, 7, 30, 120, 10_000])
read = jax.jit(Neighbours().read, static_argnums=2)


def decayed(times, cutoff):
    return np.exp(-(cutoff - np.array(times, float)[:, None] - 1) / SCALES).sum(axis=0)


@pytest.fixture(params=[(0, 12), (1, 7), (2, 1), (3, 0)], ids=str)
def setting(request):
    seed, cutoff = request.param
    facts = random_facts(seed, 300, entities=6, relations=4)
    return NeighbourIndex(facts, [""] * 9), np.unique(facts[facts[:, 3] < cutoff], axis=0), cutoff


def test_roles(setting):
    index, past, cutoff = setting
    roles = jax.device_get(jax.jit(Neighbours().read_shared)(index.tables, cutoff))
    assert {*zip(roles.relation[roles.seen], roles.entity[roles.seen], strict=True)} == {*map(tuple, past[:, 1:3])}
    for relation, entity, counts in zip(*roles[:3], strict=True):
        times = past[(past[:, 1] == relation) & (past[:, 2] == entity), 3]
        np.testing.assert_allclose(counts, decayed(times, cutoff), rtol=1e-5)


def test_edges_and_pairs(setting):
    index, past, cutoff = setting
    subjects, relations = np.array([3, 8, 0, 3]), np.array([1, 0, 2, 3])
    queries, capacity = index.queries(subjects, relations, 12, cutoff), Capacity(4, 80, 24)
    *_, edges, pairs = jax.device_get(read(index.padded_tables()._replace(paths=None), queries, capacity))
    features = np.array(jax.jit(edge_features, static_argnums=2)(edges, relations, 4))

    expected_edges, expected_pairs = {}, {}
    for query, (subject, asked) in enumerate(zip(subjects, relations, strict=True)):
        own = past[past[:, 0] == subject]
        for relation, partner in np.unique(own[:, 1:3], axis=0):
            times = own[(own[:, 1] == relation) & (own[:, 2] == partner), 3]
            age, gap = cutoff - times[-1], times[-1] - times[-2] if len(times) > 1 else 0
            same, inverse = relation == asked, abs(relation - asked) == 2
            expected_edges[query, relation, partner] = [
                *np.log1p(decayed(times, cutoff)),
                *(np.log(age) / 3, 1 / age, np.log(cutoff - times[0]) / 3, np.log1p(gap) / 3),
                *(same, same / age, inverse, inverse / age),
            ]
            met = own[own[:, 2] == partner]
            expected_pairs[query, partner] = [
                *decayed(met[:, 3], cutoff),
                *decayed(met[met[:, 1] == asked, 3], cutoff),
            ]

    real = np.flatnonzero(edges.pair < capacity.pairs)
    found_edges = {(edges.query[i], edges.relation[i], pairs.entity[edges.pair[i]]): features[i] for i in real}
    found_pairs = {(pairs.query[i], pairs.entity[i]): pairs.counts[i] for i in np.flatnonzero(pairs.valid)}
    assert (len(real), pairs.valid.sum()) == (len(expected_edges), len(expected_pairs))
    assert (pairs.query[edges.pair[real]] == edges.query[real]).all()
    assert np.isfinite(features).all()
    assert not pairs.counts[~pairs.valid].any()
    for found, expected in (found_edges, expected_edges), (found_pairs, expected_pairs):
        for key, values in expected.items():
            np.testing.assert_allclose(found[key], values, rtol=1e-5, atol=1e-7)


def edges_before(facts, limit, cutoff):
    """Of subjects 0 to 5, each as a set of (relation, partner)."""
    index = NeighbourIndex(facts, [""] * 40, edges_per_entity=limit, paths=False)
    queries = index.queries(np.arange(6), np.zeros(6, int), cutoff, cutoff)
    *_, edges, pairs = jax.device_get(read(index.tables, queries, Capacity(6, 200, 200)))
    found = [set() for _ in range(6)]
    for i in np.flatnonzero(edges.pair < 200):
        relation, partner = edges.relation[i], pairs.entity[edges.pair[i]]
        times = facts[(facts[:, :3] == (edges.query[i], relation, partner)).all(axis=1), 3]
        np.testing.assert_allclose(edges.past.counts[i], decayed(times[times < cutoff], cutoff), rtol=1e-5)
        found[edges.query[i]].add((relation, partner))
    assert sum(map(len, found)) == queries.edges.length.sum(), "no edge is listed twice"
    return found


@pytest.mark.parametrize(("seed", "limit"), [(0, 8), (1, 1), (2, 16)])
def test_a_hub_keeps_its_strongest_edges_with_their_whole_counts(seed, limit):
    facts = np.unique(random_facts(seed, 400, entities=6, relations=4, times=30), axis=0)
    kept = [set() for _ in range(6)]
    for time in range(30):
        for subject in range(6):
            own = facts[(facts[:, 0] == subject) & (facts[:, 3] <= time)]
            kept[subject] |= {*map(tuple, own[own[:, 3] == time, 1:3])}
            if len(kept[subject]) > limit:
                times = {edge: own[(own[:, 1:3] == edge).all(axis=1), 3] for edge in kept[subject]}
                rank = {edge: (-np.log1p(decayed(at, time + 1)).sum(), at.min(), edge) for edge, at in times.items()}
                kept[subject] = set(sorted(rank, key=rank.get)[: max(limit * 3 // 4, 1)])
        if time % 7 == 1:
            assert edges_before(facts, limit, time + 1) == kept


def test_one_snapshot_cannot_take_a_hub_past_its_limit():
    facts = np.array([(0, 0, partner, 0) for partner in range(40)])
    assert len(edges_before(facts, 8, 1)[0]) == 6


def test_few_roles_keep_the_first_ones_and_all_the_activity():
    facts = np.unique(random_facts(0, 300, entities=4, relations=12), axis=0)
    tables, ids = NeighbourIndex(facts, [""] * 6, few_roles=True).tables, np.array([3, 5, 0])
    roles = jax.device_get(jax.jit(lambda: Neighbours(few_roles=True).read_shared(tables, 9).of_some(ids))())
    for place, entity in enumerate(ids):
        own, read = facts[(facts[:, 2] == entity) & (facts[:, 3] < 9)], (roles.entity == place) & roles.seen
        first = list(dict.fromkeys(own[np.lexsort(own.T[[1, 0, 3]]), 1]))
        assert roles.relation[read].tolist() == first[: FEW_ROLES - 1] + [OTHER_RELATIONS] * (len(first) >= FEW_ROLES)
        np.testing.assert_allclose(roles.counts[roles.entity == place].sum(axis=0), decayed(own[:, 3], 9), rtol=1e-5)
    assert OTHER_RELATIONS in roles.relation[roles.seen]
