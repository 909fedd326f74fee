"""One small graph, and one small size of each forecaster. The tests share their compiled step and scorer."""

from dataclasses import replace

import jax
import numpy as np

from tests.helpers import graph_of, random_facts, trainer_of
from tkg_jax.data import with_inverses
from tkg_jax.forecasting.registry import FORECASTERS
from tkg_jax.forecasting.scoring import History, Reader
from tkg_jax.steps import Batch, forecast_step

N, R = 9, 4
NAMES = "Navy (Elm)", "Court_(Elm)", "Elm", "Navy (Ash)", "Ash", "Court", "Mayor", "Press", "Press (Elm)"
FACTS = random_facts(3, 130, entities=N - 1, relations=R - 1)
"""The last entity and the last relation never occur."""
FACTS = FACTS[FACTS[:, 3] != 5]  # An empty time is no snapshot.
SUBJECTS, RELATIONS = np.divmod(np.arange(N * R), R)

LEARNED = [name for name in FORECASTERS if name != "recurrency"]
_SEQUENCE = dict(dim=4, dropout=0.0)
SMALL = {
    "echo": dict(dim=4, edge_dim=3, copy_dim=5, path_dim=3, partner_dim=2, dropout=0.0, entity_dropout=0.0),
    "regcn": _SEQUENCE | dict(window=3, filters=2),
    "renet": _SEQUENCE | dict(window=3),
    "rgcrn": _SEQUENCE | dict(window=3),
    "know-evolve": _SEQUENCE,
    "dyrep": _SEQUENCE | dict(neighbours=3),
    "recurrency": {},
}


def small(model, facts=FACTS, entities=NAMES, **changes):
    graph = replace(graph_of(facts, entities=len(entities), relations=R), entities=entities)
    return trainer_of(model, graph, **SMALL.get(model, {"dim": 4}) | changes)


def past_of(time):
    return np.unique(FACTS[FACTS[:, 3] < time], axis=0)


def asked_at(time):
    return with_inverses(FACTS[FACTS[:, 3] == time], R)


def step_arguments(trainer, params, time, cutoff=None):
    """For `forecast_step` on the snapshot at this time, in a shape that all snapshots share. The tables hold all."""
    side, module = next(iter(trainer.modules.items()))
    params, facts = params[side] if side else params, trainer._directed(FACTS[FACTS[:, 3] == time], side)
    history = History(module, trainer._directed(trainer.graph.facts, side), trainer.graph.entities)
    queries, row = np.unique(facts[:, :2], axis=0, return_inverse=True)
    room, padding = history.index.room(len(SUBJECTS)), (0, 40 - len(facts))
    shape = room._make([room.queries, *(4 * size for size in room[1:])])
    located = module.view().resize(history.index.queries(*queries.T, time, cutoff or time), shape)
    batch = Batch(located, *(np.pad(column, padding) for column in (row, facts[:, 2], np.ones(len(facts)))))
    state = Reader(module, params, history).state_at(past_of(time)[:, 3].max()) if module.carries_state() else None
    return (params, batch, history.tables, jax.random.key(0), state), dict(model=module, shape=shape)


def step_at(trainer, params, time, cutoff=None):
    arguments, static = step_arguments(trainer, params, time, cutoff)
    return forecast_step(*arguments, **static)
