"""TNTComplEx, and the WGAN round with a TTransE critic, in PyTorch.

They start from the weights of tkg-jax and take its batches. Scoring all entities is one matrix product, the optimizers
are fused where PyTorch allows it, and all indices are prepared ahead of time.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, embedding, linear
from torch_cygnet import coordinates
from torch_epoch import DEVICE, Baseline, adagrad, descend, parameter

from tkg_jax.completion.epoch import plan_epoch
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.trainer import CompletionTrainer
from tkg_jax.completion.wgan.generator import MASKED
from tkg_jax.data.graph import with_inverses
from tkg_jax.history import HistoryIndex

Rows = Float[Tensor, "batch width"]


class Batch(NamedTuple):
    subject: Int[Tensor, " batch"]
    relation: Int[Tensor, " batch"]
    answer: Int[Tensor, " batch"]
    time: Int[Tensor, " batch"]
    known: tuple[Int[Tensor, " ones"], Int[Tensor, " ones"]]


def make_rounds(trainer: CompletionTrainer) -> list[list[Batch]]:
    examples = with_inverses(trainer.points.of_facts(trainer.graph.train), trainer.points.relations)
    steps_per_round = trainer.settings.critic_steps if trainer.settings.sampler == "wgan" else 1
    plan, known = plan_epoch(examples, trainer.settings, 1, steps_per_round), HistoryIndex(examples).occurrences

    def batch(facts: np.ndarray) -> Batch:
        subject, relation, _, time = facts.T
        same_time = coordinates(known.answers, known.between(subject, relation, time, time + 1))
        return Batch(*(torch.tensor(column, dtype=torch.long, device=DEVICE) for column in facts.T), same_time)

    return [
        [batch(examples[rows[real]]) for rows, real in zip(steps, weights > 0, strict=True) if real.any()]
        for steps, weights in zip(plan.example, plan.weight, strict=True)
    ]


class Tables(nn.Module):
    def __init__(self, weights: Mapping, settings: CompletionSettings) -> None:
        super().__init__()
        self.settings = settings
        for name, values in weights.items():
            setattr(self, name, parameter(values))


def multiply(a: Rows, b: Rows) -> Rows:
    (a_re, a_im), (b_re, b_im) = a.chunk(2, 1), b.chunk(2, 1)
    return torch.cat([a_re * b_re - a_im * b_im, a_re * b_im + a_im * b_re], 1)


def cubed_moduli(rows: Rows) -> Float[Tensor, ""]:
    real, imaginary = rows.chunk(2, 1)
    squares = real.square() + imaginary.square()
    return (squares * squares.clamp(min=1e-12).sqrt()).sum()


class TNTComplEx(Tables):
    def forward(self, batch: Batch) -> Float[Tensor, ""]:
        subject, answer = embedding(torch.stack([batch.subject, batch.answer]), self.entity)
        timed = multiply(embedding(batch.relation, self.relation), embedding(batch.time, self.time))
        static = embedding(batch.relation, self.static_relation)
        fit = cross_entropy(linear(multiply(subject, timed + static), self.entity), batch.answer)
        n3 = 2 * (cubed_moduli(subject) + cubed_moduli(answer)) + cubed_moduli(timed) + cubed_moduli(static)
        roughness = cubed_moduli(self.time.diff(dim=0)) / (len(self.time) - 1)
        return fit + self.settings.n3 * n3 / len(subject) + self.settings.smoothness * roughness


def tntcomplex_baseline(trainer: CompletionTrainer) -> Baseline:
    model = TNTComplEx(trainer.init().params["critic"]["params"], trainer.settings)

    def make_step() -> Callable[[list[Batch]], Tensor]:
        optimizer = adagrad(model, trainer.settings.learning_rate)
        return lambda batches: len(batches[0].answer) * descend(optimizer, model(batches[0]))

    return _baseline(model, trainer, make_step)


class TTransE(Tables):
    def parts(self, batch: Batch) -> tuple[Rows, Rows, Float[Tensor, "batch 1"]]:
        """The relation, the time, and 1 for an inverse."""
        inverse = (batch.relation >= len(self.relation)).float()[:, None]
        return embedding(batch.relation % len(self.relation), self.relation), embedding(batch.time, self.time), inverse

    def query(self, subject: Rows, batch: Batch) -> Rows:
        relation, time, inverse = self.parts(batch)
        return subject + (1 - 2 * inverse) * (relation + time)

    def forward(self, batch: Batch, negatives: Tensor, log_chances: Tensor) -> Float[Tensor, ""]:
        rows = embedding(torch.column_stack([batch.subject, batch.answer, negatives]), self.entity)
        subject, candidates = rows.split([1, rows.shape[1] - 1], 1)
        scores = -(self.query(subject[:, 0], batch)[:, None] - candidates).norm(dim=2)
        fit = -(scores - log_chances).log_softmax(1)[:, 0].mean()
        return fit + self.settings.smoothness * self.time.diff(dim=0).abs().pow(3).sum() / (len(self.time) - 1)

    @torch.no_grad()
    def score_all(self, batch: Batch) -> Float[Tensor, "batch entities"]:
        query = self.query(embedding(batch.subject, self.entity), batch)
        return torch.cdist(query, self.entity, compute_mode="use_mm_for_euclid_dist").neg_()


class Generator(Tables):
    def __init__(self, weights: Mapping, settings: CompletionSettings) -> None:
        super().__init__({name: weights[name] for name in ("weight", "bias")}, settings)
        self.backbone = TTransE(weights["backbone"], settings)

    def logits(self, batch: Batch) -> Float[Tensor, "batch entities"]:
        inputs = torch.cat([embedding(batch.subject, self.backbone.entity), *self.backbone.parts(batch)], 1)
        return linear(inputs, self.weight, self.bias).float()

    def forward(self, batch: Batch, rewards: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """The generator's loss, or without rewards its negatives. One entry, so that `compile` covers both."""
        if rewards is None:
            return self.propose(batch)
        logits = self.logits(batch)
        logits[batch.known] = logits.new_full((), MASKED)
        log_chances = logits.log_softmax(1)
        return -(log_chances.exp() * rewards.sub(log_chances, alpha=self.settings.entropy_bonus)).sum() / len(logits)

    @torch.no_grad()
    def propose(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Negatives, and the log chances of the answer and of them. A running sum is far quicker than `multinomial`."""
        share, size, logits = self.settings.uniform_share, len(self.weight), self.logits(batch)
        shape, answer = (len(logits), self.settings.negatives), batch.answer[:, None]
        known = logits[batch.known]
        logits[batch.known] = logits.new_full((), MASKED)
        peak = logits.amax(1, keepdim=True)
        running = (logits - peak).exp_().cumsum_(1)
        logits[batch.known] = known
        drawn = torch.searchsorted(running, (1 - torch.rand(shape, device=DEVICE)) * running[:, -1:])
        uniform = (answer + torch.randint(1, size, shape, device=DEVICE)) % size
        negatives = torch.where(torch.rand(shape, device=DEVICE) < share, uniform, drawn)
        relative = (logits.gather(1, torch.cat([answer, negatives], 1)) - peak).clamp(-30, 30)
        return negatives, ((1 - share) * relative.exp() / running[:, -1:] + share / size).log()


def wgan_baseline(trainer: CompletionTrainer) -> Baseline:
    params, settings = trainer.init().params, trainer.settings
    critic, generator = (
        TTransE(params["critic"]["params"], settings),
        Generator(params["generator"]["params"], settings),
    )

    def make_step() -> Callable[[list[Batch]], Tensor]:
        of_critic = adagrad(critic, settings.learning_rate)
        of_generator = adagrad(generator, settings.generator_learning_rate)

        def play(batches: list[Batch]) -> Tensor:
            total = sum(len(batch.answer) * descend(of_critic, critic(batch, *generator(batch))) for batch in batches)
            descend(of_generator, generator(batches[0], critic.score_all(batches[0]).float()))
            return total

        return play

    return _baseline(nn.ModuleList([critic, generator]), trainer, make_step)


def _baseline(model: nn.Module, trainer: CompletionTrainer, make_step: Callable[[], Callable]) -> Baseline:
    rounds = make_rounds(trainer)
    return Baseline(model, rounds, make_step, sum(len(batch.answer) for batches in rounds for batch in batches))
