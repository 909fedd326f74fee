"""Tally's cost: beside Echo, as a graph grows, and at the size of TGB's largest.

python benchmarks/tally_cost.py [--studies echo growth wikidata]

Each figure is a whole `train` and `evaluate` in a process of its own, with warm caches.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from generated import generate_graph
from machine import in_own_process, peak_host_bytes, timed

import tkg_jax
from tkg_jax._util.hardware import describe_machine
from tkg_jax.data import Calendar, Graph


class Cost(NamedTuple):
    training: float
    testing: float
    queries: int
    mrr: float
    gigabytes: float

    @property
    def seconds(self) -> float:
        return self.training + self.testing

    def __str__(self) -> str:
        return (
            f"trains in {self.training:.1f} s, tests in {self.testing:.1f} s "
            f"({self.queries / self.testing:,.0f} queries a second, MRR {100 * self.mrr:.2f}), "
            f"{self.gigabytes:.2f} GB at the peak"
        )


def cost_of(make_graph: Callable[[], Graph], model: str, settings: dict[str, Any]) -> Cost:
    tkg_jax.use_compilation_cache()
    graph = make_graph()
    with tempfile.TemporaryDirectory() as folder:
        run, training = timed(lambda: tkg_jax.train(graph, model, out=folder, progress=False, **settings))
        result, testing = timed(lambda: tkg_jax.evaluate(run, progress=False).metrics)
    return Cost(training, testing, result["queries"], result["mrr"], peak_host_bytes() / 1e9)


def measure(label: str, make_graph: Callable[[], Graph], model: str = "tally", **settings: Any) -> Cost:
    cost = in_own_process(cost_of, make_graph, model, settings)
    print(f"{label}: {cost}", flush=True)
    return cost


def echo() -> None:
    """Run it twice, or Echo's time includes compiling."""
    ours, theirs = (
        measure(f"{model} on icews14s", partial(tkg_jax.load, "icews14s"), model) for model in ("tally", "echo")
    )
    print(f"Tally is {theirs.seconds / ours.seconds:.1f} times as fast.")


def each_at_its_own_time() -> Graph:
    return replace(generate_graph(times=100_000), calendar=Calendar("2000-01-01T00:00", "minute"))


def growth() -> None:
    """From 100,000 facts on 400 days, among 7,000 entities and 230 relations. Training takes one epoch."""
    graphs = {
        "ten times the days": partial(generate_graph, facts=1_000_000, times=4_000),
        "ten times the entities": partial(generate_graph, entities=70_000),
        "ten times the relations": partial(generate_graph, relations=2_300),
        "each fact at a time of its own": each_at_its_own_time,
    }
    first = measure("100,000 facts", generate_graph, epochs=1)
    for label, make_graph in graphs.items():
        cost = measure(label, make_graph, epochs=1)
        print(f"  {cost.seconds / first.seconds:.2f} x the time, {cost.gigabytes / first.gigabytes:.2f} x the memory")


def wikidata() -> None:
    """Each held-out split has 12 of the 2,025 times."""
    measure("tkgl-wikidata's size", partial(generate_graph, 9_856_203, 1_226_440, 596, 2_025, held_out=0.006))


def main() -> None:
    studies = {study.__name__: study for study in (echo, growth, wikidata)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=studies, default=list(studies))
    names = parser.parse_args().studies
    print(in_own_process(describe_machine))
    in_own_process(cost_of, partial(generate_graph, facts=2_000, times=20), "tally", {"epochs": 1})  # Warms the caches.
    for name in names:
        studies[name]()


if __name__ == "__main__":
    main()
