"""How good a run's forecasts of events were, beside those of the most frequent past facts."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from tkg_jax._util.progress import progress_bar
from tkg_jax.data.graph import TIME
from tkg_jax.evaluation.protocol import Protocol
from tkg_jax.prediction.events.activity import among
from tkg_jax.prediction.events.chances import Chances, chances_of
from tkg_jax.prediction.events.forecasting import chance_of, likeliest, require_top
from tkg_jax.prediction.events.outlook import Outlook
from tkg_jax.runs.run import Run, ready_to_answer

_RIVALS = "model", "frequency"
_BINS = np.linspace(0, 1, 11)


@dataclass(frozen=True, eq=False)
class ForecastCheck:
    """What `evaluate_forecasts` returns."""

    split: str
    top: int
    fingerprint: str
    events: pd.DataFrame
    """A row for each event that either rival listed for a period: whether it `happened`, the chance that the `model`
    and that `frequency` gave it, and whether it was `listed_by_model` and `listed_by_frequency`."""

    def to_dict(self) -> dict[str, Any]:
        """What `tkg-jax evaluate --forecasts --json` prints."""
        about = {"split": self.split, "top": self.top, "fingerprint": self.fingerprint}
        return about | {"periods": self.events["time"].nunique()} | {rival: self._figures(rival) for rival in _RIVALS}

    def plot(self) -> Figure:
        """The reliability plot. A dot's area shows its number of events."""
        figure = Figure((5.5, 5.5), layout="constrained")
        axes = figure.subplots()
        axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
        for rival in _RIVALS:
            bins = self._reliability(rival)
            axes.plot(bins["probability"], bins["happened"], label=rival)
            axes.scatter(bins["probability"], bins["happened"], 600 * bins["events"] / len(self.events))
        axes.set(
            xlabel="forecast chance",
            ylabel="share that happened",
            title=f"The top {self.top} of each {self.split} period",
        )
        axes.legend()
        return figure

    def _figures(self, rival: str) -> dict[str, Any]:
        listed = self.events[self.events[f"listed_by_{rival}"]]
        return {
            "precision": float(listed["happened"].mean()),
            "mean_probability": float(listed[rival].mean()),
            "brier": float(((self.events[rival] - self.events["happened"]) ** 2).mean()),
            "reliability": self._reliability(rival).to_dict("records"),
        }

    def _reliability(self, rival: str) -> pd.DataFrame:
        bins = self.events.groupby(np.digitize(self.events[rival], _BINS[1:-1]))
        return bins.agg(events=(rival, "size"), probability=(rival, "mean"), happened=("happened", "mean"))


def evaluate_forecasts(
    run: Run | str | os.PathLike[str], *, split: str = "test", top: int = 10, progress: bool = True
) -> ForecastCheck:
    """Forecast each period of a held-out split from the facts before it, and see what came true.

    Args:
        run: a forecaster's run, or its folder.
        split: test, or valid, on which the chances were fitted.
        top: how many events each rival lists for a period.
        progress: show a bar on a terminal.
    """
    require_top(top)
    run = ready_to_answer(run)
    run.trainer.require_held_out()
    facts, chances = run.graph.split(Protocol(split).split), chances_of(run)
    times, periods = range(facts[:, TIME].min(), facts[:, TIME].max() + 1), []
    with progress_bar(f"Forecasting {split}", visible=progress) as report:
        for time in times:
            periods.append(_check_period(Outlook(run, time), chances, facts[facts[:, TIME] == time], top))
            report(len(periods) / len(times))
    return ForecastCheck(split, top, run.graph.fingerprint, pd.concat(periods, ignore_index=True))


def _check_period(outlook: Outlook, chances: Chances, happened: np.ndarray, top: int) -> pd.DataFrame:
    lists = {"model": likeliest(outlook, chances, top)[0], "frequency": outlook.activity.most_frequent(top)}
    triples = np.unique(np.vstack(list(lists.values())), axis=0)
    return pd.DataFrame(triples, columns=["subject", "relation", "object"]).assign(
        time=outlook.cutoff,
        happened=among(triples, happened),
        model=chance_of(triples, outlook, chances),
        frequency=outlook.activity.frequency(triples),
        **{f"listed_by_{rival}": among(triples, listed) for rival, listed in lists.items()},
    )
