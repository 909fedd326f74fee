"""CyGNet's host side: a model per side, each with its own history and optimizer."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from tkg_jax.data.graph import ENTITY_SIDES, TIME, Graph, Side, orient
from tkg_jax.data.shapes import pad
from tkg_jax.errors import require_choice
from tkg_jax.evaluation.protocol import Queries, Scorer
from tkg_jax.history.expand import dense_rows
from tkg_jax.history.index import HistoryIndex, Slices, Timeline
from tkg_jax.models.forecasting.cygnet import CyGNet, CyGNetSettings, SnapshotQueries
from tkg_jax.progress import Report, divide
from tkg_jax.steps.optimizers import TrainState, amsgrad
from tkg_jax.steps.snapshot_epoch import PackedEpoch, pack_epoch, train_steps
from tkg_jax.training import devices
from tkg_jax.training.method import Method

_PAPER_ALPHA = {"icews14s": 0.8, "icews14-renet": 0.8, "icews18": 0.8, "gdelt": 0.7}


class CyGNetMethod(Method[CyGNetSettings]):
    gives_log_probabilities = True

    @classmethod
    def choose_settings(cls, model: str, graph: Graph, changes: Mapping[str, Any]) -> CyGNetSettings:
        return CyGNetSettings(alpha=_PAPER_ALPHA.get(graph.name.lower(), 0.5)).updated(**changes)

    @property
    def predicts_relations(self) -> bool:
        return self.settings.predict_relations

    @property
    def sides(self) -> tuple[Side, ...]:
        return (*ENTITY_SIDES, "relation") if self.predicts_relations else ENTITY_SIDES

    def init(self) -> TrainState:
        one = np.zeros(1, np.int32)
        params = {}
        for number, side in enumerate(self.sides):
            model = CyGNet(self.graph.sizes(side), self.settings)
            key = jax.random.fold_in(jax.random.key(self.settings.seed), number)
            params[side] = _init(model, key, SnapshotQueries(one, one, one, 0))
        optimizer = amsgrad(self.settings.learning_rate)
        return TrainState(params, {side: optimizer.init(params[side]) for side in self.sides})

    def train_epoch(self, state: TrainState, epoch: int, report: Report) -> tuple[TrainState, dict[str, float]]:
        params, optimizer, total = {}, {}, 0.0
        for side, report_side in divide(report, self.sides):
            schedule, shapes, vocabulary = self._epochs[side]
            (params[side], optimizer[side]), loss = devices.run_steps(
                train_steps,
                TrainState(state.params[side], state.optimizer[side]),
                (schedule, vocabulary),
                np.shape(schedule.facts)[1],
                report_side,
                shapes=shapes,
                settings=self.settings,
            )
            total += loss
        loss = total / len(self.graph.train) / len(self.sides)
        return TrainState(params, optimizer), {"loss": loss, "devices": jax.device_count()}

    def scorer(self, params: PyTree) -> Scorer:
        return self._reader(params, "scores")

    def copy_shares(self, params: PyTree) -> Scorer:
        return self._reader(params, "copy_shares")

    def entity_vectors(self, params: PyTree, time: int | None) -> Float[Array, "entities features"]:
        return params["object"]["params"]["entity"]

    def relation_vectors(self, params: PyTree) -> Float[Array, "rows features"]:
        return params["object"]["params"]["relation"]

    def batch_bytes(self) -> tuple[int, str]:
        queries = min(self.settings.batch_size, np.bincount(self.graph.train[:, TIME]).max())
        return 3 * 4 * int(queries) // jax.device_count() * len(self.graph.entities), "Lower --batch-size."

    def _reader(self, params: PyTree, output: str) -> Scorer:
        def score(queries: Queries) -> Float[Array, "queries answers"]:
            require_choice("side", queries.side, self.sides)
            timeline, vocabulary = self._histories[queries.side]
            relations, slot = np.unique(queries.relation, return_inverse=True)
            relations = pad(relations, min(len(slot), self.graph.sizes(queries.side)[1]))
            slices = timeline.before(queries.subject, queries.relation, min(queries.horizon, queries.time))
            snapshot = SnapshotQueries(queries.subject, slot, relations, queries.time)
            return _scores(params[queries.side], snapshot, vocabulary, slices, self.settings, output)

        return score

    @cached_property
    def _epochs(self) -> dict[Side, PackedEpoch]:
        epochs = {}
        for side in self.sides:
            facts, answers = orient(self.graph.train, side), self.graph.sizes(side)[2]
            schedule, shapes, vocabulary = pack_epoch(facts, answers, self.settings.batch_size, jax.device_count())
            epochs[side] = PackedEpoch(devices.place(schedule), shapes, devices.replicate(vocabulary))
        return epochs

    @cached_property
    def _histories(self) -> dict[Side, tuple[Timeline, Int[Array, " index"]]]:
        timelines = {side: HistoryIndex(orient(self.graph.facts, side)).vocabulary for side in self.sides}
        return {side: (timeline, jax.device_put(timeline.answers)) for side, timeline in timelines.items()}


@partial(jax.jit, static_argnames="model")
def _init(model: CyGNet, key: Array, queries: SnapshotQueries) -> PyTree:
    return model.init(key, queries, method=CyGNet.affine_maps)


@partial(jax.jit, static_argnames=("settings", "output"))
def _scores(
    params: PyTree,
    queries: SnapshotQueries,
    vocabulary: Int[Array, " index"],
    slices: Slices,
    settings: CyGNetSettings,
    output: str,
) -> Float[Array, "queries answers"]:
    model = CyGNet.of(params, settings)
    with jax.default_matmul_precision("highest"):
        return getattr(model.bind(params), output)(queries, dense_rows(vocabulary, slices, model.sizes[2]))
