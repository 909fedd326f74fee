"""Scoring models on four devices, whose number does not divide the entities. Run as a script, this is that process."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np

from tests.helpers import graph_of, random_facts, trainer_of
from tkg_jax import Graph
from tkg_jax._util.progress import ignore_progress
from tkg_jax.completion import scoring
from tkg_jax.data.calendar import IntervalCalendar

FACTS = random_facts(0, 30, entities=13, times=3)
NAMES = graph_of(random_facts(0), entities=13)
SPANS = tuple((start, end) for start in ["2000-##-##"] for end in ["2000-##-##", "2001-##-##", "####-##-##"])
CALENDAR = IntervalCalendar(SPANS, ((2000, 2000), (2001, 2001)), ((0, 0), (0, 1), (0, -1)))
GRAPH = Graph(NAMES.entities, NAMES.relations, FACTS, FACTS[:8], FACTS[8:], CALENDAR)
# An adaptive optimizer would hide a gradient that is too large by the number of devices.
UNDER_SGD = dict(dim=4, optimizer="sgd", learning_rate=0.5, dropout=0.0)
CASES = {
    "chunks of all entities": ("transe", dict(sampler="none", norm="l1", batch_size=30, constraint="norm", bound=0.5)),
    "a fresh optimizer": ("telm", dict(sampler="none", batch_size=30, optimizer="adagrad", complex_epochs=1)),
    "shared negatives": ("tero", dict(sampler="shared", negatives=6, batch_size=32)),
}


def after_an_epoch():
    """By case: the weights, the loss and the validation ranks; and whether the state and the scores are sharded."""
    results, slices = {}, {}
    for case, (model, changes) in CASES.items():
        trainer = trainer_of(model, GRAPH, **UNDER_SGD | changes)
        trainer.prepare()
        state, figures = trainer.train_epoch(trainer.init(), 1, ignore_progress)
        if model == "telm":
            state, figures = trainer.train_epoch(state, 2, ignore_progress)
        predictor = trainer.predictor(state.params)
        scorer, validator = predictor.score, predictor.evaluator(trainer.task.protocol("valid"))
        tables = state.params["critic"]["params"]
        weights = {name: np.asarray(table) for name, table in tables.items()}
        results[case] = weights, np.float32(figures["loss"]), validator(scorer).entity_ranks()
        scores = scorer(validator.batches["object"][0].queries)
        slices[case] = hasattr(tables["entity"], "padded"), hasattr(scores, "padded")
    return results, slices


def test_four_devices_agree_with_one(tmp_path):
    command = [sys.executable, "-m", __name__, tmp_path / "results"]
    with subprocess.Popen(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}) as process:
        on_one, _ = after_an_epoch()
    assert process.returncode == 0
    on_four, is_sharded = pickle.loads((tmp_path / "results").read_bytes())
    chex.assert_trees_all_close(on_four, on_one, atol=1e-4)
    assert is_sharded == {
        "a fresh optimizer": (True, True),
        "chunks of all entities": (True, True),
        "shared negatives": (False, True),
    }


if __name__ == "__main__":
    assert jax.device_count() == 4
    scoring._CHUNK_VALUES_ON_CPU = 200  # Three chunks for a device's four rows.
    Path(sys.argv[1]).write_bytes(pickle.dumps(after_an_epoch()))
