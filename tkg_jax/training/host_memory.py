"""How much memory this process may use."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By controller: version 2 of Linux's control groups names none, and version 1 has a folder for each."""


def host_bytes() -> int:
    """The least of the machine's memory, the limit of a container or batch job, and `ulimit -v`."""
    return min([psutil.virtual_memory().total, *_group_limits(), *_address_limits()])


def _group_limits() -> Iterator[int]:
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []:
        _, controller, group = line.split(":", 2)
        if controller in _LIMIT_FILES:
            # Every group above binds too. In a container, its own group may be mounted as the root.
            own = PurePosixPath(group.lstrip("/"))
            files = (_GROUPS / controller / folder / _LIMIT_FILES[controller] for folder in (own, *own.parents))
            limits = (file.read_text().strip() for file in files if file.exists())
            yield from (int(limit) for limit in limits if limit.isdecimal())


def _address_limits() -> Iterator[int]:
    if hasattr(psutil, "RLIMIT_AS"):
        limit, _ = psutil.Process().rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            yield limit
