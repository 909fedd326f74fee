"""Timing an epoch in PyTorch, on the device and at the precision of tkg-jax."""

import copy
import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import torch
from torch import Tensor, nn

from tkg_jax.benchmark.instruments import typical_seconds

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
_WARM_UP_STEPS = 10


class Baseline(NamedTuple):
    model: nn.Module
    batches: Sequence[Any]
    """They are on the device before the clock starts."""
    make_step: Callable[[], Callable[[Any], Tensor]]
    """Makes fresh optimizers, and a step that returns the loss summed over a batch's queries."""
    queries: int


def time_baseline(baseline: Baseline, precision: str, mode: str) -> dict[str, float]:
    """Return the seconds of an epoch in one of `throughput.MODES`, and the loss of the first."""
    model, batches, make_step, queries = baseline
    # XLA does both. e^-100 is a denormal, and those slow a CPU down many times. On a GPU, float32 means TF32.
    torch.set_flush_denormal(True)
    torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")
    torch.manual_seed(0)
    if mode == "compiled":
        for module in model if isinstance(model, nn.ModuleList) else [model]:
            module.compile()
    total = torch.zeros((), device=DEVICE)

    def calls_for(batches: Sequence[Any]) -> list[Callable[[], None]]:
        step = make_step()

        def call(batch: Any) -> None:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bfloat16", cache_enabled=False):
                total.add_(step(batch))

        return [partial(call, batch) for batch in batches]

    def run(calls: list[Callable[[], None]]) -> float:
        total.zero_()
        for call in calls:
            call()
        return total.item()

    start, losses = copy.deepcopy(model.state_dict()), []
    run(calls_for(batches if mode == "compiled" else batches[-_WARM_UP_STEPS:]))
    epoch = calls_for(batches)
    replayed = _as_cuda_graphs(epoch) if mode == "graphs" else epoch

    model.load_state_dict(start)
    return {"seconds": typical_seconds(lambda: losses.append(run(replayed) / queries)), "loss": losses[0]}


def _as_cuda_graphs(calls: list[Callable[[], None]]) -> list[Callable[[], None]]:
    """Capture a graph for each batch, as their shapes differ. They run in order, and so can share their memory."""
    gc.freeze()  # Collecting one of JAX's programs unloads it from the GPU, which would spoil a capture.
    pool, graphs = torch.cuda.graph_pool_handle(), [torch.cuda.CUDAGraph() for _ in calls]
    with torch.cuda.stream(torch.cuda.Stream()):
        for graph, call in zip(graphs, calls, strict=True):
            graph.capture_begin(pool)
            call()
            graph.capture_end()
    return [graph.replay for graph in graphs]


def adagrad(model: nn.Module, learning_rate: float) -> torch.optim.Optimizer:
    """PyTorch 2.11 fuses it on a CPU only. Its default on a GPU updates all tensors at once."""
    return torch.optim.Adagrad(model.parameters(), learning_rate, fused=True if DEVICE == "cpu" else None)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    optimizer.zero_grad()
    with torch.autocast(DEVICE, enabled=False):
        loss.backward()
        optimizer.step()
    return loss.detach()


def parameter(values: Any) -> nn.Parameter:
    return nn.Parameter(torch.tensor(jax.device_get(values), device=DEVICE))
