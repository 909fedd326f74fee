"""What a GPU does in one step: its launches, its waits for the host, its collectives and its memory.

    python benchmarks/launches.py cygnet tcomplex wasserstein [--members 1 16] [--ranking]
    python benchmarks/launches.py cygnet --entities 5000000 --devices 8

XLA compiles for an H100 that need not be there, and the counts come from the list of thunks that it dumps.
"""

import argparse
import math
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Lowered
from programs import ranking_program, training_program
from workloads import workload_named

from tkg_jax._util.compiler import GPU_OPTIONS
from tkg_jax._util.hardware import ABSENT_BYTES
from tkg_jax._util.sharding import AXIS, Sharded, is_table, partitioned
from tkg_jax.data.generated import generate_graph
from tkg_jax.training.trainer import Trainer

_INSTALL = "pip install --no-deps jax-cuda12-plugin=={0} jax-cuda12-pjrt=={0} nvidia-cuda-nvcc-cu12"
_WITHOUT_A_DEVICE = GPU_OPTIONS | {"xla_gpu_autotune_level": 0, "xla_gpu_enable_cub_radix_sort": False}
"""Otherwise the compiler asks for a device, to try kernels on."""
_MEMORY_BYTES = 80 * 10**9
_CARD = dict(
    core_count=132,
    fpus_per_core=128,
    clock_rate_ghz=1.98,
    device_memory_size=_MEMORY_BYTES,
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
"""An H100's public figures, as the fields of XLA's `GpuDeviceInfoProto`."""

_COLLECTIVE = re.compile(r"= (.*) (?:all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")
_ARRAY = re.compile(r"(?:[a-z]+(\d+)|pred)\[([\d,]*)\]")
"""Matches an array as XLA prints it, such as f32[512,200]: the bits of a value, and the shape."""
_THUNK = re.compile(r"( *)(\d+): k(\w+)")
_PART = re.compile(r" *(condition|body|branch_\d+|true_branch|false_branch):")
_NAME = re.compile(r'profile_annotation: "([^"]+)"\s+thunk_id: (\d+)')
_KNOWN_LOOP = re.compile(r'%(\S+) = .* while\(.*"known_trip_count":\{"n":"(\d+)"')


class Counts(NamedTuple):
    launches: int = 0
    """Kernels and copies, in a CUDA graph or not."""
    host_waits: int = 0
    """The times that the host reads a value from the device to decide what to launch next."""


@dataclass
class _Thunk:
    kind: str
    number: int = 0
    indent: int = -1
    parts: list[list["_Thunk"]] = field(default_factory=list)
    """A loop's condition and body, a conditional's branches, or a graph's content."""


def count_step(dump: Path, compiled_text: str, is_loop: bool) -> Counts:
    """Count the whole program, or one turn of a loop over steps. A conditional counts as its longest branch."""
    names = {int(number): name for name, number in _NAME.findall(_read(dump, "thunk_metadata"))}
    known = {name: int(turns) for name, turns in _KNOWN_LOOP.findall(compiled_text)}
    turns = {number: known[name] for number, name in names.items() if name in known}
    program = _parse(_read(dump, "thunk_sequence"))
    if is_loop:
        (program,) = (thunk for thunk in program.parts[0] if thunk.kind == "While" and thunk.number not in turns)
    return _count(program, turns, in_graph=False)


def _read(dump: Path, kind: str) -> str:
    """Read the latest list of this kind. The one that shows CUDA graphs exists only if there are any."""
    return max(dump.glob(f"*.{kind}*.txt"), key=lambda path: len(path.name)).read_text()


def _parse(text: str) -> _Thunk:
    open_thunks, begins_part = [_Thunk("Program")], False
    for line in text.splitlines():
        if found := _THUNK.match(line):
            thunk = _Thunk(found[3], int(found[2]), len(found[1]))
            while open_thunks[-1].indent >= thunk.indent:
                open_thunks.pop()
            parts = open_thunks[-1].parts
            if begins_part or not parts:
                parts.append([])
            parts[-1].append(thunk)
            open_thunks.append(thunk)
        begins_part = bool(_PART.match(line))
    return open_thunks[0]


def _count(thunk: _Thunk, turns: dict[int, int], in_graph: bool) -> Counts:
    """A loop of unknown length counts as one turn."""
    if not thunk.parts:
        return Counts(launches=1)
    inside = in_graph or thunk.kind == "CommandBuffer"
    parts = [_total([_count(child, turns, inside) for child in part]) for part in thunk.parts]
    decision = Counts(host_waits=0 if in_graph else 1)
    if thunk.kind == "Conditional":
        return _total([Counts(*map(max, zip(*parts, strict=True))), decision])
    if thunk.kind == "While":
        return _total(parts[-1:] * turns[thunk.number] if thunk.number in turns else [*parts, decision])
    return _total(parts)


def _total(counts: list[Counts]) -> Counts:
    return Counts(sum(part.launches for part in counts), sum(part.host_waits for part in counts))


def collective_bytes(compiled_text: str) -> list[int]:
    """Return the size of each collective's result."""
    return [
        sum(
            int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
            for bits, shape in _ARRAY.findall(found)
        )
        for found in _COLLECTIVE.findall(compiled_text)
    ]


def absent_h100s(count: int) -> list[jax.Device]:
    if not find_spec("jax_plugins"):
        raise SystemExit(f"Compiling for a GPU needs JAX's CUDA plug-in: {_INSTALL.format(jax.__version__)}")
    card = " ".join(f"{name}: {value}" for name, value in _CARD.items())
    config = f'gpu_device_info {{ {card} }} platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }}'
    return topologies.get_topology_desc(platform="cuda", target_config=config, topology=f"1x1x{count}").devices


def sharded_program(trainer: Trainer, devices: Sequence[jax.Device]) -> Lowered:
    """Lower the training loop as it runs when sharded by entity, for the epoch's largest batch alone."""
    if not trainer.shards_entities:
        raise SystemExit(f"{trainer.model} is not sharded by entity. Leave --devices out.")
    mesh, entities = Mesh(np.array(devices), AXIS), len(trainer.graph.entities)

    def whole(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, PartitionSpec()))

    def by_entity(leaf: Any) -> Any:
        if not is_table(leaf, entities):
            return whole(leaf)
        shape, by_rows = (entities + -entities % mesh.size, *leaf.shape[1:]), NamedSharding(mesh, PartitionSpec(AXIS))
        return Sharded(jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=by_rows), 0, entities)

    static = trainer.steps(trainer.shapes(), 1)[0].static
    program = training_program(trainer, **{"shapes": static["shapes"][:1]} if "shapes" in static else {})
    loop, (states, *others) = jax.jit(partitioned(axis=0)(program.function), donate_argnums=0), program.arguments
    return loop.lower(jax.tree.map(by_entity, states), *jax.tree.map(whole, others))


def print_row(label: str, lowered: Lowered, is_loop: bool) -> None:
    with tempfile.TemporaryDirectory() as dump:
        compiled = lowered.compile({"xla_dump_to": dump} | _WITHOUT_A_DEVICE)
        launches, waits = count_step(Path(dump), compiled.as_text(), is_loop)
    memory, sizes = compiled.memory_analysis(), collective_bytes(compiled.as_text())
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    collectives = f"{len(sizes)}, of {sum(sizes) / 1e6:.1f} MB" if sizes else ""
    gigabytes = (held + memory.temp_size_in_bytes) / 1e9
    print(f"| {label} | {launches:,} | {waits} | {gigabytes:.2f} GB | {collectives} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", metavar="NAME", help="of workloads.py, or models")
    parser.add_argument("--data", help="for all workloads: any data, or `generated`; default: a benchmark for each")
    parser.add_argument("--entities", type=int, help="of a generated graph, in place of the data")
    parser.add_argument("--members", type=int, nargs="+", default=[1], help="runs that train together, under vmap")
    parser.add_argument("--devices", type=int, default=1, help="also shard the training by entity over so many")
    parser.add_argument("--ranking", action="store_true", help="also count a step of ranking")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program writes no list of its launches.
    jax.config.update("jax_platforms", "cpu")
    ABSENT_BYTES.set(_MEMORY_BYTES)
    devices = absent_h100s(arguments.devices)
    data = generate_graph(entities=arguments.entities, times=100) if arguments.entities else arguments.data

    print("| a step of | launches | waits | a device's memory | collectives |\n|---|---:|---:|---:|---:|")
    for name in arguments.workloads:
        trainer = workload_named(name).on(data).trainer()
        label = f"{name} on `{trainer.graph.name}`"
        for members in arguments.members:
            if program := training_program(trainer, members):
                print_row(label + f", {members} runs" * (members > 1), program.trace(devices[0]).lower(), is_loop=True)
        if len(devices) > 1:
            print_row(f"{label}, {len(devices)} devices", sharded_program(trainer, devices), is_loop=True)
        if arguments.ranking:
            print_row(f"{label}, ranking", ranking_program(trainer).trace(devices[0]).lower(), is_loop=False)


if __name__ == "__main__":
    main()
