"""Every setting changes the results that it should, and no others."""

from dataclasses import fields
from functools import cache, partial

import jax
import numpy as np
import pytest

from tests.completion.wgan.test_round import CRITIC, FIRST, KEY, KNOWN, ONE_BATCH, compiled
from tests.helpers import float64, graph_of, random_facts, randomised, trainer_of
from tkg_jax._util.settings import Placeholder, Settings
from tkg_jax.completion.step import critic_optimizer
from tkg_jax.steps import CompletionSettings, init_sampled, init_wgan, sampled_step


def start(init, settings, **model):
    """Random weights and an optimizer at rest, with nothing compiled."""
    shapes = jax.eval_shape(partial(init, settings=settings, **model), KEY)

    def fill(player):
        at_rest = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), player.optimizer)
        return player._replace(params=randomised(player.params), optimizer=at_rest)

    return jax.tree.map(fill, shapes, is_leaf=lambda node: hasattr(node, "optimizer"))


def one_step(**changes):
    settings = CompletionSettings(**dict(sampler="uniform", negatives=2) | changes)
    state, info = sampled_step(start(init_sampled, settings, model=CRITIC), KEY, FIRST, model=CRITIC, settings=settings)
    return {"loss": info.loss, "critic": state.params}


def one_round(**changes):
    settings = CompletionSettings(**dict(sampler="wgan", negatives=2, generator_dim=2, optimizer="sgd") | changes)
    state = start(init_wgan, settings, critic=CRITIC)
    state, info = compiled(settings, generator=None)(state, KEY, ONE_BATCH, KNOWN.of(np.arange(1)))
    return {"loss": info.loss, "critic": state.critic.params, "generator": state.generator.params}


def one_epoch(**changes):
    """What the trainer hands to its loop."""
    trainer = trainer_of("tcomplex", graph_of(random_facts(0)), **dict(dim=2, batch_size=16) | changes)
    (steps,) = trainer.steps(trainer.shapes(), 1)
    (plan,) = steps.plans
    optimizer, one = critic_optimizer(trainer.settings, 100), np.ones(1, np.float32)
    first_update, _ = optimizer.update(one, optimizer.init(one))
    return {"batches": plan.example, "length": steps.hyperparameters.total_steps, "rate": first_update}


STEP, ROUND = {"loss", "critic"}, {"loss", "critic", "generator"}
EFFECTS = {
    # The setting: where it acts, under which others, its new value, and the results that change.
    "recipe": (one_epoch, {}, "paper", {"batches", "length", "rate"}),
    "epochs": (one_epoch, {}, 3, {"length"}),
    "seed": (one_epoch, {}, 1, {"batches"}),
    "batch_size": (one_epoch, {}, 32, {"batches", "length"}),
    "both_sides": (one_epoch, {}, False, {"batches", "length"}),
    "batch_by_time": (one_epoch, {}, True, {"batches", "length"}),
    "schedule": (one_epoch, {}, "cosine", {"rate"}),
    "critic_steps": (one_epoch, dict(sampler="wgan"), 2, {"batches"}),
    "sampler": (one_step, {}, "frequency", STEP),
    "negatives": (one_step, {}, 1, STEP),
    "hard_negatives": (one_step, dict(sampler="shared", negatives=4), 1, STEP),
    "adversarial_scale": (one_step, dict(sampler="self-adversarial"), 3, STEP),
    "loss": (one_step, {}, "logistic", STEP),
    "margin": (one_step, dict(loss="logistic"), 2, STEP),
    "lipschitz": (one_step, dict(loss="wasserstein", constraint="clip"), 0.01, STEP),
    "n3": (one_step, {}, 0.5, STEP),
    "smoothness": (one_step, {}, 0.5, STEP),
    "constraint": (one_step, {}, "norm", {"critic"}),
    "bound": (one_step, dict(constraint="clip"), 0.1, {"critic"}),
    "bounds": (one_step, dict(constraint="clip"), "time:0.1", {"critic"}),
    "optimizer": (one_step, {}, "sgd", {"critic"}),
    "learning_rate": (one_step, {}, 0.2, {"critic"}),
    "uniform_share": (one_step, dict(sampler="frequency"), 0.5, STEP),
    "correct_proposal": (one_step, dict(sampler="frequency"), True, STEP),
    "generator": (one_round, {}, "kbgan", ROUND),
    "backbone": (one_round, {}, "critic", ROUND),
    "generator_dim": (one_round, {}, 3, ROUND),
    "generator_optimizer": (one_round, {}, "adagrad", {"generator"}),
    "generator_learning_rate": (one_round, {}, 0.2, {"generator"}),
    "generator_gradient": (one_round, {}, "exact", {"generator"}),
    "relaxation": (one_round, {}, "drawn", {"generator"}),
    "temperature": (one_round, {}, 3, {"generator"}),
    "entropy_bonus": (one_round, {}, 0.5, {"generator"}),
    "generator_candidates": (one_round, {}, 4, ROUND),
    "standardise": (one_round, dict(relaxation="drawn"), True, {"generator"}),
    "mask": (one_round, {}, "any-time", ROUND),
}


@cache
def result(run, **changes):
    return {name: jax.tree.leaves(float64(tree)) for name, tree in run(**changes).items()}


def agree(ones, others):
    pairs = list(zip(ones, others, strict=False))
    return all(one.shape == other.shape and np.allclose(one, other, atol=1e-6) for one, other in pairs)


def test_the_table_lists_every_setting_but_the_loops_own():
    assert {field.name for field in fields(CompletionSettings)} == EFFECTS.keys() | vars(Settings()).keys()


@pytest.mark.parametrize("name", EFFECTS)
def test_a_setting_changes_what_it_should_and_nothing_else(name):
    run, others, value, expected = EFFECTS[name]
    before, after = result(run, **others), result(run, **others | {name: value})
    assert {key for key in before if not agree(before[key], after[key])} == expected


def test_a_module_gets_no_value_in_place_of_a_traced_number():
    settings = CompletionSettings(n3=0.3, learning_rate=0.2)
    static = settings.for_modules()
    assert (static.n3, static.learning_rate, static.smoothness) == (Placeholder.TRACED, Placeholder.TRACED, 0)
    assert static == settings.updated(n3=0.1, seed=4).for_modules() != settings.updated(n3=0).for_modules()
    assert static.with_rates(**settings.traced_values()) == settings.updated(**vars(Settings()))


def test_settings_are_a_pytree_of_their_traced_numbers():
    settings = CompletionSettings(n3=0.25, seed=4, loss="margin")
    assert jax.tree.map(lambda number: number, settings) == settings
    assert jax.tree.leaves(settings) == list(settings.traced_values().values())
    stacked = jax.tree.map(lambda *numbers: np.array(numbers), settings, settings.updated(n3=0.5))
    assert jax.vmap(lambda each: 2 * each.n3)(stacked).tolist() == [0.5, 1]
