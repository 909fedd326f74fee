"""An epoch of a scoring model: the order of its examples, and the loop that each device runs."""

from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key

from tkg_jax.completion.samplers import ByFrequency, Examples, Frequencies, Sampling
from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.step import StepInfo, Sums, critic_optimizer, sampled_step
from tkg_jax.completion.wgan.generator import TrainingSet
from tkg_jax.completion.wgan.round import WganState, generator_optimizer_of, wgan_round
from tkg_jax.data.graph import OBJECT, TIME, Facts
from tkg_jax.data.shapes import cut_snapshots, pad
from tkg_jax.training.step import Hyperparameters, TrainState

Players = dict[str, TrainState]
"""The state of the `critic`, which is the scoring model, and of the `generator` if there is one."""


class Plan(NamedTuple):
    """The examples that each step takes. A round is one step, or with a generator `critic_steps` of them."""

    example: Int[np.ndarray, "rounds steps batch"]
    weight: Float[np.ndarray, "rounds steps batch"]
    seed: Int[np.ndarray, " rounds"]

    def by_device(self, devices: int) -> "Plan":
        """Stack each device's share of every batch along a new first axis."""
        example, weight = (np.stack(np.split(values, devices, axis=-1)) for values in (self.example, self.weight))
        return Plan(example, weight, np.tile(self.seed, (devices, 1)))


def plan_epoch(examples: Facts, settings: CompletionSettings, epoch: int, steps: int = 1) -> Plan:
    """Plan a shuffled pass over the facts. The number of `steps` in a round changes only how batches are grouped."""
    rng, facts, size = np.random.default_rng([settings.seed, epoch]), len(examples) // 2, settings.batch_size
    if settings.both_sides:
        order = rng.permutation(len(examples))
    else:
        order = rng.permutation(facts) + facts * rng.integers(2, size=facts)
    cuts = cut_snapshots(examples[order, TIME] * settings.batch_by_time, size)
    batches = [order[cuts[i]] for i in rng.permutation(len(cuts))]

    rounds = -(-len(batches) // steps)
    # Padding repeats an example of its own batch, and so shares its time.
    example = pad(np.stack([pad(batch, size, batch[0]) for batch in batches]), rounds * steps)
    weight = pad(np.arange(size) < np.array([[len(batch)] for batch in batches]), rounds * steps)
    shape = rounds, steps, size
    return Plan(example.reshape(shape), weight.reshape(shape).astype(np.float32), rng.integers(2**31, size=rounds))


def train_rounds(
    state: TrainState,
    data: TrainingSet,
    plan: Plan,
    hyperparameters: Hyperparameters,
    span: Int[Array, " 2"],
    *,
    critic: ScoringModel,
    axis_name: str | None,
) -> tuple[TrainState, Sums]:
    """Take the plan's rounds from `span[0]` to `span[1]`, and sum their diagnostics."""
    settings, total_steps = hyperparameters
    critic, sampler = critic.clone(dropout=settings.dropout), settings.sampler.function
    options: dict[str, Any] = dict(
        settings=settings, axis_name=axis_name, optimizer=critic_optimizer(settings, total_steps)
    )
    frequencies = Frequencies.of(data.examples[:, OBJECT], critic.sizes.entities)

    def sampled_round(state: TrainState, key: Key[Array, ""], batch: Examples) -> tuple[TrainState, StepInfo]:
        negatives = None
        if isinstance(sampler, ByFrequency):  # The step would count all examples each time.
            key, draw_key = jax.random.split(key)
            sampling = Sampling(settings.negatives, critic.bind(state.params), data.examples, settings, axis_name)
            negatives = sampler.draw_by(frequencies, draw_key, batch, sampling)
        return sampled_step(state, key, batch, negatives, model=critic, examples=data.examples, **options)

    def one_round(index: Int[Array, ""], carry: tuple[Players, Sums]) -> tuple[Players, Sums]:
        players, sums = carry
        rows, key = plan.example[index], jax.random.key(plan.seed[index])
        batches = Examples(*jnp.moveaxis(data.examples[rows], -1, 0), plan.weight[index])
        if settings.sampler == "wgan":
            play = partial(wgan_round, critic=critic, generator_optimizer=generator_optimizer_of(settings), **options)
            both, info = play(WganState(**players), key, batches, data.known.of(rows))
            players = both._asdict()
        else:
            trained, info = sampled_round(players["critic"], key, jax.tree.map(itemgetter(0), batches))
            players = {"critic": trained}
        return players, {name: sums[name] + info[name] for name in sums}

    zeros = dict.fromkeys(_logged(settings), jnp.zeros(()))
    players, sums = jax.lax.fori_loop(span[0], span[1], one_round, (split_state(state), zeros))
    return join_states(players), sums


def _logged(settings: CompletionSettings) -> list[str]:
    """Return the diagnostics to sum. Over all entities, `wasserstein` would cost another pass."""
    adversarial = ["entropy", "false_negatives"] if settings.sampler == "wgan" else []
    return ["loss", "queries"] + ([] if settings.sampler == "none" else ["wasserstein", *adversarial])


def split_state(state: TrainState) -> Players:
    """Return each player's part of a run's state, whose parameters and optimizer states are dictionaries by player."""
    return {name: TrainState(params, state.optimizer[name]) for name, params in state.params.items()}


def join_states(players: Players) -> TrainState:
    """Return the run's state that holds these players."""
    params = {name: state.params for name, state in players.items()}
    return TrainState(params, {name: state.optimizer for name, state in players.items()})
