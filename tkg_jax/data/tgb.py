"""The Temporal Graph Benchmark's sets, with its own ids, split and negatives. `docs/tgb.md` gives the rules."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from tkg_jax._util.errors import TkgError, require
from tkg_jax.data.calendar import Calendar
from tkg_jax.data.cells import Cells, whole_number
from tkg_jax.data.graph import ENTITY_SIDES, MAX_IDS, TIME, Graph, Side, orient
from tkg_jax.data.pickles import read_arrays
from tkg_jax.data.tables.layouts import held_share

_ENDING = "_edgelist.csv"
_COLUMNS = "time", "head", "tail", "relation"
_DAY, _HOUR = 86_400, 3_600


class TgbSet(NamedTuple):
    graph: Graph
    folder: Path
    stamps: pd.Series
    """The file's own time, for each of the graph's."""

    @property
    def sides(self) -> tuple[Side, ...]:
        return ENTITY_SIDES if self.graph.name.startswith("tkgl") else ("object",)

    def candidates(self, split: str) -> dict[Side, Int[np.ndarray, "facts listed"]] | None:
        """Return the negatives that TGB lists for each fact and side, or None if all entities are candidates."""
        name = self.graph.name
        if name.startswith("tkgl") and name != "tkgl-wikidata":
            return None
        path = self.folder / f"{name}_{'val' if split == 'valid' else split}_ns.pkl"
        require(path.is_file(), f"{path} is missing, and the official score needs it. Unpack the set's whole archive.")
        negatives = read_arrays(path)
        return {side: self._listed(negatives, split, side, path) for side in self.sides}

    def _listed(self, negatives: dict, split: str, side: Side, path: Path) -> Int[np.ndarray, "facts listed"]:
        subject, relation, _, time = orient(self.graph.split(split), side).T
        if side == "subject":
            relation = relation + len(self.graph.relations)
        keys = zip(self.stamps[time].tolist(), subject.tolist(), relation.tolist(), strict=True)
        try:
            rows = [negatives[key].ravel() for key in keys]
        except KeyError as key:
            raise TkgError(
                f"{path} has no negatives for (time, head, relation) {key}. Use the files of one version."
            ) from None
        listed = np.full((len(rows), max(map(len, rows))), -1, np.int32)
        for padded, row in zip(listed, rows, strict=True):
            padded[: len(row)] = row
        return listed


def read_tgb(path: Path) -> TgbSet:
    """Read a TGB set from its folder, or from its edge list."""
    cells = _read_edges(file := _edge_list(path))
    edges, name = cells.frame, file.name.removesuffix(_ENDING)
    ends, entities = pd.factorize(edges[["head", "tail"]].to_numpy().ravel())
    relation, relations = _relations(cells)
    stamp = cells.parse("time", _stamp)
    time, calendar = _steps(stamp, file)
    facts = np.column_stack([ends[::2], relation, ends[1::2], time])

    with_inverses = np.tile(stamp, 2 if name.startswith("tkgl") else 1)
    share = held_share(file)
    last_of_split = np.quantile(with_inverses, [1 - share - share, 1 - share])
    part = np.searchsorted(last_of_split, stamp)
    train, valid, test = (facts[part == number] for number in range(3))
    graph = Graph(tuple(entities), relations, train, valid, test, calendar, name, reading={"tgb": True})
    return TgbSet(graph, file.parent, pd.Series(stamp, facts[:, TIME]).drop_duplicates())


def _edge_list(path: Path) -> Path:
    found = [file for file in (path.iterdir() if path.is_dir() else [path]) if file.match(f"t[kh]gl-*{_ENDING}")]
    found = [file for file in found if not file.name.endswith(f"_static{_ENDING}")]
    require(
        len(found) == 1,
        f"{path} holds {len(found)} files with a name such as tkgl-polecat{_ENDING}. Give the folder of one TGB set.",
    )
    return found[0]


def _read_edges(file: Path) -> Cells:
    try:
        frame = pd.read_csv(file, header=0, usecols=range(4), dtype=str, na_filter=False, skip_blank_lines=False)
    except ValueError:
        raise TkgError(f"{file} is no UTF-8 table of {', '.join(_COLUMNS)}. Use TGB's own file.") from None
    names = [name.strip().lower() for name in frame.columns]
    require(not names[0].isdecimal(), f"{file} has no header. Use TGB's own file.")
    is_in_order = all(name == wanted for name, wanted in zip(names, _COLUMNS, strict=True) if name in _COLUMNS)
    require(is_in_order, f"{file}, line 1: expected the columns {', '.join(_COLUMNS)}, in this order. Reorder them.")
    frame = frame.set_axis(list(_COLUMNS), axis=1).apply(lambda column: column.str.strip())
    frame.index += 2
    cells = Cells(file, frame[(frame != "").any(axis=1)])
    require(len(cells.frame), f"{file} holds no edge. Download it again.")
    if (is_short := (cells.frame == "").any(axis=1)).any():
        raise cells.error(is_short.idxmax(), f"expected {', '.join(_COLUMNS)}")
    for column in _COLUMNS[1:]:
        cells.parse(column, _is_id)
    return cells


def _is_id(text: str) -> bool:
    if not re.fullmatch(r"[A-Za-z]*[0-9]+", text):
        raise ValueError(f"expected an id such as 42 or Q42, but found {text!r}")
    return True


def _stamp(text: str) -> int:
    if abs(stamp := whole_number(text)) > 10**11:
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
        steps.max() < MAX_IDS, f"{file} spans over {MAX_IDS:,} steps, the limit. Leave --tgb out, and give a --period."
    )
    return steps, Calendar(str(distinct[0]), "step", stride)
