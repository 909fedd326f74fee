"""Our TGB score beside that of TGB's own loader, negative sampler and evaluator, on the same scores.

    pip install py-tgb
    python benchmarks/tgb_agreement.py

The sets are generated in TGB's layout, so nothing is downloaded. The scores are small whole numbers, and often tie.
"""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from tgb.linkproppred.dataset import LinkPropPredDataset
from tgb.linkproppred.evaluate import Evaluator

import tkg_jax
from tkg_jax.data import orient
from tkg_jax.data.generated import generate_facts
from tkg_jax.data.tgb import read_tgb

ENTITIES, RELATIONS, TIMES, CANDIDATES = 200, 4, 41, 30
LISTS_RIVALS = {"tkgl-smallpedia": False, "tkgl-polecat": False, "tkgl-wikidata": True, "thgl-software": True}
RNG = np.random.default_rng(0)


class LocalSet(LinkPropPredDataset):
    """Reads a folder of ours, and never looks for a newer version."""

    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(name, meta_dict={"dir_name": str(folder)}, download=False)

    def _version_check(self) -> None:
        pass


def write_edges(name: str, folder: Path) -> None:
    head, relation, tail, time = generate_facts(3000, ENTITIES, RELATIONS, TIMES).T
    edges = pd.DataFrame({"ts": 1900 + time, "head": head, "tail": tail, "relation_type": relation}).sort_values("ts")
    if name in ("tkgl-smallpedia", "tkgl-wikidata"):
        for column, letter in ("head", "Q"), ("tail", "Q"), ("relation_type", "P"):
            edges[column] = letter + edges[column].astype(str)
    elif name == "tkgl-polecat":
        edges["ts"] *= 86_400
    edges.to_csv(folder / f"{name}_edgelist.csv", index=False)
    nodes = pd.DataFrame({"node": np.union1d(head, tail), "type": 0})
    nodes.to_csv(folder / f"{name}_nodetype.csv", index=False)


def their_test_edges(name: str, folder: Path) -> tuple[LocalSet, pd.DataFrame]:
    """Read the test edges with TGB's ids and inverses, and write their negatives as TGB's generator would."""
    theirs = LocalSet(name, folder)
    columns = "timestamps", "sources", "edge_type", "destinations"
    edges = pd.DataFrame({column: theirs.full_data[column] for column in columns})[theirs.test_mask]
    negatives = {}
    for query, answers in edges.groupby(list(columns[:3]))["destinations"]:
        others = RNG.permutation(np.setdiff1d(np.arange(theirs.num_nodes), answers))
        negatives[query] = others[: RNG.integers(1, CANDIDATES)] if LISTS_RIVALS[name] else answers.unique()
    (folder / f"{name}_test_ns.pkl").write_bytes(pickle.dumps(negatives, pickle.HIGHEST_PROTOCOL))
    theirs.load_test_ns()
    return theirs, edges


def their_score(name: str, folder: Path, table: np.ndarray) -> dict[str, float]:
    theirs, edges = their_test_edges(name, folder)
    time, head, relation, tail = edges.to_numpy().T
    evaluator, results = Evaluator(name), []
    for s, r, o, candidates in zip(
        head, relation, tail, theirs.negative_sampler.query_batch(head, tail, time, relation, "test"), strict=True
    ):
        scores = {"y_pred_pos": table[s, r, [o]], "y_pred_neg": table[s, r, candidates], "eval_metric": ["mrr"]}
        results.append(evaluator.eval(scores))
    return {"queries": len(results), **pd.DataFrame(results).astype(float).mean()}


def our_score(folder: Path, table: np.ndarray) -> dict[str, float]:
    ours = read_tgb(folder)
    graph, listed, scores = ours.graph, ours.candidates("test"), {}
    for side in ours.sides:
        subject, relation, answer, _ = orient(graph.test, side).T
        scores[side] = table[subject, relation + RELATIONS * (side == "subject"), : len(graph.entities)]
        if listed:
            scores[side] = np.take_along_axis(scores[side], np.column_stack([answer, listed[side]]), axis=1)
    return tkg_jax.evaluate_scores(graph, scores, candidates=listed).metrics


def main() -> None:
    table = RNG.integers(20, size=(ENTITIES, 2 * RELATIONS, ENTITIES)).astype(np.float32)
    for name in LISTS_RIVALS:
        with tempfile.TemporaryDirectory() as folder:
            write_edges(name, Path(folder))
            theirs, ours = their_score(name, Path(folder), table), our_score(Path(folder), table)
        print(name, *(f"{key}: {ours[key]:.8g} for TGB's {value:.8g};" for key, value in theirs.items()))
        # TGB divides in float32.
        if not all(np.isclose(ours[key], value, rtol=1e-6) for key, value in theirs.items()):
            raise SystemExit("They disagree.")


if __name__ == "__main__":
    main()
