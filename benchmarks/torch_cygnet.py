"""CyGNet in PyTorch, twice: the equations as written, and with tkg-jax's algebra.

Both get index tensors prepared ahead of time, a loss in log space and the fused optimizer.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch_epoch import DEVICE, Baseline, descend, parameter

from tkg_jax.benchmark.instruments import seconds_of, typical_seconds
from tkg_jax.data.graph import ENTITY_SIDES, OBJECT, RELATION, SUBJECT, TIME, Facts, orient
from tkg_jax.data.index import HistoryIndex, Slices
from tkg_jax.data.shapes import cut_snapshots
from tkg_jax.forecasting.cygnet import FEW_SUBJECTS, OUTSIDE, CyGNetSettings
from tkg_jax.training.trainer import Trainer

BLOCKS = "subject", "relation", "time"


class Batch(NamedTuple):
    subject: Int[Tensor, " queries"]
    relation: Int[Tensor, " queries"]
    time: Int[Tensor, ""]
    row: Int[Tensor, " facts"]
    answer: Int[Tensor, " facts"]
    repeated: Bool[Tensor, " facts"]
    history: tuple[Int[Tensor, " ones"], Int[Tensor, " ones"]]
    empty_rows: Int[Tensor, " empty"]
    relations: Int[Tensor, " relations"]
    """The distinct ones; `slot` is each query's place among them."""
    slot: Int[Tensor, " queries"]
    subjects: Int[Tensor, " subjects"]
    subject_slot: Int[Tensor, " queries"]


def coordinates(answers: Int[np.ndarray, " index"], slices: Slices) -> tuple[Tensor, Tensor]:
    count = np.asarray(slices.length)
    row = np.repeat(np.arange(len(count)), count)
    column = answers[np.arange(len(row)) + (slices.start + count - count.cumsum())[row]]
    return torch.tensor(row, device=DEVICE), torch.tensor(column, dtype=torch.long, device=DEVICE)


def make_batch(facts: Facts, repeated: np.ndarray, index: HistoryIndex, merge: bool) -> Batch:
    queries, row, time = facts[:, :OBJECT], np.arange(len(facts)), int(facts[0, TIME])
    if merge:
        queries, row = np.unique(queries, axis=0, return_inverse=True)
    slices = index.vocabulary.before(*queries.T, time)
    ids = queries[:, SUBJECT], queries[:, RELATION], row, facts[:, OBJECT], np.flatnonzero(slices.length == 0)
    subject, relation, row, answer, empty = (torch.tensor(x, dtype=torch.long, device=DEVICE) for x in ids)
    when, repeats = (torch.tensor(x, device=DEVICE) for x in (time, repeated))
    history = coordinates(index.vocabulary.answers, slices)
    distinct = *relation.unique(return_inverse=True), *subject.unique(return_inverse=True)
    return Batch(subject, relation, when, row, answer, repeats, history, empty, *distinct)


class Base(nn.Module):
    """Starts from the weights of a tkg-jax model, so that the losses can be compared."""

    merges_queries = False

    def __init__(self, weights: Mapping, settings: CyGNetSettings) -> None:
        super().__init__()
        self.settings = settings
        self.entity, self.relation, self.time_unit = (
            parameter(weights[name]) for name in ("entity", "relation", "time_unit")
        )

    def time(self, batch: Batch) -> Float[Tensor, " dim"]:
        return (batch.time + 1) * self.time_unit[0].detach()

    def mix(self, log_copy: Tensor, log_generation: Tensor) -> Tensor:
        alpha = self.settings.alpha
        return torch.logaddexp(math.log(alpha) + log_copy, math.log(1 - alpha) + log_generation)

    def forward(self, batch: Batch) -> Float[Tensor, ""]:
        penalty = sum(table.square().mean() for table in (self.entity, self.relation, self.time_unit))
        return -self.mix(*self.log_probabilities(batch)).mean() + self.settings.regularisation * penalty


class AsWritten(Base):
    def __init__(self, weights: Mapping, settings: CyGNetSettings) -> None:
        super().__init__(weights, settings)
        modes = weights["copy_mode"], weights["generation_mode"]
        self.weights = nn.ParameterList(parameter(np.hstack([mode[b] for b in BLOCKS])) for mode in modes)
        self.biases = nn.ParameterList(parameter(mode["bias"]) for mode in modes)

    def log_softmaxes(self, batch: Batch) -> tuple[Tensor, Tensor]:
        time = self.time(batch).expand(len(batch.subject), -1)
        inputs = torch.cat([self.entity[batch.subject], self.relation[batch.relation], time], dim=1)
        copy, generation = (nn.functional.linear(inputs, *p) for p in zip(self.weights, self.biases, strict=True))
        mask = torch.full_like(copy, OUTSIDE)
        mask[batch.history] = mask.new_zeros(())
        return mask.add_(copy.tanh_()).log_softmax(1), generation.log_softmax(1)

    def log_probabilities(self, batch: Batch) -> list[Float[Tensor, " facts"]]:
        return [rows[batch.row, batch.answer] for rows in self.log_softmaxes(batch)]

    @torch.no_grad()
    def ranks(self, batch: Batch, removed: tuple[Tensor, Tensor]) -> Float[Tensor, " facts"]:
        scores = self.mix(*self.log_softmaxes(batch))
        own = scores[batch.row, batch.answer][:, None]
        scores[removed] = -math.inf
        return 1 + (scores > own).sum(1) + (scores == own).sum(1) / 2


class SameAlgebra(Base):
    """The split product, a row per distinct query and subject, and the sparse copy softmax."""

    merges_queries = True

    def __init__(self, weights: Mapping, settings: CyGNetSettings) -> None:
        super().__init__(weights, settings)
        self.modes = nn.ModuleList(
            nn.ParameterDict({name: parameter(value) for name, value in weights[mode].items()})
            for mode in ("copy_mode", "generation_mode")
        )

    def log_probabilities(self, batch: Batch) -> list[Float[Tensor, " facts"]]:
        subject, time = self.entity[batch.subject], self.time(batch)
        relations, slot = batch.relations, batch.slot
        copy_rest, generation_rest = (
            torch.addmm(mode["time"] @ time + mode["bias"], self.relation[relations], mode["relation"].T)
            for mode in self.modes
        )
        copy, generation = (mode["subject"] for mode in self.modes)
        logits = generation_rest.index_select(0, slot)
        if len(batch.subjects) > FEW_SUBJECTS * len(subject):
            logits.addmm_(subject, generation.T)
        else:
            logits.add_((self.entity[batch.subjects] @ generation.T).index_select(0, batch.subject_slot))
        log_generation = logits.log_softmax(1)[batch.row, batch.answer]

        row, column = torch.cat([batch.history[0], batch.row]), torch.cat([batch.history[1], batch.answer])
        products = subject.index_select(0, row) * copy.index_select(0, column)
        single = (products.sum(1) + copy_rest[slot[row], column]).tanh()
        in_history, own = single.split([len(batch.history[0]), len(batch.row)])
        totals = subject.new_zeros(len(subject)).index_add(0, batch.history[0], in_history.exp())
        outside = (totals > 0)[batch.row] & ~batch.repeated
        empty = batch.empty_rows
        everything = torch.addmm(copy_rest.index_select(0, slot[empty]), subject[empty], copy.T).tanh().exp()
        totals = totals.index_add(0, empty, everything.sum(1))
        return [own + OUTSIDE * outside - totals[batch.row].log(), log_generation]

    def for_jax(self) -> dict[str, Mapping]:
        """Return the weights under the names that tkg-jax gives them."""
        tables = {name: table.numpy(force=True) for name, table in self.named_parameters(recurse=False)}
        copy, generation = ({name: part.numpy(force=True) for name, part in mode.items()} for mode in self.modes)
        return {"params": tables | {"copy_mode": copy, "generation_mode": generation}}


VARIANTS = {"as written": AsWritten, "with our algebra": SameAlgebra}


def cygnet_baseline(kind: type[Base], trainer: Trainer) -> Baseline:
    """Make a model for each side. An epoch takes the batches of the first, and then those of the second."""
    settings, weights, batches = trainer.settings, trainer.init().params, []
    models = nn.ModuleList(kind(weights[side]["params"], settings) for side in ENTITY_SIDES)
    for number, side in enumerate(ENTITY_SIDES):
        facts = orient(trainer.graph.train, side)
        index = HistoryIndex(facts)
        repeated = index.is_repeated(facts, facts[:, TIME])
        for rows in cut_snapshots(facts[:, TIME], settings.batch_size):
            batches.append((number, make_batch(facts[rows], repeated[rows], index, kind.merges_queries)))

    def make_step() -> Callable[[tuple[int, Batch]], Tensor]:
        options = dict(amsgrad=True, fused=True, capturable=DEVICE == "cuda")
        optimizers = [torch.optim.Adam(model.parameters(), settings.learning_rate, **options) for model in models]

        def step(numbered: tuple[int, Batch]) -> Tensor:
            number, batch = numbered
            return len(batch.answer) * descend(optimizers[number], models[number](batch))

        return step

    return Baseline(models, batches, make_step, len(models) * len(trainer.graph.train))


def validated_epochs(trainer: Trainer) -> Iterator[tuple[float, float]]:
    """Yield each epoch's seconds of training, and its validation MRR by our evaluator."""
    baseline = cygnet_baseline(SameAlgebra, trainer)
    step = baseline.make_step()
    torch.set_flush_denormal(True)
    for _ in range(trainer.settings.epochs):
        seconds = seconds_of(lambda: sum(map(step, baseline.batches)).item())
        params = {side: model.for_jax() for side, model in zip(ENTITY_SIDES, baseline.model, strict=True)}
        yield seconds, trainer.validate(params).metrics["mrr"]


def time_validation(trainer: Trainer) -> float:
    """Return the seconds to rank both sides of the validation split, with the equations as written."""
    weights, work = trainer.init().params, []
    for side in ENTITY_SIDES:
        facts, index = orient(trainer.graph.valid, side), HistoryIndex(orient(trainer.graph.facts, side))
        model = AsWritten(weights[side]["params"], trainer.settings)
        for rows in cut_snapshots(facts[:, TIME], trainer.settings.batch_size):
            own, now = facts[rows], facts[rows[0], TIME]
            true_now = index.occurrences.between(*own[:, :OBJECT].T, now, now + 1)
            batch = make_batch(own, index.is_repeated(own, own[:, TIME]), index, merge=False)
            work.append(partial(model.ranks, batch, coordinates(index.occurrences.answers, true_now)))
    torch.set_flush_denormal(True)

    def rank_all() -> float:
        return torch.cat([rank() for rank in work]).sum().item()

    rank_all()  # To warm up.
    return typical_seconds(rank_all)
