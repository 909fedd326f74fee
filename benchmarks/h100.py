"""Compiling for an H100 that is not there, and a rough estimate of the time that a step would take on it."""

import math
from importlib.util import find_spec

import jax
from jax.experimental import topologies
from jax.extend.core import Jaxpr, jaxprs_in_params
from launches import Counts

from tkg_jax._util.compiler import GPU_OPTIONS

INSTALL = "pip install --no-deps jax-cuda12-plugin=={0} jax-cuda12-pjrt=={0} nvidia-cuda-nvcc-cu12"

WITHOUT_A_DEVICE = GPU_OPTIONS | {"xla_gpu_autotune_level": 0, "xla_gpu_enable_cub_radix_sort": False}
"""Otherwise the compiler asks for a device, to try kernels on."""

MEMORY_BYTES = 80 * 10**9
_BYTES_PER_SECOND = 3.35e12
_TF32_PER_SECOND, _FLOAT32_PER_SECOND = 494e12, 67e12
"""NVIDIA's peak rates for the SXM card."""
_SECONDS_PER_LAUNCH, _SECONDS_PER_WAIT = 3e-6, 10e-6
"""Assumed."""

_CARD = dict(
    core_count=132,
    fpus_per_core=128,
    clock_rate_ghz=1.98,
    device_memory_size=MEMORY_BYTES,
    memory_bandwidth=int(_BYTES_PER_SECOND),
    l2_cache_size=50 * 2**20,
    threads_per_warp=32,
    threads_per_block_limit=1024,
    threads_per_core_limit=2048,
    registers_per_block_limit=2**16,
    registers_per_core_limit=2**16,
    shared_memory_per_block=48 * 2**10,
    shared_memory_per_block_optin=227 * 2**10,
    shared_memory_per_core=228 * 2**10,
    block_dim_limit_x=2**31 - 1,
    block_dim_limit_y=2**16 - 1,
    block_dim_limit_z=2**16 - 1,
    cuda_compute_capability="{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    # Without these two, conditionals are left out of CUDA graphs.
    driver_version='"13.0.0"',
    runtime_version='"12.9.0"',
)
"""Its public figures, as the fields of XLA's `GpuDeviceInfoProto`."""


def absent_h100s(count: int) -> list[jax.Device]:
    if not find_spec("jax_plugins"):
        raise SystemExit(f"Compiling for a GPU needs JAX's CUDA plug-in: {INSTALL.format(jax.__version__)}")
    card = " ".join(f"{name}: {value}" for name, value in _CARD.items())
    config = f'gpu_device_info {{ {card} }} platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }}'
    return topologies.get_topology_desc(platform="cuda", target_config=config, topology=f"1x1x{count}").devices


def estimate_seconds(jaxpr: Jaxpr, counts: Counts, changed_bytes: int) -> float:
    """Of one step: its launches and waits, its matrix products, and a write and a read of the memory it changes."""
    overhead = counts.launches * _SECONDS_PER_LAUNCH + counts.host_waits * _SECONDS_PER_WAIT
    return overhead + _product_seconds(jaxpr) + 2 * changed_bytes / _BYTES_PER_SECOND


def _product_seconds(jaxpr: Jaxpr) -> float:
    """A switch counts as its largest branch, and the loop over steps as one step."""
    seconds = 0.0
    for equation in jaxpr.eqns:
        inner = [_product_seconds(part) for part in jaxprs_in_params(equation.params)]
        if equation.primitive.name == "dot_general":
            (summed_axes, _), _ = equation.params["dimension_numbers"]
            terms = equation.outvars[0].aval.size * math.prod(equation.invars[0].aval.shape[a] for a in summed_axes)
            is_exact = jax.lax.Precision.HIGHEST in (equation.params["precision"] or ())
            seconds += 2 * terms / (_FLOAT32_PER_SECOND if is_exact else _TF32_PER_SECOND)
        elif equation.primitive.name == "cond":
            seconds += max(inner)
        else:
            seconds += equation.params.get("length", 1) * sum(inner)
    return seconds
