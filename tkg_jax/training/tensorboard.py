"""A run's log, for TensorBoard."""

import shutil
from pathlib import Path

from tkg_jax.errors import import_extra
from tkg_jax.training.run_folder import Log


def write_tensorboard(folder: Path, log: Log, first_epoch: int) -> None:
    """Write the epochs from `first_epoch` on. From epoch 1, it starts afresh."""
    summary = import_extra("tensorboard.summary", "tensorboard")
    if first_epoch == 1:
        shutil.rmtree(folder, ignore_errors=True)
    writer = summary.Writer(str(folder))
    for entry in log[first_epoch - 1 :]:
        figures = entry | {f"valid/{name}": value for name, value in entry.get("valid", {}).items()}
        for name, value in figures.items():
            if isinstance(value, float):
                writer.add_scalar(name, value, entry["epoch"])
    writer.close()
