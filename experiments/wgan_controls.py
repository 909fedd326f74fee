"""The Wasserstein recipe beside its controls, with each query's own entity filtered out of the candidates.

It prints a row per critic and arm, and then the generator's mean gain over uniform negatives.
"""

from typing import Any

import numpy as np
from common import Experiment, evaluated, make_parser, mean_of, percent
from wgan_pairs import CRITICS

import tkg_jax
from tkg_jax.completion.recipes import choose_settings
from tkg_jax.models import SCORING_MODELS

Changes = dict[str, Any]

ARMS = {
    "generator": "Wasserstein, generator",
    "uniform": "Wasserstein, uniform",
    "frequency": "Wasserstein, frequency",
    "uniform-long": "Wasserstein, uniform, equal seconds",
    "usual": "usual loss, uniform",
    "usual-long": "usual loss, uniform, equal seconds",
    "softmax-frequency": "softmax recipe, frequency",
    "softmax-generator": "softmax recipe, generator",
    "full-softmax": "full softmax",
}

# Each control's changes to its recipe, chosen on validation as `docs/wgan.md` describes.
WASSERSTEIN_WITHOUT_GENERATOR: dict[str, Changes] = {
    "ttranse": dict(constraint="clip", bound=0.1, learning_rate=0.003, smoothness=100.0),
    "ta-distmult": dict(bound=0.2, learning_rate=0.001, n3=0.0, bounds="recurrent:0.01,input:0.1,token:0.05,bias:1"),
    "de-simple": dict(bound=0.1, learning_rate=0.02),
    **{model: dict(bound=0.3, learning_rate=0.03, n3=0.0) for model in ("tcomplex", "tntcomplex", "telm")},
    "boxte": dict(bounds="entity:0.1,time:0.02", learning_rate=0.01),
}
WITHOUT_WASSERSTEIN: dict[str, Changes] = {
    "de-simple": dict(static_share=0.9),
    "tero": dict(constraint="clip", bound=0.4, bounds="angle:0.1", learning_rate=0.15, smoothness=10.0),
}
USUAL_LOSS: dict[str, Changes] = {"tero": dict(loss="logistic", margin=15.0)}
"""The softmax, for all others."""
UNIFORM_SHARE = 0.5
"""Of the frequency sampler under the Wasserstein loss."""


def changes_for(arm: str, model: str, data: str) -> Changes:
    """Every arm has the Wasserstein recipe's width, epochs, negatives and critic steps, unless its name says not."""
    recipe = choose_settings(SCORING_MODELS[model], data, {"recipe": "wasserstein"})
    budget = {name: getattr(recipe, name) for name in ("dim", "epochs", "validate_every")}
    wasserstein = {"recipe": "wasserstein"} | WASSERSTEIN_WITHOUT_GENERATOR.get(model, {})
    softmax = {"recipe": "wgan"} | budget | WITHOUT_WASSERSTEIN.get(model, {})
    sampled = softmax | {"negatives": recipe.negatives}
    return {
        "generator": {"recipe": "wasserstein"},
        "uniform": wasserstein | {"sampler": "uniform"},
        "frequency": wasserstein | {"sampler": "frequency", "uniform_share": UNIFORM_SHARE},
        "usual": sampled | {"sampler": "uniform"} | USUAL_LOSS.get(model, {}),
        "softmax-frequency": sampled | {"sampler": "frequency", "correct_proposal": True},
        "softmax-generator": sampled,
        "full-softmax": softmax | {"sampler": "none", "batch_by_time": model.startswith("de-")},
    }[arm]


def run_of(experiment: Experiment, data: str, model: str, arm: str, seed: int) -> tkg_jax.Run:
    short = arm.removesuffix("-long")
    changes = changes_for(short, model, data) | {"seed": seed, "validation_exclude_self": True}
    if arm != short:
        generated, own = (run_of(experiment, data, model, name, 0) for name in ("generator", short))
        epochs = max(round(training_seconds(generated) / epoch_seconds(own)), 1)
        validations = generated.settings.epochs // generated.settings.validate_every or 1
        changes |= {"epochs": epochs, "validate_every": epochs // validations or 1, "patience": epochs}
    return experiment.trained(data, model, label=f"{arm}-{seed}", **changes)


def epoch_seconds(run: tkg_jax.Run) -> float:
    """The median, which leaves compilation out."""
    return float(np.median([entry["train_seconds"] for entry in run.log]))


def training_seconds(run: tkg_jax.Run) -> float:
    return epoch_seconds(run) * len(run.log)


def figures_of(run: tkg_jax.Run) -> dict[str, float]:
    curve = [entry["valid"]["mrr"] for entry in run.log if "valid" in entry]
    return evaluated(run, exclude_self=True) | {"fall": max(curve) - curve[-1], "seconds": training_seconds(run)}


def row_of(seeds: list[dict[str, float]]) -> list[Any]:
    mean = mean_of(seeds)
    by_seed = ", ".join(f"{100 * figures['mrr']:.1f}" for figures in seeds) if len(seeds) > 1 else None
    fall = f"{100 * max(figures['fall'] for figures in seeds):.1f}"
    own_first = f"{mean['self_first']:.0%}"
    return [*percent(mean), f"{mean['mr']:.0f}", by_seed, own_first, fall, f"{mean['seconds']:.0f}"]


parser = make_parser(__doc__, ["icews14"], ["tcomplex", "tntcomplex", *CRITICS])
parser.add_argument("--arms", nargs="+", default=list(ARMS), choices=list(ARMS), metavar="ARM", help=" ".join(ARMS))
parser.add_argument("--seeds", type=int, default=3, help="how many, counting from 0")
experiment = Experiment(parser)
arguments = experiment.arguments
for data in experiment.data_sets():
    rows, mrr = [], {}
    for model in arguments.models:
        for arm in arguments.arms:
            seeds = [figures_of(run_of(experiment, data, model, arm, seed)) for seed in range(arguments.seeds)]
            mrr[model, arm] = np.mean([figures["mrr"] for figures in seeds])
            rows.append([model, ARMS[arm], *row_of(seeds)])
    scores = ["MRR", "Hits@1", "Hits@3", "Hits@10", "MR", "MRR by seed"]
    experiment.report.table([data, "loss and negatives", *scores, "self first", "fall", "seconds"], rows)
    paired = [model for model in CRITICS if {(model, "generator"), (model, "uniform")} <= mrr.keys()]
    if paired:
        gain = np.mean([mrr[model, "generator"] - mrr[model, "uniform"] for model in paired])
        experiment.report.say(f"The generator gains {100 * gain:+.1f} points over uniform, on {', '.join(paired)}.")
