"""Echo, put together from its parts. Equation numbers are those of `docs/echo.md`."""

from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from tkg_jax.hardware import accelerator_bytes
from tkg_jax.history.counts import SCALES
from tkg_jax.history.neighbours import Capacity, Edges, Neighbourhood, NeighbourQueries, Neighbours, Pairs, Roles
from tkg_jax.models.forecasting.echo import network
from tkg_jax.models.forecasting.echo.network import TYPICAL_LOG, TYPICAL_LOGIT, Query, World
from tkg_jax.models.forecasting.echo.settings import EchoSettings
from tkg_jax.models.forecasting.forecaster import HELD_COPIES, Batching, Candidates, Forecaster
from tkg_jax.models.forecasting.optimizers import MAX_NORM, warm_cosine
from tkg_jax.models.maths import against

_HEADROOM = 4 / 3
"""The peak of memory has been seen to lie up to 30% over the arrays that are counted."""


class Logits(NamedTuple):
    generation: Float[Array, "queries entities"]
    copy: Float[Array, " pairs"]

    def combined(self, pairs: Pairs) -> Float[Array, "queries entities"]:
        return self.generation.at[pairs.query, pairs.entity].add(self.copy)  # (16)

    def log_probabilities(self, pairs: Pairs) -> Float[Array, "queries entities"]:
        return jax.nn.log_softmax(self.combined(pairs))

    def copy_shares(self, pairs: Pairs) -> Float[Array, "queries entities"]:
        """The part of each answer's weight, exp(generation + copy), that it would lose without copying."""
        return jnp.zeros_like(self.generation).at[pairs.query, pairs.entity].add(-jnp.expm1(-self.copy.clip(min=0)))


class Echo(Forecaster):
    settings: EchoSettings = EchoSettings()

    newcomers: ClassVar = "constant"
    ignores_spare_entities: ClassVar = True

    def setup(self) -> None:
        self.describe = network.WorldEncoder(self.entities, self.relations, self.settings)
        self.ask = network.QueryEncoder(self.relations, self.settings)
        self.read_edges = network.EdgeEncoder(self.relations, self.settings)
        self.compare_names = network.NameOverlap()
        self.copy_mode = network.CopyMode(self.settings)
        self.activity_weights = nn.Dense(len(SCALES), kernel_init=nn.initializers.zeros)

    def view(self) -> Neighbours:
        return Neighbours()

    def encode(self, past: Roles) -> World:
        return self.world(past)

    def query(self, encoded: World, asked: Neighbourhood) -> Query:
        return self.ask(encoded, asked)

    def match(self, encoded: World, query: Query, candidates: Candidates) -> Float[Array, "queries candidates"]:
        return self._both_modes(encoded, query).combined(query.asked.pairs)[:, candidates]

    def _both_modes(self, world: World, query: Query) -> Logits:
        pairs = query.asked.pairs
        weights = jnp.hstack([query.vector, self.activity_weights(query.context)])
        generation = against(weights, jnp.hstack([world.vectors, world.activity]))  # (10)
        generation += world.popularity[query.asked.relation]
        if self.settings.without != "names":
            generation += self.compare_names(world.words, query)
        if self.settings.without == "copy":
            return Logits(generation, jnp.zeros(len(pairs.query)))

        evidence = [  # (13)
            network.log_count(pairs.counts),
            jnp.sqrt(query.shares),
            world.activity[pairs.entity] / TYPICAL_LOG,
            generation[pairs.query, pairs.entity][:, None] / TYPICAL_LOGIT,
        ]
        if self.settings.without != "edges":
            evidence.append(self.read_edges(query))
        return Logits(generation, self.copy_mode(jnp.hstack(evidence), query.context, pairs))

    def __call__(self, roles: Roles, queries: NeighbourQueries, edges: Edges, pairs: Pairs) -> Logits:
        return self.logits(self.world(roles), queries, edges, pairs)

    def world(self, roles: Roles) -> World:
        return self.describe(roles)

    def logits(self, world: World, queries: NeighbourQueries, edges: Edges, pairs: Pairs) -> Logits:
        return self._both_modes(world, self.query(world, Neighbourhood.of(queries, edges, pairs)))

    def explain(self, encoded: World, asked: Neighbourhood) -> Float[Array, "queries entities"]:
        return self._both_modes(encoded, self.query(encoded, asked)).copy_shares(asked.pairs)

    def optimizer(self, steps: Int[ArrayLike, ""]) -> optax.GradientTransformation:
        adamw = optax.adamw(warm_cosine(self.settings.learning_rate, steps), weight_decay=self.settings.weight_decay)
        return optax.chain(optax.clip_by_global_norm(MAX_NORM), adamw)

    def batching(self) -> Batching:
        return Batching(
            shuffle=self.settings.shuffle,
            max_edges=self.settings.max_edges,
            stale_share=self.settings.stale_share,
            max_staleness=self.settings.max_staleness,
            # On an accelerator, padding costs less than compiling a second shape.
            max_shapes=1 if accelerator_bytes() else 4,
        )

    def held_floats(self, shape: Capacity, rows: int) -> int:
        popularity_and_its_gradient = 2 * self.relations * self.entities
        of_history = shape.edges * self.settings.edge_dim + shape.pairs * self.settings.copy_dim
        popularity_and_names_by_query = 2 * shape.queries * self.entities
        return int(_HEADROOM * (popularity_and_its_gradient + popularity_and_names_by_query + HELD_COPIES * of_history))

    def entity_vectors(self, encoded: World) -> Float[Array, "entities dim"]:
        return encoded.vectors

    def relation_vectors(self) -> Float[Array, "relations dim"]:
        return self.variables["params"]["ask"]["relation"]["rows"]
