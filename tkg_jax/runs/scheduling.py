"""Sharing many runs out among hosts and devices, which exchange nothing while they train."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from pathlib import Path
from threading import Event
from typing import Any

import jax

from tkg_jax._util.errors import require, warn_of
from tkg_jax.data.graph import Graph
from tkg_jax.runs.in_training import RunInTraining
from tkg_jax.runs.loop import train_wave
from tkg_jax.runs.run import Run, open_run
from tkg_jax.runs.saver import unwinding_on_signals
from tkg_jax.training import devices, hosts
from tkg_jax.training.memory import runs_that_fit
from tkg_jax.training.sharing import BuiltOnce

_LARGEST_WAVE = 32
"""Each run adds its arrays to the arguments of a step, and its validation to the time between two epochs."""


def checked_runs(
    graph: Graph, model: str, members: Mapping[Path, Mapping[str, Any]], **options: Any
) -> list[RunInTraining]:
    """Make a run for one device from each folder and its settings. The options are those of `RunInTraining`."""
    groups: dict[Hashable, BuiltOnce] = {}
    with devices.only_on(jax.local_devices()[0]):
        return [RunInTraining(graph, model, out, own, groups=groups, **options) for out, own in members.items()]


def train_on_all_hosts(runs: Sequence[RunInTraining], wave_size: int | None = None) -> list[Run]:
    """Deal the runs out to the hosts, and wait for them all. Return those that did not fail, and warn of the others."""
    hosts.from_every_host(0)  # No host is still checking a folder when another begins to write.
    own = runs[jax.process_index() :: jax.process_count()]
    train_side_by_side(own, wave_size)
    failures = [f"{run.folder.path.name} failed. {run.error}" for run in own if run.error]
    trained = [run for run in runs if not any(hosts.from_every_host(run.error is not None))]
    require(trained, f"No run was trained. {' '.join(failures[:1])}")
    warn_of(failures)
    return [Run(run.folder, run.trainer) if run in own else open_run(run.folder.path) for run in trained]


def train_side_by_side(runs: Sequence[RunInTraining], wave_size: int | None = None) -> None:
    """Train runs that were made for one device each. Every device of this host takes the next ones that are waiting.

    Args:
        runs: those that fail keep their `error`.
        wave_size: the most runs of a group under one `vmap`. By default 1 on a CPU, and otherwise as many as fit.
    """
    own, groups = jax.local_devices()[: len(runs)], defaultdict[BuiltOnce, list[RunInTraining]](list)
    for run in runs:
        groups[run.trainer.shared].append(run)
    waves: list[tuple[Iterator[RunInTraining], int]] = []
    for group in groups.values():
        with devices.only_on(own[0]):
            size = wave_size or (1 if own[0].platform == "cpu" else min(runs_that_fit(group[0].trainer), _LARGEST_WAVE))
        waves.append((iter(group), min(size, math.ceil(len(runs) / len(own)))))
    stopped = Event()

    def interrupt() -> None:
        if stopped.is_set():
            raise CancelledError

    def work(device: jax.Device) -> None:
        with devices.only_on(device):
            for waiting, size in waves:
                train_wave(waiting, size, runs[0].progress and len(own) == 1, interrupt)

    with unwinding_on_signals(), ThreadPoolExecutor(len(own) or 1) as threads:
        try:
            for ended in wait([threads.submit(work, device) for device in own], return_when=FIRST_EXCEPTION).done:
                ended.result()
        finally:
            stopped.set()
