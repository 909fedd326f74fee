"""A clock, a gauge of memory, and the machine's rate of arithmetic."""

import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tkg_jax._util.compile_time import count_compilations
from tkg_jax._util.compiler import jit

_ATTEMPTS, _SECONDS_OF_ATTEMPTS = 5, 10
_SECONDS_BETWEEN_SAMPLES = 0.005


def seconds_of(work: Callable[[], Any]) -> float:
    """Time the work until its result is ready, and leave out any compiling."""
    with count_compilations() as compiled:
        started = time.perf_counter()
        jax.block_until_ready(work())
        return time.perf_counter() - started - compiled.seconds


def typical_seconds(work: Callable[[], Any]) -> float:
    """Return the median time of five attempts, or of as many as begin within ten seconds."""
    times: list[float] = []
    while len(times) < _ATTEMPTS and sum(times) < _SECONDS_OF_ATTEMPTS:
        times.append(seconds_of(work))
    return statistics.median(times)


@dataclass
class Peak:
    bytes: int


@contextmanager
def peak_memory() -> Iterator[Peak]:
    """Find the most memory in use within the context: on the first accelerator, or without one by the process."""
    peak, record, is_over = Peak(_bytes_in_use()), _device_record(), threading.Event()

    def sample() -> None:
        while not is_over.wait(_SECONDS_BETWEEN_SAMPLES):
            peak.bytes = max(peak.bytes, _bytes_in_use())

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        yield peak
    finally:
        is_over.set()
        sampler.join()
    # A device's own record is exact, but it cannot be reset, and so tells only of a new high.
    if _device_record() > record:
        peak.bytes = _device_record()


def _bytes_in_use() -> int:
    if counts := jax.local_devices()[0].memory_stats():
        return counts["bytes_in_use"]
    import psutil  # Work on an accelerator does without it.

    return psutil.Process().memory_info().rss


def _device_record() -> int:
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)


@cache
def machine_flops_per_second(precision: str) -> float:
    """Measure the best rate of a large matrix product. Accelerators add up, and CPU devices do not."""
    # An accelerator needs more work, or the time would be that of starting it.
    side, devices = (2048, 1) if jax.default_backend() == "cpu" else (8192, jax.device_count())
    square = jax.device_put(np.random.default_rng(0).random((side, side), np.float32).astype(jnp.dtype(precision)))
    multiply = jit(jnp.matmul)
    return devices * 2 * side**3 / min(seconds_of(lambda: multiply(square, square)) for _ in range(_ATTEMPTS))
