"""Compiling with Numba, under a cache that follows all the source that goes into the machine code."""

import hashlib
import os
from collections.abc import Callable
from importlib import resources
from typing import Any

import numba

from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME

SOURCES = "compiling", "columns", "counting", "index", "rules", "streams"
"""The modules of this package whose functions or constants are compiled."""


def _digest() -> str:
    digest = hashlib.sha256(repr((SUBJECT, RELATION, OBJECT, TIME, os.environ.get("NUMBA_BOUNDSCHECK"))).encode())
    for module in SOURCES:
        digest.update((resources.files(__package__) / f"{module}.py").read_bytes())
    return digest.hexdigest()[:12]


_DIGEST = _digest()


def compiled(function: Callable[..., Any]) -> Any:
    """Compile a function on first use, and cache it on disk if there is a folder to write to."""
    assert function.__module__.rpartition(".")[2] in SOURCES, "a change to its module would not renew the cache"
    # Numba watches only the function's own file, and names the cache's files after the function.
    function.__qualname__ += f"_{_DIGEST}"
    try:
        return numba.njit(function, cache=True, nogil=True, error_model="numpy")
    except RuntimeError:  # Numba's answer when none of its folders can be written.
        return numba.njit(function, nogil=True, error_model="numpy")
