"""Average precision as DyGLib measures it: each fact against one random object, in batches of 200."""

import numpy as np
from jaxtyping import Float, Int

from tkg_jax.data.graph import OBJECT, SUBJECT, Graph

BATCH = 200
_SEEDS = {"valid": 0, "test": 2}


def object_pairs(graph: Graph, split: str) -> Int[np.ndarray, "facts 2"]:
    """Return each fact's object, and a random one of the graph's objects, which may be true too.

    The draws are DyGLib's own, so on its files the pairs are those of the published scores.
    """
    facts, rng = graph.split(split), np.random.RandomState(_SEEDS[split])
    subjects, objects = (np.unique(graph.facts[:, end]) for end in (SUBJECT, OBJECT))
    drawn = []
    for batch in _batches(facts):
        rng.randint(len(subjects), size=len(batch))  # DyGLib draws these, and does not use them.
        drawn.append(rng.randint(len(objects), size=len(batch)))
    return np.column_stack([facts[:, OBJECT], objects[np.concatenate(drawn)]])


def average_precision(scores: Float[np.ndarray, "facts 2"]) -> float:
    """Return the mean over the batches of the precision at each fact's score, given the scores of `object_pairs`."""
    means = []
    for batch in _batches(scores):
        true, false = (batch.T[:, None] >= batch[:, 0, None]).sum(axis=2)
        means.append(np.mean(true / (true + false)))
    return float(np.mean(means))


def _batches(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(BATCH, len(rows), BATCH))
