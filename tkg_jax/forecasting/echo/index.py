"""The host's side of Echo's view: its tables, and where a query's past lies in them.

The facts here include their inverses. An edge is a triple (subject, relation, partner), a pair is
(subject, partner) under any relation, and a role is (relation, entity): being an object of that relation.
"""

import re
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Int

from tkg_jax._util.hardware import accelerator_bytes
from tkg_jax.data.graph import MAX_IDS, OBJECT, RELATION, SUBJECT, TIME, Facts
from tkg_jax.data.index import FOREVER, Ids, Slices, Timeline, first_occurrences, first_times, in_time_order, pack
from tkg_jax.forecasting.history.counts import SCALES, DecayedCounts, strides_over
from tkg_jax.forecasting.history.qualifiers import Qualifier, groups_by_name
from tkg_jax.forecasting.history.view import Index, lengthened, round_up

FEW_ROLES = 8
"""The most roles that an entity keeps on a large graph. The last of them stands for all its later roles."""
OTHER_RELATIONS = 2 * MAX_IDS
"""The relation of that last role. It lies past every table's rows."""
WORD_IDS = 4096
"""Words are hashed to this many ids, so that a new entity needs no new weights."""
NO_WORD = 0
_WORDS_PER_NAME = 4
_WORD = re.compile(r"[^\W\d_]+")

_PAST_ENTITIES = 2 * MAX_IDS
"""The id of the first list that is no subject's first. Padded entities stay below it too."""
_KEPT_SHARE = 0.75
"""The share of the limit that a new list begins with. The rest is left for the edges that come later."""

_SCORED_ON_CPU = 64, 250_000
"""The queries and the edges that are scored at once, unless one entity has more edges."""
_QUERIES_ON_ACCELERATOR = 1024
_BYTES_PER_EDGE = 16_000
"""The accelerator's memory per edge that is scored at once. It is generous, to leave most of it to training."""
_SCORING_BYTES_ON_CPU, _BYTES_PER_LOGIT = 2**30, 64
"""The memory for scoring on a CPU, and its use per logit. Among very many entities it limits the queries."""


class RoleTables(NamedTuple):
    """The roles, sorted by entity, and the words of the entities' names."""

    relation: Int[ArrayLike, " roles"]
    entity: Int[ArrayLike, " roles"]
    counts: DecayedCounts
    start: Int[ArrayLike, " entities+1"]
    words: Int[ArrayLike, "entities words"]
    shared_since: Int[ArrayLike, "entities words"]

    @classmethod
    def build(cls, facts: Facts, names: Sequence[str], few: bool) -> "RoleTables":
        facts = in_time_order(facts, [OBJECT])
        roles, role_of = first_occurrences(facts, [RELATION, OBJECT])
        if few:
            place = np.arange(len(roles)) - np.searchsorted(roles[:, OBJECT], roles[:, OBJECT])
            roles[place >= FEW_ROLES - 1, RELATION] = OTHER_RELATIONS
            roles, role_of = roles[place < FEW_ROLES], np.cumsum(place < FEW_ROLES)[role_of] - 1
        first_time = first_times(roles, [OBJECT], len(names))
        start = np.searchsorted(roles[:, OBJECT], np.arange(len(names) + 1)).astype(np.int32)
        counts = DecayedCounts.build(role_of, facts[:, TIME])
        return cls(roles[:, RELATION], roles[:, OBJECT], counts, start, *name_words(names, first_time))

    def padded(self) -> "RoleTables":
        relation, entity = lengthened(self.relation), lengthened(self.entity)
        return self._replace(relation=relation, entity=entity, counts=self.counts.padded())


def name_words(
    names: Sequence[str], first_time: Int[np.ndarray, " names"]
) -> tuple[Int[np.ndarray, "names words"], Int[np.ndarray, "names words"]]:
    """Hash the last few words of each name, as qualifiers tend to come last: India in "Police (India)".

    Returns:
        Their ids; and for each, the time at which a second name that has it first occurs, if one ever does.
    """
    numbers: dict[str, int] = {}  # Unlike the ids, these differ for different words.
    spelling = np.zeros((len(names), _WORDS_PER_NAME), np.int32)
    for row, name in zip(spelling, names, strict=True):
        words = list(dict.fromkeys(_WORD.findall(name.casefold())))[-_WORDS_PER_NAME:]
        row[len(row) - len(words) :] = [numbers.setdefault(word, len(numbers) + 1) for word in words]
    ids = np.array([NO_WORD, *(1 + zlib.crc32(word.encode()) % (WORD_IDS - 1) for word in numbers)], np.int32)

    time = np.repeat(first_time, _WORDS_PER_NAME)
    order = np.lexsort((time, spelling.ravel()))
    distinct, first, count = np.unique(spelling.ravel()[order], return_index=True, return_counts=True)
    shared_since = np.full(len(ids), FOREVER, np.int32)
    shared_since[distinct[count > 1]] = time[order[first[count > 1] + 1]]
    return ids[spelling], shared_since[spelling]


class PathTables(NamedTuple):
    """The facts that a second hop can follow, listed by node. A node is an entity, or a group of several."""

    facts: Int[ArrayLike, "facts 4"]
    listed: Int[ArrayLike, "entries windows"]
    """Each node's facts in two orders: by time, and by relation and then time."""
    start: Int[ArrayLike, " nodes+1"]
    group: Int[ArrayLike, " entities"]
    """The node of each entity's group. One that is alone in it is its own."""
    strides: Int[ArrayLike, " halvings"]
    """The strides of a binary search over the longest node's facts."""

    @classmethod
    def build(cls, facts: Facts, names: Sequence[str], qualifier: Qualifier) -> "PathTables":
        """List the facts by node. They must be distinct, and include their inverses."""
        facts = facts[np.lexsort(facts.T[[SUBJECT, RELATION, OBJECT, TIME]])].astype(np.int32)
        _, label, members = np.unique(groups_by_name(names, qualifier), return_inverse=True, return_counts=True)
        group = np.where(members[label] > 1, len(names) + label, np.arange(len(names))).astype(np.int32)
        in_groups = np.flatnonzero(group[facts[:, SUBJECT]] >= len(names))
        fact = np.append(np.arange(len(facts)), in_groups).astype(np.int32)
        node = np.append(facts[:, SUBJECT], group[facts[in_groups, SUBJECT]])
        orders = (np.argsort(key, kind="stable") for key in (node, pack(node, facts[fact, RELATION])))
        lengths = np.bincount(node, minlength=2 * len(names))
        strides = strides_over(lengths.max())
        start = np.append(0, np.cumsum(lengths)).astype(np.int32)
        return cls(facts, np.column_stack([fact[order] for order in orders]), start, group, strides)

    def padded(self) -> "PathTables":
        return self._replace(facts=lengthened(self.facts), listed=lengthened(self.listed))


class NeighbourTables(NamedTuple):
    """The part of the index that goes to the device."""

    edge_id: Int[ArrayLike, " entries"]
    """An entry per list and edge: see `EdgeLists`."""
    edge_relation: Int[ArrayLike, " entries"]
    edge_pair: Int[ArrayLike, " entries"]
    pair_entity: Int[ArrayLike, " pairs"]
    edge_counts: DecayedCounts
    roles: RoleTables
    paths: PathTables | None


class NeighbourQueries(NamedTuple):
    """Queries that share a time, with their subjects' edges and pairs before the cutoff."""

    subject: Int[ArrayLike, " queries"]
    relation: Int[ArrayLike, " queries"]
    time: Int[ArrayLike, ""]
    cutoff: Int[ArrayLike, ""]
    edges: Slices
    pairs: Slices


class Capacity(NamedTuple):
    """The padded sizes of a batch."""

    queries: int
    edges: int
    pairs: int


class NeighbourIndex(Index):
    """The index of `Neighbours`. It lists edges and pairs by first time, so those before any cutoff are a slice."""

    def __init__(
        self,
        facts: Facts,
        names: Sequence[str],
        *,
        edges_per_entity: int = 0,
        paths: bool = True,
        few_roles: bool = False,
        qualifier: Qualifier = "last",
    ) -> None:
        """The options are those of the view `Neighbours`."""
        facts = in_time_order(facts, [SUBJECT])
        edges, edge_of = first_occurrences(facts, [SUBJECT, RELATION, OBJECT])
        counts = DecayedCounts.build(edge_of, facts[:, TIME])
        self._lists = lists = EdgeLists(facts, edges, edge_of, counts, edges_per_entity)
        entries = np.column_stack([lists.list, edges[lists.edge, RELATION], edges[lists.edge, OBJECT], lists.time])
        pairs, pair_of = first_occurrences(entries, [SUBJECT, OBJECT])
        # Under one relation, a timeline holds all of a list's rows together.
        self._edges, self._pairs = (Timeline(rows * np.array([1, 0, 1, 1], np.int32)) for rows in (entries, pairs))
        facts_of_subject = np.bincount(facts[:, SUBJECT])
        self._busyness = facts_of_subject[edges[lists.edge[np.unique(lists.list, return_index=True)[1]], SUBJECT]]
        self._entities = len(names)
        roles = RoleTables.build(facts, names, few_roles)
        second_hop = PathTables.build(facts, names, qualifier) if paths else None
        listed = (np.ascontiguousarray(column) for column in (lists.edge, entries[:, RELATION]))
        self.tables = NeighbourTables._make([*listed, pair_of, pairs[:, OBJECT].copy(), counts, roles, second_hop])

    def padded_tables(self) -> NeighbourTables:
        """Pad the tables, and move them to the device. They are too large to keep a copy on the host."""
        *columns, counts, roles, paths = self.tables
        parts = counts.padded(), roles.padded(), paths and paths.padded()
        self.tables = jax.device_put(NeighbourTables._make([*map(lengthened, columns), *parts]))
        return self.tables

    def queries(self, subject: Ids, relation: Ids, time: int, cutoff: int) -> NeighbourQueries:
        asked = super().queries(subject, relation, time, cutoff)
        current = self._lists.current(subject, asked.cutoff)
        slices = (line.before(current, np.zeros_like(subject), asked.cutoff) for line in (self._edges, self._pairs))
        return NeighbourQueries._make([*asked, *slices])

    def needs(self, located: NeighbourQueries) -> Capacity:
        edges, pairs = (max(int(np.sum(slices.length)), 1) for slices in (located.edges, located.pairs))
        return Capacity(np.size(located.subject), edges, pairs)

    def capacity(self, queries: int) -> Capacity:
        """Return one shape for all scoring, which holds typical queries, or the busiest entity alone."""
        memory = accelerator_bytes()
        at_once, most = (_QUERIES_ON_ACCELERATOR, memory // _BYTES_PER_EDGE) if memory else _SCORED_ON_CPU
        at_once = min(at_once, round_up((memory or _SCORING_BYTES_ON_CPU) // (_BYTES_PER_LOGIT * self._entities)))

        def size(lengths: Int[np.ndarray, " subjects"]) -> int:
            typical = at_once * np.average(lengths, weights=self._busyness)
            return round_up(max(lengths.max(), min(typical, most)))

        return Capacity(at_once, size(self._edges.lengths()), size(self._pairs.lengths()))


class _EdgeList(NamedTuple):
    since: int
    edge: Int[np.ndarray, " entries"]
    time: Int[np.ndarray, " entries"]
    """The time at which each edge joined the list."""


class EdgeLists:
    """A limit on the edges that a query reads, however busy its subject has been.

    A subject's edges stand in a list, which only grows. When a snapshot would take it past the limit, a new list begins
    with the strongest edges so far. The edges before any cutoff are thus a slice of one list, and the lists together
    are at most a few times as long as the history.

    There is an entry per list and edge, sorted by list and time. A subject's first list has the subject's id.
    """

    def __init__(
        self, facts: Facts, edges: Facts, edge_of: Int[np.ndarray, " facts"], counts: DecayedCounts, limit: int
    ) -> None:
        """`facts` and their distinct `edges` are sorted by subject and time. A limit of 0 is none."""
        degree = np.bincount(edges[:, SUBJECT])
        is_hub = degree > (limit or np.inf)
        small = np.flatnonzero(~is_hub[edges[:, SUBJECT]])
        entries = [np.column_stack([edges[small, SUBJECT], small, edges[small, TIME]])]
        later: list[tuple[int, int, int, int]] = []
        strengths, bounds = _Strengths(counts), np.append(0, np.cumsum(np.bincount(facts[:, SUBJECT])))
        for hub in np.flatnonzero(is_hub).tolist():
            own = slice(bounds[hub], bounds[hub + 1])
            times = np.ascontiguousarray(facts[own, TIME])
            for number, listed in enumerate(_lists_of(edge_of[own], times, strengths, limit)):
                name = _PAST_ENTITIES + len(later) if number else hub
                entries.append(np.column_stack([np.full(len(listed.edge), name), listed.edge, listed.time]))
                if number:
                    later.append((hub, 0, name, listed.since))
        joined = np.concatenate(entries).astype(np.int32)
        self.list, self.edge, self.time = joined[np.argsort(joined[:, 0], kind="stable")].T
        self._later = Timeline(np.array(later, np.int32)) if later else None

    def current(self, subject: Ids, cutoff: int) -> Ids:
        """Return each subject's last list that began before the cutoff."""
        if self._later is None:
            return subject
        start, length = self._later.before(subject, np.zeros_like(subject), cutoff)
        return np.where(length, self._later.answers[np.add(start, length) - 1], subject)


class _Strengths:
    """Ranks edges by their log counts, summed over the scales. An edge is strong if it is frequent or recent."""

    def __init__(self, counts: DecayedCounts) -> None:
        start, self._times, self._running = map(np.asarray, counts[:3])
        self._events = pack(np.repeat(np.arange(len(start) - 1), np.diff(start)), self._times)

    def strongest(self, edges: Int[np.ndarray, " edges"], time: int, count: int) -> Int[np.ndarray, " count"]:
        """Return the edges that are strongest just after the snapshot of this time."""
        last = np.searchsorted(self._events, pack(edges, time), side="right") - 1
        decayed = self._running[last] * np.exp((self._times[last] - time)[:, None] / SCALES)
        return edges[np.argsort(-np.log1p(decayed).sum(axis=1), kind="stable")[:count]]


def _lists_of(
    edge: Int[np.ndarray, " facts"], time: Int[np.ndarray, " facts"], strengths: _Strengths, limit: int
) -> Iterator[_EdgeList]:
    """Yield the lists of one subject, from its facts in time order."""
    kept, since, first = edge[:0], 0, 0
    while True:
        free = limit - len(kept)
        arrivals = first + _first_arrivals(edge[first:], kept, free + 1)
        overflows_at = time[arrivals[free]] if len(arrivals) > free else np.inf
        arrivals = arrivals[time[arrivals] < overflows_at]
        yield _EdgeList(since, np.append(kept, edge[arrivals]), np.append(np.full(len(kept), since), time[arrivals]))
        if overflows_at == np.inf:
            return
        since, stop = int(overflows_at), int(np.searchsorted(time, overflows_at, side="right"))
        kept = strengths.strongest(np.union1d(kept, edge[first:stop]), since, max(int(_KEPT_SHARE * limit), 1))
        first = stop


def _first_arrivals(edge: Int[np.ndarray, " facts"], kept: Int[np.ndarray, " kept"], wanted: int) -> Ids:
    """Find where edges that are not kept first occur: at least `wanted` of them, or all that there are."""
    reach = wanted
    while True:
        reach *= 4
        distinct, position = np.unique(edge[:reach], return_index=True)
        arrivals = np.sort(position[~np.isin(distinct, kept)])
        if len(arrivals) >= wanted or reach >= len(edge):
            return arrivals
