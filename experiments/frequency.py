"""Ranking by frequency in training: the baseline that any learned model must beat."""

import numpy as np

from tkg_jax.data import Graph, orient
from tkg_jax.data.graph import ENTITY_SIDES, OBJECT, RELATION
from tkg_jax.evaluation import Evaluator, Protocol, Queries


def by_frequency(graph: Graph, *, per_relation: bool = False) -> dict[str, float]:
    """Every query ranks the entities by how often they are the answer on its side: to any relation, or to its own."""
    counts = {side: np.zeros((len(graph.relations), len(graph.entities)), np.float32) for side in ENTITY_SIDES}
    for side, table in counts.items():
        facts = orient(graph.train, side)
        np.add.at(table, (facts[:, RELATION], facts[:, OBJECT]), 1)
        if not per_relation:
            table[:] = table.sum(axis=0)

    def scorer(queries: Queries) -> np.ndarray:
        return counts[queries.side][queries.relation]

    return Evaluator(graph, Protocol(history=None))(scorer).metrics
