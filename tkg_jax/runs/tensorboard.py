"""A run's log, for TensorBoard."""

import shutil
import tempfile
from pathlib import Path

from tkg_jax._util.errors import import_extra
from tkg_jax._util.files import writing_whole
from tkg_jax.runs.folder import Log


def write_tensorboard(folder: Path, log: Log, *, afresh: bool = False) -> None:
    """Add these epochs, or with `afresh` replace all by them."""
    summary = import_extra("tensorboard.summary", "tensorboard")
    if afresh:
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    # The writer appends as it goes, so its file joins the others only when it is closed.
    with tempfile.TemporaryDirectory() as scratch:
        writer = summary.Writer(scratch)
        for entry in log:
            figures = entry | {f"valid/{name}": value for name, value in entry.get("valid", {}).items()}
            for name, value in figures.items():
                if isinstance(value, float):
                    writer.add_scalar(name, value, entry["epoch"])
        writer.close()
        for events in Path(scratch).iterdir():
            with writing_whole(folder / events.name) as path:
                shutil.copyfile(events, path)
