"""Echo, put together from its parts. Equation numbers are those of `docs/echo.md`."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from tkg_jax._util.maths import against
from tkg_jax.data.graph import Graph
from tkg_jax.data.shapes import COMPILING_A_STEP
from tkg_jax.forecasting.echo import network
from tkg_jax.forecasting.echo.cast import draw_cast
from tkg_jax.forecasting.echo.hop import SecondHop
from tkg_jax.forecasting.echo.loss import lenient_loss
from tkg_jax.forecasting.echo.muon import muon_and_adam
from tkg_jax.forecasting.echo.neighbours import Capacity, Edges, Neighbourhood, NeighbourQueries, Neighbours, Pairs
from tkg_jax.forecasting.echo.network import GAIN, TYPICAL_LOG, TYPICAL_LOGIT, Query, World
from tkg_jax.forecasting.echo.paths import PATHS
from tkg_jax.forecasting.echo.roles import FEW_ROLES, Roles, UnreadRoles
from tkg_jax.forecasting.echo.settings import EchoSettings
from tkg_jax.forecasting.forecaster import ALL, HELD_COPIES, Batch, Batching, Candidates, Forecaster
from tkg_jax.forecasting.history.counts import SCALES
from tkg_jax.forecasting.optimizers import MAX_NORM
from tkg_jax.training.optimizers import warm_cosine

_LARGE_GRAPH, _CANDIDATES = 30_000, 2048
"""Past this many entities, training samples candidates by default."""
_COMPILING = 20 * COMPILING_A_STEP
"""On a CPU, compiling its step for one more shape takes over half a minute."""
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

    older_runs: ClassVar = {
        **dict(edges_per_entity=0, candidates=0, hops=1, own_logit=False, later_names=True),
        **dict(partner_dim=0, reads_rivals=False, entity_dropout=0.0, leniency=0.0, muon=False, latest_last=False),
    }
    newcomers: ClassVar = "constant"
    ignores_spare_entities: ClassVar = True

    @classmethod
    def defaults_for(cls, graph: Graph) -> Mapping[str, Any]:
        sampled = {"candidates": _CANDIDATES} if len(graph.entities) > _LARGE_GRAPH else {}
        return {**sampled, **super().defaults_for(graph)}

    def setup(self) -> None:
        self.describe = network.WorldEncoder(self.entities, self.relations, self.settings)
        self.ask = network.QueryEncoder(self.relations, self.settings)
        self.read_edges = network.EdgeEncoder(self.relations, self.settings)
        self.compare_names = network.NameOverlap()
        self.second_hop = SecondHop(self.relations, self.settings)
        self.own_logit = nn.Dense(1, kernel_init=nn.initializers.zeros)
        self.read_partner = nn.Dense(self.settings.partner_dim, use_bias=False)
        self.copy_mode = network.CopyMode(self.settings)
        self.activity_weights = nn.Dense(len(SCALES), kernel_init=nn.initializers.zeros)

    def view(self) -> Neighbours:
        settings = self.settings
        return Neighbours(settings.edges_per_entity, paths=settings.hops == 2, few_roles=settings.candidates > 0)

    def encode(self, past: Roles | UnreadRoles) -> World:
        return self.world(past if isinstance(past, Roles) else past.tables.of_all(past.cutoff))

    def query(self, encoded: World, asked: Neighbourhood) -> Query:
        return self.ask(encoded, asked)

    def match(self, encoded: World, query: Query, candidates: Candidates) -> Float[Array, "queries candidates"]:
        return self._both_modes(encoded, query).combined(query.asked.pairs)[:, candidates]

    def loss(self, past: Roles | UnreadRoles, batch: Batch) -> Float[Array, ""]:
        log_weight = jnp.zeros(())
        if isinstance(past, Roles) or not self.has_rng("dropout"):
            world = self.encode(past)
        else:
            cast = draw_cast(self.make_rng("dropout"), batch, self.entities, self.settings.candidates)
            world = self.world(past.tables.of_some(cast.ids, past.cutoff))
            batch, log_weight = cast.renamed(batch), cast.log_weight
        logits = self.match(world, self.query(world, batch.queries), ALL)
        return lenient_loss(logits, log_weight, batch, self.settings.leniency)

    def _popularity(self, world: World, query: Query) -> Float[Array, "queries entities"]:
        if world.popularity is None:
            return jnp.zeros((len(query.vector), len(world.vectors)))
        return world.popularity.rows(query.asked.relation, self.relations, len(world.vectors))

    def _generation(
        self, world: World, query: Query, popularity: Float[Array, "queries entities"]
    ) -> Float[Array, "queries entities"]:
        """Equation 10."""
        weights = jnp.hstack([query.vector, self.activity_weights(query.context)])
        logits = against(weights, jnp.hstack([world.as_candidates().vectors, world.activity])) + popularity
        if self.settings.without != "names":
            logits += self.compare_names(world, query)
        if self.settings.own_logit:
            is_subject = jnp.arange(len(world.vectors)) == jnp.asarray(query.asked.subject)[:, None]
            logits += jnp.where(is_subject, GAIN * self.own_logit(query.context), 0)
        return logits

    def _both_modes(self, world: World, query: Query) -> Logits:
        pairs, paths, popularity = query.asked.pairs, query.asked.edges.paths, self._popularity(world, query)
        generation = self._generation(world, query, popularity)
        evidence = [  # (13)
            network.log_count(pairs.counts),
            jnp.sqrt(query.shares),
            world.activity[pairs.entity] / TYPICAL_LOG,
            generation[pairs.query, pairs.entity][:, None] / TYPICAL_LOGIT,
        ]
        if self.settings.hops == 2 and paths is not None:
            reached = self.second_hop(world, query, paths, generation)
            generation = generation.at[jnp.arange(len(generation))[:, None], reached.entity].add(reached.logit)
            evidence.append(reached.of_pairs)
        if self.settings.without == "copy":
            return Logits(generation, jnp.zeros(len(pairs.query)))
        if self.settings.without != "edges":
            evidence.append(self.read_edges(query))
        if self.settings.partner_dim:
            evidence.append(self.read_partner(world.vectors)[pairs.entity])
            evidence.append(popularity[pairs.query, pairs.entity][:, None] / TYPICAL_LOG)
        return Logits(generation, self.copy_mode(jnp.hstack(evidence), query))

    def __call__(self, roles: Roles, queries: NeighbourQueries, edges: Edges, pairs: Pairs) -> Logits:
        return self.logits(self.world(roles), queries, edges, pairs)

    def world(self, roles: Roles) -> World:
        return self.describe(roles)

    def logits(self, world: World, queries: NeighbourQueries, edges: Edges, pairs: Pairs) -> Logits:
        return self._both_modes(world, self.query(world, Neighbourhood.of(queries, edges, pairs)))

    def explain(self, encoded: World, asked: Neighbourhood) -> Float[Array, "queries entities"]:
        return self._both_modes(encoded, self.query(encoded, asked)).copy_shares(asked.pairs)

    def optimizer(self, steps: Int[ArrayLike, ""]) -> optax.GradientTransformation:
        rate, decay = warm_cosine(self.settings.learning_rate, steps), self.settings.weight_decay
        update = muon_and_adam(rate, decay) if self.settings.muon else optax.adamw(rate, weight_decay=decay)
        return optax.chain(optax.clip_by_global_norm(MAX_NORM), update)

    def batching(self) -> Batching:
        return Batching(
            shuffle=self.settings.shuffle,
            latest_last=self.settings.latest_last,
            max_edges=self.settings.max_edges,
            answers=self._answers_in_training(),
            stale_share=self.settings.stale_share,
            max_staleness=self.settings.max_staleness,
            compiling=_COMPILING,
        )

    def held_floats(self, shape: Capacity, rows: int) -> int:
        settings, answers = self.settings, self._answers_in_training()
        of_history = shape.edges * settings.edge_dim + shape.pairs * settings.copy_dim
        of_paths = (settings.hops == 2) * shape.queries * PATHS * settings.path_dim
        of_roles = 2 * FEW_ROLES * answers * settings.dim
        popularity_names_and_paths = 4 * shape.queries * answers
        return int(_HEADROOM * (of_roles + popularity_names_and_paths + HELD_COPIES * (of_history + of_paths)))

    def _answers_in_training(self) -> int:
        """Roughly: a sample is joined by the batch's subjects and answers."""
        sampled = self.settings.candidates + 2 * self.settings.batch_size
        return min(sampled, self.entities) if self.settings.candidates else self.entities

    def entity_vectors(self, encoded: World) -> Float[Array, "entities dim"]:
        return encoded.vectors

    def relation_vectors(self) -> Float[Array, "relations dim"]:
        return self.variables["params"]["ask"]["relation"]["rows"]
