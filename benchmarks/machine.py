"""What a benchmark runs on, and the instruments that measure it."""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """The result, once it is ready, and the seconds that it took."""
    started = time.perf_counter()
    result = jax.block_until_ready(work())
    return result, time.perf_counter() - started


def typical_seconds(attempt: Callable[[], float]) -> float:
    """The median of up to five attempts, or of as many as begin within 20 seconds."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 20:
        times.append(attempt())
    return float(np.median(times))


def in_own_process(work: Callable[..., Any], *arguments: Any) -> Any:
    """So that it has the device to itself, compiles afresh, and has a peak of memory of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def isolate_measurements() -> None:
    """For the processes started from here: no compilation cache, no memory held in reserve, and one GPU for each."""
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = first_gpu
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def peak_host_bytes() -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource  # Windows lacks it.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_bytes() -> int:
    """Of the accelerator if there is one, else of the process."""
    stats = jax.local_devices()[0].memory_stats()
    return stats["peak_bytes_in_use"] if stats else peak_host_bytes()


@dataclass
class Compiling:
    count: int = 0
    spans: list[tuple[float, float]] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """Of tracing, lowering and compiling. Traces nest, so overlaps count once."""
        total = reached = 0.0
        for start, end in sorted(self.spans):
            total, reached = total + max(end - max(start, reached), 0), max(end, reached)
        return total


@contextmanager
def compilations() -> Iterator[Compiling]:
    record = Compiling()

    def listen(event: str, start: float, end: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            record.count += "backend_compile" in event
            record.spans.append((start, end))

    jax.monitoring.register_event_time_span_listener(listen)
    yield record
    jax.monitoring.unregister_event_time_span_listener(listen)


def measure_limits(precision: str) -> dict[str, float]:
    """One device's best of five: a large matrix product, and an update in place of an array far beyond its caches."""
    # An accelerator needs more work, or the time would be that of starting it.
    side, length = (2048, 2**27) if jax.default_backend() == "cpu" else (16384, 2**30)
    square = jnp.asarray(np.random.default_rng(0).random((side, side), np.float32), precision)
    multiply, update = jax.jit(jnp.matmul), jax.jit(lambda values: 0.5 * values + 1, donate_argnums=0)
    values, passes = jnp.ones(length), []
    for _ in range(5):
        values, seconds = timed(lambda values=values: update(values))
        passes.append(seconds)
    product = min(timed(lambda: multiply(square, square))[1] for _ in range(5))
    return {"operations_per_second": 2 * side**3 / product, "bytes_per_second": 2 * values.nbytes / min(passes)}
