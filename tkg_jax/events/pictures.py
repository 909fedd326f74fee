"""Plots of a backtest: precision over time, and reliability diagrams."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from tkg_jax.data.graph import Graph
from tkg_jax.data.time_points import TimePoints

Bins = Mapping[str, list[dict[str, Any]]]
"""The bins of each method's reliability plot."""

_AREA_OF_ALL_DOTS = 600
_MAX_UNSMOOTHED_PERIODS = 60
"""A line over more periods shows their moving mean."""
_SLANT = 30
"""The angle of the dates on an axis, in degrees. Level ones with a time of day would run together."""


def track_record(title: str, graph: Graph, by_period: Mapping[str, pd.DataFrame], bins: Bins) -> Figure:
    figure = Figure((11, 4.5), layout="constrained")
    over_time, by_bin = figure.subplots(1, 2, width_ratios=(3, 2))
    width = -(-len(by_period["model"]) // _MAX_UNSMOOTHED_PERIODS)
    means = {method: own.rolling(width, min_periods=1).mean() for method, own in by_period.items()}
    over_time.plot(means["model"]["precision"], "C0.-", label="model: happened")
    over_time.plot(means["model"]["mean_probability"], "C0--", label="model: forecast")
    over_time.plot(means["frequency"]["precision"], "C1.-", alpha=0.6, label="frequency: happened")
    over_time.set(title=title, ylabel="share of the list" + f", mean of {width} periods" * (width > 1))
    over_time.set_ylim(bottom=0)
    over_time.yaxis.set_major_formatter(PercentFormatter(1))
    over_time.legend()
    label_times(over_time, graph, 0)
    _draw_reliability(by_bin, "Reliability", bins)
    return figure


def reliability(title: str, bins: Bins) -> Figure:
    figure = Figure((5.5, 5.5), layout="constrained")
    _draw_reliability(figure.subplots(), title, bins)
    return figure


def _draw_reliability(axes: Axes, title: str, bins: Bins) -> None:
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    for method, rows in bins.items():
        own = pd.DataFrame(rows, columns=["probability", "happened", "events"], dtype=float)
        axes.plot(own["probability"], own["happened"], label=method)
        axes.scatter(own["probability"], own["happened"], _AREA_OF_ALL_DOTS * own["events"] / own["events"].sum())
    axes.set(title=title, xlabel="forecast probability", ylabel="share that happened")
    axes.legend()


def label_times(axes: Axes, graph: Graph, first: int) -> None:
    """Write dates along the horizontal axis, whose 0 is the graph's time `first`."""
    last = TimePoints(graph).times - 1 if first else np.inf  # Only buckets begin above 0, and none follows the last.
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    label = FuncFormatter(lambda time, _: str(graph.calendar.label(first + int(time))) if 0 <= time <= last else "")
    axes.xaxis.set_major_formatter(label)
    axes.tick_params("x", labelrotation=_SLANT)
