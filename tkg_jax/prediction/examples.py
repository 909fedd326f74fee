"""The candidates of the latest snapshots, as each was forecast. The run's folder keeps them, since scoring is slow."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property, lru_cache, partial
from zipfile import BadZipFile

import numpy as np

from tkg_jax._util.files import writing_whole
from tkg_jax._util.version import __version__
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT
from tkg_jax.prediction.activity import Snapshots
from tkg_jax.prediction.candidates import Candidates, Events
from tkg_jax.prediction.schedule import Schedule
from tkg_jax.runs.run import Run

CACHE = "scored.npz"
KEPT = 120
"""In snapshots. No fit reads further back."""


class Examples:
    """`examples[n]` are those of the snapshot with the number n."""

    def __init__(self, run: Run) -> None:
        self._run, self._history = run, run.cached(Snapshots)
        self.candidates = lru_cache(maxsize=1)(partial(Candidates, run))
        self._known: dict[int, Events] = {}
        self._has_scored = False

    def __getitem__(self, snapshot: int) -> Events:
        if snapshot not in self._known:
            self._known = {other: known for other, known in self._known.items() if abs(other - snapshot) < KEPT}
            self._known[snapshot] = self._saved.get(self._digests[snapshot]) or self._score(snapshot)
        return self._known[snapshot]

    def save(self) -> None:
        """A folder that cannot be written to only makes the next forecast slower."""
        if not self._has_scored:
            return
        latest = {digest: self._saved[digest] for digest in self._digests[-KEPT:] if digest in self._saved}
        latest |= {self._digests[snapshot]: events for snapshot, events in self._known.items()}
        arrays = {f"{digest} {name}": array for digest, own in latest.items() for name, array in own._asdict().items()}
        with suppress(OSError), writing_whole(self._run.path / CACHE) as path, path.open("wb") as file:
            np.savez(file, **arrays)
        self._has_scored = False

    def _score(self, snapshot: int) -> Events:
        time, self._has_scored = int(self._history.times[snapshot]), True
        triples, features = self.candidates(min(time, self._run.cached(Schedule).next_snapshot(time))).examples()
        return Events(triples.astype(np.int32), features.astype(np.float32))

    @cached_property
    def _saved(self) -> dict[str, Events]:
        """What is missing or damaged is scored again."""
        try:
            with (self._run.path / CACHE).open("rb") as file, np.load(file) as arrays:
                digests = {name.split()[0] for name in arrays}
                return {each: Events(*(arrays[f"{each} {name}"] for name in Events._fields)) for each in digests}
        except (OSError, BadZipFile, EOFError, KeyError, ValueError):
            return {}

    @cached_property
    def _digests(self) -> list[str]:
        """For each snapshot, a digest of all that its examples depend on: the model, and the history before it."""
        run, graph, history, digests = self._run, self._run.graph, self._history, []
        features = graph.entity_features.digest, graph.relation_features.digest
        model = __version__, run.model, asdict(run.settings), run.log, run.folder.read_manifest().plugins, features
        digest, counts = (
            hashlib.sha256(json.dumps(model, default=str).encode()),
            graph.occurrences.counts_of(history.facts),
        )
        # Rules are counted on all training facts, so even the earliest snapshot depends on them.
        trained = history.rows(0, history.count_before(run.task.last_fitted_time + 1))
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
