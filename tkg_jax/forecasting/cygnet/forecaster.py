"""CyGNet as a `Forecaster`: a network per side, trained as its authors' code trains it."""

from typing import ClassVar

import flax.linen as nn
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from tkg_jax.data.graph import ENTITY_SIDES, Side
from tkg_jax.data.shapes import COMPILING_A_STEP
from tkg_jax.forecasting.cygnet.network import CyGNet, CyGNetSettings, SnapshotQueries
from tkg_jax.forecasting.cygnet.step import SnapshotBatch, snapshot_step
from tkg_jax.forecasting.forecaster import Batch, Batching, Candidates, Forecaster
from tkg_jax.forecasting.history.answers import Answers, EarlierAnswers
from tkg_jax.forecasting.optimizers import amsgrad

_PAPER_ALPHA = {"icews14s": 0.8, "icews14-renet": 0.8, "icews18": 0.8, "gdelt": 0.7}


class CyGNetForecaster(Forecaster):
    settings: CyGNetSettings = CyGNetSettings()

    by_data: ClassVar = {name: {"alpha": alpha} for name, alpha in _PAPER_ALPHA.items()}

    def setup(self) -> None:
        given = self.entities if self.side == "relation" else self.relations
        self.network = CyGNet((self.entities, given, self.answers), self.settings)
        nn.share_scope(self, self.network)  # The parameters are then the network's own.

    def sides(self) -> tuple[Side, ...]:
        return (*ENTITY_SIDES, "relation") if self.settings.predict_relations else ENTITY_SIDES

    def view(self) -> Answers:
        return Answers(self.answers)

    def encode(self, past: None) -> None:
        """Queries share nothing."""

    def query(self, encoded: None, asked: EarlierAnswers) -> EarlierAnswers:
        """The mixture normalises over all answers, so no part of it is free of the candidates."""
        return asked

    def match(self, encoded: None, query: EarlierAnswers, candidates: Candidates) -> Float[Array, "queries candidates"]:
        return self.log_probabilities(encoded, query)[:, candidates]

    def log_probabilities(self, encoded: None, asked: EarlierAnswers) -> Float[Array, "queries answers"]:
        return self.network.scores(_queries(asked), asked.seen)

    def explain(self, encoded: None, asked: EarlierAnswers) -> Float[Array, "queries answers"]:
        return self.network.copy_shares(_queries(asked), asked.seen)

    def loss(self, past: None, batch: Batch) -> Float[Array, ""]:
        asked = batch.queries
        columns = None if self.settings.dense_history else asked.columns
        snapshot = SnapshotBatch(_queries(asked), batch.row, batch.answer, batch.weight, columns)
        return snapshot_step(self.variables, snapshot, asked.seen, settings=self.settings).loss

    def optimizer(self, steps: Int[ArrayLike, ""]) -> optax.GradientTransformation:
        return amsgrad(self.settings.learning_rate)

    def batching(self) -> Batching:
        return Batching(cut="facts", shuffle=False, skip_first=False, max_shapes=6, compiling=COMPILING_A_STEP)

    def entity_vectors(self, encoded: None) -> Float[Array, "entities dim"]:
        return self.network.entity

    def relation_vectors(self) -> Float[Array, "relations dim"]:
        return self.network.relation


def _queries(asked: EarlierAnswers) -> SnapshotQueries:
    return SnapshotQueries(asked.subject, asked.slot, asked.relations, asked.time)
