"""How Echo's snapshots become steps: within a limit on edges, the latest last, and some with a shortened history."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Int

from tkg_jax.forecasting.echo.index import NeighbourQueries
from tkg_jax.forecasting.forecaster import Batching
from tkg_jax.forecasting.history.view import Asked, Index, Located

_ORDER_NOISE = 0.15
"""The standard deviation of a step's position around its place in time, as a share of the epoch."""


@dataclass(frozen=True, kw_only=True)
class EchoBatching(Batching):
    """The three fields are Echo's settings of the same names."""

    max_edges: int
    stale_share: float
    max_staleness: int

    def divide(
        self, snapshots: Sequence[Asked], index: Index, batch_size: int
    ) -> Iterator[tuple[int, Int[np.ndarray, " queries"]]]:
        """Deal the queries by their number of edges, so that a snapshot's steps are alike in size and in kind."""
        edges_read = [_edges_per_query(index.queries(*asked)) for asked in snapshots]  # type: ignore[arg-type]
        limit = max(self.max_edges, *(edges.max() for edges in edges_read))
        for edges in edges_read:
            position = np.argsort(np.argsort(-edges, kind="stable"))
            steps = int(np.ceil(max(len(edges) / batch_size, edges.sum() / limit)))
            while np.bincount(position % steps, edges).max() > limit:
                steps += 1
            yield steps, position

    def order(self, steps: int, epoch: int, rng: np.random.Generator) -> Int[np.ndarray, " steps"]:
        """Shuffle later epochs only loosely, so that training ends on the times nearest to the future."""
        if epoch == 1:
            return super().order(steps, epoch, rng)
        return np.argsort(rng.normal(np.arange(steps), _ORDER_NOISE * steps))

    def cutoff(self, time: int, rng: np.random.Generator) -> int:
        """End some steps' history early, as it does in multi-step forecasts."""
        staleness = int(rng.integers(min(self.max_staleness, time // 2) + 1))
        return time - staleness if rng.random() < self.stale_share else time


def _edges_per_query(located: Located) -> Int[np.ndarray, " queries"]:
    """Count the edges that each query reads. A subclass of Echo may read them as one of several views."""
    parts = jax.tree.leaves(located, is_leaf=lambda part: isinstance(part, NeighbourQueries))
    edges = (np.asarray(part.edges.length) for part in parts if isinstance(part, NeighbourQueries))
    return sum(edges, np.zeros(len(located.subject), int))
