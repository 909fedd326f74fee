"""The temporal knowledge graph, and its facts seen as questions."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
from jaxtyping import Float, Int

from tkg_jax._util.errors import TkgError, require, require_choice
from tkg_jax.data.calendar import Calendar, IntervalCalendar
from tkg_jax.data.features import Features, FeatureTable
from tkg_jax.data.occurrences import Occurrences, period_and_offset, sort_keys

Facts = Int[np.ndarray, "facts 4"]
"""Rows of (subject, relation, object, time)."""

SUBJECT, RELATION, OBJECT, TIME = range(4)

Side = Literal["object", "subject", "relation"]
"""The part of a fact that a query asks for."""

ENTITY_SIDES: tuple[Side, ...] = ("object", "subject")
SPLITS = ("train", "valid", "test")

MAX_IDS = 10_000_000
"""The limit on entities and on relations. Below it, float32 counts ranks exactly."""
MAX_TIMES = 2_000_000_000
"""The limit on time steps, which have 32 bits. In seconds, that is 63 years."""
MAX_FACTS = 500_000_000
"""The limit on facts. With their inverses, they must be counted by 32 bits."""

_COLUMN_ORDER = {
    "object": [SUBJECT, RELATION, OBJECT, TIME],
    "subject": [OBJECT, RELATION, SUBJECT, TIME],
    "relation": [SUBJECT, OBJECT, RELATION, TIME],
}


def orient(facts: Facts, side: Side) -> Facts:
    """Reorder the columns so that `side` stands in the object's place.

    Code that answers (subject, relation, ?, time) then serves all three sides.

    Args:
        facts: rows of ids: (subject, relation, object, time).
        side: what is asked for: object, subject or relation.
    """
    require_choice("side", side, get_args(Side))
    return facts[:, _COLUMN_ORDER[side]]


@dataclass(frozen=True, eq=False)
class Graph:
    """Named entities and relations, and three splits of facts that refer to them by position."""

    entities: tuple[str, ...] = field(repr=False)
    relations: tuple[str, ...] = field(repr=False)
    train: Facts = field(repr=False)
    valid: Facts = field(repr=False)
    test: Facts = field(repr=False)
    calendar: Calendar | IntervalCalendar = field(default=Calendar(), repr=False)
    name: str = "graph"
    notes: Mapping[str, int] = field(default_factory=dict)
    """Oddities met while loading, with the number of rows that each touches."""
    observed: Facts = field(default_factory=lambda: np.zeros((0, 4), np.int32), repr=False)
    """Facts that came later. They are history, and belong to no split."""
    rows: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The number of a table's rows that were `read`, `kept`, and `dropped` by reason."""
    reading: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The options that a table was read with."""
    kinds: tuple[str, ...] = field(default=(), repr=False)
    """Each entity's kind, such as `user` or `item`; or empty. Entities of different kinds may share a name."""
    open_triples: Int[np.ndarray, "open 3"] = field(default_factory=lambda: np.zeros((0, 3), np.int32), repr=False)
    """The (subject, relation, object) of intervals without an end. They hold on as the history grows."""
    entity_features: FeatureTable = field(default=FeatureTable(), repr=False)
    """Numbers that describe the entities, keyed by name."""
    relation_features: FeatureTable = field(default=FeatureTable(), repr=False)
    occurrences: Occurrences = field(default=Occurrences(), repr=False)
    """The dates and weights of a table's rows, which give the `counts`."""
    open_since: Facts = field(default_factory=lambda: np.zeros((0, 4), np.int32), repr=False)
    """The first fact of each interval without an end. A later row with that start can end it."""
    known_ends: Facts = field(default_factory=lambda: np.zeros((0, 4), np.int32), repr=False)
    """The last fact of each interval with an end, if others lack one. Otherwise an end may be the export's date."""
    observed_until: int = field(default=0, repr=False)
    """The first moment after the date that `observe` was given as `through`, as `moment_of` numbers it; or 0."""

    def __post_init__(self) -> None:
        for names in "entities", "relations", "kinds":
            object.__setattr__(self, names, tuple(map(str, getattr(self, names))))
        require(len(self.kinds) in (0, len(self.entities)), "Give one kind for each entity, or none.")
        object.__setattr__(self, "open_triples", np.asarray(self.open_triples, np.int32).reshape(-1, 3))
        sizes = len(self.entities), len(self.relations), len(self.entities), MAX_TIMES
        for split in *SPLITS, "observed":
            facts = np.asarray(getattr(self, split))
            require(len(facts) <= MAX_FACTS, f"The {split} split has over {MAX_FACTS:,} facts, the limit. Use a part.")
            require(
                facts.size or split == "observed",
                f"The {split} split of {self.name} is empty. Every split needs facts.",
            )
            require(
                facts.ndim == 2 and facts.shape[1] == 4 and facts.dtype.kind in "iu",
                f"The {split} split must be integers of shape [facts, 4], not {facts.dtype} {facts.shape}.",
            )
            for row, column in np.argwhere((facts < 0) | (facts >= sizes))[:1]:
                part = ("subject", "relation", "object", "time")[column]
                raise TkgError(
                    f"Row {row} of the {split} split has {part} {facts[row, column]}. "
                    f"Use ids from 0 to {sizes[column] - 1}."
                )
            object.__setattr__(self, split, facts.astype(np.int32))

    def split(self, name: str) -> Facts:
        require_choice("split", name, SPLITS)
        return getattr(self, name)

    def sizes(self, side: Side) -> tuple[int, int, int]:
        """Return how many values the first three columns of `orient(facts, side)` can take."""
        entities, relations = len(self.entities), len(self.relations)
        return (entities, entities, relations) if side == "relation" else (entities, relations, entities)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """The entities as they are shown: by name, but all as `kind:name` if two kinds share a name."""
        if not self.kinds or len(set(self.entities)) == len(self.entities):
            return self.entities
        return tuple(f"{kind}:{name}" for kind, name in zip(self.kinds, self.entities, strict=True))

    @cached_property
    def facts(self) -> Facts:
        return np.concatenate([self.train, self.valid, self.test, self.observed])

    @cached_property
    def counts(self) -> Float[np.ndarray, " facts"]:
        """How often each of `facts` occurred in its period, or the sum of its weights. Ranking counts a fact once."""
        return self.occurrences.counts_of(self.facts)

    @cached_property
    def num_times(self) -> int:
        return int(self.facts[:, TIME].max()) + 1

    @property
    def next_time(self) -> int:
        """The first period after the history, and after the empty periods that are known to have followed it."""
        return max(self.num_times, period_and_offset(self.observed_until)[0])

    @cached_property
    def is_chronological(self) -> bool:
        """Whether each split lies wholly after the one before, as forecasting needs."""
        train, valid, test = (self.split(name)[:, TIME] for name in SPLITS)
        in_order = train.max() < valid.min() and valid.max() < test.min()
        return bool(in_order) and self.calendar.is_ordered

    @cached_property
    def features(self) -> Features:
        """The features that a model is given. Graphs without any have equal ones, and so share compiled code."""
        entities = self._names_in_the_table() if self.entity_features else ()
        relations = self.relations if self.relation_features else ()
        return Features(self.entity_features, self.relation_features, entities, relations)

    def _names_in_the_table(self) -> tuple[str, ...]:
        """Return each entity's name among the features. A bare name belongs to the first entity that had it."""
        if not self.kinds:
            return self.entities
        taken, names = set(), []
        qualified = [f"{kind}:{name}" for kind, name in zip(self.kinds, self.entities, strict=True)]
        for name, in_full, row in zip(self.entities, qualified, self.entity_features.positions(qualified), strict=True):
            names.append(in_full if row >= 0 or name in taken else name)
            taken.add(name)
        return tuple(names)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all that a model can read: the facts, and any counts and features."""
        counted, counts = self.occurrences.counts()
        if not (len(counts) or self.entity_features or self.relation_features):
            return self.facts_fingerprint
        digests = self.facts_fingerprint, self.entity_features.digest, self.relation_features.digest
        digest = hashlib.sha256(" ".join(digests).encode())
        digest.update(counted.astype("<i4").tobytes() + counts.astype("<f8").tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def facts_fingerprint(self) -> str:
        """A digest of the sizes, the facts and their splits. Graphs that share it pose the same queries."""
        sizes = [len(self.entities), len(self.relations), *(len(self.split(name)) for name in SPLITS)]
        digest = hashlib.sha256(np.array(sizes, "<i8").tobytes())
        digest.update(self.facts.astype("<i4").tobytes())
        return digest.hexdigest()[:16]


def distinct_rows(rows: Int[np.ndarray, "rows columns"]) -> Int[np.ndarray, " distinct"]:
    """Return the first position of each different row of ids, in the rows' sorted order."""
    return np.unique(sort_keys(rows), return_index=True)[1]


def hold_out(facts: Facts, share: float) -> tuple[Facts, Facts]:
    """Return the earlier facts, and the latest whole snapshots that hold about `share` of them."""
    times = facts[:, TIME]
    held = times >= max(np.quantile(times, 1 - share, method="higher"), times.min() + 1)
    return facts[~held], facts[held]


def with_inverses(facts: Facts, relations: int) -> Facts:
    """Return the facts, then each as (object, relation + `relations`, subject, time).

    Args:
        facts: rows of ids: (subject, relation, object, time). Any further columns are kept.
        relations: how many relations the graph has, without their inverses.
    """
    inverses = facts[:, [OBJECT, RELATION, SUBJECT, *range(TIME, facts.shape[1])]]
    inverses[:, RELATION] += relations
    return np.concatenate([facts, inverses])
