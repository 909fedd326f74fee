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
from tkg_jax._util.maths import against, cubed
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
"""The generator's best settings, for a critic that scores all entities cheaply."""

_CHUNK_VALUES_ON_CPU = 2**22
_BYTES_PER_CHUNK_VALUE = 256
"""Of an accelerator's memory. Its chunks are large, since each costs launches."""


@dataclass(frozen=True)
class Sizes:
    """The numbers of entities, relations (without their inverses) and times that a scoring model is built for."""

    entities: int
    relations: int
    times: int
    dates: tuple[tuple[int, int, int], ...] | None = None
    """The year, month and day of each time, where the data has a calendar."""
    packed_edges: bytes = field(default=b"", repr=False)
    """`edges`, in a form that compiled code can hash."""
    features: Features = field(default=Features(), repr=False)

    @property
    def edges(self) -> Int[np.ndarray, "edges 3"]:
        """The distinct training triples and their inverses, for a model that `reads_graph`."""
        return np.frombuffer(self.packed_edges, np.int32).reshape(-1, 3)

    def with_edges(self, facts: Int[np.ndarray, "facts columns"]) -> "Sizes":
        return replace(self, packed_edges=np.unique(facts[:, :3], axis=0).astype(np.int32).tobytes())


class WholeBatch(NamedTuple):
    """What a training step knows of its batch, and a model does not."""

    weight: Float[Array, " batch"]
    """0 for padding."""
    axis_name: str | None


class ScoringModel(nn.Module):
    """A subclass makes `self.entity`, a row per entity, in `setup`, and defines `query` and `match`.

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
    """A static model gives the same answer at every time, seen or not."""
    reads_graph: ClassVar[bool] = False
    """Whether `setup` computes `self.entity` from `sizes.edges`. Ranking then does so only once."""
    moves_entities: ClassVar[bool] = False
    """Whether `score_all` is far quicker for a batch of one time, as the entities' table is then embedded once."""
    defaults: ClassVar[Recipe] = {}
    """The model's default recipe: changes to `CompletionSettings`."""
    wgan_defaults: ClassVar[Recipe] = {}
    """The model's changes to the wgan recipe."""
    wasserstein_defaults: ClassVar[Recipe] = {}
    """The model's changes to the wasserstein recipe."""
    published: ClassVar[Mapping[str, Recipe]] = {}
    """The settings that the model's authors give, by the name of a benchmark. Other data gets the first."""

    def query(self, subject: Rows, relation: Ids, time: Ids) -> PyTree:
        """Everything that does not depend on the candidate. Each array has the batch as its first axis."""
        raise NotImplementedError

    def match(self, query: PyTree, objects: Candidates) -> Scores:
        """Higher is better. The query's arrays come with a second axis of length 1, to broadcast."""
        raise NotImplementedError

    def entity_table(self) -> Float[Array, "entities width"]:
        """All look-ups go through here. The variable `encoded/entity`, if given, stands in for the model's rows."""
        return self.get_variable("encoded", "entity", self.entity)

    def encode(self) -> dict[str, PyTree]:
        """What ranking computes only once from the weights. It is bound as the collection `encoded`."""
        return {"entity": self.entity_table()} if self.reads_graph else {}

    def encoded(self, name: str) -> PyTree:
        """An entry of `encode`, which is computed now unless it is bound."""
        return self.get_variable("encoded", name) if self.has_variable("encoded", name) else self.encode()[name]

    @property
    def entity_features(self) -> Float[Array, "entities width"]:
        """The graph's features, a row for each entity. One without features has zeros."""
        return jnp.asarray(self.sizes.features.of_entities(self.sizes.entities))

    @property
    def relation_features(self) -> Float[Array, "relations width"]:
        """The same for each relation id. An inverse has its relation's row."""
        return jnp.asarray(self.sizes.features.of_relations(2 * self.sizes.relations))

    def lookup(self, entities: Int[Array, "*n"] | Float[Array, "*n entities"]) -> Float[Array, "*n width"]:
        """Rows by id, or mixtures of rows by soft one-hot weights."""
        table = self.entity_table()
        return entities @ table if jnp.issubdtype(entities.dtype, jnp.floating) else table[entities]

    def score(self, subject: Rows, relation: Ids, time: Ids, objects: Candidates) -> Scores:
        return self._checked_match(_widen(self.query(subject, relation, time)), objects)

    def score_all(self, subject: Rows, relation: Ids, time: Ids | Int[Array, ""]) -> Scores:
        """Against every entity. A scalar time says that the batch shares it."""
        query = _widen(self.query(subject, relation, jnp.broadcast_to(time, relation.shape)))
        return in_chunks(lambda rows: self._checked_match(query, rows[None]), self.entity_table(), len(subject))

    def score_shared(self, subject: Rows, relation: Ids, time: Ids, rows: Float[Array, "candidates width"]) -> Scores:
        """Against rows that the whole batch shares. No gradient is taken, so an override may be far quicker."""
        return self.score(subject, relation, time, rows[None])

    def _checked_match(self, query: PyTree, objects: Candidates) -> Scores:
        scores = self.match(query, objects)
        expected = max(len(rows) for rows in [objects, *jax.tree.leaves(query)]), objects.shape[1]
        found = jnp.shape(scores)
        require(found == expected, f"{type(self).__name__}.match must return shape {expected}, not {found}.")
        return scores

    def rank_all(self, subject: Rows, relation: Ids, time: Ids | Int[Array, ""]) -> Scores:
        """The scores by which answers are ranked. An override gets a scalar time, unless `ranks_mixed_times`."""
        return self.score_all(subject, relation, time)

    @classmethod
    def ranks_mixed_times(cls) -> bool:
        """Whether queries of different times are ranked in one batch."""
        return not cls.moves_entities and cls.rank_all is ScoringModel.rank_all

    @nn.nowrap
    def in_epoch(self, epoch: int) -> "ScoringModel":
        """The model that this epoch trains, counting from 1. Another must have the same parameters."""
        return self

    @nn.nowrap
    def restarts_optimizer(self, epoch: int) -> bool:
        """Return whether this epoch begins with a fresh optimizer state."""
        return False

    def embed(self, rows: Rows, time: Ids) -> Float[Array, "batch features"]:
        """Entities as the model sees them at these times."""
        return rows

    def features(self, subject: Rows, relation: Ids, time: Ids) -> list[Float[Array, "batch _"]]:
        """The embeddings that a generator with this backbone concatenates."""
        raise NotImplementedError

    def query_vector(self, subject: Rows, relation: Ids, time: Ids) -> Float[Array, "batch _"]:
        """What a generator that follows this critic reads: by default, the first array of `query`."""
        return jax.tree.leaves(self.query(subject, relation, time))[0]

    def n3(self, subject: Rows, relation: Ids, time: Ids, answer: Rows) -> Float[Array, " batch"]:
        """The N3 regulariser of each fact. By default, the cubes of its entities' embeddings."""
        return cubed(self.embed(subject, time)) + cubed(self.embed(answer, time))

    def roughness(self) -> Float[Array, ""] | None:
        """The temporal regulariser: how much neighbouring times differ. None without a table of times."""
        return None

    def __call__(self, subject: Ids, relation: Ids, time: Ids, objects: Int[Array, "batch candidates"]) -> Scores:
        return self.score(self.lookup(subject), relation, time, self.lookup(objects))

    def direction(self, relation: Ids) -> tuple[Ids, Bool[Array, "batch 1"]]:
        """The relation without its direction, and whether it is the inverse."""
        return relation % self.sizes.relations, (relation >= self.sizes.relations)[:, None]

    def signed(self, relation: Ids) -> tuple[Ids, Int[Array, "batch 1"]]:
        """The relation without its direction, and -1 for the inverse, else 1."""
        relation, inverse = self.direction(relation)
        return relation, jnp.where(inverse, -1, 1)

    def inverse_of(self, relation: Ids) -> Ids:
        return (relation + self.sizes.relations) % (2 * self.sizes.relations)

    def date(self, time: Int[Array, "*n"]) -> Int[Array, "*n 3"]:
        require(
            self.sizes.dates,
            f"{type(self).__name__} reads calendar dates, and this data has only step numbers. "
            f"Write its times as YYYY-MM-DD, or choose another model.",
        )
        return jnp.array(self.sizes.dates)[time]

    @property
    def is_training(self) -> bool:
        """True in the model's own update, which brings a dropout key and lets `batch_stats` change."""
        return self.has_rng("dropout")

    def whole_batch(self, size: int) -> WholeBatch | None:
        """What `BatchNorm` needs for a batch of this size. None outside training."""
        return self.get_variable("step", "batch", WholeBatch(jnp.ones(size), None)) if self.is_training else None

    def drop(self, values: Float[Array, "*n"]) -> Float[Array, "*n"]:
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
        return against(self.query(subject, relation, jnp.broadcast_to(time, relation.shape)), self.entity_table())

    def score_shared(self, subject: Rows, relation: Ids, time: Ids, rows: Float[Array, "candidates width"]) -> Scores:
        return against(self.query(subject, relation, time), rows)


def in_chunks(
    score: Callable[[Float[Array, "chunk width"]], Scores], table: Float[Array, "entities width"], batch: int
) -> Scores:
    """Score a table piece by piece, so that [batch, entities, width] never exists, not even for gradients."""
    memory = accelerator_bytes()
    at_once = memory // _BYTES_PER_CHUNK_VALUE if memory else _CHUNK_VALUES_ON_CPU
    devices = jax.sharding.get_abstract_mesh().shape.get(AXIS, 1)
    # Where the table is sharded, each piece takes as many rows from every device.
    by_device = _in_equal_parts(table, devices, axis=0)
    chunks = min(-(-batch * by_device[0].size // at_once), by_device.shape[1])
    pieces = _in_equal_parts(by_device, chunks, axis=1).swapaxes(0, 1).reshape(chunks, -1, table.shape[1])
    scores = jax.lax.map(jax.checkpoint(score), by_entity(pieces, axis=1))
    in_order = scores.reshape(chunks, batch, devices, -1).transpose(1, 2, 0, 3).reshape(batch, devices, -1)
    return in_order[..., : by_device.shape[1]].reshape(batch, -1)[:, : len(table)]


def _in_equal_parts(values: Array, parts: int, axis: int) -> Array:
    """Split an axis in two, after padding it with zeros."""
    padding = [(0, -size % parts if other == axis else 0) for other, size in enumerate(values.shape)]
    return jnp.pad(values, padding).reshape(*values.shape[:axis], parts, -1, *values.shape[axis + 1 :])


def _widen(query: PyTree) -> PyTree:
    return jax.tree.map(lambda values: values[:, None], query)
