"""What a user's own forecaster is told when it is wrong."""

import flax.linen as nn
import jax.numpy as jnp
import pytest

import tkg_jax
from tests.helpers import graph_of, random_facts
from tkg_jax import TkgError
from tkg_jax.history import Answers
from tkg_jax.models import SCORING_MODELS, Forecaster, ProductModel, register


class Blind(Forecaster):
    def view(self):
        return Answers(self.entities)

    def encode(self, past):
        return None


class Plain(Blind):
    def setup(self):
        self.bias = self.param("bias", nn.initializers.zeros, self.entities)

    def query(self, encoded, asked):
        return asked.seen

    def match(self, encoded, query, candidates):
        return (query + self.bias)[:, candidates]


class Transposed(Plain):
    def match(self, encoded, query, candidates):
        return super().match(encoded, query, candidates).T


class Unsummed(Plain):
    def loss(self, past, batch):
        return batch.weight


class Unstarted(Plain):
    def advance(self, state, past):
        return jnp.append(state, 0)


class Swelling(Unstarted):
    def start(self):
        return jnp.zeros(3)


class Unset(Plain):
    settings: dict | None = None


@pytest.mark.parametrize(
    ("name", "model", "message"),
    [
        ("mine", Blind, "Blind lacks query, match"),
        ("mine", Unstarted, "Unstarted lacks start"),
        ("mine", Unset, "Unset lacks settings"),
        ("mine", ProductModel, "ProductModel lacks query"),
        ("mine", dict, "is no model"),
        ("mine", Plain(9, 6), "is no model"),
        ("regcn", Plain, "'regcn' belongs to a built-in"),
        ("taken", Transposed, "'taken' is taken by Plain"),
        ("taken", SCORING_MODELS["transe"], "'taken' is taken by Plain"),
    ],
)
@pytest.mark.usefixtures("own_registry")
def test_register_refuses_by_name(name, model, message):
    register("taken", Plain)
    with pytest.raises(TkgError, match=message) as refusal:
        register(name, model)
    assert "\n" not in str(refusal.value)
    register("taken", Plain)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Transposed, r"Transposed.match must return shape \(2, 9\), not \(9, 2\)"),
        (Unsummed, r"Unsummed.loss must return shape \(\), not \(2,\)"),
        (Swelling, r"Swelling.advance must return shape \(3,\), not \(4,\)"),
    ],
)
@pytest.mark.usefixtures("own_registry")
def test_a_wrong_shape_is_reported_before_anything_is_written(model, message, tmp_path):
    register("mine", model)
    with pytest.raises(TkgError, match=message):
        tkg_jax.train(graph_of(random_facts(0)), "mine", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
