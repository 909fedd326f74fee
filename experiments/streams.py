"""Tally and EdgeBank on the edge lists of TGB and DyGLib: MRR among all destinations, and average precision.

python experiments/streams.py --data tgbl-wiki/ ml_enron.csv ml_CanParl.csv ml_USLegis.csv
"""

import random
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import Experiment, evaluated, kept, make_parser, percent

import tkg_jax
from tkg_jax.data.graph import OBJECT, SPLITS, SUBJECT, TIME, Graph
from tkg_jax.data.index import pack
from tkg_jax.data.tgb import TgbSet, read_tgb
from tkg_jax.evaluation import Protocol, Queries
from tkg_jax.evaluation.precision import BATCH, average_precision, object_pairs

FIGURES = "mrr", "average_precision"
WINDOWED = "enron", "CanParl", "USLegis"
"""On these, DyGLib's EdgeBank remembers only the latest 15% of its history."""


def edge_bank(graph: Graph, split: str, objects: np.ndarray, readable: np.ndarray, window: float = 1) -> np.ndarray:
    """Return 1 for each pair that a `readable` row before the fact's batch has, within the latest share of those."""
    start = len(graph.train) + len(graph.valid) * (split == "test")
    pair, time = pack(graph.facts[:, SUBJECT], graph.facts[:, OBJECT]), graph.facts[:, TIME]
    asked, scores = pack(graph.split(split)[:, [SUBJECT]], objects), np.zeros(objects.shape, np.float32)
    for first in range(0, len(asked), BATCH):
        history = np.flatnonzero(readable[: start + first])
        memory = pair[history[time[history] >= np.quantile(time[history], 1 - window)]]
        rows = asked[first : first + BATCH]
        scores[first : first + BATCH] = pd.Series(rows.ravel()).isin(memory).to_numpy().reshape(rows.shape)
    return scores


def rows_of_dyglib(graph: Graph) -> np.ndarray:
    """Return which rows DyGLib keeps. It draws a tenth of the nodes, as here, and drops their training rows."""
    ends, trained = graph.facts[:, [SUBJECT, OBJECT]], len(graph.train)
    ends = ends + (ends.min() == 0)  # Its ids begin at 1.
    later = set(ends[trained:, 0].tolist()).union(set(ends[trained:, 1].tolist()))
    hidden = random.Random(2020).sample(tuple(later), int(0.1 * len(np.unique(ends))))
    return ~np.isin(ends, hidden).any(axis=1) | (np.arange(len(ends)) >= trained)


def edgebank(data: str, edges: TgbSet) -> None:
    graph, figures = edges.graph, []
    for split in "valid", "test":
        listed = edges.candidates(split)
        objects = np.column_stack([graph.split(split)[:, OBJECT], listed["object"]])
        scores = {"object": edge_bank(graph, split, objects, np.ones(len(graph.facts), bool))}
        figures.append(tkg_jax.evaluate_scores(graph, scores, split=split, candidates=listed).metrics["mrr"])
    window = 0.15 if graph.name in WINDOWED else 1
    figures.append(
        average_precision(edge_bank(graph, "test", object_pairs(graph, "test"), rows_of_dyglib(graph), window))
    )
    experiment.report.table(
        [f"EdgeBank on {graph.name}: validation MRR", "test MRR", "average precision"],
        [[f"{100 * figure:.2f}" for figure in figures]],
    )


def official(run: tkg_jax.Run, data: str) -> list[str]:
    valid, test = (evaluated(run, tgb=data, split=split, average_precision=True) for split in ("valid", "test"))
    return [*percent(valid, FIGURES), *percent(test, FIGURES)]


def report(title: str, rows: list[list[Any]]) -> None:
    experiment.report.table(
        [title, "validation MRR", "its average precision", "test MRR", "its average precision"], rows
    )


def scores(data: str, edges: TgbSet) -> None:
    runs = (experiment.trained(data, "tally", seed=seed) for seed in range(arguments.seeds))
    report(f"{edges.graph.name}: seed", [[run.settings.seed, *official(run, data)] for run in runs])


def untrained(data: str, edges: TgbSet) -> None:
    report(edges.graph.name, [["no training", *official(experiment.trained(data, "tally", epochs=0), data)]])


def usual_scales(data: str, edges: TgbSet) -> None:
    run = experiment.trained(data, "tally", shortest_scale=0.5, longest_scale=2048)
    report(edges.graph.name, [["the usual scales", *official(run, data)]])


def on_test(run: tkg_jax.Run, edges: TgbSet, scorer: Callable[[Queries], Any]) -> dict[str, Any]:
    evaluator = run.predictor.evaluator(Protocol(), candidates=edges.candidates("test"), precision=True)
    return evaluator(scorer).to_dict()


def batches(data: str, edges: TgbSet) -> None:
    """End each query's history before the first time of its batch. A time in two batches counts in the earlier."""
    run, times = experiment.trained(data, "tally", seed=0), edges.graph.test[:, TIME]

    def scorer(queries: Queries) -> Any:
        return run.predictor.score(
            queries._replace(horizon=times[np.searchsorted(times, queries.time) // BATCH * BATCH])
        )

    figures = percent(kept(run, "in batches", lambda: on_test(run, edges, scorer)), FIGURES)
    experiment.report.table([f"{edges.graph.name}, in batches of {BATCH}: test MRR", "average precision"], [figures])


def shuffled(data: str, edges: TgbSet) -> None:
    """Give every row a random destination, so that nothing can predict it."""
    graph, rng = edges.graph, np.random.default_rng(0)
    destinations, splits = np.unique(graph.facts[:, OBJECT]), {name: graph.split(name).copy() for name in SPLITS}
    for facts in splits.values():
        facts[:, OBJECT] = rng.choice(destinations, len(facts))
    experiment.graphs[data] = replace(graph, **splits)
    run = experiment.trained(data, "tally", label="shuffled")
    experiment.graphs[data] = graph
    listed = {"object": np.broadcast_to(destinations, (len(graph.test), len(destinations)))}
    result = tkg_jax.evaluate(run, candidates=listed, average_precision=True).to_dict()
    by_luck = np.mean(1 / np.arange(1, len(destinations) + 1))
    experiment.report.table(
        [f"{graph.name}, random destinations: test MRR", "average precision", "a random ranking's MRR"],
        [[*percent(result, FIGURES), f"{100 * by_luck:.2f}"]],
    )


STUDIES = {study.__name__: study for study in (edgebank, scores, untrained, usual_scales, batches, shuffled)}

parser = make_parser(__doc__, ["tgbl-wiki"])
parser.add_argument("--studies", nargs="+", choices=STUDIES, default=["edgebank", "scores"])
parser.add_argument("--seeds", type=int, default=1, help="how many, counting from 0")
experiment = Experiment(parser)
arguments = experiment.arguments
for data in experiment.data_sets(tgb=True):
    edges = read_tgb(Path(data).expanduser())
    for study in arguments.studies:
        STUDIES[study](data, edges)
