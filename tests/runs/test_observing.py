import json
import re
import shutil
import warnings
from dataclasses import replace

import chex
import jax
import numpy as np
import pandas as pd
import pytest

import tkg_jax
from tests.helpers import Killed, files_in, frame_of, full_disk, gdelt_row, kill_at, named_facts, write_rows
from tkg_jax import TkgError
from tkg_jax.forecasting import padding
from tkg_jax.training import devices

pytestmark = pytest.mark.filterwarnings("ignore::tkg_jax.TkgWarning")

NEWS = pd.DataFrame(
    [("Elm Bay", "visits", "Newland", f"2024-01-{day}") for day in range(21, 31)]
    + [("Newland", "admires", "Elm Bay", "2024-01-22")],
    columns=["subject", "relation", "object", "time"],
)


@pytest.fixture
def copy_of(runs, tmp_path):
    return lambda model: shutil.copytree(runs(model).path, tmp_path / model)


@pytest.mark.parametrize("model", ["echo", "cygnet", "recurrency"])
def test_new_events_inform_forecasts_and_then_training(copy_of, runs, model):
    run = tkg_jax.open_run(copy_of(model))
    weights = files_in(run.path / "checkpoints")
    counts = tkg_jax.observe(run, NEWS)
    assert [counts[f"new_{kind}"] for kind in ("facts", "entities", "relations")] == [11, 1, 1]
    assert files_in(run.path / "checkpoints") == weights
    for opened in run, run.path:
        answers = tkg_jax.predict(opened, subject="Elm Bay", relation="visits", top=61, explain=True).set_index(
            "entity"
        )
        assert answers.loc["Newland", "evidence"][0]["time"] == "2024-01-30"
        assert model != "recurrency" or answers.loc["Newland", "rank"] == 1
    assert len(tkg_jax.predict(run, subject="Newland", relation="admires")) == 10

    resumed = tkg_jax.train(None, out=run.path, resume=True, epochs=len(run.log) + 1, progress=False)
    assert named_facts(tkg_jax.open_run(run.path).graph) == named_facts(runs(model).graph) | set(
        NEWS.itertuples(index=False)
    )
    assert resumed.best_epoch == len(resumed.log) == len(runs(model).log) + 1
    assert not len(resumed.graph.observed) and resumed.graph.is_chronological


@pytest.mark.parametrize("model", ["recurrency", "tcomplex"])
def test_old_weights_keep_their_meaning_when_tables_grow(copy_of, runs, model):
    query = dict(object="Elm Bay", relation="visits", time="2024-01-10", top=61, in_sample=True)
    tkg_jax.observe(path := copy_of(model), NEWS)
    before, after = (tkg_jax.predict(run, **query).set_index("entity")["score"] for run in (runs(model), path))
    np.testing.assert_allclose(after[before.index], before, rtol=1e-4, atol=1e-7)


def test_a_completion_model_knows_a_newcomer_only_after_training(copy_of):
    query = dict(subject="Newland", relation="admires", time="2024-01-22")
    with pytest.warns(tkg_jax.TkgWarning, match="reads no history"):
        tkg_jax.observe(path := copy_of("tcomplex"), NEWS)
    with pytest.raises(TkgError, match="trained on no fact with 'Newland'"):
        tkg_jax.predict(path, **query)
    assert len(tkg_jax.predict(tkg_jax.train(None, out=path, resume=True, epochs=4), **query)) == 10


def test_observing_twice_changes_nothing(copy_of):
    tkg_jax.observe(path := copy_of("recurrency"), NEWS)
    before = files_in(path)
    counts = tkg_jax.observe(path, NEWS[::-1])
    assert (counts["new_facts"], counts["known_facts"], files_in(path)) == (0, 11, before)


@pytest.mark.parametrize(("time", "message"), [("soon", "row 10"), ("2024", "a whole year")])
def test_a_failed_observe_leaves_the_run_as_it_was(copy_of, time, message):
    before = files_in(path := copy_of("recurrency"))
    with pytest.raises(TkgError, match=message):
        tkg_jax.observe(path, NEWS.assign(time=[*NEWS["time"][:-1], time]))
    assert files_in(path) == before


@pytest.mark.parametrize("moment", range(2))
def test_a_killed_observe_leaves_the_run_as_it_was(copy_of, runs, moment):
    path = copy_of("recurrency")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        kill_at(patch, moment)
        tkg_jax.observe(path, NEWS)
    assert tkg_jax.evaluate(path).to_dict() == tkg_jax.evaluate(runs("recurrency")).to_dict()
    assert tkg_jax.observe(path, NEWS)["new_facts"] == 11
    assert len(list(path.glob("facts*"))) == 1


def test_a_full_disk_leaves_the_run_as_it_was(copy_of):
    before = files_in(path := copy_of("recurrency"))
    many_names = NEWS.assign(object=[f"Newland {n} {'and so on ' * 100}" for n in range(len(NEWS))])
    for room in 100, len(before[path / "facts.npz"]) + 1000:  # The second has room for the facts, but not the names.
        with full_disk(room), pytest.raises(OSError, match="facts" if room == 100 else "manifest"):
            tkg_jax.observe(path, many_names)
        assert files_in(path) == before


@pytest.mark.parametrize("year", [2025, 2050, 9999])
def test_a_mistyped_year_is_refused_unless_insisted_on_and_can_be_undone(command, copy_of, tmp_path, year):
    def forecast():
        return json.loads(command("predict", path, "--subject", "Elm Bay", "--relation", "visits", "--json")[1])

    before, answers = files_in(path := copy_of("recurrency")), forecast()
    NEWS.replace("2024-01-22", f"{year}-01-22").to_csv(typo := tmp_path / "typo.csv", index=False)
    status, _, refusal = command("observe", path, typo)
    assert (status, refusal.count("\n"), files_in(path)) == (2, 1, before)
    assert f"typo.csv, line 3: '{year}-01-22' lies far beyond" in refusal
    for remedy, tomorrow in ("--force", f"{year}-01-23"), (r"--last-date=[\d-]+", "2024-01-31"):
        assert command("observe", path, typo, re.search(remedy, refusal)[0])[0] == 0
        assert forecast()[0]["time"] == tomorrow
        assert "the history ends at 2024-01-20" in command("observe", path, "--undo")[1]
        assert forecast() == answers and answers[0]["time"] == "2024-01-21"
    assert files_in(path)[path / "manifest.json"] == before[path / "manifest.json"]


def test_an_interval_that_ends_far_ahead_is_cut_off_as_offered(copy_of):
    held = NEWS[:1].rename(columns={"time": "start"}).assign(start="2024-01-22", end="2099-12-31")
    with pytest.raises(TkgError, match="far beyond") as refusal:
        tkg_jax.observe(path := copy_of("recurrency"), held)
    counts = tkg_jax.observe(path, held, last_date=re.search(r"--last-date=([\d-]+)", str(refusal.value))[1])
    assert (counts["new_facts"], counts["last"]) == (1, "2024-01-22")


def test_a_warning_that_is_made_an_error_saves_nothing(copy_of):
    before = files_in(path := copy_of("recurrency"))
    with warnings.catch_warnings(action="error"), pytest.raises(tkg_jax.TkgWarning, match="elm bay"):
        tkg_jax.observe(path, NEWS.assign(object="elm bay"))
    assert files_in(path) == before


def test_a_pause_of_months_needs_no_insisting(copy_of):
    assert tkg_jax.observe(copy_of("recurrency"), NEWS[:1].assign(time="2024-09-01"))["new_facts"] == 1


def test_what_the_run_could_not_hold_is_never_saved(copy_of, monkeypatch):
    before = files_in(path := copy_of("tcomplex"))
    monkeypatch.setattr(devices, "memory_bytes", lambda: 1_000_000)
    with pytest.raises(TkgError, match=r"times, tcomplex needs.*Nothing was added"):
        tkg_jax.observe(path, NEWS[:1].assign(time="2124-01-01"), force=True)
    assert files_in(path) == before


def test_observes_are_undone_in_turn_until_training_takes_them_up(copy_of):
    run = tkg_jax.open_run(copy_of("recurrency"))
    tkg_jax.observe(run, NEWS[:4])
    between = run.graph
    tkg_jax.observe(run, NEWS)
    counts = tkg_jax.observe(run, undo=True)
    assert counts == dict(removed_facts=7, restored_facts=0, removed_entities=0, removed_relations=1, last="2024-01-24")
    assert (run.graph.fingerprint, run.graph.relations) == (between.fingerprint, between.relations)
    assert tkg_jax.observe(run, undo=True)["removed_entities"] == 1
    tkg_jax.observe(run, NEWS)
    tkg_jax.train(None, out=run.path, resume=True, progress=False)
    with pytest.raises(TkgError, match="no observe to undo"):
        tkg_jax.observe(run, undo=True)


def test_a_day_with_a_new_name_compiles_nothing(copy_of, compilations, monkeypatch):
    run, query = tkg_jax.open_run(copy_of("echo")), dict(subject="Elm Bay", relation="visits", explain=True)
    quiet_days = 0
    for day in range(4):
        with compilations() as compiled:
            tkg_jax.observe(run, NEWS[:1].assign(subject="Elm Bay", relation="visits", object=f"Newland {day}"))
            answers = tkg_jax.predict(run, **query)
        quiet_days += not compiled
    assert quiet_days >= 2  # The first day compiles, and so may one on which a table outgrows its room.
    chex.assert_trees_all_equal_shapes_and_dtypes(run.trainer.shapes(), jax.eval_shape(run.trainer.init))
    monkeypatch.setattr(padding, "_FEW_SCORES", 0)
    pd.testing.assert_frame_equal(answers, tkg_jax.predict(run, **query), atol=1e-5)


def test_a_daily_feed_goes_on(tmp_path):
    def feed(*rows):
        return write_rows(tmp_path / "day.CSV", [gdelt_row(*row) for row in rows], delimiter="\t")

    first = feed(*((f"2020-03-0{day}", "ELM", "042", "ASH") for day in range(1, 8)))
    run = tkg_jax.train(first, "recurrency", out=tmp_path / "run", progress=False)
    rows = ("2020-03-08", "ELM", "042", "ASH"), ("2019-03-09", "OAK", "042", "ASH"), ("2020-03-08", "ASH", "042", "ELM")
    counts = tkg_jax.observe(run, feed(*rows))
    assert (counts["new_facts"], counts["new_entities"]) == (2, 0)
    assert counts["rows"]["dropped"] == {"too early, before the run's first period": 1}
    for quiet in feed(("2020-03-09", "ELM", "042", "")), NEWS[:0]:
        assert tkg_jax.observe(run, quiet)["new_facts"] == 0
    with pytest.warns(tkg_jax.TkgWarning, match="'042' and '42'.*spreadsheet"):
        tkg_jax.observe(run, feed(("2020-03-10", "ELM", "42", "ASH")))
    with pytest.raises(TkgError, match="--date-format excel"):
        tkg_jax.observe(run, NEWS.assign(time=43901))
    assert tkg_jax.observe(run, NEWS[:1].assign(time=43901), date_format="excel")["last"] == "2020-03-11"


def test_train_and_observe_warn_of_all_that_inspect_does(command, copy_of, tmp_path):
    warnings.simplefilter("always", tkg_jax.TkgWarning)
    odd = [NEWS, NEWS, NEWS.assign(object=""), NEWS[:1].assign(object="NULL"), NEWS[:1].assign(object="elm bay")]
    pd.concat(odd).to_csv(path := tmp_path / "odd.csv")
    warned = command("inspect", path)[2]
    assert warned.count("Warning:") == 4
    trained = command("train", path, "--model", "recurrency", "--out", tmp_path / "new")[2]
    assert warned in trained and "35 rows read: 13 kept, 11 dropped (blank object)" in trained
    assert command("observe", tmp_path / "new", path)[2].count("Warning:") == 4


def test_a_handle_answers_after_another_has_observed_and_resumed(copy_of):
    idle, busy = (tkg_jax.open_run(path) for path in [copy_of("recurrency")] * 2)
    query = dict(subject="Elm Bay", relation="visits")
    before = tkg_jax.predict(busy, **query)
    tkg_jax.observe(idle.path, NEWS)
    resumed = tkg_jax.train(None, out=idle.path, resume=True, progress=False)
    assert tkg_jax.predict(idle, **query).equals(tkg_jax.predict(resumed, **query))
    assert tkg_jax.predict(busy, **query).equals(before)


def revision_of(graph, first, last):
    """Of the facts in these days, every fifth gets another object."""
    rows = frame_of(graph).query("@first <= time <= @last")
    return rows.assign(object=rows["object"].mask(np.arange(len(rows)) % 5 == 0, "Newland")).drop_duplicates()


@pytest.mark.parametrize("model", ["recurrency", "tcomplex"])
def test_a_replacement_reaches_the_splits_but_no_score_until_training_resumes(command, copy_of, runs, tmp_path, model):
    path, graph, dates = copy_of(model), runs(model).graph, ("2024-01-14", "2024-01-20")
    manifest, revised = (path / "manifest.json").read_bytes(), revision_of(graph, *dates)
    revised.to_csv(file := tmp_path / "revised.csv")
    expected = {fact for fact in named_facts(graph) if fact[3] < dates[0]} | set(revised.itertuples(index=False))
    removed, added = len(named_facts(graph) - expected), len(expected - named_facts(graph))
    printed = command("observe", path, file, "--replace")[1]
    assert f"From 2024-01-14 to 2024-01-20: {removed} removed, {added} facts added" in printed and "in valid" in printed
    assert named_facts(tkg_jax.open_run(path).graph) == expected
    assert tkg_jax.evaluate(path).to_dict() == tkg_jax.evaluate(runs(model)).to_dict()
    assert f"{added} facts removed, {removed} facts restored" in command("observe", path, "--undo")[1]
    assert (path / "manifest.json").read_bytes() == manifest

    tkg_jax.observe(path, revised, replace=True)
    resumed = tkg_jax.train(None, out=path, resume=True, epochs=len(runs(model).log) + 1, progress=False)
    assert named_facts(resumed.before_observing().graph) == expected and not resumed.folder.read_undoable()
    held_out = {tuple(fact) for fact in resumed.graph.test.tolist()}
    assert not held_out & {tuple(fact) for fact in graph.train.tolist()}


def test_a_replacement_that_removes_much_says_how_much_and_needs_insisting(copy_of, graph):
    before = files_in(path := copy_of("recurrency"))
    days = frame_of(graph).query("'2024-01-03' <= time <= '2024-01-05'").sort_values("time")
    with pytest.raises(TkgError, match=f"01-03 to 2024-01-05.* remove {len(days) - 2} of {len(days)} facts and add 0"):
        tkg_jax.observe(path, days.iloc[[0, -1]], replace=True)
    with pytest.raises(TkgError, match="leave a split without facts"):
        tkg_jax.observe(path, days, replace=True, force=True, last_date="2024-02")
    with pytest.raises(TkgError, match="covers no dates"):
        tkg_jax.observe(path, days[:0], replace=True)
    assert files_in(path) == before
    counts = tkg_jax.observe(path, days.iloc[[0, -1]], replace=True, force=True)
    assert counts["changed_in"] == {"train": len(days) - 2, "valid": 0, "test": 0, "observed": 0}


@pytest.mark.parametrize("moment", range(2))
def test_a_killed_replacement_leaves_the_run_as_it_was(copy_of, graph, runs, moment):
    path = copy_of("recurrency")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        kill_at(patch, moment)
        tkg_jax.observe(path, revision_of(graph, "2024-01-10", "2024-01-12"), replace=True)
    assert tkg_jax.open_run(path).graph.fingerprint == runs("recurrency").graph.fingerprint


def test_counts_and_features_are_saved_extended_and_taken_back(graph, tmp_path):
    rows = frame_of(graph).assign(n=2.5)
    reading = {"weight_column": "n", "entity_features": {"Elm Bay": [1, 2], "Newland": [3, 4]}}
    first = tkg_jax.train(rows, "recurrency", out=tmp_path, reading=reading, progress=False).graph
    assert tkg_jax.observe(tmp_path, rows[:1].assign(n=4.5), add=True)["recounted_facts"] == 1
    counts = tkg_jax.observe(tmp_path, NEWS.assign(n=0.5), entity_features={"Amber Bay": [5, 6]})
    assert counts["entity_features"] == {"width": 2, "rows": 3, "missing": len(first.entities) - 2}
    tkg_jax.observe(tmp_path, entity_features={"Elm Bay": [0, 9]}, replace=True)
    run = tkg_jax.open_run(tmp_path)
    assert sorted(run.graph.counts) == [0.5] * len(NEWS) + [2.5] * (len(rows) - 1) + [7]
    vectors = dict(
        zip(run.graph.entities, run.graph.features.of_entities(len(run.graph.entities)).tolist(), strict=True)
    )
    assert [vectors[name] for name in ("Elm Bay", "Newland", "Amber Bay")] == [[0, 9], [3, 4], [5, 6]]
    assert run.before_observing().graph.fingerprint == first.fingerprint
    for _ in range(3):
        tkg_jax.observe(run, undo=True)
    assert tkg_jax.open_run(tmp_path).graph.fingerprint == first.fingerprint

    tkg_jax.observe(run, entity_features={"Amber Bay": [5, 6]})
    resumed = tkg_jax.train(None, out=tmp_path, resume=True, progress=False)
    assert len(resumed.before_observing().graph.entity_features) == 3 and not resumed.folder.read_undoable()


def test_a_second_delivery_for_a_day_is_refused_unless_it_holds_the_first(copy_of):
    def delivery(*objects):
        return NEWS.iloc[[0] * len(objects)].assign(object=objects)

    def counts(data, **how):
        tkg_jax.observe(run, data, **how)
        return run.graph.occurrences.counts_of(run.graph.observed).tolist()

    run = tkg_jax.open_run(copy_of("recurrency"))
    assert counts(delivery(*"aaa")) == counts(delivery(*"aaa")) == [3]
    assert counts(delivery("b")) == counts(delivery("b")) == [3, 1]
    before = files_in(run.path)
    for unclear in "aa", "aaaa", "bc":
        with pytest.raises(TkgError, match=r"row 0: '2024-01-21'.*Elm Bay \| visits.*--add.*--replace"):
            counts(delivery(*unclear))
    assert files_in(run.path) == before
    assert counts(delivery(*"aaaab")) == counts(delivery(*"aa"), force=True) == [4, 1]
    assert counts(delivery(*"aa"), add=True) == [6, 1]
    with pytest.raises(TkgError, match="an earlier table has"):
        counts([delivery(*"ccc"), delivery(*"cc")])
    assert counts([delivery(*"ccc"), delivery(*"cc")], force=True) == [6, 1, 3]
    assert counts([delivery(*"dd"), delivery(*"dd")], add=True) == [6, 1, 3, 4]


JOBS = pd.DataFrame(
    [("Ann", "Mill", 2000, 2004), ("Ann", "Mill", 2005, ""), ("Bo", "Mill", 2000, ""), ("Cy", "Farm", 2019, 2020)],
    columns=["subject", "object", "start", "end"],
).assign(relation="works at")


@pytest.fixture
def jobs(tmp_path):
    return tkg_jax.train(JOBS, "recurrency", out=tmp_path / "jobs", progress=False)


def years_of(run, name):
    return sorted(int(year) for subject, *_, year in named_facts(run.graph) if subject == name)


@pytest.mark.parametrize(("start", "end"), [(2005, 2017), (2005, 2020), ("", 2017), ("", 2023)])
def test_an_observed_end_closes_its_interval(jobs, start, end):
    first = jobs.graph
    counts = tkg_jax.observe(jobs, JOBS[1:2].assign(start=start, end=end))
    tkg_jax.observe(jobs, JOBS[3:].assign(start=2025, end=2025))
    assert years_of(jobs, "Ann") == list(range(2000, end + 1)) and years_of(jobs, "Bo") == list(range(2000, 2026))
    assert (counts["ended_intervals"], counts["removed_facts"]) == (1, max(2020 - end, 0))
    for _ in range(2):
        tkg_jax.observe(jobs, undo=True)
    assert (jobs.graph.fingerprint, jobs.graph.open_since.tolist()) == (first.fingerprint, first.open_since.tolist())


def test_only_its_own_row_ends_an_interval(jobs, command, tmp_path):
    assert tkg_jax.observe(jobs, JOBS[:1])["ended_intervals"] == 0
    with pytest.raises(TkgError, match=r"open since 2005, but the row has another start"):
        tkg_jax.observe(jobs, JOBS[1:2].assign(start=2006, end=2017))
    JOBS[1:2].assign(end=2017).to_csv(path := tmp_path / "end.csv")
    assert "1 interval ended, which removed 3 facts" in command("observe", jobs.path, path)[1]


def test_a_run_that_was_saved_without_the_starts_still_ends_an_interval(jobs, tmp_path):
    run = tkg_jax.train(replace(jobs.graph, open_since=jobs.graph.open_since[:0]), "recurrency", out=tmp_path / "run")
    assert tkg_jax.observe(run, JOBS[2:3].assign(end=2018))["removed_facts"] == 2


def test_the_date_observed_through_moves_on_and_can_be_taken_back(jobs):
    assert tkg_jax.observe(jobs, through=2022) == {"new_facts": 4, "last": "2022", "through": "2022", "begun": None}
    before = files_in(jobs.path)
    for date, cause in (2019, "facts up to 2022"), (2021, "beyond 2021"), (2202, "far beyond"), ("soon", "--through"):
        with pytest.raises(TkgError, match=cause):
            tkg_jax.observe(jobs, through=date)
    assert tkg_jax.observe(jobs, through=2022)["new_facts"] == 0 and files_in(jobs.path) == before
    assert tkg_jax.observe(jobs, through="2023-03")["begun"] == "2023"
    for _ in range(2):
        tkg_jax.observe(jobs, undo=True)
    assert (jobs.graph.observed_until, jobs.graph.next_time) == (0, 21)
