"""Sharing many runs out among hosts and devices, which exchange nothing while they train."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from pathlib import Path
from threading import Event
from typing import Any

import jax

from tkg_jax._util.errors import is_out_of_memory, require, warn_of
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
    runs: list[RunInTraining] = []
    with devices.only_on(jax.local_devices()[0]):
        for out, own in members.items():
            runs.append(RunInTraining(graph, model, out, own, groups=groups, **options))
            if runs[-1].trainer.shared is not runs[0].trainer.shared:  # The memory is for one group at a time.
                runs[-1].trainer.shared.free_devices()
    return runs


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
    waves: list[tuple[BuiltOnce, Iterator[RunInTraining], int]] = []
    for shared, group in groups.items():
        with devices.only_on(own[0]):
            size = wave_size or (1 if own[0].platform == "cpu" else min(runs_that_fit(group[0].trainer), _LARGEST_WAVE))
        waves.append((shared, iter(group), min(size, math.ceil(len(runs) / len(own)))))
    stopped, precision = Event(), jax.default_matmul_precision.value  # A new thread would not inherit it.

    def interrupt() -> None:
        if stopped.is_set():
            raise CancelledError

    def work(device: jax.Device) -> None:
        with devices.only_on(device), jax.default_matmul_precision(precision):
            for shared, waiting, size in waves:
                while size:  # The size is an estimate, so runs that lack memory get another try in a smaller wave.
                    taken, size = train_wave(waiting, size, runs[0].progress and len(own) == 1, interrupt), size // 2
                    waiting = iter([run.again() for run in taken if size and run.error and is_out_of_memory(run.error)])
                if len(waves) > 1:
                    shared.free_devices()

    with unwinding_on_signals(), ThreadPoolExecutor(len(own) or 1) as threads:
        try:
            for ended in wait([threads.submit(work, device) for device in own], return_when=FIRST_EXCEPTION).done:
                ended.result()
        finally:
            stopped.set()
