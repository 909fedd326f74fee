"""The interface of a scoring model: look rows up, then score them.

A model only ever answers (subject, relation, ?, time). A query for the subject comes as one for the object
under the inverse relation, whose id is `relation + sizes.relations`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from tkg_jax._util.errors import require
from tkg_jax._util.hardware import accelerator_bytes
from tkg_jax._util.maths import cubed, score_entities
from tkg_jax._util.settings import Count, Dropout, is_zero
from tkg_jax._util.sharding import AXIS, by_entity
from tkg_jax.data.features import Features

Rows = Float[Array, "batch width"]
Ids = Int[Array, " batch"]
Candidates = Float[Array, "#batch candidates width"]
Scores = Float[Array, "batch candidates"]
Recipe = Mapping[str, Any]
"""Changes to the settings, by name."""

EXACT_GENERATOR: Recipe = dict(generator_gradient="exact", correct_proposal=True)
"""Settings that give the generator its exact gradient. They suit a critic that scores all entities cheaply."""

NARROW_BELOW = 50
"""Below this `dim`, some models can fail to learn from their authors' initial weights, and start from others."""

_CHUNK_VALUES_ON_CPU = 2**22
"""The most values of [batch, entities, width] that `in_chunks` holds at once on a CPU."""
_BYTES_PER_CHUNK_VALUE = 256
"""An accelerator's chunk has one value for this many bytes of its memory. Large chunks need fewer kernel launches."""


@dataclass(frozen=True)
class Sizes:
    """The numbers of entities, relations (without their inverses) and times that a scoring model is built for."""

    entities: int
    relations: int
    times: int
    dates: tuple[tuple[int, int, int], ...] | None = None
    """The year, month and day of each time, where the data has a calendar."""
    packed_edges: bytes = field(default=b"", repr=False)
    """The bytes of `edges`. A model is a static argument of compiled code, so its fields must be hashable."""
    features: Features = field(default=Features(), repr=False)

    @property
    def edges(self) -> Int[np.ndarray, "edges 3"]:
        """Return the distinct training triples and their inverses. Only a model with `reads_graph` has any."""
        return np.frombuffer(self.packed_edges, np.int32).reshape(-1, 3)

    def with_edges(self, facts: Int[np.ndarray, "facts columns"]) -> "Sizes":
        """Return a copy whose `edges` are the distinct triples of these facts."""
        return replace(self, packed_edges=np.unique(facts[:, :3], axis=0).astype(np.int32).tobytes())


class WholeBatch(NamedTuple):
    """What batch normalisation needs from a training step: which queries are padding, and the devices' axis."""

    weight: Float[Array, " batch"]
    """Each query's weight, which is 0 for padding."""
    axis_name: str | None


class ScoringModel(nn.Module):
    """The base class of completion models. A subclass makes `self.entity` in `setup`, and defines `query` and `match`.

    Its own fields become settings. Parameters with a row per entity belong in `self.entity`.

    Attributes:
        sizes: those of the data.
        dim: the number of an embedding's coordinates.
        dropout: the share of the entries that `drop` masks in training.
    """

    sizes: Sizes
    dim: Count = 100
    dropout: Dropout = 0.0

    reads_time: ClassVar[bool] = True
    """Whether a score depends on the time. A static model can be asked about any time, seen or not."""
    reads_graph: ClassVar[bool] = False
    """Whether `setup` computes `self.entity` from `sizes.edges`. Ranking then computes that table only once."""
    moves_entities: ClassVar[bool] = False
    """Whether the entities' embeddings depend on the time, so that `score_all` is far quicker for a batch of one time.
    """
    defaults: ClassVar[Recipe] = {}
    """The model's default recipe: changes to `CompletionSettings`."""
    wgan_defaults: ClassVar[Recipe] = {}
    """The model's changes to the wgan recipe."""
    wasserstein_defaults: ClassVar[Recipe] = {}
    """The model's changes to the wasserstein recipe."""
    published: ClassVar[Mapping[str, Recipe]] = {}
    """The settings that the model's authors give, by the name of a benchmark. Other data gets the first."""

    def query(self, subject: Rows, relation: Ids, time: Ids) -> PyTree:
        """Return the part of the score that does not depend on the candidate. Each array's first axis is the batch."""
        raise NotImplementedError

    def match(self, query: PyTree, objects: Candidates) -> Scores:
        """Return the score of each candidate object for its query. Higher is better.

        The query's arrays come with a second axis of length 1, so that they broadcast against the candidates.
        """
        raise NotImplementedError

    def entity_table(self) -> Float[Array, "entities width"]:
        """Return the table with a row per entity: the one that `encode` has precomputed, or else `self.entity`."""
        return self.get_variable("encoded", "entity", self.entity)

    def encode(self) -> dict[str, PyTree]:
        """Return the arrays that ranking computes once from the weights, and then binds as the collection `encoded`."""
        return {"entity": self.entity_table()} if self.reads_graph else {}

    def encoded(self, name: str) -> PyTree:
        """Return one of the arrays of `encode`: the precomputed one if it is bound, or else a new one."""
        return self.get_variable("encoded", name) if self.has_variable("encoded", name) else self.encode()[name]

    @property
    def entity_features(self) -> Float[Array, "entities width"]:
        """Return the graph's features, a row for each entity. An entity without features has zeros."""
        return jnp.asarray(self.sizes.features.of_entities(self.sizes.entities))

    @property
    def relation_features(self) -> Float[Array, "relations width"]:
        """Return the graph's features, a row for each relation id. An inverse has its relation's row."""
        return jnp.asarray(self.sizes.features.of_relations(2 * self.sizes.relations))

    def lookup(self, entities: Int[Array, "*n"] | Float[Array, "*n entities"]) -> Float[Array, "*n width"]:
        """Return the entities' rows. Given soft one-hot weights in place of ids, return mixtures of rows."""
        table = self.entity_table()
        return entities @ table if jnp.issubdtype(entities.dtype, jnp.floating) else table[entities]

    def score(self, subject: Rows, relation: Ids, time: Ids, objects: Candidates) -> Scores:
        """Return each query's scores of its own candidate objects, which are given as rows."""
        return self._checked_match(_with_candidate_axis(self.query(subject, relation, time)), objects)

    def score_all(self, subject: Rows, relation: Ids, time: Ids | Int[Array, ""]) -> Scores:
        """Return each query's scores of all entities. `time` is a scalar if the whole batch has the same time."""
        query = _with_candidate_axis(self.query(subject, relation, jnp.broadcast_to(time, relation.shape)))
        return in_chunks(lambda rows: self._checked_match(query, rows[None]), self.entity_table(), len(subject))

    def score_shared(self, subject: Rows, relation: Ids, time: Ids, rows: Float[Array, "candidates width"]) -> Scores:
        """Return each query's scores of candidate rows that the whole batch shares.

        No gradient is taken through these scores, so a subclass may compute them in a quicker way.
        """
        return self.score(subject, relation, time, rows[None])

    def _checked_match(self, query: PyTree, objects: Candidates) -> Scores:
        scores = self.match(query, objects)
        expected = max(len(rows) for rows in [objects, *jax.tree.leaves(query)]), objects.shape[1]
        found = jnp.shape(scores)
        require(found == expected, f"{type(self).__name__}.match must return shape {expected}, not {found}.")
        return scores

    def rank_all(self, subject: Rows, relation: Ids, time: Ids | Int[Array, ""]) -> Scores:
        """Return the scores of all entities that evaluation and prediction rank by. By default, those of training.

        A subclass that overrides this gets a scalar time, unless it also overrides `ranks_mixed_times`.
        """
        return self.score_all(subject, relation, time)

    @classmethod
    def ranks_mixed_times(cls) -> bool:
        """Return whether `rank_all` takes a batch whose queries have different times."""
        return not cls.moves_entities and cls.rank_all is ScoringModel.rank_all

    @nn.nowrap
    def in_epoch(self, epoch: int) -> "ScoringModel":
        """Return the variant of the model that this epoch trains, counting from 1. It must have the same parameters."""
        return self

    @nn.nowrap
    def restarts_optimizer(self, epoch: int) -> bool:
        """Return whether this epoch begins with a fresh optimizer state."""
        return False

    def embed(self, rows: Rows, time: Ids) -> Float[Array, "batch features"]:
        """Return the embeddings of these entities' rows at these times."""
        return rows

    def features(self, subject: Rows, relation: Ids, time: Ids) -> list[Float[Array, "batch _"]]:
        """Return the embeddings of the query that a generator concatenates, if this model is its backbone."""
        raise NotImplementedError

    def query_vector(self, subject: Rows, relation: Ids, time: Ids) -> Float[Array, "batch _"]:
        """Return the generator's input under `backbone="critic"`: by default, the first array of `query`."""
        return jax.tree.leaves(self.query(subject, relation, time))[0]

    def n3(self, subject: Rows, relation: Ids, time: Ids, answer: Rows) -> Float[Array, " batch"]:
        """Return each fact's N3 regulariser: by default, the summed absolute cubes of its two entities' embeddings."""
        return cubed(self.embed(subject, time)) + cubed(self.embed(answer, time))

    def roughness(self) -> Float[Array, ""] | None:
        """Return the temporal regulariser, which is how much neighbouring times differ.

        None if there is no time table.
        """
        return None

    def __call__(self, subject: Ids, relation: Ids, time: Ids, objects: Int[Array, "batch candidates"]) -> Scores:
        """Return each query's scores of its candidate objects, with all entities given by id."""
        return self.score(self.lookup(subject), relation, time, self.lookup(objects))

    def direction(self, relation: Ids) -> tuple[Ids, Bool[Array, "batch 1"]]:
        """Return each relation's id without its direction, and whether it was the inverse."""
        return relation % self.sizes.relations, (relation >= self.sizes.relations)[:, None]

    def signed(self, relation: Ids) -> tuple[Ids, Int[Array, "batch 1"]]:
        """Return each relation's id without its direction, and a sign: -1 if it was the inverse, else 1."""
        relation, inverse = self.direction(relation)
        return relation, jnp.where(inverse, -1, 1)

    def inverse_of(self, relation: Ids) -> Ids:
        """Return the id of each relation in the opposite direction."""
        return (relation + self.sizes.relations) % (2 * self.sizes.relations)

    def date(self, time: Int[Array, "*n"]) -> Int[Array, "*n 3"]:
        """Return the year, month and day of each time."""
        require(
            self.sizes.dates,
            f"{type(self).__name__} reads calendar dates, and this data has only step numbers. "
            f"Write its times as YYYY-MM-DD, or choose another model.",
        )
        return jnp.array(self.sizes.dates)[time]

    @property
    def is_training(self) -> bool:
        """Return whether a training step is updating this model. Dropout then acts, and `batch_stats` may change."""
        return self.has_rng("dropout")

    def whole_batch(self, size: int) -> WholeBatch | None:
        """Return the second argument of `BatchNorm` for a batch of this size. It is None outside training."""
        return self.get_variable("step", "batch", WholeBatch(jnp.ones(size), None)) if self.is_training else None

    def drop(self, values: Float[Array, "*n"]) -> Float[Array, "*n"]:
        """Apply dropout in training, and return the values unchanged otherwise."""
        if is_zero(self.dropout) or not self.is_training:
            return values
        keep = jax.random.bernoulli(self.make_rng("dropout"), 1 - self.dropout, values.shape)
        return jnp.where(keep, values / (1 - self.dropout), 0)


class ProductModel(ScoringModel):
    """A model whose score is the dot product of its query vector with the object's row."""

    wgan_defaults: ClassVar[Recipe] = EXACT_GENERATOR

    def match(self, query: Float[Array, "batch 1 width"], objects: Candidates) -> Scores:
        return jnp.sum(query * objects, axis=-1)

    def score_all(self, subject: Rows, relation: Ids, time: Ids | Int[Array, ""]) -> Scores:
        return score_entities(
            self.query(subject, relation, jnp.broadcast_to(time, relation.shape)), self.entity_table()
        )

    def score_shared(self, subject: Rows, relation: Ids, time: Ids, rows: Float[Array, "candidates width"]) -> Scores:
        return score_entities(self.query(subject, relation, time), rows)


def in_chunks(
    score: Callable[[Float[Array, "chunk width"]], Scores], table: Float[Array, "entities width"], batch: int
) -> Scores:
    """Apply `score` to the table in chunks, so that [batch, entities, width] is never stored, even for gradients."""
    memory = accelerator_bytes()
    values_per_chunk = memory // _BYTES_PER_CHUNK_VALUE if memory else _CHUNK_VALUES_ON_CPU
    devices = jax.sharding.get_abstract_mesh().shape.get(AXIS, 1)
    # Where the table is sharded, each piece takes as many rows from every device.
    by_device = _in_equal_parts(table, devices, axis=0)
    chunks = min(-(-batch * by_device[0].size // values_per_chunk), by_device.shape[1])
    pieces = _in_equal_parts(by_device, chunks, axis=1).swapaxes(0, 1).reshape(chunks, -1, table.shape[1])
    scores = jax.lax.map(jax.checkpoint(score), by_entity(pieces, axis=1))
    in_order = scores.reshape(chunks, batch, devices, -1).transpose(1, 2, 0, 3).reshape(batch, devices, -1)
    return in_order[..., : by_device.shape[1]].reshape(batch, -1)[:, : len(table)]


def _in_equal_parts(values: Array, parts: int, axis: int) -> Array:
    """Reshape one axis into [parts, the rest], after padding it with zeros to a multiple of `parts`."""
    padding = [(0, -size % parts if other == axis else 0) for other, size in enumerate(values.shape)]
    return jnp.pad(values, padding).reshape(*values.shape[:axis], parts, -1, *values.shape[axis + 1 :])


def _with_candidate_axis(query: PyTree) -> PyTree:
    return jax.tree.map(lambda values: values[:, None], query)
