"""The public benchmarks: where they come from, and getting a verified copy."""

import hashlib
import os
import sys
import tomllib
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from tkg_jax._util.errors import TkgError, require
from tkg_jax._util.files import writing_whole
from tkg_jax.data.calendar import Calendar


@dataclass(frozen=True)
class Benchmark:
    name: str
    task: str
    credit: str
    url: str
    files: Mapping[str, str]
    """Each file's checksum."""
    calendar: Calendar | None = None
    archive: str | None = None
    """The checksum of the zip file at `url`, for a set whose files come in one."""


_ENTRIES = tomllib.loads(resources.files(__package__).joinpath("catalogue.toml").read_text("utf-8"))
CATALOGUE = {
    name: Benchmark(name, **entry | {"calendar": entry.get("calendar") and Calendar(**entry["calendar"])})
    for name, entry in _ENTRIES.items()
}
"""The public benchmarks that `load` knows, by name."""


def fetch(benchmark: Benchmark) -> Path:
    folder = _folder_of(benchmark.name)
    for name, checksum in benchmark.files.items():
        path = folder / name
        if not path.exists() and benchmark.archive:
            _unpack(benchmark, benchmark.archive, folder)
        elif not path.exists():
            _download(benchmark.url + name, path, checksum)
        require(
            _matches(path, checksum),
            f"{path} has the wrong checksum for {benchmark.name}. "
            f"Move it away to download it again, or give the folder's path to use it as it is.",
        )
    return folder


def _unpack(benchmark: Benchmark, checksum: str, folder: Path) -> None:
    """Write the missing files from the set's archive. Their checksums find them, whatever their names are there."""
    archive = folder / benchmark.url.rpartition("/")[2]
    if not (archive.exists() and _matches(archive, checksum)):
        _download(benchmark.url, archive, checksum)
    missing = {of_file: folder / name for name, of_file in benchmark.files.items() if not (folder / name).exists()}
    with zipfile.ZipFile(archive) as members:
        for content in map(members.read, members.namelist()):
            if path := missing.get(hashlib.sha256(content).hexdigest()):
                with writing_whole(path) as partial:
                    partial.write_bytes(content)


def _folder_of(name: str) -> Path:
    """Return a benchmark's folder: under `$TKG_JAX_DATA`, unless that is not set or only the user's cache has it."""
    root = os.environ.get("TKG_JAX_DATA")
    chosen = Path(root).expanduser() / name if root else None
    if chosen and chosen.is_dir():
        return chosen
    import platformdirs

    cached = platformdirs.user_cache_path("tkg-jax") / name
    return chosen if chosen and not cached.is_dir() else cached


def _matches(path: Path, checksum: str) -> bool:
    content = path.read_bytes()
    if checksum.startswith("git:"):
        return checksum == "git:" + hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    return checksum == hashlib.sha256(content).hexdigest()


def _download(url: str, path: Path, checksum: str) -> None:
    import pooch

    print(f"Downloading {url}", file=sys.stderr)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with writing_whole(path) as partial:
            pooch.HTTPDownloader(progressbar=True, chunk_size=1 << 16)(url, partial, None)
            require(
                _matches(partial, checksum),
                f"The download of {url} has the wrong checksum. Try again, or save a good copy as {path}.",
            )
    except OSError as error:
        raise TkgError(
            f"Could not download {url} ({error.strerror or type(error).__name__}). "
            f"Check the connection and the free space, or save it as {path}."
        ) from error
