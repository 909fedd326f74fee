"""Saving and loading named arrays with Orbax, whole or sharded by entity."""

import asyncio
import errno
import logging
import os
import re
import zlib
from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import starmap
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from jaxtyping import Array, ArrayLike, PyTree, UInt32

from tkg_jax._util.errors import is_out_of_memory, require
from tkg_jax._util.hardware import refuse_forked_process
from tkg_jax._util.sharding import Sharded, is_sharded
from tkg_jax.training.hosts import is_first_host

_PLAIN_NAME = re.compile(r"(?!.*__lock)[\w .-]+")
"""A folder's name that Orbax takes literally. TensorStore keeps the ending `.__lock` for itself."""


def named(tree: PyTree) -> dict[str, Any]:
    """Return the arrays of a tree by their dotted paths."""
    paths = jax.tree.leaves_with_path(tree, is_leaf=is_sharded)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in paths}


def save(path: Path, leaves: Mapping[str, ArrayLike | Sharded]) -> None:
    """Write the arrays and read them back, in a form that any number of devices can read.

    If any are sharded, all hosts must call this, and each writes and reads only its own slices. The first host
    saves the other arrays.
    """
    tables = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Sharded)}
    if not tables and not is_first_host():
        return
    contents = jax.device_get({name: leaf for name, leaf in leaves.items() if name not in tables})
    contents["checksum"] = _checksum(contents)
    if tables:
        padded = {name: table.padded for name, table in tables.items()}
        entities = np.array(next(iter(tables.values())).entities)
        contents["sharded"] = {"tables": padded, "entities": entities, "checksums": _slice_checksums(padded)}
    path.parent.mkdir(parents=True, exist_ok=True)
    with _orbax_at(path.parent, all_hosts=bool(tables)) as (checkpointer, parent):
        with _as_system_error(path):
            checkpointer.save(parent / path.name, contents, force=True)
        _read_back(checkpointer, parent / path.name, contents)
    # Orbax writes the absolute path into this marker, though only its presence matters.
    (path / "commit_success.txt").write_text("")


def load(path: Path) -> dict[str, np.ndarray]:
    """Return a checkpoint's arrays on the host, whole, however they were sharded."""
    with _orbax_at(path, all_hosts=False) as (checkpointer, plain):
        arrays = checkpointer.restore(plain)
    sharded = arrays.pop("sharded", {"tables": {}, "checksums": []})
    require(arrays.pop("checksum") == _checksum(arrays), "its checksum is wrong")
    tables, checksums = sharded["tables"], sharded["checksums"]
    for number, checksum in enumerate(checksums):
        rows = {name: np.split(table, len(checksums))[number] for name, table in tables.items()}
        require(checksum == _checksum(rows), "its checksum is wrong")
    return arrays | {name: table[: sharded["entities"]] for name, table in tables.items()}


def _checksum(arrays: Mapping[str, ArrayLike]) -> UInt32[np.ndarray, ""]:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(np.ascontiguousarray(arrays[name]).data, checksum)
    return np.array(checksum, np.uint32)


def _slice_checksums(tables: Mapping[str, Array]) -> UInt32[Array, " devices"]:
    """Return a checksum of each device's rows. The result is sharded like the tables, so each host saves its own."""
    sharding, checksums = next(iter(tables.values())).sharding, []
    for slices in zip(*(table.addressable_shards for table in tables.values()), strict=True):
        rows = {name: part.data for name, part in zip(tables, slices, strict=True)}
        checksums.append(jax.device_put(_checksum(rows)[None], slices[0].device))
    by_device = jax.NamedSharding(sharding.mesh, jax.P(sharding.spec[0]))  # type: ignore[attr-defined]
    return jax.make_array_from_single_device_arrays((sharding.num_devices,), by_device, checksums)


def _read_back(checkpointer: ocp.Checkpointer, path: Path, contents: PyTree) -> None:
    """Check a new checkpoint, since the one before it is about to be removed."""

    def checksums(leaf: np.ndarray | Array) -> list[np.ndarray]:
        parts = [part.data for part in leaf.addressable_shards] if isinstance(leaf, jax.Array) else [leaf]
        return [_checksum({"part": part}) for part in parts]

    try:
        found = checkpointer.restore(path, restore_args=ocp.checkpoint_utils.construct_restore_args(contents))
        require(jax.tree.map(checksums, found) == jax.tree.map(checksums, contents), "its checksum is wrong")
    except Exception as error:  # Orbax raises a bare Exception for an unreadable array.
        if is_out_of_memory(error):
            raise
        raise OSError(errno.EIO, "What was saved cannot be read back", str(path.resolve())) from error


@contextmanager
def _as_system_error(path: Path) -> Iterator[None]:
    """Raise an `OSError` for the system's errors, such as a full disk, which TensorStore reports only as text."""
    try:
        yield
    except (ValueError, OSError) as error:
        found = re.search(r"os_error_code='(\d+)'", str(error))
        if number := int(found[1]) if found else getattr(error, "errno", None):
            raise OSError(number, os.strerror(number), str(path)) from error
        raise


@contextmanager
def _orbax_at(folder: Path, *, all_hosts: bool) -> Iterator[tuple[ocp.Checkpointer, Path]]:
    """Yield a checkpointer for this host alone or for all hosts together, and the folder's path to give it."""
    refuse_forked_process()
    host = jax.process_index()
    hosts = ocp.options.MultiprocessingOptions(**{} if all_hosts else dict(primary_host=host, active_processes={host}))
    arrays = _ArrayHandler()
    registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, arrays), (jax.Array, arrays))
    with _without_orbaxs_log(), _plain_name_for(folder) as plain:
        # Trained weights hardly compress, and trying costs seconds.
        handler = ocp.PyTreeCheckpointHandler(
            use_compression=False, multiprocessing_options=hosts, type_handler_registry=registry
        )
        yield ocp.Checkpointer(handler, multiprocessing_options=hosts), plain


@contextmanager
def _without_orbaxs_log() -> Iterator[None]:
    """Silence Orbax, each of whose threads logs the traceback of an error that it then raises anyway."""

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


class _ArrayHandler(ocp.type_handlers.NumpyHandler):
    """Orbax's handlers of whole and of sharded arrays as one, so that both kinds load as NumPy arrays by default.

    One array's error is raised only when the other arrays are done. Orbax closes its event loop at the first error,
    and each read or write that ends later would print a traceback.
    """

    def _handler(self, is_sharded: bool) -> Any:
        return ocp.type_handlers.ArrayHandler(enable_write_sharding_file=False) if is_sharded else super()

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        whole = []
        for value, info, arg in zip(values, infos, args, strict=True):
            if isinstance(value, jax.Array):  # One at a time, since their threads share a lock that is not safe.
                writes = await self._handler(is_sharded=True).serialize([value], [info], [arg])
                await _finish_all(asyncio.to_thread(write.result) for write in writes)
            elif is_first_host():
                whole.append((value, info, arg))
        await _finish_all(starmap(_write, whole))
        return []

    async def deserialize(self, infos: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        arrays = await _finish_all(
            self._handler(isinstance(arg, ocp.ArrayRestoreArgs)).deserialize([info], [arg])
            for info, arg in zip(infos, args, strict=True)
        )
        return [array for (array,) in arrays]


async def _write(array: np.ndarray, info: Any, arg: Any) -> None:
    """Write a whole array. Orbax would do so only in process 0, but the runs of a grid are saved by every host."""
    shapes = dict(global_shape=array.shape, local_shape=array.shape, dtype=array.dtype)
    spec = ocp.type_handlers.get_json_tspec_write(info, True, **shapes, process_index=jax.process_index(), arg=arg)
    stored = await tensorstore.open(spec, dtype=array.dtype, create=True, open=True, context=info.ts_context)
    await stored.write(array)


async def _finish_all(work: Iterable[Awaitable[Any]]) -> list[Any]:
    results = await asyncio.gather(*work, return_exceptions=True)
    if error := next((result for result in results if isinstance(result, BaseException)), None):
        raise error
    return results
