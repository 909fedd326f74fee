"""Generated against uniform negatives, fairly: every arm has the same critic, width, negatives and tuning."""

import argparse
from collections.abc import Iterable
from functools import partial
from statistics import fmean, median
from typing import Any

from common import Experiment, Figures, evaluated, make_parser, mean_of, percent

import tkg_jax
from tkg_jax.completion.recipes import choose_settings
from tkg_jax.models import SCORING_MODELS

Changes = dict[str, Any]

CRITICS = ["ttranse", "ta-distmult", "de-simple", "tero", "telm", "boxte"]

ARMS = {
    "generator": "Wasserstein, generator",
    "uniform": "Wasserstein, uniform",
    "baseline": "usual loss, uniform",
    "frequency": "usual loss, frequency",
    "full": "usual loss, all entities",
}
"""The paper's tables have the first three. Its baseline is the third."""

REGULARISERS: list[Changes] = [{}, {"n3": 0.03, "dropout": 0.4}]
"""What each arm may try. The first leaves the critic the regularisers of its default recipe."""


def make_wgan_parser(description: str | None, data: list[str], models: list[str]) -> argparse.ArgumentParser:
    parser = make_parser(description, data, models)
    parser.add_argument("--dim", type=int, default=100)
    return parser


def make_table_parser(
    description: str | None, data: list[str], models: list[str], seeds: int, trials: int
) -> argparse.ArgumentParser:
    parser = make_wgan_parser(description, data, models)
    parser.add_argument("--arms", nargs="+", default=list(ARMS)[:3], choices=list(ARMS))
    parser.add_argument("--seeds", type=int, default=seeds, help="how many, counting from 0")
    parser.add_argument("--trials", type=int, default=trials, help="how many sets of regularisers each arm tries")
    return parser


def changes_for(arm: str, model: str) -> Changes:
    """Return the arm's changes to the Wasserstein recipe."""
    default = choose_settings(SCORING_MODELS[model], data="", changes={})
    usual = {"loss": str(default.loss), "constraint": str(default.constraint)}
    return {
        "generator": {},
        "uniform": {"sampler": "uniform"},
        "baseline": usual | {"sampler": "uniform"},
        "frequency": usual | {"sampler": "frequency", "correct_proposal": True, "uniform_share": 0.25},
        "full": usual | {"sampler": "none", "batch_by_time": default.batch_by_time},
    }[arm]


def runs_of(
    experiment: Experiment, data: str, model: str, changes: Iterable[Changes] = ({},), arm: str = "generator"
) -> list[tkg_jax.Run]:
    """Train the arm once for each set of changes, side by side."""
    settings = {"recipe": "wasserstein", "dim": experiment.arguments.dim, "seed": 0} | changes_for(arm, model)
    return experiment.all_trained(data, model, (settings | own for own in changes))


def tuned_runs(experiment: Experiment, data: str, model: str, arm: str) -> tuple[Changes, list[tkg_jax.Run]]:
    """Return the regularisers that validate best with seed 0, and their run for every seed."""
    trials, train = REGULARISERS[: experiment.arguments.trials], partial(runs_of, experiment, data, model, arm=arm)
    scores = [run.log[run.best_epoch - 1]["valid"]["mrr"] for run in train(trials)] if len(trials) > 1 else [0]
    best = trials[scores.index(max(scores))]
    return best, train(best | {"seed": seed} for seed in range(experiment.arguments.seeds))


def figures_of(run: tkg_jax.Run) -> Figures:
    epoch_seconds = median(entry["train_seconds"] for entry in run.log)  # The median leaves compilation out.
    return evaluated(run) | {
        "mrr without self": evaluated(run, exclude_self=True)["mrr"],
        "epochs": float(len(run.log)),
        "seconds": epoch_seconds * len(run.log),
    }


def compare_arms(experiment: Experiment) -> None:
    """Print a table for each data set, and the generator's mean gain over the paper's baseline."""
    arguments = experiment.arguments
    scores = ["MRR", "Hits@1", "Hits@3", "Hits@10", "MRR without self", "MRR by seed"]
    for data in experiment.data_sets():
        rows, mrr = [], {}
        for model in arguments.models:
            for arm in arguments.arms:
                chosen, runs = tuned_runs(experiment, data, model, arm)
                seeds = [figures_of(run) for run in runs]
                mean = mean_of(seeds)
                mrr[model, arm] = mean["mrr"]
                by_seed = ", ".join(percent(figures, ("mrr",))[0] for figures in seeds)
                cells = [*percent(mean), *percent(mean, ("mrr without self",)), by_seed]
                rows.append([model, ARMS[arm], chosen, *cells, round(mean["epochs"]), round(mean["seconds"])])
        experiment.report.table([data, "loss and negatives", "chosen", *scores, "epochs", "seconds"], rows)

        if {"generator", "baseline"} <= set(arguments.arms):
            pairs = [(mrr[model, "generator"], mrr[model, "baseline"]) for model in arguments.models]
            points = 100 * fmean(ours - baseline for ours, baseline in pairs)
            share = fmean(ours / baseline - 1 for ours, baseline in pairs)
            experiment.report.say(f"The generator gains {points:+.1f} points, or {share:+.1%}, over the baseline.")
