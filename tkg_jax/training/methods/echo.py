"""Echo's host side: one model for both sides, through inverse relations."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from tkg_jax.data.graph import TIME, Graph, with_inverses
from tkg_jax.data.shapes import pad
from tkg_jax.errors import require
from tkg_jax.evaluation.protocol import Queries, Scorer
from tkg_jax.history.index import FOREVER
from tkg_jax.history.neighbours import (
    Capacity,
    NeighbourIndex,
    NeighbourQueries,
    NeighbourTables,
    Pairs,
    read_neighbours,
    read_roles,
)
from tkg_jax.models.forecasting.echo import Echo, EchoSettings, Logits, World
from tkg_jax.progress import Report
from tkg_jax.steps.echo_epoch import EchoBatches, echo_optimizer, step_bytes, train_steps
from tkg_jax.steps.optimizers import TrainState
from tkg_jax.training import devices
from tkg_jax.training.method import Method

_MIN_SNAPSHOTS = 3
_SCORING_QUERIES = 64

_Output = Callable[[Logits, Pairs], Float[Array, "queries entities"]]


class EchoMethod(Method[EchoSettings]):
    gives_log_probabilities = reads_all_relations = True
    newcomers = "constant"

    def __init__(self, model: str, graph: Graph, settings: EchoSettings) -> None:
        super().__init__(model, graph, settings)
        # No step reads the seed, so runs that differ in it share compiled code.
        self.module = Echo(len(graph.entities), 2 * len(graph.relations), replace(settings, seed=0))

    @classmethod
    def choose_settings(cls, model: str, graph: Graph, changes: Mapping[str, Any]) -> EchoSettings:
        return EchoSettings().updated(**changes)

    def _require_history(self) -> None:
        snapshots = len(np.unique(self.graph.train[:, TIME]))
        require(
            snapshots >= _MIN_SNAPSHOTS,
            f"The training facts of {self.graph.name} lie at {snapshots} distinct times, too short a history: Echo "
            f"needs {_MIN_SNAPSHOTS}. Use a shorter --period or a longer training split, or --model recurrency.",
        )

    def prepare_history(self) -> None:
        """Scoring makes room for the busiest entity, however busy it has become."""
        needed, available = step_bytes(self.module, self._scoring_capacity), devices.memory_bytes()
        require(
            needed < available,
            f"Scoring this history needs about {needed / 1e9:.1f} GB, and the device has {available / 1e9:.1f} GB. "
            f"Use fewer relations, or a larger device.",
        )

    def batch_bytes(self) -> tuple[int, str]:
        self._require_history()
        return step_bytes(self.module, self._training[0].shapes[0]), "Lower --batch-size, or set a lower max_edges."

    def init(self) -> TrainState:
        params = _init(self.module, jax.random.key(self.settings.seed))
        return TrainState(params, jax.jit(echo_optimizer(self.settings, 1).init)(params))

    def train_epoch(self, state: TrainState, epoch: int, report: Report) -> tuple[TrainState, dict[str, float]]:
        batches, tables = self._training
        data = devices.place(batches.epoch(epoch)), tables
        state, total = devices.run_steps(
            train_steps, state, data, batches.steps, report, model=self.module, shapes=batches.shapes
        )
        return state, {"loss": total / batches.facts, "devices": jax.device_count()}

    def scorer(self, params: PyTree) -> Scorer:
        return self._reader(params, Logits.log_probabilities)

    def copy_shares(self, params: PyTree) -> Scorer:
        return self._reader(params, Logits.copy_shares)

    def entity_vectors(self, params: PyTree, time: int | None) -> Float[Array, "entities features"]:
        horizon = self.graph.num_times if time is None else min(time + 1, self.graph.num_times)
        return _world(params, self._history[1], horizon, self.module).vectors

    def relation_vectors(self, params: PyTree) -> Float[Array, "rows features"]:
        return params["params"]["ask"]["relation"]["rows"]

    def _reader(self, params: PyTree, output: _Output) -> Scorer:
        (index, tables), capacity = self._history, self._scoring_capacity
        world_at = lru_cache(maxsize=1)(lambda horizon: _world(params, tables, horizon, self.module))

        def score(queries: Queries) -> Float[Array, "queries entities"]:
            relation = queries.directed(len(self.graph.relations))
            horizon = min(queries.horizon, queries.time)
            distinct, row = np.unique(np.column_stack([queries.subject, relation]), axis=0, return_inverse=True)
            located = index.queries(distinct[:, 0], distinct[:, 1], queries.time, horizon)
            scores = jnp.zeros((len(row), len(self.graph.entities)))
            for first, part in _parts(located, capacity):
                part_scores = _scores(params, world_at(horizon), tables, part, self.module, capacity, output)
                scores = _fill(scores, part_scores, row - first)
            return scores

        return score

    @cached_property
    def _training(self) -> tuple[EchoBatches, NeighbourTables]:
        facts = with_inverses(self.graph.train, len(self.graph.relations))
        index = NeighbourIndex(facts, self.graph.entities)
        batches = EchoBatches(facts, index, len(self.graph.entities), self.settings, jax.device_count())
        return batches, devices.replicate(index.tables)

    @cached_property
    def _history(self) -> tuple[NeighbourIndex, NeighbourTables]:
        index = NeighbourIndex(with_inverses(self.graph.facts, len(self.graph.relations)), self.graph.entities)
        return index, jax.device_put(index.tables)

    @cached_property
    def _everyone(self) -> NeighbourQueries:
        entities = np.arange(len(self.graph.entities))
        return self._history[0].queries(entities, entities, FOREVER, FOREVER)

    @cached_property
    def _scoring_capacity(self) -> Capacity:
        """One shape for all scoring: room for typical queries, and for the busiest entity alone."""
        typical = self.graph.valid[:, [0, 2]].ravel()
        edges, pairs = (
            int(
                np.clip(
                    _SCORING_QUERIES * count[typical].mean(), count.max(), max(count.max(), self.settings.max_edges)
                )
            )
            for count in map(np.asarray, (self._everyone.edges.length, self._everyone.pairs.length))
        )
        return Capacity(_SCORING_QUERIES, edges, pairs)


def _parts(queries: NeighbourQueries, capacity: Capacity) -> Iterator[tuple[int, NeighbourQueries]]:
    """Consecutive queries, as many at a time as fit, padded; each part with the position of its first."""
    sizes = np.column_stack([np.ones_like(queries.subject), queries.edges.length, queries.pairs.length])
    first = 0
    while first < len(sizes):
        stop = first + int((sizes[first:].cumsum(axis=0) <= capacity).all(axis=1).sum())
        rows = slice(first, stop)
        yield (first, jax.tree.map(lambda x, rows=rows: pad(x[rows], capacity.queries) if x.ndim else x, queries))
        first = stop


@partial(jax.jit, static_argnames="model")
def _init(model: Echo, key: Array) -> PyTree:
    index, zero = NeighbourIndex(np.zeros((1, 4), np.int32), [""] * model.entities), np.zeros(1, np.int32)
    queries = index.queries(zero, zero, 1, 1)
    return model.init(
        key, read_roles(index.tables, 1), queries, *read_neighbours(index.tables, queries, Capacity(1, 1, 1))
    )


@partial(jax.jit, static_argnames="model")
def _world(params: PyTree, tables: NeighbourTables, horizon: int, model: Echo) -> World:
    with jax.default_matmul_precision("highest"):
        return model.bind(params).world(read_roles(tables, horizon))


@partial(jax.jit, static_argnames=("model", "capacity", "output"))
def _scores(
    params: PyTree,
    world: World,
    tables: NeighbourTables,
    queries: NeighbourQueries,
    model: Echo,
    capacity: Capacity,
    output: _Output,
) -> Float[Array, "queries entities"]:
    edges, pairs = read_neighbours(tables, queries, capacity)
    with jax.default_matmul_precision("highest"):
        return output(model.bind(params).logits(world, queries, edges, pairs), pairs)


@partial(jax.jit, donate_argnames="scores")
def _fill(
    scores: Float[Array, "queries entities"], part: Float[Array, "part entities"], row: Int[np.ndarray, " queries"]
) -> Float[Array, "queries entities"]:
    """Rows of later parts get padding here, which their own part then overwrites."""
    return jnp.where((row >= 0)[:, None], part[row.clip(0, len(part) - 1)], scores)
