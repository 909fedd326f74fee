"""The daily top ten of a forecaster beside the ten most frequent past facts, on the test split."""

from pathlib import Path

from common import Experiment, make_parser

import tkg_jax

experiment = Experiment(make_parser(__doc__, ["icews14s"], ["echo"]))
arguments = experiment.arguments
for data in experiment.data_sets():
    for model in arguments.models:
        check = tkg_jax.evaluate_forecasts(experiment.trained(data, model))
        rows = [
            [ranking, f"{figures['precision']:.1%}", f"{figures['mean_probability']:.1%}", f"{figures['brier']:.3f}"]
            for ranking, figures in check.to_dict().items()
            if ranking in ("model", "frequency")
        ]
        experiment.report.table([f"{model} on {data}", "precision", "mean probability", "Brier score"], rows)
        experiment.report.figure(check.plot(), f"reliability-{Path(data).name}-{model}")
