"""Comparing samplers fairly: the same critic, loss, negatives, steps and candidate settings for each."""

import argparse
from typing import Any

from common import Experiment, evaluated, make_parser, mean_of, percent

import tkg_jax

CRITICS = ["ttranse", "ta-distmult", "de-simple", "tero", "telm", "boxte"]

CANDIDATES: dict[str, list[dict[str, Any]]] = {
    "ttranse": [{}, {"learning_rate": 1.5}, {"n3": 0.0001, "smoothness": 10.0}],
    "telm": [{}, {"n3": 0.0005, "dropout": 0.5}, {"n3": 0.005, "dropout": 0.1}],
    "ta-distmult": [{}, {"dropout": 0.4}, {"n3": 0.0001}],
    "de-simple": [{}, {"n3": 0.001}, {"learning_rate": 0.03}],
    "tero": [{}, {"learning_rate": 1.0}, {"smoothness": 1.0}],
    "boxte": [{}, {"learning_rate": 0.03}, {"smoothness": 1.0}],
}
"""Changes to the recipe that each sampler may try, the likeliest first."""
VALIDATIONS = 5
"""Per run. More would cost more than training, and with one a generator that overfits early would seem to lose."""


def make_wgan_parser(description: str | None, data: list[str], models: list[str]) -> argparse.ArgumentParser:
    parser = make_parser(description, data, models)
    parser.add_argument("--recipe", default="wgan", choices=["wasserstein", "wgan", "paper"])
    parser.add_argument("--dim", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=3, help="how many, counting from 0")
    parser.add_argument("--candidates", type=int, default=3, help="settings to try for each sampler")
    return parser


def run_with(experiment: Experiment, data: str, model: str, sampler: str, **changes: Any) -> tkg_jax.Run:
    arguments = experiment.arguments
    settings = {"recipe": arguments.recipe, "dim": arguments.dim, "seed": 0, "sampler": sampler}
    if arguments.epochs:
        settings["validate_every"] = max(arguments.epochs // VALIDATIONS, 1)
    return experiment.trained(data, model, **settings | changes)


def valid_mrr(run: tkg_jax.Run) -> float:
    return run.log[run.best_epoch - 1]["valid"]["mrr"]


def tuned_runs(experiment: Experiment, data: str, model: str, sampler: str) -> tuple[dict, list[tkg_jax.Run]]:
    """The candidate that validates best with seed 0, and its run for every seed."""
    arguments = experiment.arguments
    candidates = CANDIDATES.get(model, [{}])[: arguments.candidates] if arguments.recipe == "wgan" else [{}]
    best = max(candidates, key=lambda changes: valid_mrr(run_with(experiment, data, model, sampler, **changes)))
    return best, [run_with(experiment, data, model, sampler, **best, seed=seed) for seed in range(arguments.seeds)]


def compare_samplers(experiment: Experiment, published: dict[str, dict[str, float]]) -> None:
    """Print a table for each data set: means over the seeds, and the gain over the first sampler."""
    arguments = experiment.arguments
    for data in experiment.data_sets():
        rows = []
        for model in arguments.models:
            baseline = None
            for sampler in arguments.samplers:
                changes, runs = tuned_runs(experiment, data, model, sampler)
                results = [evaluated(run) for run in runs]
                mean = mean_of(results)
                baseline = baseline or mean["mrr"]
                by_seed = " ".join(percent(result, ("mrr",))[0] for result in results)
                gain = f"{100 * (mean['mrr'] - baseline):+.2f}"
                reference = published.get(data, {}).get(model)
                rows.append([model, sampler, changes, *percent(mean), by_seed, gain, reference])
        header = [data, "sampler", "chosen", "MRR", "Hits@1", "Hits@3", "Hits@10", "MRR by seed", "gain"]
        experiment.report.table([*header, "the model's published MRR"], rows)
