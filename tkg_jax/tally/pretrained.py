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


def shipped_file(forecasts: bool, ending: str = "") -> Traversable:
    """Return the file of a task's weights, or with the ending `-sources`, the record of what they have seen."""
    return resources.files("tkg_jax.tally") / "weights" / f"{'forecasting' if forecasts else 'completion'}{ending}.npz"


def load_pretrained(forecasts: bool, ending: str = "") -> PyTree:
    with shipped_file(forecasts, ending).open("rb") as file, np.load(file) as arrays:
        return unflatten_dict(dict(arrays), sep=".")


def save_arrays(nested: PyTree, file: Any) -> None:
    np.savez_compressed(file, **flatten_dict(jax.device_get(nested), sep="."))


@jit
def random_weights(seed: int) -> PyTree:
    return TallyScorer().init(jax.random.key(seed), jnp.zeros((1, 2, col.COLUMNS)))
