"""The dated facts behind a forecast."""

from functools import cache, lru_cache
from typing import Any

import numpy as np
from jaxtyping import Int

from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts, distinct_rows
from tkg_jax.data.index import Timeline
from tkg_jax.forecasting.echo.paths import FIRST_PARTNER
from tkg_jax.forecasting.history.view import repeats
from tkg_jax.training.trainer import Trainer

LISTED, LISTED_PATHS = 20, 3
"""An answer lists at most this many facts, and this many paths."""


class Meetings:
    """The facts between two entities that stand behind a forecast."""

    def __init__(self, trainer: Trainer) -> None:
        self._graph, self._evidence = trainer.graph, trainer.evidence
        self._label = cache(trainer.graph.calendar.label)
        self._paths = lru_cache(maxsize=1)(trainer.paths)  # The answers to one query come together.
        facts = trainer.graph.facts
        self._timeline = Timeline(facts[distinct_rows(facts)][:, [SUBJECT, OBJECT, RELATION, TIME]])

    def before(self, fact: Int[np.ndarray, " 4"]) -> Facts:
        """Earlier facts that repeat this one come first, then any others; each kind with the latest first."""
        subject, _, object_, time = fact.tolist()
        found = self._between(subject, object_, time)
        found = found[self._evidence(fact, found)]
        return found[np.lexsort((-found[:, TIME], ~repeats(fact, found)))]

    def explain(self, facts: Facts, asked: Int[np.ndarray, " facts"]) -> dict[str, list[Any]]:
        """For each forecast fact, of which this column was asked: its support, and any paths that lead to it."""
        supports = list(map(self.before, facts))
        columns: dict[str, list[Any]] = {
            "evidence_count": list(map(len, supports)),
            "evidence": [self._named(support[:LISTED]) for support in supports],
        }
        if len(facts) and self._paths(0, 0, int(facts[0, TIME])) is not None:
            columns["paths"] = [
                list(map(self._named, self._paths_to(*pair))) for pair in zip(facts, asked, strict=True)
            ]
        return columns

    def _paths_to(self, fact: Int[np.ndarray, " 4"], asked: int) -> list[Facts]:
        """One path through each third entity. One of the same group needs no first fact."""
        subject, relation, answer, time = fact.tolist()
        relations = len(self._graph.relations)
        if asked == SUBJECT:
            subject, relation, answer = answer, relation + relations, subject
        if asked == RELATION or (paths := self._paths(subject, relation, time)) is None:
            return []
        ends = np.asarray(paths.fact)
        by_a_third = ~np.isin(ends[..., SUBJECT], (subject, answer))
        leads_there = paths.valid & by_a_third & (ends[..., OBJECT] == answer) & (answer != subject)
        sources = np.nonzero(leads_there)[0].tolist()
        steps = sorted(zip(sources, ends[leads_there], strict=True), key=_latest_partner_first)
        by_third: dict[int, Facts] = {}
        for source, (third, met, _, when) in steps:
            if third not in by_third and len(by_third) < LISTED_PATHS:
                last = (third, met, answer, when) if met < relations else (answer, met - relations, third, when)
                meetings = self._between(subject, third, time)
                first = [meetings[meetings[:, TIME].argmax()]] if source >= FIRST_PARTNER else []
                by_third[third] = np.array([*first, last])
        return list(by_third.values())

    def _named(self, facts: Facts) -> list[dict[str, str | int]]:
        entities, relations = self._graph.entities, self._graph.relations
        return [
            {"subject": entities[s], "relation": relations[r], "object": entities[o], "time": self._label(t)}
            for s, r, o, t in facts.tolist()
        ]

    def _between(self, one: int, other: int, time: int) -> Facts:
        directions = dict.fromkeys([(one, other), (other, one)])
        return np.vstack([self._from(subject, object_, time) for subject, object_ in directions])

    def _from(self, subject: int, object_: int, time: int) -> Facts:
        start, length = (int(np.sum(x)) for x in self._timeline.before(np.array([subject]), np.array([object_]), time))
        span, ones = slice(start, start + length), np.ones(length, int)
        return np.column_stack(
            [subject * ones, self._timeline.answers[span], object_ * ones, self._timeline.times[span]]
        )


def _latest_partner_first(step: tuple[int, Int[np.ndarray, " 4"]]) -> tuple[bool, int]:
    source, fact = step
    return source < FIRST_PARTNER, -fact[TIME]
