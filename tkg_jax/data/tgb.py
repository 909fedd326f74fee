"""The sets of TGB and of DyGLib, with their own ids, split and negatives. `docs/tgb.md` gives the rules."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from tkg_jax._util.errors import TkgError, require
from tkg_jax.data.calendar import Calendar
from tkg_jax.data.cells import Cells, whole_number
from tkg_jax.data.graph import ENTITY_SIDES, MAX_IDS, MAX_TIMES, OBJECT, TIME, Graph, Side, orient
from tkg_jax.data.pickles import read_arrays
from tkg_jax.data.tables.layouts import TGB_SHARE, held_share

_TGB_FILE = re.compile(r"(?P<name>t(gbl|kgl|hgl)-[\w-]+?)(?<!_static)_edgelist(?P<version>_v\d+)?\.csv")
_COLUMNS = "time", "head", "tail", "relation"
_TIME_HEADERS = "t", "ts", "time", "timestamp", "day", "date"
_NUMBERED_APART = "tgbl-wiki", "tgbl-subreddit", "tgbl-lastfm", "tgbl-uci", "tgbl-enron"
"""These have JODIE's layout: source, destination and time, where each end has its own numbers from 0."""
_DAY, _HOUR = 86_400, 3_600


class TgbSet(NamedTuple):
    graph: Graph
    file: Path
    stamps: pd.Series
    """The file's own time, for each of the graph's."""
    is_bare: bool
    """Whether the edges were given as a file, and not as a set's folder."""

    @property
    def has_relations(self) -> bool:
        return _has_relations(self.graph.name)

    @property
    def sides(self) -> tuple[Side, ...]:
        return ENTITY_SIDES if self.graph.name.startswith("tkgl") else ("object",)

    def candidates(self, split: str) -> dict[Side, Int[np.ndarray, "facts listed"]] | None:
        """Return the negatives of each fact and side, or None if all entities are candidates."""
        name, parts = self.graph.name, _TGB_FILE.fullmatch(self.file.name)
        if name.startswith("tkgl") and name != "tkgl-wikidata":
            return None
        version = (parts and parts["version"]) or ""
        path = self.file.with_name(f"{name}_{'val' if split == 'valid' else split}_ns{version}.pkl")
        if not (self.has_relations or path.is_file()) and (self.is_bare or not parts or name == "tgbl-wiki"):
            destinations = np.unique(self.graph.facts[:, OBJECT])
            return {"object": np.broadcast_to(destinations, (len(self.graph.split(split)), len(destinations)))}
        require(path.is_file(), f"{path} is missing, and the official score needs it. Unpack the set's whole archive.")
        negatives = read_arrays(path)
        return {side: self._listed(negatives, split, side, path) for side in self.sides}

    def _listed(self, negatives: dict, split: str, side: Side, path: Path) -> Int[np.ndarray, "facts listed"]:
        subject, relation, answer, time = orient(self.graph.split(split), side).T
        if side == "subject":
            relation = relation + len(self.graph.relations)
        stamp = self.stamps[time].to_numpy()
        if self.has_relations:
            parts = {"time": stamp, "head": subject, "relation": relation}
        else:
            parts = {"source": subject, "destination": answer, "time": stamp}
        try:
            rows = [negatives[key].ravel() for key in zip(*(part.tolist() for part in parts.values()), strict=True)]
        except KeyError as key:
            raise TkgError(
                f"{path} has no negatives for ({', '.join(parts)}) {key}. Use the files of one version."
            ) from None
        listed = np.full((len(rows), max(map(len, rows))), -1, np.int32)
        for padded, row in zip(listed, rows, strict=True):
            padded[: len(row)] = row
        return listed


def read_tgb(path: Path) -> TgbSet:
    """Read a set of TGB or DyGLib from its folder, or from its file of edges. A repeated row stays repeated."""
    file = _edge_list(path)
    name = parts["name"] if (parts := _TGB_FILE.fullmatch(file.name)) else file.stem.removeprefix("ml_")
    header = _header(file)
    cells = _read_edges(file, _positions(file, name, header))
    ends, entities = _ends(cells, name, header)
    relation, relations = _relations(cells) if _has_relations(name) else (np.zeros(len(ends), int), ("links to",))
    stamp = cells.parse("time", _stamp)
    time, calendar = _steps(stamp, file)
    facts = np.column_stack([ends[:, 0], relation, ends[:, 1], time])

    with_inverses = np.tile(stamp, 2 if name.startswith("tkgl") else 1)
    share = held_share(file) if parts else TGB_SHARE
    last_of_split = np.quantile(with_inverses, [1 - share - share, 1 - share])
    part = np.searchsorted(last_of_split, stamp)
    train, valid, test = (facts[part == number] for number in range(3))
    graph = Graph(entities, relations, train, valid, test, calendar, name, reading={"tgb": True})
    return TgbSet(graph, file, pd.Series(stamp, facts[:, TIME]).drop_duplicates(), path.is_file())


def _has_relations(name: str) -> bool:
    return name.startswith(("tkgl-", "thgl-"))


def _edge_list(path: Path) -> Path:
    if not path.is_dir():
        require(path.exists(), f"There is no file or folder {path}. Give a set's folder, or its file of edges.")
        return path
    found = [file for file in path.iterdir() if _TGB_FILE.fullmatch(file.name)] or list(path.glob("ml_*.csv"))
    require(
        len(found) == 1,
        f"{path} holds {len(found)} files with a name such as tkgl-polecat_edgelist.csv or ml_enron.csv. "
        f"Give the folder of one set, or its file of edges.",
    )
    return found[0]


def _read_csv(file: Path, **options: Any) -> pd.DataFrame:
    try:
        return pd.read_csv(file, dtype=str, na_filter=False, skip_blank_lines=False, index_col=False, **options)
    except ValueError:
        raise TkgError(f"{file} is no UTF-8 table of edges, separated by commas. Use the set's own file.") from None


def _header(file: Path) -> list[str]:
    names = [name.strip().lower() for name in _read_csv(file, header=None, nrows=1).iloc[0]]
    require(not names[0].isdecimal(), f"{file} has no header. Use the set's own file.")
    return names


def _has_own_ids(name: str, header: list[str]) -> bool:
    """Tell whether a file has DyGLib's columns, whose numbers are the ids."""
    return {"u", "i", "ts"} <= set(header) and not name.startswith(("tgbl-", "tkgl-", "thgl-"))


def _positions(file: Path, name: str, header: list[str]) -> dict[str, int]:
    """Return where each of the columns stands in the file."""
    if _has_relations(name):
        is_in_order = all(found == wanted for found, wanted in zip(header, _COLUMNS, strict=False) if found in _COLUMNS)
        expected = f"expected the columns {', '.join(_COLUMNS)}, in this order"
        require(is_in_order, f"{file}, line 1: {expected}. Reorder them.")
        return {column: position for position, column in enumerate(_COLUMNS)}
    if _has_own_ids(name, header):
        return {"head": header.index("u"), "tail": header.index("i"), "time": header.index("ts")}
    if name not in _NUMBERED_APART and (name.startswith("tgbl-") or header[0] in _TIME_HEADERS):
        is_a_set = name.startswith("tgbl-") or "relation" not in " ".join(header)
        require(is_a_set, f"{file} has relations. Give it the name that it has in TGB, or leave --tgb out.")
        return {"time": 0, "head": 1, "tail": 2}
    require(
        name in _NUMBERED_APART or set(header[2:3]) & set(_TIME_HEADERS),
        f"{file}, line 1: expected a source, a destination and a time, which is first or third and has a name such as "
        f"ts. Rename the columns, or leave --tgb out.",
    )
    return {"head": 0, "tail": 1, "time": 2}


def _read_edges(file: Path, positions: dict[str, int]) -> Cells:
    columns = sorted(positions, key=positions.__getitem__)
    frame = _read_csv(file, header=0, usecols=list(positions.values())).set_axis(columns, axis=1)
    frame = frame.apply(lambda column: column.str.strip())
    frame.index += 2
    cells = Cells(file, frame[(frame != "").any(axis=1)])
    require(len(cells.frame), f"{file} holds no edge. Download it again.")
    if (is_short := (cells.frame == "").any(axis=1)).any():
        raise cells.error(is_short.idxmax(), f"expected {', '.join(columns)}")
    for column in _COLUMNS[1:] if "relation" in positions else ():
        cells.parse(column, _is_id)
    return cells


def _ends(cells: Cells, name: str, header: list[str]) -> tuple[Int[np.ndarray, "edges 2"], tuple[str, ...]]:
    """Return the ids of each edge's source and destination, as the benchmark numbers them, and the entities' names."""
    is_apart = name in _NUMBERED_APART or header[:2] == ["user_id", "item_id"]
    if not (is_apart or _has_own_ids(name, header)):
        ids, names = pd.factorize(cells.frame[["head", "tail"]].to_numpy().ravel())
        return ids.reshape(-1, 2), tuple(names)
    source, destination = (cells.parse(column, _number) for column in ("head", "tail"))
    ends = np.column_stack([source, destination + is_apart * (source.max() + 1)])
    require(ends.max() < MAX_IDS, f"{cells.path} has over {MAX_IDS:,} ids, the limit. Number its nodes without gaps.")
    return ends, tuple(map(str, range(ends.max() + 1)))


def _number(text: str) -> int:
    if (number := whole_number(text.removesuffix(".0"))) < 0:
        raise ValueError(f"expected an id of at least 0, but found {text!r}")
    return number


def _is_id(text: str) -> bool:
    if not re.fullmatch(r"[A-Za-z]*[0-9]+", text):
        raise ValueError(f"expected an id such as 42 or Q42, but found {text!r}")
    return True


def _stamp(text: str) -> int:
    """Return a time without its fraction of a second, which TGB drops too."""
    if abs(stamp := whole_number(re.sub(r"\.[0-9]*$", "", text))) > 10**11:
        raise ValueError(f"expected a year or Unix seconds, but found {text!r}")
    return stamp


def _relations(cells: Cells) -> tuple[Int[np.ndarray, " facts"], tuple[str, ...]]:
    """Return each edge's relation id, and the names. Numbers stay, and Wikidata's ids are numbered as they appear."""
    if not cells.frame["relation"].iloc[0].isdecimal():
        ids, names = pd.factorize(cells.frame["relation"])
        return ids, tuple(names)
    ids = cells.parse("relation", whole_number)
    count = len(np.unique(ids))
    require(
        ids.min() == 0 and ids.max() == count - 1,
        f"{cells.path} has {count} relations, numbered {ids.min()} to {ids.max()}, so TGB's inverses would collide "
        f"with them. Use the whole set, or leave --tgb out.",
    )
    return ids, tuple(map(str, range(count)))


def _steps(stamps: Int[np.ndarray, " facts"], file: Path) -> tuple[Int[np.ndarray, " facts"], Calendar]:
    """Return steps that keep distinct times distinct. Local midnights are 23 to 25 hours apart, and become days."""
    distinct = np.unique(stamps)
    if len(distinct) > 1 and np.diff(distinct).min() >= _DAY - _HOUR:
        first_day = (distinct[0] + _DAY // 2) // _DAY
        days = (stamps - distinct[0] + _DAY // 2) // _DAY
        if len(np.unique(days)) == len(distinct):
            return days, Calendar(str(np.datetime64(int(first_day), "D")), "day")
    stride = int(np.gcd.reduce(distinct - distinct[0])) or 1
    steps = (stamps - distinct[0]) // stride
    require(
        steps.max() < MAX_TIMES,
        f"{file} spans over {MAX_TIMES:,} steps, the limit. Leave --tgb out, and give a --period.",
    )
    return steps, Calendar(str(distinct[0]), "step", stride)
