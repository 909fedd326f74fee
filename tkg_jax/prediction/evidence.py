"""The dated facts behind a forecast."""

from functools import cache
from typing import Any

import numpy as np
from jaxtyping import Int

from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts, distinct_rows
from tkg_jax.data.index import Timeline
from tkg_jax.prediction.queries import SIDES
from tkg_jax.runs.run import Run

_LISTED = 20
"""An answer lists at most this many facts."""


class Evidence:
    """The facts between two entities that stand behind a forecast."""

    def __init__(self, run: Run) -> None:
        self._trainer, self._label = run.trainer, cache(run.graph.calendar.label)
        facts = run.graph.facts
        self._timeline = Timeline(facts[distinct_rows(facts)][:, [SUBJECT, OBJECT, RELATION, TIME]])

    def before(self, fact: Int[np.ndarray, " 4"]) -> Facts:
        """Earlier facts that repeat this one come first, then any others; each kind with the latest first."""
        subject, _, object_, time = fact.tolist()
        directions = dict.fromkeys([(subject, object_), (object_, subject)])
        found = np.vstack([self._from(*ends, time) for ends in directions])
        found = found[self._trainer.evidence(fact, found)]
        is_other = (found[:, :TIME] != fact[:TIME]).any(axis=1)
        return found[np.lexsort((-found[:, TIME], is_other))]

    def columns(self, facts: Facts, asked: Int[np.ndarray, " facts"]) -> dict[str, list[Any]]:
        """For each forecast fact, of which this column was asked: its evidence, and the model's own explanations."""
        evidence = list(map(self.before, facts))
        columns: dict[str, list[Any]] = {
            "evidence_count": list(map(len, evidence)),
            "evidence": [self._named(earlier[:_LISTED]) for earlier in evidence],
        }
        for column in np.unique(asked):
            rows = np.flatnonzero(asked == column)
            for name, cells in self._trainer.explanations(facts[rows], SIDES[column]).items():
                if name not in columns:
                    columns[name] = [[] for _ in facts]
                for row, chains in zip(rows, cells, strict=True):
                    columns[name][row] = list(map(self._named, chains))
        return columns

    def _named(self, facts: Facts) -> list[dict[str, str | int]]:
        entities, relations = self._trainer.graph.labels, self._trainer.graph.relations
        return [
            {"subject": entities[s], "relation": relations[r], "object": entities[o], "time": self._label(t)}
            for s, r, o, t in facts.tolist()
        ]

    def _from(self, subject: int, object_: int, time: int) -> Facts:
        start, length = (int(np.sum(x)) for x in self._timeline.before(np.array([subject]), np.array([object_]), time))
        span, ones = slice(start, start + length), np.ones(length, int)
        return np.column_stack(
            [subject * ones, self._timeline.answers[span], object_ * ones, self._timeline.times[span]]
        )
