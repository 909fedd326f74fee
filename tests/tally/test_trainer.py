import json
import pickle
import shutil
from dataclasses import fields, replace

import chex
import numpy as np
import pandas as pd
import pytest

import tkg_jax
from tests.helpers import frame_of, graph_of, random_facts, trainer_of
from tkg_jax import TkgError, TkgWarning
from tkg_jax._util.settings import Settings
from tkg_jax.data import with_inverses
from tkg_jax.data.occurrences import Occurrences
from tkg_jax.evaluation import Evaluator, Protocol, Queries
from tkg_jax.tally.pretrained import load_shipped
from tkg_jax.tally.settings import TallySettings

SMALL = dict(batch_size=16, steps_per_epoch=6, progress=False)
ENTITIES = 150


def replies(seed=0):
    """Whoever is asked answers on the next day. Other facts are noise, of relation 2."""
    asks = random_facts(seed, 500, ENTITIES - 1, 1, 29)
    noise = random_facts(seed + 1, 500, ENTITIES - 1, 1, 30) + np.array([0, 2, 0, 0])
    facts = np.unique(np.vstack([asks, asks[:, [2, 1, 0, 3]] + [0, 1, 0, 1], noise]), axis=0)
    graph = graph_of(facts[facts[:, 0] != facts[:, 2]], ENTITIES, valid_from=24, test_from=27)
    return replace(graph, relations=("asks", "answers", "passes"))


GRAPH = replies()
ANSWERED = GRAPH.test[GRAPH.test[:, 1] == 1][0]


@pytest.fixture(scope="module")
def forecaster(tmp_path_factory):
    return tkg_jax.train(GRAPH, "tally", out=tmp_path_factory.mktemp("tally"), **SMALL)


@pytest.fixture(scope="module")
def completer(tmp_path_factory):
    return tkg_jax.train(frame_of(GRAPH), "tally-completion", out=tmp_path_factory.mktemp("completion"), **SMALL)


def query_of(graph, fact):
    return dict(subject=graph.entities[fact[0]], relation=graph.relations[fact[1]], time=graph.calendar.label(fact[3]))


def test_it_finds_the_rule_and_not_the_noise(forecaster, completer):
    for run in forecaster, completer:
        ranks = tkg_jax.evaluate(run).to_frame()
        mrr = (1 / ranks["rank"]).groupby(np.array(run.graph.relations)[ranks["relation"]]).mean()
        assert mrr["answers"] > 0.6 > 0.1 > mrr["passes"]


def test_every_entity_has_a_probability_and_ranks_are_those_of_the_matrix(forecaster):
    subject, relation, _, time = GRAPH.test.T
    probabilities = np.exp(forecaster.score(Queries("object", subject, relation, time, time)))
    assert probabilities.shape == (len(time), ENTITIES) and probabilities.min() > 0
    np.testing.assert_allclose(probabilities[:, :-1].sum(axis=1), 1, rtol=1e-5)  # The last entity has had no fact.
    for history in "single-step", "multi-step":
        dense = Evaluator(GRAPH, Protocol(history=history))(
            lambda queries: np.asarray(forecaster.predictor.score(queries))
        )
        assert tkg_jax.evaluate(forecaster, history=history).to_dict() == dense.to_dict()


def test_later_counts_change_no_earlier_forecast(forecaster):
    occurrences = Occurrences(np.pad(GRAPH.test, [(0, 0), (0, 1)]), np.full(len(GRAPH.test), 9)).merged(np.add)
    later = replace(GRAPH, occurrences=occurrences)

    def scores(graph, time, **changes):
        scorer = trainer_of("tally", graph, **changes).predictor(forecaster.params).score
        return np.asarray(scorer(Queries("object", *GRAPH.test.T[:2], time, time)))

    assert np.array_equal(scores(GRAPH, 27), scores(later, 27))
    assert np.array_equal(scores(GRAPH, 29), scores(later, 29, without="counts"))
    assert not np.allclose(scores(GRAPH, 29), scores(later, 29), atol=0.1)


@pytest.mark.parametrize("seed", range(4))
def test_later_rows_of_a_table_change_no_earlier_score_however_their_names_sort(seed):
    rng, table = np.random.default_rng(seed), frame_of(GRAPH)
    names, relations = ["Aaa", "e1 (e2)", "e70a", "zz (e2)", "e3", "e44"], ["Aaa", "b", "asks"]
    columns = [rng.choice(texts, 1 + 3 * seed) for texts in (names[:4], relations, names, ["2020-01-29", "2020-02-09"])]
    longer = pd.concat([table, pd.DataFrame(dict(zip(table, columns, strict=True)))])

    def scores(rows):
        graph = tkg_jax.load(rows.sample(frac=1, random_state=seed), valid_from="2020-01-25", test_from="2020-01-28")
        entity = np.array([graph.entities.index(name) for name in GRAPH.entities[:-1]])
        relation = np.array([graph.relations.index(name) for name in GRAPH.relations])
        queries = Queries("object", entity[GRAPH.test[:, 0]], relation[GRAPH.test[:, 1]], 28, 28)
        return np.asarray(trainer_of("tally", graph).predictor(load_shipped("forecasting")).score(queries))[:, entity]

    np.testing.assert_allclose(scores(longer), scores(table), atol=1e-5)


@pytest.mark.parametrize("model", ["tally", "cygnet"])
def test_an_observed_name_is_no_answer_to_an_earlier_query(model, forecaster, cygnet_run, tmp_path):
    run = tkg_jax.open_run(shutil.copytree((forecaster if model == "tally" else cygnet_run).path, tmp_path / "run"))
    graph = run.graph
    last, tomorrow = (graph.calendar.label(graph.num_times + step) for step in (-1, 0))
    queries = frame_of(graph, graph.test[:6]).assign(time=[last, tomorrow] * 3, object="")
    before = tkg_jax.predict(run, queries, top=999)
    tkg_jax.observe(run, queries[:1].assign(object="Aaa", time=tomorrow))
    pd.testing.assert_frame_equal(tkg_jax.predict(run, queries, top=999), before, check_dtype=False, atol=1e-5)


def test_on_a_small_graph_the_list_takes_all_the_probability():
    graph = graph_of(random_facts(0))
    scores = (
        trainer_of("tally", graph)
        .predictor(load_shipped("forecasting"))
        .score(Queries("subject", *graph.test.T[[2, 1]], 10, 10))
    )
    np.testing.assert_allclose(np.exp(np.asarray(scores)).sum(axis=1), 1, rtol=1e-5)


def test_the_tail_never_overtakes_the_list(forecaster):
    layers = forecaster.params["params"]
    sure_of_the_tail = {"params": layers | {"tail": layers["tail"] | {"bias": layers["tail"]["bias"] + 12}}}
    ranks = (
        Evaluator(GRAPH)(forecaster.trainer.predictor(params).score).entity_ranks()
        for params in (forecaster.params, sure_of_the_tail)
    )
    np.testing.assert_allclose(*ranks, atol=1)


def test_a_hub_lists_all_its_lasting_partners(forecaster):
    hub = np.array([[0, 0, entity, 26] for entity in range(1, 101)])
    scorer = trainer_of("tally", replace(GRAPH, valid=hub)).predictor(forecaster.params).score
    lists = scorer(Queries("object", np.array([1, 0]), np.array([0, 0]), 27, 27))
    assert set(lists.entity[lists.query == 1]) >= set(range(1, 101)) and np.sum(lists.query == 0) == 64


@pytest.mark.parametrize("new", [False, True])
@pytest.mark.parametrize("top", [5, 100])
def test_predictions_from_short_lists_are_those_from_the_matrix(forecaster, top, new, monkeypatch):
    graph = replace(GRAPH, kinds=("a", "a", "b") * (ENTITIES // 3))
    is_kept = lambda facts: (facts[:, 1] != 0) | (facts[:, 2] % 3 != 2)  # noqa: E731
    graph = replace(
        graph, **{name: facts[is_kept(facts)] for name in ("train", "valid", "test") for facts in [graph.split(name)]}
    )
    queries = pd.DataFrame(
        {
            "subject": ["e1", "e2", "e149", ""],
            "relation": ["asks", "passes", "asks", "answers"],
            "object": ["", "", "", "e3"],
        }
    )
    run, answers = tkg_jax.open_run(forecaster.path), []
    run.reload(trainer_of("tally", graph), forecaster.params)
    short = run.predictor.score
    for scorer in short, lambda queries: np.asarray(short(queries)):
        monkeypatch.setattr(run.predictor, "score", scorer)
        answers.append(tkg_jax.predict(run, queries, top=top, new=new))
    pd.testing.assert_frame_equal(*answers, check_dtype=False)


def test_an_effect_is_the_fall_of_the_score_without_the_fact(forecaster):
    query = query_of(GRAPH, ANSWERED)
    answers = tkg_jax.predict(forecaster, **query, explain=True, top=3).set_index("entity")
    answer = answers.loc[GRAPH.entities[ANSWERED[2]]]
    strongest, effects = answer["evidence"][0], [fact["effect"] for fact in answer["evidence"]]
    assert (strongest["subject"], strongest["relation"], strongest["object"]) == (answer.name, "asks", query["subject"])
    assert effects == sorted(effects, reverse=True) and effects[0] > 1
    assert answer["copy"] > 0.6 and (answers.loc[answers["evidence_count"] == 0, "copy"] == 0).all()
    assert answer["rules"][0]["rule"] == "X | answers | Y <- Y | asks | X" and answer["rules"][0]["effect"] > 1

    cause = ANSWERED[[2, 1, 0, 3]] - [0, 1, 0, 1]
    without = replace(
        GRAPH, **{name: GRAPH.split(name)[(GRAPH.split(name) != cause).any(axis=1)] for name in ("valid", "test")}
    )
    asked = Queries("object", ANSWERED[:1], ANSWERED[1:2], int(ANSWERED[3]), int(ANSWERED[3]))
    scores = [
        np.asarray(trainer_of("tally", graph).predictor(forecaster.params).score(asked)) for graph in (GRAPH, without)
    ]
    assert effects[0] == pytest.approx((scores[0] - scores[1])[0, ANSWERED[2]], abs=1e-3)


def test_an_entity_without_history_is_told_so(forecaster, command):
    status, out, _ = command("predict", forecaster.path, "--subject", "e149", "--relation", "asks", "--explain")
    assert status == 0 and "e149 has no history" in out


def test_completion_explains_by_later_facts_too_and_says_when_and_how(completer):
    graph, frame = completer.graph, frame_of(completer.graph, completer.graph.train)
    later = frame[frame["relation"] == "answers"].assign(
        time=lambda rows: (pd.to_datetime(rows["time"]) - pd.Timedelta(days=1)).astype(str)
    )
    asks = frame_of(graph, graph.test).query("relation == 'asks'")
    fact = asks.merge(
        later, left_on=["subject", "object", "time"], right_on=["object", "subject", "time"], suffixes=("", "_")
    ).iloc[0]
    fact = fact[["subject", "relation", "object", "time"]]
    answers = tkg_jax.predict(completer, **fact.drop("object"), explain=True, top=5).set_index("entity")
    assert answers.loc[fact["object"], "evidence"][0]["time"] > fact["time"]
    assert tkg_jax.predict(completer, **fact.drop("relation"), top=1)["relation"][0] == "asks"
    assert fact["time"] in tkg_jax.predict(completer, **fact.drop("time"), top=2, explain=True)["time"].tolist()
    by_side = tkg_jax.evaluate(completer, times=True).by_side
    assert by_side["time"]["mrr"] > 0.35 and "relation" not in by_side


def test_the_rules_are_listed_by_name(forecaster, cygnet_run, command):
    rules = json.loads(command("rules", forecaster.path, "--json", "--top", 1)[1])
    assert [(rule["rule"], rule["when"]) for rule in rules] == [("X | answers | Y <- Y | asks | X", "up to 1 apart")]
    assert (
        rules[0]["confidence"] > 0.8 and "X | answers" not in command("rules", forecaster.path, "--relation", "asks")[1]
    )
    assert "cygnet has no rules" in command("rules", cygnet_run.path)[2]


def test_held_out_facts_change_no_completion_weight_or_score(completer, tmp_path):
    graph = completer.graph
    other = replace(graph, valid=graph.valid[:, [2, 1, 0, 3]], test=graph.test[::2] // [2, 1, 1, 1])
    run = tkg_jax.train(other, "tally-completion", out=tmp_path, **SMALL)
    last = [each.folder.restore(2, "params", run.params) for each in (completer, run)]
    chex.assert_trees_all_equal(*last)
    queries = Queries("object", *graph.test.T[:2], graph.test[:, 3], graph.test[:, 3])
    assert np.array_equal(*(each.trainer.predictor(last[0]).score(queries) for each in (completer, run)))


def test_no_epochs_keep_the_pretrained_weights_and_resuming_gives_the_whole_run(forecaster, tmp_path):
    run = tkg_jax.train(GRAPH, "tally", out=tmp_path, epochs=0, **SMALL)
    assert [entry["epoch"] for entry in run.log] == [0] == [run.best_epoch]
    chex.assert_trees_all_equal(run.params, load_shipped("forecasting"))
    tkg_jax.train(None, out=tmp_path, resume=True, epochs=2, progress=False, on_epoch=lambda entry: True)
    run = tkg_jax.train(None, out=tmp_path, resume=True, progress=False)
    assert [entry["loss"] for entry in run.log] == [entry["loss"] for entry in forecaster.log]
    chex.assert_trees_all_equal(run.params, forecaster.params)


def test_training_that_does_harm_returns_the_starting_weights(tmp_path):
    run = tkg_jax.train(GRAPH, "tally", out=tmp_path, learning_rate=1.0, epochs=1, **SMALL)
    assert run.log[1]["valid"]["mrr"] < run.log[0]["valid"]["mrr"]
    chex.assert_trees_all_equal(tkg_jax.open_run(tmp_path).params, load_shipped("forecasting"))


def test_training_on_observed_facts_that_does_harm_keeps_the_weights_that_answered(tmp_path):
    run = tkg_jax.train(GRAPH, "tally", out=tmp_path, learning_rate=1.0, epochs=1, **SMALL)
    for epochs, day in (2, "2020-01-31"), (3, "2020-02-01"):
        tkg_jax.observe(run, frame_of(GRAPH, GRAPH.test[:60]).assign(time=day))
        run = tkg_jax.train(None, out=tmp_path, resume=True, epochs=epochs, progress=False)
        to_beat = run.trainer.validate(load_shipped("forecasting")).metrics["mrr"]
        assert run.log[-1]["valid"]["mrr"] < to_beat
        chex.assert_trees_all_equal(tkg_jax.open_run(tmp_path).params, load_shipped("forecasting"))
        assert run.log[-1]["earlier_best"]["valid"]["mrr"] == to_beat


def test_the_official_score_of_tgb_ranks_among_the_listed_candidates(tmp_path):
    edges = pd.DataFrame(GRAPH.facts, columns=["head", "relation_type", "tail", "ts"]).sort_values("ts")
    edges.assign(ts=edges["ts"] + 1990)[["ts", "head", "tail", "relation_type"]].to_csv(
        tmp_path / "tkgl-wikidata_edgelist.csv", index=False
    )
    run = tkg_jax.train(tmp_path, "tally", out=tmp_path / "run", reading={"tgb": True}, epochs=1, **SMALL)
    graph, rng, negatives, ranks = run.graph, np.random.default_rng(0), {}, []
    subject, relation, answer, time = with_inverses(graph.test, len(graph.relations)).T
    scores = np.asarray(run.score(Queries("object", *graph.test.T[:2], graph.test[:, 3], graph.test[:, 3])))
    backward = run.score(Queries("subject", *graph.test.T[[2, 1]], graph.test[:, 3], graph.test[:, 3]))
    for s, r, o, t, row in zip(subject, relation, answer, time, np.vstack([scores, backward]), strict=True):
        false = np.setdiff1d(np.arange(len(graph.entities)), answer[(subject == s) & (relation == r) & (time == t)])
        listed = negatives.setdefault((1990 + t, s, r), rng.choice(false, 40, replace=False))
        ranks.append(1 + (np.sum(row[listed] > row[o]) + np.sum(row[listed] >= row[o])) / 2)
    (tmp_path / "tkgl-wikidata_test_ns.pkl").write_bytes(pickle.dumps(negatives))
    official = tkg_jax.evaluate(run, tgb=tmp_path).metrics
    assert (official["mrr"], official["queries"]) == (pytest.approx(np.mean(1 / np.array(ranks)), rel=1e-5), len(ranks))
    assert not run.settings.pretrained


def test_it_is_the_default_for_either_task(tmp_path):
    for split, model in ("time", "tally"), ("random", "tally-completion"):
        assert tkg_jax.train(frame_of(GRAPH), out=tmp_path / split, reading={"split": split}, epochs=0).model == model


def test_a_tiny_graph_keeps_the_pretrained_weights_and_says_so(tmp_path):
    with pytest.warns(TkgWarning, match="too few to count rules on"):
        run = tkg_jax.train(graph_of(random_facts(0, 40)), "tally", out=tmp_path, progress=False)
    chex.assert_trees_all_equal(run.params, load_shipped("forecasting"))


def test_observed_names_and_facts_count_at_once_and_compile_nothing(forecaster, completer, tmp_path, compilations):
    for trained, date in (forecaster, "2020-01-31"), (completer, "2020-01-15"):
        run = tkg_jax.open_run(shutil.copytree(trained.path, tmp_path / trained.model))
        tkg_jax.predict(run, subject="e1", relation="asks", time="2020-01-30")
        with compilations() as compiled:
            events = [["new", "asks", "newer", date], ["new", "ignores", "e1", date]]
            tkg_jax.observe(run, pd.DataFrame(events, columns=["subject", "relation", "object", "time"]))
            tomorrow = str(np.datetime64(date) + 1)
            assert tkg_jax.predict(run, subject="newer", relation="answers", time=tomorrow)["entity"][0] == "new"
        assert compiled == []


def test_it_forecasts_events_also_once_finished(forecaster, completer, tmp_path):
    yesterday = {
        (o, "answers", s) for s, r, o, _ in frame_of(GRAPH, GRAPH.test[GRAPH.test[:, 3] == 28]).values if r == "asks"
    }
    earlier = tkg_jax.evaluate_forecasts(forecaster, top=3).events.query("time == 29 and listed_by_model")
    assert {(f"e{s}", "answers", f"e{o}") for s, o in earlier[["subject", "object"]].values} & yesterday
    assert len(tkg_jax.forecast(tkg_jax.finish(forecaster, out=tmp_path / "all", progress=False), top=3)) == 3
    assert len(tkg_jax.finish(completer, out=tmp_path / "both", progress=False).trainer.counter.training) == len(
        GRAPH.facts
    )
    with pytest.raises(TkgError, match="forecaster"):
        tkg_jax.forecast(completer)


def test_online_learning_uses_only_the_past(forecaster):
    def ranks(graph, **options):
        predictor = trainer_of("tally", graph, batch_size=16).predictor(forecaster.params)
        return predictor.evaluator(Protocol(history="online"))(predictor.online_scorer(**options)).ranks["object"]

    first = GRAPH.test[:, 3] == 27
    changed = replace(GRAPH, test=np.where(first[:, None], GRAPH.test, GRAPH.test[:, [2, 1, 0, 3]]))
    learned = ranks(GRAPH, rate=0.01)
    assert np.array_equal(learned[first], ranks(changed, rate=0.01)[first])
    assert not np.array_equal(learned, tkg_jax.evaluate(forecaster).ranks["object"])


def test_it_is_tuned_and_compared(forecaster, tmp_path):
    search = tkg_jax.tune(GRAPH, "tally", out=tmp_path, trials=2, epochs=1, **SMALL).to_dict()
    assert set(search["best"]["settings"]) >= {"learning_rate", "weight_decay", "leniency"}
    groups = tkg_jax.compare([forecaster.path, search["best"]["run"]]).to_dict()["groups"]
    assert tkg_jax.evaluate(forecaster).metrics["mrr"] == pytest.approx(groups[0]["mrr"])


OF_THE_WEIGHTS = dict(
    steps_per_epoch=5, batch_size=8, learning_rate=0.01, weight_decay=0.5, leniency=0.5, optimizer="sgd",
    schedule="constant", pretrained=False, ties="ids", without="rules", shortest_scale=0.1, longest_scale=9000,
)  # fmt: skip


def test_every_setting_changes_what_it_should(completer):
    own = {field.name for field in fields(TallySettings)} - {field.name for field in fields(Settings)}
    assert own == {*OF_THE_WEIGHTS, "validation_facts", "predict_relations", "scorer", "columns"}  # See test_added.py.

    def weights(**changes):
        trainer = trainer_of("tally", GRAPH, **dict(batch_size=16, steps_per_epoch=6) | changes)
        return np.asarray(
            trainer.train_epoch(trainer.init(), 1, lambda share: None)[0].params["params"]["mix"]["kernel"]
        )

    usual = weights()
    assert np.array_equal(usual, weights())
    assert [name for name, value in OF_THE_WEIGHTS.items() if np.allclose(usual, weights(**{name: value}))] == []
    trainer = trainer_of("tally-completion", completer.graph, validation_facts=7, predict_relations=True)
    predictor = trainer.predictor(completer.params)
    assert trainer.validate(completer.params).metrics["queries"] == 14
    evaluator = predictor.evaluator(Protocol(history=None), relations=True)
    assert evaluator(predictor.score).by_side["relation"]["mrr"] > 0.7
