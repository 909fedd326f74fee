"""The interface of a forecaster: which past it reads, and how it scores.

The library does the rest: batches, shapes, devices, the cutoff, precision, memory checks and new entities.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, Key, PyTree

from tkg_jax._util.errors import require
from tkg_jax._util.hardware import accelerator_bytes
from tkg_jax._util.settings import Count, Positive, Settings
from tkg_jax.data.features import Features
from tkg_jax.data.graph import Graph, Side
from tkg_jax.data.shapes import COMPILING_A_STEP, choose_shapes
from tkg_jax.forecasting.history.view import Asked, Index, Shape, View
from tkg_jax.training.optimizers import Optimizer, Schedule

QueriesT = TypeVar("QueriesT")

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
    """The settings that all forecasters have. Subclass it to add settings, or to change the defaults."""

    dim: Count = 64
    batch_size: Count = 1024
    """The most distinct queries in a step."""
    learning_rate: Positive = 1e-3
    optimizer: Optimizer = "own"
    """Either the model's own optimizer, or the name of a registered one."""
    schedule: Schedule = "constant"
    """The course of the learning rate. It applies only if the optimizer is not the model's own."""

    traced: ClassVar[tuple[str, ...]] = ("learning_rate",)
    """The numbers that a model gets as traced scalars, so that runs with other values share its compiled code."""


class Batch(NamedTuple, Generic[QueriesT]):
    """Queries from one snapshot, with the facts that answer them.

    Attributes:
        queries: the distinct queries. In a forecaster's `loss` they are what its `query` gets.
        row: `[facts]`, each fact's query.
        answer: `[facts]`, each fact's answer.
        weight: `[facts]`, 1 for a fact and 0 for padding.
    """

    queries: QueriesT
    row: Int[ArrayLike, " facts"]
    answer: Int[ArrayLike, " facts"]
    weight: Float[ArrayLike, " facts"]

    def log_likelihood(self, logits: Float[Array, "queries answers"]) -> Float[Array, " facts"]:
        """Return the log probability of each fact under the softmax of its query's logits."""
        return logits[self.row, self.answer] - jax.nn.logsumexp(logits, axis=1)[self.row]

    def cross_entropy(self, logits: Float[Array, "queries answers"]) -> Float[Array, ""]:
        """Return the weighted mean of the facts' negative log-likelihood."""
        return -jnp.average(self.log_likelihood(logits), weights=self.weight)

    def facts_per_query(self) -> Float[Array, " queries"]:
        """Return the summed weight of each query's facts, which is 0 for a query that is padding."""
        return jax.ops.segment_sum(jnp.asarray(self.weight), self.row, len(self.queries.subject))  # type: ignore[attr-defined]


class Outcome(NamedTuple):
    """The result of a forecaster's step on one batch.

    Attributes:
        loss: the mean over the batch's facts.
        statistics: the collection "batch_stats" after this batch, to merge into the parameters. It may be empty.
        state: the carried state at the batch's cutoff, or None if the model carries none.
        metrics: the further scalars that the model's `loss` returned, by name.
    """

    loss: Float[Array, ""]
    statistics: PyTree
    state: PyTree
    metrics: Metrics


@dataclass(frozen=True, kw_only=True)
class Batching:
    """How snapshots become training steps. A subclass may divide, order or cut off their history in its own way."""

    cut: Literal["queries", "facts"] = "queries"
    """What `batch_size` counts. Distinct queries are dealt out evenly. Facts are cut in their given order."""
    shuffle: bool = True
    skip_first: bool = True
    """Leave out the first snapshot, which has no history to learn from."""
    answers: int | None = None
    """About how many logits a query has in training, if that is not all of them."""
    max_shapes: int = field(default_factory=lambda: 1 if accelerator_bytes() else 3)
    """The most shapes for each side's batches. On an accelerator, switching between shapes stalls the host."""
    compiling: float = 5 * COMPILING_A_STEP
    """The work of compiling the step for one more shape, in logits."""
    choose_shapes: Callable[..., Any] = choose_shapes
    """How the shapes are chosen. Dropout draws for padding too, so another choice changes a seed's result."""

    def divide(
        self, snapshots: Sequence[Asked], index: Index, batch_size: int
    ) -> Iterator[tuple[int, Int[np.ndarray, " queries"]]]:
        """Yield each snapshot's number of steps and its queries' positions. Position p goes to step p % steps."""
        for asked in snapshots:
            yield math.ceil(np.size(asked.subject) / batch_size), np.arange(np.size(asked.subject))

    def order(self, steps: int, epoch: int, rng: np.random.Generator) -> Int[np.ndarray, " steps"]:
        """Return the order in which a shuffled epoch takes its steps, which are numbered by time."""
        return rng.permutation(steps)

    def cutoff(self, time: int, rng: np.random.Generator) -> int:
        """Return the time at which the history ends for a step on the snapshot of this time."""
        rng.random()  # The dropout keys of a seed, and so the published results, depend on this draw.
        return time


class Forecaster(nn.Module):
    """A subclass makes its weights in `setup`, and defines `view`, `encode`, `query` and `match`.

    A model whose scores do not split in that way defines `view`, `log_probabilities` and `loss` instead.

    It answers only (subject, relation, ?, time). A query for the subject comes under the inverse relation, whose id is
    `relation + relations // 2`. Dropout gets its key under the name "dropout", in training only, and the collection
    "batch_stats" is kept from step to step.
    """

    entities: int
    relations: int
    """The number of relations. It counts their inverses too, unless the model has a `side`."""
    settings: ForecasterSettings = ForecasterSettings()
    side: Side | None = None
    """The side that this module answers for. The library sets it if the model has `sides`."""
    features: Features = Features()
    """The graph's feature tables, which the library sets. Read them as `entity_features` and `relation_features`."""
    axis_name: str | None = None
    """The axis of the devices, while several share a batch. Statistics of the batch must be summed over it."""

    by_data: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Changes to the default settings, by the name of a benchmark."""
    newcomers: ClassVar[Literal["mean", "constant"]] = "mean"
    """What the weights of an entity or relation start as when it is first observed: the others' mean, or zero."""
    ignores_spare_entities: ClassVar[bool] = False
    """Whether entities without name, facts or weights leave the others' logits as they are.

    After `observe`, scoring then adds such dummy entities, so that a few new ones need no new compilation.
    """

    reads_side: ClassVar[bool] = True
    """Whether a model with `sides` treats subjects and objects differently.

    If not, both modules get the side "object", and so share their compiled code. Their facts and weights still differ.
    """

    shards_entities: ClassVar[bool] = False
    """Whether several devices each get a slice of the entities, and not a share of the queries.

    That suits a model whose work is mostly on tables with a row per entity.
    """

    @classmethod
    def defaults_for(cls, graph: Graph) -> Mapping[str, Any]:
        """Return the changes to the default settings for a new run on this graph."""
        return cls.by_data.get(graph.name.lower(), {})

    def view(self) -> View:
        """Return the part of the history that the model reads. `Views` combines several."""
        raise NotImplementedError

    def encode(self, past: PyTree) -> PyTree:
        """Compute what all queries with one cutoff share. In scoring it runs once per cutoff."""
        return None

    def query(self, encoded: PyTree, asked: PyTree) -> PyTree:
        """Compute everything about each query that does not depend on the candidate."""
        raise NotImplementedError

    def match(self, encoded: PyTree, query: PyTree, candidates: Candidates) -> Float[Array, "queries candidates"]:
        """Return the logits. `candidates` indexes the entities: their ids in the graph, or a slice of all."""
        raise NotImplementedError

    # Training.

    def loss(self, past: PyTree, batch: Batch) -> Loss:
        """Return the mean loss over the batch's facts. `batch.queries` is what `query` gets.

        It may also return `(loss, metrics)`, with further scalars by name. The log gets their means over the facts.
        """
        return batch.cross_entropy(self.match_all(self.encode(past), batch.queries))

    @nn.nowrap
    def pure_step(
        self, params: PyTree, past: PyTree, batch: Batch, dropout_key: Key[Array, ""] | None, state: PyTree
    ) -> Outcome:
        """Return the loss that training differentiates, as a function of the variables. By default, apply `loss`."""

        def advance_and_score(model: Forecaster) -> tuple[Float[Array, ""], Metrics, PyTree]:
            if not model.carries_state():
                return *model.loss_and_metrics(past, batch), None
            later = model.checked_advance(state, past)
            return *model.loss_and_metrics(later, batch), later

        rngs = {} if dropout_key is None else {"dropout": dropout_key}
        (loss, metrics, later), statistics = self.apply(
            params, method=advance_and_score, rngs=rngs, mutable="batch_stats"
        )
        return Outcome(loss, statistics, later, metrics)

    def optimizer(self, steps: Int[ArrayLike, ""]) -> optax.GradientTransformation:
        """Return the optimizer. `steps`, the length of the whole training, is traced so that runs share their code."""
        return optax.adam(self.settings.learning_rate)

    def batching(self) -> Batching:
        return Batching()

    def sides(self) -> tuple[Side, ...]:
        """Return the sides that each get their own weights and oriented facts. By default one model serves both."""
        return ()

    def held_floats(self, shape: Shape, rows: int) -> int:
        """Estimate the floats that a step holds beside its logits, when its view reads this many rows."""
        return HELD_COPIES * self.settings.dim * rows

    # State that is carried through time.

    def start(self) -> PyTree:
        """Return the state before the first snapshot."""
        return None

    def advance(self, state: PyTree, past: PyTree) -> PyTree:
        """Return the state after one more snapshot, the last in `past`. `encode` then gets it in place of `past`."""
        raise NotImplementedError

    @classmethod
    def carries_state(cls) -> bool:
        return cls.defines("advance")

    # Using a trained model.

    def log_probabilities(self, encoded: PyTree, asked: PyTree) -> Float[Array, "queries answers"]:
        return self.log_softmax(self.match_all(encoded, asked))

    def explain(self, encoded: PyTree, asked: PyTree) -> Float[Array, "queries answers"]:
        """Return the share of each answer's score that a copy mode gives it, from 0 to 1."""
        raise NotImplementedError

    def entity_vectors(self, encoded: PyTree) -> Float[Array, "entities features"]:
        """Return the entities' vectors, which `embeddings` exports and the plots show."""
        raise NotImplementedError

    def relation_vectors(self) -> Float[Array, "relations features"]:
        raise NotImplementedError

    # Helpers for subclasses, and for the library.

    @property
    def answers(self) -> int:
        return self.relations if self.side == "relation" else self.entities

    @property
    def entity_features(self) -> Float[Array, "entities width"]:
        """The graph's features, a row for each entity. One without features has zeros."""
        return jnp.asarray(self.features.of_entities(self.entities))

    @property
    def relation_features(self) -> Float[Array, "relations width"]:
        """The graph's features, a row for each relation. An inverse has its relation's row."""
        return jnp.asarray(self.features.of_relations(self.relations))

    @classmethod
    def defines(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Forecaster, method)

    @classmethod
    def missing_methods(cls) -> list[str]:
        """Return the names of the required methods that this class does not define."""
        scores_whole_rows = cls.defines("log_probabilities") and (cls.defines("loss") or cls.defines("pure_step"))
        required = ["view"] if scores_whole_rows else ["view", "encode", "query", "match"]
        for_state = ["encode", "start"] if cls.carries_state() else []
        return [name for name in dict.fromkeys(required + for_state) if not cls.defines(name)]

    def log_softmax(self, logits: Float[Array, "queries answers"]) -> Float[Array, "queries answers"]:
        """Normalise over the answers, less any newcomers that have had no fact before the cutoff.

        A model that mixes several softmaxes must use this for each, or an entity added later would change their shares.
        """
        if not self.has_variable(*KNOWN_ANSWERS):
            return jax.nn.log_softmax(logits)
        return logits - jax.nn.logsumexp(logits, axis=1, keepdims=True, where=self.get_variable(*KNOWN_ANSWERS))

    def match_all(self, encoded: PyTree, asked: PyTree) -> Float[Array, "queries answers"]:
        logits = self.match(encoded, self.query(encoded, asked), ALL)
        return self.checked("match", logits, (len(asked.subject), self.answers))

    def loss_and_metrics(self, past: PyTree, batch: Batch) -> tuple[Float[Array, ""], Metrics]:
        """Call `loss`, check its result, and return the loss and the metrics, of which there may be none."""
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

    def checked_advance(self, state: PyTree, past: PyTree) -> PyTree:
        return self.checked("advance", self.advance(state, past), jax.tree.map(jnp.shape, state))

    def checked(self, method: str, result: PyTree, expected: PyTree) -> PyTree:
        """Refuse a method's result unless it has the expected shape, or tree of shapes."""
        found = jax.tree.map(jnp.shape, result)
        require(found == expected, f"{type(self).__name__}.{method} must return shape {expected}, not {found}.")
        return result
