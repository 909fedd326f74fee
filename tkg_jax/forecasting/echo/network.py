"""Echo's parts. Equation numbers are those of `docs/echo.md`.

Every table with a row per entity or relation starts at zero, so one that training never saw is neutral, and is judged
by its history alone. Checkpoints name a part's linear layers by their order, so that order must stay.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ops import segment_sum
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tkg_jax.forecasting.echo.neighbours import ANY_EVER, ANY_RECENT, OWN_MONTH, Edges, Neighbourhood
from tkg_jax.forecasting.echo.roles import Roles
from tkg_jax.forecasting.echo.settings import EchoSettings
from tkg_jax.forecasting.echo.words import WORD_IDS
from tkg_jax.forecasting.history.counts import SCALES

GAIN = 3
"""Adam moves all weights at one pace. A table's row is seldom read, so a gain lets it learn faster."""
TYPICAL_LOG, TYPICAL_LOGIT, TYPICAL_QUERY = 3, 5, 10
"""Inputs are divided by their rough size: that of a log count or log age, of a logit, and of a query's entry."""
PROFILE_WEIGHT, FIRST_POPULARITY, FIRST_IMPORTANCE = 0.3, 0.2, 0.3
"""Small, so that the first logits are mild."""

_PROFILE_SCALES = slice(1, None, 2)
_RULE_WIDTH = 4
_NO_WORD = 0


def log_count(counts: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """`log1p` is more exact for tiny counts, which do not matter, and several times slower on a CPU."""
    return jnp.log(1 + counts)


class Popularity(NamedTuple):
    """A logit for each role: for having been an object of the relation."""

    relation: Int[Array, " roles"]
    entity: Int[Array, " roles"]
    logit: Float[Array, " roles"]

    def rows(
        self, asked: Int[ArrayLike, " queries"], relations: int, entities: int
    ) -> Float[Array, "queries entities"]:
        """Only the relations that are asked get a row."""
        count = min(jnp.size(asked), relations)
        is_asked = jnp.zeros(relations, bool).at[asked].set(True)
        row_of = jnp.where(is_asked, jnp.cumsum(is_asked) - 1, count)
        row = row_of.at[self.relation].get(mode="fill", fill_value=count)
        return jnp.zeros((count, entities)).at[row, self.entity].add(self.logit, mode="drop")[row_of[asked]]


class World(NamedTuple):
    """What all queries with one cutoff share."""

    vectors: Float[Array, "entities dim"]
    activity: Float[Array, "entities scales"]
    """The log counts of each entity's facts."""
    popularity: Popularity | None
    words: Int[Array, "entities words"]
    is_stranger: Bool[Array, "entities 1"]
    """It has no fact yet, so only a query that names it may read its name."""
    stranger: Float[Array, "1 dim"]

    def as_candidates(self) -> "World":
        vectors = jnp.where(self.is_stranger, self.stranger, self.vectors)
        return self._replace(vectors=vectors, words=jnp.where(self.is_stranger, _NO_WORD, self.words))


class Query(NamedTuple):
    asked: Neighbourhood
    shares: Float[Array, "pairs 2*scales"]
    """Each partner's part of its subject's counts."""
    vector: Float[Array, "queries dim"]
    """It meets the entities' vectors."""
    context: Float[Array, "queries context"]
    """It steers the gates and the copy mode."""


class Table(nn.Module):
    """Rows that start at zero."""

    shape: tuple[int, ...]
    gain: float = 1

    @nn.compact
    def __call__(self) -> Float[Array, "rows ..."]:
        return self.gain * self.param("rows", nn.initializers.zeros, self.shape)


class WorldEncoder(nn.Module):
    entities: int
    relations: int
    settings: EchoSettings

    @nn.compact
    def __call__(self, roles: Roles) -> World:
        settings, dim, count = self.settings, self.settings.dim, len(roles.words)
        log_counts, words = log_count(roles.counts), roles.words if settings.later_names else roles.past_words
        activity = jnp.log1p(segment_sum(roles.counts, roles.entity, count))  # (1)
        is_known = segment_sum(roles.seen.astype(int), roles.entity, count)[:, None] > 0

        # The role that stands for all of an entity's later ones counts only towards its activity.
        log_counts = jnp.where(roles.relation[:, None] < self.relations, log_counts, 0)
        strengths = log_counts[:, _PROFILE_SCALES]
        scales = strengths.shape[1]
        role = Table((self.relations, scales, dim), name="role")()
        per_role = sum(strengths[:, k, None] * role[:, k][roles.relation] for k in range(scales))
        profile = segment_sum(per_role, roles.entity, count) + nn.Dense(dim)(activity / TYPICAL_LOG)  # (2)
        if settings.without != "names":
            word = _drop(self, Table((WORD_IDS, dim), GAIN, name="word")()).at[_NO_WORD].set(0)
            profile += sum(word[ids] for ids in words.T)
        vectors = PROFILE_WEIGHT * nn.Dense(dim, use_bias=False)(nn.gelu(profile))  # (3)
        if settings.without != "embeddings":
            rows = Table((self.entities, dim), name="entity")()
            rows = _drop_rows(self, rows if roles.ids is None else rows[roles.ids])
            # An entity's row waits for its first fact, or it would learn that it is never the answer.
            vectors += jnp.where(is_known, _drop(self, rows), 0)

        popularity = None
        if settings.without != "popularity":
            shared = self.param("popularity", nn.initializers.constant(FIRST_POPULARITY), SCALES.shape)
            weights = shared + Table((self.relations, len(SCALES)), name="own_popularity")()
            of_role = jnp.sum(weights[roles.relation] * log_counts, axis=1)  # (4)
            popularity = Popularity(roles.relation, roles.entity, of_role)
        stranger = jnp.zeros((1, dim)) if settings.later_names else Table((1, dim), name="stranger")()
        return World(vectors, activity, popularity, words, ~(is_known | settings.later_names), stranger)


class QueryEncoder(nn.Module):
    relations: int
    settings: EchoSettings

    @nn.compact
    def __call__(self, world: World, asked: Neighbourhood) -> Query:
        dim, pairs = self.settings.dim, asked.pairs
        subject = world.vectors[asked.subject]
        totals, shares = pairs.totals(len(subject)), pairs.shares(len(subject))  # (5)

        relation = Table((self.relations, dim), GAIN, name="relation")()[asked.relation]
        staleness = jnp.log1p(jnp.subtract(asked.time, asked.cutoff).clip(max=self.settings.max_staleness))
        situation = [relation, jnp.log1p(totals) / TYPICAL_LOG, jnp.full((len(subject), 1), staleness)]  # (6)
        inputs = [subject, *situation]
        if self.settings.without != "partners":
            partners = world.vectors[pairs.entity] * jnp.asarray(pairs.weight)[..., None]
            inputs += [
                segment_sum(shares[:, k, None] * partners, pairs.query, len(subject)) for k in (ANY_RECENT, OWN_MONTH)
            ]
        hidden = _drop(self, nn.gelu(nn.Dense(2 * dim)(jnp.hstack(inputs))))
        vector = subject * relation + nn.Dense(dim)(hidden)  # (7)
        context = jnp.hstack([*situation, vector / TYPICAL_QUERY])  # (8)
        return Query(asked, shares, vector, context)


class NameOverlap(nn.Module):
    @nn.compact
    def __call__(self, world: World, query: Query) -> Float[Array, "queries entities"]:
        """Equation 9: a logit for each word that a candidate shares with the subject or with its partners."""
        words, pairs, queries = world.words, query.asked.pairs, len(query.context)
        shares = query.shares[:, [ANY_RECENT, ANY_EVER, OWN_MONTH]]
        gates = 1 + nn.Dense(1 + shares.shape[1], kernel_init=nn.initializers.zeros)(query.context)
        of_subject = gates[:, :1]
        of_partner = jnp.sum(gates[pairs.query, 1:] * shares, axis=1) * pairs.weight
        bag = jnp.zeros((WORD_IDS, queries))
        bag = bag.at[words[query.asked.subject], jnp.arange(queries)[:, None]].add(of_subject)
        bag = bag.at[words[pairs.entity], pairs.query[:, None]].add(of_partner[:, None])
        importance = FIRST_IMPORTANCE + Table((WORD_IDS, 1), GAIN, name="importance")()
        bag *= importance.at[_NO_WORD].set(0)
        # Without the barrier, XLA merges the look-ups with the transposition, and reads the bag by columns.
        return jax.lax.optimization_barrier(sum(bag[ids] for ids in world.as_candidates().words.T)).T


def edge_features(edges: Edges, relation: Int[ArrayLike, " queries"], relations: int) -> Float[Array, "edges features"]:
    past, asked = edges.past, jnp.asarray(relation)[edges.query]
    is_same = edges.relation == asked
    is_inverse = jnp.abs(edges.relation - asked) == relations // 2
    last, first, gap = (jnp.log(steps) / TYPICAL_LOG for steps in (past.age, past.first_age, 1 + past.gap))
    kinship = [is_same, is_same / past.age, is_inverse, is_inverse / past.age]
    return jnp.column_stack([log_count(past.counts), last, 1 / past.age, first, gap, *kinship])


class EdgeEncoder(nn.Module):
    relations: int
    settings: EchoSettings

    @nn.compact
    def __call__(self, query: Query) -> Float[Array, "pairs edge_dim"]:
        width, edges, relation = self.settings.edge_dim, query.asked.edges, jnp.asarray(query.asked.relation)
        rules = Table((self.relations, self.relations, _RULE_WIDTH), GAIN, name="rule")().reshape(-1, _RULE_WIDTH)
        rule = rules[relation[edges.query] * self.relations + edges.relation]
        features = jnp.hstack([edge_features(edges, relation, self.relations), rule])

        of_query = nn.Dense(2 * width)(query.context)
        of_relation = Table((self.relations, 2 * width), GAIN, name="relation")()
        asked, asked_gate = (half[edges.query] for half in jnp.split(of_query, 2, axis=1))
        met, met_gate = (half[edges.relation] for half in jnp.split(of_relation, 2, axis=1))
        message = nn.relu(nn.Dense(width, use_bias=False)(features) + asked + met) * (1 + asked_gate * met_gate)  # (11)
        summed = segment_sum(message, edges.pair, len(query.shares))
        return summed * jax.lax.rsqrt(1 + jnp.abs(summed))  # (12)


class CopyMode(nn.Module):
    settings: EchoSettings

    @nn.compact
    def __call__(self, evidence: Float[Array, "pairs features"], query: Query) -> Float[Array, " pairs"]:
        width, context, pairs = self.settings.copy_dim, query.context, query.asked.pairs
        hidden = nn.relu(nn.Dense(width, use_bias=False)(evidence) + nn.Dense(width)(context)[pairs.query])  # (14)
        mixed = nn.Dense(width, use_bias=False)(hidden)
        if self.settings.reads_rivals:
            weight = jnp.where(pairs.valid, query.shares[:, ANY_RECENT] * pairs.weight, 0)
            rivals = segment_sum(weight[:, None] * hidden, pairs.query, len(context))
            mixed += nn.Dense(width, name="rivals")(jnp.hstack([rivals, context]))[pairs.query]
        return jnp.where(pairs.valid, nn.Dense(1, use_bias=False)(hidden + nn.relu(mixed))[:, 0], 0)  # (15)


def _drop(module: nn.Module, values: Float[Array, "*n"]) -> Float[Array, "*n"]:
    return nn.Dropout(module.settings.dropout, deterministic=not module.has_rng("dropout"))(values)


def _drop_rows(module: nn.Module, rows: Float[Array, "rows dim"]) -> Float[Array, "rows dim"]:
    """Whole rows, so that the model cannot lean on an entity's row, which has seen the step's own facts."""
    is_off = not module.has_rng("dropout")
    return nn.Dropout(module.settings.entity_dropout, broadcast_dims=(1,), deterministic=is_off, name="rows")(rows)
