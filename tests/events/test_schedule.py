"""Which of the coming periods will have any fact."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from tkg_jax.data import Calendar
from tkg_jax.events.schedule import SnapshotSchedule
from tkg_jax.tasks import Forecasting


def task_of(times, calendar):
    facts = np.column_stack([np.zeros((len(times), 3), int), times])
    return Forecasting("echo", SimpleNamespace(facts=facts, calendar=calendar, next_time=times[-1] + 1))


def schedule_of(times, calendar):
    return SnapshotSchedule(task_of(times, calendar))


@pytest.mark.parametrize(
    ("frequency", "count"), [("B", 60), ("W-FRI", 20), ("2W", 20), ("ME", 30), ("BMS", 30), ("QS", 12), ("YE", 6)]
)
def test_a_regular_calendar_goes_on(frequency, count):
    dates = pd.date_range("2010-01-01", periods=count + 3, freq=frequency)
    days = np.asarray((dates - dates[0]).days)
    schedule, end = schedule_of(days[:count], Calendar(str(dates[0].date()), "day")), days[count - 1] + 1
    for ahead, day in enumerate(days[count:]):
        assert schedule.expect(end, day, day) == pytest.approx((day, day, 1, ahead, 1), abs=0.01)
    empty = np.setdiff1d(np.arange(days[count - 1], days[-1] + 7), days)[0]
    assert schedule.expect(end, empty, empty).has_snapshot < 0.01
    assert schedule.expect(end, end, days[-1]).length == pytest.approx(3, abs=0.01)


def test_irregular_periods_have_facts_at_their_rate():
    times = np.flatnonzero(np.random.default_rng(0).random(1000) < 0.2)
    schedule, first = schedule_of(times, Calendar()), times[-1] + 1
    rate = len(times) / (first - times[0])
    assert schedule.expect(first, first, first).has_snapshot == pytest.approx(rate, rel=1e-3)
    span = schedule.expect(first, first + 10, first + 14)
    expected = 1 - (1 - rate) ** 5
    assert span[2:] == pytest.approx((expected, 10 * rate, 5 * rate / expected), rel=1e-3)


def test_a_long_pause_is_forgotten_once_facts_come_again():
    task = task_of(np.r_[0:50, 5000:5005], Calendar())
    assert SnapshotSchedule(task).expect(5005, 5005, 5005).has_snapshot > 0.9 and task.next_snapshot(5005) == 5005
    assert task_of(np.arange(0, 71, 7), Calendar()).next_snapshot(71) == 77


def test_what_is_expected_depends_on_no_later_period():
    times = np.r_[np.flatnonzero(np.arange(60) % 7 < 5), 60:200:3]
    whole, early = (schedule_of(own, Calendar("2024-01-01", "day")) for own in (times, times[times < 40]))
    np.testing.assert_allclose(whole.shares(40, 50), early.shares(40, 50), atol=1e-12)
    assert whole.shares(40, 43).round().tolist() == [0, 0, 1, 1]
