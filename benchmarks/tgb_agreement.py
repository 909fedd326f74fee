"""Our TGB score beside that of TGB's own loader, negative sampler and evaluator, on the same scores.

    pip install py-tgb
    python benchmarks/tgb_agreement.py [RUN EDGES]

The sets are generated in TGB's layout, so nothing is downloaded. The scores are small whole numbers, and often tie.
Given a run and its file of edges, it also takes that run's test scores through TGB's evaluator.
"""

import pickle
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from tgb.linkproppred.dataset import LinkPropPredDataset
from tgb.linkproppred.evaluate import Evaluator

import tkg_jax
from tkg_jax.data import orient
from tkg_jax.data.generated import generate_facts
from tkg_jax.data.tgb import read_tgb
from tkg_jax.evaluation import Queries

ENTITIES, RELATIONS, TIMES, CANDIDATES = 200, 4, 41, 30
LISTS_RIVALS = {"tkgl-smallpedia": False, "tkgl-polecat": False, "tkgl-wikidata": True, "thgl-software": True}
EDGE_LISTS = "tgbl-wiki", "tgbl-review"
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
    listed = theirs.negative_sampler.query_batch(head, tail, time, relation, "test")
    queries = zip(head, relation, tail, listed, strict=True)
    return evaluated(name, ((table[s, r, [o]], table[s, r, candidates]) for s, r, o, candidates in queries))


def evaluated(name: str, rows: Iterable[tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
    """Return the mean of TGB's metrics, given each query's score of its answer and those of its negatives."""
    evaluator = Evaluator(name)
    results = [
        evaluator.eval({"y_pred_pos": own, "y_pred_neg": others, "eval_metric": ["mrr"]}) for own, others in rows
    ]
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


def scores_of_edges(name: str, folder: Path, table: np.ndarray) -> tuple[dict[str, float], dict[str, float]]:
    """Return TGB's score and ours on a set without relations, some of whose rows repeat."""
    source, _, destination, time = generate_facts(3000, ENTITIES // 2, 1, TIMES).T
    edges = pd.DataFrame({"src": source, "dst": destination, "ts": 7 * time, "w": 2, "feature": 0.5})
    edges = pd.concat([edges, edges[::5]]).sort_values("ts")
    edges[list(edges) if name == "tgbl-wiki" else ["ts", "src", "dst", "w"]].to_csv(
        folder / f"{name}_edgelist.csv", index=False
    )
    theirs = LocalSet(name, folder)
    edges = pd.DataFrame({key: theirs.full_data[key] for key in ("sources", "destinations", "timestamps")})
    negatives = {}
    for (s, t), answers in edges[theirs.test_mask].groupby(["sources", "timestamps"])["destinations"]:
        others = np.setdiff1d(edges["destinations"], answers)
        negatives |= {(s, o, t): RNG.permutation(others)[:CANDIDATES] for o in answers}
    (folder / f"{name}_test_ns.pkl").write_bytes(pickle.dumps(negatives))
    theirs.load_test_ns()
    source, destination, time = edges[theirs.test_mask].to_numpy().T
    listed = theirs.negative_sampler.query_batch(source, destination, time, split_mode="test")
    rows = ((table[s, 0, [o]], table[s, 0, others]) for s, o, others in zip(source, destination, listed, strict=True))
    return evaluated(name, rows), our_score(folder, table)


def scores_of_run(folder: str, file: str) -> tuple[dict[str, float], dict[str, float]]:
    """Return TGB's score and ours for a run, among all destinations that are no answer at the query's time."""
    run = tkg_jax.open_run(folder)
    test, destinations = run.graph.test, np.unique(run.graph.facts[:, 2])
    answers = pd.DataFrame(test).groupby([0, 3])[2].agg(list).to_dict()

    def rows() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for batch in np.split(test, range(200, len(test), 200)):
            subject, relation, _, time = batch.T
            scores = np.asarray(run.predictor.score(Queries("object", subject, relation, time, time)))
            for row, (s, _, o, t) in zip(scores, batch.tolist(), strict=True):
                yield row[[o]], row[destinations[~np.isin(destinations, answers[s, t])]]

    return evaluated("tgbl-wiki", rows()), tkg_jax.evaluate(run, tgb=file).metrics


def compare(name: str, theirs: dict[str, float], ours: dict[str, float]) -> None:
    print(name, *(f"{key}: {ours[key]:.8g} for TGB's {value:.8g};" for key, value in theirs.items()))
    # TGB divides in float32.
    if not all(np.isclose(ours[key], value, rtol=1e-6) for key, value in theirs.items()):
        raise SystemExit("They disagree.")


def main() -> None:
    table = RNG.integers(20, size=(ENTITIES, 2 * RELATIONS, ENTITIES)).astype(np.float32)
    for name in LISTS_RIVALS:
        with tempfile.TemporaryDirectory() as folder:
            write_edges(name, Path(folder))
            compare(name, their_score(name, Path(folder), table), our_score(Path(folder), table))
    for name in EDGE_LISTS:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, *scores_of_edges(name, Path(folder), table))
    if sys.argv[1:]:
        compare(sys.argv[1], *scores_of_run(*sys.argv[1:]))


if __name__ == "__main__":
    main()
