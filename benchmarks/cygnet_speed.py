"""One epoch and one validation pass of CyGNet's object side, in tkg-jax and in PyTorch.

    python benchmarks/cygnet_speed.py yago

All start from the same weights, and the run fails if their mean losses differ.
"""

import argparse
from functools import partial

import jax
import numpy as np
import torch
from machine import describe_machine, timed
from torch_cygnet import AsWritten, Base, SameAlgebra, coordinates, make_batch

import tkg_jax
from tkg_jax.data.graph import OBJECT, TIME, Facts, Graph
from tkg_jax.data.shapes import cut_snapshots
from tkg_jax.evaluation import Evaluator, Protocol
from tkg_jax.history import HistoryIndex
from tkg_jax.steps.optimizers import TrainState
from tkg_jax.steps.snapshot_epoch import pack_epoch, train_steps
from tkg_jax.training.methods.cygnet import CyGNetMethod

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


def time_jax(method: CyGNetMethod, start: TrainState) -> tuple[float, float]:
    graph, settings = method.graph, method.settings
    packed, shapes = pack_epoch(graph.train, len(graph.entities), settings.batch_size)
    state = TrainState(start.params["object"], start.optimizer["object"])
    arguments = state, jax.device_put(packed), 0, len(packed.shape_of)
    compiled, compiling = timed(lambda: train_steps.lower(*arguments, shapes=shapes, settings=settings).compile())
    (state, total), seconds = timed(lambda: compiled(*arguments))

    # The evaluator ranks both sides, so halve its time. The subject side's weights do not affect it.
    evaluate = partial(Evaluator(graph, Protocol("valid")), method.scorer(start.params | {"object": state.params}))
    (_, first), (result, validating) = timed(evaluate), timed(evaluate)
    print(f"tkg-jax: compiling {compiling:.1f} s for training and {first - validating:.1f} s for validation")
    print(f"  validation {validating / 2:.2f} s, {validating / 2 / seconds:.1%} of an epoch, ", end="")
    print(f"MRR {100 * result.by_side['object']['mrr']:.2f}")
    return seconds, float(total) / len(graph.train)


def torch_batches(facts: Facts, index: HistoryIndex, model: Base) -> list:
    repeated = index.is_repeated(facts, facts[:, TIME])
    cuts = cut_snapshots(facts[:, TIME], model.settings.batch_size)
    return [
        (facts[rows], make_batch(facts[rows], repeated[rows], index, model.merges_queries, DEVICE)) for rows in cuts
    ]


def time_torch(model: Base, graph: Graph) -> tuple[float, float]:
    batches = torch_batches(graph.train, HistoryIndex(graph.train), model)
    optimizer = torch.optim.Adam(model.parameters(), model.settings.learning_rate, amsgrad=True, fused=True)

    def epoch() -> float:
        total = 0.0
        for facts, batch in batches:
            optimizer.zero_grad()
            loss = model(batch)
            loss.backward()
            optimizer.step()
            total += loss.detach() * len(facts)
        return float(total) / len(graph.train)

    loss, seconds = timed(epoch)
    return seconds, loss


def time_torch_validation(model: AsWritten, graph: Graph) -> None:
    index, work = HistoryIndex(graph.facts), []
    for facts, batch in torch_batches(graph.valid, index, model):
        true_now = index.occurrences.between(*facts[:, :OBJECT].T, batch.time, batch.time + 1)
        work.append((batch, coordinates(index.occurrences.answers, true_now, DEVICE)))
    mrr, seconds = timed(lambda: float(torch.cat([model.ranks(*item) for item in work]).reciprocal().mean()))
    print(f"PyTorch as written: validation {seconds:.2f} s, MRR {100 * mrr:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="yago")
    graph = tkg_jax.load(parser.parse_args().data)
    print(f"{graph.name}, {len(graph.train):,} facts; {describe_machine()}, torch {torch.__version__}")
    # XLA does the same. e^-100 is a denormal, and those slow a CPU down many times.
    torch.set_flush_denormal(True)

    method = CyGNetMethod("cygnet", graph, CyGNetMethod.choose_settings("cygnet", graph, {}))
    start = method.init()
    weights = jax.tree.map(np.array, start.params["object"]["params"])
    results = {"tkg-jax": time_jax(method, start)}
    as_written = AsWritten(weights, method.settings).to(DEVICE)
    results["PyTorch as written"] = time_torch(as_written, graph)
    time_torch_validation(as_written, graph)
    results["PyTorch with our algebra"] = time_torch(SameAlgebra(weights, method.settings).to(DEVICE), graph)

    our_seconds, our_loss = results["tkg-jax"]
    for name, (seconds, loss) in results.items():
        rate, ratio = len(graph.train) / seconds, seconds / our_seconds
        print(f"{name:26}{seconds:7.1f} s {rate:9,.0f} facts/s {ratio:6.2f} x   loss {loss:.4f}")
    np.testing.assert_allclose([loss for _, loss in results.values()], our_loss, rtol=2e-3)


if __name__ == "__main__":
    main()
