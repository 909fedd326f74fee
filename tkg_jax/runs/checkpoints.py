"""Saving and restoring trees of arrays with Orbax."""

import logging
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jaxtyping import PyTree

from tkg_jax._util.errors import require


def save(path: Path, leaves: dict[str, np.ndarray]) -> None:
    """Host arrays, so that any number of devices can read them. Returns when they are on disk."""
    try:
        with _without_orbaxs_log():
            _checkpointer().save(path.absolute(), leaves | {"checksum": _checksum(leaves)}, force=True)
    except (ValueError, OSError) as error:
        # TensorStore reports the system's error, such as a full disk, only in the text of a ValueError.
        found = re.search(r"os_error_code='(\d+)'", str(error))
        if number := int(found[1]) if found else getattr(error, "errno", None):
            raise OSError(number, os.strerror(number), str(path)) from error
        raise
    # Orbax writes the absolute path into this marker, though only its presence matters.
    (path / "commit_success.txt").write_text("")


def load(path: Path) -> dict[str, np.ndarray]:
    with _without_orbaxs_log():
        leaves = _checkpointer().restore(path.absolute())
    require(leaves.pop("checksum") == _checksum(leaves), "its checksum is wrong")
    return leaves


@contextmanager
def _without_orbaxs_log() -> Iterator[None]:
    """Each of its threads logs the traceback of an error that it then raises anyway."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    _ignore_late_callbacks()
    logging.getLogger("absl").addFilter(drop)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(drop)


@cache
def _ignore_late_callbacks() -> None:
    """After an error, TensorStore's other reads and writes end at any later time, and find Orbax's loop closed."""
    report = sys.unraisablehook

    def report_others(unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.object is not None or str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    sys.unraisablehook = report_others


def _checkpointer() -> ocp.Checkpointer:
    # Every host holds the whole state, so none waits for another.
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    # Trained weights hardly compress, and trying costs seconds per epoch.
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def named(tree: PyTree) -> dict[str, Any]:
    paths = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in paths}


def _checksum(leaves: dict[str, np.ndarray]) -> np.ndarray:
    checksum = 0
    for name in sorted(leaves):
        checksum = zlib.crc32(np.ascontiguousarray(leaves[name]).data, checksum)
    return np.array(checksum, np.uint32)
