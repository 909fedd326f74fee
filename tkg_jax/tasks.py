"""The two tasks, forecasting and completion: which facts a model learns from, and what it may be asked."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Bool, Int

from tkg_jax._util.errors import TkgError, require, warn_of
from tkg_jax._util.settings import Filter, Settings
from tkg_jax.data.graph import OBJECT, RELATION, SPLITS, SUBJECT, TIME, Facts, Graph
from tkg_jax.data.index import FOREVER
from tkg_jax.data.kinds import BLANK
from tkg_jax.data.time_points import TimePoints
from tkg_jax.evaluation.protocol import AnyHistory, Protocol

Refuse = Callable[[Bool[np.ndarray, " queries"], str | Callable[[Any], str]], None]
"""Raises an error at the first query that is marked. The message may be made from that query's texts, by part."""
RECENT_SNAPSHOTS = 1000
"""When snapshots usually come is judged by so many of the latest."""


@dataclass(frozen=True, eq=False)
class Task(ABC):
    """What one model is asked on one graph, whatever its weights are."""

    model: str
    """The model's name, for messages."""
    graph: Graph
    holds_out: bool = True
    """False for a model that trains on all three splits."""

    forecasts: ClassVar[bool]
    default_split: ClassVar[str]
    """How a table is split unless the user says otherwise."""
    askable: ClassVar[tuple[int, ...]] = SUBJECT, RELATION, OBJECT
    """The columns of a fact that a query may ask for."""
    why_not_when: ClassVar[str] = "ignores time"
    """What to say of the model if it is asked for a time, and that is not among them."""

    # Training and evaluating.

    @cached_property
    def training_facts(self) -> Facts:
        """The facts to train on. No observed fact is among them, or a backtest would read what it forecasts."""
        return self.graph.train if self.holds_out else np.vstack([self.graph.split(split) for split in SPLITS])

    @property
    def last_fitted_time(self) -> int:
        """The time of the latest fact that the weights are fitted on."""
        return int(self.training_facts[:, TIME].max())

    @cached_property
    def is_trained_time(self) -> Bool[np.ndarray, " times"]:
        """Which of the graph's `TimePoints` have a training fact."""
        points = TimePoints(self.graph)
        return np.bincount(points.of_facts(self.training_facts)[:, TIME], minlength=points.times) > 0

    @classmethod
    def require_suitable(cls, graph: Graph) -> None:
        """Refuse a graph whose splits do not suit the task."""

    def require_held_out(self) -> None:
        require(
            self.holds_out,
            "This run has trained on all facts, so none is held out. Use the run that it was finished from.",
        )

    def require_finishable(self) -> None:
        """Refuse to train once more on all facts, if that would add nothing."""
        self.require_held_out()

    def protocol(
        self,
        split: str = "test",
        filter: Filter = "time-aware",
        history: AnyHistory | None = None,
        exclude_self: bool = False,
    ) -> Protocol:
        """Return the protocol of an evaluation, with the task's own history unless another is asked for."""
        require(
            self.closest_history(history) or history in (None, "single-step"),
            f"{self.model} is a completion model and reads no history. Leave the history option out.",
        )
        return Protocol(split, filter, self.closest_history(history), exclude_self)

    def validation_protocol(self, settings: Settings) -> Protocol:
        """Return the protocol under which training chooses its best epoch."""
        history = self.closest_history(settings.validation_history)
        return Protocol("valid", settings.validation_filter, history, settings.validation_exclude_self)

    @abstractmethod
    def closest_history(self, history: AnyHistory | None) -> AnyHistory | None:
        """Return the history that the model reads when it is offered this one. That is None if it reads none."""

    def epochs_to_reach(self, asked: int, done: int, has_new_facts: bool) -> int:
        """Return the epoch that a resumed run trains up to."""
        return asked

    def how_to_go_on(self, flags: str) -> str:
        """Tell the user of a run that has ended how to train it further. These flags would add an epoch."""
        return f"To go on, resume with {flags} or more."

    @property
    def seen_facts(self) -> Facts:
        """The facts that have shaped the weights, and so must not be held out of any data that these are scored on."""
        return np.vstack([self.graph.train, self.graph.valid]) if self.holds_out else self.graph.facts

    def larger_graphs(self) -> dict[str, Graph]:
        """Return a graph with one more of each kind of thing that weights may have rows for."""
        graph = self.graph
        return {
            "entities": replace(graph, entities=(*graph.entities, ""), kinds=graph.kinds and (*graph.kinds, "")),
            "relations": replace(graph, relations=(*graph.relations, "")),
        }

    def warn_of_unread_facts(self) -> None:
        """Say so if facts that are added after training change no answer."""

    # Answering.

    @property
    @abstractmethod
    def readable_facts(self) -> Facts:
        """The facts that an answer may rest on, if they lie before its `cutoff`."""

    @abstractmethod
    def cutoff(self, horizon: int) -> int:
        """Return the time before which a query with this horizon may read facts."""

    @abstractmethod
    def span_of_known(self, time: int) -> tuple[int, int]:
        """Return the start and the stop of the times whose facts are no news to a query at this time."""

    @abstractmethod
    def default_time(self, is_untimed: Bool[np.ndarray, " queries"], refuse: Refuse) -> int:
        """Return the time of the queries that give none, or refuse them."""

    def refuse_untrained(self, facts: Facts, refuse: Refuse) -> None:
        """Refuse queries with a name or a time for which the model has no trained weights."""

    def mark_in_sample(
        self, times: Int[np.ndarray, " queries"], refuse: Refuse, *, allow: bool
    ) -> dict[str, Bool[np.ndarray, " queries"]]:
        """Refuse forecasts of times that were fitted on, or else return a column `in_sample` that marks them."""
        return {}

    def describe_time(self, time: int) -> dict[str, Any]:
        """Return what the answers to a single query should say about its time."""
        return {}

    def require_forecaster(self, lack: str) -> None:
        """Refuse a completion model, and say what it lacks."""

    @cached_property
    def snapshot_times(self) -> Int[np.ndarray, " snapshots"]:
        return np.unique(self.graph.facts[:, TIME])

    def recent_snapshots(self, cutoff: int) -> Int[np.ndarray, " snapshots"]:
        return self.snapshot_times[: np.searchsorted(self.snapshot_times, cutoff)][-RECENT_SNAPSHOTS:]

    def next_snapshot(self, cutoff: int) -> int:
        """Return when the first snapshot from the cutoff on is due.

        A model is asked for this time in place of any later one, so that its past is as old as in training.
        """
        recent = self.recent_snapshots(cutoff)
        return int(recent[-1]) + usual_gap(recent)


class Forecasting(Task):
    """Facts are predicted from those of earlier times."""

    forecasts = True
    default_split = "time"
    why_not_when = "forecasts who"

    @classmethod
    def require_suitable(cls, graph: Graph) -> None:
        remedy = "--split time" if graph.calendar.is_ordered else "data with points in time"
        require(
            graph.is_chronological,
            f"The splits of {graph.name} overlap in time, so a forecaster would learn from the future. "
            f"Use {remedy}, or a completion model.",
        )

    def closest_history(self, history: AnyHistory | None) -> AnyHistory | None:
        return history or "single-step"

    @property
    def seen_facts(self) -> Facts:
        facts = super().seen_facts  # All later data is split in time, so with dates only the last of them counts.
        return facts[[facts[:, TIME].argmax()]] if self.graph.calendar.has_dates else facts

    @property
    def readable_facts(self) -> Facts:
        return self.graph.facts

    def cutoff(self, horizon: int) -> int:
        return horizon

    def span_of_known(self, time: int) -> tuple[int, int]:
        return 0, time

    def default_time(self, is_untimed: Bool[np.ndarray, " queries"], refuse: Refuse) -> int:
        return self.graph.next_time

    def mark_in_sample(
        self, times: Int[np.ndarray, " queries"], refuse: Refuse, *, allow: bool
    ) -> dict[str, Bool[np.ndarray, " queries"]]:
        label, last = self.graph.calendar.label, self.last_fitted_time
        in_sample = times <= last
        asked = label(times[in_sample.argmax()])
        refuse(
            in_sample & (not allow),
            f"{self.model} was fitted on facts up to {label(last)}, so an answer for {asked} "
            f"is no forecast. Ask for {label(last + 1)} or later, or add --in-sample.",
        )
        return {"in_sample": in_sample} if allow else {}

    def describe_time(self, time: int) -> dict[str, Any]:
        return {"time": self.graph.calendar.label(time)}


class Completion(Task):
    """Missing facts are predicted from the training facts of all times, which the model looks up."""

    forecasts = False
    default_split = "random"
    askable: ClassVar[tuple[int, ...]] = SUBJECT, RELATION, OBJECT, TIME

    def closest_history(self, history: AnyHistory | None) -> AnyHistory | None:
        return None

    def larger_graphs(self) -> dict[str, Graph]:
        graph, calendar = self.graph, self.graph.calendar
        if calendar.is_ordered:
            longer = replace(graph, observed=np.vstack([graph.observed, [0, 0, 0, graph.num_times]]))
        else:
            longer = replace(graph, calendar=replace(calendar, buckets=(*calendar.buckets, calendar.buckets[-1])))
        return super().larger_graphs() | {"times": longer}

    @property
    def readable_facts(self) -> Facts:
        return self.training_facts

    def cutoff(self, horizon: int) -> int:
        return FOREVER

    def span_of_known(self, time: int) -> tuple[int, int]:
        return (time, time + 1) if self.graph.calendar.is_ordered else (0, FOREVER)  # No fact's time is a bucket.

    def default_time(self, is_untimed: Bool[np.ndarray, " queries"], refuse: Refuse) -> int:
        refuse(is_untimed, f"{self.model} completes facts at a time. Give one.")
        return BLANK

    def require_forecaster(self, lack: str) -> None:
        raise TkgError(f"{self.model} is a completion model, and {lack}. Use a forecaster.")


class EmbeddingCompletion(Completion):
    """Completion from weights alone, which know only the names and the times that they were trained on."""

    def warn_of_unread_facts(self) -> None:
        warn_of([f"{self.model} reads no history. It learns the new facts when training resumes with more --epochs."])

    def refuse_untrained(self, facts: Facts, refuse: Refuse) -> None:
        for part, column in ("subject", SUBJECT), ("relation", RELATION), ("object", OBJECT):
            trained = self.training_facts[:, [RELATION] if column == RELATION else [SUBJECT, OBJECT]]
            refuse(
                (facts[:, column] != BLANK) & ~np.isin(facts[:, column], trained),
                lambda texts: (
                    f"{self.model} has trained on no fact with {texts[part]!r}. "  # noqa: B023 (it is called at once)
                    f"Train on some, or use a forecaster."
                ),
            )
        if TIME not in self.askable:  # Such a model ignores the time.
            return
        first, last = TimePoints(self.graph).askable.start + np.flatnonzero(self.is_trained_time)[[0, -1]]
        label, times = self.graph.calendar.label, facts[:, TIME]
        refuse(
            (times != BLANK) & ((times < first) | (times > last)),
            lambda texts: (
                f"{self.model} never saw {texts['time']}: it trained on {label(first)} to {label(last)}. "
                f"Ask within those, or use a forecaster such as echo."
            ),
        )


class StaticCompletion(EmbeddingCompletion):
    """Completion by a model whose scores are the same at all times."""

    askable = SUBJECT, RELATION, OBJECT

    def span_of_known(self, time: int) -> tuple[int, int]:
        return 0, FOREVER

    def default_time(self, is_untimed: Bool[np.ndarray, " queries"], refuse: Refuse) -> int:
        return TimePoints(self.graph).askable.start


def task_of_all(model: str, tasks: Sequence[Task]) -> Task:
    """Return the task of a model that asks several others, on one graph. It may be asked only what they all may."""
    by_kind = {task.forecasts: task.model for task in tasks}
    require(
        len(by_kind) == 1,
        f"{by_kind.get(True)} forecasts, and {by_kind.get(False)} completes. Mix only runs of one task.",
    )
    kinds, latest = {type(task) for task in tasks}, max(tasks, key=lambda task: task.last_fitted_time)
    kind = EmbeddingCompletion if len(kinds) > 1 and kinds & {EmbeddingCompletion, StaticCompletion} else type(latest)
    return kind(model, latest.graph)


def usual_gap(times: Int[np.ndarray, " snapshots"]) -> int:
    return int(np.median(np.diff(times))) if len(times) > 1 else 1
