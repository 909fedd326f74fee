"""Saving runs in the background: seldom enough to cost little, and always when training stops."""

import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import NamedTuple, Self

import jax
from jaxtyping import PyTree

from tkg_jax.runs.folder import Log, RunFolder, best_epoch, last_epoch
from tkg_jax.training import devices, hosts
from tkg_jax.training.step import TrainState

SHARE_OF_TIME = 0.1
"""Saving takes at most this share of the time, unless a crash would then lose more than `SECONDS_AT_RISK`."""
SECONDS_AT_RISK = 60
_LARGE_STATE = 1 / 8
"""The share of a device's memory above which a state is not copied while an earlier copy is being saved."""


class _Unsaved(NamedTuple):
    """The arguments of `RunFolder.commit`."""

    log: Log
    state: TrainState
    best_params: PyTree
    evaluated: PyTree


class Saver:
    """Keeps a copy of each run's last state and best weights, since the next epoch donates the state's buffers."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._unsaved: dict[RunFolder, _Unsaved] = {}
        self._saving: Future[None] | None = None
        self._failures: dict[RunFolder, BaseException] = {}
        self._cost = 0.0
        """The seconds that the latest save took for one run."""
        self._saved_at = self._asked_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._thread:
            self._start(*self._unsaved)
        self.raise_if_failed()

    def keep(self, folder: RunFolder, log: Log, state: TrainState, evaluated: PyTree = None) -> None:
        """Take note of an epoch that has ended, and of any weights for evaluation that differ from the state's."""
        if hosts.train_together():  # A host that gets a signal may be stuck waiting for another, and cannot save then.
            return folder.commit(log, state, None, evaluated)
        if self._is_saving() and _bytes_on_one_device(state) > _LARGE_STATE * devices.memory_bytes():
            self._wait()
        (state, evaluated), earlier = jax.device_put((state, evaluated), may_alias=False), self._unsaved.get(folder)
        if best_epoch(log) == last_epoch(log):
            best_params = state.params if evaluated is None else evaluated
        else:
            best_params = earlier.best_params if earlier else None
        self._unsaved[folder] = _Unsaved(log.copy(), state, best_params, evaluated)

    def save_if_due(self) -> None:
        """Start to save all that is unsaved, if that is cheap by now or if waiting would risk too much work."""
        self.raise_if_failed()
        now = time.monotonic()
        elapsed, until_next_call, self._asked_at = now - self._saved_at, now - self._asked_at, now
        cost = self._cost * len(self._unsaved)
        is_cheap = not self._is_saving() and cost <= SHARE_OF_TIME * elapsed
        if is_cheap or elapsed + until_next_call + cost > SECONDS_AT_RISK:
            self._start(*self._unsaved)
            self._saved_at = now

    def finish(self, folder: RunFolder) -> None:
        """Save a run that has ended, and wait until it is on disk."""
        self._start(*self._unsaved.keys() & {folder})
        self._wait()
        self.raise_if_failed()
        if not self._unsaved:
            self._saved_at = time.monotonic()

    def raise_if_failed(self) -> None:
        for error in list(self._failures.values()):
            raise error

    def _is_saving(self) -> bool:
        return self._saving is not None and not self._saving.done()

    def _start(self, *folders: RunFolder) -> None:
        self._wait()
        if unsaved := {folder: self._unsaved[folder] for folder in folders}:
            self._saving = self._thread.submit(copy_context().run, self._commit, unsaved)
        for folder in folders:
            del self._unsaved[folder]

    def _commit(self, unsaved: dict[RunFolder, _Unsaved]) -> None:
        for folder, epoch in unsaved.items():
            started = time.monotonic()
            try:
                if folder not in self._failures:  # A later epoch may need the best weights that failed to be saved.
                    folder.commit(*epoch)
            except BaseException as error:  # The other runs are still saved before it is raised.
                self._failures[folder] = error
            self._cost = time.monotonic() - started

    def _wait(self) -> None:
        if self._saving:
            self._saving.result()


def _bytes_on_one_device(state: TrainState) -> int:
    return sum(leaf.nbytes // len(leaf.devices()) for leaf in jax.tree.leaves(state))


class _Signalled(BaseException):
    """The process was told to end, by the signal whose number this carries."""


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Let SIGTERM and SIGHUP unwind the block as Ctrl-C does, so that it saves, before they end the process."""

    def unwind(number: int, frame: object) -> None:
        raise _Signalled(number)

    is_main = threading.current_thread() is threading.main_thread()
    ending = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP") and is_main]
    ours = [number for number in ending if signal.getsignal(number) == signal.SIG_DFL]
    for number in ours:
        signal.signal(number, unwind)
    try:
        yield
    except _Signalled as signalled:
        signal.signal(signalled.args[0], signal.SIG_DFL)
        signal.raise_signal(signalled.args[0])
        raise SystemExit(128 + signalled.args[0]) from None  # The first process of a container ignores that signal.
    finally:
        for number in ours:
            signal.signal(number, signal.SIG_DFL)
