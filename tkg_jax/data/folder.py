"""Benchmark folders, as they are published. `docs/data.md` describes the layouts."""

import datetime
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Int

from tkg_jax._util.errors import require, warn_of
from tkg_jax.data.calendar import Calendar, IntervalCalendar
from tkg_jax.data.cells import INTEGER, Cells, whole_number
from tkg_jax.data.graph import MAX_IDS, MAX_TIMES, OBJECT, RELATION, SPLITS, SUBJECT, TIME, Graph, hold_out
from tkg_jax.data.intervals import PARTIAL_DATE, read_intervals
from tkg_jax.data.named_times import Times, with_named_times
from tkg_jax.data.outliers import find_outlier
from tkg_jax.data.spelling import respellings
from tkg_jax.data.tables.columns import require_names
from tkg_jax.data.tables.dates import SERIAL_DAYS
from tkg_jax.data.tables.splits import hold_out_at_random

_VALID_SHARE = 0.1

_Vocabulary = tuple[tuple[str, ...], Callable[[str], int]]
"""The names, and a function from a cell to a position among them."""


def is_benchmark(path: Path) -> bool:
    """Tell whether a folder has its own splits. Any other is a folder of tables."""
    return path.is_dir() and any(entry.stem.lower() in SPLITS for entry in path.iterdir())


def read_folder(folder: Path) -> Graph:
    paths = {split: _split_file(folder, split) for split in SPLITS}
    files = {split: Cells.read(path) for split, path in paths.items() if split != "valid" or path.exists()}
    _require_timed(files["train"])
    first = files["train"].first_row
    width = min(max(len(first), 4), 5)
    for cells in files.values():
        cells.require_width(width, "subject, relation, object, time" + " and a fifth field" * (width - 4))

    notes: dict[str, int] = {}
    times: Times
    calendar: Calendar | IntervalCalendar
    if width == 5 and PARTIAL_DATE.fullmatch(first[4]):
        times, calendar, notes = read_intervals(files)
    else:
        times, calendar = _read_points(files, dated=not INTEGER.fullmatch(first[TIME]))
        times, calendar = with_named_times(folder, times, calendar)
        warn_of(_warnings_about_times(files, times, calendar))

    sized = (folder / "stat.txt").exists() or (folder / "entity2id.txt").exists()
    by_id = _holds_ids(files["train"], columns=3 if sized else 4)
    entities, entity_id = _vocabulary(folder, "entity", files, (SUBJECT, OBJECT), by_id)
    relations, relation_id = _vocabulary(folder, "relation", files, (RELATION,), by_id)
    splits = {
        split: np.column_stack([*map(cells.parse, range(3), (entity_id, relation_id, entity_id)), time])
        for (split, cells), time in zip(files.items(), times, strict=True)
    }
    if "valid" not in splits:
        train = splits["train"]
        if calendar.is_ordered and train[:, TIME].max() < splits["test"][:, TIME].min():
            splits["train"], splits["valid"] = hold_out(train, _VALID_SHARE)
        else:
            splits["train"], splits["valid"] = hold_out_at_random(train, calendar, _VALID_SHARE)
        notes["no valid.txt, cut from the training rows"] = len(splits["valid"])
    train, valid, test = (splits[split] for split in SPLITS)
    return Graph(entities, relations, train, valid, test, calendar, folder.resolve().name, notes)


def _split_file(folder: Path, split: str) -> Path:
    paths = [folder / f"{split}{suffix}" for suffix in (".txt", ".tsv", "")]
    return next(filter(Path.is_file, paths), paths[0])


def _require_timed(train: Cells) -> None:
    """Refuse another layout as a whole, such as YAGO15k's, since no one line is at fault."""
    untimed = int(train.parse(TIME, lambda text: not re.search(r"[\d#]", text)).sum())
    require(
        2 * untimed <= len(train.frame),
        f"{train.path} has a layout that is not read: {untimed:,} of its {len(train.frame):,} rows have no time as the "
        f"fourth of their tab-separated fields. Write the timed facts in that way, or as a table with a header.",
    )


def _holds_ids(train: Cells, columns: int) -> bool:
    """Tell whether a file holds ids, as it does if these columns of its first row are all whole numbers."""
    is_whole = [train.parse(column, lambda text: bool(INTEGER.fullmatch(text))) for column in range(columns)]
    has_ids = np.logical_and.reduce(is_whole)
    if not has_ids[0] and 2 * has_ids.sum() > len(has_ids):
        raise train.error(train.frame.index[0], "it has a name where most rows have ids")
    return bool(has_ids[0])


def _warnings_about_times(files: Mapping[str, Cells], times: Times, calendar: Calendar) -> Iterator[str]:
    steps = np.concatenate(times)
    if calendar.unit == "step" and all(calendar.label(end) in SERIAL_DAYS for end in (0, steps.max())):
        yield (
            f"{files['train'].path}: times such as {calendar.label(0)} are read as steps, but look like the day "
            f"numbers that a spreadsheet saves for dates. If they are, write them as YYYY-MM-DD."
        )
    if found := find_outlier(steps, calendar):
        outlier, rest = found
        cells, time = next(pair for pair in zip(files.values(), times, strict=True) if outlier in pair[1])
        yield (
            f"{cells.place(cells.frame.index[time == outlier][0])}: {calendar.label(outlier)} lies far from the other "
            f"times, {calendar.label(rest[0])} to {calendar.label(rest[-1])}. Correct that line if it is a slip."
        )


def _read_points(files: Mapping[str, Cells], dated: bool) -> tuple[list[Int[np.ndarray, " facts"]], Calendar]:
    """Return each file's steps from 0, and their calendar. Numbers that advance by 24 or 15 get that stride."""
    times = [cells.parse(TIME, _day_number if dated else whole_number) for cells in files.values()]
    distinct = np.unique(np.concatenate(times))
    first = int(distinct[0])
    if dated:
        calendar = Calendar(datetime.date.fromordinal(first).isoformat(), "day")
    else:
        calendar = Calendar(str(first), "step", int(np.gcd.reduce(distinct - first)) or 1)
    require(
        (distinct[-1] - first) // calendar.stride < MAX_TIMES,
        f"The times in {files['train'].path} run from {first} to {distinct[-1]}, "
        f"past the limit of {MAX_TIMES:,} steps. Use a coarser unit.",
    )
    return [(time - first) // calendar.stride for time in times], calendar


def _vocabulary(
    folder: Path, kind: str, files: Mapping[str, Cells], columns: Sequence[int], by_id: bool
) -> _Vocabulary:
    if not by_id:
        distinct = set().union(*(cells.frame[c].unique() for cells in files.values() for c in columns))
        require_names(str(folder), f"{kind} names", len(distinct))
        spelled = respellings(set(map(_composed, distinct)))
        name_of = {text: spelled.get(_composed(text), _composed(text)) for text in distinct}
        positions = {name: position for position, name in enumerate(sorted(set(name_of.values())))}
        return tuple(positions), lambda text: positions[name_of[text]]

    size, source = 0, ""
    if (stat := folder / "stat.txt").exists():
        sizes = Cells.read(stat)
        size = int(sizes.parse(0 if kind == "entity" else 1, _id_parser("size", MAX_IDS + 1, ""))[0])
        source = ", as stat.txt says"
    named: dict[int, str] = {}
    if (name_file := folder / f"{kind}2id.txt").exists():
        listing = Cells.read(name_file)
        ids = listing.parse(1, _id_parser(f"{kind} id", size or MAX_IDS, source)).tolist()
        for line, position, name in zip(listing.frame.index, ids, map(_composed, listing.frame[0]), strict=True):
            if named.setdefault(position, name) != name:
                raise listing.error(line, f"id {position} already belongs to {named[position]!r}")
        if not size:
            size, source = max(named) + 1, f", as {name_file.name} says"
    parse_id = _id_parser(f"{kind} id", size or MAX_IDS, source)
    size = size or 1 + max(int(cells.parse(c, parse_id).max()) for cells in files.values() for c in columns)
    return tuple(named.get(position, str(position)) for position in range(size)), parse_id


def _composed(name: str) -> str:
    """Give a name Unicode's composed form, since an accent may be stored with its letter or after it."""
    return unicodedata.normalize("NFC", name)


def _id_parser(kind: str, size: int, source: str) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not 0 <= (value := whole_number(text)) < size:
            raise ValueError(f"{kind} {value} is out of range (0 to {size - 1}{source})")
        return value

    return parse


def _day_number(text: str) -> int:
    try:
        return datetime.datetime.strptime(text, "%Y-%m-%d").toordinal()
    except ValueError:
        raise ValueError(f"{text!r} is not a possible date of the form YYYY-MM-DD") from None
