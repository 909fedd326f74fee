"""Echo: a copy mode that learns from when, how often and through which relations two entities met.

`docs/echo.md` has the equations. Every table with a row per entity or relation starts at zero, so one that
training never saw is neutral, and is judged by its history alone.
"""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ops import segment_sum
from jaxtyping import Array, Float, Int

from tkg_jax.data.words import WORD_IDS
from tkg_jax.history.counts import SCALES
from tkg_jax.history.neighbours import Edges, NeighbourQueries, Pairs, Roles
from tkg_jax.models.maths import against
from tkg_jax.settings import Count, Positive, Range, Settings, Share, Weight

_ANY_RECENT, _ANY_EVER, _OWN_MONTH = 1, len(SCALES) - 1, len(SCALES) + 3
_ROLE_SCALES = slice(1, None, 2)
_RULE_WIDTH = 4


@dataclass(frozen=True, kw_only=True)
class EchoSettings(Settings):
    epochs: Count = 2
    dim: Count = 64
    edge_dim: Count = 32
    copy_dim: Count = 64
    dropout: Annotated[float, Range(0, 0.99)] = 0.3
    learning_rate: Positive = 3e-3
    weight_decay: Weight = 0.05
    batch_size: Count = 512
    """The most distinct queries in a step."""
    max_edges: Count = 250_000
    """The most edges in a step. With `batch_size`, it bounds the memory."""
    shuffle: bool = True
    stale_share: Share = 0.2
    """The share of steps whose history ends early, as it does in multi-step forecasts."""
    max_staleness: Count = 30
    without: Literal["nothing", "copy", "edges", "partners", "popularity", "embeddings", "names"] = "nothing"
    """A part to leave out, for ablations."""


class World(NamedTuple):
    """What all queries with one horizon share."""

    vectors: Float[Array, "entities dim"]
    activity: Float[Array, "entities scales"]
    popularity: Float[Array, "relations entities"]
    words: Int[Array, "entities words"]


class Logits(NamedTuple):
    generation: Float[Array, "queries entities"]
    copy: Float[Array, " pairs"]

    def combined(self, pairs: Pairs) -> Float[Array, "queries entities"]:
        return self.generation.at[pairs.query, pairs.entity].add(self.copy)

    def log_probabilities(self, pairs: Pairs) -> Float[Array, "queries entities"]:
        return jax.nn.log_softmax(self.combined(pairs))

    def copy_shares(self, pairs: Pairs) -> Float[Array, "queries entities"]:
        """The part of each answer's weight, exp(generation + copy), that it would lose without copying."""
        return jnp.zeros_like(self.generation).at[pairs.query, pairs.entity].add(-jnp.expm1(-self.copy.clip(min=0)))


class Table(nn.Module):
    """Rows that start at zero."""

    shape: tuple[int, ...]

    @nn.compact
    def __call__(self) -> Float[Array, "rows ..."]:
        return self.param("rows", nn.initializers.zeros, self.shape)


class Echo(nn.Module):
    entities: int
    relations: int
    """With their inverses."""
    settings: EchoSettings = EchoSettings()

    def setup(self) -> None:
        self.describe = WorldEncoder(self.entities, self.relations, self.settings)
        self.ask = QueryEncoder(self.relations, self.settings)
        self.read_edges = EdgeEncoder(self.relations, self.settings)
        self.compare_names = NameOverlap()
        self.copy_mode = CopyMode(self.settings)
        self.activity_weights = nn.Dense(len(SCALES), kernel_init=nn.initializers.zeros)

    def __call__(self, roles: Roles, queries: NeighbourQueries, edges: Edges, pairs: Pairs) -> Logits:
        return self.logits(self.world(roles), queries, edges, pairs)

    def world(self, roles: Roles) -> World:
        return self.describe(roles)

    def logits(self, world: World, queries: NeighbourQueries, edges: Edges, pairs: Pairs) -> Logits:
        relation = jnp.asarray(queries.relation)
        totals = segment_sum(pairs.counts, pairs.query, len(relation))
        shares = pairs.counts / (totals[pairs.query] + 1e-6)
        query, context = self.ask(world, queries, pairs, totals, shares)

        weights = jnp.hstack([query, self.activity_weights(context)])
        generation = against(weights, jnp.hstack([world.vectors, world.activity])) + world.popularity[relation]
        if self.settings.without != "names":
            generation += self.compare_names(world.words, queries, pairs, shares, context)
        if self.settings.without == "copy":
            return Logits(generation, jnp.zeros(len(pairs.query)))

        evidence = [
            jnp.log1p(pairs.counts),
            jnp.sqrt(shares),
            world.activity[pairs.entity] / 3,
            generation[pairs.query, pairs.entity][:, None] / 5,
        ]
        if self.settings.without != "edges":
            evidence.append(self.read_edges(edges, relation, context, len(pairs.query)))
        return Logits(generation, self.copy_mode(jnp.hstack(evidence), context, pairs))


class WorldEncoder(nn.Module):
    entities: int
    relations: int
    settings: EchoSettings

    @nn.compact
    def __call__(self, roles: Roles) -> World:
        dim, log_counts = self.settings.dim, jnp.log1p(roles.counts)
        activity = jnp.log1p(segment_sum(roles.counts, roles.entity, self.entities))

        profile = log_counts[:, _ROLE_SCALES]
        weights = Table((self.relations, profile.shape[1], dim), name="role")()
        per_role = sum(profile[:, k, None] * weights[:, k][roles.relation] for k in range(profile.shape[1]))
        hidden = segment_sum(per_role, roles.entity, self.entities) + nn.Dense(dim)(activity / 3)
        if self.settings.without != "names":
            words = _drop(self, Table((WORD_IDS, dim), name="word")()).at[0].set(0)
            hidden += 3 * sum(words[word] for word in roles.words.T)
        vectors = 0.3 * nn.Dense(dim, use_bias=False)(nn.gelu(hidden))
        if self.settings.without != "embeddings":
            # An entity's row waits for its first fact, or it would learn that it is never the answer.
            known = segment_sum(roles.seen.astype(int), roles.entity, self.entities) > 0
            vectors += _drop(self, Table((self.entities, dim), name="entity")()) * known[:, None]

        popularity = jnp.zeros((self.relations, self.entities))
        if self.settings.without != "popularity":
            shared = self.param("popularity", nn.initializers.constant(0.2), SCALES.shape)
            weights = (shared + Table((self.relations, len(SCALES)), name="own_popularity")())[roles.relation]
            popularity = popularity.at[roles.relation, roles.entity].add(jnp.sum(weights * log_counts, axis=1))
        return World(vectors, activity, popularity, roles.words)


class QueryEncoder(nn.Module):
    relations: int
    settings: EchoSettings

    @nn.compact
    def __call__(
        self,
        world: World,
        queries: NeighbourQueries,
        pairs: Pairs,
        totals: Float[Array, "queries 2*scales"],
        shares: Float[Array, "pairs 2*scales"],
    ) -> tuple[Float[Array, "queries dim"], Float[Array, "queries context"]]:
        """The vector that meets the entities' vectors, and the context that steers the copy mode."""
        dim, subject = self.settings.dim, world.vectors[queries.subject]
        relation = 3 * Table((self.relations, dim), name="relation")()[queries.relation]
        staleness = jnp.log1p(jnp.subtract(queries.time, queries.horizon).clip(max=self.settings.max_staleness))
        situation = [relation, jnp.log1p(totals) / 3, jnp.full((len(subject), 1), staleness)]
        inputs = [subject, *situation]
        if self.settings.without != "partners":
            partners = world.vectors[pairs.entity]
            inputs += [
                segment_sum(shares[:, k, None] * partners, pairs.query, len(subject)) for k in (_ANY_RECENT, _OWN_MONTH)
            ]
        hidden = _drop(self, nn.gelu(nn.Dense(2 * dim)(jnp.hstack(inputs))))
        query = subject * relation + nn.Dense(dim)(hidden)
        return query, jnp.hstack([*situation, query / 10])


class NameOverlap(nn.Module):
    @nn.compact
    def __call__(
        self,
        words: Int[Array, "entities words"],
        queries: NeighbourQueries,
        pairs: Pairs,
        shares: Float[Array, "pairs 2*scales"],
        context: Float[Array, "queries context"],
    ) -> Float[Array, "queries entities"]:
        """A logit for each word that a candidate shares with the subject or with its partners."""
        gates = 1 + nn.Dense(4, kernel_init=nn.initializers.zeros)(context)
        of_partner = jnp.sum(gates[pairs.query, 1:] * shares[:, [_ANY_RECENT, _ANY_EVER, _OWN_MONTH]], axis=1)
        bag = jnp.zeros((WORD_IDS, len(context)))
        bag = bag.at[words[queries.subject], jnp.arange(len(context))[:, None]].add(gates[:, :1])
        bag = bag.at[words[pairs.entity], pairs.query[:, None]].add(of_partner[:, None])
        bag *= (0.3 + 3 * Table((WORD_IDS, 1), name="importance")()).at[0].set(0)
        return jnp.transpose(sum(bag[word] for word in words.T))


def edge_features(edges: Edges, relation: Int[Array, " queries"], relations: int) -> Float[Array, "edges features"]:
    past, asked = edges.past, relation[edges.query]
    same, inverse = edges.relation == asked, edges.relation == (asked + relations // 2) % relations
    timing = [jnp.log(past.age) / 3, 1 / past.age, jnp.log(past.first_age) / 3, jnp.log1p(past.gap) / 3]
    return jnp.column_stack([jnp.log1p(past.counts), *timing, same, same / past.age, inverse, inverse / past.age])


class EdgeEncoder(nn.Module):
    relations: int
    settings: EchoSettings

    @nn.compact
    def __call__(
        self, edges: Edges, relation: Int[Array, " queries"], context: Float[Array, "queries context"], pairs: int
    ) -> Float[Array, "pairs edge_dim"]:
        width = self.settings.edge_dim
        rules = Table((self.relations, self.relations, _RULE_WIDTH), name="rule")().reshape(-1, _RULE_WIDTH)
        rule = 3 * rules[relation[edges.query] * self.relations + edges.relation]
        inputs = jnp.hstack([edge_features(edges, relation, self.relations), rule])
        asked, asked_gate = (half[edges.query] for half in jnp.split(nn.Dense(2 * width)(context), 2, axis=1))
        table = 3 * Table((self.relations, 2 * width), name="relation")()
        met, met_gate = (half[edges.relation] for half in jnp.split(table, 2, axis=1))
        hidden = nn.relu(nn.Dense(width, use_bias=False)(inputs) + asked + met)
        summed = segment_sum(hidden * (1 + asked_gate * met_gate), edges.pair, pairs)
        return summed * jax.lax.rsqrt(1 + jnp.abs(summed))


class CopyMode(nn.Module):
    settings: EchoSettings

    @nn.compact
    def __call__(
        self, evidence: Float[Array, "pairs features"], context: Float[Array, "queries context"], pairs: Pairs
    ) -> Float[Array, " pairs"]:
        width = self.settings.copy_dim
        hidden = nn.relu(nn.Dense(width, use_bias=False)(evidence) + nn.Dense(width)(context)[pairs.query])
        hidden += nn.relu(nn.Dense(width, use_bias=False)(hidden))
        return jnp.where(pairs.valid, nn.Dense(1, use_bias=False)(hidden)[:, 0], 0)


def _drop(module: nn.Module, values: Float[Array, "*n"]) -> Float[Array, "*n"]:
    return nn.Dropout(module.settings.dropout, deterministic=not module.has_rng("dropout"))(values)
