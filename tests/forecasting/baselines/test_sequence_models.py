"""The sequence models against their formulas, on the very step and scorer that the library runs."""

import ast
import inspect
import re
from dataclasses import replace
from importlib import import_module

import chex
import jax
import numpy as np
import pytest

import tkg_jax
from tests.forecasting.baselines import formulas
from tests.forecasting.small import FACTS, SUBJECTS, R, asked_at, past_of, small, step_at
from tests.helpers import float64, graph_of, log_softmax, random_facts, trainer_of, weights_of
from tkg_jax._util.progress import ignore_progress
from tkg_jax.evaluation import Queries
from tkg_jax.forecasting.history import events
from tkg_jax.layers import ConvDecoder, drop
from tkg_jax.training import devices
from tkg_jax.training.memory import require_memory


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        *((model, {}) for model in ("regcn", "tirgn", "cen", "renet", "rgcrn", "know-evolve", "dyrep")),
        ("regcn", {"names": False}),
    ],
    ids=str,
)
def test_scores_and_loss_match_numpy(model, changes):
    trainer, formula = small(model, **changes), getattr(formulas, model.replace("-", "_"))
    params = weights_of(trainer)
    if "drift" in params["params"]:
        params["params"]["drift"] *= 100  # Elapsed times are scaled down so far that a wrong row would not show.
    if model == "tirgn":
        params["params"]["frequency"] *= 1000  # Likewise.
    scorer = trainer.predictor(params).score
    for time in 1 if model in ("tirgn", "cen") else 2, 7:  # A history shorter than the window, and a longer one.
        asked = asked_at(time)
        logits, loss = formula(float64(params), past_of(time), asked)
        np.testing.assert_allclose(step_at(trainer, params, time).loss, loss, rtol=2e-5)
        for side, rows in zip(("object", "subject"), np.split(np.arange(len(asked)), 2), strict=True):
            rows = np.resize(rows, len(SUBJECTS))
            scores = scorer(Queries(side, asked[rows, 0], asked[rows, 1] % R, time, time))
            np.testing.assert_allclose(scores, log_softmax(logits[rows]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("model", ["tirgn", "cen"])
def test_it_imports_only_public_names(model):
    module = import_module(f"tkg_jax.forecasting.baselines.{model}")
    faces = [import_module(f"tkg_jax.{name}") for name in ("history", "layers", "models", "steps")]
    public = {name: getattr(face, name) for face in faces for name in face.__all__}
    nodes = list(ast.walk(ast.parse(inspect.getsource(module))))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("tkg_jax")]
    names = [alias.name for node in imports for alias in node.names]
    assert names and [name for name in names if public.get(name) is not getattr(module, name)] == []
    assert [node.attr for node in nodes if isinstance(node, ast.Attribute) and node.attr.startswith("_")] == []


def test_tirgn_keeps_its_clock_on_data_that_begins_later():
    trainer = small("tirgn")
    model, params = trainer.networks.by_side[None], weights_of(trainer)
    arrays = {f"params.{name}": array for name, array in params["params"].items()}
    later = model.with_later_origin(arrays, trainer.settings, periods=300, years=0)["params.offsets"]
    moved = params | {"params": params["params"] | {"offsets": later}}
    np.testing.assert_allclose(model.bind(moved).time_vectors(7), model.bind(params).time_vectors(307), atol=1e-6)


def test_regcns_running_statistics_weigh_facts_and_not_padding():
    trainer = small("regcn")
    params, asked = weights_of(trainer), asked_at(7)
    p, old = float64(params["params"]), params["batch_stats"]["entity_decoder"]
    entities, relations, _ = formulas.regcn_states(p, past_of(7))
    of_batch = formulas.conv_decoder(p["entity_decoder"], [entities[asked[:, 0]], relations[asked[:, 1]]], None)[1]
    expected = jax.tree.map(lambda running, new: 0.9 * running + 0.1 * new, old, of_batch)
    chex.assert_trees_all_close(
        step_at(trainer, params, 7).statistics["batch_stats"]["entity_decoder"], expected, rtol=1e-4
    )


@pytest.mark.parametrize(("dim", "scale"), [(200, 1), (50, 2)])
def test_regcns_first_queries_are_as_long_as_at_the_authors_width(dim, scale):
    decoder, rows = ConvDecoder(filters=1), np.ones((2, dim))
    first = jax.jit(lambda: decoder.init(jax.random.key(0), rows, rows, None)["params"]["output_norm"]["scale"])()
    np.testing.assert_array_equal(first, scale)


def test_an_epoch_carries_the_state_once_through_each_snapshot():
    """With weights that hardly move, its loss is the formula's, even if a snapshot takes several steps."""
    trainer = small("know-evolve", learning_rate=1e-12, batch_size=8)
    params, times = weights_of(trainer), [1, 2, 3, 4, 6, 7]
    losses = [formulas.know_evolve(float64(params), past_of(time), asked_at(time))[1] for time in times]
    assert trainer._training[None][0].steps > len(times)
    loss = trainer.train_epoch(trainer.init()._replace(params=params), 1, ignore_progress)[1]["loss"]
    assert loss == pytest.approx(np.average(losses, weights=[len(asked_at(time)) for time in times]), rel=1e-5)


def test_waves_repeat_no_entity_and_keep_each_entitys_order():
    snapshot = random_facts(0, 300, entities=200, times=1)
    seats = np.array(events._slots(snapshot))
    waves = seats // events.WAVE_WIDTH
    assert len(set(seats)) == len(seats) and np.bincount(waves).max() == events.WAVE_WIDTH
    for entity in range(200):
        assert (np.diff(waves[(snapshot[:, [0, 2]] == entity).any(axis=1)]) > 0).all()


def test_dropout_keeps_the_mean():
    module = small("rgcrn").networks.by_side[None].bind({}, rngs={"dropout": jax.random.key(0)})
    dropped = np.array(drop(module, np.ones((333, 301)), 0.2))
    assert (dropped == 0).mean() == pytest.approx(0.2, abs=0.005)
    assert dropped.mean() == pytest.approx(1, abs=0.005)


def test_a_snapshot_too_large_is_refused_and_the_remedy_works(tmp_path, monkeypatch):
    busy = graph_of(random_facts(0, 9000, entities=40), entities=40)
    monkeypatch.setattr(devices, "memory_bytes", lambda: 10_000_000)
    with pytest.raises(tkg_jax.TkgError, match=re.escape("whole snapshots: lower --dim and --batch-size")):
        tkg_jax.train(busy, "rgcrn", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    require_memory(trainer_of("rgcrn", busy, dim=16, batch_size=64))


def test_a_test_snapshot_too_large_is_refused_before_training(tmp_path, monkeypatch):
    burst = random_facts(0, 9000, entities=200)
    burst[:, 3] = 11
    graph = graph_of(np.vstack([FACTS, burst]), entities=200)
    monkeypatch.setattr(devices, "memory_bytes", lambda: 200_000_000)
    with pytest.raises(tkg_jax.TkgError, match=r"Scoring this history needs .* lower --dim"):
        tkg_jax.train(graph, "rgcrn", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    trainer_of("rgcrn", graph, dim=16).prepare()


def test_an_odd_width_is_refused():
    with pytest.raises(tkg_jax.TkgError, match="dim must be even"):
        small("renet", dim=5)


@pytest.mark.parametrize(
    ("data", "angle", "window"),
    [
        ("icews14s", 14, 3),
        ("icews18", 10, 10),
        ("icews05-15", 10, 15),
        ("icews05-15s", 10, 15),
        ("gdelt", 10, 7),
        ("wiki", 10, 2),
        ("yago", 10, 1),
        ("events", 10, 3),
    ],
)
def test_tirgn_has_the_angle_and_the_window_for_its_data(data, angle, window):
    settings = trainer_of("tirgn", replace(graph_of(FACTS, relations=R), name=data)).settings
    assert (settings.angle, settings.window) == (angle, window)
