"""The weights that training starts from. `experiments/tally_pretraining.py` makes those that ship."""

from functools import partial
from importlib import resources
from importlib.resources.abc import Traversable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PyTree

from tkg_jax._util.compiler import jit
from tkg_jax.tally import columns as col
from tkg_jax.tally.network import SCORERS
from tkg_jax.tally.settings import TallySettings


def shipped_file(forecasts: bool, ending: str = "") -> Traversable:
    """Return the file of a task's weights, or with the ending `-sources`, the record of what they have seen."""
    return resources.files("tkg_jax.tally") / "weights" / f"{'forecasting' if forecasts else 'completion'}{ending}.npz"


def load_pretrained(forecasts: bool, ending: str = "") -> PyTree:
    with shipped_file(forecasts, ending).open("rb") as file, np.load(file) as arrays:
        return unflatten_dict(dict(arrays), sep=".")


def save_arrays(nested: PyTree, file: Any) -> None:
    np.savez_compressed(file, **flatten_dict(jax.device_get(nested), sep="."))


@partial(jit, static_argnames=("scorer", "columns"))
def random_weights(seed: int, scorer: nn.Module = SCORERS["tally"], columns: int = col.COLUMNS) -> PyTree:
    return scorer.init(jax.random.key(seed), jnp.zeros((1, 1 + col.CANDIDATES, columns)))


def fits_pretrained(shapes: PyTree) -> bool:
    """Return whether variables of these shapes have a place for each of the pretrained weights."""
    places = {path: array.shape for path, array in flatten_dict(shapes).items()}
    return all(places.get(path) == array.shape for path, array in flatten_dict(load_pretrained(True)).items())


def starting_weights(settings: TallySettings, forecasts: bool, columns: int) -> PyTree:
    """Return the weights that a run starts from. Any layer that was not pretrained starts as its scorer says."""
    if settings.pretrained and settings.scorer == "tally" and columns == col.COLUMNS:
        return load_pretrained(forecasts)
    weights = flatten_dict(random_weights(settings.seed, settings.scorer.function, columns))
    return unflatten_dict(weights | flatten_dict(load_pretrained(forecasts) if settings.pretrained else {}))
