"""`tkg-jax demo`: the whole path, offline."""

import tempfile

from tkg_jax.cli.tables import print_answers, print_evaluation
from tkg_jax.data.graph import RELATION, SUBJECT
from tkg_jax.data.sample import sample_graph
from tkg_jax.prediction.answers import predict
from tkg_jax.runs.evaluating import evaluate
from tkg_jax.runs.loop import train


def run_demo() -> None:
    graph = sample_graph(days=30)
    print(f"A generated graph: {len(graph.entities)} regions, {len(graph.facts):,} events.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        run = train(graph, "echo", out=folder)
        print(f"\n{run.model} on the last days, which it never trained on:")
        print_evaluation(evaluate(run).to_dict())
        subject, relation = graph.entities[graph.test[-1, SUBJECT]], graph.relations[graph.test[-1, RELATION]]
        print(f"Forecast for {graph.calendar.label(graph.num_times)}: {subject} {relation} ...")
        print_answers(predict(run, subject=subject, relation=relation, top=3, explain=True))
