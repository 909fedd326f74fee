"""A backtest of a forecaster's top ten beside the ten most frequent recent facts, on the test periods."""

from pathlib import Path
from typing import Any

from common import Experiment, make_parser

import tkg_jax

FORMATS = {"precision": ".1%", "mean_probability": ".1%", "recall": ".1%", "brier": ".3f"}


def with_interval(value: float, interval: list[float] | None, form: str) -> str:
    return f"{value:{form}}" + (f" ({interval[0]:{form}} to {interval[1]:{form}})" if interval else "")


def cells(figures: dict[str, Any]) -> list[str]:
    return [with_interval(figures[name], figures["intervals"][name], form) for name, form in FORMATS.items()]


experiment = Experiment(make_parser(__doc__, ["icews14s"], ["tally", "echo"]))
for data in experiment.data_sets():
    for model in experiment.arguments.models:
        record = tkg_jax.backtest(experiment.trained(data, model))
        figures, name = record.to_dict(), Path(data).stem
        lead = with_interval(figures["brier_lead"], figures["brier_lead_interval"], ".3f")
        experiment.report.table(
            [
                f"{name}, {len(figures['periods'])} periods",
                "precision",
                "mean probability",
                "recall",
                "Brier score",
                "lead",
            ],
            [[model, *cells(figures), lead], ["frequency", *cells(figures["frequency"]), ""]],
        )
        experiment.report.figure(record.plot(), f"backtest-{name}-{model}")
