"""The work that the benchmarks time in tkg-jax, and the least arithmetic and memory traffic that it needs.

A floor counts only the products with a table of all entities, and one pass of the optimizer per step. Rows are real
ones: padding is our loss.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from generated import generate_graph
from machine import compilations, peak_bytes, timed, typical_seconds

import tkg_jax
from tkg_jax._util.progress import ignore_progress
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts, distinct_rows, with_inverses
from tkg_jax.data.shapes import cut_snapshots
from tkg_jax.forecasting.history.counts import SCALES
from tkg_jax.history import HistoryIndex
from tkg_jax.runs.loop import train_epoch
from tkg_jax.runs.trainers import choose_trainer
from tkg_jax.training.trainer import Trainer

_TRAINED_PRODUCT = 6
"""Operations per term of a matrix product with both its gradients: three products, each a multiply and an add."""


class Work(NamedTuple):
    operations: float
    bytes: float


class Workload(NamedTuple):
    model: str
    data: str
    changes: Mapping[str, Any] = {}
    work: Callable[[Trainer], Work] | None = None
    """Its floor."""
    baselines: tuple[str, ...] = ()
    """The variants that PyTorch runs."""

    def on(self, data: str | None, **changes: Any) -> "Workload":
        return self._replace(data=data or self.data, changes={**self.changes, **changes})

    def trainer(self, one_side: bool = True) -> Trainer:
        graph = generate_graph() if self.data == "generated" else tkg_jax.load(self.data)
        trainer = choose_trainer(self.model, graph, self.changes)
        if self.model == "cygnet" and one_side:
            del trainer.networks.by_side["subject"]  # It is the same work again.
        return trainer


def time_epoch(trainer: Trainer) -> dict[str, Any]:
    """The first epoch: once to pack the batches and compile, and then for the clock."""
    with compilations() as compiling:
        figures = train_epoch(trainer, trainer.init(), 1, ignore_progress)[1]

    def attempt() -> float:
        state = jax.block_until_ready(trainer.init())
        return timed(lambda: train_epoch(trainer, state, 1, ignore_progress))[1]

    return {
        "facts": len(trainer.graph.train),
        "seconds": typical_seconds(attempt),
        "compile_seconds": compiling.seconds,
        "compilations": compiling.count,
        "peak_bytes": peak_bytes(),
        "loss": figures["loss"],
    }


def time_evaluation(trainer: Trainer, split: str = "valid") -> dict[str, Any]:
    """Both sides of a split, under the time-aware filter. The weights are untrained, which costs the same."""
    predictor = trainer.predictor(jax.block_until_ready(trainer.init()).params)
    evaluator, scorer = predictor.evaluator(trainer.task.protocol(split)), predictor.score
    with compilations() as compiling:
        evaluator(scorer)
    return {
        "facts": len(trainer.graph.split(split)),
        "seconds": typical_seconds(lambda: timed(lambda: evaluator(scorer))[1]),
        "compile_seconds": compiling.seconds,
        "compilations": compiling.count,
        "peak_bytes": peak_bytes(),
    }


def cygnet_work(trainer: Trainer) -> Work:
    """Generation needs a row per distinct subject, copying one per query without history, and both one per relation."""
    facts, rows = trainer.graph.train, 0
    index, cuts = HistoryIndex(facts), cut_snapshots(facts[:, TIME], trainer.settings.batch_size)
    for batch in cuts:
        queries = np.unique(facts[batch, :OBJECT], axis=0)
        empty = index.vocabulary.before(*queries.T, facts[batch[0], TIME]).length == 0
        rows += len(set(queries[:, SUBJECT])) + len(set(queries[:, RELATION]))
        rows += empty.sum() + len(set(queries[empty, RELATION]))
    terms = int(rows) * trainer.settings.dim * len(trainer.graph.entities)
    return Work(_TRAINED_PRODUCT * terms, len(cuts) * _update_bytes(trainer))


def echo_work(trainer: Trainer) -> Work:
    facts = with_inverses(trainer.graph.train, len(trainer.graph.relations))
    queries = _queries(facts[facts[:, TIME] > facts[:, TIME].min()])
    terms = len(queries) * (trainer.settings.dim + len(SCALES)) * len(trainer.graph.entities)
    steps = len(cut_snapshots(queries[:, TIME], trainer.settings.batch_size))
    return Work(_TRAINED_PRODUCT * terms, steps * _update_bytes(trainer))


def tntcomplex_work(trainer: Trainer) -> Work:
    queries, settings = 2 * len(trainer.graph.train), trainer.settings
    terms = queries * 2 * settings.dim * len(trainer.graph.entities)
    return Work(_TRAINED_PRODUCT * terms, queries / settings.batch_size * _update_bytes(trainer))


def wgan_work(trainer: Trainer) -> Work:
    """Every query gets the generator's logits. One in `critic_steps` also trains it against the critic's scores."""
    queries, settings = len(trainer.graph.train), trainer.settings
    inputs, steps = 3 * settings.generator_dim + 1, queries / settings.batch_size
    per_entity = 2 * inputs + (_TRAINED_PRODUCT * inputs + 2 * settings.dim) / settings.critic_steps
    traffic = _update_bytes(trainer, "critic") + _update_bytes(trainer, "generator") / settings.critic_steps
    return Work(queries * per_entity * len(trainer.graph.entities), steps * traffic)


def evaluation_work(trainer: Trainer) -> Work:
    """Of TNTComplEx: a row of scores per distinct query, which is written once and read once."""
    rows = len(_queries(with_inverses(trainer.graph.valid, len(trainer.graph.relations))))
    scores = rows * len(trainer.graph.entities)
    return Work(scores * 2 * 2 * trainer.settings.dim, scores * 2 * 4)


def _queries(facts: Facts) -> Facts:
    return facts[distinct_rows(facts[:, [SUBJECT, RELATION, TIME]])]


def _update_bytes(trainer: Trainer, player: str | None = None) -> int:
    """To read and write the weights and the optimizer's state."""
    parts = [part[player] if player else part for part in jax.eval_shape(trainer.init)]
    return 2 * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(parts))


_TWO_WAYS = "as written", "with our algebra"
WORKLOADS = {
    "cygnet": Workload("cygnet", "yago", {}, cygnet_work, _TWO_WAYS),
    "cygnet-icews18": Workload("cygnet", "icews18", {}, cygnet_work, _TWO_WAYS),
    "echo": Workload("echo", "icews14s", {}, echo_work),
    "wgan": Workload("ttranse", "icews14", {"sampler": "wgan"}, wgan_work, ("as written",)),
    "wasserstein": Workload("tcomplex", "icews14", {"recipe": "wasserstein"}),
    "tntcomplex": Workload("tntcomplex", "icews14", {}, tntcomplex_work, ("as written",)),
    "tntcomplex-1200": Workload("tntcomplex", "icews14", {"dim": 1200}, tntcomplex_work, ("as written",)),
    "evaluation": Workload("tntcomplex", "icews14", {}, evaluation_work),
}
