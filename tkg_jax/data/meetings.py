"""Looking up the earlier facts between two entities."""

import numpy as np
from jaxtyping import Int

from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts, distinct_rows
from tkg_jax.data.index import Timeline


class Meetings:
    """Facts, indexed by their two entities."""

    def __init__(self, facts: Facts) -> None:
        self._timeline = Timeline(facts[distinct_rows(facts)][:, [SUBJECT, OBJECT, RELATION, TIME]])

    def before(self, fact: Int[np.ndarray, " 4"]) -> Facts:
        """Return the earlier facts between a fact's entities: its repeats and then the others, each latest first."""
        subject, _, object_, time = fact.tolist()
        directions = dict.fromkeys([(subject, object_), (object_, subject)])
        found = np.vstack([self._directed(*ends, time) for ends in directions])
        is_other = (found[:, :TIME] != fact[:TIME]).any(axis=1)
        return found[np.lexsort((-found[:, TIME], is_other))]

    def _directed(self, subject: int, object_: int, time: int) -> Facts:
        _, position = self._timeline.before(np.array([subject]), np.array([object_]), time).entries()
        relations, times = self._timeline.answers[position], self._timeline.times[position]
        return np.column_stack(np.broadcast_arrays(subject, relations, object_, times))
