"""Generated graphs of any size, with a few busy entities and many repeats, as event data has."""

import numpy as np

from tkg_jax.data import Calendar, Graph
from tkg_jax.data.graph import Facts

_REPEATS = 2.5
"""How often a triple occurs, on average."""


def generate_facts(facts: int, entities: int, relations: int, times: int) -> Facts:
    """In the order of time, and equally many at each. Low ids are the busy ones."""
    rng = np.random.default_rng(0)
    triples = (rng.random((int(facts / _REPEATS), 3)) ** 3 * [entities, relations, entities]).astype(np.int32)
    return np.column_stack([triples[rng.integers(len(triples), size=facts)], np.arange(facts) * times // facts])


def generate_graph(
    facts: int = 100_000, entities: int = 7_000, relations: int = 230, times: int = 400, held_out: float = 0.1
) -> Graph:
    """Validation and the test each get the share `held_out` of the times, from the end."""
    rows, held = generate_facts(facts, entities, relations, times), max(round(held_out * times), 1)
    splits = np.split(rows, np.searchsorted(rows[:, 3], [times - 2 * held, times - held]))
    names = (tuple(map(str, range(size))) for size in (entities, relations))
    return Graph(*names, *splits, Calendar("2000-01-01", "day"), "generated")
