"""XLA's options for a GPU. XLA reads them once, at the first compilation of a process."""

import os
from importlib.util import find_spec

_TRITON_FLAGS = "--xla_gpu_enable_triton_gemm", "--xla_gpu_experimental_enable_fusion_autotuner"
"""XLA would compile and try many Triton kernels for each product and sum. That takes minutes, and gains us nothing."""

_LAST_CHECKED_JAXLIB = 0, 12
"""XLA aborts at a flag that it does not know, and a later one may drop these."""


def shorten_gpu_compilation() -> None:
    """Add our options to XLA_FLAGS, where JAX has a GPU plug-in. The user's own choice of either stands."""
    if not find_spec("jax_plugins"):
        return
    from jaxlib.version import __version_info__ as jaxlib_version

    given = os.environ.get("XLA_FLAGS", "").strip()
    names_a_file = given and not given.startswith("-")
    if names_a_file or jaxlib_version[:2] > _LAST_CHECKED_JAXLIB:
        return
    ours = [f"{flag}=false" for flag in _TRITON_FLAGS if flag not in given]
    os.environ["XLA_FLAGS"] = " ".join([given, *ours]).strip()
