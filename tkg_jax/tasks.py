"""The two tasks, forecasting and completion: which facts a model learns from, and which its answers may rest on."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from tkg_jax._util.errors import require
from tkg_jax._util.settings import Filter
from tkg_jax.data.graph import SPLITS, TIME, Facts, Graph
from tkg_jax.evaluation.protocol import AnyHistory, Protocol


@dataclass(frozen=True, eq=False)
class Task(ABC):
    """What one model is asked on one graph, whatever its weights are."""

    model: str
    """The model's name, for messages."""
    graph: Graph
    holds_out: bool = True
    """False for a model that trains on all three splits."""
    reads_time: bool = True
    """Whether a score depends on the query's time."""
    reads_facts: bool = True
    """Whether the model looks facts up when it answers. It then takes new names and times without training."""

    forecasts: ClassVar[bool]

    @cached_property
    def training_facts(self) -> Facts:
        """The facts to train on. No observed fact is among them, or a backtest would read what it forecasts."""
        return self.graph.train if self.holds_out else np.vstack([self.graph.split(split) for split in SPLITS])

    @property
    def last_fitted_time(self) -> int:
        """The time of the latest fact that the weights are fitted on."""
        return int(self.training_facts[:, TIME].max())

    def require_held_out(self) -> None:
        require(
            self.holds_out,
            "This run has trained on all facts, so none is held out. Use the run that it was finished from.",
        )

    @abstractmethod
    def protocol(
        self,
        split: str = "test",
        filter: Filter = "time-aware",
        history: AnyHistory | None = None,
        exclude_self: bool = False,
    ) -> Protocol:
        """Return the protocol of an evaluation, with the task's own history unless another is asked for."""


class Forecasting(Task):
    """Facts are predicted from those of earlier times."""

    forecasts = True

    def protocol(
        self,
        split: str = "test",
        filter: Filter = "time-aware",
        history: AnyHistory | None = None,
        exclude_self: bool = False,
    ) -> Protocol:
        return Protocol(split, filter, history or "single-step", exclude_self)


class Completion(Task):
    """Missing facts are predicted from the training facts of all times."""

    forecasts = False

    def protocol(
        self,
        split: str = "test",
        filter: Filter = "time-aware",
        history: AnyHistory | None = None,
        exclude_self: bool = False,
    ) -> Protocol:
        require(
            history in (None, "single-step"),
            f"{self.model} is a completion model and reads no history. Leave the history option out.",
        )
        return Protocol(split, filter, None, exclude_self)
