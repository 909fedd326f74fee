"""Generators other than the paper's: KBGAN, a user's, and those that are refused."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tkg_jax
from tests.completion.wgan import test_round as game
from tests.helpers import float64, graph_of, random_facts, randomised
from tkg_jax import TkgError
from tkg_jax._util.plugins import REGISTERED
from tkg_jax.completion.wgan.generator import GeneratorBatch
from tkg_jax.completion.wgan.kbgan import KBGAN
from tkg_jax.models import SCORING_MODELS, Generator, GeneratorModel
from tkg_jax.steps import register_generator
from tkg_jax.testing import check_generator

pytestmark = pytest.mark.filterwarnings("ignore::tkg_jax.TkgWarning")


class Popular(GeneratorModel):
    @nn.compact
    def log_probs(self, batch):
        return nn.log_softmax(self.param("logits", nn.initializers.zeros, (batch.critic.sizes.entities,)))

    def sample(self, batch, keys, count):
        log_probs = self.log_probs(batch)
        return jax.vmap(lambda key: jax.random.categorical(key, log_probs, shape=(count,)))(keys)

    def log_prob(self, batch, entities):
        return jnp.broadcast_to(self.log_probs(batch)[entities], (len(batch.subject), entities.shape[1]))


class Uneven(Generator):
    def __call__(self, batch, entities):
        return super().__call__(batch, entities) + entities % 3


def changed(**methods):
    return type("Changed", (Popular,), methods)


def train(out, **changes):
    settings = dict(recipe="wasserstein", dim=4, epochs=1, batch_size=32, progress=False) | changes
    return tkg_jax.train(graph_of(random_facts(0)), "distmult", out=out, **settings)


@pytest.mark.parametrize(("generator", "settings"), [(Uneven, {}), ("kbgan", dict(generator_candidates=3))])
def test_draws_follow_log_prob(generator, settings):
    check_generator(generator, **settings)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        (dict(sample=lambda *given: Popular.sample(*given) // 2), "draws entity 0 .* but its log_prob says"),
        (dict(sample=lambda *given: Popular.sample(*given) + 1), "drew the id 43"),
        (dict(log_prob=lambda *given: jax.lax.stop_gradient(Popular.log_prob(*given))), "cannot learn"),
    ],
)
def test_the_check_finds_a_wrong_generator(methods, message):
    with pytest.raises(AssertionError, match=message):
        check_generator(changed(**methods))


def test_kbgan_follows_the_softmax_of_its_backbone_within_each_querys_pool():
    generator = KBGAN(SCORING_MODELS["distmult"](game.SIZES, dim=2), pool=3)
    params, (subject, relation, _, time, _) = randomised(game.generator_shapes(generator), scale=1), game.FIRST

    @jax.jit
    def measure(params):
        batch = GeneratorBatch.of(subject, relation, time, game.CRITIC, jax.random.split(game.KEY, 8))
        pool = generator.bind(params)._pool(batch)[0]
        return pool, generator.bind(params).log_prob(batch, pool)

    (pool, log_probs), tables = measure(params), float64(params)["params"]["backbone"]
    odds = np.exp(
        np.einsum("bd,bd,bkd->bk", tables["entity"][subject], tables["relation"][relation % 3], tables["entity"][pool])
    )
    assert len(np.unique(pool, axis=0)) > 1
    np.testing.assert_allclose(np.exp(log_probs), odds / odds.sum(axis=1, keepdims=True) / 3, rtol=1e-4)


def test_the_critic_ignores_a_forbidden_draw_and_fails_on_one_out_of_range():
    generator = changed(sample=lambda self, batch, keys, count: jnp.tile(jnp.arange(count), (len(keys), 1)))()
    state = game.initial()
    state = state._replace(generator=state.generator._replace(params=randomised(game.generator_shapes(generator))))
    weight = game.proposed(state, game.SETTINGS.updated(negatives=game.N + 1), generator).negatives.weight
    np.testing.assert_array_equal(weight[:, :-1], ~game.true_answers(any_time=False))
    assert np.isnan(weight[:, -1]).all()


def test_a_registered_generator_is_saved_resumes_and_is_named_if_absent(tmp_path, own_registry):
    register_generator("popular", Popular)
    first = np.array(train(tmp_path, generator="popular").params["generator"]["params"]["logits"])
    run = tkg_jax.train(None, out=tmp_path, resume=True, epochs=2, progress=False)
    assert first.any() and len(run.log) == 2
    del REGISTERED["generator", "popular"]
    with pytest.raises(TkgError, match="needs the generator 'popular', a plug-in"):
        tkg_jax.open_run(tmp_path)


@pytest.mark.parametrize(
    ("generator", "changes", "message"),
    [
        (int, {}, "no generator's class"),
        (type("Half", (GeneratorModel,), dict(sample=Popular.sample)), {}, "Half lacks log_prob"),
        (changed(sample=lambda *given: Popular.sample(*given).T), {}, r"sample must .* \(2, 3\), not int32 \(3, 2\)"),
        (changed(log_prob=lambda *given: Popular.log_prob(*given)[0]), {}, r"log_prob must .* \(2, 3\), not \(3,\)"),
        (
            changed(log_prob=lambda self, batch, entities: self.log_probs(batch)[entities]),
            dict(generator_gradient="exact"),
            r"given entities of shape \(1, 9\), that is \(32, 9\), not \(1, 9\)",
        ),
        (
            Popular,
            dict(generator_gradient=lambda given: given.scores()),
            r"two arrays of shape \(32,\), not \(32, 16\)",
        ),
        (Popular, dict(generator=Popular), "register_generator"),
        (Popular, dict(generator="kbgan", backbone="critic"), "Set backbone to distmult"),
    ],
)
def test_a_wrong_part_is_named_before_anything_is_written(tmp_path, own_registry, generator, changes, message):
    with pytest.raises(TkgError, match=message):
        register_generator("mine", generator)
        train(tmp_path / "run", **{"generator": "mine"} | changes)
    assert not (tmp_path / "run").exists()
