"""TNTComplEx, BoxTE with shared negatives, and the WGAN round with a TTransE critic, in PyTorch.

They start from the weights of tkg-jax, and have its savings too: all entities are scored in one matrix product,
shared negatives without a gradient or a tanh, and all rows come from one look-up. The optimizers are
fused where PyTorch allows it, and all indices are prepared ahead of time.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, dropout, elu, embedding, linear
from torch_cygnet import coordinates
from torch_epoch import DEVICE, Baseline, adagrad, descend, parameter

from tkg_jax.benchmark.instruments import seconds_of
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.trainer import CompletionTrainer
from tkg_jax.completion.wgan.generator import MASKED
from tkg_jax.data.graph import OBJECT, with_inverses
from tkg_jax.history import HistoryIndex

Rows = Float[Tensor, "batch width"]


class Batch(NamedTuple):
    subject: Int[Tensor, " batch"]
    relation: Int[Tensor, " batch"]
    answer: Int[Tensor, " batch"]
    time: Int[Tensor, " batch"]
    known: tuple[Int[Tensor, " ones"], Int[Tensor, " ones"]]


def _examples(trainer: CompletionTrainer) -> np.ndarray:
    return with_inverses(trainer.points.of_facts(trainer.graph.train), trainer.points.relations)


def make_rounds(trainer: CompletionTrainer, epoch: int = 1) -> list[list[Batch]]:
    """Shuffle the examples into batches. A round has one batch, or with a generator one for each step of the critic."""
    examples, settings = _examples(trainer), trainer.settings
    rng, facts, known = np.random.default_rng([settings.seed, epoch]), len(examples) // 2, HistoryIndex(examples)
    if settings.both_sides:
        order = rng.permutation(2 * facts)
    else:
        order = rng.permutation(facts) + facts * rng.integers(2, size=facts)

    def batch(rows: np.ndarray) -> Batch:
        subject, relation, _, time = rows.T
        same_time = coordinates(known.occurrences.answers, known.occurrences.between(subject, relation, time, time + 1))
        return Batch(*(torch.tensor(column, dtype=torch.long, device=DEVICE) for column in rows.T), same_time)

    size, steps = settings.batch_size, settings.critic_steps if settings.sampler == "wgan" else 1
    batches = [batch(examples[order[first : first + size]]) for first in range(0, len(order), size)]
    return [batches[first : first + steps] for first in range(0, len(batches), steps)]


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
    return _with_adagrad(TNTComplEx(trainer.init().params["critic"]["params"], trainer.settings), trainer)


class BoxTE(Tables):
    def __init__(self, weights: Mapping, settings: CompletionSettings, answers: np.ndarray) -> None:
        super().__init__(weights, settings)
        self.answers = torch.tensor(answers, dtype=torch.long, device=DEVICE)
        share = torch.bincount(self.answers, minlength=len(self.entity)) / len(answers)
        self.proposal = (1 - settings.uniform_share) * share + settings.uniform_share / len(share)

    def boxes(self, relation: Tensor) -> tuple[Tensor, Tensor]:
        """Return the middles and widths of the subject's box and the object's, as [batch, 1, 2, dim]."""
        sides = self.shape.abs()
        half = sides / (sides + 1e-8).log().mean(1, keepdim=True).exp() * (elu(self.size) + 1)
        low, high = (self.centre - half).tanh(), (self.centre + half).tanh()
        both = torch.stack([relation, (relation + len(self.mixing)) % len(self.centre)], 1)[:, None]
        return embedding(both, (low + high) / 2), embedding(both, high - low + 1)

    def forward(self, batch: Batch) -> Float[Tensor, ""]:
        settings, (middle, width) = self.settings, self.boxes(batch.relation)
        mixing = embedding(batch.relation % len(self.mixing), self.mixing)
        time_bump = (mixing[:, :, None] * self.time.index_select(0, batch.time)).sum(1)[:, None, None]
        negatives, log_weight = self.draw(batch, time_bump, middle, width)

        rows = embedding(torch.column_stack([batch.subject, batch.answer, negatives]), self.entity).unflatten(
            2, (2, -1)
        )
        subject, candidates = rows.split([1, rows.shape[1] - 1], 1)
        points = (dropout(subject, settings.dropout) + time_bump + candidates.flip(2)).tanh()
        scores = _closeness((points - middle).abs(), width)
        fit = torch.cat([scores[:, :1], scores[:, 1:] + log_weight], 1).logsumexp(1) - scores[:, 0]
        return fit.mean() + settings.smoothness * self.time.diff(dim=0).square().square().sum(2).mean()

    @torch.no_grad()
    def draw(self, batch: Batch, time_bump: Tensor, middle: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
        """Draw hard negatives from a shared pool, with the logs of their weights, as in `samplers.Shared`."""
        size, count = (self.settings.negatives,), self.settings.hard_negatives
        frequent = self.answers[torch.randint(len(self.answers), size, device=DEVICE)]
        uniform = torch.randint(len(self.entity), size, device=DEVICE)
        pool = torch.where(torch.rand(size, device=DEVICE) < self.settings.uniform_share, uniform, frequent)

        own = (2 * (self.entity[batch.subject].unflatten(1, (1, 2, -1)) + time_bump)).exp()
        others = (2 * self.entity[pool].unflatten(1, (2, -1)).flip(1)).exp()
        scores = _closeness((1 - middle - 2 / (1 + own * others)).abs(), width)
        weight = self.proposal[batch.answer, None] / self.proposal[pool] * (pool != batch.answer[:, None])
        logits = scores + weight.log()
        marks = (torch.rand(len(scores), 1, device=DEVICE) + torch.arange(count, device=DEVICE)) / count
        running = logits.softmax(1).cumsum(1)
        place = torch.searchsorted(running, marks * running[:, -1:], right=True).clamp(max=len(pool) - 1)
        return pool[place], logits.logsumexp(1, keepdim=True) - scores.gather(1, place) - math.log(count)


def _closeness(offset: Float[Tensor, "batch candidates 2 dim"], width: Tensor) -> Float[Tensor, "batch candidates"]:
    distance = torch.maximum(offset * (1 / width), offset * width - (width - 1) * (width - 1 / width) / 2)
    return -torch.linalg.vector_norm(distance, dim=3).sum(2)


def boxte_baseline(trainer: CompletionTrainer) -> Baseline:
    weights = trainer.init().params["critic"]["params"]
    return _with_adagrad(BoxTE(weights, trainer.settings, _examples(trainer)[:, OBJECT]), trainer)


def _with_adagrad(model: nn.Module, trainer: CompletionTrainer) -> Baseline:
    def make_step() -> Callable[[list[Batch]], Tensor]:
        optimizer = adagrad(model, trainer.settings.learning_rate)
        return lambda batches: len(batches[0].answer) * descend(optimizer, model(batches[0]))

    return _baseline(model, trainer, make_step)


class TTransE(Tables):
    def parts(self, batch: Batch) -> tuple[Rows, Rows, Float[Tensor, "batch 1"]]:
        """Return the relation, the time, and 1 for an inverse."""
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
        """Return the loss, or without rewards the negatives. `compile` covers only this method."""
        if rewards is None:
            return self.propose(batch)
        logits = self.logits(batch)
        logits[batch.known] = logits.new_full((), MASKED)
        log_chances = logits.log_softmax(1)
        return -(log_chances.exp() * rewards.sub(log_chances, alpha=self.settings.entropy_bonus)).sum() / len(logits)

    @torch.no_grad()
    def propose(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return negatives, and the log chances of the answer and of them. `multinomial` would be far slower."""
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


BASELINES = {"tntcomplex": tntcomplex_baseline, "boxte": boxte_baseline, "ttranse": wgan_baseline}


def validated_epochs(trainer: CompletionTrainer) -> Iterator[tuple[float, float]]:
    """Yield each epoch's seconds of training, and its validation MRR by our evaluator."""
    baseline = BASELINES[trainer.model](trainer)
    critic = baseline.model[0] if isinstance(baseline.model, nn.ModuleList) else baseline.model
    torch.set_flush_denormal(True)
    torch.manual_seed(trainer.settings.seed)
    step = baseline.make_step()
    for epoch in range(1, trainer.settings.epochs + 1):
        rounds = make_rounds(trainer, epoch)
        seconds = seconds_of(lambda rounds=rounds: sum(map(step, rounds)).item())
        tables = {name: table.numpy(force=True) for name, table in critic.named_parameters()}
        yield seconds, trainer.validate({"critic": {"params": tables}}).metrics["mrr"]


def _baseline(model: nn.Module, trainer: CompletionTrainer, make_step: Callable[[], Callable]) -> Baseline:
    rounds = make_rounds(trainer)
    return Baseline(model, rounds, make_step, sum(len(batch.answer) for batches in rounds for batch in batches))
