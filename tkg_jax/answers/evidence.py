"""The dated facts and the rules behind an answer."""

from typing import Any

import numpy as np
from jaxtyping import Int

from tkg_jax.answers.queries import SIDES
from tkg_jax.data.graph import TIME, Facts, Graph
from tkg_jax.predictor import Explanation, Predictor

_LISTED = 20
"""The most facts between an answer and the query's entity that are listed as evidence."""


def evidence_columns(
    predictor: Predictor, facts: Facts, asked: Int[np.ndarray, " facts"], horizon: int
) -> dict[str, list[Any]]:
    """Return table columns that explain each fact as an answer, from the history before `horizon`.

    `asked` is the part that each query left out, such as `OBJECT`. A time query is explained like an object query.
    """
    cells: dict[int, dict[str, Any]] = {}
    for column in np.unique(asked):
        rows = np.flatnonzero(asked == column)
        explanations = predictor.explain(facts[rows], SIDES.get(column, "object"), horizon)
        cells |= zip(rows, (_cells(predictor.graph, explanation) for explanation in explanations), strict=True)
    in_every_row = [name for name in cells.get(0, {"evidence": []}) if all(name in row for row in cells.values())]
    return {name: [row[name] for _, row in sorted(cells.items())] for name in in_every_row}


def _cells(graph: Graph, explanation: Explanation) -> dict[str, Any]:
    meetings, copy, effects = explanation.meetings, explanation.copy, explanation.effects
    cells: dict[str, Any] = {} if copy is None else {"copy": copy, "generation": 1 - copy}
    cells |= {"evidence_count": len(meetings), "evidence": _named(graph, meetings[:_LISTED])}
    cells |= {kind: [_named(graph, chain) for chain in chains] for kind, chains in explanation.chains.items()}
    if effects is None:
        return cells
    facts = zip(_named(graph, effects.facts), effects.of_facts.tolist(), strict=True)
    rules = zip(effects.rules, effects.of_rules.tolist(), strict=True)
    return cells | {
        "evidence_count": len(np.unique(np.vstack([meetings, effects.facts]), axis=0)),
        "evidence": [fact | {"effect": effect} for fact, effect in facts],
        "rules": [{"rule": rule, "effect": effect} for rule, effect in rules],
        "note": effects.note,
    }


def _named(graph: Graph, facts: Facts) -> list[dict[str, Any]]:
    times = {time: graph.calendar.label(time) for time in np.unique(facts[:, TIME]).tolist()}
    return [
        {"subject": graph.labels[s], "relation": graph.relations[r], "object": graph.labels[o], "time": times[t]}
        for s, r, o, t in facts.tolist()
    ]
