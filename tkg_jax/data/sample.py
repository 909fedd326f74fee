"""A small generated graph, for the demo and for tests."""

import itertools

import numpy as np

from tkg_jax.data.calendar import Calendar
from tkg_jax.data.graph import Graph, hold_out

_PLACES = "Amber Birch Cedar Dune Elm Fern Granite Heather Iris Juniper Kelp Larch".split()  # noqa: SIM905
_KINDS = "Bay", "Hills", "Island", "Plains", "Valley"
_RELATIONS = "trades with", "visits", "consults", "competes with"


def sample_graph(*, days: int = 100, facts_per_day: int = 80, seed: int = 0) -> Graph:
    """Generate sixty invented regions that deal with each other daily, split in time.

    For each relation a region has a current partner, which changes now and then, and an old ally.
    One event in ten goes to a random region instead.

    Args:
        days: the number of snapshots.
        facts_per_day: how many are drawn for each. Repeats within a day fall together.
        seed: of the draws.
    """
    rng = np.random.default_rng(seed)
    entities = tuple(map(" ".join, itertools.product(_PLACES, _KINDS)))
    size = len(entities)
    # Partners are offsets from the subject, so that no region deals with itself.
    current, ally = rng.integers(1, size, (2, size, len(_RELATIONS)))
    snapshots = []
    for day in range(days):
        current = np.where(rng.random(current.shape) < 0.02, rng.integers(1, size, current.shape), current)
        subject, relation = rng.integers(0, current.shape, (facts_per_day, 2)).T
        options = current[subject, relation], ally[subject, relation], rng.integers(1, size, facts_per_day)
        offset = np.choose(rng.choice(3, facts_per_day, p=[0.7, 0.2, 0.1]), options)
        rows = np.column_stack([subject, relation, (subject + offset) % size, np.full(facts_per_day, day)])
        snapshots.append(np.unique(rows, axis=0))
    train, held = hold_out(np.concatenate(snapshots), 0.2)
    valid, test = hold_out(held, 0.5)
    return Graph(entities, _RELATIONS, train, valid, test, Calendar("2024-01-01", "day"), "sample")
