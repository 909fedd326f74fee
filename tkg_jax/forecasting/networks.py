"""A forecaster sized for one graph: its Flax modules, and the history that they read when they score."""

from functools import partial
from typing import cast

import jax
import numpy as np
from jaxtyping import ArrayLike, PyTree, UInt32

from tkg_jax._util.compiler import jit
from tkg_jax._util.errors import require
from tkg_jax.data.graph import TIME, Facts, Graph, Side, orient, with_inverses
from tkg_jax.evaluation.batches import default_batch_size
from tkg_jax.forecasting.checks import initial_variables
from tkg_jax.forecasting.forecaster import Forecaster, ForecasterSettings
from tkg_jax.forecasting.history.view import Index, Shape, round_up
from tkg_jax.forecasting.padding import unpadded_shapes
from tkg_jax.forecasting.registry import FORECASTERS
from tkg_jax.forecasting.scoring import IndexedHistory
from tkg_jax.forecasting.step import optimizer_of
from tkg_jax.training import devices
from tkg_jax.training.step import Hyperparameters, TrainState

_LOGIT_COPIES = 4
"""A step holds its logits, their softmax, and a gradient for each."""
_FLOAT_BYTES = 4

Histories = dict[Side | None, IndexedHistory]


class Networks:
    """A forecaster's Flax modules: one under the key None or, if the model has `sides`, one for each.

    With sides, the parameters and the optimizer's state are dictionaries by side too.
    """

    def __init__(self, model: str, graph: Graph, settings: ForecasterSettings) -> None:
        self.graph, self.settings = graph, settings
        entities, relations = len(graph.entities), len(graph.relations)
        self.model = forecaster_class(model)(entities, 2 * relations, settings.for_modules(), features=graph.features)
        self.by_side: dict[Side | None, Forecaster] = {
            side: self.model.clone(relations=relations, side=self._module_side(side)) for side in self.model.sides()
        } or {None: self.model}
        kinds = dict.fromkeys(module.side for module in self.by_side.values())
        self.alike = [[side for side, module in self.by_side.items() if module.side == kind] for kind in kinds]
        """The groups of sides whose modules are equal, and so share their compiled code."""
        is_growing = len(graph.observed) > 0
        self.padding = round_up(entities) - entities if is_growing and self.model.ignores_spare_entities else 0
        """The spare entities that scoring adds, so that a few new names need no new compilation."""

    def _module_side(self, side: Side) -> Side:
        return "object" if side == "subject" and not self.model.reads_side else side

    def init(self, padding: int = 0) -> TrainState:
        seed, settings, states = np.uint32(self.settings.seed), self.settings.for_steps(), {}
        for number, (side, module) in enumerate(self.by_side.items()):
            padded = module.clone(entities=module.entities + padding)
            states[side] = _init(seed, np.uint32(number) if side else None, settings, padded)
        return joined(states)

    def shapes(self) -> TrainState:
        """Return the shapes of `init`. Tracing it for each new number of entities would take most of an `observe`."""
        if not self.padding:
            return self.padded_shapes(0)
        return unpadded_shapes(self.padded_shapes(self.padding), self.padded_shapes(self.padding + 1), self.padding)

    def padded_shapes(self, padding: int) -> TrainState:
        return jax.eval_shape(lambda: self.init(padding))

    def directed(self, facts: Facts, side: Side | None) -> Facts:
        """Return the facts as this side's module reads them."""
        return orient(facts, side) if side else with_inverses(facts, len(self.graph.relations))

    def index_histories(self) -> Histories:
        """Index all the graph's facts for each side, and put the tables on the device."""
        facts, names = self.graph.facts, self.graph.entities + ("",) * self.padding
        histories = {
            side: IndexedHistory(module, self.directed(facts, side), names) for side, module in self.by_side.items()
        }
        for sides in self.alike:
            for side in sides:
                histories[side].alike = [histories[other].index for other in sides]
        return histories

    def require_memory_to_score(self, histories: Histories, remedy: str) -> None:
        """Refuse a history whose busiest entity or snapshot does not fit the device."""
        largest_snapshot = int(np.unique(self.graph.facts[:, TIME], return_counts=True)[1].max())
        queries, available = min(default_batch_size(len(self.graph.entities)), largest_snapshot), devices.memory_bytes()
        needed = max(
            step_bytes(self.by_side[side], history.index, history.capacity(queries), self.by_side[side].answers)
            for side, history in histories.items()
        )
        require(
            needed < available,
            f"Scoring this history needs about {needed / 1e9:.1f} GB, and the device has {available / 1e9:.1f} GB. "
            f"{remedy}",
        )


def forecaster_class(model: str) -> type[Forecaster]:
    return cast(type[Forecaster], FORECASTERS[model])


def of_side(tree: PyTree, side: Side | None) -> PyTree:
    return tree[side] if side else tree


def joined(states: dict[Side | None, TrainState]) -> TrainState:
    """Join the modules' states into that of a run."""
    if None in states:
        return states[None]
    params = {side: state.params for side, state in states.items()}
    return TrainState(params, {side: state.optimizer for side, state in states.items()})


def step_bytes(model: Forecaster, index: Index, shape: Shape, answers: int) -> int:
    """Estimate the memory that a step and its gradient hold at once, on one device."""
    logits = _LOGIT_COPIES * shape.queries * answers // (devices.count() if model.shards_entities else 1)
    return _FLOAT_BYTES * (logits + model.held_floats(shape, index.rows_read(shape)))


@partial(jit, static_argnames="model", runs_once=True)
def _init(
    seed: UInt32[ArrayLike, ""],
    side_number: UInt32[ArrayLike, ""] | None,
    settings: ForecasterSettings,
    model: Forecaster,
) -> TrainState:
    key = jax.random.key(seed) if side_number is None else jax.random.fold_in(jax.random.key(seed), side_number)
    params = initial_variables(model.clone(settings=settings), key)
    return TrainState(params, optimizer_of(model, Hyperparameters(settings, 1)).init(params))
