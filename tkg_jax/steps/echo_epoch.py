"""An epoch of Echo: snapshots cut into batches of bounded memory, and the compiled loop over them."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PyTree

from tkg_jax.data.graph import OBJECT, TIME, Facts
from tkg_jax.data.shapes import choose_shapes, cut_snapshots, stack_padded
from tkg_jax.errors import require
from tkg_jax.history.neighbours import Capacity, NeighbourIndex, NeighbourQueries, NeighbourTables
from tkg_jax.models.forecasting.echo import Echo, EchoSettings
from tkg_jax.steps.echo import EchoBatch, echo_step
from tkg_jax.steps.optimizers import TrainState
from tkg_jax.steps.shaped import shaped_steps

MAX_SHAPES = 4
_EDGE_COST, _PAIR_COST = 40, 100
"""In units of one generation logit."""
_WARM_UP = 50


class EchoEpoch(NamedTuple):
    batches: EchoBatch
    seed: Int[np.ndarray, " steps"]
    shape_of: Int[np.ndarray, " steps"]


class EchoBatches:
    """The batches of directed training facts. The first snapshot has no history, and so teaches nothing."""

    def __init__(self, facts: Facts, index: NeighbourIndex, entities: int, settings: EchoSettings) -> None:
        self._index, self._settings = index, settings
        snapshots = cut_snapshots(facts[:, TIME], len(facts))[1:]
        self._batches = [batch for rows in snapshots for batch in self._cut(facts[rows])]
        needs = np.array([Capacity.of(batch.queries) for batch in self._batches])
        shapes, self._shape_of = choose_shapes(needs, (entities, _EDGE_COST, _PAIR_COST), MAX_SHAPES)
        self.shapes = tuple(Capacity(*shape) for shape in shapes)
        self.steps = len(self._batches)
        self.facts = sum(map(len, snapshots))

    def epoch(self, number: int) -> EchoEpoch:
        settings = self._settings
        rng = np.random.default_rng([settings.seed, number])
        order = rng.permutation(self.steps) if settings.shuffle else np.arange(self.steps)
        batches = [self._batches[i] for i in order]
        for i in np.flatnonzero(rng.random(self.steps) < settings.stale_share):
            subject, relation, _, _, time, _ = jax.tree.map(np.asarray, batches[i].queries)
            horizon = time - rng.integers(min(settings.max_staleness, time // 2) + 1)
            batches[i] = batches[i]._replace(queries=self._index.queries(subject, relation, time, horizon))
        return EchoEpoch(
            jax.tree.map(stack_padded, *batches), rng.integers(2**31, size=self.steps), self._shape_of[order]
        )

    def _cut(self, snapshot: Facts) -> list[EchoBatch]:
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

        batches = []
        for part in range(count):
            chosen = place % count == part
            facts, queries = chosen[query_of], self._index.queries(subject[chosen], relation[chosen], time, time)
            row = np.cumsum(chosen)[query_of[facts]] - 1
            batches.append(EchoBatch(queries, row, snapshot[facts, OBJECT], np.ones(len(row), np.float32)))
        return batches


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


@partial(jax.jit, static_argnames=("model", "shapes"), donate_argnames="state")
def train_steps(
    state: TrainState,
    epoch: EchoEpoch,
    history: NeighbourTables,
    first: int,
    stop: int,
    *,
    model: Echo,
    shapes: Sequence[Capacity],
) -> tuple[TrainState, Float[Array, ""]]:
    """Run steps `first` to `stop` of the epoch. Returns the new state and the loss summed over facts."""

    def loss(params: PyTree, step: tuple[EchoBatch, Array], shape: Capacity) -> tuple[Array, Array]:
        batch, key = (step[0]._replace(queries=cut_queries(step[0].queries, shape.queries)), jax.random.key(step[1]))
        return echo_step(params, batch, history, key, model=model, capacity=shape).loss, jnp.sum(batch.weight)

    optimizer = echo_optimizer(model.settings, len(epoch.seed))
    return shaped_steps(state, loss, optimizer, (epoch.batches, epoch.seed), shapes, epoch.shape_of, first, stop)
