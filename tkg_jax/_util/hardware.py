"""What the work runs on."""

import os
import platform
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache
from pathlib import Path, PurePosixPath

import jax

from tkg_jax._util.errors import TkgError, TkgWarning

_DEVICE_FILES = Path("/dev")
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""The file with the memory limit, by controller. Version 2 of Linux's control groups names no controller."""

ABSENT_BYTES: ContextVar[int | None] = ContextVar("absent_bytes", default=None)
"""The memory of an accelerator that is compiled for without being there, so that batches get its shapes."""


def describe_machine() -> str:
    device = jax.devices()[0].device_kind
    return f"{platform.machine()}, {os.cpu_count()} cores, {jax.device_count()} x {device}, jax {jax.__version__}"


def accelerator_bytes() -> int | None:
    """Return the memory of one GPU or TPU, or None on a CPU."""
    stats = jax.local_devices()[0].memory_stats()
    return stats["bytes_limit"] if stats else ABSENT_BYTES.get()


def host_bytes() -> int:
    """Return the least of the machine's memory, the limit of a container or batch job, and `ulimit -v`."""
    import psutil  # Work on an accelerator does without it.

    limits = [psutil.virtual_memory().total, *_group_limits()]
    if hasattr(psutil, "RLIMIT_AS"):
        address_space, _ = psutil.Process().rlimit(psutil.RLIMIT_AS)
        if address_space != psutil.RLIM_INFINITY:
            limits.append(address_space)
    return min(limits)


def _group_limits() -> Iterator[int]:
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []:
        _, controller, group = line.split(":", 2)
        if controller in _LIMIT_FILES:
            # Every group above binds too. In a container, its own group may be mounted as the root.
            own = PurePosixPath(group.lstrip("/"))
            files = (_GROUPS / controller / folder / _LIMIT_FILES[controller] for folder in (own, *own.parents))
            limits = (file.read_text().strip() for file in files if file.exists())
            yield from (int(limit) for limit in limits if limit.isdecimal())


_first_process = cache(os.getpid)


def refuse_forked_process() -> None:
    """Raise in the forked child of a process that has computed, where JAX would wait for threads that are gone."""
    if _first_process() != os.getpid():
        raise TkgError(
            "This process was forked from one that had used JAX, and would hang. "
            'Start workers with multiprocessing.get_context("spawn").'
        )


def warn_of_idle_gpu() -> None:
    """Warn if the machine has a GPU that JAX does not see, unless the user has chosen the CPU."""
    has_gpu = any(_DEVICE_FILES.glob("nvidia[0-9]*"))
    if has_gpu and jax.default_backend() == "cpu" and not _is_platform_chosen():
        message = (
            'This machine has an NVIDIA GPU, but JAX sees only the CPU. Run `pip install -U "jax[cuda13]"`, '
            "or set JAX_PLATFORMS=cpu to stay on the CPU."
        )
        warnings.warn(message, TkgWarning, stacklevel=1)


def _is_platform_chosen() -> bool:
    return bool(jax.config.jax_platforms)  # type: ignore[attr-defined]
