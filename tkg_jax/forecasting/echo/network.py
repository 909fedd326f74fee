"""Echo's settings and layers. `Echo` puts them together, and the equations are numbered through both modules.

A query (s, r, ?, t) reads the facts before its cutoff h, and ages count back from h. n(s, r, c) sums
exp(-(age - 1) / tau) over a triple's past times, at the six `SCALES` tau. A dot sums over that place, and
L(n) = log(1 + n). Each `lin` is a linear layer of its own, and a name with square brackets is a learned table.

Every table starts at zero, so an entity or relation that training never saw is neutral, and is judged by its history
alone. Checkpoints name a part's linear layers by their order, so that order must stay.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ops import segment_sum
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from tkg_jax._util.settings import Count, CountOrZero, Dropout, Positive, Range, Share, Weight
from tkg_jax.data.graph import OBJECT, RELATION
from tkg_jax.forecasting.echo.index import NO_WORD, WORD_IDS
from tkg_jax.forecasting.echo.neighbours import (
    ANY_EVER,
    ANY_RECENT,
    FIRST_PARTNER,
    GROUP,
    OWN_MONTH,
    PATHS,
    SOURCES,
    WINDOWS,
    Edges,
    Neighbourhood,
    Paths,
    Roles,
)
from tkg_jax.forecasting.forecaster import ForecasterSettings
from tkg_jax.forecasting.history.counts import SCALES
from tkg_jax.forecasting.history.qualifiers import Qualifier

GAIN = 3
"""A factor on a table's rows. Adam moves all weights alike, and a row that is seldom read must learn faster."""
TYPICAL_LOG, TYPICAL_LOGIT, TYPICAL_QUERY = 3, 5, 10
"""Inputs are divided by their rough size: that of a log count or log age, of a logit, and of a query's entry."""
PROFILE_WEIGHT, FIRST_POPULARITY, FIRST_IMPORTANCE = 0.3, 0.2, 0.3
"""Factors and first values that are small, so that the first logits are near zero."""

_PROFILE_SCALES = slice(1, None, 2)
_RULE_WIDTH = 4


@dataclass(frozen=True, kw_only=True)
class EchoSettings(ForecasterSettings):
    """Echo's settings. `dim`, `edge_dim`, `copy_dim` and `path_dim` are the widths of equations 3, 12, 14 and 18."""

    epochs: Count = 2
    dim: Count = 64
    edge_dim: Count = 32
    copy_dim: Count = 64
    path_dim: Count = 16
    partner_dim: Count = 16
    """How much of a partner's vector the copy mode reads."""
    dropout: Dropout = 0.45
    entity_dropout: Dropout = 0.3
    """The probability that a step lacks an entity's whole row."""
    leniency: Annotated[float, Range(0, 0.9)] = 0.15
    """How much less the loss minds answers that it found very unlikely. 0 is the cross-entropy."""
    learning_rate: Positive = 3e-3
    weight_decay: Weight = 0.05
    batch_size: Count = 512
    max_edges: Count = 250_000
    """The most edges in a step. With `batch_size`, it bounds the memory."""
    edges_per_entity: CountOrZero = 256
    """The most edges that a query reads: its subject's strongest. 0 is all."""
    candidates: CountOrZero = 0
    """Train each step against a sample of about this many entities. 0 is all."""
    hops: Annotated[int, Range(1, 2)] = 2
    qualifier: Qualifier = "last"
    """Which parentheses give the group of a name such as "Militia (Houthis) (Yemen)"."""
    shuffle: bool = True
    stale_share: Share = 0.1
    """The share of steps whose history ends early, as it does in multi-step forecasts."""
    max_staleness: Count = 30
    without: Literal["nothing", "copy", "edges", "partners", "popularity", "embeddings", "names", "groups"] = "nothing"
    """A part to leave out, for ablations."""

    traced: ClassVar = "learning_rate", "weight_decay"


def log_count(counts: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """Return log(1 + counts). `log1p` is several times slower on a CPU, and tiny counts do not matter."""
    return jnp.log(1 + counts)


class Popularity(NamedTuple):
    """A logit for each role: for having been an object of the relation."""

    relation: Int[Array, " roles"]
    column: Int[Array, " roles"]
    logit: Float[Array, " roles"]


class Encodings(NamedTuple):
    """What all queries with one cutoff share. Tables have a row for each entity of the graph, under its id.

    Logits have a column for each entity that was encoded: for all, or in training for a sample.
    """

    vectors: Float[Array, "entities dim"]
    activity: Float[Array, "entities scales"]
    """The log counts of each entity's facts."""
    words: Int[Array, "entities words"]
    is_unseen: Bool[Array, "entities 1"]
    """Whether an entity has no fact yet. Only a query that names such an entity may read its name."""
    unseen: Float[Array, "1 dim"]
    """The vector of such an entity as a candidate."""
    popularity: Popularity | None
    ids: Int[Array, " columns"] | None
    """The ids of the sampled entities, or None without a sample. The other entities' rows are zero."""

    def by_column(self, table: Shaped[Array, "entities ..."]) -> Shaped[Array, "columns ..."]:
        return table if self.ids is None else table[self.ids]

    def column_of(self, entity: Int[ArrayLike, "*n"]) -> Int[Array, "*n"]:
        """Return each entity's column of the logits. It is out of range for an entity outside the sample."""
        if self.ids is None:
            return jnp.asarray(entity)
        columns = len(self.ids)
        return jnp.full(len(self.vectors), columns).at[self.ids].set(jnp.arange(columns), mode="drop")[entity]

    def candidate_vectors(self) -> Float[Array, "columns dim"]:
        return jnp.where(self.by_column(self.is_unseen), self.unseen, self.by_column(self.vectors))

    def candidate_words(self) -> Int[Array, "columns words"]:
        return jnp.where(self.by_column(self.is_unseen), NO_WORD, self.by_column(self.words))

    def popularity_under(self, asked: Int[ArrayLike, " queries"], relations: int) -> Float[Array, "queries columns"]:
        """Return each query's popularity logits, from a table that has rows only for the relations that are asked."""
        columns, count = len(self.vectors if self.ids is None else self.ids), min(jnp.size(asked), relations)
        if self.popularity is None:
            return jnp.zeros((jnp.size(asked), columns))
        relation, column, logit = self.popularity
        is_asked = jnp.zeros(relations, bool).at[asked].set(True)
        row_of = jnp.where(is_asked, jnp.cumsum(is_asked) - 1, count)
        row = row_of.at[relation].get(mode="fill", fill_value=count)
        return jnp.zeros((count, columns)).at[row, column].add(logit, mode="drop")[row_of[asked]]


class EncodedQuery(NamedTuple):
    asked: Neighbourhood
    shares: Float[Array, "pairs 2*scales"]
    """Each partner's part of its subject's counts."""
    vector: Float[Array, "queries dim"]
    """q of equation 7, which is multiplied with the entities' vectors."""
    context: Float[Array, "queries context"]
    """The context of equation 8, which the gates and the copy mode read."""


class EmbeddingTable(nn.Module):
    """A learned table that starts at zero, times a constant gain."""

    shape: tuple[int, ...]
    gain: float = 1

    @nn.compact
    def __call__(self) -> Float[Array, "rows ..."]:
        return self.gain * self.param("rows", nn.initializers.zeros, self.shape)


class EntityEncoder(nn.Module):
    """Encodes each entity c by how busy it is, which roles it has played, and its name.

        (1)  activity_c    = L(n(., ., c))
        (2)  profile_c     = lin(activity_c / 3) + sum over r of role[r] L(n(., r, c)) + 3 sum over words j of word[j]
        (3)  vector_c      = entity[c] + 0.3 lin(gelu(profile_c))
        (4)  popularity_rc = (popularity + own_popularity[r]) . L(n(., r, c))

    `role` reads the scales 2, 30 and 10,000. A word of c's name counts once two entities with facts before h have it.
    A candidate without any fact has no words and one shared vector, so a later name changes no earlier score.
    """

    entities: int
    relations: int
    settings: EchoSettings

    @nn.compact
    def __call__(self, roles: Roles) -> Encodings:
        settings, dim, count = self.settings, self.settings.dim, len(roles.words)
        activity = jnp.log1p(segment_sum(roles.counts, roles.entity, count))  # (1)
        is_known = segment_sum(roles.seen.astype(int), roles.entity, count)[:, None] > 0

        # The role that stands for all of an entity's later ones counts only towards its activity.
        log_counts = jnp.where(roles.relation[:, None] < self.relations, log_count(roles.counts), 0)
        strengths = log_counts[:, _PROFILE_SCALES]
        scales = strengths.shape[1]
        role = EmbeddingTable((self.relations, scales, dim), name="role")()
        per_role = sum(strengths[:, k, None] * role[:, k][roles.relation] for k in range(scales))
        profile = segment_sum(per_role, roles.entity, count) + nn.Dense(dim)(activity / TYPICAL_LOG)  # (2)
        if settings.without != "names":
            word = _drop(self, EmbeddingTable((WORD_IDS, dim), GAIN, name="word")()).at[NO_WORD].set(0)
            profile += sum(word[ids] for ids in roles.words.T)
        vectors = PROFILE_WEIGHT * nn.Dense(dim, use_bias=False)(nn.gelu(profile))  # (3)
        if settings.without != "embeddings":
            rows = EmbeddingTable((self.entities, dim), name="entity")()
            rows = _drop_rows(self, rows if roles.ids is None else rows[roles.ids])
            # An entity's row waits for its first fact, or it would learn that it is never the answer.
            vectors += jnp.where(is_known, _drop(self, rows), 0)

        popularity = None
        if settings.without != "popularity":
            shared = self.param("popularity", nn.initializers.constant(FIRST_POPULARITY), SCALES.shape)
            weights = shared + EmbeddingTable((self.relations, len(SCALES)), name="own_popularity")()
            of_role = jnp.sum(weights[roles.relation] * log_counts, axis=1)  # (4)
            popularity = Popularity(roles.relation, roles.entity, of_role)
        tables = [vectors, activity, roles.words, ~is_known]
        if roles.ids is not None:
            empty = (jnp.zeros((self.entities, rows.shape[1]), rows.dtype) for rows in tables)
            tables = [table.at[roles.ids].set(rows, mode="drop") for table, rows in zip(empty, tables, strict=True)]
        return Encodings._make([*tables, EmbeddingTable((1, dim), name="unseen")(), popularity, roles.ids])


class QueryEncoder(nn.Module):
    """Encodes the subject by its partners c, whose counts are m_c = [n(s, ., c); n(s, r, c)].

        (5)  shares_c  = m_c / sum of m
        (6)  situation = [3 relation[r]; L(sum of m) / 3; log(1 + t - h)]
        (7)  q         = vector_s * 3 relation[r] + lin(gelu(lin([vector_s; situation; u; u'])))
        (8)  context   = [situation; q / 10]

    u and u' are means of the partners' vectors, by their shares: under any relation at scale 2, and under r at 30.
    """

    relations: int
    settings: EchoSettings

    @nn.compact
    def __call__(self, encodings: Encodings, asked: Neighbourhood) -> EncodedQuery:
        dim, pairs = self.settings.dim, asked.pairs
        subject = encodings.vectors[asked.subject]
        totals, shares = pairs.totals(len(subject)), pairs.shares(len(subject))  # (5)

        relation = EmbeddingTable((self.relations, dim), GAIN, name="relation")()[asked.relation]
        staleness = jnp.log1p(jnp.subtract(asked.time, asked.cutoff).clip(max=self.settings.max_staleness))
        situation = [relation, jnp.log1p(totals) / TYPICAL_LOG, jnp.full((len(subject), 1), staleness)]  # (6)
        inputs = [subject, *situation]
        if self.settings.without != "partners":
            partners = encodings.vectors[pairs.entity] * jnp.asarray(pairs.weight)[..., None]
            inputs += [
                segment_sum(shares[:, k, None] * partners, pairs.query, len(subject)) for k in (ANY_RECENT, OWN_MONTH)
            ]
        hidden = _drop(self, nn.gelu(nn.Dense(2 * dim)(jnp.hstack(inputs))))
        vector = subject * relation + nn.Dense(dim)(hidden)  # (7)
        context = jnp.hstack([*situation, vector / TYPICAL_QUERY])  # (8)
        return EncodedQuery(asked, shares, vector, context)


class NameOverlap(nn.Module):
    """A logit for each word that a candidate shares with the subject or with its partners.

        (9)  overlap_c = sum over c's words j of (0.3 + 3 importance[j]) bag_j

    The bag holds the words of s, and those of its partners weighted by three of their shares. Each of these four parts
    has a gate, 1 + lin(context).
    """

    @nn.compact
    def __call__(self, encodings: Encodings, query: EncodedQuery) -> Float[Array, "queries columns"]:
        words, pairs, queries = encodings.words, query.asked.pairs, len(query.context)
        shares = query.shares[:, [ANY_RECENT, ANY_EVER, OWN_MONTH]]
        gates = 1 + nn.Dense(1 + shares.shape[1], kernel_init=nn.initializers.zeros)(query.context)
        of_subject = gates[:, :1]
        of_partner = jnp.sum(gates[pairs.query, 1:] * shares, axis=1) * pairs.weight
        bag = jnp.zeros((WORD_IDS, queries))
        bag = bag.at[words[query.asked.subject], jnp.arange(queries)[:, None]].add(of_subject)
        bag = bag.at[words[pairs.entity], pairs.query[:, None]].add(of_partner[:, None])
        importance = FIRST_IMPORTANCE + EmbeddingTable((WORD_IDS, 1), GAIN, name="importance")()
        bag *= importance.at[NO_WORD].set(0)
        # Without the barrier, XLA merges the look-ups with the transposition, and reads the bag by columns.
        return jax.lax.optimization_barrier(sum(bag[ids] for ids in encodings.candidate_words().T)).T


def edge_features(edges: Edges, relation: Int[ArrayLike, " queries"], relations: int) -> Float[Array, "edges features"]:
    """Return each edge's log counts, last age, first age and last gap, and whether its relation is r or r's inverse."""
    past, asked = edges.past, jnp.asarray(relation)[edges.query]
    is_same = edges.relation == asked
    is_inverse = jnp.abs(edges.relation - asked) == relations // 2
    last, first, gap = (jnp.log(steps) / TYPICAL_LOG for steps in (past.age, past.first_age, 1 + past.gap))
    kinship = [is_same, is_same / past.age, is_inverse, is_inverse / past.age]
    return jnp.column_stack([log_count(past.counts), last, 1 / past.age, first, gap, *kinship])


class EdgeEncoder(nn.Module):
    """Encodes how s and a partner c met. Each past triple (s, r', c) has x: its `edge_features`, and 3 rule[r, r'].

    (11) y_c     = sum over r' of relu(lin(x) + lin(context) + 3 met[r']) * (1 + lin(context) * 3 met_gate[r'])
    (12) edges_c = y_c / sqrt(1 + |y_c|)
    """

    relations: int
    settings: EchoSettings

    @nn.compact
    def __call__(self, query: EncodedQuery) -> Float[Array, "pairs edge_dim"]:
        width, edges, relation = self.settings.edge_dim, query.asked.edges, jnp.asarray(query.asked.relation)
        rules = EmbeddingTable((self.relations, self.relations, _RULE_WIDTH), GAIN, name="rule")()
        rule = rules.reshape(-1, _RULE_WIDTH)[relation[edges.query] * self.relations + edges.relation]
        features = jnp.hstack([edge_features(edges, relation, self.relations), rule])

        of_query = nn.Dense(2 * width)(query.context)
        of_relation = EmbeddingTable((self.relations, 2 * width), GAIN, name="relation")()
        asked, asked_gate = (half[edges.query] for half in jnp.split(of_query, 2, axis=1))
        met, met_gate = (half[edges.relation] for half in jnp.split(of_relation, 2, axis=1))
        message = nn.relu(nn.Dense(width, use_bias=False)(features) + asked + met) * (1 + asked_gate * met_gate)  # (11)
        summed = segment_sum(message, edges.pair, len(query.shares))
        return summed * jax.lax.rsqrt(1 + jnp.abs(summed))  # (12)


class Reached(NamedTuple):
    """What the paths of each query say. Paths with one end are summed at the first of them."""

    column: Int[Array, "queries paths"]
    logit: Float[Array, "queries paths"]
    """The logit of each end at the first path that reaches it, and 0 at all other paths."""
    of_pairs: Float[Array, "pairs path_dim"]
    """The sums that end at partners, for the copy mode."""


class SecondHop(nn.Module):
    """Scores entities that s never met. A path is a source v and a fact (v, r', c) of its window w: see `Paths`.

        (17) source_vw = lin_w([L(m_v); sqrt(shares_v)]) + lin_vw(context)
        (18) message   = relu(source_vw + lin(z) + 3 path[r'])
        (19) paths_c   = y / sqrt(1 + y), where y sums the messages of the paths that end at c
        (20) hop_c     = lin(relu(lin(paths_c) + lin([activity_c / 3; generation_c / 5]) + lin(context)))

    z is log(age) / 3, 1 / age, and whether r' is r or its inverse. The first term of 17 is for partners only.
    Without a path, hop_c is 0.
    """

    relations: int
    settings: EchoSettings

    @nn.compact
    def __call__(
        self, encodings: Encodings, query: EncodedQuery, paths: Paths, logits: Float[Array, "queries columns"]
    ) -> Reached:
        queries, width, pairs = len(logits), self.settings.path_dim, query.asked.pairs
        valid = paths.valid.at[:, GROUP].set(False) if self.settings.without == "groups" else paths.valid
        valid, end = valid.reshape(queries, PATHS), paths.fact[..., OBJECT].reshape(queries, PATHS)

        column = encodings.column_of(end)
        row, position = jnp.arange(queries)[:, None], jnp.arange(queries * PATHS).reshape(queries, PATHS)
        nowhere = position.size
        first_with_end = jnp.full(logits.shape, nowhere).at[row, column].min(jnp.where(valid, position, nowhere))
        first = jnp.where(valid, first_with_end[row, column], nowhere)
        summed = segment_sum(self.messages(query, paths).reshape(-1, width), first.ravel(), nowhere)
        summed *= jax.lax.rsqrt(1 + summed)  # (19)

        of_end = jnp.dstack([encodings.activity[end] / TYPICAL_LOG, logits[row, column] / TYPICAL_LOGIT])
        hidden = nn.Dense(width, use_bias=False, name="summed")(summed.reshape(queries, PATHS, width))
        hidden += nn.Dense(width, use_bias=False, name="end")(of_end)
        hidden += nn.Dense(width, name="context")(query.context)[:, None]
        logit = nn.Dense(1, use_bias=False, name="logit")(nn.relu(hidden))[..., 0]  # (20)
        first_to_partner = first_with_end[pairs.query, encodings.column_of(pairs.entity)]
        of_pairs = summed.at[first_to_partner].get(mode="fill", fill_value=0)
        return Reached(column, jnp.where(first == position, logit, 0), of_pairs)

    def messages(self, query: EncodedQuery, paths: Paths) -> Float[Array, "queries sources windows window path_dim"]:
        width, pairs, met = self.settings.path_dim, query.asked.pairs, paths.fact[..., RELATION]
        first_hop = jnp.dstack([log_count(pairs.counts[paths.via]), jnp.sqrt(query.shares[paths.via])])
        first_hop = jnp.pad(first_hop, ((0, 0), (FIRST_PARTNER, 0), (0, 0)))
        of_source = nn.Dense(WINDOWS * width, use_bias=False, name="first_hop")(first_hop)
        of_source += nn.Dense(SOURCES * WINDOWS * width, name="source")(query.context).reshape(of_source.shape)  # (17)

        asked = jnp.asarray(query.asked.relation)[:, None, None, None]
        is_same, is_inverse = met == asked, jnp.abs(met - asked) == self.relations // 2
        features = jnp.stack([jnp.log(paths.age) / TYPICAL_LOG, 1 / paths.age, is_same, is_inverse], axis=-1)
        of_fact = nn.Dense(width, use_bias=False, name="fact")(features)
        of_fact += EmbeddingTable((self.relations, width), GAIN, name="relation")()[met]
        return nn.relu(of_source.reshape(-1, SOURCES, WINDOWS, 1, width) + of_fact)  # (18)


class CopyMode(nn.Module):
    """A logit for each partner c of s, from its evidence (equation 13) and that of the other partners.

        (14) d_c    = relu(lin(evidence_c) + lin(context))
        (15) copy_c = lin(d_c + relu(lin(d_c) + lin([mean of d; context])))

    The mean over the partners is weighted as u of equation 7.
    """

    settings: EchoSettings

    @nn.compact
    def __call__(self, evidence: Float[Array, "pairs features"], query: EncodedQuery) -> Float[Array, " pairs"]:
        width, context, pairs = self.settings.copy_dim, query.context, query.asked.pairs
        hidden = nn.relu(nn.Dense(width, use_bias=False)(evidence) + nn.Dense(width)(context)[pairs.query])  # (14)
        mixed = nn.Dense(width, use_bias=False)(hidden)
        weight = jnp.where(pairs.valid, query.shares[:, ANY_RECENT] * pairs.weight, 0)
        mean = segment_sum(weight[:, None] * hidden, pairs.query, len(context))
        mixed += nn.Dense(width, name="partners")(jnp.hstack([mean, context]))[pairs.query]
        return jnp.where(pairs.valid, nn.Dense(1, use_bias=False)(hidden + nn.relu(mixed))[:, 0], 0)  # (15)


def _drop(module: nn.Module, values: Float[Array, "*n"]) -> Float[Array, "*n"]:
    return nn.Dropout(module.settings.dropout, deterministic=not module.has_rng("dropout"))(values)


def _drop_rows(module: nn.Module, rows: Float[Array, "rows dim"]) -> Float[Array, "rows dim"]:
    """Drop whole rows, so that the model cannot lean on an entity's row, which has seen the step's own facts."""
    is_off = not module.has_rng("dropout")
    return nn.Dropout(module.settings.entity_dropout, broadcast_dims=(1,), deterministic=is_off, name="rows")(rows)
