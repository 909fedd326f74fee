import json
from dataclasses import replace
from functools import cached_property

import flax.linen as nn
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import tkg_jax
from tests.helpers import frame_of, graph_of, trainer_of
from tests.tally.test_trainer import GRAPH, SMALL
from tkg_jax import TkgError
from tkg_jax._util.plugins import REGISTERED
from tkg_jax.data import FeatureTable, with_inverses
from tkg_jax.evaluation import Queries
from tkg_jax.models import TallyColumns, TallyScorer, register_columns, register_scorer
from tkg_jax.steps import tally_batches, tally_evidence, tally_step
from tkg_jax.tally import columns as col
from tkg_jax.tally.added import ADDED_COLUMNS
from tkg_jax.tally.network import SCORERS
from tkg_jax.tally.pretrained import load_shipped
from tkg_jax.tally.trainer import counter_of
from tkg_jax.testing import check_columns

pytestmark = pytest.mark.usefixtures("own_registry")
QUERIES = Queries("subject", *GRAPH.test[:8].T[[2, 1]], 28, 28)

PLUGIN = """
from flax import nnx
from tkg_jax.models import TallyColumns, register_columns, register_scorer

class LatestPartner(TallyColumns):
    names = ("is latest partner",)

    def compute(self, queries, candidates):
        return candidates[..., None] == queries.nearest_facts(queries.subject, 1)[:, None, :, 2]

class LastColumn(nnx.Module):
    def __init__(self, rngs):
        self.layer = nnx.Linear(1, 1, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, evidence):
        logits = self.layer(evidence[..., -1:])[..., 0]
        return logits[:, 1:], logits[:, 0]

register_columns("latest", LatestPartner)
register_scorer("last-column", nnx.bridge.to_linen(LastColumn))
"""


def columns_of(compute, names=("mine",)):
    return type("Mine", (TallyColumns,), {"names": names, "compute": compute})


def test_the_evidence_is_what_a_run_scores_and_its_columns_have_names():
    trainer = trainer_of("tally", GRAPH, without="hops")
    values, candidates, columns = tally_evidence(GRAPH, QUERIES, **vars(trainer.settings))
    assert len(set(columns)) == len(columns) == values.shape[-1]
    for subject, ids, rows in zip(QUERIES.subject, candidates, values[:, 1:], strict=True):
        facts = with_inverses(GRAPH.facts, 3)
        met = facts[(facts[:, 0] == subject) & (facts[:, 3] < 28)]
        expected = [np.exp(-(27 - met[met[:, 2] == id_, 3]) / 8).sum() for id_ in ids]
        np.testing.assert_allclose(rows[:, columns.index("met: scale 8")], expected, rtol=1e-4)
    listed = tally_step(load_shipped("forecasting"), values).log_probabilities
    scores = np.asarray(trainer.predictor(load_shipped("forecasting")).score(QUERIES))
    assert np.array_equal(candidates[np.arange(8), listed.argmax(axis=1)], scores.argmax(axis=1))


@pytest.mark.parametrize("completes", [False, True])
def test_the_nearest_facts_are_those_of_plain_numpy(completes):
    facts = np.array([[0, time % 3, 1 + time % 4, time] for time in range(12)])
    counter = counter_of(graph_of(facts), completes)
    queries = counter.queries(np.array([0, 0, 0, 0]), np.zeros(4, int), 6, 5)
    queries["hidden"][1], queries["muted"][2], queries["unmet"][3] = counter.facts[:, 3].tolist().index(4), 1, 1
    found = counter.look_up(queries, np.tile([0, 1, -1], (4, 1)), 4)
    times = (
        [[5, 4, 6, 7], [5, 3, 6, 7], [5, 6], [5, 6, 7]]
        if completes
        else [[4, 3, 2, 1], [3, 2, 1, 0], [3, 2], [3, 2, 1]]
    )
    for rows, expected in zip(found[:, 0], times, strict=True):
        assert rows.tolist() == facts[expected].tolist() + [[-1] * 4] * (4 - len(expected))
    assert found[:, 1, 0].tolist() == [[1, 4, 0, 4], [1, 3, 0, 0], [1, 3, 0, 0], [-1] * 4] and (found[:, 2] == -1).all()
    with pytest.raises(TkgError, match="ids from -1 to 8"):
        counter.look_up(queries, np.full(4, 9), 4)


def test_a_plugins_run_trains_explains_tunes_and_names_what_it_lacks(tmp_path, command):
    (tmp_path / "mine.py").write_text(PLUGIN)
    frame_of(GRAPH).to_csv(data := tmp_path / "events.csv", index=False)
    plugin, run = ("--plugin", tmp_path / "mine.py"), tmp_path / "run"
    changes = dict(columns="latest", scorer="last-column", batch_size=16, steps_per_epoch=6, epochs=1)
    options = [f"--set={name}={value}" for name, value in changes.items()]
    assert command(*plugin, "train", data, "--out", run, "--set=learning_rate=0.5", *options)[0] == 0
    assert tkg_jax.evaluate(run).metrics["mrr"] > 0.2, "only the new column points to who has just asked"

    asker, _, asked, _ = frame_of(GRAPH, GRAPH.test[GRAPH.test[:, 1] == 1]).iloc[-1]
    query = "--subject", asker, "--relation", "answers", "--time", "2020-01-30", "--top", 1
    (answer,) = json.loads(command(*plugin, "predict", run, *query, "--explain", "--json")[1])
    assert answer["entity"] == asked and answer["evidence"][0]["effect"] > 0.5 and answer["copy"] > 0.4
    assert command(*plugin, "tune", data, "--trials", 1, "--out", tmp_path / "search", *options)[0] == 0

    for table, key in (SCORERS, ("scorer", "last-column")), (ADDED_COLUMNS, ("columns", "latest")):
        tkg_jax.load_plugin(tmp_path / "mine.py")
        del table[key[1]], REGISTERED[key]
        status, _, error = command("evaluate", run)
        assert status == 2 and f"needs the {key[0]} {key[1]!r}" in error and "--plugin mine.py" in error


def test_feature_tables_become_columns():
    rng = np.random.default_rng(0)
    wide, narrow = rng.normal(size=(150, 40)), rng.normal(size=(3, 2))
    wide[QUERIES.subject[0]] = 0
    tables = FeatureTable(GRAPH.entities, wide), FeatureTable(GRAPH.relations, narrow, ("tone", "size"))
    graph = replace(GRAPH, entity_features=tables[0], relation_features=tables[1])
    values, candidates, columns = tally_evidence(graph, QUERIES, candidates=150)
    folded = wide[:, :32] + np.pad(wide[:, 32:], [(0, 0), (0, 24)])
    for subject, relation, ids, rows in zip(*QUERIES[1:3], candidates, values[:, 1:, col.COLUMNS :], strict=True):
        for id_, row in zip(ids[ids >= 0], rows, strict=False):
            cosine = wide[id_] @ wide[subject] / max(np.linalg.norm(wide[id_]) * np.linalg.norm(wide[subject]), 1e-9)
            np.testing.assert_allclose(row, [*folded[id_], *folded[subject], cosine, *narrow[relation], 1], atol=1e-5)
        assert ids[-1] == -1 and not rows[ids < 0].any()
    assert columns[-4:] == ("cosine of features", "relation: tone", "relation: size", "is inverse")
    assert next(tally_batches(graph, batch_size=2, columns="none"))[0].shape[-1] == col.COLUMNS


def test_a_run_with_features_starts_from_the_pretrained_scores_and_learns_from_them(tmp_path):
    """Each subject is new, and only its features tell which of 8 objects it chooses."""
    subjects = np.arange(8, 608)
    plain = graph_of(np.column_stack([subjects, 0 * subjects, subjects % 8, subjects % 29]), 608, 1, 24, 27)
    graph = tkg_jax.load(plain, entity_features=pd.DataFrame(np.eye(8)[np.arange(608) % 8], plain.entities))
    run = tkg_jax.train(graph, out=tmp_path, **SMALL | dict(steps_per_epoch=40, learning_rate=0.03, epochs=1))
    without = trainer_of("tally", plain).validate(load_shipped("forecasting"))
    assert run.log[0]["valid"]["mrr"] == pytest.approx(without.metrics["mrr"], rel=1e-3)
    assert tkg_jax.evaluate(tmp_path).by_side["object"]["mrr"] > 0.9 > 0.5 > without.by_side["object"]["mrr"]


class Extended(TallyScorer):
    def __call__(self, evidence):
        return super().__call__(evidence)


def test_a_scorer_starts_from_the_pretrained_weights_if_it_has_their_layers():
    register_scorer("extended", Extended())
    register_scorer("narrow", TallyScorer(width=8))
    assert [trainer_of("tally", GRAPH, scorer=name).settings.pretrained for name in ("extended", "narrow")] == [
        True,
        False,
    ]
    with pytest.raises(TkgError, match="'narrow' lacks the layers of the pretrained"):
        trainer_of("tally", GRAPH, scorer="narrow", pretrained=True)


class WithoutCall(nn.Module):
    pass


class WithoutTail(nn.Module):
    @nn.compact
    def __call__(self, evidence):
        return nn.Dense(1)(evidence)[..., 0]


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, evidence):
        logits = nn.BatchNorm(use_running_average=False)(evidence)[..., 0]
        return logits[:, 1:], logits[:, 0]


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (TallyColumns, r"TallyColumns lacks compute\(queries, candidates\)"),
        (columns_of(lambda _, queries, ids: ids), r"Mine.compute must .* \[16, 64, 1\], not int32 of shape \[16, 64\]"),
        (columns_of(lambda _, queries, ids: ids[..., None] * np.nan), "Mine.compute gives nan for 'mine'"),
        (columns_of(lambda _, queries, ids: ids[..., None], "mine"), "Mine.names must be a tuple"),
        (WithoutCall(), r"WithoutCall lacks __call__\(evidence\)"),
        (TallyScorer, "no instance of a Linen module"),
        (nnx.Linear, "to_linen"),
        (WithoutTail(), r"WithoutTail must return .* \[2, 64\] and \[2\], not \[2, 65\]"),
        (Normalised(), r"Normalised must have .* not \['batch_stats', 'params'\]"),
    ],
)
def test_a_faulty_part_is_named_before_anything_is_written(part, cause, tmp_path):
    is_columns = isinstance(part, type) and issubclass(part, TallyColumns)
    with pytest.raises(TkgError, match=cause):
        (register_columns if is_columns else register_scorer)("mine", part)
        tkg_jax.train(GRAPH, out=tmp_path / "run", **SMALL, **{"columns" if is_columns else "scorer": "mine"})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(columns="entity-features"), "--entity-features"),
        (dict(columns="entity-feature"), "entity-features"),
        (dict(columns=TallyColumns), "register_columns"),
        (dict(scorer=TallyScorer()), "register_scorer"),
    ],
)
def test_a_setting_that_cannot_work_names_the_remedy(changes, cause):
    with pytest.raises(TkgError, match=cause):
        trainer_of("tally", GRAPH, **changes)


def meetings_among(facts_of, is_read):
    """Return columns that count the facts between the subject and each candidate, without `nearest_facts`."""

    class Met(TallyColumns):
        names = ("met",)

        @cached_property
        def directed(self):
            return with_inverses(facts_of(self), len(self.graph.relations))

        def compute(self, queries, candidates):
            facts = self.directed
            is_own = np.tile((facts_of(self) == queries.left_out[:, None]).all(axis=-1), 2)
            counts = (facts[:, 0] == queries.subject[:, None]) & is_read(facts[:, 3], queries, is_own)
            return (counts[:, None] & (facts[:, 2] == candidates[..., None])).sum(axis=-1, keepdims=True)

    return Met


@pytest.mark.parametrize(
    ("model", "source", "is_read", "fault"),
    [
        (None, "facts", lambda time, queries, _: time < queries.cutoff[:, None], None),
        ("tally-completion", "facts", lambda time, queries, is_own: ~is_own, None),
        (None, "facts", lambda time, queries, is_own: ~is_own, "reads the future"),
        (None, "facts", lambda time, queries, _: time <= queries.cutoff[:, None], "reads the future"),
        (None, "facts", lambda time, queries, _: time < queries.time[:, None], "reads the future"),
        (None, "train", lambda time, queries, _: True, "reads the future"),
        (None, "all", lambda time, queries, _: time < queries.cutoff[:, None], "reads held-out facts"),
        ("tally-completion", "facts", lambda time, queries, _: True, "reads its own fact"),
    ],
)
def test_the_check_finds_each_leak_and_no_other(model, source, is_read, fault):
    def facts_of(self):
        return {"facts": self.facts, "train": self.graph.train, "all": self.graph.facts}[source]

    register_columns("met", meetings_among(facts_of, is_read))
    if fault is None:
        return check_columns("met", model=model)
    with pytest.raises(AssertionError, match=f"'met' {fault}"):
        check_columns("met", model=model)
