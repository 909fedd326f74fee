"""What keeps a fast device busy: saving in the background, and compiling seldom."""

import warnings

import chex
import jax
import jax.numpy as jnp
import pytest

import tkg_jax
from tests.helpers import graph_of, random_facts, trainer_of
from tkg_jax import TkgWarning
from tkg_jax._util import hardware
from tkg_jax._util.hardware import ABSENT_BYTES
from tkg_jax._util.progress import ignore_progress
from tkg_jax.completion.epoch import plan_epoch
from tkg_jax.completion.scoring import in_chunks
from tkg_jax.data.graph import with_inverses
from tkg_jax.evaluation.batches import default_batch_size
from tkg_jax.history import NeighbourIndex
from tkg_jax.models import Batching
from tkg_jax.runs import loop
from tkg_jax.steps import Examples, sampled_step
from tkg_jax.training.step import SettingsState

GRAPH = graph_of(random_facts(0))


def first_epoch(model, **changes):
    trainer = trainer_of(model, GRAPH, **changes)
    return trainer.train_epoch(trainer.init(), 1, ignore_progress)


@pytest.mark.parametrize(
    ("model", "settings", "rates"),
    [
        ("cygnet", dict(dim=4), dict(learning_rate=0.1)),
        (
            "tcomplex",
            dict(dim=4, recipe="wasserstein", batch_size=32),
            dict(generator_learning_rate=1, entropy_bonus=3, dropout=0.3, n3=0.1),
        ),
    ],
)
def test_another_seed_patience_or_rate_compiles_nothing(model, settings, rates, compilations):
    first_epoch(model, **settings)
    with compilations() as compiled:
        reseeded, _ = first_epoch(model, **settings, seed=3, patience=9, validate_every=7)
        others = [first_epoch(model, **settings, seed=3, **{name: value})[0] for name, value in rates.items()]
    assert compiled == []
    for other in others:
        with pytest.raises(AssertionError):
            chex.assert_trees_all_close(other.params, reseeded.params, atol=1e-5)


def test_traced_rates_train_as_constant_ones_do():
    rates = dict(learning_rate=0.3, n3=0.02, smoothness=0.7, dropout=0.2, margin=2.0, bound=0.05, adversarial_scale=3.0)
    fixed = dict(dim=4, batch_size=512, sampler="self-adversarial", loss="logistic", constraint="clip")
    trainer = trainer_of("tcomplex", GRAPH, **fixed, **rates)
    examples = with_inverses(GRAPH.train, 3)
    ((rows,),), ((weight,),), (seed,) = plan_epoch(examples, trainer.settings, 1)
    start = SettingsState(*(part["critic"] for part in trainer.init()))
    step = jax.jit(sampled_step, static_argnames=("model", "settings"))
    batch = Examples(*examples[rows].T, weight)
    expected, _ = step(start, jax.random.key(seed), batch, model=trainer.critic, settings=trainer.settings)
    found, _ = trainer.train_epoch(trainer.init(), 1, ignore_progress)
    chex.assert_trees_all_close(SettingsState(*(part["critic"] for part in found)), expected, rtol=1e-3, atol=1e-9)


def test_training_keeps_the_users_precision():
    with jax.default_matmul_precision("highest"), loop.precision_of(trainer_of("cygnet", GRAPH).settings):
        assert jax.default_matmul_precision.value == "highest"


def test_batches_for_ranking_grow_with_the_device(monkeypatch):
    index, sizes = NeighbourIndex(with_inverses(GRAPH.train, 3), GRAPH.entities), []
    for memory in None, 8e9, 80e9:
        for module in "evaluation.batches", "forecasting.echo.index":
            monkeypatch.setattr(f"tkg_jax.{module}.accelerator_bytes", lambda memory=memory: memory and int(memory))
        sizes.append((default_batch_size(50_000), index.capacity(100).queries))
    assert sizes == [(32, 64), (624, 1024), (6248, 1024)]


def test_a_gpu_that_jax_does_not_see_is_named(cygnet_run, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(hardware, "_is_platform_chosen", lambda: False)
    with warnings.catch_warnings(action="error"):
        hardware.warn_of_idle_gpu()
    (tmp_path / "nvidia0").touch()
    for use in tkg_jax.evaluate, lambda run: tkg_jax.train(None, out=run.path, resume=True):
        with pytest.warns(TkgWarning, match=r"sees only the CPU.*jax\[cuda13\]"):
            use(cygnet_run)
    monkeypatch.setattr(hardware, "_is_platform_chosen", lambda: True)
    with warnings.catch_warnings(action="error"):
        hardware.warn_of_idle_gpu()


@pytest.mark.parametrize(("memory", "shapes", "chunks"), [(None, 3, 96), (80 * 10**9, 1, 2)])
def test_an_accelerator_gets_one_shape_and_large_chunks(memory, shapes, chunks):
    token = ABSENT_BYTES.set(memory)
    try:
        program = jax.make_jaxpr(lambda table: in_chunks(lambda rows: rows[:, :1] + jnp.ones(512), table, 512))
        assert Batching().max_shapes == shapes
        assert f"length={chunks}\n" in str(program(jax.ShapeDtypeStruct((7680, 102), "float32")))
    finally:
        ABSENT_BYTES.reset(token)
