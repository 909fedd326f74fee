"""The files of a run. `docs/runs.md` specifies the format.

Every file appears whole or not at all, and an epoch counts once its line is in the log.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np
from jaxtyping import PyTree

from tkg_jax.data.calendar import Calendar, IntervalCalendar
from tkg_jax.data.graph import SPLITS, Graph
from tkg_jax.errors import TkgError, require
from tkg_jax.settings import Settings
from tkg_jax.steps.optimizers import TrainState
from tkg_jax.training import checkpoints

FORMAT = 1
_MANIFEST, _FACTS, _LOG, _CHECKPOINTS, _LOCK = ("manifest.json", "facts.npz", "log.jsonl", "checkpoints", ".lock")
_PARTS = *SPLITS, "observed"

Log = list[dict[str, Any]]


@dataclass(frozen=True)
class Manifest:
    model: str
    settings: dict[str, Any]
    graph: dict[str, Any]
    """The fields of the `Graph`, less its facts."""
    fingerprint: str
    source: str
    """The fingerprint of the data that the run began with."""

    @property
    def facts_file(self) -> str:
        return _FACTS if self.fingerprint == self.source else f"facts-{self.fingerprint}.npz"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def is_vacant(self) -> bool:
        """Whether a new run can go here without touching anyone's files."""
        if not self.path.is_dir():
            return not self.path.exists()
        return {entry.name for entry in self.path.iterdir()} <= {_LOCK, f"{_MANIFEST}.partial"}

    @property
    def is_started(self) -> bool:
        """False if the process was killed while it was still laying out the folder."""
        return (self.path / _LOG).exists() or (self.path / _CHECKPOINTS).exists()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out. The system frees the lock when its process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / _LOCK, timeout=0).acquire()
        except filelock.Timeout:
            raise TkgError(f"Another process is writing to {self.path}. Wait for it, or stop it.") from None
        with lock:
            yield

    def create(self, model: str, settings: Settings, graph: Graph) -> None:
        self._write_manifest(Manifest(model, asdict(settings), _describe(graph), graph.fingerprint, graph.fingerprint))
        self._write_facts(_FACTS, graph)
        self._write_log([])

    def replace_graph(self, graph: Graph, settings: Settings | None = None) -> None:
        """The new facts get a file of their own, and count from the moment that the manifest names it."""
        old = self.read_manifest()
        new = replace(old, settings=asdict(settings) if settings else old.settings)
        if graph.fingerprint != old.fingerprint:
            new = replace(new, graph=_describe(graph), fingerprint=graph.fingerprint)
            self._write_facts(new.facts_file, graph)
        self._write_manifest(new)
        for path in self.path.iterdir():
            if re.fullmatch(r"facts(-[0-9a-f]{16})?\.npz(\.partial)?", path.name) and path.name != new.facts_file:
                path.unlink()

    def _write_facts(self, name: str, graph: Graph) -> None:
        with self._replacing(name) as file:
            np.savez_compressed(file, **{part: getattr(graph, part) for part in _PARTS})

    def _write_manifest(self, manifest: Manifest) -> None:
        with self._replacing(_MANIFEST) as file:
            file.write(json.dumps({"format": FORMAT} | vars(manifest), indent=1, ensure_ascii=False).encode())

    def read_manifest(self) -> Manifest:
        require(
            self.is_started or (self.path / _MANIFEST).exists(),
            f"There is no run in {self.path}. Give a folder that `tkg-jax train --out` made.",
        )
        with self._reading(_MANIFEST) as path:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("format")) <= FORMAT:
                return Manifest(**fields)
        raise TkgError(f"{self.path} has format {version}, and this version reads {FORMAT}. Upgrade tkg-jax.")

    def read_graph(self, manifest: Manifest) -> Graph:
        require(self.is_started, f"The run in {self.path} never began. Train it with --resume.")
        with self._reading(_MANIFEST):
            described = manifest.graph
            names = {kind: tuple(described[kind]) for kind in ("entities", "relations")}
            fields: dict[str, Any] = described | names | {"calendar": _calendar(described["calendar"])}
        with self._reading(manifest.facts_file) as path, path.open("rb") as file, np.load(file) as facts:
            graph = Graph(**fields, **{split: facts[split] for split in _PARTS})
            require(graph.fingerprint == manifest.fingerprint, "it does not match the manifest")
        return graph

    def read_log(self) -> Log:
        with self._reading(_LOG) as path:
            log = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
            in_order = [entry["epoch"] for entry in log] == list(range(1, len(log) + 1))
            require(in_order and max(self._saved_epochs(), default=0) <= len(log) + 1, "epochs are missing")
        return log

    def restore(self, epoch: int, part: str, like: PyTree, fit: checkpoints.Fit | None = None) -> PyTree:
        """`part` is a field of `TrainState`."""
        with self._reading(f"{_CHECKPOINTS}/{epoch}/{part}") as path:
            return checkpoints.restore(path, like, fit)

    def commit(self, log: Log, state: TrainState, best_epoch: int) -> None:
        """Save the log's last epoch. Only then drop what is neither the latest nor the best parameters."""
        latest, root = len(log), self.path / _CHECKPOINTS
        shutil.rmtree(root / str(latest), ignore_errors=True)
        for part, tree in state._asdict().items():
            checkpoints.save(root / str(latest) / part, tree)
        self._write_log(log)
        for epoch in self._saved_epochs() - {latest}:
            shutil.rmtree(root / str(epoch) / ("optimizer" if epoch == best_epoch else ""), ignore_errors=True)

    def _saved_epochs(self) -> set[int]:
        return {int(entry.name) for entry in (self.path / _CHECKPOINTS).glob("*") if entry.name.isdecimal()}

    def _write_log(self, log: Sequence[dict[str, Any]]) -> None:
        with self._replacing(_LOG) as file:
            file.writelines(json.dumps(entry).encode() + b"\n" for entry in log)

    @contextmanager
    def _replacing(self, name: str) -> Iterator[IO[bytes]]:
        partial = self.path / f"{name}.partial"
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path / name)

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        path = self.path / name
        try:
            require(path.exists(), "it is missing")
            yield path
        except MemoryError:
            raise
        except Exception as error:  # Orbax raises a bare Exception for an unreadable array.
            cause = error if isinstance(error, TkgError) else "it cannot be read"
            raise TkgError(
                f"The run is damaged at {path}: {cause}. Restore it from a copy, or train into a new folder."
            ) from error


def _describe(graph: Graph) -> dict[str, Any]:
    accounts = {name: dict(getattr(graph, name)) for name in ("notes", "rows", "reading")}
    names = {"relations": graph.relations, "entities": graph.entities}
    return {"name": graph.name, **accounts, "calendar": asdict(graph.calendar), **names}


def _calendar(fields: dict[str, Any]) -> Calendar | IntervalCalendar:
    if "intervals" in fields:
        return IntervalCalendar(**{name: tuple(map(tuple, pairs)) for name, pairs in fields.items()})
    return Calendar(**fields)
