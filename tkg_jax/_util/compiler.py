"""Compiling and calling the library's own programs, which get compiler options that no other program does."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import global_array_to_host_local_array, host_local_array_to_global_array
from jax.extend.core import ClosedJaxpr, get_opaque_trace_state
from jax.sharding import Mesh, PartitionSpec

from tkg_jax._util.hardware import refuse_forked_process

_Result = TypeVar("_Result")

GPU_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_experimental_enable_fusion_autotuner": False}
"""XLA would compile and try many Triton kernels for each product and sum. That takes minutes, and gains us nothing."""

with jax.core.eval_context():
    _NOT_TRACING = get_opaque_trace_state()
_RECORDINGS: list[list[ClosedJaxpr]] = []


@cache
def compiler_options() -> dict[str, Any]:
    """Return our options for this backend, less those that XLA does not know or that the user has set."""
    ours, flags = GPU_OPTIONS if jax.default_backend() == "gpu" else {}, os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in ours.items() if name not in flags and _is_known(name)}


def _optimises_for_cpu() -> bool:
    return jax.default_backend() == "cpu" and not jax.config.values.get("jax_disable_most_optimizations")


def _is_known(option: str) -> bool:
    try:
        jax.jit(lambda: 0).lower().compile({option: False})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def jit(function: Callable[..., _Result], *, runs_once: bool = False, **keywords: Any) -> Callable[..., _Result]:
    """Compile like `jax.jit`, with our options unless the call is part of another program, where JAX allows none.

    A program that `runs_once`, such as an initialiser, is optimised less on a CPU, which halves its compiling.
    """

    def options() -> dict[str, Any]:
        return {"xla_backend_optimization_level": 1} if runs_once and _optimises_for_cpu() else compiler_options()

    plain = jax.jit(function, **keywords)
    with_options = cache(lambda: jax.jit(function, compiler_options=options(), **keywords))

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> _Result:
        refuse_forked_process()
        is_outermost = get_opaque_trace_state() == _NOT_TRACING
        jitted = with_options() if is_outermost and options() else plain
        for programs in _RECORDINGS if is_outermost else ():
            programs.append(jitted.trace(*args, **kwargs).jaxpr)
        return jitted(*args, **kwargs)

    return call


@contextmanager
def recording_calls() -> Iterator[list[ClosedJaxpr]]:
    """List the program of each call that any thread makes through our `jit`."""
    _RECORDINGS.append([])
    try:
        yield _RECORDINGS[-1]
    finally:
        _RECORDINGS.pop()


def pmap(
    function: Callable[..., _Result], axis_name: str, in_axes: tuple[int | None, ...], devices: Sequence[jax.Device]
) -> Callable[..., _Result]:
    """Map like `jax.pmap`, with our options. The first argument is consumed, and all devices return the same."""
    devices = sorted(devices, key=lambda device: device.process_index)
    mapped = jax.pmap(function, axis_name, in_axes=in_axes, out_axes=None, devices=devices, donate_argnums=0)
    if not compiler_options():
        return mapped
    # Only a program that is compiled ahead takes options, and it then wants the arrays of all hosts as one.
    mesh, whole = Mesh(np.array(devices), axis_name), PartitionSpec()
    specs = tuple(whole if axis is None else PartitionSpec(axis_name) for axis in in_axes)
    programs: dict[Any, jax.stages.Compiled] = {}

    def call(*args: Any) -> _Result:
        leaves, structure = jax.tree.flatten(args)
        signature = structure, jax.default_matmul_precision.value, *((leaf.shape, leaf.dtype) for leaf in leaves)
        if signature not in programs:
            programs[signature] = mapped.lower(*args).compile(compiler_options())
        if not mesh.is_multi_process:
            return programs[signature](*args)
        results = programs[signature](*host_local_array_to_global_array(args, mesh, specs))
        return global_array_to_host_local_array(results, mesh, whole)

    return call


def one_ahead(results: Iterable[_Result]) -> Iterator[_Result]:
    """Wait for each result, and yield it, once the next is under way. So no device idles, and no work piles up."""
    for result, _ in pairwise(chain(results, [None])):
        yield jax.block_until_ready(result)


def use_compilation_cache() -> None:
    """Turn JAX's persistent cache on, in the user's cache folder unless it has been given another.

    A cache that cannot be written to, or has a damaged entry, costs only the time to compile.
    """
    import platformdirs  # Training and ranking do without it.

    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("tkg-jax") / "compiled"))
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache entry")
    if not _is_writable(jax.config.jax_compilation_cache_dir):  # type: ignore[attr-defined]
        # On a GPU, XLA would keep files of its own in that folder, outside JAX's guard against errors.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    # By default JAX leaves out what compiles within a second, and a short command is made of such programs.
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _is_writable(folder: str) -> bool:
    """Tell whether a folder can be written to or made. An address such as `gs://...` is taken on trust."""
    path = Path(folder).absolute()
    nearest = next(place for place in (path, *path.parents) if os.path.exists(place))  # noqa: PTH110
    return "://" in folder or (nearest.is_dir() and os.access(nearest, os.W_OK))
