"""The pure steps under JAX's transformations, with any optimizer."""

import os
import subprocess
import sys
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from tests.completion.formulas import DATES, R
from tests.completion.wgan import test_round as game
from tests.helpers import float64, random_facts, randomised
from tkg_jax import TkgError
from tkg_jax.completion.scoring import WholeBatch
from tkg_jax.models import SCORING_MODELS, BatchNorm, CyGNet, CyGNetSettings, Sizes
from tkg_jax.steps import (
    CompletionSettings,
    Examples,
    SnapshotBatch,
    TrainState,
    WganState,
    adagrad,
    init_sampled,
    init_wgan,
    sampled_step,
    snapshot_step,
    wgan_round,
)
from tkg_jax.training.step import SettingsState

KEY, BATCH = game.KEY, game.FIRST
UNIFORM = CompletionSettings(sampler="uniform", negatives=2, optimizer="sgd")


def start(name, entities=game.N, dim=6):
    model = SCORING_MODELS[name](Sizes(entities, R, 4, DATES).with_edges(game.EXAMPLES), dim=dim)
    params = randomised(
        jax.eval_shape(model.init, KEY, BATCH.subject, BATCH.relation, BATCH.time, BATCH.answer[:, None])
    )
    return model, SettingsState(params, optax.sgd(1).init(params))


def test_eight_seeds_and_rates_under_one_vmap_equal_eight_runs():
    model, state = start("distmult")

    def run(seed, rate):
        params = jax.tree.map(lambda leaf: leaf + seed / 10, state.params)
        optimizer, settings = optax.adam(rate), UNIFORM.with_rates(n3=rate)
        step = partial(sampled_step, batch=BATCH, model=model, settings=settings, optimizer=optimizer)
        return jax.lax.scan(step, TrainState(params, optimizer.init(params)), jax.random.split(jax.random.key(seed), 3))

    seeds, rates, alone = np.arange(8), np.geomspace(0.01, 0.3, 8, dtype=np.float32), jax.jit(run)
    together = jax.jit(jax.vmap(run))(seeds, rates)
    apart = jax.tree.map(lambda *each: np.stack(each), *map(alone, seeds, rates))
    chex.assert_trees_all_close(together, apart, atol=1e-5)
    assert len(set(together[1]["loss"][:, -1].tolist())) == 8


def test_a_round_gives_the_same_bare_and_under_jit_vmap_and_pmap():
    """With NumPy's arrays throughout, as a user's data comes."""
    settings = game.SETTINGS.updated(optimizer="sgd")
    players = dict(critic=game.CRITIC, generator=game.GENERATOR, settings=settings)
    state, keys = game.initial(settings), KEY[None]

    def play(key, rows=game.ROWS, axis_name=None):
        return wgan_round(state, key, game.BATCHES, game.ALL_KNOWN.of(rows), **players, axis_name=axis_name)

    mapped = jax.jit(jax.vmap(play))(keys, game.ROWS[None]), jax.pmap(partial(play, axis_name="device"), "device")(keys)
    for found in play(KEY), *jax.tree.map(lambda leaf: np.asarray(leaf)[0], mapped):
        chex.assert_trees_all_close(found, game.play(settings), atol=1e-5)


def test_one_call_makes_the_state_of_each_step():
    settings = game.SETTINGS.updated(bound=0.001, backbone="critic", generator_optimizer="sgd")
    state = jax.jit(partial(init_wgan, critic=game.CRITIC, settings=settings))(KEY)
    alone = jax.jit(partial(init_sampled, model=game.CRITIC, settings=settings.updated(optimizer=optax.sgd)))(KEY)
    chex.assert_trees_all_equal(state.critic.params, alone.params)
    assert np.abs(alone.params["params"]["entity"]).max() == np.float32(0.001)
    assert state.critic.optimizer[0].count == 0
    assert not jax.tree.leaves((alone.optimizer, state.generator.optimizer)), "SGD has no state"
    assert not any(np.any(np.asarray(leaf)) for leaf in jax.tree.leaves(state.generator.params)), "it starts uniform"


def test_a_step_moves_by_the_rate_of_the_optimizer_that_it_is_given():
    """Adagrad's first step has the length of its rate."""
    model, (params, _) = start("distmult")
    state, step = TrainState(params, adagrad(1e-3).init(params)), partial(sampled_step, model=model)
    moved, _ = jax.jit(partial(step, settings=UNIFORM, optimizer=adagrad(1e-3)))(state, KEY, BATCH)
    assert np.abs(moved.params["params"]["entity"] - params["params"]["entity"]).max() == pytest.approx(1e-3, rel=1e-3)
    with pytest.raises(TkgError, match="pass an optimizer"):
        jax.eval_shape(partial(step, settings=UNIFORM.updated(schedule="cosine")), start("distmult")[1], KEY, BATCH)


def test_each_player_of_a_round_takes_its_own_optimizer_and_traced_rate():
    def play(rates):
        optimizers = dict(optimizer=optax.sgd(rates[0]), generator_optimizer=optax.sgd(rates[1]))
        players = dict(critic=game.CRITIC, generator=game.GENERATOR, settings=settings)
        return wgan_round(state, KEY, game.BATCHES, game.KNOWN, **players, **optimizers)[0]

    settings = game.SETTINGS.updated(optimizer="sgd", bound=9.0)
    state = game.initial(settings)
    played = jax.jit(jax.vmap(play))(np.eye(2, dtype=np.float32))
    for player, moved in zip(WganState._fields, ([True, False], [False, True]), strict=True):
        before, after = (jax.tree.leaves(getattr(each, player).params)[-1] for each in (state, played))
        assert [bool(np.any(row != before)) for row in after] == moved


def test_batch_norm_follows_its_formula_and_ignores_padding():
    values, weight = np.random.default_rng(0).normal(size=(5, 2, 3)).astype(np.float32), np.array([1, 1, 0, 1, 0.0])
    variables = randomised(BatchNorm().init(KEY, values, None))
    found, changed = BatchNorm().apply(variables, values, WholeBatch(weight, None), mutable="batch_stats")
    given, real = float64(variables), values[weight > 0].reshape(-1, 3).astype(np.float64)
    expected = (values - real.mean(0)) / np.sqrt(real.var(0) + 1e-5) * given["params"]["scale"] + given["params"][
        "bias"
    ]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose(
        changed["batch_stats"]["var"], 0.9 * given["batch_stats"]["var"] + 0.1 * real.var(0), atol=1e-6
    )


def agree_on_four_devices():
    """Under SGD, since an adaptive optimizer would hide a gradient that is four times too large."""
    mesh, whole, rows = jax.make_mesh((4,), ("batch",)), PartitionSpec(), PartitionSpec("batch")

    def mapped(step, split=rows):
        return jax.shard_map(
            partial(step, axis_name="batch"), mesh=mesh, in_specs=(whole, whole, split), out_specs=whole
        )

    def placed(tree, split=rows):
        return jax.device_put(tree, NamedSharding(mesh, split))

    # The last device gets only padding. With 99 entities, only the touched rows are updated.
    padded = BATCH._replace(weight=np.float32(np.arange(8) < 5))
    for name, entities in ("conve", 9), ("distmult", 99):
        model, state = start(name, entities)
        step = partial(sampled_step, model=model, settings=UNIFORM)
        alone = jax.jit(step)(state, KEY, Examples(*(column[:5] for column in padded)))
        chex.assert_trees_all_close(jax.jit(mapped(step))(state, KEY, placed(padded)), alone, atol=2e-4)
    assert "optimization_barrier" in str(jax.make_jaxpr(mapped(step))(state, KEY, placed(padded))), "as in TouchedRows"
    chex.assert_trees_all_close(jax.jit(step)(state, KEY, placed(padded)), alone, atol=2e-4)
    chex.assert_trees_all_close(step(state, KEY, placed(padded)), alone, atol=2e-4)

    for name in SCORING_MODELS:
        model, state = start(name)
        for settings in UNIFORM, UNIFORM.updated(sampler="none"):
            jax.eval_shape(mapped(partial(sampled_step, model=model, settings=settings)), state, KEY, placed(BATCH))

    settings, columns = game.SETTINGS.updated(optimizer="sgd"), PartitionSpec(None, "batch")

    def play(state, key, parts, axis_name=None):
        known = game.KNOWN._replace(same_time=parts[1], any_time=parts[2])
        players = dict(critic=game.CRITIC, generator=game.GENERATOR, settings=settings)
        return wgan_round(state, key, parts[0], known, **players, axis_name=axis_name)

    state, parts = game.initial(settings), placed((game.BATCHES, game.KNOWN.same_time, game.KNOWN.any_time), columns)
    chex.assert_trees_all_close(jax.jit(mapped(play, columns))(state, KEY, parts), game.play(settings), atol=1e-4)
    jax.eval_shape(play, state, KEY, parts)

    batch, history = SnapshotBatch.from_facts(random_facts(0, 8, times=1)), jnp.eye(8, 9, dtype=bool)
    params = randomised(jax.eval_shape(CyGNet((9, 3, 9), CyGNetSettings(dim=4)).init, KEY, batch.queries, history))
    slope = jax.jit(jax.grad(lambda *arguments: snapshot_step(*arguments).loss))
    with jax.set_mesh(mesh):
        on_mesh = slope(params, batch._replace(answer=placed(batch.answer)), placed(history))
    chex.assert_trees_all_close(on_mesh, slope(params, batch, history), atol=1e-5)


def test_shard_map_and_an_explicit_mesh_agree_with_one_device(request):
    code = "from tests.completion.test_composing import agree_on_four_devices; agree_on_four_devices()"
    four = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, "-c", code], check=True, cwd=request.config.rootpath, env=four)
