"""Echo, put together from the layers of `tkg_jax.forecasting.echo.network`, and how it is trained."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key

from tkg_jax._util.maths import score_entities
from tkg_jax.data.graph import OBJECT, Graph
from tkg_jax.data.shapes import COMPILING_A_STEP
from tkg_jax.forecasting.echo import network
from tkg_jax.forecasting.echo.batching import EchoBatching
from tkg_jax.forecasting.echo.index import FEW_ROLES, Capacity
from tkg_jax.forecasting.echo.neighbours import PATHS, Neighbourhood, Neighbours, Roles, UnreadRoles
from tkg_jax.forecasting.echo.network import GAIN, TYPICAL_LOG, TYPICAL_LOGIT, EchoSettings, EncodedQuery, Encodings
from tkg_jax.forecasting.forecaster import HELD_COPIES, Batch, Batching, Candidates, Forecaster
from tkg_jax.forecasting.history.counts import SCALES
from tkg_jax.training.optimizers import MAX_NORM, muon_and_adam, warm_cosine

_LARGE_GRAPH, _CANDIDATES = 30_000, 2048
"""Past this many entities, training samples candidates by default."""
_COMPILING = 20 * COMPILING_A_STEP
"""The work of compiling Echo's step for one more shape, in logits."""
_HEADROOM = 4 / 3
"""A factor on the estimate of memory, whose peak lies up to 30% above the arrays that are counted."""
_SPARE_DEVIATIONS = 7
"""The number of drawn entities varies. It passes its mean by this many deviations less than once in a billion steps."""
_PADDING_LOGIT = -1e9


class Echo(Forecaster):
    """A copy mode that learns from when, how often and through which relations two entities met.

    Generation scores every entity, the second hop those that a path reaches, and the copy mode the subject's partners.
    `tkg_jax.forecasting.echo.network` has the notation and the other equations.

        (10) generation_c = q . vector_c + lin(context) . activity_c + popularity_rc + overlap_c
                            + [c = s] 3 lin(context)
        (13) evidence_c   = [L(m_c); sqrt(shares_c); activity_c / 3; generation_c / 5; paths_c; edges_c;
                             lin(vector_c); popularity_rc / 3]
        (16) logit_c      = generation_c + hop_c + copy_c
    """

    settings: EchoSettings = EchoSettings()

    newcomers: ClassVar = "constant"
    ignores_spare_entities: ClassVar = True

    @classmethod
    def defaults_for(cls, graph: Graph) -> Mapping[str, Any]:
        sampled = {"candidates": _CANDIDATES} if len(graph.entities) > _LARGE_GRAPH else {}
        return {**sampled, **super().defaults_for(graph)}

    def setup(self) -> None:
        self.describe = network.EntityEncoder(self.entities, self.relations, self.settings)
        self.ask = network.QueryEncoder(self.relations, self.settings)
        self.read_edges = network.EdgeEncoder(self.relations, self.settings)
        self.compare_names = network.NameOverlap()
        self.second_hop = network.SecondHop(self.relations, self.settings)
        self.own_logit = nn.Dense(1, kernel_init=nn.initializers.zeros)
        self.read_partner = nn.Dense(self.settings.partner_dim, use_bias=False)
        self.copy_mode = network.CopyMode(self.settings)
        self.activity_weights = nn.Dense(len(SCALES), kernel_init=nn.initializers.zeros)

    def view(self) -> Neighbours:
        settings = self.settings
        return Neighbours(
            settings.edges_per_entity,
            paths=settings.hops == 2,
            few_roles=settings.candidates > 0,
            qualifier=settings.qualifier,
        )

    def encode(self, past: Roles | UnreadRoles) -> Encodings:
        return self.describe(past if isinstance(past, Roles) else past.of_all())

    def query(self, encoded: Encodings, asked: Neighbourhood) -> EncodedQuery:
        return self.ask(encoded, asked)

    def match(
        self, encoded: Encodings, query: EncodedQuery, candidates: Candidates
    ) -> Float[Array, "queries candidates"]:
        (uncopied, copy), pairs = self._both_modes(encoded, query), query.asked.pairs
        logits = uncopied.at[pairs.query, encoded.column_of(pairs.entity)].add(copy, mode="drop")  # (16)
        return logits[:, candidates if isinstance(candidates, slice) else encoded.column_of(candidates)]

    def explain(self, encoded: Encodings, asked: Neighbourhood) -> Float[Array, "queries entities"]:
        """Return the part of each answer's weight, exp(logit), that it would lose without the copy mode."""
        uncopied, copy = self._both_modes(encoded, self.query(encoded, asked))
        return jnp.zeros_like(uncopied).at[asked.pairs.query, asked.pairs.entity].add(-jnp.expm1(-copy.clip(min=0)))

    def _both_modes(
        self, encodings: Encodings, query: EncodedQuery
    ) -> tuple[Float[Array, "queries columns"], Float[Array, " pairs"]]:
        """Return the logits of generation with the second hop, and those of the copy mode."""
        pairs, paths = query.asked.pairs, query.asked.edges.paths
        popularity = encodings.popularity_under(query.asked.relation, self.relations)
        generation, partner = self._generation(encodings, query, popularity), encodings.column_of(pairs.entity)
        evidence = [  # (13)
            network.log_count(pairs.counts),
            jnp.sqrt(query.shares),
            encodings.activity[pairs.entity] / TYPICAL_LOG,
            generation[pairs.query, partner][:, None] / TYPICAL_LOGIT,
        ]
        if self.settings.hops == 2 and paths is not None:
            reached = self.second_hop(encodings, query, paths, generation)
            generation = generation.at[jnp.arange(len(generation))[:, None], reached.column].add(reached.logit)
            evidence.append(reached.of_pairs)
        if self.settings.without == "copy":
            return generation, jnp.zeros(len(pairs.query))
        if self.settings.without != "edges":
            evidence.append(self.read_edges(query))
        evidence.append(self.read_partner(encodings.by_column(encodings.vectors))[partner])
        evidence.append(popularity[pairs.query, partner][:, None] / TYPICAL_LOG)
        return generation, self.copy_mode(jnp.hstack(evidence), query)

    def _generation(
        self, encodings: Encodings, query: EncodedQuery, popularity: Float[Array, "queries columns"]
    ) -> Float[Array, "queries columns"]:
        """Return the generation logits of equation 10."""
        weights = jnp.hstack([query.vector, self.activity_weights(query.context)])
        features = jnp.hstack([encodings.candidate_vectors(), encodings.by_column(encodings.activity)])
        logits = score_entities(weights, features) + popularity
        if self.settings.without != "names":
            logits += self.compare_names(encodings, query)
        is_subject = jnp.arange(len(features)) == encodings.column_of(query.asked.subject)[:, None]
        return logits + jnp.where(is_subject, GAIN * self.own_logit(query.context), 0)

    def loss(self, past: Roles | UnreadRoles, batch: Batch[Neighbourhood]) -> Float[Array, ""]:
        """Return `lenient_loss`. With the setting `candidates`, training takes it over a sample of the entities."""
        if isinstance(past, Roles) or not self.has_rng("dropout"):
            return lenient_loss(self.match_all(self.encode(past), batch.queries), 0, batch, self.settings.leniency)
        sample = sample_candidates(self.make_rng("dropout"), batch, self.entities, self.settings.candidates)
        encoded = self.encode(past.of_some(sample.ids))
        query = self.query(encoded, sample.restricted(batch.queries))
        logits = self.match(encoded, query, sample.ids.clip(max=self.entities - 1))
        by_place = batch._replace(answer=jnp.searchsorted(sample.ids, batch.answer))
        return lenient_loss(logits, sample.log_weight, by_place, self.settings.leniency)

    def optimizer(self, steps: Int[ArrayLike, ""]) -> optax.GradientTransformation:
        rate = warm_cosine(self.settings.learning_rate, steps)
        return optax.chain(optax.clip_by_global_norm(MAX_NORM), muon_and_adam(rate, self.settings.weight_decay))

    def batching(self) -> Batching:
        return EchoBatching(
            shuffle=self.settings.shuffle,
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
        """Estimate a query's number of logits in training, where the batch's subjects and answers join a sample."""
        sampled = self.settings.candidates + 2 * self.settings.batch_size
        return min(sampled, self.entities) if self.settings.candidates else self.entities

    def entity_vectors(self, encoded: Encodings) -> Float[Array, "entities dim"]:
        return encoded.vectors

    def relation_vectors(self) -> Float[Array, "relations dim"]:
        return self.variables["params"]["ask"]["relation"]["rows"]


def lenient_loss(
    logits: Float[Array, "queries answers"], log_weight: Float[ArrayLike, " *answers"], batch: Batch, leniency: float
) -> Float[Array, ""]:
    """Return Zhang and Sabuncu's (2018) generalised cross-entropy, with k = `leniency`. At 0 it is the usual one.

        (21) loss = (1 - p^k) / k,  where p is the answer's entry in softmax(logits / (1 - k))

    An answer that the history cannot predict has a bounded loss, so the weights go to those that can be ranked well.
    The loss is least at probabilities that are too sharp by the power 1 / (1 - k). It therefore gets logits that are
    sharpened by as much, and the model's own stay calibrated. `log_weight` says how many entities a column stands for.
    """
    if not leniency:
        return batch.cross_entropy(logits + log_weight)
    log_p = batch.log_likelihood(logits / (1 - leniency) + log_weight)
    return jnp.average(-jnp.expm1(leniency * log_p) / leniency, weights=batch.weight)


class SampledEntities(NamedTuple):
    """The entities of one training step on a large graph: its subjects, its answers, and a sample of the others.

    Each is drawn with its own probability, and counts 1 / that probability. Sums over the sample then have no bias.
    """

    ids: Int[Array, " sample"]
    """The sorted ids of the sample. Padding lies past the last entity."""
    log_weight: Float[Array, " sample"]
    """The log of how many entities each stands for. Subjects and answers are always there, and count once."""
    is_present: Bool[Array, " entities"]
    drawn_weight: Float[Array, " entities"]
    """1 / probability for a drawn entity, and else 0. Being an answer must not make a partner count in the query."""

    def restricted(self, asked: Neighbourhood) -> Neighbourhood:
        """Remove the partners and the paths that lead out of the sample."""
        partner, paths = asked.pairs.entity, asked.edges.paths
        pairs = asked.pairs._replace(
            valid=asked.pairs.valid & self.is_present[partner], weight=self.drawn_weight[partner]
        )
        if paths is not None:
            paths = paths._replace(valid=paths.valid & self.is_present[paths.fact[..., OBJECT]])
        return asked._replace(edges=asked.edges._replace(paths=paths), pairs=pairs)


def sample_candidates(
    key: Key[Array, ""], batch: Batch[Neighbourhood], entities: int, candidates: int
) -> SampledEntities:
    """Draw half of the candidates uniformly, and half by how close they are to the batch's subjects."""
    root = jnp.sqrt(_closeness(batch.queries, entities))  # The root spreads the draws over more of them.
    probability = (candidates / 2 * (1 / entities + root / root.sum().clip(min=1))).clip(max=1)
    is_drawn = jax.random.uniform(key, (entities,)) < probability
    needed = jnp.concatenate([batch.queries.subject, batch.answer])
    is_needed = jnp.zeros(entities, bool).at[needed].set(True)

    size = min(len(needed) + candidates + _SPARE_DEVIATIONS * math.isqrt(candidates + 1), entities)
    is_present = is_drawn | is_needed
    place = jnp.where(is_present, jnp.cumsum(is_present) - 1, size)
    ids = jnp.full(size, entities).at[place].set(jnp.arange(entities), mode="drop")
    log_weight = jnp.where(is_needed[ids], 0, -jnp.log(probability[ids]))
    return SampledEntities(
        ids, jnp.where(ids < entities, log_weight, _PADDING_LOGIT), place < size, is_drawn / probability
    )


def _closeness(asked: Neighbourhood, entities: int) -> Float[Array, " entities"]:
    """Sum each entity's closeness to the queries, which each give about 1 to partners and up to 1 to paths' ends."""
    shares = asked.pairs.shares(jnp.size(asked.subject)).mean(axis=1)
    closeness = jax.ops.segment_sum(shares, asked.pairs.entity, entities)
    if (paths := asked.edges.paths) is not None:
        closeness = closeness.at[paths.fact[..., OBJECT]].add(paths.valid / PATHS)
    return closeness
