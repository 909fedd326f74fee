"""Training once more with chosen settings, on all the facts."""

import os
import warnings
from dataclasses import asdict
from typing import Any

import optax

from tkg_jax.runs.fits import save_fits
from tkg_jax.runs.loop import train
from tkg_jax.runs.run import Run, RunOrPath, ready_to_answer
from tkg_jax.runs.weights import starting_weights


def finish(run: RunOrPath, *, out: str | os.PathLike[str], progress: bool = True, **settings: Any) -> Run:
    """Train a new run on all of a run's facts, with its settings and starting weights, up to its best epoch.

    The new run can forecast and predict, but has nothing left to be evaluated on.

    Args:
        run: a run with a validation split, or its folder. It stays as it is.
        out: the new run's folder. A run that was stopped there goes on.
        progress: print a line per epoch to standard error.
        **settings: changes, as for `train`. An Optax object that the run was given must be passed again.
    """
    run = ready_to_answer(run)
    run.task.require_finishable()
    # Event probabilities can be calibrated only while some facts are held out.
    fits = run.event_forecaster.calibration.all_fits(run.graph.num_times) if run.forecasts_events else None
    own: dict[str, Any] = asdict(run.settings)
    own |= {"epochs": max(run.best_epoch, run.trainer.first_epoch), "train_on": "all"}
    if weights := starting_weights(run):
        own |= {"init": weights, "allow_overlap": True}  # The run passed the leakage check, or waived it.
    if isinstance(settings.get("optimizer"), optax.GradientTransformation):
        del own["learning_rate"], own["schedule"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The setting .* has no effect")  # The user did not choose these.
        final = train(run.graph, run.model, out=out, resume=True, progress=progress, **own | settings)
    if fits is not None:
        save_fits(final.path, fits)
    return final
