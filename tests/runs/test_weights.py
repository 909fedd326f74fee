import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest

import tkg_jax
from tests.helpers import SMALL_CYGNET, Killed, frame_of, graph_of, kill_at, random_facts, trainer_of, weights_of
from tkg_jax import TkgError, TkgWarning
from tkg_jax.data import Calendar
from tkg_jax.data.features import FeatureTable
from tkg_jax.evaluation import Queries
from tkg_jax.runs import remapping
from tkg_jax.runs.checkpoints import named
from tkg_jax.runs.weights import as_params, carry_over, own_weights, start_from, with_features_of

OLD = graph_of(random_facts(0))


def renumbered(graph, seed=0):
    """The same named facts under other ids."""
    rng = np.random.default_rng(seed)
    entity, relation = rng.permutation(len(graph.entities)), np.roll(np.arange(len(graph.relations)), 1)
    splits = {
        split: np.column_stack([entity[s], relation[r], entity[o], t])
        for split in ("train", "valid", "test")
        for s, r, o, t in [graph.split(split).T]
    }
    names = np.array(graph.entities)[np.argsort(entity)], np.array(graph.relations)[np.argsort(relation)]
    return replace(graph, entities=names[0], relations=names[1], **splits), entity, relation


def later(graph, origin="2024-02-01"):
    return replace(graph, calendar=Calendar(origin, "day"), name="later")


def scores_of(trainer, params, subject, relation, time):
    return np.asarray(trainer.predictor(params).score(Queries("subject", subject, relation, time, time)))


@pytest.mark.parametrize("model", ["cygnet", "tcomplex", "de-simple"])
def test_a_model_scores_alike_under_other_ids_and_another_origin(model):
    """The width equals the number of entities, so shapes alone would not tell which axis to reorder."""
    old = trainer_of(model, later(OLD, "2020-01-01"), dim=9)
    graph, entity, relation = renumbered(OLD)
    shift = np.array([0, 0, 0, 3])
    graph = replace(graph, **{name: graph.split(name) + shift for name in ("train", "valid", "test")})
    new = trainer_of(model, later(graph, "2019-12-29"), dim=9)
    params = weights_of(old)
    carried = carry_over(own_weights(params, old), new)
    arrays, taken = carried.arrays, carried.taken
    subjects, relations = np.arange(9), np.arange(9) % 3
    found = scores_of(new, as_params(arrays, params), entity[subjects], relation[relations], 5 + shift[3])
    np.testing.assert_allclose(found[:, entity], scores_of(old, params, subjects, relations, 5), rtol=1e-3, atol=1e-3)
    assert taken == {"entities": (9, 9), "relations": (3, 3)} | ({"times": (12, 15)} if model == "tcomplex" else {})


def test_an_array_with_two_axes_of_relations_and_their_inverses_is_reordered_along_both():
    old, (graph, _, relation) = trainer_of("echo", OLD, dim=8), renumbered(OLD)
    weights = own_weights(weights_of(old), old)
    arrays, _ = carry_over(weights, trainer_of("echo", graph, dim=8))
    (name,), ids = [name for name in arrays if ".rule." in name], np.concatenate([relation, relation + 3])
    np.testing.assert_array_equal(arrays[name][np.ix_(ids, ids)], weights.arrays[name])


def test_new_names_and_new_arrays_start_afresh():
    old = trainer_of("distmult", OLD, dim=4)
    params = weights_of(old)
    graph = replace(later(OLD), entities=("new", *OLD.entities[:8]), relations=("r2", "new", "r0"))
    new = trainer_of("distmult", graph, dim=4, sampler="wgan", generator_dim=4)
    start, fresh = start_from(own_weights(params, old), new, allow_overlap=False), named(new.init().params)
    for table, rows in ("entity", [None, *range(8)]), ("relation", [2, None, 0]):
        name, given = f"critic.params.{table}", params["critic"]["params"][table]
        expected = [fresh[name][place] if row is None else given[row] for place, row in enumerate(rows)]
        np.testing.assert_array_equal(start.arrays[f"params.{name}"], expected)
    assert start.account["taken"] == {"entities": (8, 9), "relations": (2, 3), "times": (0, 12)}
    assert start.account["fresh"] == sorted(name for name in fresh if name.startswith("generator"))


def test_kinds_keep_equal_names_apart_and_weeks_take_their_first_day():
    old = replace(OLD, entities=("a", "a", *OLD.entities[2:]), kinds=("user", *["item"] * 8))
    new = replace(old, kinds=("item", "user", *["item"] * 7), calendar=Calendar("2019-12-27", "day", 7))
    found = remapping.match(old, remapping.counts_of(old), new)
    assert found["entities"].ids[:3].tolist() == [1, 0, 2] and found["times"].ids[:4].tolist() == [-1, 2, 9, -1]


@pytest.fixture(scope="module")
def warm(graph, cygnet_run, tmp_path_factory):
    other = later(renumbered(graph)[0])
    return tkg_jax.train(other, init=cygnet_run, out=tmp_path_factory.mktemp("warm"), epochs=1, progress=False)


def test_a_run_starts_from_the_weights_that_evaluate_scores(warm, cygnet_run):
    assert (warm.model, warm.settings.dim) == ("cygnet", 8) and [entry["epoch"] for entry in warm.log] == [0, 1]
    scored = tkg_jax.evaluate(cygnet_run, data=warm.graph, split="valid")
    assert scored.metrics == pytest.approx(warm.log[0]["valid"]) and scored.metrics["mrr"] > 0.4
    assert tkg_jax.open_run(warm.path).log == warm.log


def test_other_data_with_the_same_facts_gets_the_runs_own_score(graph, cygnet_run):
    own = tkg_jax.evaluate(cygnet_run).metrics
    assert tkg_jax.evaluate(cygnet_run, data=renumbered(graph)[0]).metrics == pytest.approx(own)
    strangers = replace(later(graph), entities=("new", *graph.entities[1:]))
    with pytest.warns(TkgWarning, match="has rows for 59 of 60 entities, 4 of 4 relations"):
        tkg_jax.evaluate(cygnet_run, data=strangers)


def test_the_commands_refuse_a_leak_and_say_what_they_took(graph, runs, command, tmp_path):
    source, out = runs("recurrency").path, tmp_path / "run"
    frame_of(graph).to_csv(table := tmp_path / "events.csv", index=False)
    earlier = "--valid-from", "2024-01-10", "--test-from", "2024-01-15"
    for arguments in ["train", table, "--init", source, "--out", out], ["evaluate", source, "--data", table]:
        status, _, said = command(*arguments, *earlier)
        assert status == 2 and "up to 2024-01-18" in said and "--allow-overlap" in said and not out.exists()
    assert "may be too high" in command(*arguments, *earlier, "--allow-overlap")[2]
    train = "train", table, "--init", source, "--out", out, *earlier, "--allow-overlap", "--resume"
    assert "with rows for 4 of 4 relations." in command(*train)[2] and command(*train)[0] == 0
    status, printed, said = command("evaluate", out, "--json")
    assert status == 0 and "may be too high" in said and json.loads(printed)["mrr"] > 0.4
    assert "did not start from these" in command("train", "--out", source, "--resume", "--init", out)[2]
    assert "are those of recurrency, not of echo" in command(*train[:4], "--out", tmp_path / "x", "--model", "echo")[2]


def test_a_chain_remembers_what_its_first_run_saw(graph, warm, cygnet_run, tmp_path):
    options = dict(epochs=1, progress=False)
    early = tkg_jax.train(later(graph, "2023-01-01"), init=warm, allow_overlap=True, out=tmp_path / "a", **options)
    between = later(renumbered(graph, 1)[0], "2023-06-01")
    with pytest.raises(TkgError, match="up to 2024-02-17, and the validation split of later begins at 2023-06-16"):
        tkg_jax.train(between, init=early, out=tmp_path / "b")


def test_finish_keeps_the_starting_weights_and_has_seen_the_test_split(warm, tmp_path):
    final = tkg_jax.finish(warm, out=tmp_path / "final", progress=False)
    np.testing.assert_equal(final.folder.read_start().arrays, warm.folder.read_start().arrays)
    with pytest.raises(TkgError, match="up to 2024-02-20, and the test split"):
        tkg_jax.evaluate(final, data=warm.graph)
    assert tkg_jax.evaluate(final, data=later(warm.graph, "2024-02-10")).metrics["mrr"] > 0.4


def test_a_killed_run_starts_from_its_own_copy_or_asks_again(warm, cygnet_run, tmp_path, monkeypatch):
    source = shutil.copytree(cygnet_run.path, tmp_path / "source")
    for moment in 2, 4:  # Before the starting weights are saved, and before epoch 0 is.
        with monkeypatch.context() as patch, pytest.raises(Killed):
            kill_at(patch, moment)
            tkg_jax.train(warm.graph, init=source, out=tmp_path / str(moment), epochs=1, progress=False)
    shutil.rmtree(source)
    with pytest.raises(TkgError, match="Give --init again"):
        tkg_jax.train(warm.graph, out=tmp_path / "2", resume=True)
    resumed = tkg_jax.train(None, out=tmp_path / "4", resume=True, progress=False)
    assert resumed.log[1]["loss"] == warm.log[1]["loss"]


def test_tally_carries_its_scorer_over_and_remembers_its_pretraining(graph, tmp_path):
    params = weights_of(trainer_of("tally", graph))
    run = tkg_jax.save_run(params, graph, "tally", out=tmp_path / "own", progress=False)
    other = replace(later(graph), entities=[name.upper() for name in graph.entities])
    started = tkg_jax.train(other, init=run, out=tmp_path / "next", epochs=0, progress=False)
    np.testing.assert_equal(jax.device_get(started.params), params)
    with pytest.raises(TkgError, match="descend from the pretrained ones"):
        tkg_jax.evaluate(started, data=replace(later(graph, "2025-01-01"), name="tkgl-icews"))


def test_one_network_for_both_sides_becomes_a_run(graph, cygnet_run, tmp_path):
    sides = jax.device_get(cygnet_run.params)
    relations = np.vstack([sides[side]["params"]["relation"] for side in ("object", "subject")])
    network = {"params": sides["object"]["params"] | {"relation": relations}}
    run = tkg_jax.save_run(network, graph, "cygnet", out=tmp_path / "run", progress=False, **SMALL_CYGNET)
    subject = {"params": network["params"] | {"relation": sides["subject"]["params"]["relation"]}}
    np.testing.assert_equal(jax.device_get(run.params), {"object": sides["object"], "subject": subject})
    assert run.best_epoch == 0 and len(tkg_jax.train(None, out=run.path, resume=True, progress=False).log) == 4


def test_weights_that_do_not_fit_are_named(graph, cygnet_run, tmp_path):
    with pytest.raises(TkgError, match=r"should have shape \[\d+, 16\], and has \[\d+, 8\]. They were made with dim=8"):
        tkg_jax.train(later(graph), init=cygnet_run, out=tmp_path / "run", dim=16)
    tables = weights_of(trainer_of("distmult", OLD, dim=4))["critic"]["params"]
    for given, cause in [
        ({"entity": tables["entity"]}, r"lack critic.params.relation, of shape \[3, 4\]. They have params.entity"),
        (tables | {"entity": tables["entity"][1:]}, r"entity should have shape \[9, 4\], and has \[8, 4\]"),
        (tables | {"bias": np.zeros(2)}, "no place for params.bias"),
        (tables | {"entity": tables["entity"] * np.nan}, "not finite, in params.entity"),
    ]:
        with pytest.raises(TkgError, match=cause):
            tkg_jax.save_run({"params": given}, OLD, "distmult", out=tmp_path / "run", dim=4)
    assert not (tmp_path / "run").exists()


def test_features_carry_over_and_others_are_named():
    table = FeatureTable(OLD.entities, np.eye(9))
    trainer = trainer_of("distmult", replace(OLD, entity_features=table), dim=4)
    weights = own_weights(weights_of(trainer), trainer)
    assert with_features_of(weights, OLD).entity_features == table
    with pytest.raises(TkgError, match="have width 2, and the weights of your own loop expect 9"):
        with_features_of(weights, replace(OLD, entity_features=FeatureTable(["e0"], np.ones((1, 2)))))
    with pytest.warns(TkgWarning, match="learned on, for 1 name"):
        with_features_of(weights, replace(OLD, entity_features=FeatureTable(["e0", "e2", "x"], np.eye(3, 9))))
