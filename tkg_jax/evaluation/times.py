"""Ranking the time of a fact, among all times."""

from collections.abc import Callable

import numpy as np
import scipy  # Its parts are slow to import, and load on first use.
from jaxtyping import ArrayLike, Float, Int

from tkg_jax._util.errors import require
from tkg_jax.data.graph import TIME, Graph
from tkg_jax.data.shapes import pad
from tkg_jax.evaluation.protocol import Protocol
from tkg_jax.evaluation.ranks import rank_answers

TimeScorer = Callable[[Int[np.ndarray, "facts 3"]], Float[ArrayLike, "facts times"]]
"""Scores each triple at each of the graph's times."""

_MOST_FACTS, _MOST_SCORES = 256, 2_000_000


def time_batch_size(facts: int, times: int) -> int:
    """Return how many of the facts to score at once. Among very many times it is few, which bounds the memory."""
    return max(min(facts, _MOST_FACTS, _MOST_SCORES // times), 1)


def rank_times(graph: Graph, protocol: Protocol, scorer: TimeScorer) -> Float[np.ndarray, " facts"]:
    """Rank each fact's time. Unless the filter is raw, the other times at which its triple holds do not compete."""
    require(
        graph.calendar.is_ordered,
        f"The times of {graph.name} are intervals, and only points in time can be ranked. Leave --times out.",
    )
    facts = graph.split(protocol.split)
    known = np.vstack([facts, graph.facts])
    _, triple = np.unique(known[:, :TIME], axis=0, return_inverse=True)
    holds = scipy.sparse.csr_array((np.full(len(known), protocol.filter != "raw"), (triple, known[:, TIME])))

    ranks, size = [], time_batch_size(len(facts), graph.num_times)
    for first in range(0, len(facts), size):
        rows = pad(np.arange(first, min(first + size, len(facts))), size)
        ranks.append(rank_answers(scorer(facts[rows, :TIME]), facts[rows, TIME], holds[triple[rows]].toarray()))
    all_ranks = np.concatenate(ranks)[: len(facts)]
    require(np.isfinite(all_ranks).all(), "The model gave NaN or infinite scores to times. Lower its learning rate.")
    return all_ranks
