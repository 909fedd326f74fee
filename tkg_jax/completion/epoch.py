"""An epoch of a scoring model: the order of its examples, and the loop over them on each device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from tkg_jax.completion.examples import Examples
from tkg_jax.completion.proposals import Frequencies, KnownAnswers, Longest
from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.step import Totals, critic_optimizer, sampled_step
from tkg_jax.completion.wgan.generator import Generator
from tkg_jax.completion.wgan.round import wgan_round
from tkg_jax.data.graph import OBJECT, RELATION, SUBJECT, TIME, Facts
from tkg_jax.data.index import FOREVER, HistoryIndex
from tkg_jax.data.shapes import cut_snapshots, pad
from tkg_jax.training.optimizers import Pace


class TrainingSet(NamedTuple):
    examples: Int[np.ndarray, "examples 4"]
    """The facts, then their inverses."""
    known: KnownAnswers | None
    """Only a generator needs them."""


class Plan(NamedTuple):
    """Which examples each step takes. A round is one step, or with a generator `critic_steps` of them."""

    example: Int[np.ndarray, "rounds steps batch"]
    weight: Float[np.ndarray, "rounds steps batch"]
    seed: Int[np.ndarray, " rounds"]


def training_set(examples: Facts) -> TrainingSet:
    """The examples, and each one's known answers: those that a generator may be kept from proposing.

    Args:
        examples: rows of (subject, relation, answer, time). To train both sides, use `with_inverses`.
    """
    index, (subject, relation, _, time) = HistoryIndex(examples), examples.T
    same_time = index.occurrences.between(subject, relation, time, time + 1)
    any_time = index.vocabulary.before(subject, relation, FOREVER)
    any_time = any_time._replace(start=any_time.start + len(index.occurrences.answers))
    answers = jnp.concatenate([index.occurrences.answers, index.vocabulary.answers])
    longest = Longest(int(np.max(same_time.length)), int(np.max(any_time.length)))
    return TrainingSet(examples, KnownAnswers(answers, same_time, any_time, longest))


def plan_epoch(examples: Facts, settings: CompletionSettings, epoch: int) -> Plan:
    """A shuffled pass over the facts. The sampler changes only how its batches are grouped."""
    rng, facts, size = np.random.default_rng([settings.seed, epoch]), len(examples) // 2, settings.batch_size
    if settings.both_sides:
        order = rng.permutation(len(examples))
    else:
        order = rng.permutation(facts) + facts * rng.integers(2, size=facts)
    cuts = cut_snapshots(examples[order, TIME] * settings.batch_by_time, size)
    batches = [order[cuts[i]] for i in rng.permutation(len(cuts))]

    steps = settings.critic_steps if settings.sampler == "wgan" else 1
    rounds = -(-len(batches) // steps)
    # Padding repeats an example of its own batch, and so shares its time.
    example = pad(np.stack([pad(batch, size, batch[0]) for batch in batches]), rounds * steps)
    weight = pad(np.arange(size) < np.array([[len(batch)] for batch in batches]), rounds * steps)
    shape = rounds, steps, size
    return Plan(example.reshape(shape), weight.reshape(shape).astype(np.float32), rng.integers(2**31, size=rounds))


def train_rounds(
    state: PyTree,
    data: TrainingSet,
    plan: Plan,
    pace: Pace,
    span: Int[Array, " 2"],
    *,
    critic: ScoringModel,
    generator: Generator | None,
    settings: CompletionSettings,
    axis_name: str | None,
) -> tuple[PyTree, Totals]:
    """Run the plan's rounds from `span[0]` to `span[1]`. The state is a `WganState` if there is a generator."""
    settings = settings.with_rates(**pace.rates)
    critic = critic.clone(dropout=pace.rates.get("dropout", critic.dropout))
    optimizer = None if settings.schedule == "constant" else critic_optimizer(settings, pace.all_steps)
    options: dict[str, Any] = dict(settings=settings, axis_name=axis_name, optimizer=optimizer)
    frequencies = Frequencies.of(jnp.asarray(data.examples)[:, OBJECT], critic.sizes.entities)

    def run(state: PyTree, index: Int[Array, ""]) -> tuple[PyTree, Totals]:
        example, weight, seed = (values[index] for values in plan)
        facts, key = data.examples[example], jax.random.key(seed)
        batches = Examples(facts[..., SUBJECT], facts[..., RELATION], facts[..., OBJECT], facts[..., TIME], weight)
        if generator is None or data.known is None:
            batch = jax.tree.map(lambda values: values[0], batches)
            negatives = None
            if settings.sampler == "frequency":
                key, draw_key = jax.random.split(key)
                negatives = frequencies.draw(draw_key, batch, settings, axis_name)
            return sampled_step(state, key, batch, negatives, model=critic, examples=data.examples, **options)
        return wgan_round(state, key, batches, data.known.of(example), critic=critic, generator=generator, **options)

    names = ["loss", "queries", *["wasserstein"] * (settings.sampler != "none")]
    names += ["false_negatives", "entropy"] * (generator is not None)

    def accumulate(index: Int[Array, ""], carry: tuple[PyTree, Totals]) -> tuple[PyTree, Totals]:
        state, sums = run(carry[0], index)
        return state, jax.tree.map(jnp.add, carry[1], sums)

    return jax.lax.fori_loop(span[0], span[1], accumulate, (state, dict.fromkeys(names, jnp.zeros(()))))
