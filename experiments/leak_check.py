"""A trained forecaster's test scores, with the true future and with a random one. Any change is a leak.

The control replaces the past too, and so must change them.
"""

from dataclasses import replace

import numpy as np
from common import Experiment, make_parser

import tkg_jax
from tkg_jax.data.graph import ENTITY_SIDES, RELATION, SUBJECT, TIME, Facts, orient
from tkg_jax.evaluation import Queries, Scorer
from tkg_jax.runs.trainers import trainer_for

QUERIES = 256


def with_random_facts(run: tkg_jax.Run, since: int) -> Scorer:
    """The run's weights, over a history in which two random facts stand for each held-out one from that time on."""
    rng, graph = np.random.default_rng(0), run.graph

    def scrambled(facts: Facts) -> Facts:
        is_late = facts[:, TIME] >= since
        late = facts[is_late].repeat(2, axis=0)
        late[:, :TIME] = rng.integers(graph.sizes("object"), size=(len(late), TIME))
        return np.vstack([facts[~is_late], late])

    other = replace(graph, valid=scrambled(graph.valid), test=scrambled(graph.test))
    return trainer_for(run.model)(run.model, other, run.settings).predictor(run.params).score


def largest_change(run: tkg_jax.Run, time: int, since: int) -> float:
    """Over the scores of all entities, for some test queries of that time on both sides."""
    score, changes = with_random_facts(run, since), []
    for side in ENTITY_SIDES:
        facts = orient(run.graph.test[run.graph.test[:, TIME] == time][:QUERIES], side)
        queries = Queries(side, facts[:, SUBJECT], facts[:, RELATION], time, time)
        changes.append(np.abs(np.asarray(score(queries), np.float32) - run.score(queries)).max())
    return max(changes)


experiment = Experiment(make_parser(__doc__, ["yago"], ["echo"]))
for data in experiment.data_sets():
    rows = []
    for model in experiment.arguments.models:
        run = experiment.trained(data, model)
        time = int(np.sort(run.graph.test[:, TIME])[len(run.graph.test) // 2])
        before = int(run.graph.facts[run.graph.facts[:, TIME] < time, TIME].max())
        rows.append([model, *(f"{largest_change(run, time, since):.6f}" for since in (time, before))])
    experiment.report.table([data, "largest change: the future", "control: from a snapshot earlier"], rows)
