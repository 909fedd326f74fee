"""The candidates of the latest snapshots, as each was forecast. A file can keep them, since scoring is slow."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from tkg_jax._util.files import writing_whole
from tkg_jax._util.version import __version__
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT
from tkg_jax.events.activity import GroupedHistory
from tkg_jax.events.candidates import DescribedEvents, EventCandidates
from tkg_jax.tasks import Task

KEPT = 120
"""The examples of so many snapshots are kept. No fit reads further back."""


class ExampleCache(NamedTuple):
    """A file for the examples, and a text that changes whenever the model or its weights do."""

    path: Path
    model: str


class CalibrationExamples:
    """The events that a calibration is fitted on. `examples[n]` are those of the snapshot with the number n."""

    def __init__(
        self,
        task: Task,
        history: GroupedHistory,
        candidates: Callable[[int], EventCandidates],
        cache: ExampleCache | None,
    ) -> None:
        self._task, self._history, self._candidates, self._cache = task, history, candidates, cache
        self._known: dict[int, DescribedEvents] = {}
        self._has_scored = False

    def __getitem__(self, snapshot: int) -> DescribedEvents:
        if snapshot not in self._known:
            self._known = {other: known for other, known in self._known.items() if abs(other - snapshot) < KEPT}
            self._known[snapshot] = self._saved.get(self._digests[snapshot]) or self._score(snapshot)
        return self._known[snapshot]

    def save(self) -> None:
        """Write the cache. A folder that cannot be written to only makes the next forecast slower."""
        if not (self._cache and self._has_scored):
            return
        latest = {digest: self._saved[digest] for digest in self._digests[-KEPT:] if digest in self._saved}
        latest |= {self._digests[snapshot]: events for snapshot, events in self._known.items()}
        arrays = {f"{digest} {name}": array for digest, own in latest.items() for name, array in own._asdict().items()}
        with suppress(OSError), writing_whole(self._cache.path) as path, path.open("wb") as file:
            np.savez(file, **arrays)
        self._has_scored = False

    def _score(self, snapshot: int) -> DescribedEvents:
        time, self._has_scored = int(self._history.times[snapshot]), True
        triples, features = self._candidates(min(time, self._task.next_snapshot(time))).examples()
        return DescribedEvents(triples.astype(np.int32), features.astype(np.float32))

    @cached_property
    def _saved(self) -> dict[str, DescribedEvents]:
        """The cache's examples, by their digests. What is missing or damaged is scored again."""
        if not self._cache:
            return {}
        try:
            with self._cache.path.open("rb") as file, np.load(file) as arrays:
                digests = {name.split()[0] for name in arrays}
                return {own: DescribedEvents(arrays[f"{own} triples"], arrays[f"{own} features"]) for own in digests}
        except (OSError, BadZipFile, EOFError, KeyError, ValueError):
            return {}

    @cached_property
    def _digests(self) -> list[str]:
        """A digest for each snapshot of all that its examples depend on: the model, and the history before it."""
        graph, history, digests = self._task.graph, self._history, []
        features = graph.entity_features.digest, graph.relation_features.digest
        model = __version__, self._cache and self._cache.model, *features
        digest, counts = hashlib.sha256(repr(model).encode()), graph.occurrences.counts_of(history.facts)
        # Rules are counted on all training facts, so even the earliest snapshot depends on them.
        trained = history.rows(0, history.count_before(self._task.last_fitted_time + 1))
        digest.update(history.facts[trained].tobytes() + counts[trained].tobytes())
        entities = relations = 0
        for snapshot, time in enumerate(history.times):
            digest.update(time.tobytes())
            digests.append(digest.hexdigest()[:16])
            rows = history.rows(snapshot, snapshot + 1)
            facts = history.facts[rows]
            new_entities = slice(entities, entities := max(entities, facts[:, [SUBJECT, OBJECT]].max() + 1))
            new_relations = slice(relations, relations := max(relations, facts[:, RELATION].max() + 1))
            names = graph.entities[new_entities], graph.kinds[new_entities], graph.relations[new_relations]
            digest.update(facts.tobytes() + counts[rows].tobytes() + repr(names).encode())
        return digests
