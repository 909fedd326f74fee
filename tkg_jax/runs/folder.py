"""The files of a run. `docs/runs.md` specifies the format.

Every file appears whole or not at all, and an epoch counts once its line is in the log.
"""

import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from tkg_jax._util.errors import TkgError, counted, is_out_of_memory, require
from tkg_jax._util.files import writing_whole
from tkg_jax._util.plugins import used_by
from tkg_jax._util.settings import Settings
from tkg_jax._util.sharding import holds_sharded
from tkg_jax._util.version import __version__
from tkg_jax.data.graph import Graph
from tkg_jax.data.undo import Undo, arrays_of, fields_from
from tkg_jax.runs import checkpoints, migrate
from tkg_jax.runs.manifest import Manifest, Start, describe
from tkg_jax.training import hosts
from tkg_jax.training.step import TrainState

FORMAT = 3
"""The manifest, the facts and each checkpoint carry this number."""
ITERATE = "iterate"
"""The part of a checkpoint with the weights that training steps from, where `params` holds others for evaluation."""
_MANIFEST, _LOG, _CHECKPOINTS, _LOCK = "manifest.json", "log.jsonl", "checkpoints", ".lock"
_START, _SAVING = "start.npz", ".saving"
_LEFTOVER = re.compile(r"facts(-[0-9a-f]{16})?\.npz|((facts.*|start)\.npz|manifest\.json|log\.jsonl)(\.\d+)?\.partial")

Log = list[dict[str, Any]]
Fit = Callable[[str, np.ndarray], np.ndarray]
"""Changes a saved array, given its name, to the shape that is wanted now."""
_Read = TypeVar("_Read")


class DamagedRun(TkgError):
    """A file of the run is missing, or is not what the others say."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def is_vacant(self) -> bool:
        """Whether a new run can go here without touching anyone's files."""
        if not self.path.is_dir():
            return not self.path.exists()
        return all(entry.name == _LOCK or entry.match(f"{_MANIFEST}*.partial") for entry in self.path.iterdir())

    @property
    def is_started(self) -> bool:
        """Whether the folder was laid out in full, which a kill may have prevented."""
        return (self.path / _LOG).exists() or (self.path / _CHECKPOINTS).exists()

    @property
    def holds_a_run(self) -> bool:
        return (self.path / _MANIFEST).exists() and self.is_started

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out. The system frees the lock when its process dies."""
        import filelock  # Reading a run, and the benchmarks, do without it.

        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / _LOCK, timeout=0).acquire()
        except filelock.Timeout:
            raise TkgError(f"Another process is writing to {self.path}. Wait for it, or stop it.") from None
        with lock:
            yield

    def read_consistently(self, read: Callable[[], _Read]) -> _Read:
        """Read several files without a lock, which would stop training. If a writer came between, read again.

        A writer removes a file only after it has replaced the manifest or the log that named it.
        """
        while True:
            before = self._version()
            try:
                return read()
            except DamagedRun:
                if self._version() == before:
                    raise

    def _version(self) -> list[tuple[int, int, int]]:
        stats = (path.stat() for path in (self.path / _MANIFEST, self.path / _LOG) if path.exists())
        return [(stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in stats]

    def create(
        self,
        model: str,
        settings: Settings,
        graph: Graph,
        start: Start | None = None,
        plugins: Sequence[dict[str, str]] = (),
    ) -> None:
        """Lay out a new run. It depends on these `plugins`, and on those that its model and settings name."""
        made_by = __version__, [*plugins, *_plugins_of(model, settings)], start.account if start else None
        manifest = Manifest(model, asdict(settings), describe(graph), graph.fingerprint, graph.fingerprint, *made_by)
        self._write_manifest(manifest)
        self._write_facts(manifest, graph, [])
        if start:
            with writing_whole(self.path / _START) as path, path.open("wb") as file:
                np.savez(file, **start.arrays)
        self._write_log([])

    def replace_settings(self, settings: Settings) -> None:
        manifest = self.read_manifest()
        plugins = manifest.plugins if self.read_log() else _plugins_of(manifest.model, settings)
        self._replace_manifest(replace(manifest, settings=asdict(settings), plugins=plugins))

    def replace_graph(self, graph: Graph, undoable: Sequence[Undo] = ()) -> None:
        """Save another graph. Its facts get a file of their own, and count from the moment that the manifest names it.

        `undoable` holds the way back from each `observe` that has not been trained on.
        """
        manifest = self.read_manifest()
        before = manifest.trained_names or {kind: len(manifest.graph[kind]) for kind in ("entities", "relations")}
        trained = {kind: min(count, len(getattr(graph, kind))) for kind, count in before.items()}
        manifest = replace(manifest, trained_names=trained if undoable else None)
        if graph.fingerprint != manifest.fingerprint:
            manifest = replace(manifest, graph=describe(graph), fingerprint=graph.fingerprint)
        self._write_facts(manifest, graph, undoable)
        self._replace_manifest(manifest)

    def _replace_manifest(self, manifest: Manifest) -> None:
        try:
            self._write_manifest(manifest)
        finally:
            needed = self.read_manifest().facts_file
            for path in self.path.iterdir():
                if _LEFTOVER.fullmatch(path.name) and path.name != needed:
                    path.unlink()

    def _write_facts(self, manifest: Manifest, graph: Graph, undoable: Sequence[Undo]) -> None:
        steps = json.dumps([[undo.entities, undo.relations, undo.kept, list(undo.tails)] for undo in undoable])
        arrays: dict[str, Any] = arrays_of(graph) | {"format": FORMAT, "names": manifest.names_digest, "undo": steps}
        for step, undo in enumerate(undoable):
            arrays |= {f"undo.{step}.{part}": tail for part, tail in undo.tails.items()}
        with writing_whole(self.path / manifest.facts_file) as path, path.open("wb") as file:
            np.savez_compressed(file, **arrays)

    def _write_manifest(self, manifest: Manifest) -> None:
        with writing_whole(self.path / _MANIFEST) as path:
            path.write_text(json.dumps({"format": FORMAT} | vars(manifest), indent=1, ensure_ascii=False), "utf-8")

    def read_manifest(self) -> Manifest:
        require(
            self.is_started or (self.path / _MANIFEST).exists(),
            f"There is no run in {self.path}. Give a folder that `tkg-jax train --out` made.",
        )
        with self._reading(_MANIFEST) as path:
            fields = json.loads(path.read_bytes())
            version = int(fields.pop("format"))
        require(
            version <= FORMAT, f"{self.path} has format {version}, and this version reads {FORMAT}. Upgrade tkg-jax."
        )
        fields = migrate.migrate_manifest(version, fields)
        with self._reading(_MANIFEST):
            return Manifest(**fields)

    def read_with_graph(self) -> tuple[Manifest, Graph]:
        def read() -> tuple[Manifest, Graph]:
            manifest = self.read_manifest()
            return manifest, self._read_graph(manifest)

        return self.read_consistently(read)

    def _read_graph(self, manifest: Manifest) -> Graph:
        require(self.is_started, f"The run in {self.path} never began. Train it with its data and --resume.")
        with self._reading_facts(manifest) as facts:
            arrays, digest = fields_from(facts), str(facts["names"])
        with self._reading(_MANIFEST):
            require(digest == manifest.names_digest, "its names or its calendar are not those of the facts")
            graph = Graph(**manifest.graph_fields(), **arrays)
        with self._reading(manifest.facts_file):
            require(graph.fingerprint == manifest.fingerprint, "it does not match the manifest")
        return graph

    def read_undoable(self) -> list[Undo]:
        """Return the way back from each `observe` that has not been trained on, oldest first."""
        with self._reading_facts(self.read_manifest()) as facts:
            return [
                Undo(entities, relations, kept, {part: facts[f"undo.{step}.{part}"] for part in with_tails})
                for step, (entities, relations, kept, with_tails) in enumerate(json.loads(str(facts["undo"])))
            ]

    def read_start(self) -> Start | None:
        """Return the weights that the run was given to start from, if any."""
        if (account := self.read_manifest().start) is None:
            return None
        with self._reading(_START) as path, path.open("rb") as file, np.load(file) as arrays:
            return Start(account, dict(arrays))

    def read_log(self) -> Log:
        return self.read_consistently(self._read_log)

    def _read_log(self) -> Log:
        with self._reading(_LOG) as path:
            log = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
            epochs = [entry["epoch"] for entry in log]
            in_order = epochs in (list(range(len(log))), list(range(1, len(log) + 1)))
            is_cut_short = max(self._saved_epochs(), default=0) > last_epoch(log) + 1
            require(in_order and (not is_cut_short or (self.path / _SAVING).exists()), "epochs are missing")
            for entry in log:
                require(_is_whole(entry), f"line {entry['epoch']} lacks its loss, its fingerprint or its mrr")
        return log

    def restore(self, epoch: int, part: str, like: PyTree, fit: Fit | None = None) -> PyTree:
        """Return a field of an epoch's `TrainState`, as host arrays with the structure and shapes of `like`."""
        wanted = checkpoints.named(like)
        with self._reading(f"{_CHECKPOINTS}/{epoch}/{part}") as path:
            arrays = migrate.load_checkpoint(path, wanted, self.read_manifest)
            if fit:
                arrays = {name: fit(name, array) for name, array in arrays.items()}
            shapes = jax.tree.map(np.shape, (arrays, wanted))
            require(shapes[0] == shapes[1], "its arrays do not fit the run's settings")
            return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in wanted])

    def commit(self, log: Log, last_state: TrainState, best_params: PyTree = None, evaluated: PyTree = None) -> None:
        """Save the epochs that the log has gained, and only then remove the checkpoints that are no longer needed.

        Every host may call this. A state that is sharded by entity needs them all, and any other only the first.

        Args:
            log: all epochs so far.
            last_state: the state after the last of them.
            best_params: the weights of the best epoch. They are read only if it is neither the last nor saved already.
            evaluated: the last epoch's weights for evaluation, if its optimizer keeps others than it steps from.
        """
        is_shared = holds_sharded(last_state)
        if not is_shared and not hosts.is_first_host():
            return
        with self._logging_afterwards(log) if hosts.is_first_host() else nullcontext():
            latest, best = last_epoch(log), best_epoch(log)
            trees = {(latest, part): tree for part, tree in last_state._asdict().items()}
            if evaluated is not None:
                trees |= {(latest, "params"): evaluated, (latest, ITERATE): last_state.params}
            lacks_best = best != latest and best not in self._saved_epochs()
            if hosts.from_every_host(lacks_best)[0] if is_shared else lacks_best:
                if best_params is None:
                    raise ValueError(f"Epoch {best} is the best and has not been saved, so its weights are needed.")
                trees[best, "params"] = best_params
            for (epoch, part), tree in trees.items():
                arrays = checkpoints.named(tree) | {"format": np.array(FORMAT)}
                checkpoints.save(self.path / _CHECKPOINTS / str(epoch) / part, arrays)
            if is_shared:
                hosts.from_every_host(0)  # Every host has read its slices back.

    @contextmanager
    def _logging_afterwards(self, log: Log) -> Iterator[None]:
        """Replace the log once the block has saved the checkpoints that it names.

        Until then a marker tells readers that checkpoints beyond the log's end are no sign of a log cut short.
        """
        marker = self.path / _SAVING
        self._keep_only_checkpoints_of(self._read_log())  # A kill may have left others.
        try:
            marker.touch()
            yield
            self._write_log(log)
        except OSError as error:
            self._keep_only_checkpoints_of(kept := self._read_log())
            marker.unlink(missing_ok=True)
            error.add_note(f"The run keeps {counted(last_epoch(kept), 'epoch')}, and goes on with --resume.")
            raise
        self._keep_only_checkpoints_of(log)
        marker.unlink()

    def _keep_only_checkpoints_of(self, log: Log) -> None:
        """Remove all but the state of the log's last epoch and the weights of its best."""
        latest, best = (last_epoch(log), best_epoch(log)) if log else (None, None)
        for epoch in self._saved_epochs() - {latest}:
            folder = self.path / _CHECKPOINTS / str(epoch)
            for part in (folder / "optimizer", folder / ITERATE) if epoch == best else (folder,):
                shutil.rmtree(part, ignore_errors=True)

    def _saved_epochs(self) -> set[int]:
        return {int(entry.name) for entry in (self.path / _CHECKPOINTS).glob("*") if entry.name.isdecimal()}

    def _write_log(self, log: Sequence[dict[str, Any]]) -> None:
        with writing_whole(self.path / _LOG) as path:
            path.write_bytes(b"".join(json.dumps(entry).encode() + b"\n" for entry in log))

    @contextmanager
    def _reading_facts(self, manifest: Manifest) -> Iterator[Mapping[str, np.ndarray]]:
        with self._reading(manifest.facts_file) as path, path.open("rb") as file, np.load(file) as facts:
            yield facts if facts.get("format") == FORMAT else migrate.migrate_facts(manifest, dict(facts))

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        path = self.path / name
        try:
            require(path.exists(), "it is missing")
            yield path
        except (MemoryError, PermissionError):
            raise
        except Exception as error:  # Orbax raises a bare Exception for an unreadable array.
            if is_out_of_memory(error):
                raise MemoryError(str(error)) from error
            cause = error if isinstance(error, TkgError) else "it cannot be read"
            raise DamagedRun(
                f"The run is damaged at {path}: {cause}. Restore it from a copy, or train into a new folder."
            ) from error


def last_epoch(log: Log) -> int:
    """Return the number of epochs trained. A model with pretrained weights logs those as epoch 0."""
    return log[-1]["epoch"] if log else 0


def best_epoch(log: Log) -> int:
    """Return the first epoch with the highest validation MRR, or the latest if none has been validated.

    Only epochs that were validated on the latest epoch's data can be compared. See `earlier_best`.
    """
    comparable = [entry for entry in log if entry["fingerprint"] == log[-1]["fingerprint"]]
    validated = [entry["earlier_best"] for entry in comparable if "earlier_best" in entry]
    validated += [entry for entry in comparable if "valid" in entry]
    return max(validated, key=lambda entry: entry["valid"]["mrr"], default=log[-1])["epoch"]


def _plugins_of(model: str, settings: Settings) -> list[dict[str, str]]:
    return [plugin._asdict() for plugin in used_by(model, vars(settings))]


def _is_whole(entry: dict[str, Any]) -> bool:
    valid = entry.get("valid", {"mrr": 0})
    has_mrr = isinstance(valid, dict) and isinstance(valid.get("mrr"), Real)
    has_epoch = isinstance(entry["epoch"], int)
    has_loss = isinstance(entry.get("loss"), Real) or entry["epoch"] == 0  # Starting weights take no step.
    return has_epoch and has_mrr and has_loss and isinstance(entry.get("fingerprint"), str)
