"""CyGNet: its network, its pure training step, and both as a `Forecaster`.

Zhu, Chen, Fan, Cheng and Zhang, "Learning from History", AAAI 2021: <https://arxiv.org/abs/2012.08492>.
For a query (s, r, ?) at step k, H marks the entities that answered (s, r) before. The numbers are the paper's.

    (2)    x          = [s; r; (k + 1) t]
    (3, 4) copy       = tanh(W_c x + b_c) - 100 (1 - H)
    (6)    generation = W_g x + b_g
    (9)    p          = alpha softmax(copy) + (1 - alpha) softmax(generation)
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import chex  # type: ignore[import-untyped]
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PyTree

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.maths import relu_xavier, score_entities, uniform
from tkg_jax._util.settings import Count, Positive, Share, Weight
from tkg_jax._util.sharding import paired_products
from tkg_jax.data.graph import ENTITY_SIDES, OBJECT, RELATION, SUBJECT, TIME, Facts, Side
from tkg_jax.data.shapes import split_shapes
from tkg_jax.forecasting.forecaster import Batch, Batching, Forecaster, ForecasterSettings, Outcome
from tkg_jax.forecasting.history.answers import HistoryColumns, SnapshotQueries, Vocabulary
from tkg_jax.training.optimizers import amsgrad
from tkg_jax.training.step import on_any_mesh

OUTSIDE = -100.0
"""Added to the logit of an entity that a mode should not choose."""

_PAPER_ALPHA = {"icews14s": 0.8, "icews14-renet": 0.8, "icews18": 0.8, "gdelt": 0.7}

FEW_SUBJECTS = 0.9
"""Above this many distinct subjects per query, sharing out their products costs more than it saves."""

_COMPILING = 8e9
"""The work of compiling the step for one more shape, in logits times `dim`. It pays off within ten epochs on a CPU."""
_MAX_EXPONENT = 80.0
"""A float32 holds e to this power."""

Logits = Float[Array, "queries answers"]
HistoryMatrix = Bool[ArrayLike, "queries answers"] | Float[ArrayLike, "queries answers"]
Alpha = Float[ArrayLike, ""] | Float[ArrayLike, " queries"]


@dataclass(frozen=True, kw_only=True)
class CyGNetSettings(ForecasterSettings):
    """CyGNet's settings, whose defaults are the paper's."""

    alpha: Share = 0.5
    """The weight of the copy mode. 1 is the ablation Copy-only and 0 is Generation-only."""
    generation_new: bool = False
    """The ablation Generation-new: the generation mode leaves the history out."""
    train_time: bool = False
    """Let the data train the time vector, as equation 2 reads. The authors' code does not."""
    predict_relations: bool = False
    """Train a third model, for (subject, ?, object)."""
    dense_history: bool = False
    """Train on the history matrix itself, and not on the list of its ones. The loss is the same, and slower."""
    dim: Count = 200
    batch_size: Count = 1024
    """The most facts in a step."""
    learning_rate: Positive = 1e-3
    regularisation: Weight = 0.01
    """The weight in the loss of the summed mean squares of the three embedding tables."""
    validate_from: Count = 6

    traced: ClassVar = "learning_rate", "alpha", "regularisation"

    def traced_values(self) -> dict[str, Any]:
        """Trace even a 0, so that the ablations share their compiled code with the full model."""
        return {name: getattr(self, name) for name in self.traced}


class SnapshotBatch(Batch[SnapshotQueries]):
    """The batch that `snapshot_step` takes: facts of one snapshot, and the `SnapshotQueries` that they answer."""

    @classmethod
    def from_facts(cls, facts: Facts) -> "SnapshotBatch":
        """Make a batch with one query, and so one row of history, per fact."""
        require(len(set(facts[:, TIME])) == 1, "A batch holds one snapshot. Give facts that share their time.")
        relations, slot = np.unique(facts[:, RELATION], return_inverse=True)
        queries = SnapshotQueries(facts[:, SUBJECT], slot, relations, facts[0, TIME])
        return cls(queries, np.arange(len(facts)), facts[:, OBJECT], np.ones(len(facts), np.float32))


# The network.


class LinearWeights(nn.Module):
    """W in its three blocks, and b, initialised as PyTorch's linear layer."""

    answers: int
    dim: int

    @nn.compact
    def __call__(self) -> dict[str, Float[Array, "answers ..."]]:
        init = uniform(1 / math.sqrt(3 * self.dim))
        blocks = {name: self.param(name, init, (self.answers, self.dim)) for name in ("subject", "relation", "time")}
        return {**blocks, "bias": self.param("bias", init, (self.answers,))}


class CyGNet(nn.Module):
    """The network of one side: see `tkg_jax.data.orient`. Its `init` makes the weights that `snapshot_step` takes."""

    sizes: tuple[int, int, int]
    """The numbers of subjects, relations and answers: `Graph.sizes(side)`."""
    settings: CyGNetSettings = CyGNetSettings()

    def setup(self) -> None:
        (subjects, relations, answers), dim = self.sizes, self.settings.dim
        self.weights: PyTree = {
            "entity": self.param("entity", relu_xavier, (subjects, dim)),
            "relation": self.param("relation", relu_xavier, (relations, dim)),
            "time_unit": self.param("time_unit", relu_xavier, (1, dim)),
            "copy_mode": LinearWeights(answers, dim, name="copy_mode")(),
            "generation_mode": LinearWeights(answers, dim, name="generation_mode")(),
        }

    def __call__(self, queries: SnapshotQueries, history: HistoryMatrix) -> tuple[Logits, Logits]:
        """Return the copy logits and the generation logits."""
        return _logits(*_affine_maps(self.weights, queries, self.settings), history, self.settings)

    def scores(
        self,
        queries: SnapshotQueries,
        history: HistoryMatrix,
        log_softmax: Callable[[Logits], Logits] = nn.log_softmax,
        *,
        alpha: Alpha | None = None,
    ) -> Logits:
        """Return the log probability of every answer. `alpha` takes the place of the setting, as in `snapshot_step`."""
        log_copy, log_generation = map(log_softmax, self(queries, history))
        return _mix(log_copy, log_generation, _alpha_by_query(alpha, self.settings, queries)[:, None])


class Affine(NamedTuple):
    """W [s; r; t] + b, kept in parts so that only the entries that are needed get computed."""

    subjects: Float[Array, "subjects dim"]
    weight: Float[Array, "answers dim"]
    rest: Float[Array, "relations answers"]
    subject_slot: Int[Array, " queries"]
    slot: Int[Array, " queries"]

    def matrix(self) -> Logits:
        if len(self.subjects) > FEW_SUBJECTS * len(self.slot):
            return self.rows(slice(None))
        return score_entities(self.subjects, self.weight)[self.subject_slot] + self.rest[self.slot]

    def rows(self, row: Int[Array, " rows"] | slice) -> Float[Array, "rows answers"]:
        return score_entities(self.subjects[self.subject_slot[row]], self.weight) + self.rest[self.slot[row]]

    def at(self, row: Int[ArrayLike, " n"], column: Int[ArrayLike, " n"]) -> Float[Array, " n"]:
        of_subject = paired_products(self.subjects, self.weight, self.subject_slot[row], column)
        return of_subject + self.rest[self.slot[row], column]


def _affine_maps(weights: PyTree, queries: SnapshotQueries, settings: CyGNetSettings) -> tuple[Affine, Affine]:
    """Return W x + b for the copy mode, and for the generation mode."""
    unit = weights["time_unit"][0]
    time = (jnp.asarray(queries.time) + 1) * (unit if settings.train_time else jax.lax.stop_gradient(unit))  # (2)
    if queries.subjects is None:
        queries = queries._replace(subjects=queries.subject, subject_slot=jnp.arange(jnp.size(queries.subject)))
    subjects, relations = weights["entity"][queries.subjects], weights["relation"][queries.relations]

    def affine(name: str) -> Affine:
        mode = weights[f"{name}_mode"]
        with jax.named_scope(name):
            rest = relations @ mode["relation"].T + (mode["time"] @ time + mode["bias"])
        return Affine(subjects, mode["subject"], rest, jnp.asarray(queries.subject_slot), jnp.asarray(queries.slot))

    return affine("copy"), affine("generation")


def _logits(
    copy: Affine, generation: Affine, history: HistoryMatrix, settings: CyGNetSettings
) -> tuple[Logits, Logits]:
    expected = len(copy.slot), len(copy.weight)
    _require_shape(history, expected, f"The history must be {expected}: a row per query, and a column per answer.")
    with jax.named_scope("generation"):
        generation_logits = generation.matrix()  # (6)
        if settings.generation_new:
            generation_logits += OUTSIDE * _clipped(history)
    with jax.named_scope("copy"):
        return _copy_logit(copy.matrix(), history), generation_logits


def _require_shape(arrays: PyTree, shape: tuple[int, ...], remedy: str) -> None:
    chex.assert_shape(arrays, shape, custom_message=remedy, exception_type=TkgError)


def _clipped(history: ArrayLike) -> Float[Array, "*n"]:
    """Clip the history to [0, 1]. At exactly 0 or 1 it keeps its whole gradient, which `jnp.clip` would halve."""
    history = jnp.asarray(history)
    if history.dtype == bool:
        return history.astype(float)
    return jnp.where(history < 0, 0.0, jnp.where(history > 1, 1.0, history))


def _copy_logit(affine: Float[Array, "*n"], history: ArrayLike) -> Float[Array, "*n"]:
    """Apply equations 3 and 4 to any entries of the history matrix."""
    return jnp.tanh(affine) + OUTSIDE * (1 - _clipped(history))


def _alpha_by_query(
    alpha: Alpha | None, settings: CyGNetSettings, queries: SnapshotQueries
) -> Float[Array, " queries"]:
    alpha, shape = jnp.asarray(settings.alpha if alpha is None else alpha, float), jnp.shape(queries.slot)
    if alpha.ndim:
        _require_shape(alpha, shape, "Give alpha as one number, or as one for each query.")
    return jnp.broadcast_to(alpha, shape)


def _mix(
    log_copy: Float[Array, "*n"], log_generation: Float[Array, "*n"], alpha: Float[Array, "*#n"]
) -> Float[Array, "*n"]:
    """Mix the two modes by equation 9, in log space. The gradient is finite even where alpha is 0 or 1."""
    largest = jax.lax.stop_gradient(jnp.maximum(log_copy + jnp.log(alpha), log_generation + jnp.log1p(-alpha)))
    copy, generation = (jnp.exp(jnp.minimum(log_p - largest, _MAX_EXPONENT)) for log_p in (log_copy, log_generation))
    return largest + jnp.log(alpha * copy + (1 - alpha) * generation)


# The training step.


class SnapshotOutput(NamedTuple):
    copy_logits: Logits
    generation_logits: Logits
    loss: Float[Array, ""]


@jax.jit
@on_any_mesh
def snapshot_step(
    params: PyTree,
    batch: SnapshotBatch,
    history: HistoryMatrix,
    *,
    settings: CyGNetSettings = CyGNetSettings(),
    alpha: Alpha | None = None,
) -> SnapshotOutput:
    """Run CyGNet on a batch from one snapshot. The trainer differentiates this function.

    A caller that uses only the loss, under `jit`, pays only for what the loss needs.

    Args:
        params: the variables of a `CyGNet`, as its `init` returns them.
        batch: the distinct queries of one snapshot, and its facts: see `SnapshotBatch`.
        history: the dense matrix H: true where an entity has answered the query before. It may also hold numbers,
            which are clipped to [0, 1] and have a gradient. The loss then ignores the batch's `columns`.
        settings: alpha, the regulariser's weight and the ablations.
        alpha: takes the place of the setting: a number from 0 to 1, or one for each query. It may be traced.

    Returns:
        Both modes' logits, and the mean of -log p over the batch's facts plus the regulariser.
    """
    _require_shape([batch.answer, batch.weight], jnp.shape(batch.row), "Give a row, an answer and a weight per fact.")
    weights, columns = params["params"], batch.queries.columns
    copy, generation = _affine_maps(weights, batch.queries, settings)
    copy_logits, generation_logits = _logits(copy, generation, history, settings)
    with jax.named_scope("copy"):
        if columns is None or settings.dense_history or jnp.result_type(history).kind != "b":
            log_copy = batch.log_likelihood(copy_logits)
        else:
            log_copy = _sparse_log_copy(copy, batch, history, columns)
    with jax.named_scope("generation"):
        log_generation = batch.log_likelihood(generation_logits)
    with jax.named_scope("loss"):
        log_mixture = _mix(log_copy, log_generation, _alpha_by_query(alpha, settings, batch.queries)[batch.row])
        mean_squares = sum(jnp.mean(weights[table] ** 2) for table in ("entity", "relation", "time_unit"))
        loss = -jnp.average(log_mixture, weights=batch.weight) + settings.regularisation * mean_squares
    return SnapshotOutput(copy_logits, generation_logits, loss)


def _sparse_log_copy(
    copy: Affine, batch: SnapshotBatch, history: HistoryMatrix, columns: HistoryColumns
) -> Float[Array, " facts"]:
    """Take the copy softmax over the history alone. Each term that is left out is below e^-98 of one that is kept.

    An empty history lowers all logits alike, which is the same as a full one.
    The logits are a tanh, so `exp` cannot overflow.
    """
    queries = len(copy.slot)
    of_ones = _copy_logit(copy.at(columns.row, columns.column), True)
    totals = jax.ops.segment_sum(jnp.where(columns.valid, jnp.exp(of_ones), 0), columns.row, queries)
    is_empty = totals == 0
    of_empty_rows = _copy_logit(copy.rows(columns.empty_rows.clip(max=queries - 1)), True)
    totals = totals.at[columns.empty_rows].add(jnp.exp(of_empty_rows).sum(axis=1), mode="drop")
    in_history = jnp.asarray(history, bool)[batch.row, batch.answer] | is_empty[batch.row]
    return _copy_logit(copy.at(batch.row, batch.answer), in_history) - jnp.log(totals[batch.row])


# The forecaster.


class CyGNetForecaster(Forecaster):
    """CyGNet as a forecaster: a network for each side, trained as the authors' code trains it."""

    settings: CyGNetSettings = CyGNetSettings()

    by_data: ClassVar = {name: {"alpha": alpha} for name, alpha in _PAPER_ALPHA.items()}
    reads_side: ClassVar = False
    shards_entities: ClassVar = True

    def setup(self) -> None:
        given = self.entities if self.side == "relation" else self.relations
        self.network = CyGNet((self.entities, given, self.answers), self.settings)
        nn.share_scope(self, self.network)  # The parameters are then the network's own.

    @classmethod
    def with_later_origin(cls, arrays: PyTree, settings: CyGNetSettings, *, periods: int, years: int) -> PyTree:
        """Return biases that keep each date's logits the same, for data that begins `periods` steps later."""
        biases = {}
        for name in (name for name in arrays if name.endswith("_mode.bias")):
            network, mode, _ = name.rsplit(".", 2)
            biases[name] = arrays[name] + periods * arrays[f"{network}.{mode}.time"] @ arrays[f"{network}.time_unit"][0]
        return biases

    def sides(self) -> tuple[Side, ...]:
        return (*ENTITY_SIDES, "relation") if self.settings.predict_relations else ENTITY_SIDES

    def view(self) -> Vocabulary:
        return Vocabulary(self.answers)

    @nn.nowrap
    def pure_step(
        self, params: PyTree, past: None, batch: Batch[SnapshotQueries], dropout_key: Key[Array, ""] | None, state: None
    ) -> Outcome:
        if self.defines("loss"):  # A subclass has a loss of its own.
            return super().pure_step(params, past, batch, dropout_key, state)
        with jax.named_scope("history"):
            history = batch.queries.history(self.answers)
        alpha = self.gate(params, batch.queries)
        output = snapshot_step(params, SnapshotBatch(*batch), history, settings=self.settings, alpha=alpha)
        return Outcome(output.loss, statistics={}, state=None, metrics={})

    @nn.nowrap
    def gate(self, params: PyTree, queries: SnapshotQueries) -> Alpha:
        """Return the weight of the copy mode. A subclass may compute one for each query, from its own `params`."""
        return self.settings.alpha

    def log_probabilities(self, encoded: None, asked: SnapshotQueries) -> Logits:
        history, alpha = asked.history(self.answers), self.gate(self.variables, asked)
        return self.network.scores(asked, history, self.log_softmax, alpha=alpha)

    def explain(self, encoded: None, asked: SnapshotQueries) -> Float[Array, "queries answers"]:
        """Return the copy mode's share of each probability."""
        log_copy = self.log_softmax(self.network(asked, asked.history(self.answers))[0])
        alpha = _alpha_by_query(self.gate(self.variables, asked), self.settings, asked)[:, None]
        return jnp.exp(jnp.log(alpha) + log_copy - self.log_probabilities(encoded, asked))

    def optimizer(self, steps: Int[ArrayLike, ""]) -> optax.GradientTransformation:
        return amsgrad(self.settings.learning_rate)

    def batching(self) -> Batching:
        compiling = _COMPILING / self.settings.dim
        return Batching(
            cut="facts", shuffle=False, skip_first=False, max_shapes=6, compiling=compiling, choose_shapes=split_shapes
        )

    def entity_vectors(self, encoded: None) -> Float[Array, "entities dim"]:
        return self.network.weights["entity"]

    def relation_vectors(self) -> Float[Array, "relations dim"]:
        return self.network.weights["relation"]
