"""Collecting the columns that hold the facts, as cleaned text. Each distinct text is stored once."""

import datetime
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.reading import KIND_ROLES, ROLES, Reading
from tkg_jax.data.cells import Cells
from tkg_jax.data.graph import MAX_FACTS, MAX_IDS
from tkg_jax.data.tables.account import BROKEN, HEADER
from tkg_jax.data.tables.header import DATE_PARTS, Header

_WHOLE_FLOAT = re.compile(r"-?\d+\.0")


class FactTable(NamedTuple):
    """The cells of one file, sheet or DataFrame that hold its facts."""

    header: Header
    cells: Cells
    """One column of text for each role, such as `subject` or `time`."""
    skipped: Mapping[str, int]
    """The number of rows that were dropped while the file was split into cells, by reason."""

    @property
    def time_roles(self) -> list[str]:
        return [role for role in ("time", "start", "end") if role in self.cells.frame]

    def keeping(self, rows: np.ndarray) -> "FactTable":
        return self._replace(cells=Cells(self.cells.path, self.cells.frame[rows], self.cells.unit))


class ColumnCollector:
    """Collects a table's rows in chunks, and refuses them as soon as they pass a limit."""

    def __init__(self, label: str, header: Header, reading: Reading) -> None:
        self.label, self._header, self._reading = label, header, reading
        self._markers = {*reading.texts_of("missing"), header.layout.missing} - {""}
        self._rows = self._broken = 0
        self._lines: list[np.ndarray] = [np.zeros(0, int)]
        self._codes: dict[str, list[np.ndarray]] = {role: [np.zeros(0, np.int32)] for role in header.positions}
        self._values: dict[str, dict[Any, int]] = {
            _vocabulary(role): defaultdict(count().__next__) for role in self._codes
        }
        for line in header.facts_above:
            self.reject(line, "a fact stands above the header")

    def reject(self, line: int, problem: str) -> None:
        """Refuse a bad line, or count it if the user asked to skip such lines."""
        if not self._reading.skip_bad_lines:
            remedy = "Correct it, or add --skip-bad-lines to drop and count such lines."
            raise TkgError(f"{self.label}, line {line}: {problem}. {remedy}")
        self._broken += 1

    def add(self, lines: Sequence[int] | np.ndarray, columns: Iterable[pd.Series | tuple[str, ...]]) -> None:
        """Add rows, given as their line numbers and one column for each of the header's roles."""
        self._rows += len(lines)
        require_rows(self.label, self._rows)
        self._lines.append(np.asarray(lines))
        for (role, codes), column in zip(self._codes.items(), columns, strict=True):
            known = self._values[_vocabulary(role)]
            # pandas would take Python's strings to end at a NUL.
            if isinstance(column, pd.Series) and column.dtype != object:
                which, values = pd.factorize(column, use_na_sentinel=False)
                self._require_names(role, len(values))
                cells = _as_iso(values) if role in ROLES[3:] and _is_plain_time(values) else values.tolist()
                codes.append(np.fromiter(map(known.__getitem__, cells), np.int32)[which])
            else:
                codes.append(np.fromiter(map(known.__getitem__, column), np.int32))
            self._require_names(role, len(known))

    def _require_names(self, role: str, names: int) -> None:
        if role in ("subject", "relation", "object"):
            require_names(self.label, _vocabulary(role), names)

    def table(self, unit: str) -> FactTable:
        """Return the collected table. `unit` is what messages call a position in it: `line` or `row`."""
        texts = {kind: self._texts(values) for kind, values in self._values.items()}
        columns = {role: texts[_vocabulary(role)].take(np.concatenate(codes)) for role, codes in self._codes.items()}
        frame = pd.DataFrame(columns, np.concatenate(self._lines))
        is_header = self._repeats_header(frame)
        frame = frame[~is_header].copy() if is_header.any() else frame
        for role in frame.columns.intersection(["subject", "relation", "object"]):
            frame[role] = _without_added_decimals(frame[role])
        if parts := [part for part in DATE_PARTS if part in frame]:
            frame["time"] = _joined_dates([frame["time"], *map(frame.pop, parts)])
        implied = self._reading.implied_relation or self._header.layout.implied_relation
        if implied and "relation" not in frame:
            frame.insert(1, "relation", pd.Series(self._clean(implied), frame.index, "category"))
        for role in KIND_ROLES:
            if kind := getattr(self._reading, role):
                frame[role] = pd.Series(kind.strip(), frame.index, "category")
        return FactTable(
            self._header, Cells(self.label, frame, unit), {HEADER: int(is_header.sum()), BROKEN: self._broken}
        )

    def _repeats_header(self, frame: pd.DataFrame) -> np.ndarray:
        names = {role: self._clean(self._header.names[position]) for role, position in self._header.positions.items()}
        # A row that equals a header of numbers is as likely a fact.
        if not any(names.values()) or any(name.isdecimal() for name in names.values()):
            return np.zeros(len(frame), bool)
        return np.logical_and.reduce([frame[role] == name for role, name in names.items()])

    def _texts(self, values: Iterable[Any]) -> pd.Categorical:
        texts: dict[str, int] = defaultdict(count().__next__)
        codes = np.fromiter((texts[self._clean(text_of(value))] for value in values), np.int32)
        return pd.Categorical.from_codes(codes, pd.Index(list(texts), dtype=object))

    def _clean(self, text: str) -> str:
        text = text.strip()
        is_marker = self._markers and (text in self._markers or self._markers.issuperset(listed_in(text)))
        return "" if is_marker else unicodedata.normalize("NFC", text)


def label_of(tables: Sequence[FactTable]) -> str:
    """Return what a message calls these tables together."""
    return ", ".join(str(table.cells.path) for table in tables[:3]) + " and more" * (len(tables) > 3)


def _is_plain_time(values: pd.Index) -> bool:
    return isinstance(values, pd.DatetimeIndex) and (values.tz is None or str(values.tz) == "UTC")


def _as_iso(times: pd.Index) -> list[str]:
    """Return times as text to the second, which is much quicker than `text_of` for each."""
    return np.where(times.isna(), "", times.to_numpy("datetime64[s]").astype(str)).tolist()


def _vocabulary(role: str) -> str:
    """Return the set of names that a role draws on. Subjects and objects share theirs."""
    return {"subject": "entities", "object": "entities", "relation": "relations"}.get(role, role)


def require_rows(label: str, rows: int) -> None:
    require(rows <= MAX_FACTS, f"{label} has over {MAX_FACTS:,} rows, the limit. Use a part.")


def require_names(label: str, kind: str, names: int) -> None:
    require(names <= MAX_IDS, f"{label} has over {MAX_IDS:,} different {kind}, the limit. Check the columns.")


def _without_added_decimals(column: pd.Series) -> pd.Series:
    """Turn `1.0` back into `1` in a column of integers that pandas wrote as floats, because it has a blank."""
    if not (column == "").any():
        return column
    used = column.cat.remove_unused_categories()
    if not all(_WHOLE_FLOAT.fullmatch(text) for text in used.cat.categories if text):
        return column
    return used.cat.rename_categories(lambda text: text.removesuffix(".0"))


def _joined_dates(parts: Sequence[pd.Series]) -> pd.Categorical:
    """Join columns of years, months and perhaps days into dates. A date ends at its first blank part."""
    codes, distinct = pd.MultiIndex.from_arrays(parts).factorize()
    dates = ["-".join(part.removesuffix(".0") for part in takewhile(bool, date)) for date in distinct]
    return pd.Categorical(np.array(dates, object)).take(codes)


def listed_in(text: str) -> list[str]:
    """Return the names in a cell that lists several, such as `Elm; Ash`."""
    return [part.strip() for part in text.split(";")]


def text_of(value: Any) -> str:
    """Return a typed cell, such as a number or a date, as the text that a CSV file would have."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode()
    if pd.isna(value) is True:
        return ""
    if isinstance(value, datetime.date):
        return value.isoformat()
    return str(int(value)) if isinstance(value, float | np.floating | Decimal) and value % 1 == 0 else str(value)
