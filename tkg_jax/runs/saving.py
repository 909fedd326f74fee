"""Saving an epoch while the next one trains."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import jax
import jax.numpy as jnp

from tkg_jax._util.progress import Report
from tkg_jax.training.optimizers import TrainState


class Saver:
    """One save runs at a time, so a kill loses at most the epoch that is being saved."""

    def __init__(self, thread: ThreadPoolExecutor) -> None:
        self._thread = thread
        self._latest: Future[None] | None = None

    def start(self, save: Callable[[TrainState], None], state: TrainState) -> None:
        """`save` gets a copy, since the next epoch consumes the state."""
        self.wait()
        self._latest = self._thread.submit(save, _copy(state))

    def watching(self, report: Report) -> Report:
        """The report, which also raises the error of a save that has failed, so that no long epoch runs in vain."""

        def check_and_report(share: float) -> None:
            if self._latest and self._latest.done():
                self.wait()
            report(share)

        return check_and_report

    def wait(self) -> None:
        latest, self._latest = self._latest, None
        if latest:
            latest.result()


@contextmanager
def saving_in_background() -> Iterator[Saver]:
    """However the block ends, the save under way is finished first."""
    with ThreadPoolExecutor(1, "tkg-jax-save") as thread:
        saver = Saver(thread)
        try:
            yield saver
        finally:
            saver.wait()


@jax.jit
def _copy(state: TrainState) -> TrainState:
    return jax.tree.map(jnp.copy, state)
