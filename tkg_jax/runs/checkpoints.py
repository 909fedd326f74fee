"""Saving and loading named arrays with Orbax, and saving an epoch while the next one trains."""

import asyncio
import errno
import itertools
import logging
import os
import re
import zlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jaxtyping import ArrayLike, PyTree
from orbax.checkpoint.multihost import get_barrier_sync_fn

from tkg_jax._util.errors import require
from tkg_jax._util.files import writing_whole
from tkg_jax._util.hardware import refuse_forked_process
from tkg_jax._util.progress import Report
from tkg_jax._util.sharding import Sharded, is_sharded

_FIRST_SLICE, _LATER_SLICE = "slice-0", "slice-{}.npz"
_PLAIN_NAME = re.compile(r"(?!.*__lock)[\w .-]+")
"""TensorStore keeps the ending `.__lock` for itself."""
_SLOWEST_HOST_MS = 3_600_000
_meetings = itertools.count()


def save(path: Path, leaves: dict[str, ArrayLike | Sharded]) -> None:
    """Write the arrays and read them back, in a form that any number of devices can read.

    Sharded tables are saved slice by slice, each by the host that has it, so all hosts must then call this.
    The first host saves the other arrays.
    """
    tables = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Sharded)}
    others = {name: leaf for name, leaf in leaves.items() if name not in tables}
    if not tables:
        return _save_arrays(path, others) if jax.process_index() == 0 else None
    _wait_for_all_hosts()  # The first may still be clearing the folder.
    some_table = next(iter(tables.values()))
    for number in some_table.local_slices():
        rows: dict[str, Any] = {name: table.rows_of(number) for name, table in tables.items()}
        if number == 0:
            _save_arrays(path / _FIRST_SLICE, rows | others | {"slices": np.array(some_table.slices)})
        else:
            _save_slice(path / _LATER_SLICE.format(number), rows)
    _wait_for_all_hosts()


def load(path: Path) -> dict[str, np.ndarray]:
    if not (path / _FIRST_SLICE).exists():
        return _load_arrays(path)
    arrays = _load_arrays(path / _FIRST_SLICE)
    others = [_load_slice(path / _LATER_SLICE.format(number)) for number in range(1, arrays.pop("slices"))]
    for name in list(others[0]) if others else ():
        arrays[name] = np.concatenate([arrays[name], *(rows.pop(name) for rows in others)])
    return arrays


def _save_slice(path: Path, rows: dict[str, Any]) -> None:
    """Not by Orbax, which silently writes no NumPy array on any host but the first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with writing_whole(path) as partial, partial.open("wb") as file:
        np.savez(file, **rows)
    _read_back(path, _load_slice)


def _load_slice(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file, np.load(file) as rows:  # The archive has checksums of its own.
        return dict(rows)


def _wait_for_all_hosts() -> None:
    """Through the coordinator, since the devices are busy with the next epoch."""
    get_barrier_sync_fn()(key=f"tkg-jax-save-{next(_meetings)}", timeout_ms=_SLOWEST_HOST_MS)


def _save_arrays(path: Path, arrays: dict[str, Any]) -> None:
    leaves = jax.device_get(arrays)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with _without_orbaxs_log(), _plain_name_for(path.parent) as parent:
            _checkpointer().save(parent / path.name, leaves | {"checksum": _checksum(leaves)}, force=True)
    except (ValueError, OSError) as error:
        # TensorStore reports the system's error, such as a full disk, only in the text of a ValueError.
        found = re.search(r"os_error_code='(\d+)'", str(error))
        if number := int(found[1]) if found else getattr(error, "errno", None):
            raise OSError(number, os.strerror(number), str(path)) from error
        raise
    # Orbax writes the absolute path into this marker, though only its presence matters.
    (path / "commit_success.txt").write_text("")
    _read_back(path, _load_arrays)


def _read_back(path: Path, read: Callable[[Path], object]) -> None:
    """Check a new checkpoint, since the one before it is about to be removed."""
    try:
        read(path)
    except MemoryError:
        raise
    except Exception as error:  # Orbax raises a bare Exception for an unreadable array.
        raise OSError(errno.EIO, "What was saved cannot be read back", str(path)) from error


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    with _without_orbaxs_log(), _plain_name_for(path) as plain:
        leaves = _checkpointer().restore(plain)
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


@contextmanager
def _plain_name_for(folder: Path) -> Iterator[Path]:
    """Yield a path to the folder that Orbax takes literally: it reads `[` as a pattern, and `\\` as a separator."""
    folder = folder.resolve()
    if all(_PLAIN_NAME.fullmatch(name) for name in folder.parts[1:]):
        yield folder
        return
    with TemporaryDirectory(prefix="tkg-jax-") as links:
        (link := Path(links) / "folder").symlink_to(folder, target_is_directory=True)
        yield link


class _PatientHandler(ocp.type_handlers.NumpyHandler):
    """Raises one array's error only when the other arrays are done.

    Orbax closes its event loop at the first error, and each read or write that ends later would print a traceback.
    """

    async def serialize(self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        writes = []
        for value, info, arg in zip(values, infos, args, strict=True):
            writes += await super().serialize([value], [info], [arg])
        await _finish_all(asyncio.to_thread(write.result) for write in writes)
        return []

    async def deserialize(self, infos: Sequence[Any], args: Sequence[Any]) -> list[np.ndarray]:
        read = super().deserialize
        arrays = await _finish_all(read([info], [arg]) for info, arg in zip(infos, args, strict=True))
        return [array for (array,) in arrays]


async def _finish_all(work: Iterable[Awaitable[Any]]) -> list[Any]:
    results = await asyncio.gather(*work, return_exceptions=True)
    if error := next((result for result in results if isinstance(result, BaseException)), None):
        raise error
    return results


def _checkpointer() -> ocp.Checkpointer:
    refuse_forked_process()
    # Each checkpoint is one host's alone.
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
    paths = jax.tree.leaves_with_path(tree, is_leaf=is_sharded)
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
