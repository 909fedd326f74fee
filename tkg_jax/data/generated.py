"""Generated graphs of any size, with a few busy entities and many repeats, as event data has."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from tkg_jax._util.errors import require, require_choice
from tkg_jax.data.calendar import Calendar
from tkg_jax.data.graph import MAX_FACTS, MAX_IDS, TIME, Facts, Graph

_REPEATS = 2.5
"""How often a triple occurs, on average."""
_RANGES = {"facts": (3, MAX_FACTS), "entities": (2, MAX_IDS), "relations": (1, MAX_IDS), "times": (3, 1_000_000)}
"""Each split needs a time of its own, and the days must end before the year 9999."""


def generate_facts(facts: int, entities: int, relations: int, times: int) -> Facts:
    """Draw facts in the order of time, equally many at each. Low ids are the busy ones."""
    rng = np.random.default_rng(0)
    triples = (rng.random((int(facts / _REPEATS), 3)) ** 3 * [entities, relations, entities]).astype(np.int32)
    return np.column_stack([triples[rng.integers(len(triples), size=facts)], np.arange(facts) * times // facts])


def generate_graph(
    facts: int = 100_000, entities: int = 7_000, relations: int = 230, times: int = 400, held_out: float = 0.1
) -> Graph:
    """Draw a graph of daily facts. Validation and the test each get the share `held_out` of the days, from the end."""
    require(facts >= times, f"{facts:,} facts cannot fill {times:,} times. Raise --facts, or lower --times.")
    rows, held = generate_facts(facts, entities, relations, times), max(round(held_out * times), 1)
    train, valid, test = np.split(rows, np.searchsorted(rows[:, TIME], [times - 2 * held, times - held]))
    entity_names, relation_names = (tuple(map(str, range(size))) for size in (entities, relations))
    return Graph(entity_names, relation_names, train, valid, test, Calendar("2000-01-01", "day"), "generated")


def graph_of_sizes(sizes: Mapping[str, Any]) -> Graph:
    """Generate a graph of the sizes that a user has given, after checking them."""
    for name, size in sizes.items():
        require_choice("size", name, _RANGES)
        least, most = _RANGES[name]
        is_valid = isinstance(size, Integral) and least <= int(size) <= most
        require(is_valid, f"--{name} is {size!r}. Give a whole number from {least} to {most:,}.")
    return generate_graph(**sizes)
