"""Compiling for an H100 that is not there."""

from importlib.util import find_spec

import jax
from jax.experimental import topologies

from tkg_jax._util.compiler import GPU_OPTIONS

INSTALL = "pip install --no-deps jax-cuda12-plugin=={0} jax-cuda12-pjrt=={0} nvidia-cuda-nvcc-cu12"

WITHOUT_A_DEVICE = GPU_OPTIONS | {"xla_gpu_autotune_level": 0, "xla_gpu_enable_cub_radix_sort": False}
"""Otherwise the compiler asks for a device, to try kernels on."""

MEMORY_BYTES = 80 * 10**9

_CARD = dict(
    core_count=132,
    fpus_per_core=128,
    clock_rate_ghz=1.98,
    device_memory_size=MEMORY_BYTES,
    memory_bandwidth=3_350 * 10**9,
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
