import chex
import jax
import numpy as np
import pytest

from tests.helpers import randomised
from tkg_jax.completion import step as sampled
from tkg_jax.completion.sparse import suits_sparse_updates
from tkg_jax.models import SCORING_MODELS, Sizes
from tkg_jax.steps import CompletionSettings, Examples, TrainState

SIZES = Sizes(101, 3, 4)
# Entity 5 is touched three times, and the last entity once.
BATCH = Examples(*np.array([[5, 5, 100, 0], [0, 4, 2, 1], [2, 3, 5, 0], [0, 1, 2, 3]]), np.array([1.0, 1, 1, 0]))


@pytest.mark.parametrize(
    ("name", "changes"),
    [("distmult", {"n3": 0.1}), ("ttranse", {"constraint": "norm", "smoothness": 1}), ("tero", {"optimizer": "sgd"})],
)
def test_updating_the_touched_rows_equals_updating_all(name, changes, monkeypatch):
    model, settings = SCORING_MODELS[name](SIZES, dim=4), CompletionSettings(sampler="uniform", negatives=6, **changes)
    shapes = jax.eval_shape(model.init, jax.random.key(0), *BATCH[:2], BATCH.time, BATCH.answer[:, None])
    params = sampled.constrain(randomised(shapes), settings)
    assert suits_sparse_updates(model, params, settings, 32)
    assert not suits_sparse_updates(model, params, settings.updated(optimizer="adam"), 32)

    def three_steps():
        state = TrainState(params, sampled.critic_optimizer(settings).init(params))
        step = jax.jit(lambda state, key: sampled.sampled_step(state, key, BATCH, model=model, settings=settings))
        for key in jax.random.split(jax.random.key(0), 3):
            state, sums = step(state, key)
        return state, sums

    sparse = three_steps()
    monkeypatch.setattr(sampled, "suits_sparse_updates", lambda *_: False)
    chex.assert_trees_all_close(sparse, three_steps(), atol=1e-5)
