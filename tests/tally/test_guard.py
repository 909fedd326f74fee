from dataclasses import replace

import numpy as np
import pytest

import tkg_jax
from tests.helpers import frame_of, graph_of, random_facts, trainer_of, write_folder
from tkg_jax import TkgError, TkgWarning
from tkg_jax.data import Calendar
from tkg_jax.tally import trainer
from tkg_jax.tally.guard import overlapping_source, pretraining_sources, source_of

SEEN = graph_of(np.unique(random_facts(0, 3000, entities=60, times=30), axis=0), 60, valid_from=24, test_from=27)
"""Its training split is 1 to 24 January 2020."""
OTHER_EVENTS = graph_of(random_facts(1, 3000, entities=60, times=30), 60, valid_from=24, test_from=27)
SOURCES = {"seen": source_of(SEEN)}


def at_random(graph, **changes):
    return replace(tkg_jax.load(graph, split="random"), **changes)


def with_facts(graph, change):
    return replace(graph, **{split: change(graph.split(split)) for split in ("train", "valid", "test")})


LEAKING = {
    "split at random": at_random(SEEN),
    "split earlier": tkg_jax.load(SEEN, valid_from="2020-01-24", test_from="2020-01-27"),
    "without dates": at_random(SEEN, calendar=Calendar()),
    "in hours, from another origin": with_facts(
        at_random(SEEN, calendar=Calendar()), lambda facts: facts * [1, 1, 1, 24] + [0, 0, 0, 1000]
    ),
    "with other relations": at_random(SEEN, relations=("a", "b", "c")),
    "in capitals": at_random(SEEN, entities=[name.upper() for name in SEEN.entities]),
    "a part, without dates": with_facts(at_random(SEEN, calendar=Calendar()), lambda facts: facts[facts[:, 0] < 9]),
    "a few rows, by week": tkg_jax.load(frame_of(SEEN)[::100], period="week"),
}
SAFE = {
    "its own splits": SEEN,
    "its own splits, without dates": replace(SEEN, calendar=Calendar()),
    "another year": at_random(OTHER_EVENTS, calendar=Calendar("2019-01-01", "day")),
    "other events, without dates": at_random(OTHER_EVENTS, calendar=Calendar()),
    "other names": at_random(SEEN, entities=[f"x{number}" for number in range(60)]),
    "so dense that it has any fact of its pairs": at_random(
        graph_of(random_facts(2, 40_000, entities=20, times=30), 20), calendar=Calendar()
    ),
}


@pytest.mark.parametrize("case", [*LEAKING, *SAFE])
def test_a_graph_overlaps_by_its_names_and_times(case):
    assert overlapping_source((LEAKING | SAFE)[case], SOURCES) == ("seen" if case in LEAKING else None)


def test_a_copy_in_any_folder_starts_from_random_weights_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "pretraining_sources", lambda forecasts: SOURCES)
    folder, options = write_folder(tmp_path / "copy", SEEN), dict(epochs=0, progress=False)
    with pytest.warns(TkgWarning, match="events of seen from the period that copy holds out"):
        assert not tkg_jax.train(folder, out=tmp_path / "a", reading={"split": "random"}, **options).settings.pretrained
    assert trainer_of("tally", tkg_jax.load(folder)).settings.pretrained
    elsewhere = tkg_jax.train(SAFE["other names"], out=tmp_path / "b", **options)
    with pytest.raises(TkgError, match="descend from the pretrained ones"):
        tkg_jax.evaluate(elsewhere, data=LEAKING["split at random"])


@pytest.mark.parametrize("model", ["tally", "tally-completion"])
@pytest.mark.parametrize(
    ("first_day", "pretrained"), [("2018-08-20", False), ("2018-08-21", True), ("2014-03-01", True)]
)
def test_the_shipped_weights_know_icews_up_to_28_august_2018(model, first_day, pretrained):
    entities = "China", "India", "Japan", "Russia", "Iran", "Israel", "Turkey", "South_Korea", "United_States"
    graph = replace(graph_of(random_facts(0)), entities=entities, relations=("Consult", "Make_statement", "Accuse"))
    assert trainer_of(model, replace(graph, calendar=Calendar(first_day, "day"))).settings.pretrained == pretrained


def test_a_title_counts_only_for_the_sets_of_tgb_which_have_no_names():
    titles = [("tally", "tkgl-icews"), ("tally-completion", "tkgl-polecat"), ("tally-completion", "icews18")]
    assert [trainer_of(model, replace(SEEN, name=name)).settings.pretrained for model, name in titles] == [0, 0, 1]


@pytest.mark.parametrize("task", ["forecasting", "completion", "streams"])
def test_each_source_of_the_pretraining_has_its_record(task):
    from tally_pretraining import SHARES

    assert {name.removesuffix("-short") for name in SHARES[task]} <= pretraining_sources(task != "completion").keys()


@pytest.mark.parametrize(
    ("name", "rows", "tgb", "source"),
    [
        ("CanParl", 0, True, "canparl"),
        ("tgbl-enron", 0, True, "enron"),
        ("ml_enron.csv", 0, False, "enron"),
        ("renamed", 125_235, True, "enron"),
        ("enron", 0, False, None),
        ("USLegis", 0, True, None),
    ],
)
def test_the_edge_lists_of_enron_and_canparl_are_known_by_their_title_or_their_rows(name, rows, tgb, source):
    graph = replace(SEEN, name=name, reading={"tgb": tgb})
    graph = replace(graph, observed=np.resize(graph.test, (max(rows - len(graph.facts), 0), 4)))
    assert trainer.TallyTrainer.overlap_with_pretraining(graph) == source
