"""What the work runs on."""

import os
import platform
import warnings
from contextvars import ContextVar
from pathlib import Path

import jax

from tkg_jax._util.errors import TkgWarning

_DEVICE_FILES = Path("/dev")

ABSENT_BYTES: ContextVar[int | None] = ContextVar("absent_bytes", default=None)
"""The memory of an accelerator that is compiled for without being there, so that batches get its shapes."""


def describe_machine() -> str:
    device = jax.devices()[0].device_kind
    return f"{platform.machine()}, {os.cpu_count()} cores, {jax.device_count()} x {device}, jax {jax.__version__}"


def accelerator_bytes() -> int | None:
    """The memory of one GPU or TPU, or None on a CPU."""
    stats = jax.local_devices()[0].memory_stats()
    return stats["bytes_limit"] if stats else ABSENT_BYTES.get()


def warn_of_idle_gpu() -> None:
    """Unless the user has chosen the CPU."""
    has_gpu = any(_DEVICE_FILES.glob("nvidia[0-9]*"))
    if has_gpu and jax.default_backend() == "cpu" and not _is_platform_chosen():
        message = (
            'This machine has an NVIDIA GPU, but JAX sees only the CPU. Run `pip install -U "jax[cuda13]"`, '
            "or set JAX_PLATFORMS=cpu to stay on the CPU."
        )
        warnings.warn(message, TkgWarning, stacklevel=1)


def _is_platform_chosen() -> bool:
    return bool(jax.config.jax_platforms)  # type: ignore[attr-defined]
