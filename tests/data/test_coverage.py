"""How far a graph has been observed."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import tkg_jax
from tkg_jax.data.coverage import share_observed, whole_periods
from tkg_jax.data.tables.times import moment_after

pytestmark = pytest.mark.filterwarnings("ignore::tkg_jax.TkgWarning")


def graph_with(sizes, every="D", **reading):
    """So many different facts on each date, from a Monday on."""
    dates = pd.date_range("2024-01-01", periods=len(sizes), freq=every).strftime("%Y-%m-%d")
    rows = [(f"a{n}", "r", "b", date) for date, size in zip(dates, sizes, strict=True) for n in range(size)]
    return tkg_jax.load(pd.DataFrame(rows, columns=["subject", "relation", "object", "time"]), **reading)


def told(graph, date):
    return replace(graph, observed_until=moment_after("through", date, graph.calendar))


def test_a_day_has_only_begun_if_it_is_far_smaller_than_its_like():
    weeks = ([40] * 5 + [4] * 2) * 5
    assert share_observed(graph_with([*weeks, 10])) == pytest.approx(10 / 40)
    assert share_observed(graph_with([*weeks, 37])) == share_observed(graph_with(weeks[:-1])) == 1


def test_ordinary_noise_is_not_taken_for_a_beginning():
    sizes = np.random.default_rng(0).poisson(12, 60)
    assert all(share_observed(graph_with(sizes[:days])) == 1 for days in range(30, 60))


def test_the_dates_of_its_rows_tell_how_far_a_week_has_got():
    workweeks = ([2] * 5 + [0] * 2) * 6
    assert share_observed(graph_with([*workweeks, 2, 2], period="week")) == pytest.approx(2 / 5)
    assert share_observed(graph_with(workweeks, period="week")) == 1
    assert share_observed(told(graph_with([*workweeks, 2], period="week"), "2024-02-15")) == pytest.approx(4 / 5)


def test_a_period_that_always_comes_on_one_date_is_whole_with_it():
    assert share_observed(graph_with([3] * 14, every="ME")) == 1  # The last is a February.


def test_what_the_run_was_told_decides():
    short, usual = graph_with([40] * 9 + [2]), graph_with([40] * 9 + [38])
    assert (whole_periods(short), whole_periods(told(short, "2024-01-10"))) == (9, 10)
    assert (whole_periods(usual), whole_periods(told(usual, "2024-01-09"))) == (10, 9)
    assert whole_periods(told(usual, "2024-01")) == 31
