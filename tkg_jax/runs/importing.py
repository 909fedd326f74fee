"""Making a run of weights that were trained elsewhere."""

import os
from collections.abc import Mapping
from typing import Any

from jaxtyping import PyTree

from tkg_jax.data.loading import Data
from tkg_jax.runs.loop import train
from tkg_jax.runs.run import Run
from tkg_jax.runs.setup import new_trainer
from tkg_jax.runs.weights import own_weights


def save_run(
    params: PyTree,
    data: Data,
    model: str,
    *,
    out: str | os.PathLike[str],
    reading: Mapping[str, Any] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Make a run of the weights from your own loop. They are validated, and kept as its epoch 0.

    Args:
        params: the model's variables, or a tree like a run's `params`.
        data: the graph whose ids they have, or whatever `load` takes. They count as trained on its training split.
        model: a name from `tkg-jax models`, or one that you have registered.
        out: the run's folder.
        reading: keywords of `load`.
        progress: print the validation MRR to standard error.
        **settings: those that the weights were made with, such as `dim`, where they are not the model's defaults.
            Give `train_on="all"` if the weights have seen every split.

    Returns:
        A run like any other. `train(..., resume=True)` trains it on.
    """
    trainer = new_trainer(model, data, reading or {}, settings)
    weights = own_weights(params, trainer)
    return train(trainer.graph, model, out=out, init=weights, progress=progress, on_epoch=lambda _: True, **settings)
