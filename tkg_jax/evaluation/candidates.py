"""Ranking each answer among a given list of candidates, in place of all entities."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import ArrayLike, Bool, Int

from tkg_jax._util.errors import require, require_choice
from tkg_jax.data.graph import ENTITY_SIDES, OBJECT, RELATION, SUBJECT, TIME, Graph, Side, orient
from tkg_jax.evaluation.protocol import Protocol

Candidates = Mapping[Side, Int[ArrayLike, "facts listed"]]
"""A matrix for each side, with a row of entities' ids per fact of the split. `PADDING` fills the shorter rows."""
PADDING = -1


class CandidateLists:
    """The candidates of one side, and which of them compete with the answer."""

    def __init__(self, graph: Graph, protocol: Protocol, side: Side, listed: Int[ArrayLike, "facts listed"]) -> None:
        require_choice("side of candidates", side, ENTITY_SIDES)
        self._facts, self._entities = orient(graph.split(protocol.split), side), len(graph.entities)
        self._protocol = protocol
        self._listed = self._checked(side, listed)
        self.width = 1 + self._listed.shape[1]

        known = np.vstack([self._facts, orient(graph.facts, side)])
        shared = [SUBJECT, RELATION, TIME] if protocol.filter == "time-aware" else [SUBJECT, RELATION]
        self._query = np.unique(known[:, shared], axis=0, return_inverse=True)[1]
        self._true_keys = np.unique(self._query * self._entities + known[:, OBJECT])

    def of(
        self, facts: Int[np.ndarray, " facts"]
    ) -> tuple[Int[np.ndarray, "facts width"], Bool[np.ndarray, "facts width"]]:
        """Return the answer and then the candidates of the facts at these positions, and which of them compete."""
        subject, answer = self._facts[facts, SUBJECT, None], self._facts[facts, OBJECT, None]
        columns = np.hstack([answer, self._listed[facts]])
        competes = (columns != PADDING) & (columns != answer)
        if self._protocol.exclude_self:
            competes &= columns != subject
        if self._protocol.filter != "raw":
            keys = self._query[facts, None] * self._entities + columns
            competes &= self._true_keys.take(np.searchsorted(self._true_keys, keys), mode="clip") != keys
        return columns, competes

    def _checked(self, side: Side, listed: ArrayLike) -> Int[np.ndarray, "facts listed"]:
        ids = as_matrix(listed, f"{side} candidates")
        require(
            len(ids) == len(self._facts) and ids.shape[1] and ids.dtype.kind in "iu",
            f"The {side} candidates are {ids.dtype} of shape {ids.shape}. "
            f"Give a row of whole numbers for each of the {len(self._facts):,} {self._protocol.split} facts.",
        )
        distinct = ids if ids.strides[0] else ids[:1]  # One row may be broadcast to all facts.
        require(
            distinct.min() >= PADDING and distinct.max() < self._entities,
            f"The {side} candidates run from {distinct.min()} to {distinct.max()}. "
            f"Use ids from 0 to {self._entities - 1}, and {PADDING} to fill a row.",
        )
        return ids.astype(np.int32, copy=False)


def as_matrix(values: ArrayLike, what: str) -> np.ndarray:
    """Return the values as a matrix of numbers, or refuse them. A memory-mapped array stays on its disk."""
    is_ragged = isinstance(values, list | tuple) and len({np.shape(row) for row in values}) > 1
    require(not is_ragged, f"The rows of the {what} differ in length. Fill the shorter ones; for ids, with {PADDING}.")
    matrix = np.asarray(values)
    require(matrix.ndim == 2, f"The {what} have shape {matrix.shape}. Give a matrix with a row per fact.")
    require(matrix.dtype.kind not in "OSUcMm", f"The {what} are of type {matrix.dtype}. Give real numbers.")
    return matrix
