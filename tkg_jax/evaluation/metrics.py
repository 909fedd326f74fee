"""The metrics of ranks, such as MRR, and the result of an evaluation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from tkg_jax.data.graph import ENTITY_SIDES, RELATION, Facts, Graph, Side
from tkg_jax.evaluation.protocol import Protocol


def metrics_of(ranks: Float[np.ndarray, " queries"]) -> dict[str, float]:
    """Return the query count, MRR, MR and Hits@1/3/10. Shares are fractions.

    Args:
        ranks: each query's rank of its answer, where 1 is best.
    """
    ranks = ranks.astype(np.float64)
    values = {"mrr": 1 / ranks, "mr": ranks, **{f"hits@{k}": ranks <= k for k in (1, 3, 10)}}
    return {"queries": len(ranks), **{name: float(value.mean()) for name, value in values.items()}}


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The rank of each answer of a split, with the protocol and the data's fingerprint."""

    protocol: Protocol
    fingerprint: str
    facts: Facts = field(repr=False)
    ranks: Mapping[Side, Float[np.ndarray, " facts"]] = field(repr=False)
    """The rank of each fact's answer on each side, in the split's order."""
    repeated: Bool[np.ndarray, " facts"] = field(repr=False)
    """Whether the fact's triple was known: in its history, or without a history, in the training split."""
    self_first: float = math.nan
    """The share of queries whose own entity outscores the answer and all candidates, whatever `exclude_self` says."""
    tied: float = math.nan
    """The share of queries whose answer has the same score as another candidate."""
    unseen: Bool[np.ndarray, " facts"] | None = field(default=None, repr=False)
    """Whether the fact's subject or object had no fact at all: in its history, or else in the training split."""
    top: Mapping[Side, Int[np.ndarray, " facts"]] = field(default_factory=dict, repr=False)
    """Each query's top prediction after filtering, on each side, if that was asked for."""
    graph: Graph | None = field(default=None, repr=False)
    """The graph that was ranked, which gives the ids their names."""
    average_precision: float | None = None
    """DyGLib's measure, as a fraction, if that was asked for."""

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics of object and subject queries together."""
        return metrics_of(self.entity_ranks().ravel())

    @property
    def by_side(self) -> dict[Side, dict[str, float]]:
        return {side: metrics_of(ranks) for side, ranks in self.ranks.items()}

    @property
    def by_answer(self) -> dict[str, dict[str, float]]:
        """The metrics of repeated answers, and of new ones. A kind without queries is left out."""
        return self._by_group({"repeated": self.repeated, "new": ~self.repeated})

    @property
    def by_entity(self) -> dict[str, dict[str, float]]:
        """The metrics of facts between seen entities, and of the others. A kind without queries is left out."""
        return {} if self.unseen is None else self._by_group({"seen": ~self.unseen, "unseen": self.unseen})

    @property
    def by_relation(self) -> dict[str, dict[str, float]]:
        """The metrics of each relation by its name, the most frequent first."""
        relations, counts = np.unique(self.facts[:, RELATION], return_counts=True)
        in_order = relations[np.argsort(-counts, kind="stable")]
        names = map(str, self._names("relation", in_order))
        return self._by_group({name: self.facts[:, RELATION] == r for name, r in zip(names, in_order, strict=True)})

    def _names(self, column: str, ids: Int[np.ndarray, " ids"]) -> Sequence[str | int]:
        if self.graph is None:
            return [str(id_) for id_ in ids]
        if column == "time":
            labels = {time: self.graph.calendar.label(time) for time in np.unique(ids).tolist()}
            return [labels[time] for time in ids]
        vocabulary = self.graph.relations if column == "relation" else self.graph.labels
        return [vocabulary[id_] for id_ in ids]

    def _by_group(self, groups: Mapping[str, Bool[np.ndarray, " facts"]]) -> dict[str, dict[str, float]]:
        ranks = self.entity_ranks()
        return {name: metrics_of(ranks[:, rows].ravel()) for name, rows in groups.items() if rows.any()}

    def to_dict(self) -> dict[str, Any]:
        """Return the protocol and all metrics, as `tkg-jax evaluate --json` prints them."""
        protocol = asdict(self.protocol) | {"ties": "mean"}
        for name in "exclude_self", "rivals":
            if protocol[name] == getattr(Protocol, name):
                del protocol[name]  # So that results under the usual protocols compare equal across releases.
        return {
            "protocol": protocol,
            "fingerprint": self.fingerprint,
            **self.metrics,
            **({} if self.average_precision is None else {"average_precision": self.average_precision}),
            "self_first": None if math.isnan(self.self_first) else self.self_first,
            "tied": self.tied,
            "by_side": self.by_side,
            "by_answer": self.by_answer,
            "by_entity": self.by_entity,
            "by_relation": self.by_relation,
        }

    def to_frame(self, names: bool = False) -> pd.DataFrame:
        """Return a row per query: the fact, the side asked for, whether it is repeated, its rank and any top answer.

        Args:
            names: give names and dates in place of ids, and the column `unseen`.
        """
        spelt = self._names if names else lambda _, ids: ids
        columns = zip(["subject", "relation", "object", "time"], self.facts.T, strict=True)
        facts, sides = pd.DataFrame({column: spelt(column, ids) for column, ids in columns}), []
        for side, ranks in self.ranks.items():
            frame = facts.assign(side=side, repeated=self.repeated, rank=ranks)
            if names:
                frame["unseen"] = self.unseen
            if side in self.top:
                frame["top"] = spelt(side, self.top[side])
            sides.append(frame)
        return pd.concat(sides, ignore_index=True)

    def entity_ranks(self) -> Float[np.ndarray, "sides facts"]:
        """Return the ranks of objects and subjects. The overall metrics count no others."""
        return np.stack([self.ranks[side] for side in ENTITY_SIDES if side in self.ranks])
