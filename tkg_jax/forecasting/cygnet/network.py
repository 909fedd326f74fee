"""CyGNet: Zhu, Chen, Fan, Cheng and Zhang, "Learning from History", AAAI 2021.

Equation numbers are the paper's. One model answers one side; see `tkg_jax.data.orient`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from tkg_jax._util.errors import require
from tkg_jax._util.maths import against, relu_xavier, uniform
from tkg_jax._util.settings import Count, Positive, Share, Weight
from tkg_jax.forecasting.forecaster import ForecasterSettings

OUTSIDE = -100.0
"""Added to the logit of an entity that a mode should not choose."""


@dataclass(frozen=True, kw_only=True)
class CyGNetSettings(ForecasterSettings):
    """The defaults are the paper's."""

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
    """In facts."""
    learning_rate: Positive = 1e-3
    regularisation: Weight = 0.01
    validate_from: Count = 6


class SnapshotQueries(NamedTuple):
    """Queries (subject, `relations[slot]`, ?, time). A relation that many share is multiplied out once."""

    subject: Int[ArrayLike, " queries"]
    slot: Int[ArrayLike, " queries"]
    relations: Int[ArrayLike, " relations"]
    time: Int[ArrayLike, ""]


class Affine(NamedTuple):
    """W [s; r; t] + b, kept in parts so that only the entries that are needed get computed."""

    subject: Float[Array, "queries dim"]
    weight: Float[Array, "answers dim"]
    rest: Float[Array, "relations answers"]
    slot: Int[Array, " queries"]

    def rows(self, row: Int[Array, " rows"] | slice = slice(None)) -> Float[Array, "rows answers"]:
        return against(self.subject[row], self.weight) + self.rest[self.slot[row]]

    def at(self, row: Int[ArrayLike, " n"], column: Int[ArrayLike, " n"]) -> Float[Array, " n"]:
        return jnp.sum(self.subject[row] * self.weight[column], axis=1) + self.rest[self.slot[row], column]


class SplitLinear(nn.Module):
    """A linear layer over [s; r; t], initialised as PyTorch's."""

    answers: int

    @nn.compact
    def __call__(
        self,
        subject: Float[Array, "queries dim"],
        relations: Float[Array, "relations dim"],
        time: Float[Array, " dim"],
        slot: Int[Array, " queries"],
    ) -> Affine:
        init = uniform(1 / math.sqrt(3 * len(time)))
        shape = self.answers, len(time)
        w_s, w_r, w_t = (self.param(block, init, shape) for block in ("subject", "relation", "time"))
        bias = self.param("bias", init, (self.answers,))
        return Affine(subject, w_s, relations @ w_r.T + (w_t @ time + bias), slot)


class CyGNet(nn.Module):
    sizes: tuple[int, int, int]
    """The numbers of subjects, relations and answers: `Graph.sizes(side)`."""
    settings: CyGNetSettings = CyGNetSettings()

    @classmethod
    def of(cls, params: PyTree, settings: CyGNetSettings) -> "CyGNet":
        """The model that has these parameters."""
        tables = params["params"]
        sizes = len(tables["entity"]), len(tables["relation"]), len(tables["copy_mode"]["bias"])
        return cls(sizes, settings.updated(dim=tables["entity"].shape[1]), parent=None)

    def setup(self) -> None:
        subjects, relations, answers = self.sizes
        self.entity = self.param("entity", relu_xavier, (subjects, self.settings.dim))
        self.relation = self.param("relation", relu_xavier, (relations, self.settings.dim))
        self.time_unit = self.param("time_unit", relu_xavier, (1, self.settings.dim))
        self.copy_mode = SplitLinear(answers)
        self.generation_mode = SplitLinear(answers)

    def __call__(
        self, queries: SnapshotQueries, history: Bool[ArrayLike, "queries answers"]
    ) -> tuple[Float[Array, "queries answers"], Float[Array, "queries answers"]]:
        """The copy logits and the generation logits."""
        expected = (jnp.size(queries.subject), self.sizes[2])
        require(jnp.shape(history) == expected, f"The history must be {expected}, not {jnp.shape(history)}.")
        copy, generation = self.affine_maps(queries)
        copy_logits = copy_logit(copy.rows(), history)
        generation_logits = generation.rows()  # (6)
        if self.settings.generation_new:
            generation_logits += jnp.where(history, OUTSIDE, 0.0)
        return copy_logits, generation_logits

    def affine_maps(self, queries: SnapshotQueries) -> tuple[Affine, Affine]:
        unit = self.time_unit[0] if self.settings.train_time else jax.lax.stop_gradient(self.time_unit[0])
        time = (jnp.asarray(queries.time) + 1) * unit  # (2)
        inputs = self.entity[queries.subject], self.relation[queries.relations], time
        slot = jnp.asarray(queries.slot)
        return self.copy_mode(*inputs, slot), self.generation_mode(*inputs, slot)

    def scores(
        self, queries: SnapshotQueries, history: Bool[ArrayLike, "queries answers"]
    ) -> Float[Array, "queries answers"]:
        """The log probability of every answer."""
        logits = self(queries, history)
        log_copy, log_generation = (x - nn.logsumexp(x, axis=1, keepdims=True) for x in logits)  # (5), (7)
        return mix(log_copy, log_generation, self.settings.alpha)

    def copy_shares(
        self, queries: SnapshotQueries, history: Bool[ArrayLike, "queries answers"]
    ) -> Float[Array, "queries answers"]:
        """The copy mode's part of each probability."""
        log_copy = nn.log_softmax(self(queries, history)[0])
        return jnp.exp(jnp.log(self.settings.alpha) + log_copy - self.scores(queries, history))

    def penalty(self) -> Float[Array, ""]:
        tables = self.entity, self.relation, self.time_unit
        return self.settings.regularisation * jnp.array([jnp.mean(table**2) for table in tables]).sum()


def copy_logit(affine: Float[Array, "*n"], in_history: Bool[ArrayLike, "*#n"]) -> Float[Array, "*n"]:
    """Equations 3 and 4, for any entries of the history matrix."""
    return jnp.tanh(affine) + jnp.where(in_history, 0.0, OUTSIDE)


def mix(log_copy: Float[Array, "*n"], log_generation: Float[Array, "*n"], alpha: float) -> Float[Array, "*n"]:
    """Equation 9, in log space."""
    if alpha in (0, 1):
        return log_copy if alpha else log_generation
    return jnp.logaddexp(math.log(alpha) + log_copy, math.log1p(-alpha) + log_generation)
