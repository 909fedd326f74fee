from functools import partial

import chex
import jax
import numpy as np
import optax
import pytest

from tests.helpers import graph_of, random_facts, randomised, trainer_of
from tkg_jax._util.progress import ignore_progress
from tkg_jax.completion import step as sampled
from tkg_jax.completion.objective import constrain, unconstrained
from tkg_jax.completion.sparse import TouchedRows, suits_sparse_updates
from tkg_jax.models import SCORING_MODELS, Sizes
from tkg_jax.steps import CompletionSettings, Examples, TrainState, adagrad, average_weights
from tkg_jax.training.optimizers import with_objects_as_parts
from tkg_jax.training.step import SettingsState

KEY = jax.random.key(0)
# Entity 5 is touched three times, and the last entity once.
BATCH = Examples(*np.array([[5, 5, 100, 0], [0, 4, 2, 1], [2, 3, 5, 0], [0, 1, 2, 3]]), np.array([1.0, 1, 1, 0]))
LATE = optax.linear_schedule(0, 0.1, 10, transition_begin=50)


def build(name, entities=101):
    model = SCORING_MODELS[name](Sizes(entities, 3, 4).with_edges(random_facts(0)), dim=4)
    return model, randomised(jax.eval_shape(model.init, KEY, *BATCH[:2], BATCH.time, BATCH.answer[:, None]))


@pytest.fixture
def row_counts(monkeypatch):
    """Of the whole tables from which a step has taken its touched rows."""
    counts = []

    class Counted(TouchedRows):
        def take(self, state):
            counts.append(len(self.row_of))
            return super().take(state)

    monkeypatch.setattr(sampled, "TouchedRows", Counted)
    return counts


@pytest.mark.parametrize(
    ("name", "changes", "optimizer"),
    [
        ("ttranse", {"constraint": "norm", "smoothness": 1, "n3": 0.1}, adagrad(0.1)),
        ("distmult", {}, optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(optax.cosine_decay_schedule(1, 5)))),
    ],
)
def test_updating_the_touched_rows_equals_updating_all(name, changes, optimizer, monkeypatch, row_counts):
    (model, params), settings = build(name), CompletionSettings(sampler="uniform", negatives=6, **changes)
    params = constrain(params, settings.constraint, 1, "")

    def three_steps():
        step = partial(sampled.sampled_step, batch=BATCH, model=model, settings=settings, optimizer=optimizer)
        return jax.lax.scan(step, TrainState(params, optimizer.init(params)), jax.random.split(KEY, 3))

    sparse = three_steps()
    monkeypatch.setattr(sampled, "suits_sparse_updates", lambda *_: False)
    chex.assert_trees_all_close(sparse, three_steps(), atol=1e-5)
    assert row_counts == [101]


@pytest.mark.parametrize(
    ("make", "suits"),
    [
        (optax.adagrad, True),
        (optax.adam, False),
        (optax.contrib.schedule_free_sgd, False),
        (optax.polyak_sgd, False),
        (lambda rate: optax.chain(optax.sgd(0.1), average_weights(rate)), False),
        (lambda rate: optax.sgd(0.1, momentum=rate), False),
        (lambda rate: optax.rmsprop(0.1, decay=rate), False),
        (lambda rate: optax.chain(optax.add_decayed_weights(1e-9), optax.sgd(LATE)), False),
        (lambda rate: optax.chain(optax.scale_by_param_block_norm(), optax.sgd(rate)), False),
        (lambda rate: optax.flatten(optax.adagrad(rate)), False),
    ],
)
def test_an_optimizer_is_judged_by_what_it_does_even_with_a_traced_number(make, suits):
    model, params = build("distmult")

    def check(number):
        optimizer = make(number)
        assert (
            suits_sparse_updates(model, TrainState(params, optimizer.init(params)), optimizer, unconstrained) == suits
        )

    jax.eval_shape(check, 0.9)


def test_all_rows_are_updated_under_a_graph_encoder_or_a_users_constraint_or_if_most_are_touched(row_counts):
    uniform = CompletionSettings(sampler="uniform", negatives=6, optimizer="sgd")
    centred = uniform.updated(constraint=lambda table, bound: table - table.mean(axis=0))
    for name, entities, settings in (
        ("rgcn", 99, uniform),
        ("distmult", 98, centred),
        ("distmult", 63, uniform),
        ("distmult", 64, uniform),
    ):
        model, params = build(name, entities)
        step = partial(sampled.sampled_step, model=model, settings=settings)
        jax.eval_shape(step, SettingsState(params, optax.sgd(1).init(params)), KEY, BATCH)
    assert row_counts == [64]


@pytest.mark.parametrize("changes", [{"schedule": "cosine"}, {"optimizer": optax.adagrad(LATE)}])
def test_training_stays_sparse_with_a_schedule_or_an_optimizer_object(changes, row_counts):
    graph, small = graph_of(random_facts(0, entities=99), entities=99), dict(dim=4, batch_size=4, negatives=2)
    trainer = trainer_of("distmult", graph, sampler="uniform", **small, **with_objects_as_parts(changes))
    state = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), trainer.shapes())
    trainer.train_epoch(state, 1, ignore_progress)
    assert row_counts == [99]
