"""An epoch of Echo: snapshots cut into batches of bounded memory, and the compiled loop over them."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PyTree

from tkg_jax.data.graph import OBJECT, TIME, Facts
from tkg_jax.data.shapes import COMPILING_A_STEP, choose_shapes, cut_snapshots, deal
from tkg_jax.errors import require
from tkg_jax.history.neighbours import Capacity, NeighbourIndex, NeighbourQueries, NeighbourTables
from tkg_jax.models.forecasting.echo import Echo, EchoSettings
from tkg_jax.steps.echo import EchoBatch, echo_step
from tkg_jax.steps.optimizers import TrainState
from tkg_jax.steps.shaped import Schedule, shaped_steps

MAX_SHAPES = 4
_EDGE_COST, _PAIR_COST = 40, 100
"""In units of one generation logit."""
_COMPILING = 5 * COMPILING_A_STEP
_WARM_UP = 50


class EchoBatches:
    """The batches of directed training facts. The first snapshot has no history, and so teaches nothing."""

    def __init__(
        self, facts: Facts, index: NeighbourIndex, entities: int, settings: EchoSettings, devices: int = 1
    ) -> None:
        self._index, self._settings, self._devices = index, settings, devices
        snapshots = cut_snapshots(facts[:, TIME], len(facts))[1:]
        self._batches, self._counts = zip(
            *(share for rows in snapshots for share in self._cut(facts[rows])), strict=True
        )
        needs = np.array([Capacity.of(batch.queries) for batch in self._batches])
        shapes, self._shape_of = choose_shapes(needs, (entities, _EDGE_COST, _PAIR_COST), MAX_SHAPES, _COMPILING)
        self.shapes = tuple(Capacity(*shape) for shape in shapes)
        self.steps = len(self._batches) // devices
        self.facts = sum(self._counts)

    def epoch(self, number: int) -> Schedule:
        """Each batch comes with a seed for dropout."""
        settings = self._settings
        rng = np.random.default_rng([settings.seed, number])
        order = rng.permutation(self.steps) if settings.shuffle else np.arange(self.steps)
        shares, batches = order[:, None] * self._devices + np.arange(self._devices), []
        for step in shares:
            time, seed = int(self._batches[step[0]].queries.time), rng.integers(2**31)
            staleness = rng.integers(min(settings.max_staleness, time // 2) + 1) * (rng.random() < settings.stale_share)
            for batch in (self._batches[share] for share in step):
                subject, relation = np.asarray(batch.queries.subject), np.asarray(batch.queries.relation)
                queries = (
                    self._index.queries(subject, relation, time, time - int(staleness)) if staleness else batch.queries
                )
                batches.append((batch._replace(queries=queries), seed))
        return Schedule.stack(
            batches, self._shape_of[shares.ravel()], np.take(self._counts, shares.ravel()), self._devices
        )

    def _cut(self, snapshot: Facts) -> Iterator[tuple[EchoBatch, int]]:
        """Deal the queries out by their number of edges, so that the batches are alike in size and in kind."""
        distinct, query_of = np.unique(snapshot[:, :OBJECT], axis=0, return_inverse=True)
        time, limit = snapshot[0, TIME], self._settings.max_edges
        subject, relation = distinct.T
        edges = np.asarray(self._index.queries(subject, relation, time, time).edges.length)
        require_room(edges, limit)
        place = np.argsort(np.argsort(-edges, kind="stable"))
        count = max(-(-len(edges) // self._settings.batch_size), -(-edges.sum() // limit))
        while np.bincount(place % count, edges).max() > limit:
            count += 1

        for part in range(count):
            facts = np.flatnonzero(place[query_of] % count == part)
            for own, counted in deal(place[query_of[facts]] // count, self._devices):
                chosen, row = np.unique(query_of[facts[own]], return_inverse=True)
                queries = self._index.queries(subject[chosen], relation[chosen], time, time)
                yield EchoBatch(queries, row, snapshot[facts[own], OBJECT], np.ones(len(row), np.float32)), counted


def require_room(edges: Int[np.ndarray, " queries"], limit: int) -> None:
    require(
        edges.max() <= limit,
        f"One entity has {edges.max():,} edges, but a batch has memory for {limit:,}. "
        f"Train with --set max_edges={edges.max()} or more.",
    )


def step_bytes(model: Echo, capacity: Capacity) -> int:
    """Roughly the float32 arrays that a step and its gradient hold at once."""
    logits = (4 * capacity.queries + 2 * model.relations) * model.entities
    return 4 * (logits + 8 * capacity.edges * model.settings.edge_dim + 8 * capacity.pairs * model.settings.copy_dim)


def echo_optimizer(settings: EchoSettings, steps_per_epoch: int) -> optax.GradientTransformation:
    steps = settings.epochs * steps_per_epoch
    schedule = optax.warmup_cosine_decay_schedule(0, settings.learning_rate, min(_WARM_UP, steps // 10), steps)
    return optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, weight_decay=settings.weight_decay))


def cut_queries(queries: NeighbourQueries, size: int) -> NeighbourQueries:
    return jax.tree.map(lambda values: values[:size] if jnp.ndim(values) else values, queries)


def train_steps(
    state: TrainState,
    schedule: Schedule,
    history: NeighbourTables,
    span: Int[Array, " 2"],
    *,
    model: Echo,
    shapes: Sequence[Capacity],
    axis_name: str | None = None,
) -> tuple[TrainState, Float[Array, ""]]:
    """Run a span of the epoch's steps on one device. Returns the new state and the loss summed over facts."""

    def loss(params: PyTree, step: tuple[EchoBatch, Array], shape: Capacity) -> Float[Array, ""]:
        batch, key = step[0]._replace(queries=cut_queries(step[0].queries, shape.queries)), jax.random.key(step[1])
        return echo_step(params, batch, history, key, model=model, capacity=shape).loss

    optimizer = echo_optimizer(model.settings, jnp.size(schedule.facts))
    return shaped_steps(state, loss, optimizer, schedule, shapes, span, axis_name)
