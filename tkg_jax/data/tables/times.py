"""Reading a table's columns of times, dropping the rows out of range, and choosing a calendar for the rest."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.reading import Reading, flag
from tkg_jax.data.calendar import Calendar
from tkg_jax.data.graph import MAX_TIMES
from tkg_jax.data.occurrences import moment_of
from tkg_jax.data.tables import conventions, dates
from tkg_jax.data.tables.account import EARLIER, LATER, TOO_EARLY
from tkg_jax.data.tables.columns import FactTable
from tkg_jax.data.tables.dates import DAY, MINUTE, PRECISIONS, SECONDS_PER_DAY, STEP, UNKNOWN, BadDate, ParsedTimes
from tkg_jax.data.tables.layouts import is_tgb_file
from tkg_jax.data.tables.periods import Period, calendar_from, calendar_of_spacing, is_below_a_day, offsets_of, steps_of

_EVER = np.iinfo(np.int64).max


class TimeColumn(NamedTuple):
    """A column of times, with each distinct text parsed once."""

    role: str
    codes: Int[np.ndarray, " rows"]
    """Each row's position among the texts."""
    texts: list[str]
    times: ParsedTimes

    @property
    def has_steps(self) -> bool:
        return bool((self.times.precision == STEP).any())

    def keeping(self, rows: Bool[np.ndarray, " rows"]) -> "TimeColumn":
        codes, used = pd.factorize(self.codes[rows])
        moments = ParsedTimes(self.times.value[used], self.times.precision[used])
        return TimeColumn(self.role, codes, [self.texts[code] for code in used], moments)

    def clipped(self, low: int, high: int) -> "TimeColumn":
        value = self.times.value
        return self._replace(times=self.times._replace(value=np.where(value == UNKNOWN, value, value.clip(low, high))))


class DateRange(NamedTuple):
    """The dates that a table covers. Both ends are included, and are numbered by `moment_of`."""

    first: int
    last: int
    labels: tuple[str | int, str | int]


class DatedTable(NamedTuple):
    """A table whose times have been read."""

    table: FactTable
    columns: list[TimeColumn]
    """One column for points in time, or two for starts and ends."""
    utc: bool
    """Whether times with an offset were converted to UTC."""

    @classmethod
    def of(cls, table: FactTable, date_format: str | None, period: Period | Calendar | None) -> "DatedTable":
        """Read a table's times, for the period that the user or a run has fixed, if any."""
        utc = period is not None and is_below_a_day(period)
        start = _parse_column(table, table.time_roles[0], date_format, utc)
        if len(table.time_roles) == 1:
            return cls(table, [start], utc)
        end = _parse_column(table, "end", date_format, utc, open_ends=not start.has_steps)
        for column, other in (start, end), (end, start):
            if column.has_steps and not other.has_steps and (other.times.value != UNKNOWN).any():
                text = column.texts[column.times.precision.argmax()]
                with _naming_the_line(table, column.role, column.texts):
                    remedy = f"If it is a year, add --date-format year; if it means no date, --missing={text}"
                    raise BadDate(text, f"is no date, as the {other.role}s are", remedy)
        starts, ends = start.times, conventions.without_null_ends(start.times, end.times)
        if period is None or period.unit == "year":
            starts, ends = conventions.with_years_as_years([starts, ends], [np.bincount(c.codes) for c in (start, end)])
        return cls(table, [start._replace(times=starts), end._replace(times=conventions.at_last_second(ends))], utc)

    @property
    def known_times(self) -> ParsedTimes:
        """The parsed times of all its distinct texts that are not blank."""
        value, precision = np.hstack([column.times for column in self.columns])
        return ParsedTimes(value[value != UNKNOWN], precision[value != UNKNOWN])

    def with_valid_times(self, dropped: Counter[str]) -> "DatedTable":
        """Drop and count the rows that have no time, or that end before they start."""
        start, end = (column.times.value[column.codes] for column in (self.columns[0], self.columns[-1]))
        is_blank, is_reversed = (start == UNKNOWN) & (end == UNKNOWN), (start > end) & (end != UNKNOWN)
        dropped["blank time"] += int(is_blank.sum())
        dropped["ends before it starts"] += int(is_reversed.sum())
        return self._keeping(~(is_blank | is_reversed))

    def _keeping(self, rows: Bool[np.ndarray, " rows"]) -> "DatedTable":
        if rows.all():
            return self
        return self._replace(table=self.table.keeping(rows), columns=[c.keeping(rows) for c in self.columns])

    def in_range(self, reading: Reading, calendar: Calendar | None, dropped: Counter[str]) -> "DatedTable":
        """Drop and count the rows outside the user's dates, or before a run's calendar. Intervals are cut to fit."""
        dated, precisions = self, self.known_times.precision
        if not len(precisions):
            return self
        in_steps = bool(precisions[0] == STEP)
        if reading.first_date is not None:
            first, _ = _extent("first_date", str(reading.first_date), in_steps, self.utc)
            dated = dated._between(first, _EVER, EARLIER, dropped)
        if reading.last_date is not None:
            _, last = _extent("last_date", str(reading.last_date), in_steps, self.utc)
            dated = dated._between(-_EVER, last, LATER, dropped)
        # Step numbers beside dates are no early dates, and `steps` refuses them.
        if calendar and in_steps == (calendar.unit == "step"):
            dated = dated._between(_beginning(0, calendar), _EVER, TOO_EARLY, dropped)
        return dated

    def _between(self, low: int, high: int, reason: str, dropped: Counter[str]) -> "DatedTable":
        start, end = (column.times.value[column.codes] for column in (self.columns[0], self.columns[-1]))
        start = np.where(start == UNKNOWN, end, start)
        outside = (start > high) | ((end < low) & (end != UNKNOWN))
        dropped[reason] += int(outside.sum())
        inside = self._keeping(~outside)
        return inside._replace(columns=[column.clipped(low, high) for column in inside.columns])

    def steps(self, calendar: Calendar) -> Int[np.ndarray, "rows 2"]:
        """Return each row's first and last step, or -1 where that is unknown."""
        steps = []
        for column in self.columns:
            with _naming_the_line(self.table, column.role, column.texts):
                distinct = steps_of(column.texts, column.times, calendar, exact=len(self.columns) == 1)
            steps.append(distinct.astype(np.int32)[column.codes])
        return np.column_stack([steps[0], steps[-1]])

    def offsets(self, calendar: Calendar) -> Int[np.ndarray, " rows"]:
        """Return how far into its period each row's time lies."""
        (column,) = self.columns
        return offsets_of(column.times.value, calendar)[1].astype(np.int32)[column.codes]

    def date_range(self, reading: Reading, calendar: Calendar, last_step: int) -> DateRange:
        """Return the table's first and last date, or the user's. An open interval lasts to `last_step`."""
        in_steps, (value, precision) = calendar.unit == "step", self.known_times
        first, last = value.min(), conventions.at_last_second(ParsedTimes(value, precision)).value.max()
        if not in_steps and calendar.unit != "minute":
            first, last = first - first % SECONDS_PER_DAY, last - last % SECONDS_PER_DAY + SECONDS_PER_DAY - 1
        if len(self.columns) == 2:
            steps = self.steps(calendar)
            first = _beginning(steps[steps >= 0].min(), calendar)
            last = _beginning((last_step if (steps[:, 1] < 0).any() else steps.max()) + 1, calendar) - 1
        if reading.first_date is not None:
            first = max(_extent("first_date", str(reading.first_date), in_steps, self.utc)[0], _beginning(0, calendar))
        if reading.last_date is not None:
            last = _extent("last_date", str(reading.last_date), in_steps, self.utc)[1]
        ends = np.array([first, last])
        steps, offsets = offsets_of(ends, calendar)
        unit = "m" if calendar.unit == "minute" else "D"
        labels = ends if in_steps else ends.astype("datetime64[s]").astype(f"datetime64[{unit}]").astype(str)
        first_moment, last_moment = moment_of(steps.clip(max=MAX_TIMES), offsets).tolist()
        return DateRange(first_moment, last_moment, tuple(labels.tolist()))


def _parse_column(
    table: FactTable, role: str, date_format: str | None, utc: bool, open_ends: bool = False
) -> TimeColumn:
    codes, distinct = pd.factorize(table.cells.frame[role])
    texts = distinct.tolist()
    with _naming_the_line(table, role, texts):
        filled = conventions.without_open_ends(texts) if open_ends else texts
        moments = dates.parse_times(filled, date_format, month_first=table.header.layout.month_first, utc=utc)
    if is_tgb_file(table.cells.path):
        moments = conventions.at_nearest_midnight(moments)
    return TimeColumn(role, codes, texts, moments)


def _beginning(step: int, calendar: Calendar) -> int:
    """Return the start of a step, in seconds since 1970 or as the data's own step number."""
    if calendar.unit == "step":
        return int(calendar.label(step))
    return int(calendar.moments(np.array(step)).astype("datetime64[s]").astype(np.int64))


def choose_calendar(tables: Sequence[DatedTable], period: Period | None) -> Calendar:
    """Return the calendar that begins with the first time, in the given period.

    By default, the period follows the spacing of the times, or else the precision of most cells.
    """
    value, precision = np.hstack([dated.known_times for dated in tables])
    if not len(value):
        return Calendar()  # No row is kept, so any calendar will do.
    cells = np.zeros(len(PRECISIONS))
    for column in (column for dated in tables for column in dated.columns):
        rows = np.bincount(column.codes, minlength=len(column.texts)) * (column.times.value != UNKNOWN)
        cells += np.bincount(column.times.precision, rows, len(PRECISIONS))
    middle = int(np.searchsorted(cells.cumsum(), cells.sum() / 2))
    own = Period(PRECISIONS[max(middle, DAY)])  # type: ignore[arg-type]
    require(
        period is None or own.unit != "step" or period.unit == "step",
        "These times are step numbers, so --period must be a number of steps. If they count seconds, add "
        "--date-format seconds; if a spreadsheet's days, --date-format excel.",
    )
    value = value[(precision == STEP) == (own.unit == "step")]
    return calendar_from(int(value.min()), period) if period else calendar_of_spacing(value, own)


def moment_after(option: str, text: str, calendar: Calendar) -> int:
    """Return the first moment after all that a text covers, as `moment_of` numbers it."""
    _, last = _extent(option, text, calendar.unit == "step", is_below_a_day(calendar))
    steps, offsets = offsets_of(np.array([last + 1]), calendar)
    return int(moment_of(steps.clip(-1, MAX_TIMES), offsets)[0])


def _extent(option: str, text: str, in_steps: bool, utc: bool) -> tuple[int, int]:
    """Return the first and the last second that an option's date covers."""
    is_year = text.removeprefix("-").isdecimal() and len(text.removeprefix("-")) <= 4
    remedy = f"Write {flag(option)} like {'12' if in_steps else '2020-03-31'}."
    try:
        moments = dates.parse_times([text.strip()], "step" if in_steps else "year" if is_year else None, utc=utc)
    except BadDate as error:
        raise TkgError(f"{error}. {remedy}") from None
    (first,), (precision,) = moments
    require(first != UNKNOWN and in_steps == (precision == STEP), f"{text!r} is no time. {remedy}")
    return first, first // 60 * 60 + 59 if precision == MINUTE else conventions.at_last_second(moments).value[0]


@contextmanager
def _naming_the_line(table: FactTable, role: str, texts: Sequence[str]) -> Iterator[None]:
    """Turn a bad date into an error that names its first line."""
    try:
        yield
    except BadDate as error:
        line = table.cells.frame.index[table.cells.frame[role] == error.text][0]
        remedy = error.remedy or dates.remedy_for_date(error.text, texts)
        if "month" in table.header.positions:
            remedy = "It joins the columns year, month and day. Correct it, or read years alone with --time-column year"
        raise table.cells.error(line, str(error), remedy) from None
