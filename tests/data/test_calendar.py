import numpy as np
import pytest

from tkg_jax.data import Calendar, IntervalCalendar

WEEKS = Calendar("2024-01-01", "day", 7)
INTERVALS = IntervalCalendar(
    intervals=(("1950", "1990"), ("####", "1985"), ("1999", "1900")),
    buckets=((-40, 1949), (1950, 1979), (1980, 2000)),
    ends=((1, 2), (-1, 2), (2, 0)),
)


@pytest.mark.parametrize(
    ("calendar", "periods", "times", "starts", "extent"),
    [
        (
            WEEKS,
            [[0, 0], [1, 1], [2, 2]],
            range(3),
            ["2024-01-01", "2024-01-08", "2024-01-15"],
            ("2024-01-01", "2024-01-15"),
        ),
        (INTERVALS, [[1, 2], [2, 2], [0, 2]], range(3, 6), ["0000", "1950", "1980"], ("-0040", "2000")),
    ],
)
def test_both_calendars_answer_the_same_questions(calendar, periods, times, starts, extent):
    assert calendar.periods_of(np.arange(3)).tolist() == periods
    assert calendar.period_times(3) == times
    assert calendar.periods_of(np.array(times)).tolist() == [[0, 0], [1, 1], [2, 2]]
    assert calendar.period_starts(3).astype(str).tolist() == starts
    assert calendar.extent(np.arange(3)) == extent
