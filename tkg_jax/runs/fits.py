"""The fitted probabilities of events that a finished run inherits from the run that it was made from."""

import json
from pathlib import Path

import numpy as np

from tkg_jax._util.errors import TkgError, warn_of
from tkg_jax._util.files import writing_whole
from tkg_jax.events.calibration import ALL_FEATURES, GAPS, LENGTHS, Fits
from tkg_jax.runs.folder import FORMAT
from tkg_jax.runs.migrate import migrate_fits
from tkg_jax.tasks import Task

_FILE = "chances.json"


def save_fits(folder: Path, fits: Fits) -> None:
    gaps, lengths = GAPS[: fits.shape[0]].tolist(), LENGTHS[: fits.shape[1]].tolist()
    with writing_whole(folder / _FILE) as path:
        path.write_text(json.dumps(dict(gaps=gaps, lengths=lengths, weights=fits.tolist(), format=FORMAT)))


def read_fits(folder: Path, task: Task) -> Fits | None:
    """Return the fits that a run has inherited, or None if it is to make its own."""
    if task.holds_out:
        return None
    remedy = f"Make it with `tkg-jax finish RUN --out {folder}`, from a run with a validation split."
    try:
        fields = json.loads((folder / _FILE).read_bytes())
        fits = np.array(fields["weights"], float).reshape(len(fields["gaps"]), len(fields["lengths"]), -1)
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        raise TkgError(f"{folder} has trained on all facts, and has no sound {_FILE}. {remedy}") from None
    if (migrated := migrate_fits(fields, fits, task.graph, ALL_FEATURES)) is None:
        refitted = "the probabilities are fitted anew, on facts that trained the run, and may be too high"
        warn_of([f"{folder / _FILE} is out of date, so {refitted}. {remedy}"])
    return migrated
