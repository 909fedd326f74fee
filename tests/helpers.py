import csv
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from tkg_jax.data import Calendar, Graph, orient
from tkg_jax.runs import checkpoints, saver
from tkg_jax.runs.trainers import choose_trainer

SMALL_CYGNET = dict(dim=8, epochs=3, validate_from=1, learning_rate=0.02)


def random_facts(seed, count=200, entities=9, relations=3, times=12):
    """Dense enough to hold repeats, duplicates and queries with several answers."""
    return np.random.default_rng(seed).integers(0, [entities, relations, entities, times], (count, 4)).astype(np.int32)


def graph_of(facts, entities=9, relations=3, valid_from=8, test_from=10):
    time = facts[:, 3]
    splits = (facts[time < valid_from], facts[(time >= valid_from) & (time < test_from)], facts[time >= test_from])
    names = tuple(f"e{i}" for i in range(entities)), tuple(f"r{i}" for i in range(relations))
    return Graph(*names, *splits, Calendar("2020-01-01", "day"))


def trainer_of(model, graph, **changes):
    return choose_trainer(model, graph, changes)


def write_folder(folder, graph):
    folder.mkdir(parents=True, exist_ok=True)
    for split in "train", "valid", "test":
        rows = [
            f"{graph.entities[s]}\t{graph.relations[r]}\t{graph.entities[o]}\t{graph.calendar.label(t)}\n"
            for s, r, o, t in graph.split(split)
        ]
        (folder / f"{split}.txt").write_text("".join(rows))
    return folder


def write_rows(path, rows, **dialect):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def gdelt_row(day, subject, code, object_):
    compact = day.replace("-", "")
    cells = {0: 900, 1: compact, 6: subject, 16: object_, 26: code, 28: code[:2], 59: f"{compact}121500"}
    return [cells.get(column, "") for column in range(61)]


def randomised(params, seed=0, scale=0.5):
    """Parameters with no zeros or symmetries to hide a mistake."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: (scale * rng.normal(size=leaf.shape)).astype(np.float32), params)


def weights_of(trainer):
    """Random, but with the variances of batch norms positive."""
    params = randomised(jax.eval_shape(trainer.init).params)
    return jax.tree.map_with_path(lambda path, leaf: abs(leaf) if "'var'" in str(path) else leaf, params)


def float64(tree):
    return jax.tree.map(lambda leaf: np.array(leaf, np.float64), tree)


def log_softmax(x):
    x = x - x.max(axis=-1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


def numerical_gradient(function, params, step=1e-6):
    """Central differences in float64, one weight at a time."""
    params = float64(params)

    def of_leaf(leaf):
        gradient = np.empty_like(leaf)
        for index in np.ndindex(leaf.shape):
            original = leaf[index]
            leaf[index] = original + step
            above = function(params)
            leaf[index] = original - step
            gradient[index] = (above - function(params)) / (2 * step)
            leaf[index] = original
        return gradient

    return jax.tree.map(of_leaf, params)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def frame_of(graph, facts=None):
    rows = graph.facts if facts is None else facts
    named = [(graph.entities[s], graph.relations[r], graph.entities[o], graph.calendar.label(t)) for s, r, o, t in rows]
    return pd.DataFrame(named, columns=["subject", "relation", "object", "time"])


def named_facts(graph):
    return set(frame_of(graph).itertuples(index=False, name=None))


@contextmanager
def full_disk(room):
    """Writing a file fails once it has this many bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


class Killed(BaseException):
    pass


def kill_at(monkeypatch, moment):
    """Stop the run just before its n-th change to the folder."""
    monkeypatch.setattr(saver, "SECONDS_AT_RISK", 0)  # Every epoch is then saved.
    calls = iter(range(10**6))
    for owner, name in (Path, "replace"), (checkpoints, "save"), (shutil, "rmtree"):

        def guarded(*args, original=getattr(owner, name), **kwargs):
            if next(calls) == moment:
                raise Killed
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, guarded)


def copy_shares(predictor, queries):
    """Return the copied share of every answer to each query, as `explain` gives them."""
    entities = len(predictor.graph.entities)
    asked = np.column_stack([queries.subject, queries.relation]).repeat(entities, axis=0)
    answers, times = np.resize(np.arange(entities), len(asked)), np.full(len(asked), queries.time)
    facts = orient(np.column_stack([asked, answers, times]), queries.side)
    return np.reshape([each.copy for each in predictor.explain(facts, queries.side, queries.horizon)], (-1, entities))
