"""Checks of your own forecaster, generator or columns. Each raises an `AssertionError` that says what differs.

They use random weights and train nothing, so they take as long as compiling the model does. Small settings help.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from tkg_jax._util.errors import require, require_choice
from tkg_jax._util.plugins import load_installed
from tkg_jax.completion.wgan.checks import check_generator
from tkg_jax.data.features import FeatureTable
from tkg_jax.data.graph import ENTITY_SIDES, OBJECT, SPLITS, TIME, Facts, Graph, Side, orient
from tkg_jax.data.index import FOREVER
from tkg_jax.data.sample import sample_graph
from tkg_jax.evaluation.protocol import Queries
from tkg_jax.forecasting.batches import batch_of, distinct_queries, shares_of
from tkg_jax.forecasting.forecaster import Batch, Forecaster, ForecasterSettings, Outcome
from tkg_jax.forecasting.history.view import Index, Shape
from tkg_jax.forecasting.networks import of_side
from tkg_jax.forecasting.registry import FORECASTERS
from tkg_jax.forecasting.scoring import IndexedHistory, NetworkScorer
from tkg_jax.forecasting.step import StepShape, forecast_step, resize_batch
from tkg_jax.forecasting.trainer import ForecasterTrainer
from tkg_jax.runs.trainers import choose_trainer
from tkg_jax.tally.checks import check_columns
from tkg_jax.training.devices import AXIS
from tkg_jax.training.trainer import Trainer

__all__ = [
    "check_columns",
    "check_devices",
    "check_forecaster",
    "check_future",
    "check_generator",
    "check_padding",
    "check_queries",
]

_QUERIES, _FACTS, _HEADROOM = 36, 40, 4
"""The sizes that all checks pad their batches to, so that they share compiled code."""
_DEVICES = 3
_FEATURES = 4
_TOLERANCE = 1e-4
"""The largest difference that passes, relative to the value or to 1 if the value is smaller."""


def check_forecaster(model: str, graph: Graph | None = None, **settings: Any) -> None:
    """Run the four other checks.

    Args:
        model: the name under which the forecaster is registered.
        graph: a small one. By default it is made up, with features of its entities and relations.
        **settings: changes to the model's settings.
    """
    for check in check_future, check_queries, check_padding, check_devices:
        check(model, graph, **settings)


def check_future(model: str, graph: Graph | None = None, **settings: Any) -> None:
    """Check that neither the scores nor the training loss change when the facts from the history cutoff on do.

    Args:
        model: the name under which the forecaster is registered.
        graph: a small one. By default it is made up, with features of its entities and relations.
        **settings: changes to the model's settings.
    """
    probe = _Probe.of(model, graph, settings)
    cutoff, fault = probe.time, f"{model} reads the future"
    rewritten = probe._replace(trainer=choose_trainer(model, _rewritten(probe.trainer.graph, cutoff), settings))
    for side in ENTITY_SIDES:
        for time, given in (cutoff, cutoff), (cutoff + 2, cutoff), (cutoff, cutoff + 2):
            scores = probe.scores(side, time, min(time, given)), rewritten.scores(side, time, given)
            _assert_close(*scores, f"{fault}: when the facts from time {cutoff} on change, a score at time {time}")
    for step, other in zip(probe.steps(), rewritten.steps(probe.asked), strict=True):
        _assert_alike(step.outcome(), other.outcome(), f"{fault}: when the facts from time {cutoff} on change")


def check_queries(model: str, graph: Graph | None = None, **settings: Any) -> None:
    """Check that a query's scores depend neither on the rest of its batch, nor on what was scored before.

    Args:
        model: the name under which the forecaster is registered.
        graph: a small one. By default it is made up, with features of its entities and relations.
        **settings: changes to the model's settings.
    """
    probe = _Probe.of(model, graph, settings)
    time, fault = probe.time, f"{model} depends on other queries"
    for side in ENTITY_SIDES:
        together = probe.scores(side, time, time)
        rows = np.resize(np.random.default_rng(0).integers(len(together), size=5), len(together))
        _assert_close(together[rows], probe.scores(side, time, time, rows), f"{fault}: in another batch, a score")
        scorer = probe.trainer.predictor(probe.params).score
        for other in time // 2, time + 2, 0:
            if np.isnan(scorer(probe.queries(side, other, other))).any():
                raise AssertionError(f"{model} gives a score of NaN at time {other}.")
            _assert_close(together, scorer(probe.queries(side, time, time)), f"{fault}: after those, a score")


def check_padding(model: str, graph: Graph | None = None, **settings: Any) -> None:
    """Check that padded queries, facts and tables change neither the loss, its metrics nor the batch statistics.

    Args:
        model: the name under which the forecaster is registered.
        graph: a small one. By default it is made up, with features of its entities and relations.
        **settings: changes to the model's settings.
    """
    for step in _Probe.of(model, graph, settings).steps():
        _assert_alike(step.unpadded_outcome(), step.outcome(), f"{model} depends on padding: with more of it")


def check_devices(model: str, graph: Graph | None = None, **settings: Any) -> None:
    """Check that the loss, its metrics and the batch statistics are the same when several devices share a batch.

    The devices are simulated, so one is enough. Dropout is off, since each device draws its own.

    Args:
        model: the name under which the forecaster is registered.
        graph: a small one. By default it is made up, with features of its entities and relations.
        **settings: changes to the model's settings.
    """
    for step in _Probe.of(model, graph, settings).steps():
        for facts in step.facts, step.facts[: _DEVICES - 1]:  # The second leaves a device without a query.
            some = step._replace(facts=facts)
            _assert_alike(some.outcome(), some.shared_outcome(), f"{model} depends on the devices: on {_DEVICES}")


class _Step(NamedTuple):
    """A training step on facts of one time, as the model's view holds them."""

    model: Forecaster
    params: PyTree
    settings: ForecasterSettings
    unpadded: Index
    history: IndexedHistory
    facts: Facts

    @classmethod
    def of(cls, trainer: ForecasterTrainer, side: Side | None, params: PyTree, asked: Facts) -> "_Step":
        networks = trainer.networks
        model, known, names = (
            networks.by_side[side],
            networks.directed(networks.graph.facts, side),
            networks.graph.entities,
        )
        facts = networks.directed(asked, side)[: _QUERIES - 1]
        history, settings = trainer.histories[side], networks.settings.for_steps()
        return cls(model, of_side(params, side), settings, model.view().index(known, names), history, facts)

    def arguments(self, cutoff: int = FOREVER) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the padded arguments of `forecast_step`, and its keywords."""
        index = self.history.index
        batch = batch_of(self.facts, index, cutoff)
        capacity, needs = self.history.capacity(_QUERIES), index.needs(batch.queries)
        shape = capacity._make([capacity.queries, *map(max, (_HEADROOM * size for size in capacity[1:]), needs[1:])])
        arguments = self.params, self._padded(batch, shape), self.history.tables, None, self._state()
        return arguments, {"model": self.model, "shape": shape, "settings": self.settings}

    def outcome(self) -> Outcome:
        arguments, keywords = self.arguments()
        return forecast_step(*arguments, **keywords)

    def unpadded_outcome(self) -> Outcome:
        view, index = self.model.view(), self.unpadded
        batch = batch_of(self.facts, index)
        shape = index.needs(batch.queries)
        batch = batch._replace(queries=view.resize(batch.queries, shape))
        arguments = self.params, batch, index.tables, None, self._state()
        return forecast_step(*arguments, model=self.model, shape=shape, settings=self.settings)

    def shared_outcome(self) -> Outcome:
        (params, _, tables, _, state), keywords = self.arguments()
        _, turn = distinct_queries(self.facts)
        shares, counts = zip(*shares_of(self.facts, turn, self.history.index, _DEVICES), strict=True)
        batches = jax.tree.map(
            lambda *own: np.stack(own), *(self._padded(share, keywords["shape"]) for share in shares)
        )
        return _on_devices(params, batches, tables, state, np.array(counts) / len(self.facts), **keywords)

    def _padded(self, batch: Batch, shape: Shape) -> Batch:
        return resize_batch(batch, StepShape(shape, _FACTS), self.model.view())

    def _state(self) -> PyTree:
        if not self.model.carries_state():
            return None
        times = self.history.times
        scorer = NetworkScorer(self.model, self.params, self.settings, self.history)
        return scorer.state_at(times[times < self.facts[0, TIME]].max())


@partial(jax.jit, static_argnames=("model", "shape"))
def _on_devices(
    params: PyTree,
    batches: Batch,
    tables: PyTree,
    state: PyTree,
    shares: Float[Array, " devices"],
    model: Forecaster,
    shape: Shape,
    settings: ForecasterSettings,
) -> Outcome:
    step = partial(forecast_step, model=model.clone(axis_name=AXIS), shape=shape, settings=settings)
    outcomes = jax.vmap(lambda batch: step(params, batch, tables, None, state), axis_name=AXIS)(batches)
    return jax.tree.map(partial(jnp.tensordot, shares, axes=1), outcomes._replace(state=None))


class _Probe(NamedTuple):
    """A model with random weights, and a late time to ask it about."""

    trainer: Trainer
    params: PyTree
    time: int

    @classmethod
    def of(cls, model: str, graph: Graph | None, settings: dict[str, Any]) -> "_Probe":
        load_installed()
        require_choice("forecaster", model, [*FORECASTERS, "tally"])
        trainer = choose_trainer(model, graph or _made_up_graph(), settings)
        times = np.unique(trainer.graph.facts[:, TIME])
        require(len(times) > 3, f"The checks need facts at 4 times or more, not at {len(times)}. Give a longer graph.")
        return cls(trainer, _random_like(trainer.shapes().params), int(times[-3]))

    @property
    def asked(self) -> Facts:
        facts = self.trainer.graph.facts
        return facts[facts[:, TIME] == self.time]

    def queries(
        self, side: Side, time: int, cutoff: int, rows: Int[np.ndarray, " rows"] | slice = slice(None)
    ) -> Queries:
        """Return the queries of the latest earlier facts, so that they have a history."""
        facts = self.trainer.graph.facts
        earlier = facts[facts[:, TIME] < self.time]
        latest = orient(earlier[np.argsort(-earlier[:, TIME], kind="stable")], side)
        subject, relation = np.resize(latest[:, :OBJECT], (_QUERIES, 2))[rows].T
        return Queries(side, subject, relation, time, cutoff)

    def scores(self, *queries: Any) -> Float[np.ndarray, "queries entities"]:
        return np.asarray(self.trainer.predictor(self.params).score(self.queries(*queries)))

    def steps(self, asked: Facts | None = None) -> list[_Step]:
        """Return a step for each side that has its own weights. A model without a gradient has none."""
        if not isinstance(self.trainer, ForecasterTrainer):
            return []
        asked = self.asked if asked is None else asked
        return [_Step.of(self.trainer, side, self.params, asked) for side in self.trainer.networks.by_side]


def _made_up_graph() -> Graph:
    graph, rng = sample_graph(days=20, facts_per_day=15), np.random.default_rng(0)
    of_entities, of_relations = (
        FeatureTable(names, rng.normal(size=(len(names), _FEATURES))) for names in (graph.entities, graph.relations)
    )
    return replace(graph, entity_features=of_entities, relation_features=of_relations)


def _rewritten(graph: Graph, cutoff: int) -> Graph:
    """Return the graph with random facts from the cutoff on, and with one fact more."""
    rng, sizes = np.random.default_rng(0), (len(graph.entities), len(graph.relations), len(graph.entities))

    def rewritten(facts: Facts) -> Facts:
        facts = np.vstack([facts, facts[facts[:, TIME] == cutoff][:1]])
        is_future = facts[:, TIME] >= cutoff
        facts[is_future, :TIME] = rng.integers(sizes, size=(is_future.sum(), len(sizes)))
        return facts

    changes: dict[str, Any] = {part: rewritten(getattr(graph, part)) for part in (*SPLITS, "observed")}
    return replace(graph, **changes)


def _random_like(shapes: PyTree) -> PyTree:
    """Draw random weights with positive variances. A model's own first weights may hold zeros, which hide faults."""
    rng = np.random.default_rng(0)

    def draw(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        values = rng.normal(size=leaf.shape) / np.sqrt(max([4, *leaf.shape[-1:]]))
        return np.asarray(abs(values) if "batch_stats" in jax.tree_util.keystr(path) else values, leaf.dtype)

    return jax.tree.map_with_path(draw, shapes)


def _assert_alike(expected: Outcome, found: Outcome, fault: str) -> None:
    _assert_close(expected.loss, found.loss, f"{fault}, the loss")
    for name, value in expected.metrics.items():
        _assert_close(value, found.metrics[name], f"{fault}, the metric {name}")
    for (path, value), other in zip(
        jax.tree.leaves_with_path(expected.statistics), jax.tree.leaves(found.statistics), strict=True
    ):
        _assert_close(value, other, f"{fault}, {jax.tree_util.keystr(path, simple=True, separator='/')}")


def _assert_close(expected: PyTree, found: PyTree, what: str) -> None:
    expected, found = np.ravel(expected), np.ravel(found)
    for place in np.flatnonzero(~np.isclose(found, expected, rtol=_TOLERANCE, atol=_TOLERANCE))[:1]:
        raise AssertionError(f"{what} goes from {expected[place]:.6g} to {found[place]:.6g}.")
