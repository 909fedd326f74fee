"""A run's `manifest.json`: its model, its settings, and all of its graph but the facts."""

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from tkg_jax._util.errors import require
from tkg_jax._util.plugins import Plugin
from tkg_jax._util.settings import Settings, frozen
from tkg_jax.data.calendar import Calendar, IntervalCalendar
from tkg_jax.data.graph import Graph
from tkg_jax.data.spelling import plain_spelling

_ACCOUNTS = "notes", "rows", "reading"
_NAMES = "relations", "entities", "kinds"


class Start(NamedTuple):
    """The weights that a run started from. `docs/weights.md` specifies both parts."""

    account: dict[str, Any]
    """Where they came from, what was taken, and what they have seen."""
    arrays: dict[str, Any]


@dataclass(frozen=True)
class Manifest:
    model: str
    settings: dict[str, Any]
    graph: dict[str, Any]
    """The fields of the `Graph`, less its facts."""
    fingerprint: str
    source: str
    """The fingerprint of the data that the run began with."""
    version: str
    """The version of the library that began the run."""
    plugins: list[dict[str, str]]
    """The fields of each `Plugin` that the run uses."""
    start: dict[str, Any] | None = None
    """The account of its `Start`, if it has one."""
    trained_names: dict[str, int] | None = None
    """After `observe`: how many `entities` and `relations` came before the newcomers."""

    def __post_init__(self) -> None:
        _require_types(vars(self), model=str, settings=dict, graph=dict, fingerprint=str, source=str, plugins=list)
        self.used_plugins()
        if self.start is not None:
            _require_types(self.start, source=str, digest=str, counts=dict, seen=list, pretrained=bool)
        _require_types(
            self.graph, name=str, calendar=dict, **dict.fromkeys(_ACCOUNTS, dict), **dict.fromkeys(_NAMES, list)
        )

    def used_plugins(self) -> list[Plugin]:
        return [Plugin(**fields) for fields in self.plugins]

    @property
    def facts_file(self) -> str:
        return "facts.npz" if self.fingerprint == self.source else f"facts-{self.fingerprint}.npz"

    @property
    def names_digest(self) -> str:
        """A digest of the names and the calendar, which give ids their meaning and which the fingerprint leaves out."""
        meaning = [self.graph[part] for part in ("relations", "entities", "calendar")] + self.graph["kinds"]
        return hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()

    def describes(self, model: str, settings: Settings, graph: Graph) -> bool:
        same_settings = all(getattr(settings, name, None) == frozen(value) for name, value in self.settings.items())
        same_data = self.fingerprint == graph.fingerprint and not self.difference_from(graph)
        return self.model == model and same_settings and same_data

    def difference_from(self, graph: Graph) -> str | None:
        """Name what gives the graph's ids another meaning than the run's, or return None.

        The run may have more names.
        """
        if self.graph_fields()["calendar"] != graph.calendar:
            return "dates"
        for part in "entities", "relations":
            names = list(map(plain_spelling, getattr(graph, part)))
            if list(map(plain_spelling, self.graph[part][: len(names)])) != names:
                return f"names of {part}"
        return None if tuple(self.graph["kinds"][: len(graph.entities)]) == graph.kinds else "kinds of entities"

    def graph_fields(self) -> dict[str, Any]:
        calendar = self.graph["calendar"]
        if "intervals" in calendar:
            pairs = {name: tuple(map(tuple, pairs)) for name, pairs in calendar.items()}
            return self.graph | {"calendar": IntervalCalendar(**pairs)}
        return self.graph | {"calendar": Calendar(**calendar)}


def describe(graph: Graph) -> dict[str, Any]:
    accounts = {name: dict(getattr(graph, name)) for name in _ACCOUNTS}
    names = {kind: list(getattr(graph, kind)) for kind in _NAMES}
    return {"name": graph.name, **accounts, "calendar": asdict(graph.calendar), **names}


def _require_types(fields: dict[str, Any], **types: type) -> None:
    for name, kind in types.items():
        require(isinstance(fields.get(name), kind), f"its entry {name!r} is missing or of the wrong kind")
