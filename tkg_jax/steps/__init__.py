"""Pure functions, without input or output. They work without the training loop."""

from tkg_jax.steps.optimizers import amsgrad
from tkg_jax.steps.snapshot import SnapshotBatch, SnapshotOutput, snapshot_step

__all__ = ["SnapshotBatch", "SnapshotOutput", "amsgrad", "snapshot_step"]
