"""The interface of a forecaster: which past it reads, and how it scores.

The library does the rest: batches, shapes, devices, the cutoff, precision, memory checks and growth.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from tkg_jax._util.errors import require
from tkg_jax._util.hardware import accelerator_bytes
from tkg_jax._util.settings import Count, Positive, Settings
from tkg_jax.data.features import Features
from tkg_jax.data.graph import Graph, Side
from tkg_jax.data.shapes import COMPILING_A_STEP
from tkg_jax.forecasting.history.view import Shape, View
from tkg_jax.training.optimizers import Optimizer, Schedule

REQUIRED = "view", "encode", "query", "match"

Candidates = Int[Array, " candidates"] | slice
ALL = slice(None)

Metrics = dict[str, Float[Array, ""]]
Loss = Float[Array, ""] | tuple[Float[Array, ""], Metrics]
"""What a forecaster's `loss` returns: the loss, alone or with further metrics by name."""
_IN_EVERY_LOG = "epoch", "loss", "devices", "train_seconds", "valid", "valid_seconds", "fingerprint"

KNOWN_ANSWERS = "scoring", "known_answers"
"""The collection and name of a mask, which scoring adds to the variables if some answers are newcomers."""

HELD_COPIES = 8
"""About how many vectors a step and its gradient hold for each row that a view reads."""


@dataclass(frozen=True, kw_only=True)
class ForecasterSettings(Settings):
    """Subclass it to add settings, or to change the defaults."""

    dim: Count = 64
    batch_size: Count = 1024
    """The most distinct queries in a step."""
    learning_rate: Positive = 1e-3
    optimizer: Optimizer = "own"
    """The model's own, or a registered one in its place."""
    schedule: Schedule = "constant"
    """Of the learning rate, under an optimizer that is not the model's own."""

    traced: ClassVar[tuple[str, ...]] = ("learning_rate",)
    """Only a forecaster's `optimizer` may read these: its other methods are compiled without them."""


class Batch(NamedTuple):
    """Queries from one snapshot, with the facts that answer them.

    Attributes:
        queries: the distinct queries. In a forecaster's `loss` they are what its `query` gets.
        row: `[facts]`, each fact's query.
        answer: `[facts]`, each fact's answer.
        weight: `[facts]`, 1 for a fact and 0 for padding.
    """

    queries: Any
    row: Int[ArrayLike, " facts"]
    answer: Int[ArrayLike, " facts"]
    weight: Float[ArrayLike, " facts"]

    def log_likelihood(self, logits: Float[Array, "queries answers"]) -> Float[Array, " facts"]:
        """The log probability of each fact under the softmax of its query's logits."""
        return logits[self.row, self.answer] - jax.nn.logsumexp(logits, axis=1)[self.row]

    def cross_entropy(self, logits: Float[Array, "queries answers"]) -> Float[Array, ""]:
        """The weighted mean of the facts' negative log-likelihood."""
        return -jnp.average(self.log_likelihood(logits), weights=self.weight)

    def facts_per_query(self) -> Float[Array, " queries"]:
        """The summed weight of each query's facts. A query that is padding has none."""
        return jax.ops.segment_sum(jnp.asarray(self.weight), self.row, len(self.queries.subject))


@dataclass(frozen=True, kw_only=True)
class Batching:
    """How snapshots become steps."""

    cut: Literal["queries", "facts"] = "queries"
    """What `batch_size` counts. Distinct queries are dealt out evenly. Facts are cut in their given order."""
    shuffle: bool = True
    latest_last: bool = False
    """Shuffle epochs after the first only loosely, so that training ends on the times nearest to the future."""
    skip_first: bool = True
    """Leave out the first snapshot, which has no history to learn from."""
    max_edges: float = math.inf
    """The most edges that a step's queries read on their own, unless one query alone reads more."""
    answers: int | None = None
    """About how many logits a query has in training, if that is not all of them."""
    stale_share: float = 0
    """The share of steps whose history ends early, by up to `max_staleness` times."""
    max_staleness: int = 0
    max_shapes: int = field(default_factory=lambda: 1 if accelerator_bytes() else 3)
    """On an accelerator, choosing between steps that hold a loop would make the host wait."""
    compiling: float = 5 * COMPILING_A_STEP
    """The work of compiling the step for one more shape, in logits."""


class Forecaster(nn.Module):
    """A subclass makes its weights in `setup`, and defines `view`, `encode`, `query` and `match`.

    It answers only (subject, relation, ?, time). A query for the subject comes under the inverse relation, whose id is
    `relation + relations // 2`. Dropout gets its key under the name "dropout", in training only, and the collection
    "batch_stats" is kept from step to step.
    """

    entities: int
    relations: int
    """With their inverses, unless the model has a `side`."""
    settings: ForecasterSettings = ForecasterSettings()
    side: Side | None = None
    """Set by the library for a model that asks for `sides`."""
    features: Features = Features()
    """Set by the library. Read them as `entity_features` and `relation_features`."""
    axis_name: str | None = None
    """Set by the library while several devices share a batch. Statistics of the batch are sums over this axis."""

    by_data: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Changes to the default settings, by the name of a benchmark."""
    newcomers: ClassVar[Literal["mean", "constant"]] = "mean"
    """What the weights of an entity or relation start as when it is first observed: the others' mean, or zero."""
    ignores_spare_entities: ClassVar[bool] = False
    """Whether entities without name, facts or weights leave the others' logits as they are.

    After `observe`, scoring then pads the entities with such, so that a few new names need no new compilation.
    """

    shards_entities: ClassVar[bool] = False
    """Whether several devices each get a slice of the entities, and not a share of the queries.

    That suits a model whose work is mostly on tables with a row per entity.
    """

    @classmethod
    def defaults_for(cls, graph: Graph) -> Mapping[str, Any]:
        """Changes to the default settings for a new run on this graph."""
        return cls.by_data.get(graph.name.lower(), {})

    def view(self) -> View:
        """The part of the history that the model reads. `Views` combines several."""
        raise NotImplementedError

    def encode(self, past: PyTree) -> PyTree:
        """What all queries with one cutoff share. In scoring it runs once per cutoff."""
        raise NotImplementedError

    def query(self, encoded: PyTree, asked: PyTree) -> PyTree:
        """Everything about each query that does not depend on the candidate."""
        raise NotImplementedError

    def match(self, encoded: PyTree, query: PyTree, candidates: Candidates) -> Float[Array, "queries candidates"]:
        """Logits. `candidates` indexes the entities: their ids in the graph, or a slice of all."""
        raise NotImplementedError

    # Training.

    def loss(self, past: PyTree, batch: Batch) -> Loss:
        """The mean over the batch's facts. `batch.queries` is what `query` gets.

        It may also return `(loss, metrics)`, with further scalars by name. The log gets their means over the facts.
        """
        return batch.cross_entropy(self.match_all(self.encode(past), batch.queries))

    def optimizer(self, steps: Int[ArrayLike, ""]) -> optax.GradientTransformation:
        """`steps` is the length of the whole training. It is traced, so that any length shares compiled code."""
        return optax.adam(self.settings.learning_rate)

    def batching(self) -> Batching:
        return Batching()

    def sides(self) -> tuple[Side, ...]:
        """Sides that each get weights of their own, and facts by `orient`. By default one model serves both."""
        return ()

    def held_floats(self, shape: Shape, rows: int) -> int:
        """Roughly what a step holds beside its logits, when its view reads this many rows."""
        return HELD_COPIES * self.settings.dim * rows

    # State that is carried through time.

    def start(self) -> PyTree:
        """The state before the first snapshot."""
        return None

    def advance(self, state: PyTree, past: PyTree) -> PyTree:
        """The state after one more snapshot, which is the last in `past`. `encode` then gets it in place of `past`."""
        raise NotImplementedError

    @classmethod
    def carries_state(cls) -> bool:
        return cls.defines("advance")

    # Using a trained model.

    def log_probabilities(self, encoded: PyTree, asked: PyTree) -> Float[Array, "queries answers"]:
        return self.log_softmax(self.match_all(encoded, asked))

    def explain(self, encoded: PyTree, asked: PyTree) -> Float[Array, "queries answers"]:
        """For a model with a copy mode: how much of each answer's score is copied, from 0 to 1."""
        raise NotImplementedError

    def entity_vectors(self, encoded: PyTree) -> Float[Array, "entities features"]:
        """For `embeddings` and plots."""
        raise NotImplementedError

    def relation_vectors(self) -> Float[Array, "relations features"]:
        raise NotImplementedError

    # Provided.

    @property
    def answers(self) -> int:
        return self.relations if self.side == "relation" else self.entities

    @property
    def entity_features(self) -> Float[Array, "entities width"]:
        """The graph's features, a row for each entity. One without features has zeros."""
        return jnp.asarray(self.features.of_entities(self.entities))

    @property
    def relation_features(self) -> Float[Array, "relations width"]:
        """The same for each relation. An inverse has its relation's row."""
        return jnp.asarray(self.features.of_relations(self.relations))

    @classmethod
    def defines(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Forecaster, method)

    def log_softmax(self, logits: Float[Array, "queries answers"]) -> Float[Array, "queries answers"]:
        """Normalise over the answers, less any newcomers that have had no fact before the cutoff.

        A model that mixes several softmaxes takes each by this, or a later name would change their shares.
        """
        if not self.has_variable(*KNOWN_ANSWERS):
            return jax.nn.log_softmax(logits)
        return logits - jax.nn.logsumexp(logits, axis=1, keepdims=True, where=self.get_variable(*KNOWN_ANSWERS))

    def match_all(self, encoded: PyTree, asked: PyTree) -> Float[Array, "queries answers"]:
        logits = self.match(encoded, self.query(encoded, asked), ALL)
        return self.checked("match", logits, (len(asked.subject), self.answers))

    def loss_and_metrics(self, past: PyTree, batch: Batch) -> tuple[Float[Array, ""], Metrics]:
        """The result of `loss`, checked, in one form."""
        result, method = self.loss(past, batch), f"{type(self).__name__}.loss"
        has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        loss, metrics = result if has_metrics else (result, {})
        for name, value in metrics.items():
            require(
                isinstance(name, str) and name not in _IN_EVERY_LOG,
                f"{method} names a metric {name!r}. Choose a string that is none of {', '.join(_IN_EVERY_LOG)}.",
            )
            found = jax.tree.map(jnp.shape, value)
            require(
                found == () and value is not None, f"The metric {name} of {method} must have shape (), not {found}."
            )
        return self.checked("loss", loss, ()), {name: jnp.asarray(value, float) for name, value in metrics.items()}

    def checked(self, method: str, result: PyTree, expected: PyTree) -> PyTree:
        """Refuse a method's result unless it has the expected shape, or tree of shapes."""
        found = jax.tree.map(jnp.shape, result)
        require(found == expected, f"{type(self).__name__}.{method} must return shape {expected}, not {found}.")
        return result
