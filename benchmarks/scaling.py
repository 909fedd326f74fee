"""How time, memory and compilations grow with the data, on generated graphs.

python benchmarks/scaling.py
"""

import argparse
import tempfile
from dataclasses import replace
from typing import Any

from generated import generate_graph
from machine import in_own_process, peak_bytes, timed
from workloads import time_epoch

import tkg_jax
from tkg_jax._util.hardware import describe_machine
from tkg_jax.data.graph import Graph
from tkg_jax.runs.trainers import choose_trainer
from tkg_jax.training.trainer import Trainer

MODELS = {
    "cygnet": ("cygnet", {"dim": 64}),
    "echo": ("echo", {}),
    "echo-32-edges": ("echo", {"edges_per_entity": 32}),
    "wgan": ("ttranse", {"sampler": "wgan"}),
    "tntcomplex": ("tntcomplex", {"dim": 64}),
}


def epoch_of(name: str, *sizes: int) -> dict[str, Any]:
    return time_epoch(_trainer(name, generate_graph(*sizes)))


def _trainer(name: str, graph: Graph) -> Trainer:
    model, changes = MODELS[name]
    return choose_trainer(model, graph, changes)


def facts(names: list[str]) -> None:
    """Ten times as many days, each of 250 facts among 2,000 entities."""
    for name in names:
        small, large = (in_own_process(epoch_of, name, 250 * days, 2_000, 50, days) for days in (50, 500))
        seconds = f"{small['seconds']:.2f} s, then {large['seconds']:.2f} s"
        ratios = large["facts"] / small["facts"], large["seconds"] / small["seconds"]
        print(f"{name}: {ratios[0]:.0f} x the facts take {ratios[1]:.1f} x as long ({seconds})", flush=True)


def entities(names: list[str]) -> None:
    """The same facts among 2,000 entities, and among fifty times as many, most of which then have none."""
    for name in set(names) & {"echo"}:
        few, many = (in_own_process(_epoch_among, name, count)["seconds"] for count in (2_000, 100_000))
        print(f"{name}: 50 x the entities take {many / few:.1f} x as long ({few:.2f} s, then {many:.2f} s)", flush=True)


def _epoch_among(name: str, entities: int) -> dict[str, Any]:
    graph = generate_graph(25_000, 2_000, 50, 100)
    return time_epoch(_trainer(name, replace(graph, entities=tuple(map(str, range(entities))))))


def snapshots(names: list[str]) -> None:
    """GDELT's shape: thousands of small snapshots. The count includes one-line programs, such as copies."""
    for name in set(names) & {"cygnet", "echo"}:
        for times in 300, 3_000:
            result = in_own_process(epoch_of, name, 20 * times, 500, 20, times)
            count, seconds = result["compilations"], result["compile_seconds"]
            print(f"{name}: {times:,} snapshots need {count} compilations, in {seconds:.1f} s", flush=True)


def million(_: list[str]) -> None:
    print(in_own_process(_million), flush=True)


def _million() -> str:
    """A whole run with sparse updates, and its test. Each held-out split has 1,000 facts."""
    graph = generate_graph(10_000_000, 1_000_000, 100, 10_000, held_out=0)
    settings = dict(dim=100, sampler="uniform", negatives=8, batch_size=1024, both_sides=False, epochs=1)
    with tempfile.TemporaryDirectory() as folder:
        run, whole = timed(lambda: tkg_jax.train(graph, "distmult", out=folder, progress=False, **settings))
        result, testing = timed(lambda: tkg_jax.evaluate(run))
    return (
        f"distmult, 1,000,000 entities and {len(graph.facts):,} facts: an epoch in {run.log[0]['train_seconds']:.0f} s "
        f"({whole:.0f} s in all), {len(graph.test):,} test facts in {testing:.0f} s (MRR {result.metrics['mrr']:.4f}), "
        f"{peak_bytes() / 1e9:.1f} GB at the peak"
    )


def main() -> None:
    studies = {study.__name__: study for study in (facts, entities, snapshots, million)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=studies, default=list(studies))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    print(in_own_process(describe_machine))
    for name in arguments.studies:
        studies[name](arguments.models)


if __name__ == "__main__":
    main()
