"""How good a run's forecasts of events were, beside those of the most frequent past facts."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import scipy  # Its parts are slow to import, and load on first use.

from tkg_jax.answers.queries import PARTS, named
from tkg_jax.data.graph import Graph
from tkg_jax.evaluation.intervals import Interval, over_snapshots

if TYPE_CHECKING:
    from matplotlib.figure import Figure

METHODS = "model", "frequency"
FIGURES = "precision", "recall", "mean_probability", "brier"
_SHARES = "precision", "recall"
_BINS = np.linspace(0, 1, 11)


@dataclass(frozen=True, eq=False)
class Backtest:
    """The track record of a model's forecasts, and of a baseline's. A `method` is `model` or `frequency`."""

    graph: Graph = field(repr=False)
    top: int
    events: pd.DataFrame = field(repr=False)
    """A row of ids for each event that either method listed for a period: whether it `happened`, the probabilities from
    the `model` and from `frequency`, and whether it was `listed_by_model` and `listed_by_frequency`. Its
    `weight` is the number of periods that its own stands for: above 1 only where the empty periods were sampled."""
    happened: pd.Series = field(repr=False)
    """How many events happened in each period, among those that were asked about."""

    def to_dict(self) -> dict[str, Any]:
        """Return the figures, as `tkg-jax backtest --json` prints them. An undefined figure is None."""
        of_model, of_frequency = (self.by_period(method).replace({np.nan: None}).to_dict("index") for method in METHODS)
        label = self.graph.calendar.label
        periods = [
            {"time": label(time), "happened": count, **of_model[time], "frequency": of_frequency[time]}
            for time, count in zip(self.happened.index.tolist(), self.happened.tolist(), strict=True)
        ]
        lead = self._values("frequency")["brier"] - self._values("model")["brier"]
        return {
            "top": self.top,
            **self.figures("model"),
            "frequency": self.figures("frequency"),
            "brier_lead": self._mean(lead),
            "brier_lead_interval": self._interval(lead, least=-1),
            "periods": periods,
        }

    def to_frame(self) -> pd.DataFrame:
        """Return the `events` with names in place of ids."""
        return self.events.assign(**named(self.graph, self.events[list(PARTS)].to_numpy()))

    def plot(self) -> "Figure":
        """Draw precision and mean probability over time, beside the reliability plot."""
        from tkg_jax.events.pictures import track_record  # Matplotlib is slow to import.

        by_period = {method: self.by_period(method) for method in METHODS}
        return track_record(f"The top {self.top} of each period", self.graph, by_period, self._reliabilities())

    def figures(self, method: str = "model") -> dict[str, Any]:
        """Return precision, recall, mean probability and the Brier score, with 95% `intervals` and `reliability`."""
        values = self._values(method)
        intervals = {name: self._interval(own, is_share=name in _SHARES) for name, own in values.items()}
        means = {name: self._mean(own) for name, own in values.items()}
        return means | {"intervals": intervals, "reliability": self._reliability(method)}

    def by_period(self, method: str = "model") -> pd.DataFrame:
        """Return the four figures, with a row for each period."""
        means = {name: own.groupby(level=0).mean() for name, own in self._values(method).items()}
        return pd.DataFrame(means, self.happened.index)

    def _values(self, method: str) -> dict[str, pd.Series]:
        """Return the values that each figure is the mean of, indexed by their periods."""
        events = self.events.set_index("time")
        listed = events[events[f"listed_by_{method}"]]
        hits = listed["happened"].groupby(level=0).sum().reindex(self.happened.index, fill_value=0)
        recall = (hits / self.happened).repeat(self.happened.tolist())
        values = listed["happened"].astype(float), recall, listed[method], (events[method] - events["happened"]) ** 2
        return dict(zip(FIGURES, values, strict=True))

    def _reliability(self, method: str) -> list[dict[str, Any]]:
        """Sort the events into ten bins by their probability, and return the share of each bin that happened."""
        bins = self.events.set_index("time").groupby(np.digitize(self.events[method], _BINS[1:-1]))
        return [
            {
                "events": len(own),
                "probability": self._mean(own[method]),
                "happened": self._mean(own["happened"]),
                "interval": self._interval(own["happened"], is_share=True),
            }
            for _, own in bins
        ]

    def _reliabilities(self) -> dict[str, list[dict[str, Any]]]:
        return {method: self._reliability(method) for method in METHODS}

    @cached_property
    def _weights(self) -> pd.Series:
        return self.events.groupby("time")["weight"].first().reindex(self.happened.index, fill_value=1)

    def _mean(self, values: pd.Series) -> float | None:
        return float(np.average(values, weights=self._weights[values.index])) if len(values) else None

    def _interval(self, values: pd.Series, least: float = 0, *, is_share: bool = False) -> Interval:
        """Return the mean's interval. A share's covers the binomial one, as periods that agree show no spread."""
        if (mean := self._mean(values)) is None:
            return None
        weights = self._weights[values.index].to_numpy()
        weighted = mean + weights / weights.mean() * (values.to_numpy(float) - mean)
        ends = over_snapshots(weighted, values.index.to_numpy(int))
        if ends is not None and is_share:
            exact = scipy.stats.binomtest(round(mean * weights.sum()), round(weights.sum())).proportion_ci()
            ends = [min(ends[0], exact.low), max(ends[1], exact.high)]
        return None if ends is None or math.isclose(ends[0], ends[1]) else np.clip(ends, least, 1).tolist()


@dataclass(frozen=True, eq=False)
class ForecastEvaluation(Backtest):
    """The track record of the forecasts of one held-out split."""

    split: str

    @property
    def in_sample(self) -> bool:
        """Whether the best epoch was chosen on the split that is scored."""
        return self.split == "valid"

    def to_dict(self) -> dict[str, Any]:
        """Return the figures, as `tkg-jax evaluate --forecasts --json` prints them."""
        about = dict(split=self.split, top=self.top, fingerprint=self.graph.fingerprint, in_sample=self.in_sample)
        return about | {"periods": len(self.happened)} | {method: self.figures(method) for method in METHODS}

    def plot(self) -> "Figure":
        """Draw the reliability plot. A dot's area shows its number of events."""
        from tkg_jax.events.pictures import reliability

        title = f"The top {self.top} of each {self.split} snapshot"
        return reliability(f"{title} (in-sample)" if self.in_sample else title, self._reliabilities())
