"""Pretrain Tally on the training splits of many graphs, and score it on graphs that it has not seen.

With --save it writes the weights that ship in the package, and the record of what they have seen.
With --leave-out it pretrains once more for each named graph, without that graph or any that overlaps it, and gives
the graph's test MRR with no step of gradient. The task `streams` goes on from the shipped forecasting weights.
"""

import argparse
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PyTree
from report import Report

import tkg_jax
from tkg_jax._util.progress import ignore_progress
from tkg_jax.data.catalogue import CATALOGUE
from tkg_jax.data.graph import SPLITS
from tkg_jax.evaluation import Protocol
from tkg_jax.runs.trainers import choose_trainer
from tkg_jax.tally.columns import USUAL_SPAN, TallyBatch
from tkg_jax.tally.epoch import as_plan, initial_state, train_steps
from tkg_jax.tally.evidence import EvidenceCounter
from tkg_jax.tally.guard import PretrainingGraph, source_of
from tkg_jax.tally.pretrained import load_shipped, random_weights, save_arrays, shipped_file
from tkg_jax.tally.scales import span_of_scales
from tkg_jax.tally.settings import TallySettings
from tkg_jax.tally.threads import in_threads
from tkg_jax.training.devices import Steps, run_steps
from tkg_jax.training.step import Hyperparameters

CORPUS = ["bitcoin-alpha", "canparl", "commits-pytest", "email-eu", "enron", "flights", "football", "pubmed", "travian"]
STREAMS = {"email-eu-seconds": 451 * 86_400, "travian-seconds": 1_936_798}
"""Corpus graphs with their times in seconds, and the second at which the training split of the coarser table ends."""
READING = {"travian": {"period": "1h"}} | {
    name: {"date_format": "step", "valid_from": str(end)} for name, end in STREAMS.items()
}
SHARES = {
    # To spare the benchmarks' test periods, ICEWS is taken from 2018 alone, and completion does without yago and
    # wiki, which overlap yago11k and wikidata12k.
    "forecasting": {"icews18": 5, "gdelt-short": 4, "yago": 1, "wiki": 1, **dict.fromkeys(CORPUS, 1)},
    "completion": {"icews18": 5, "gdelt-short": 4, **dict.fromkeys(CORPUS, 1)},
    "streams": dict.fromkeys(STREAMS, 3),
}
"""Each graph's share of the queries. A corpus graph with several relations gets another share with them merged."""
GDELT_STEPS = 240 * 96
"""GDELT reports the same news as ICEWS, so all 240 training days of icews18 count as seen in it too."""
SETTINGS = TallySettings(learning_rate=0.004)
ON_STREAMS = TallySettings(learning_rate=0.002)


def is_table(name: str) -> bool:
    return name in CORPUS or name in STREAMS


def load(name: str, corpus: Path) -> tkg_jax.Graph:
    if is_table(name):
        return tkg_jax.load(corpus / f"{name}.tsv", **READING.get(name, {}))
    folder = Path(os.environ.get("TKG_JAX_DATA", ".")) / name
    return tkg_jax.load(folder if name == "gdelt-short" else name)


def records_of(name: str, graph: tkg_jax.Graph) -> dict[str, PretrainingGraph]:
    """Return what the guard against leaks needs to know a source by."""
    if is_table(name):
        return {name: source_of(graph)}
    steps = None
    if name == "gdelt-short":
        name, steps, graph = "gdelt", GDELT_STEPS, replace(graph, calendar=CATALOGUE["gdelt"].calendar)
    # Many copies of a benchmark lack its files of names.
    ids = replace(graph, entities=range(len(graph.entities)), relations=range(len(graph.relations)))
    return {name: source_of(graph, steps), f"{name} by ids": source_of(ids, steps)._replace(dates=np.zeros(0, int))}


def with_one_relation(graph: tkg_jax.Graph) -> tkg_jax.Graph:
    splits = {name: graph.split(name) * [1, 0, 1, 1] for name in SPLITS}
    return replace(graph, relations=("any",), **splits)


def count_queries(graph: tkg_jax.Graph, task: str, batches: int) -> TallyBatch:
    """Count the evidence once, for all pretrainings. It is kept as 16-bit roots, to halve its memory."""
    span = span_of_scales(graph) if task == "streams" else USUAL_SPAN
    counter = EvidenceCounter(graph, completes=task == "completion", ties="ids", span=span)

    def batch(number: int) -> TallyBatch:
        evidence, labels = counter.training_batch(np.random.default_rng(number), SETTINGS.batch_size)
        return np.sqrt(evidence).astype(np.float16), labels

    roots, labels = zip(*in_threads(batch, range(batches)), strict=True)
    return np.concatenate(roots), np.concatenate(labels)


def pretrain(counted: list[TallyBatch], task: str, steps: int) -> PyTree:
    """Return the weights after so many steps, each on a batch that mixes all graphs."""
    rng, sizes = np.random.default_rng(0), np.array([len(labels) for _, labels in counted])

    def draw(source: TallyBatch, count: int) -> TallyBatch:
        roots, labels = source
        rows = rng.integers(len(labels), size=count)
        return np.square(roots[rows], dtype=np.float32), labels[rows]

    def batches() -> Iterator[TallyBatch]:
        for _ in range(steps):
            counts = rng.multinomial(SETTINGS.batch_size, sizes / sizes.sum())
            evidence, labels = zip(*map(draw, counted, counts), strict=True)
            yield as_plan((np.concatenate(evidence), np.concatenate(labels)), jax.device_count())

    settings, weights = SETTINGS, random_weights(0, columns=counted[0][0].shape[-1])
    if task == "streams":
        settings, weights = ON_STREAMS, {"params": weights["params"] | load_shipped("forecasting")["params"]}
    start, hyperparameters = initial_state(weights, settings), Hyperparameters(settings.for_steps(), steps)
    ((state, _),) = run_steps([Steps(train_steps, {}, start, None, batches(), hyperparameters, steps)], ignore_progress)
    return state.params


def overlaps(source: str, target: str) -> bool:
    return source == target or (source.startswith("icews") and target.startswith("icews"))


def scores(params: PyTree, name: str, graph: tkg_jax.Graph, runs: Path) -> list[str]:
    """Tally's validation and test MRR, and Recurrency's test MRR."""
    trainer = choose_trainer("tally", graph, {})
    predictor = trainer.predictor(params)
    results = [trainer.validate(params), predictor.evaluator(Protocol())(predictor.score)]
    baseline = tkg_jax.train(graph, "recurrency", out=runs / f"{name}-recurrency", resume=True, progress=False)
    return [f"{100 * result.metrics['mrr']:.2f}" for result in (*results, tkg_jax.evaluate(baseline))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--task", choices=SHARES, default="forecasting")
    parser.add_argument("--corpus", type=Path, required=True, help="the folder of the corpus's tables")
    parser.add_argument("--sources", nargs="+", help="default: all of the task's")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--batches", type=int, default=30, help="counted for each share")
    parser.add_argument("--save", nargs="?", type=Path, const=True, help="default file: the package's")
    parser.add_argument(
        "--leave-out", nargs="+", default=[], help="graphs to forecast on; commas join some in one pretraining"
    )
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where the table is kept")
    arguments = parser.parse_args()
    if arguments.leave_out and arguments.task != "forecasting":
        parser.error("--leave-out is for the task forecasting.")
    tkg_jax.use_compilation_cache()
    task, shares = arguments.task, SHARES[arguments.task]
    counted: list[tuple[str, TallyBatch]] = []
    seen: dict[str, PretrainingGraph] = {}
    for name in arguments.sources or shares:
        graph, batches = load(name, arguments.corpus), arguments.batches * shares[name]
        seen |= records_of(name, graph)
        counted.append((name, count_queries(graph, task, batches)))
        if is_table(name) and len(graph.relations) > 1:
            counted.append((name, count_queries(with_one_relation(graph), task, batches)))
    if arguments.save:
        file = shipped_file(task) if arguments.save is True else arguments.save
        save_arrays(pretrain([batch for _, batch in counted], task, arguments.steps), file)
    if arguments.save is True:
        save_arrays({name: source._asdict() for name, source in seen.items()}, shipped_file(f"{task}-sources"))
    report = Report(arguments.runs / "tally_pretraining.md", __doc__)
    for targets in (names.split(",") for names in arguments.leave_out):
        sources = [batch for name, batch in counted if not any(overlaps(name, target) for target in targets)]
        params = pretrain(sources, task, arguments.steps)
        rows = [[name, *scores(params, name, load(name, arguments.corpus), arguments.runs)] for name in targets]
        report.table(["left out", "validation MRR", "test MRR", "Recurrency's test MRR"], rows)


if __name__ == "__main__":
    main()
