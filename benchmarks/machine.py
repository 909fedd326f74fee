"""What a benchmark ran on."""

import os
import platform
import time
from collections.abc import Callable
from typing import Any

import jax


def describe_machine() -> str:
    device = jax.devices()[0].device_kind
    return f"{platform.machine()}, {os.cpu_count()} cores, {device}, jax {jax.__version__}"


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    """The result, once it is ready, and the seconds that it took."""
    started = time.perf_counter()
    result = jax.block_until_ready(work())
    return result, time.perf_counter() - started
