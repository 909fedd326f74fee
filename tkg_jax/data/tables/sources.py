"""Opening the files behind a path: the file itself, a gzip's content, or each member of a zip or a folder."""

import gzip
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath, PurePosixPath
from types import ModuleType
from typing import IO, NamedTuple, cast

from tkg_jax._util.errors import TkgError, import_extra, require

UNPACKED_BYTES, UNPACKED_RATIO = 1_000_000_000, 100
"""An archive may unpack to this size, or to this many times its own, whichever is more."""


class InputFile(NamedTuple):
    """An open file, with the name that messages give it."""

    label: str
    suffix: str
    stream: IO[bytes]


def open_sources(path: Path) -> Iterator[InputFile]:
    require(path.is_file() or path.is_dir(), f"There is no file {path}. Check its path.")
    for file in _files_in(path) if path.is_dir() else [path]:
        with file.open("rb") as stream:
            yield from _unpacked(InputFile(str(file), file.suffix.lower(), stream), file.stat().st_size)


def _files_in(folder: Path) -> list[Path]:
    entries = sorted(entry for entry in folder.iterdir() if not _is_clutter(entry))
    files = [entry for entry in entries if entry.is_file()]
    require(files, f"{folder} holds no table. Name the files, or the folder that they are in.")
    suffixes = {file.suffix for file in files}
    for below in (file for entry in entries for file in entry.rglob("*") if file.is_file() and not _is_clutter(file)):
        require(below.suffix not in suffixes, f"{below} lies in a subfolder. Name each file or folder to be read.")
    return files


def _unpacked(source: InputFile, size: int) -> Iterator[InputFile]:
    """Yield the files inside an archive, or the source itself if it is none. `size` is its size on disk."""
    limit = max(UNPACKED_BYTES, UNPACKED_RATIO * size)
    too_large = f"{source.label} unpacks to more than the limit of {limit / 1e9:.1f} GB. Unpack it yourself first."
    with unpacking(source.label):
        if source.suffix == ".gz":
            with gzip.open(source.stream) as stream:
                require(stream.seek(limit + 1) <= limit, too_large)
                stream.seek(0)
                inner = Path(source.label).with_suffix("").suffix.lower()
                yield InputFile(source.label, inner, cast(IO[bytes], stream))
        elif source.suffix in (".zip", ".xlsx", ".xlsm"):
            with zipfile.ZipFile(source.stream) as archive:
                require(sum(member.file_size for member in archive.infolist()) <= limit, too_large)
                yield from _members(source.label, archive) if source.suffix == ".zip" else [source]
        else:
            yield source


def _is_clutter(path: PurePath) -> bool:
    """Tell whether a file is one that archivers, systems or editors add, or a publisher's notes."""
    name = path.name.lower()
    is_note = re.fullmatch(r"(readme.*|licen[cs]e|manifest)\.txt|readme|licen[cs]e|.*\.(pdf|md|html)", name) is not None
    return is_note or name.startswith((".", "~$", "thumbs.db", "desktop.ini"))


def _members(label: str, archive: zipfile.ZipFile) -> Iterator[InputFile]:
    paths = {member: PurePosixPath(member.filename) for member in archive.infolist() if not member.is_dir()}
    members = [member for member, path in paths.items() if not _is_clutter(path)]
    require(members, f"{label} holds no table. Check its content.")
    for member in members:
        name, suffix = f"{label}:{member.filename}", paths[member].suffix.lower()
        require(not member.flag_bits & 1, f"{name} needs a password. Unpack it yourself first.")
        require(suffix not in (".zip", ".gz"), f"{name} is an archive inside an archive. Unpack {label} first.")
        with archive.open(member) as stream:
            yield from _unpacked(InputFile(name, suffix, stream), 0)


@contextmanager
def unpacking(label: str) -> Iterator[None]:
    """Turn the errors of a damaged archive into a refusal."""
    try:
        yield
    except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise TkgError(f"{label} cannot be unpacked: {error}. Download or save it again.") from None


@contextmanager
def reading_parquet(label: str) -> Iterator[ModuleType]:
    """Yield PyArrow's module for Parquet, and turn the errors of a damaged file into a refusal."""
    try:
        yield import_extra("pyarrow.parquet", "parquet")
    except (import_extra("pyarrow", "parquet").ArrowException, OSError) as error:
        raise TkgError(f"{label} is no readable Parquet file: {error}. Save it again.") from None
