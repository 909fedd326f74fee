"""Reading tables of events, from bytes to facts. `docs/layout.md` lists the stages."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tkg_jax._util.errors import TkgError
from tkg_jax._util.reading import Reading
from tkg_jax.data.graph import Graph
from tkg_jax.data.tables import account
from tkg_jax.data.tables.columns import label_of
from tkg_jax.data.tables.facts import MAX_EXPANDED, TableFacts, facts_in
from tkg_jax.data.tables.formats import TableData, TableReader
from tkg_jax.data.tables.names import complete_rows, require_kinds, settle_names
from tkg_jax.data.tables.periods import Period, parse_period
from tkg_jax.data.tables.times import DatedTable, choose_calendar
from tkg_jax.data.tables.warnings import warnings_about_times

_MAX_FACTS_PER_INTERVAL = 100
"""If intervals would give more facts each than this by days, the user must choose the period."""


def read_events(data: Sequence[TableData], reading: Reading, joining: Graph | None = None) -> TableFacts:
    """Read several tables as one. Events that are `joining` a graph take its calendar, and may be none at all."""
    calendar = joining.calendar if joining and joining.calendar.is_ordered else None
    period = None if reading.period is None else parse_period(str(reading.period))
    unit = (calendar or period or Period("day")).unit
    date_format = "step" if unit == "step" else reading.date_format
    require_kinds(reading, joining)

    dropped: Counter[str] = Counter()
    reader = TableReader(reading, clock=unit == "minute")
    tables = [complete_rows(table, reading, dropped) for part in data for table in reader.read(part)]
    dated = [DatedTable.of(table, date_format, calendar or period).with_valid_times(dropped) for table in tables]
    dated = [part.in_range(reading, calendar, dropped) for part in dated]
    calendar = calendar or choose_calendar(dated, period)
    tables = [part.table for part in dated]
    settle_names(tables, reading, joining)
    events = facts_in(dated, calendar, reading, dropped, joining.num_times - 1 if joining else 0)

    if not (len(events.spans) or joining):
        remedy = account.remedy_for(+dropped, reading)
        raise TkgError(f"{label_of(tables)} holds no complete fact. {account.describe_rows(events.rows)}. {remedy}")
    if problem := _too_many_facts(events, label_of(tables), is_default_period=not (period or joining)):
        raise TkgError(" ".join([problem, *warnings_about_times(events)]))
    return events


def _too_many_facts(events: TableFacts, label: str, is_default_period: bool) -> str:
    """Return the cause and the remedy if the intervals would expand to too many facts, or else an empty text."""
    rows, calendar = len(events.spans), events.calendar
    added = int(np.sum(events.spans[:, 4] - events.spans[:, 3], dtype=np.int64))
    facts_each = 1 + added / max(rows, 1)
    if is_default_period and (calendar.unit, calendar.stride) == ("day", 1) and facts_each > _MAX_FACTS_PER_INTERVAL:
        days_in = {"week": 7, "month": 30, "quarter": 91}
        fitting = [period for period, days in days_in.items() if facts_each / days <= _MAX_FACTS_PER_INTERVAL]
        return (
            f"By days, the intervals of {label} would swell from {rows:,} rows to {rows + added:,} facts. "
            f"Give --period {' or '.join([*fitting, 'year'])}; or --period day if you want them all."
        )
    if added > MAX_EXPANDED:
        return (
            f"The intervals of {label} cover {added:,} periods, past the limit of {MAX_EXPANDED:,}. "
            f"Use a longer --period, or fewer dates."
        )
    return ""
