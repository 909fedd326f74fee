"""An epoch of a scoring model: the order of its examples, and the loop that each device runs."""

from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from tkg_jax.completion.objective import share_at_bound
from tkg_jax.completion.samplers import ByFrequency, Examples, Frequencies, Sampling
from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.step import StepInfo, Sums, critic_optimizer, sampled_step
from tkg_jax.completion.wgan.known import TrainingSet
from tkg_jax.completion.wgan.round import WganState, generator_optimizer_of, wgan_round
from tkg_jax.data.graph import OBJECT, TIME, Facts
from tkg_jax.data.shapes import pad
from tkg_jax.training.step import Hyperparameters, TrainState

Players = dict[str, TrainState]
"""The state of the `critic`, which is the scoring model, and of the `generator` if there is one."""

_ROWS_FOR_DIAGNOSTICS = 8192
"""The share of weights at the bound is estimated from this many rows of a longer table."""


class Plan(NamedTuple):
    """The examples that each step takes. A round is one step, or with a generator `critic_steps` of them."""

    example: Int[np.ndarray, "rounds steps batch"]
    weight: Float[np.ndarray, "rounds steps batch"]
    seed: Int[np.ndarray, " rounds"]

    def by_device(self, devices: int) -> "Plan":
        """Stack each device's share of every batch along a new first axis."""
        example, weight = (np.moveaxis(values.reshape(*values.shape[:-1], devices, -1), -2, 0) for values in self[:2])
        return Plan(example, weight, np.tile(self.seed, (devices, 1)))


def plan_epoch(examples: Facts, settings: CompletionSettings, epoch: int, steps: int = 1) -> Plan:
    """Plan a shuffled pass over the facts. The number of `steps` in a round changes only how batches are grouped."""
    rng, facts, size = np.random.default_rng([settings.seed, epoch]), len(examples) // 2, settings.batch_size
    if settings.both_sides:
        order = rng.permutation(len(examples))
    else:
        order = rng.permutation(facts) + facts * rng.integers(2, size=facts)
    groups = np.array([len(order)])
    if settings.batch_by_time:
        times = examples[order, TIME]
        order, groups = order[np.argsort(times, kind="stable")], np.bincount(times)

    # Each group is cut into batches, of which the last may be short. The batches are then shuffled.
    counts, ends = -(-groups // size), np.cumsum(groups)
    number_in_group = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    starts = np.repeat(ends - groups, counts) + size * number_in_group
    shuffle = rng.permutation(len(starts))
    positions = starts[shuffle, None] + np.arange(size)
    is_real = positions < np.repeat(ends, counts)[shuffle, None]
    # Padding repeats an example of its own batch, and so shares its time.
    example = order[np.where(is_real, positions, positions[:, :1])]

    rounds = -(-len(starts) // steps)
    example, weight = (pad(values, rounds * steps).reshape(rounds, steps, size) for values in (example, is_real))
    return Plan(example.astype(np.int32), weight.astype(np.float32), rng.integers(2**31, size=rounds).astype(np.int32))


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
    """Take the plan's rounds from `span[0]` to `span[1]`, and return the sums of their diagnostics."""
    settings, total_steps = hyperparameters
    critic, sampler = critic.clone(dropout=settings.dropout), settings.sampler.function
    options: dict[str, Any] = dict(
        settings=settings, axis_name=axis_name, optimizer=critic_optimizer(settings, total_steps)
    )
    examples = jnp.asarray(data.examples)
    frequencies = Frequencies.of(examples[:, OBJECT], critic.sizes.entities)

    def sampled_round(state: TrainState, key: Key[Array, ""], batch: Examples) -> tuple[TrainState, StepInfo]:
        negatives = None
        if isinstance(sampler, ByFrequency):  # The step would count all examples each time.
            key, draw_key = jax.random.split(key)
            sampling = Sampling(settings.negatives, critic.bind(state.params), examples, settings, axis_name)
            negatives = sampler.draw_by(frequencies, draw_key, batch, sampling)
        return sampled_step(state, key, batch, negatives, model=critic, examples=examples, **options)

    def one_round(index: Int[Array, ""], carry: tuple[Players, Sums]) -> tuple[Players, Sums]:
        players, sums = carry
        rows, key = plan.example[index], jax.random.key(plan.seed[index])
        subject, relation, answer, time = jnp.moveaxis(examples[rows], -1, 0)
        batches = Examples(subject, relation, answer, time, jnp.asarray(plan.weight[index]))
        info: StepInfo
        if data.known is not None:
            both, known = WganState(**players), data.known.of(rows)
            own = {"critic": critic, "generator_optimizer": generator_optimizer_of(settings)}
            both, info = wgan_round(both, key, batches, known, **options | own)
            players = both._asdict()
        else:
            trained, info = sampled_round(players["critic"], key, jax.tree.map(itemgetter(0), batches))
            players = {"critic": trained}
        return players, {name: sums[name] + info[name] for name in sums}

    zeros = dict.fromkeys(_logged(settings), jnp.zeros(()))
    players, sums = jax.lax.fori_loop(span[0], span[1], one_round, (split_state(state), zeros))
    if settings.constraint != "none":
        sums["at_bound"] = _at_bound(players["critic"].params, settings, is_last=span[1] == len(plan.seed))
    return join_states(players), sums


def _at_bound(params: PyTree, settings: CompletionSettings, is_last: Bool[Array, ""]) -> Float[Array, ""]:
    """Return the share of the weights at their bound, or 0 before the epoch's last call, since calls are summed."""
    rows = None if settings.sampler == "none" else _ROWS_FOR_DIAGNOSTICS  # Sharded tables are quickest read whole.
    share = partial(share_at_bound, params, settings.constraint, settings.bound, settings.bounds, rows)
    return jax.lax.cond(is_last, share, lambda: jnp.zeros(()))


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
