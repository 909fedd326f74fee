"""`tkg-jax demo`: the whole path, offline."""

import tempfile

import numpy as np

from tkg_jax.cli.tables import print_evaluation, print_table
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT
from tkg_jax.data.sample import sample_graph
from tkg_jax.evaluation.protocol import Queries
from tkg_jax.training.loop import train
from tkg_jax.training.run import Run, evaluate


def run_demo() -> None:
    graph = sample_graph()
    print(f"A generated graph: {len(graph.entities)} regions, {len(graph.facts):,} events.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        run = train(graph, "echo", out=folder)
        print(f"\n{run.model} on the last days, which it never trained on:")
        print_evaluation(evaluate(run).to_dict())
        _print_forecast(run)


def _print_forecast(run: Run) -> None:
    graph, tomorrow = run.graph, run.graph.num_times
    subject, relation, _, _ = graph.test[-1]
    scores = run.score(Queries("object", np.array([subject]), np.array([relation]), tomorrow, tomorrow))
    chances = np.exp(scores[0])
    past = graph.facts[(graph.facts[:, SUBJECT] == subject) & (graph.facts[:, RELATION] == relation), OBJECT]
    date = graph.calendar.label(tomorrow)
    print(f"Forecast for {date}: {graph.entities[subject]} {graph.relations[relation]} ...")
    rows = ([graph.entities[e], f"{chances[e]:.1%}", np.sum(past == e)] for e in np.argsort(-chances)[:5])
    print_table(["region", "probability", "times before"], rows)
