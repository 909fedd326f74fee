"""Scoring models under their default recipes, beside published scores and beside ranking by frequency."""

from dataclasses import asdict

from common import Experiment, evaluated, make_parser, percent
from frequency import by_frequency

from tkg_jax import Run
from tkg_jax.models import SCORING_MODELS

PUBLISHED_ON_ICEWS14 = {
    "ttranse": 25.5,
    "hyte": 29.7,
    "ta-transe": 27.5,
    "ta-distmult": 47.7,
    "de-transe": 32.6,
    "de-distmult": 50.1,
    "de-simple": 52.6,
    "tero": 56.2,
    "telm": 62.5,
    "boxte": 58.2,
    "tcomplex": 56,
    "tntcomplex": 56,
}
HEADER = ["MRR", "Hits@1", "Hits@3", "Hits@10", "published MRR", "loss", "minutes", "validation MRR by epoch"]


def loss_of(run: Run) -> str:
    settings = asdict(run.settings)
    negatives = "all entities" if settings["sampler"] == "none" else f"{settings['negatives']} by {settings['sampler']}"
    return f"{settings['loss']}, {negatives}"


def minutes_of(run: Run) -> str:
    """Of training and validation, with their compilation."""
    seconds = sum(epoch["train_seconds"] + epoch.get("valid_seconds", 0) for epoch in run.log)
    return f"{seconds / 60:.1f}"


parser = make_parser(__doc__, ["icews14"], list(SCORING_MODELS))
experiment = Experiment(parser)
arguments = experiment.arguments
for data in experiment.data_sets():
    rows = [["entity frequency", *percent(by_frequency(experiment.graphs[data])), None, None, None, None]]
    for model in arguments.models:
        run = experiment.trained(data, model)
        curve = ", ".join(f"{e['epoch']}: {100 * e['valid']['mrr']:.1f}" for e in run.log if "valid" in e)
        published = PUBLISHED_ON_ICEWS14.get(model) if data == "icews14" else None
        rows.append([model, *percent(evaluated(run)), published, loss_of(run), minutes_of(run), curve])
    experiment.report.table([data, *HEADER], rows)
