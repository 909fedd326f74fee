"""The figures of a comparison."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from itertools import combinations
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from tkg_jax._util.errors import require, require_choice
from tkg_jax.data.graph import ENTITY_SIDES, RELATION, TIME
from tkg_jax.evaluation.intervals import estimate_over_seeds, estimate_over_snapshots, holm, over_seeds, over_snapshots
from tkg_jax.evaluation.metrics import Evaluation, metrics_of
from tkg_jax.studies import reports, results_table
from tkg_jax.studies.results_table import METRICS
from tkg_jax.studies.typesetting import TextTable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BREAKDOWNS = "relation", "answer", "data"
Entry = dict[str, Any]


class Group(NamedTuple):
    """A model's results on one data set, one for each seed."""

    name: str
    model: str | None
    runs: list[str]
    results: list[Evaluation]

    def by_seed(self, metric: str = "mrr") -> list[float]:
        return [result.metrics[metric] for result in self.results]

    def ranks(self) -> Float[np.ndarray, "seeds*sides facts"]:
        return np.vstack([result.entity_ranks() for result in self.results]).astype(float)

    def by_fact(self) -> Float[np.ndarray, " facts"]:
        """Return the reciprocal rank, as a mean over seeds and sides."""
        return np.mean(1 / self.ranks(), axis=0)


class DataSet:
    """Groups that were asked the same queries under the same protocol."""

    def __init__(self, name: str, groups: Sequence[Group], relations: Sequence[str] | None) -> None:
        self.name, self._groups, self._relations = name, groups, relations
        self._first = groups[0].results[0]
        for group in groups:
            for result in group.results:
                _require_alike(groups[0].name, self._first, group.name, result)
        described = self._first.to_dict()
        self.about: Entry = {"name": name, "protocol": described["protocol"], "fingerprint": described["fingerprint"]}

    def groups(self, breakdowns: Sequence[str]) -> list[Entry]:
        described = []
        for group in self._groups:
            about = {"name": group.name, "data": self.name, "model": group.model, "runs": group.runs}
            seeds = {"mrr_by_seed": group.by_seed(), "seed_interval": over_seeds(group.by_seed())}
            has_seeds = len(group.results) > 1
            deviation = {name: float(np.std(group.by_seed(name), ddof=1)) if has_seeds else None for name in METRICS}
            figures = self._figures(group.by_fact(), group.ranks(), breakdowns)
            described.append(about | figures | seeds | {"deviation": deviation})
        return described

    def differences(self, breakdowns: Sequence[str]) -> list[Entry]:
        described = []
        for earlier, later in combinations(self._groups, 2):
            about = {"name": f"{later.name} minus {earlier.name}", "data": self.name}
            about |= {"of": later.name, "minus": earlier.name}
            gains, seeds = later.by_fact() - earlier.by_fact(), (later.by_seed(), earlier.by_seed())
            of_days, of_seeds = estimate_over_snapshots(gains, self._first.facts[:, TIME]), estimate_over_seeds(*seeds)
            # A lead must hold on other days and with other seeds, so the larger p-value counts.
            p = max(of_days.p, of_seeds.p if of_seeds else 0) if of_days else None
            tested = {"seed_interval": over_seeds(*seeds), "p": p}
            described.append(about | self._figures(gains, None, breakdowns) | tested)
        return described

    def _figures(
        self, values: Float[np.ndarray, " facts"], ranks: Float[np.ndarray, "_ facts"] | None, breakdowns: Sequence[str]
    ) -> Entry:
        """Summarise a group's reciprocal ranks, or without `ranks`, a difference between two groups."""
        facts, sides = self._first.facts, len(self._first.entity_ranks())

        def among(rows: Bool[np.ndarray, " facts"]) -> Entry:
            ends = over_snapshots(values[rows], facts[rows, TIME])
            interval = ends and np.clip(ends, -1 if ranks is None else 0, 1).tolist()
            metrics = {} if ranks is None else metrics_of(ranks[:, rows].ravel())
            return metrics | dict(queries=sides * int(rows.sum()), mrr=float(values[rows].mean()), interval=interval)

        parts = {f"by_{by}": {name: among(rows) for name, rows in self._parts(by).items()} for by in breakdowns}
        return among(np.ones(len(facts), bool)) | parts

    def _parts(self, by: str) -> dict[str, Bool[np.ndarray, " facts"]]:
        if by == "answer":
            kinds = {"repeated": self._first.repeated, "new": ~self._first.repeated}
            return {kind: rows for kind, rows in kinds.items() if rows.any()}
        relations = self._first.facts[:, RELATION]
        most_frequent_first = pd.Series(relations).value_counts().index
        return {self._relations[r] if self._relations else str(r): relations == r for r in most_frequent_first}


class Comparison:
    """What `compare` returns.

    In its methods, `by` is `data` for the table of models by data sets, which is the default if there are several.
    Otherwise it is None for the totals, `relation`, or `answer`.
    """

    def __init__(self, data_sets: Sequence[DataSet]) -> None:
        self._data_sets = data_sets

    def to_dict(self) -> dict[str, Any]:
        """Return what `tkg-jax compare --json` prints."""
        first, *others = self.data
        of_all = {} if others else {name: first[name] for name in ("protocol", "fingerprint")}
        return of_all | {"data": self.data, "groups": self.groups, "differences": self.differences}

    @property
    def data(self) -> list[Entry]:
        """The name, protocol and fingerprint of each data set."""
        return [data_set.about for data_set in self._data_sets]

    @cached_property
    def groups(self) -> list[Entry]:
        return self._groups(("answer", "relation"))

    @cached_property
    def differences(self) -> list[Entry]:
        """The difference of each group from each earlier one on its data set, paired by query."""
        return self._differences(("answer", "relation"))

    def to_frame(self, by: str | None = None) -> pd.DataFrame:
        """Return a row for each group and each difference, or for each of their parts. `data` has no differences."""
        if self.is_by_data(by):
            return results_table.frame_of(self.data, self._groups(()), self._differences(()))
        return self._long_frame(by)

    def to_markdown(self, by: str | None = None) -> str:
        return self._table(by).markdown()

    def to_latex(self, by: str | None = None) -> str:
        """Return a `tabular`, which needs the package booktabs."""
        return self._table(by).latex()

    def plot(self, by: str | None = None) -> "Figure":
        return reports.plot(self._long_frame(None if self.is_by_data(by) else by))

    def is_by_data(self, by: str | None) -> bool:
        if by is not None:
            require_choice("breakdown", by, BREAKDOWNS)
        return by == "data" or (by is None and len(self._data_sets) > 1)

    def _table(self, by: str | None) -> TextTable:
        return (results_table if self.is_by_data(by) else reports).table(self.to_frame(by))

    def _long_frame(self, by: str | None) -> pd.DataFrame:
        breakdowns = [by] if by else []
        frame = reports.frame_of(self._groups(breakdowns), self._differences(breakdowns), by)
        return frame if len(self._data_sets) > 1 else frame.drop(columns="data")

    def _groups(self, breakdowns: Sequence[str]) -> list[Entry]:
        return [group for data_set in self._data_sets for group in data_set.groups(breakdowns)]

    def _differences(self, breakdowns: Sequence[str]) -> list[Entry]:
        """Return the differences with Holm's correction over all pairs, as the best group was not known before."""
        entries = [entry for data_set in self._data_sets for entry in data_set.differences(breakdowns)]
        adjusted = iter(holm([entry["p"] for entry in entries if entry["p"] is not None]))
        return [entry | {"adjusted_p": None if entry["p"] is None else next(adjusted)} for entry in entries]


def _require_alike(first_name: str, first: Evaluation, name: str, result: Evaluation) -> None:
    def conditions(result: Evaluation) -> dict[str, Any]:
        # A model without a history knows the training facts.
        history = result.protocol.history or "train-only"
        sides = " and ".join(side for side in ENTITY_SIDES if side in result.ranks)
        return {**asdict(result.protocol), "history": history, "sides": sides}

    for (what, one), other in zip(conditions(first).items(), conditions(result).values(), strict=True):
        require(
            one == other,
            f"The results differ in their {what}: {first_name} has {one}, and {name} has {other}. "
            f"Evaluate them under the same protocol.",
        )
