"""On noise, no split that the library makes lets a model do better than chance."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import tkg_jax
from tests.helpers import write_folder
from tkg_jax.data.growth import with_observed_in_splits

pytestmark = pytest.mark.filterwarnings("ignore::tkg_jax.TkgWarning")


def noise(rng, entities, events=300, intervals=False):
    """Independent events. Some are listed again: reversed, under another relation, or over a shifted interval."""
    frame = pd.DataFrame({end: rng.integers(entities, size=events) for end in ("subject", "object")})
    frame = frame.assign(relation="meets", start=rng.integers(40, size=events))
    again = frame[rng.random(events) < rng.uniform(0.3, 1)]
    reverse = again.assign(subject=again["object"], object=again["subject"], relation=rng.choice(["meets", "met by"]))
    frame = pd.concat([frame, reverse, again[::3].assign(relation="greets")], ignore_index=True)
    if not intervals:
        return frame.rename(columns={"start": "time"})
    return frame.assign(end=frame["start"] + rng.integers(6, size=len(frame)))


def meetings(facts):
    return {(frozenset((subject, object_)), time) for subject, _, object_, time in facts.tolist()}


def assert_no_twins_apart(graph):
    splits = [meetings(facts) for facts in (graph.train, graph.valid, graph.test)]
    assert sum(map(len, splits)) == len(set.union(*splits))


@pytest.mark.parametrize("split", ["random", "time"])
@pytest.mark.parametrize("seed", range(20))
def test_facts_between_two_entities_at_one_time_stay_together(seed, split):
    rng = np.random.default_rng(seed)
    frame = noise(rng, entities=rng.integers(12, 60), intervals=seed % 2)
    options = dict(mirror=seed % 3 == 0, period=str(1 + seed % 5 // 4))
    whole = tkg_jax.load(frame, **options)
    for graph in tkg_jax.load(frame, split=split, **options), tkg_jax.load(whole, split=split):
        assert_no_twins_apart(graph)
        assert sorted(graph.facts.tolist()) == sorted(whole.facts.tolist())
        assert 0.7 < len(graph.train) / len(graph.facts) < 0.9


def test_an_interval_stays_whole_when_its_graph_is_split_anew():
    frame = pd.DataFrame({"subject": range(30), "relation": "r", "object": "o", "start": 2000, "end": 2010})
    graph = tkg_jax.load(tkg_jax.load(frame), split="random")
    assert [len(set(facts[:, 0])) for facts in (graph.train, graph.valid, graph.test)] == [24, 3, 3]


def test_an_observed_fact_joins_the_split_of_its_twin():
    graph = tkg_jax.load(noise(np.random.default_rng(0), 30), split="random")
    news = np.vstack([graph.test[:5, [2, 1, 0, 3]], graph.valid[:3, [2, 1, 0, 3]], [[0, 0, 1, 40]]])
    grown = with_observed_in_splits(replace(graph, observed=news))
    assert [len(grown.split(name)) - len(graph.split(name)) for name in ("train", "valid", "test")] == [1, 3, 5]
    assert_no_twins_apart(grown)


def test_a_validation_split_that_a_folder_lacks_takes_its_twins_along(tmp_path):
    graph = tkg_jax.load(noise(np.random.default_rng(0), 30).astype({"subject": str}), split="random")
    (write_folder(tmp_path, graph) / "valid.txt").unlink()
    assert_no_twins_apart(tkg_jax.load(tmp_path))


def test_a_trained_model_stays_at_chance_on_noise(tmp_path):
    frame = noise(np.random.default_rng(0), entities=200, events=1000)
    run = tkg_jax.train(frame, "tally-completion", out=tmp_path, progress=False, epochs=1)
    assert tkg_jax.evaluate(run).metrics["mrr"] < 0.06  # Chance is 0.03.
