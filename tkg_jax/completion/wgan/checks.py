"""A check that a generator's draws follow its `log_prob`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from tkg_jax._util.plugins import load_installed
from tkg_jax.completion.models import SCORING_MODELS
from tkg_jax.completion.recipes import choose_settings
from tkg_jax.completion.scoring import Sizes
from tkg_jax.completion.wgan.generator import (
    GeneratorBatch,
    GeneratorModel,
    checked_log_prob,
    checked_sample,
)
from tkg_jax.completion.wgan.round import init_wgan, make_generator
from tkg_jax.data.graph import MAX_IDS

_SIZES = Sizes(entities=43, relations=2, times=2, dates=((2014, 1, 1), (2014, 7, 2)))
"""A prime number of entities shows mistakes in padding."""
_QUERIES = np.array([[0, 0, 0], [42, 3, 1], [7, 1, 1]])
_FORBIDDEN = np.array([[MAX_IDS, MAX_IDS], [3, 42], [0, MAX_IDS]])
_COPIES = 4000
_WEIGHT_SPREAD = 0.3
_STANDARD_ERRORS = 6


def check_generator(generator: str | type[GeneratorModel], **settings: Any) -> None:
    """Check that a generator draws each entity as often as its `log_prob` says, and that this has a gradient.

    It draws some thousand times for a few queries, with random weights, against a small TComplEx.

    Args:
        generator: a subclass of `GeneratorModel`, or the name of a registered one.
        **settings: changes to the wasserstein recipe, for a generator that reads them.
    """
    load_installed()
    model, small = SCORING_MODELS["tcomplex"], dict(recipe="wasserstein", generator_dim=4, generator=generator)
    chosen, critic = choose_settings(model, "", small | settings), model(_SIZES, dim=4)
    module, rng = make_generator(critic, chosen), np.random.default_rng(0)
    shapes = jax.eval_shape(partial(init_wgan, critic=critic, settings=chosen), jax.random.key(0))
    critic_params, params = jax.tree.map(
        lambda leaf: rng.normal(0, _WEIGHT_SPREAD, leaf.shape).astype(leaf.dtype),
        (shapes.critic.params, shapes.generator.params),
    )

    @jax.jit
    def measure(params: PyTree, critic_params: PyTree) -> tuple[Array, Float[Array, "rows entities"], PyTree]:
        subject, relation, time = jnp.tile(_QUERIES, (_COPIES, 1)).T
        keys, draw_keys = jax.random.split(jax.random.key(0), (2, len(subject)))
        batch = GeneratorBatch.of(subject, relation, time, critic.bind(critic_params), keys)
        batch = batch._replace(forbidden=jnp.tile(_FORBIDDEN, (_COPIES, 1)))
        drawn = checked_sample(module.bind(params), batch, draw_keys, 1)
        gradient = jax.grad(lambda params: checked_log_prob(module.bind(params), batch, drawn)[0, 0])(params)
        return drawn, checked_log_prob(module.bind(params), batch, batch.candidates.entities), gradient

    drawn, log_probs, gradient = jax.device_get(measure(params, critic_params))
    name, everyone = type(module).__name__, np.arange(_SIZES.entities)
    if len(strays := np.setdiff1d(drawn, everyone)):
        raise AssertionError(f"{name}.sample drew the id {strays[0]}, but there are {len(everyone)} entities.")
    by_copy = _COPIES, len(_QUERIES), len(everyone)
    found, expected = (values.reshape(by_copy).mean(axis=0) for values in (drawn == everyone, np.exp(log_probs)))
    tolerance = _STANDARD_ERRORS * np.sqrt(np.maximum(expected, 1 / _COPIES) / _COPIES)
    is_allowed = (everyone[:, None] != _FORBIDDEN[:, None]).all(axis=2)
    if len(wrong := np.argwhere(is_allowed & ~(np.abs(found - expected) <= tolerance))):
        query, entity = wrong[0]
        raise AssertionError(
            f"{name}.sample draws entity {entity} for query {query} with a probability of {found[query, entity]:.4f}, "
            f"but its log_prob says {expected[query, entity]:.4f}."
        )
    sizes = [np.abs(leaf).sum() for leaf in jax.tree.leaves(gradient)]
    if sizes and not 0 < sum(sizes) < np.inf:
        raise AssertionError(f"The gradient of {name}.log_prob has the size {sum(sizes)}, so it cannot learn.")
