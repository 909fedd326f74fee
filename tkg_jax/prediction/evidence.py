"""The dated facts behind a forecast."""

from functools import cache
from typing import Any

import numpy as np
from jaxtyping import Int

from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts, distinct_rows
from tkg_jax.history.index import Timeline
from tkg_jax.history.view import repeats
from tkg_jax.training.method import Method

LISTED = 20
"""An answer lists at most this many facts."""


class Meetings:
    """The facts between two entities that stand behind a forecast."""

    def __init__(self, method: Method) -> None:
        self._graph, self._evidence = method.graph, method.evidence
        facts = method.graph.facts
        self._timeline = Timeline(facts[distinct_rows(facts)][:, [SUBJECT, OBJECT, RELATION, TIME]])

    def before(self, fact: Int[np.ndarray, " 4"]) -> Facts:
        """Earlier facts that repeat this one come first, then any others; each kind with the latest first."""
        subject, _, object_, time = fact.tolist()
        found = self._from(subject, object_, time)
        if subject != object_:
            found = np.vstack([found, self._from(object_, subject, time)])
        found = found[self._evidence(fact, found)]
        return found[np.lexsort((-found[:, TIME], ~repeats(fact, found)))]

    def explain(self, facts: Facts) -> dict[str, list[Any]]:
        """For each forecast fact: how many facts support it, and the first few by name."""
        entities, relations, label = self._graph.entities, self._graph.relations, cache(self._graph.calendar.label)
        counts, listed = [], []
        for support in map(self.before, facts):
            counts.append(len(support))
            listed.append(
                [
                    {"subject": entities[s], "relation": relations[r], "object": entities[o], "time": label(t)}
                    for s, r, o, t in support[:LISTED].tolist()
                ]
            )
        return {"evidence_count": counts, "evidence": listed}

    def _from(self, subject: int, object_: int, time: int) -> Facts:
        start, length = (int(np.sum(x)) for x in self._timeline.before(np.array([subject]), np.array([object_]), time))
        span, ones = slice(start, start + length), np.ones(length, int)
        return np.column_stack(
            [subject * ones, self._timeline.answers[span], object_ * ones, self._timeline.times[span]]
        )
