"""Tally on the benchmarks of both tasks, with the checks that a high score calls for. MRR, time-aware filter."""

from dataclasses import replace
from typing import get_args

import numpy as np
from common import Experiment, kept, make_parser

import tkg_jax
from tkg_jax.data.graph import OBJECT, SPLITS, SUBJECT, TIME, Graph
from tkg_jax.tally.columns import Kind

DATA = ["icews14s", "icews18", "yago", "wiki", "icews14", "icews05-15", "yago11k", "wikidata12k"]


def meets_at_the_same_time(graph: Graph) -> np.ndarray:
    """Which test facts have a training fact between their two entities, at their own time."""
    facts = np.vstack([graph.test, graph.train])
    meetings = np.column_stack([np.sort(facts[:, [SUBJECT, OBJECT]]), facts[:, TIME]])
    of_test, of_training = np.split(np.unique(meetings, axis=0, return_inverse=True)[1], [len(graph.test)])
    return np.isin(of_test, of_training)


def measure(run: tkg_jax.Run) -> dict[str, float]:
    result = tkg_jax.evaluate(run)
    figures = {name: result.metrics[name] for name in ("mrr", "hits@1", "hits@10")}
    meets = meets_at_the_same_time(run.graph)
    if meets.any() and not meets.all():
        reciprocal = 1 / result.entity_ranks().astype(float)
        figures |= {
            "share that meet": meets.mean(),
            "those": reciprocal[:, meets].mean(),
            "others": reciprocal[:, ~meets].mean(),
        }
    return figures


def best_validation(run: tkg_jax.Run) -> str:
    return f"{100 * max(entry['valid']['mrr'] for entry in run.log):.2f}"


def scores(data: str, model: str) -> None:
    rows = []
    for seed, run in enumerate(experiment.all_trained(data, model, ({"seed": n} for n in range(arguments.seeds)))):
        figures = {"before training": run.log[0]["valid"]["mrr"], **kept(run, "test", lambda run=run: measure(run))}
        if run.forecasts and arguments.multi_step:
            figures["multi-step"] = kept(
                run, "multi-step", lambda run=run: tkg_jax.evaluate(run, history="multi-step").metrics["mrr"]
            )
        rows.append([seed, best_validation(run), *(f"{100 * figure:.2f}" for figure in figures.values())])
    experiment.report.table([f"{data}: seed", "validation", *figures], rows)


def ablation(data: str, model: str) -> None:
    """From random weights, since the pretrained ones have learned from every kind."""
    kinds = arguments.without or ["nothing", *get_args(Kind)]
    runs = experiment.all_trained(data, model, (dict(pretrained=False, learning_rate=0.004, without=k) for k in kinds))
    experiment.report.table(
        [f"{data}: without", "validation"], [[run.settings.without, best_validation(run)] for run in runs]
    )


def shuffled(data: str, model: str) -> None:
    """Every fact gets a random object, so nothing can predict it."""
    graph, rng = experiment.graphs[data], np.random.default_rng(0)
    splits = {name: graph.split(name).copy() for name in SPLITS}
    for facts in splits.values():
        facts[:, OBJECT] = rng.integers(len(graph.entities), size=len(facts))
    experiment.graphs[data] = replace(graph, **splits)
    run = experiment.trained(data, model, label="shuffled")
    experiment.graphs[data] = graph
    mrr, by_luck = tkg_jax.evaluate(run).by_side["object"]["mrr"], np.mean(1 / np.arange(1, len(graph.entities) + 1))
    experiment.report.table(
        [f"{data}: random objects", "a random ranking"], [[f"{100 * mrr:.2f}", f"{100 * by_luck:.2f}"]]
    )


STUDIES = {study.__name__: study for study in (scores, ablation, shuffled)}

parser = make_parser(__doc__, DATA)
parser.add_argument("--studies", nargs="+", choices=STUDIES, default=["scores"])
parser.add_argument("--seeds", type=int, default=1, help="how many, counting from 0")
parser.add_argument("--multi-step", action="store_true", help="also score forecasts under multi-step history")
parser.add_argument("--without", nargs="+", choices=["nothing", *get_args(Kind)], help="the ablations; default: all")
experiment = Experiment(parser)
arguments = experiment.arguments
for data in experiment.data_sets():
    for study in arguments.studies:
        STUDIES[study](data, "tally" if experiment.graphs[data].is_chronological else "tally-completion")
