"""How often and how lately a fact and its parts have happened."""

import numpy as np
from jaxtyping import Float, Int

from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Graph, distinct_rows
from tkg_jax.data.index import pack
from tkg_jax.forecasting.history.counts import SCALES

Triples = Int[np.ndarray, "facts 3"]

WHOLE, QUERY = (SUBJECT, RELATION, OBJECT), (SUBJECT, RELATION)
PARTS = WHOLE, QUERY, (RELATION, OBJECT), (SUBJECT, OBJECT), (SUBJECT,), (RELATION,)
_A_MONTH = SCALES.tolist().index(30)


class Tally:
    """The different values that some columns take among the facts."""

    def __init__(self, facts: Int[np.ndarray, "facts columns"], columns: tuple[int, ...]) -> None:
        self._keys: list[tuple[int, np.ndarray]] = []
        self.of_fact = np.zeros(len(facts), np.int64)
        for column in columns:
            keys, first, self.of_fact = np.unique(
                pack(self.of_fact, facts[:, column]), return_index=True, return_inverse=True
            )
            self._keys.append((column, keys))
        self.values: Triples = facts[first, :TIME]
        """For each value, a triple that has it."""

    def find(self, triples: Triples) -> Int[np.ndarray, " facts"]:
        """Each triple's value, or -1 if no fact has it."""
        found = np.zeros(len(triples), np.int64)
        for column, keys in self._keys:
            wanted = pack(found, triples[:, column])
            place = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
            found = np.where(keys[place] == wanted, place, -1)
        return found


class Activity:
    """Of the facts before a cutoff, and of no others."""

    def __init__(self, graph: Graph, cutoff: int) -> None:
        past = graph.facts[graph.facts[:, TIME] < cutoff]
        self.past = past[distinct_rows(past)]
        weights = np.exp((self.past[:, TIME, None] + 1 - cutoff) / SCALES)
        self._tallies = {part: Tally(self.past, part) for part in PARTS}
        self._counts = {
            part: np.column_stack([np.bincount(tally.of_fact, scale) for scale in weights.T])
            for part, tally in self._tallies.items()
        }

    def counts(self, triples: Triples) -> Float[np.ndarray, "facts parts*scales"]:
        """For each of the `PARTS`, the past facts that share it, decayed at Echo's scales."""
        found = {part: tally.find(triples) for part, tally in self._tallies.items()}
        return np.hstack([self._counts[part][rows] * (rows >= 0)[:, None] for part, rows in found.items()])

    def busiest_queries(self) -> Int[np.ndarray, "queries 2"]:
        """Every (subject, relation) that has acted, the busiest of late first."""
        known = self._tallies[QUERY].values
        return known[np.argsort(-self.lately(known), kind="stable"), :OBJECT]

    def lately(self, triples: Triples) -> Float[np.ndarray, " facts"]:
        """How busy each triple's subject has been under its relation."""
        found = self._tallies[QUERY].find(triples)
        return self._counts[QUERY][found, : _A_MONTH + 1].sum(axis=1) * (found >= 0)

    def most_frequent(self, top: int) -> Triples:
        tally = self._tallies[WHOLE]
        return tally.values[np.argsort(-np.bincount(tally.of_fact), kind="stable")[:top]]

    def frequency(self, triples: Triples) -> Float[np.ndarray, " facts"]:
        """The share of past snapshots that hold each triple."""
        tally = self._tallies[WHOLE]
        found = tally.find(triples)
        return np.bincount(tally.of_fact)[found] * (found >= 0) / len(np.unique(self.past[:, TIME]))


def among(triples: Triples, facts: Int[np.ndarray, "others columns"]) -> np.ndarray:
    return Tally(facts, WHOLE).find(triples) >= 0 if len(facts) else np.zeros(len(triples), bool)
