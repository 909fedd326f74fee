"""Tally's evidence for a loop of your own: batches to train on, and the evidence for any queries."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from tkg_jax._util.errors import require
from tkg_jax.data.graph import Graph
from tkg_jax.evaluation.protocol import Queries
from tkg_jax.tally.columns import CANDIDATES, TallyBatch
from tkg_jax.tally.threads import in_threads
from tkg_jax.tally.trainer import counter_of


class TallyEvidence(NamedTuple):
    values: Float[np.ndarray, "queries 1+candidates columns"]
    """What `tally_step` takes. A query's first row holds the totals, and each further row a candidate's columns."""
    candidates: Int[np.ndarray, "queries candidates"]
    """The candidates' ids, and -1 as padding."""
    columns: tuple[str, ...]
    """The columns' names."""


_latest_counter = lru_cache(maxsize=1)(counter_of)


def tally_evidence(
    graph: Graph, queries: Queries, *, completes: bool = False, candidates: int = CANDIDATES, **settings: Any
) -> TallyEvidence:
    """Count the evidence for any queries. The index and rules of the latest graph are kept for the next call.

    Args:
        graph: the data.
        queries: for objects or for subjects. A forecast reads the facts before their `horizon`.
        completes: count the evidence for completion, and not for forecasting.
        candidates: the length of each query's list.
        **settings: changes to Tally's settings, such as `columns`; or all of a run's, as `**vars(run.settings)`.

    Returns:
        The evidence as `values`, the `candidates` by id, and the names of the `columns`.
    """
    require(candidates > 0, f"A list needs at least 1 candidate, not {candidates}.")
    counter = _latest_counter(graph, completes, **settings)
    values, listed, _ = counter.count(counter.ask(queries), candidates)
    return TallyEvidence(values, listed, counter.columns)


def tally_batches(
    graph: Graph, *, completes: bool = False, batch_size: int = 256, seed: int = 0, **settings: Any
) -> Iterator[TallyBatch]:
    """Count batches of randomly drawn training queries without end, as `tally_step` takes them. All have one shape.

    Args:
        graph: the data.
        completes: count the evidence for completion, and not for forecasting.
        batch_size: queries in a batch.
        seed: the seed of the draws.
        **settings: changes to Tally's settings, such as `columns`.

    Returns:
        An iterator over the evidence and the labels.
    """
    counter = counter_of(graph, completes, **settings)
    return in_threads(lambda step: counter.training_batch(np.random.default_rng([seed, step]), batch_size), count())
