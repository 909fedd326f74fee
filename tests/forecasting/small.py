"""One small graph, and one small size of each forecaster. The tests share their compiled step and scorer."""

from dataclasses import replace

import numpy as np

from tests.helpers import graph_of, random_facts, trainer_of
from tkg_jax.data import with_inverses
from tkg_jax.data.index import FOREVER
from tkg_jax.forecasting.registry import FORECASTERS
from tkg_jax.steps import forecast_step
from tkg_jax.testing import _Step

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
    "tirgn": _SEQUENCE | dict(window=2, layers=1, filters=2),
    "cen": _SEQUENCE | dict(window=2, layers=1, filters=2),
    "renet": _SEQUENCE | dict(window=3),
    "rgcrn": _SEQUENCE | dict(window=3),
    "know-evolve": _SEQUENCE,
    "dyrep": _SEQUENCE | dict(neighbours=3),
    "recurrency": {},
    "tally": {},
}


def small_graph(facts=FACTS, entities=NAMES):
    return replace(graph_of(facts, entities=len(entities), relations=R), entities=entities)


def small(model, facts=FACTS, entities=NAMES, **changes):
    return trainer_of(model, small_graph(facts, entities), **SMALL.get(model, {"dim": 4}) | changes)


def past_of(time):
    return np.unique(FACTS[FACTS[:, 3] < time], axis=0)


def asked_at(time):
    return with_inverses(FACTS[FACTS[:, 3] == time], R)


def step_arguments(trainer, params, time, cutoff=FOREVER, key=None):
    """For `forecast_step` on the snapshot at this time, in the shape that the checks of `tkg_jax.testing` compile."""
    step = _Step.of(trainer, next(iter(trainer.networks.by_side)), params, FACTS[FACTS[:, 3] == time])
    (params, batch, tables, _, state), static = step.arguments(cutoff)
    return (params, batch, tables, key, state), static


def step_at(trainer, params, time, cutoff=FOREVER, key=None):
    arguments, static = step_arguments(trainer, params, time, cutoff, key)
    return forecast_step(*arguments, **static)
