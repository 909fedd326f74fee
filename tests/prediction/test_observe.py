import shutil

import numpy as np
import pandas as pd
import pytest

import tkg_jax
from tests.helpers import Killed, files_in, kill_at, named_facts
from tkg_jax import TkgError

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
    if model != "recurrency":
        assert resumed.best_epoch == len(resumed.log) == len(runs(model).log) + 1
        assert not len(resumed.graph.observed) and resumed.graph.is_chronological


@pytest.mark.parametrize("model", ["recurrency", "tcomplex"])
def test_old_weights_keep_their_meaning_when_tables_grow(copy_of, runs, model):
    query = dict(object="Elm Bay", relation="visits", time="2024-01-10", top=61)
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
