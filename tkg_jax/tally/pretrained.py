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


def shipped_file(name: str) -> Traversable:
    """Return the file of the weights for `forecasting`, `completion` or `streams`.

    With `-sources` after its name, it is the record of what those weights have seen.
    """
    return resources.files("tkg_jax.tally") / "weights" / f"{name}.npz"


def load_shipped(name: str) -> PyTree:
    with shipped_file(name).open("rb") as file, np.load(file) as arrays:
        return unflatten_dict(dict(arrays), sep=".")


def save_arrays(nested: PyTree, file: Any) -> None:
    np.savez_compressed(file, **flatten_dict(jax.device_get(nested), sep="."))


@partial(jit, static_argnames=("scorer", "columns"))
def random_weights(seed: int, scorer: nn.Module = SCORERS["tally"], columns: int = col.COLUMNS) -> PyTree:
    return scorer.init(jax.random.key(seed), jnp.zeros((1, 1 + col.CANDIDATES, columns)))


def pretrained_weights(settings: TallySettings, forecasts: bool, columns: int) -> PyTree:
    """Return the shipped weights that suit a run whose evidence has so many columns."""
    if not forecasts or settings.span == col.USUAL_SPAN:
        return load_shipped("forecasting" if forecasts else "completion")
    weights = load_shipped("streams")
    # One layer reads a user's columns and then a stream's. Its rows for the user's start at 0.
    layer, users = weights["params"]["added"], columns - col.COLUMNS - len(col.STREAM_NAMES)
    layer["kernel"] = np.pad(layer["kernel"], ((users, 0), (0, 0)))
    return weights


def fits(shapes: PyTree, weights: PyTree) -> bool:
    """Return whether variables of these shapes have a place for each of the weights."""
    places = {path: array.shape for path, array in flatten_dict(shapes).items()}
    return all(places.get(path) == array.shape for path, array in flatten_dict(weights).items())


def starting_weights(settings: TallySettings, forecasts: bool, columns: int) -> PyTree:
    """Return the weights that a run starts from. Any layer that was not pretrained starts as its scorer says."""
    pretrained = pretrained_weights(settings, forecasts, columns) if settings.pretrained else {}
    if pretrained and settings.scorer == "tally" and (columns == col.COLUMNS or "added" in pretrained["params"]):
        return pretrained  # No layer is missing, so no initialiser need be compiled.
    weights = flatten_dict(random_weights(settings.seed, settings.scorer.function, columns))
    return unflatten_dict(weights | flatten_dict(pretrained))
