"""Training on several machines: joining them, and keeping them in step."""

import atexit
import ipaddress
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from tkg_jax._util.errors import TkgError, require
from tkg_jax.training import devices


@contextmanager
def among_hosts(coordinator: str | None, hosts: int | None, index: int | None) -> Iterator[None]:
    """Wait for the job's other hosts. Without arguments, JAX finds them from the cluster's environment."""
    _join_hosts(coordinator, hosts, index)
    try:
        yield
    except Exception as error:
        # At exit JAX would wait minutes for the others, which are dead or waiting for this host.
        atexit.register(os._exit, 2 if isinstance(error, TkgError) else 1)
        error.add_note("If another host died, the run keeps its last epoch: start all hosts again with --resume.")
        raise


def _join_hosts(coordinator: str | None, hosts: int | None, index: int | None) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    if (coordinator, hosts, index) == (None, None, None):
        try:
            return jax.distributed.initialize()
        except ValueError:
            raise TkgError("This is no Slurm or TPU job. Give --coordinator, --hosts and --host-index.") from None
    address, _, port = (coordinator or "").rpartition(":")
    require(
        port.isdecimal() and index in range(hosts or 0),
        "Several hosts need --coordinator ADDRESS:PORT, --hosts N, and a --host-index from 0 to N - 1.",
    )
    # JAX listens on all interfaces, unless that variable says otherwise. A job within one machine needs none of them.
    is_local = _is_loopback(address) and "JAX_COORDINATOR_BIND_ADDRESS" not in os.environ
    bound = coordinator if is_local else None
    jax.distributed.initialize(
        coordinator, hosts, index, cluster_detection_method="deactivate", coordinator_bind_address=bound
    )


def _is_loopback(address: str) -> bool:
    """Tell a loopback address by its spelling, since a machine's own name may resolve to one on that machine alone."""
    try:
        return ipaddress.ip_address(address.strip("[]")).is_loopback
    except ValueError:
        return address.lower() == "localhost"


def prepare_hosts() -> None:
    """Prepare this process for training on several hosts, whoever has joined them."""
    if jax.process_count() == 1:
        return
    # Under jax 0.12 on CPUs, hosts deadlock in a step that came from the cache, as it does on resuming.
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    # JAX's preemption service takes SIGTERM over behind Python's back. Put back the handler that Python knows.
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)


def train_together() -> bool:
    """Tell whether this thread's run spans several hosts. A run of a grid has one device, and so one host."""
    return devices.local_in_use() != devices.in_use()


def is_first_host() -> bool:
    """Tell whether this is the host that prints, and keeps the run's files."""
    return jax.process_index() == 0 or not train_together()


def from_every_host(value: int) -> list[int]:
    """Wait until all of the run's hosts have come this far, and return the value that each gave."""
    return multihost_utils.process_allgather(np.int32(value)).tolist() if train_together() else [value]
