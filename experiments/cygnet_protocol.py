"""The evaluation behind the CyGNet paper's tables, its fault included, beside the correct ones.

The authors' code takes the test file in batches of 1,024 rows and builds the static filter anew for each.
Scoring a fact takes it out of that filter, so it is a candidate again for the later facts of the batch.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from common import Figures, evaluated, kept, mean_of, percent
from jaxtyping import Float

import tkg_jax
from tkg_jax.data.graph import ENTITY_SIDES, Graph, Side, orient
from tkg_jax.evaluation import Evaluator, Protocol, Scorer, metrics_of, rank_answers

HEADER = ["", "protocol", "MRR", "Hits@1", "Hits@3", "Hits@10"]
PAPER = "the paper's: faulty static filter, train-only"


def faulty_ranks(scorer: Scorer, graph: Graph, side: Side, batch_rows: int = 1024) -> Float[np.ndarray, " facts"]:
    test, true_answers = orient(graph.test, side), defaultdict(set)
    for subject, relation, answer, _ in orient(graph.facts, side).tolist():
        true_answers[subject, relation].add(answer)

    filters = []
    for position, (subject, relation, answer, _) in enumerate(test.tolist()):
        if position % batch_rows == 0:
            scored = defaultdict(set)
        filters.append(list(true_answers[subject, relation] - scored[subject, relation]))
        scored[subject, relation].add(answer)

    ranks = np.empty(len(test))
    for queries, facts, row in Evaluator(graph, Protocol("test", "raw", "train-only")).batches[side]:
        scores = np.asarray(scorer(queries))[row]
        removed = np.zeros(scores.shape, bool)
        for mask, fact in zip(removed, facts, strict=True):
            mask[filters[fact]] = True
        ranks[facts] = rank_answers(scores, test[facts, 2], removed)
    return ranks


def comparison(
    label: str, run: tkg_jax.Run, published: Sequence[float | None] | None, sides: Sequence[Side] = ENTITY_SIDES
) -> list[list]:
    """Rows of a table: the published figures, ours under the same protocol, and ours under correct ones."""
    by_side = {PAPER: {side: _faulty_metrics(run, side) for side in sides}}
    protocols = [("static", "train-only"), ("time-aware", "multi-step"), ("time-aware", "single-step")]
    for filter, history in protocols if run.forecasts else [("static", None), ("time-aware", None)]:
        by_side[f"{filter}, {history or 'no history'}"] = evaluated(run, filter=filter, history=history)["by_side"]
    rows = [[f"{label}, published", PAPER, *published]] if published else []
    return rows + [[label, name, *percent(mean_of([of[side] for side in sides]))] for name, of in by_side.items()]


def _faulty_metrics(run: tkg_jax.Run, side: Side) -> Figures:
    return kept(run, f"the faulty filter, {side}s", lambda: metrics_of(faulty_ranks(run.score, run.graph, side)))
