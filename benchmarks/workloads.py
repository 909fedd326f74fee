"""The models and data that the benchmarks measure, and a process of its own for each measurement."""

import multiprocessing
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import tkg_jax
from tkg_jax.data import Graph
from tkg_jax.data.generated import generate_graph
from tkg_jax.runs.trainers import choose_trainer, trainer_for
from tkg_jax.training.trainer import Trainer


class Workload(NamedTuple):
    model: str
    data: str | Graph
    settings: Mapping[str, Any] = {}
    baselines: tuple[str, ...] = ()
    """The variants of it that PyTorch runs."""

    def on(self, data: str | Graph | None, **settings: Any) -> "Workload":
        return self._replace(data=data or self.data, settings={**self.settings, **settings})

    def graph(self) -> Graph:
        return generate_graph() if self.data == "generated" else tkg_jax.load(self.data)

    def trainer(self) -> Trainer:
        return choose_trainer(self.model, self.graph(), self.settings)


_TWO_WAYS = "as written", "with our algebra"
WORKLOADS = {
    "cygnet": Workload("cygnet", "yago", {}, _TWO_WAYS),
    "cygnet-icews18": Workload("cygnet", "icews18", {}, _TWO_WAYS),
    "tntcomplex": Workload("tntcomplex", "icews14", {}, ("as written",)),
    "tntcomplex-1200": Workload("tntcomplex", "icews14", {"dim": 1200}, ("as written",)),
    "boxte": Workload("boxte", "icews14", {}, ("as written",)),
    "wgan": Workload("ttranse", "icews14", {"sampler": "wgan"}, ("as written",)),
    "wasserstein": Workload("tcomplex", "icews14", {"recipe": "wasserstein"}),
}


def workload_named(name: str) -> Workload:
    """Return one of `WORKLOADS`, or else the model of that name with its defaults."""
    return WORKLOADS.get(name) or Workload(name, "icews14s" if trainer_for(name).task_type.forecasts else "icews14")


def in_own_process(work: Callable[..., Any], *arguments: Any) -> Any:
    """Call the work in a new process, where it has the device to itself and compiles afresh."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()
