import pickle
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.completion.wgan import test_round as game
from tests.helpers import graph_of, random_facts, trainer_of, weights_of
from tkg_jax import TkgError
from tkg_jax.steps import TrainState, adagrad, evaluation_params, init_sampled, init_wgan, sampled_step, wgan_round
from tkg_jax.training.step import apply_gradients, gradient_over_devices

X, Y = np.random.default_rng(0).normal(size=(2, 6, 3)).astype(np.float32)
WEIGHTS = np.ones(3, np.float32)
FAMILIES = {
    "tally": ("tally", dict(batch_size=16, steps_per_epoch=2, epochs=1)),
    "forecaster": ("cygnet", dict(dim=4)),
    "adversarial": ("distmult", dict(dim=4, sampler="wgan", generator_optimizer="same")),
}


def loss_of(weights, x, y):
    return jnp.sum((x * weights - y) ** 4) / 50, None


def by_optax_alone(optimizer, keywords):
    def value_fn(weights):
        return loss_of(weights, X, Y)[0]

    value, grad = jax.value_and_grad(value_fn)(WEIGHTS)
    offered = dict(
        value=value, grad=grad, value_fn=value_fn, obj_fn=value_fn, grad_fn=lambda w, _: jax.grad(value_fn)(w)
    )
    updates, state = optimizer.update(
        grad, optimizer.init(WEIGHTS), WEIGHTS, **{name: offered[name] for name in keywords}
    )
    return TrainState(WEIGHTS + updates, state)


@pytest.mark.parametrize(
    ("optimizer", "keywords"),
    [
        (optax.chain(optax.polyak_sgd(), optax.contrib.reduce_on_plateau()), ["value"]),
        (optax.lbfgs(), ["value", "grad", "value_fn"]),
        (optax.contrib.sophia(0.1), ["obj_fn"]),
        (optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.1), opaque_mode=True), ["grad_fn"]),
    ],
)
def test_an_optimizer_gets_the_whole_batchs_loss_on_each_device(optimizer, keywords):
    def step(x, y):
        differentiate = gradient_over_devices(partial(loss_of, x=x, y=y), "devices")
        return apply_gradients(optimizer, TrainState(WEIGHTS, optimizer.init(WEIGHTS)), differentiate)[0]

    found = jax.jit(jax.vmap(step, axis_name="devices"))(X.reshape(2, 3, 3), Y.reshape(2, 3, 3))
    expected = jax.jit(partial(by_optax_alone, optimizer, keywords))()
    chex.assert_trees_all_close(
        found, jax.tree.map(lambda leaf: np.stack([leaf, leaf]), expected), rtol=1e-3, atol=1e-6
    )


def probe(rate):
    """An optimizer that moves nothing. Its state says how far the functions that it gets are from the numbers."""

    def update(updates, state, params, *, value, grad, value_fn, **_):
        again, gradients = jax.value_and_grad(value_fn)(params)
        error = abs(again - value) + optax.tree.norm(optax.tree.sub(gradients, grad))
        return optax.tree.zeros_like(updates), state + jnp.stack([error, abs(value), optax.tree.norm(grad)])

    return optax.GradientTransformationExtraArgs(lambda params: jnp.zeros(3), update)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_its_optimizer_the_loss_and_can_compute_it_again(family):
    model, settings = FAMILIES[family]
    trainer = trainer_of(model, graph_of(random_facts(0, 60)), optimizer=probe, **settings)
    state, _ = trainer.train_epoch(trainer.init(weights_of(trainer)), 1, lambda share: None)
    for error, loss, gradient in jax.tree.leaves(state.optimizer):
        assert error < 1e-3 * min(loss, gradient)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_optimizer_that_copies_the_weights_starts_from_those_that_are_given(family):
    model, settings = FAMILIES[family]
    trainer = trainer_of(model, graph_of(random_facts(0, 60)), optimizer=optax.contrib.schedule_free_sgd, **settings)
    params = weights_of(trainer)
    chex.assert_trees_all_close(jax.jit(lambda: evaluation_params(trainer.init(params)))(), params, atol=1e-5)


def test_a_state_is_never_stepped_by_another_optimizer():
    settings = game.SETTINGS.updated(sampler="uniform", loss="softmax", optimizer="adagrad")

    def made_with(optimizer):
        return jax.eval_shape(
            partial(init_sampled, model=game.CRITIC, settings=settings.updated(optimizer=optimizer)), game.KEY
        )

    def step(state, **optimizer):
        step = partial(sampled_step, model=game.CRITIC, settings=settings, **optimizer)
        return jax.eval_shape(step, state, game.KEY, game.FIRST)[0]

    own, slow = made_with(adagrad), made_with(lambda _: adagrad(1e-4))
    assert step(step(pickle.loads(pickle.dumps(own)))) == own
    assert step(TrainState(*slow), optimizer=adagrad(1e-4)) == own
    for state, optimizer, cause in (
        (TrainState(*slow), None, "Pass that optimizer as `optimizer=`"),
        (step(slow, optimizer=adagrad(1e-4)), None, "settings with another optimizer"),
        (own, optax.adam(0.1), "belongs to another optimizer"),
    ):
        with pytest.raises(TkgError, match=cause):
            step(state, optimizer=optimizer)

    parts = dict(critic=game.CRITIC, generator=game.GENERATOR, settings=game.SETTINGS)
    players = jax.eval_shape(partial(init_wgan, **parts), game.KEY)
    with pytest.raises(TkgError, match="`generator_optimizer=`"):
        by_hand = players._replace(generator=TrainState(*players.generator))
        jax.eval_shape(partial(wgan_round, **parts), by_hand, game.KEY, game.BATCHES, game.KNOWN)


def test_lookahead_is_refused_with_a_remedy():
    optimizer = optax.lookahead(optax.sgd(0.1), 2, 0.5)
    with pytest.raises(TkgError, match="average_weights"):
        apply_gradients(optimizer, TrainState(WEIGHTS, optimizer.init(WEIGHTS)), None)
