"""The weights that training starts from. `experiments/tally_pretraining.py` makes those that ship."""

from importlib import resources
from importlib.resources.abc import Traversable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PyTree

from tkg_jax._util.compiler import jit
from tkg_jax.tally import columns as col
from tkg_jax.tally.network import TallyScorer


def weights_file(forecasts: bool) -> Traversable:
    return resources.files("tkg_jax.tally") / "weights" / ("forecasting.npz" if forecasts else "completion.npz")


def pretrained_weights(forecasts: bool) -> PyTree:
    with weights_file(forecasts).open("rb") as file, np.load(file) as arrays:
        return unflatten_dict(dict(arrays), sep=".")


def save_weights(params: PyTree, file: Any) -> None:
    np.savez_compressed(file, **flatten_dict(jax.device_get(params), sep="."))


@jit
def random_weights(seed: int) -> PyTree:
    return TallyScorer().init(jax.random.key(seed), jnp.zeros((1, 2, col.COLUMNS)))
