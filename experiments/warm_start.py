"""One epoch on the last quarter of a year: from a cold start, and from the weights of the first nine months."""

from dataclasses import replace

import numpy as np
from common import Experiment, evaluated, make_parser, percent

import tkg_jax
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts, hold_out


def graph_of(whole: tkg_jax.Graph, facts: Facts, name: str) -> tkg_jax.Graph:
    """As if it were read from a file of its own: with its own ids, calendar and splits in time."""
    entities, ends = np.unique(facts[:, [SUBJECT, OBJECT]], return_inverse=True)
    relations, relation = np.unique(facts[:, RELATION], return_inverse=True)
    first, (subject, object_) = facts[:, TIME].min(), ends.reshape(-1, 2).T
    train, held = hold_out(np.column_stack([subject, relation, object_, facts[:, TIME] - first]), 0.2)
    names = tuple(whole.entities[i] for i in entities), tuple(whole.relations[i] for i in relations)
    calendar = replace(whole.calendar, origin=str(whole.calendar.label(first)))
    return tkg_jax.Graph(*names, train, *hold_out(held, 0.5), calendar, name)


parser = make_parser(__doc__, ["icews14s"], ["echo"])
parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="of the runs on the last quarter")
experiment = Experiment(parser)
arguments = experiment.arguments
for data in experiment.data_sets():
    whole = experiment.graphs[data]
    is_late = whole.facts[:, TIME] >= whole.num_times * 3 // 4
    early, late = f"{whole.name}-early", f"{whole.name}-late"
    experiment.graphs[early] = graph_of(whole, whole.facts[~is_late], early)
    experiment.graphs[late] = graph_of(whole, whole.facts[is_late], late)
    for model in arguments.models:
        source = experiment.trained(early, model)
        alone = tkg_jax.evaluate(source, data=experiment.graphs[late]).metrics
        rows = [["the earlier weights, without training", "", *percent(alone)]]
        for seed in arguments.seeds:
            for start, init in ("cold", None), ("warm", source):
                out = arguments.runs / f"{source.path.name}-{start}-{seed}"
                settings = arguments.changes | dict(seed=seed, epochs=1)
                run = tkg_jax.train(experiment.graphs[late], model, out=out, resume=True, init=init, **settings)
                rows.append([f"{start} start, best at epoch {run.best_epoch}", str(seed), *percent(evaluated(run))])
        experiment.report.table([f"{model} on {late}", "seed", "MRR", "Hits@1", "Hits@3", "Hits@10"], rows)
