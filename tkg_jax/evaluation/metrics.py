"""From ranks to figures."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from tkg_jax.data.graph import ENTITY_SIDES, Facts, Side
from tkg_jax.evaluation.protocol import Protocol


def metrics_of(ranks: Float[np.ndarray, " queries"]) -> dict[str, float]:
    """The query count, MRR, MR and Hits@1/3/10. Shares are fractions.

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
    """Per side, the rank of each fact, in the split's order."""
    repeated: Bool[np.ndarray, " facts"] = field(repr=False)
    """Whether the fact's triple was known: in its history, or without a history, in the training split."""
    self_first: float = math.nan
    """The share of queries whose own entity outscores the answer and all candidates, whatever `exclude_self` says."""
    tied: float = math.nan
    """The share of queries whose answer has the same score as another candidate."""

    @property
    def metrics(self) -> dict[str, float]:
        """Over object and subject queries together."""
        return metrics_of(self.entity_ranks().ravel())

    @property
    def by_side(self) -> dict[Side, dict[str, float]]:
        return {side: metrics_of(ranks) for side, ranks in self.ranks.items()}

    @property
    def by_answer(self) -> dict[str, dict[str, float]]:
        """Repeated and new answers apart. A kind without queries is left out."""
        kinds = {"repeated": self.repeated, "new": ~self.repeated}
        ranks = self.entity_ranks()
        return {kind: metrics_of(ranks[:, rows].ravel()) for kind, rows in kinds.items() if rows.any()}

    def to_dict(self) -> dict[str, Any]:
        """What `tkg-jax evaluate --json` prints."""
        protocol = asdict(self.protocol) | {"ties": "mean"}
        for name in "exclude_self", "rivals":
            if protocol[name] == getattr(Protocol, name):
                del protocol[name]  # So that results under the usual protocols compare equal across releases.
        return {
            "protocol": protocol,
            "fingerprint": self.fingerprint,
            **self.metrics,
            "self_first": None if math.isnan(self.self_first) else self.self_first,
            "tied": self.tied,
            "by_side": self.by_side,
            "by_answer": self.by_answer,
        }

    def to_frame(self) -> pd.DataFrame:
        """A row per query: the fact's ids, the side asked for, whether it is repeated, and its rank."""
        facts = pd.DataFrame(self.facts, columns=["subject", "relation", "object", "time"])
        sides = [facts.assign(side=side, repeated=self.repeated, rank=r) for side, r in self.ranks.items()]
        return pd.concat(sides, ignore_index=True)

    def entity_ranks(self) -> Float[np.ndarray, "sides facts"]:
        """Those of objects and subjects, which are all that the totals count."""
        return np.stack([self.ranks[side] for side in ENTITY_SIDES if side in self.ranks])
