"""How good a run's forecasts of events were, beside those of the most frequent past facts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from tkg_jax._util.errors import require
from tkg_jax._util.progress import progress_bar
from tkg_jax.data.graph import TIME, Facts
from tkg_jax.evaluation.protocol import Protocol
from tkg_jax.prediction.activity import among
from tkg_jax.prediction.calibration import Calibration, calibration_of
from tkg_jax.prediction.candidates import Candidates
from tkg_jax.prediction.events import likeliest, probability_of, require_top
from tkg_jax.runs.run import RunOrPath, ready_to_answer

_METHODS = "model", "frequency"
_BINS = np.linspace(0, 1, 11)
_AREA_OF_ALL_DOTS = 600


@dataclass(frozen=True, eq=False)
class ForecastEvaluation:
    """What `evaluate_forecasts` returns."""

    split: str
    top: int
    fingerprint: str
    in_sample: bool
    """Whether the probabilities were fitted on the split that is scored."""
    events: pd.DataFrame
    """A row for each event that either method listed for a snapshot: whether it `happened`, the probabilities from the
    `model` and from `frequency`, and whether it was `listed_by_model` and `listed_by_frequency`."""

    def to_dict(self) -> dict[str, Any]:
        """What `tkg-jax evaluate --forecasts --json` prints."""
        about = {"split": self.split, "top": self.top, "fingerprint": self.fingerprint, "in_sample": self.in_sample}
        figures = {method: self._figures(method) for method in _METHODS}
        return about | {"periods": self.events["time"].nunique()} | figures

    def plot(self) -> Figure:
        """The reliability plot. A dot's area shows its number of events."""
        figure = Figure((5.5, 5.5), layout="constrained")
        axes = figure.subplots()
        axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
        for method in _METHODS:
            bins = self._reliability(method)
            axes.plot(bins["probability"], bins["happened"], label=method)
            axes.scatter(bins["probability"], bins["happened"], _AREA_OF_ALL_DOTS * bins["events"] / len(self.events))
        title = f"The top {self.top} of each {self.split} snapshot"
        axes.set_title(f"{title} (in-sample)" if self.in_sample else title)
        axes.set(xlabel="forecast probability", ylabel="share that happened")
        axes.legend()
        return figure

    def _figures(self, method: str) -> dict[str, Any]:
        listed = self.events[self.events[f"listed_by_{method}"]]
        return {
            "precision": float(listed["happened"].mean()),
            "mean_probability": float(listed[method].mean()),
            "brier": float(((self.events[method] - self.events["happened"]) ** 2).mean()),
            "reliability": self._reliability(method).to_dict("records"),
        }

    def _reliability(self, method: str) -> pd.DataFrame:
        bins = self.events.groupby(np.digitize(self.events[method], _BINS[1:-1]))
        return bins.agg(events=(method, "size"), probability=(method, "mean"), happened=("happened", "mean"))


def evaluate_forecasts(
    run: RunOrPath,
    *,
    split: str = "test",
    top: int = 10,
    in_sample: bool = False,
    progress: bool = True,
) -> ForecastEvaluation:
    """Forecast each snapshot of a held-out split from the facts before it, and see what came true.

    Periods without any fact are not scored, so both methods give their probabilities for a period that has facts.

    Args:
        run: a forecaster's run, or its folder.
        split: test or valid.
        top: how many events the model and the baseline each list for a snapshot.
        in_sample: accept the validation split, on which the probabilities were fitted. The result then says so.
        progress: show a bar on a terminal.

    Returns:
        The listed `events`, with `to_dict()` for the figures and `plot()` for the reliability plot.
    """
    require_top(top)
    run = ready_to_answer(run).before_observing()
    run.trainer.require_held_out()
    facts, is_in_sample = run.graph.split(Protocol(split).split), split == "valid"
    require(
        in_sample or not is_in_sample,
        "The probabilities are fitted on the validation split, so they are no forecasts of it. "
        "Use --split test, or add --in-sample.",
    )
    calibration, times, snapshots = calibration_of(run), np.unique(facts[:, TIME]).tolist(), []
    with progress_bar(f"Forecasting {split}", visible=progress) as report:
        for time in times:
            snapshots.append(_listed_events(Candidates(run, time), calibration, facts[facts[:, TIME] == time], top))
            report(len(snapshots) / len(times))
    events = pd.concat(snapshots, ignore_index=True).assign(in_sample=is_in_sample)
    return ForecastEvaluation(split, top, run.graph.fingerprint, is_in_sample, events)


def _listed_events(candidates: Candidates, calibration: Calibration, happened: Facts, top: int) -> pd.DataFrame:
    lists = {"model": likeliest(candidates, calibration, top)[0], "frequency": candidates.activity.most_frequent(top)}
    triples = np.unique(np.vstack(list(lists.values())), axis=0)
    return pd.DataFrame(triples, columns=["subject", "relation", "object"]).assign(
        time=candidates.cutoff,
        happened=among(triples, happened),
        model=probability_of(triples, candidates, calibration),
        frequency=candidates.activity.frequency(triples),
        **{f"listed_by_{method}": among(triples, listed) for method, listed in lists.items()},
    )
