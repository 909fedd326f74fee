"""Saving and loading named arrays with Orbax, and saving an epoch while the next one trains."""

import asyncio
import logging
import os
import re
import zlib
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jaxtyping import PyTree

from tkg_jax._util.errors import require
from tkg_jax._util.progress import Report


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

    logging.getLogger("absl").addFilter(drop)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(drop)


class _PatientHandler(ocp.type_handlers.NumpyHandler):
    """Raises one array's error only when the other arrays are done.

    Orbax closes its event loop at the first error, and each read or write that ends later would print a traceback.
    """

    def __init__(self) -> None:
        super().__init__()
        self._tasks: list[asyncio.Task[Any]] = []

    async def deserialize(self, infos: Sequence[Any], args: Sequence[Any]) -> list[np.ndarray]:
        read = super().deserialize
        reads = (self._patiently(read([info], [arg])) for info, arg in zip(infos, args, strict=True))
        return [array for (array,) in await asyncio.gather(*reads)]

    async def _open_and_write(self, *arguments: Any) -> None:
        await self._patiently(super()._open_and_write(*arguments))

    async def _patiently(self, work: Coroutine[Any, Any, Any]) -> Any:
        task = asyncio.create_task(work)
        self._tasks.append(task)
        try:
            return await task
        except Exception:
            await asyncio.gather(*self._tasks, return_exceptions=True)
            raise


def _checkpointer() -> ocp.Checkpointer:
    # Every host holds the whole state, so none waits for another.
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    # Trained weights hardly compress, and trying costs seconds per epoch.
    handler = ocp.PyTreeCheckpointHandler(
        use_compression=False,
        multiprocessing_options=alone,
        type_handler_registry=ocp.type_handlers.create_type_handler_registry((np.ndarray, _PatientHandler())),
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def named(tree: PyTree) -> dict[str, Any]:
    paths = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in paths}


def _checksum(leaves: dict[str, np.ndarray]) -> np.ndarray:
    checksum = 0
    for name in sorted(leaves):
        checksum = zlib.crc32(np.ascontiguousarray(leaves[name]).data, checksum)
    return np.array(checksum, np.uint32)


class Saver:
    """One save runs at a time, so a kill loses at most the epoch that is being saved.

    However its `with` block ends, the save under way is finished first.
    """

    def __enter__(self) -> Self:
        self._thread = ThreadPoolExecutor(1, "tkg-jax-save")
        self._latest: Future[None] | None = None
        return self

    def __exit__(self, *_: object) -> None:
        with self._thread:
            self._wait()

    def start(self, save: Callable[[PyTree], None], state: PyTree) -> None:
        """`save` gets a copy, since the next epoch consumes the state."""
        self._wait()
        self._latest = self._thread.submit(save, _copy(state))

    def watching(self, report: Report) -> Report:
        """The report, which also raises the error of a save that has failed, so that no long epoch runs in vain."""

        def check_and_report(share: float) -> None:
            if self._latest and self._latest.done():
                self._wait()
            report(share)

        return check_and_report

    def _wait(self) -> None:
        latest, self._latest = self._latest, None
        if latest:
            latest.result()


@jax.jit
def _copy(state: PyTree) -> PyTree:
    return jax.tree.map(jnp.copy, state)
