"""The dated facts and the rules behind an answer."""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from tkg_jax._util.errors import require, require_choice
from tkg_jax.data.graph import TIME, Facts, Graph
from tkg_jax.prediction.queries import SIDES
from tkg_jax.predictor import Explanation, HasRules, Predictor
from tkg_jax.runs.run import RunOrPath, as_run

_LISTED = 20
"""An answer lists at most this many of its meetings."""


def evidence_columns(
    predictor: Predictor, facts: Facts, asked: Int[np.ndarray, " facts"], horizon: int
) -> dict[str, list[Any]]:
    """Return the columns that explain each fact as an answer. `asked` holds the column that its query left out."""
    cells: dict[int, dict[str, Any]] = {}
    for column in np.unique(asked):
        rows = np.flatnonzero(asked == column)
        explanations = predictor.explain(facts[rows], SIDES.get(column, "object"), horizon)
        cells |= zip(rows, (_cells(predictor.graph, explanation) for explanation in explanations), strict=True)
    shared = [name for name in cells.get(0, {"evidence": []}) if all(name in row for row in cells.values())]
    return {name: [row[name] for _, row in sorted(cells.items())] for name in shared}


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


def rules(run: RunOrPath, *, top: int = 20, relation: str | None = None) -> pd.DataFrame:
    """The strongest rules of a Tally run, which were counted on its training facts.

    Args:
        run: a run of `tally` or `tally-completion`, or its folder.
        top: how many rules.
        relation: only the rules that predict this relation.

    Returns:
        A row per rule, the strongest first: the `rule`, which of its ends is `asked`, `when` its fact lies, how often
        that fact's partner was the answer (`confidence`), how many times more often than the subject's other partners
        (`lift`), and its weighted `hits`.
    """
    predictor = HasRules.of(as_run(run).predictor)
    require(isinstance(top, Integral) and top >= 1, f"--top must be a whole number of at least 1, not {top!r}.")
    if relation is not None:
        require_choice("relation", relation, predictor.graph.relations)
    return predictor.strongest_rules(None if relation is None else predictor.graph.relations.index(relation)).head(top)
