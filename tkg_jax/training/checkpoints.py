"""Saving and restoring trees of arrays with Orbax."""

import zlib
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from jaxtyping import PyTree

from tkg_jax.errors import TkgError

Fit = Callable[[str, np.ndarray], np.ndarray]
"""Changes a saved array, given its name, to the shape that is wanted now."""


def save(path: Path, tree: PyTree) -> None:
    """Write the tree as host arrays, so that any number of devices can read it. Returns when it is on disk."""
    leaves = named(jax.device_get(tree))
    _checkpointer().save(path.absolute(), leaves | {"checksum": _checksum(leaves)}, force=True)
    # Orbax writes the absolute path into this marker, though only its presence matters.
    (path / "commit_success.txt").write_text("")


def restore(path: Path, like: PyTree, fit: Fit | None = None) -> PyTree:
    """Read a tree with the structure and shapes of `like`."""
    leaves = _checkpointer().restore(path.absolute())
    if leaves.pop("checksum") != _checksum(leaves):
        raise TkgError("its checksum is wrong")
    expected = named(like)
    if fit:
        leaves = {name: fit(name, leaf) for name, leaf in leaves.items()}
    if {name: leaf.shape for name, leaf in leaves.items()} != {n: leaf.shape for n, leaf in expected.items()}:
        raise TkgError("its arrays do not fit the run's settings")
    return jax.tree.unflatten(jax.tree.structure(like), [jax.device_put(leaves.pop(n)) for n in expected])


def _checkpointer() -> ocp.Checkpointer:
    # Every host holds the whole state, so none waits for another.
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    # Trained weights hardly compress, and trying costs seconds per epoch.
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def named(tree: PyTree) -> dict[str, np.ndarray]:
    paths = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in paths}


def _checksum(leaves: dict[str, np.ndarray]) -> np.ndarray:
    checksum = 0
    for name in sorted(leaves):
        checksum = zlib.crc32(np.ascontiguousarray(leaves[name]).data, checksum)
    return np.array(checksum, np.uint32)
