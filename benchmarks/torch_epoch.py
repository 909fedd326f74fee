"""Timing an epoch in PyTorch, on the device and at the precision of tkg-jax."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import torch
from machine import timed, typical_seconds
from torch import Tensor, nn

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
_WARM_UP_STEPS = 10


class Baseline(NamedTuple):
    model: nn.Module
    batches: Sequence[Any]
    """On the device, before the clock starts."""
    make_step: Callable[[], Callable[[Any], Tensor]]
    """Makes fresh optimizers, and a step that returns the loss summed over a batch's queries."""
    queries: int


def time_baseline(baseline: Baseline, precision: str, compiled: bool) -> dict[str, float]:
    model, batches, make_step, queries = baseline
    # XLA does both. e^-100 is a denormal, and those slow a CPU down many times. On a GPU, float32 means TF32.
    torch.set_flush_denormal(True)
    torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")
    torch.manual_seed(0)
    if compiled:
        for module in model if isinstance(model, nn.ModuleList) else [model]:
            module.compile()

    def run(batches: Sequence[Any]) -> float:
        step, total = make_step(), torch.zeros((), device=DEVICE)
        for batch in batches:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bfloat16"):
                total += step(batch)
        return total.item()

    start = copy.deepcopy(model.state_dict())
    run(batches if compiled else batches[-_WARM_UP_STEPS:])
    losses = []

    def attempt() -> float:
        model.load_state_dict(start)
        loss, seconds = timed(lambda: run(batches))
        losses.append(loss / queries)
        return seconds

    return {"seconds": typical_seconds(attempt), "loss": losses[0]}


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    optimizer.zero_grad()
    with torch.autocast(DEVICE, enabled=False):
        loss.backward()
        optimizer.step()
    return loss.detach()


def parameter(values: Any) -> nn.Parameter:
    return nn.Parameter(torch.tensor(jax.device_get(values), device=DEVICE))
