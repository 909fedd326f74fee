"""What sharding by entity costs a training step: its collectives, and each device's memory and work.

Everything is read from the compiled program, at the epoch's largest batch, so no device needs to be real.

    python benchmarks/sharding.py --data icews18 --devices 4
    python benchmarks/sharding.py --entities 5000000 --devices 8 --h100
"""

import argparse
import math
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from generated import generate_graph
from h100 import MEMORY_BYTES, WITHOUT_A_DEVICE, absent_h100s
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree
from launches import count_step
from programs import arguments_of

import tkg_jax
from tkg_jax._util.hardware import ABSENT_BYTES
from tkg_jax._util.sharding import AXIS, Sharded, is_table
from tkg_jax.runs.trainers import choose_trainer
from tkg_jax.training.devices import Steps, sharded_loop

_COLLECTIVE = re.compile(r"= (.*) (?:all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")
_ARRAY = re.compile(r"(?:[a-z]+(\d+)|pred)\[([\d,]*)\]")
"""As XLA prints one, such as f32[512,200]: the bits of a value, and the shape."""


def collective_bytes(compiled_text: str) -> list[int]:
    """The size of each collective's result."""
    return [
        sum(
            int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
            for bits, shape in _ARRAY.findall(found)
        )
        for found in _COLLECTIVE.findall(compiled_text)
    ]


def _described(tree: PyTree, entities: int | None, mesh: Mesh) -> PyTree:
    """What `shard` would give, as shapes alone."""

    def describe(leaf: Any) -> Any:
        if mesh.size == 1 or entities is None or not is_table(leaf, entities):
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, PartitionSpec()))
        shape, by_rows = (entities + -entities % mesh.size, *leaf.shape[1:]), NamedSharding(mesh, PartitionSpec(AXIS))
        return Sharded(jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=by_rows), 0, entities)

    return jax.tree.map(describe, tree)


def measure(steps: Steps, devices: Sequence[jax.Device]) -> dict[str, float]:
    mesh, is_gpu = Mesh(np.array(devices), AXIS), devices[0].platform != "cpu"
    data = _described(arguments_of(steps)[1:], None, mesh)
    loop = sharded_loop(steps.function, **steps.static | {"shapes": steps.static["shapes"][:1]})
    lowered = jax.jit(loop, donate_argnums=0).lower(_described(steps.state, steps.entities, mesh), *data)
    with tempfile.TemporaryDirectory() as dump:
        compiled = lowered.compile({"xla_dump_to": dump} | WITHOUT_A_DEVICE if is_gpu else {})
        if is_gpu:
            counts = count_step(Path(dump), compiled.as_text(), is_loop=True)._asdict()
        else:  # For a GPU that is not there, XLA counts no operations.
            counts = {"GFLOP on all devices": compiled.cost_analysis()["flops"] * len(devices) / 1e9}
    memory, sizes = compiled.memory_analysis(), collective_bytes(compiled.as_text())
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return counts | {
        "collectives": len(sizes),
        "MB in collectives": sum(sizes) / 1e6,
        "MB on a device": (held + memory.temp_size_in_bytes) / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default="icews18")
    parser.add_argument("--entities", type=int, help="of a generated graph, in place of the data")
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--h100", action="store_true", help="compile for H100s that are not there")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program writes no list of its launches.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", arguments.devices)
    ABSENT_BYTES.set(MEMORY_BYTES if arguments.h100 else None)

    graph = (
        generate_graph(entities=arguments.entities, times=100) if arguments.entities else tkg_jax.load(arguments.data)
    )
    trainer = choose_trainer("cygnet", graph, {})
    steps = trainer.steps(trainer.shapes(), 1)[0]
    devices = absent_h100s(arguments.devices) if arguments.h100 else jax.devices("cpu")
    alone, sharded = measure(steps, devices[:1]), measure(steps, devices)
    print(f"CyGNet on {graph.name}, with {len(graph.entities):,} entities: one device; {len(devices)}; their ratio")
    for name, value in alone.items():
        ratio = f"{sharded[name] / value:.2f}" if value else ""
        print(f"{name:>22} {value:12,.1f} {sharded[name]:12,.1f} {ratio:>6}")


if __name__ == "__main__":
    main()
