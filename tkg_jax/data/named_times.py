"""The dates that a benchmark folder's `time2id.txt` gives to its steps."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Int

from tkg_jax._util.errors import require, warn_of
from tkg_jax.data.calendar import NUMPY_UNITS, Calendar
from tkg_jax.data.graph import MAX_TIMES
from tkg_jax.data.tables.dates import DAY, MINUTE, PRECISIONS, STEP, UNKNOWN, parse_times

Times = Sequence[Int[np.ndarray, " facts"]]
"""Each file's steps."""

_FILE_NAMES = "time2id.txt", "ts2id.txt", "timestamp2id.txt"


def with_named_times(folder: Path, times: Times, calendar: Calendar) -> tuple[Times, Calendar]:
    """Return the steps in a calendar of dates if the folder gives their dates, and else as they were."""
    path = next(filter(Path.is_file, (folder / name for name in _FILE_NAMES)), None)
    if path is None or calendar.unit != "step":
        return times, calendar
    used = np.unique(np.concatenate(times))
    try:
        names = _read_names(path)
        ids = [str(calendar.label(step)) for step in used]
        for lacking in (number for number in ids if number not in names):
            raise ValueError(f"it has no date for the time {lacking}")
        dated = _calendar_of([names[number] for number in ids])
    except ValueError as error:
        warn_of([f"{path} is not used, and times stay step numbers: {error}. Give it a date and an id on each line."])
        return times, calendar
    if dated is None:
        return times, calendar
    return [dated[0][np.searchsorted(used, time)] for time in times], dated[1]


def _read_names(path: Path) -> dict[str, str]:
    """Return each id's date. Publishers put either column first, with tabs or commas, and some add a header."""
    lines = path.read_text("utf-8-sig").splitlines()
    rows = [[cell.strip('" ') for cell in re.split("\t" if "\t" in line else "[,;]", line)] for line in lines]
    pairs = [row[:2] for row in rows if len(row) >= 2 and any(character.isdigit() for character in row[0])]
    require(pairs, "it has no two columns")
    # Where both are numbers, the ids are the ones that count from near 0.
    first, second = np.max([[int(cell) if cell.isdecimal() else np.inf for cell in pair] for pair in pairs], axis=0)
    return dict(pairs) if first < second else {number: name for name, number in pairs}


def _calendar_of(texts: Sequence[str]) -> tuple[Int[np.ndarray, " texts"], Calendar] | None:
    """Return each date's step, in the longest period that fits them all; or None if the texts are numbers again."""
    seconds, precisions = parse_times(texts)
    if precisions.max() == STEP:
        return None
    require((seconds != UNKNOWN).all(), "a date is blank")
    moments, precision = seconds.astype("datetime64[s]"), precisions.min()
    if precision == MINUTE and (moments == moments.astype("datetime64[D]")).all():
        precision = DAY
    unit = PRECISIONS[precision]
    moments = moments.astype(f"datetime64[{NUMPY_UNITS[unit]}]")
    offsets = (moments - moments[0]).astype(np.int64)
    require((np.diff(offsets) > 0).all(), "its dates do not rise with their ids")
    stride = int(np.gcd.reduce(offsets)) or 1
    require(offsets[-1] // stride < MAX_TIMES, f"its dates span over {MAX_TIMES:,} periods")
    return offsets // stride, Calendar(str(moments[0]), unit, stride)  # type: ignore[arg-type]
