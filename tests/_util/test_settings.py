import copy
import json
import pickle

import chex
import optax

import tkg_jax
from tests.helpers import graph_of, random_facts
from tkg_jax.steps import CompletionSettings, register_optimizer


def test_settings_keep_the_part_that_their_name_had(own_registry):
    register_optimizer("mine", optax.lion)
    before = CompletionSettings(optimizer="mine")
    register_optimizer("mine", optax.adam)
    assert before.optimizer.function is before.updated(epochs=1).optimizer.function is optax.lion
    assert before != CompletionSettings(optimizer="mine")
    assert json.loads(json.dumps(vars(before)))["optimizer"] == before.optimizer == "mine"
    assert pickle.loads(pickle.dumps(before)) == copy.deepcopy(before) == before


def test_a_run_inside_another_leaves_its_optimizer_alone(tmp_path):
    def train(name, optimizer, on_epoch=None):
        options = dict(dim=8, epochs=2, progress=False, optimizer=optimizer, on_epoch=on_epoch)
        return tkg_jax.train(graph_of(random_facts(0)), "distmult", out=tmp_path / name, **options)

    def train_another(entry):
        train(f"inner{entry['epoch']}", standing_still)

    moving, standing_still = optax.sgd(10.0), optax.sgd(0.0)
    chex.assert_trees_all_equal(train("outer", moving, train_another).params, train("alone", moving).params)
