"""An epoch of a scoring model: the order of its examples, and the loop of sampled steps on each device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tkg_jax.completion.samplers import ByFrequency, Examples, Frequencies, Sampling
from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.step import Sums, critic_optimizer, sampled_step
from tkg_jax.data.graph import OBJECT, TIME, Facts
from tkg_jax.data.shapes import cut_snapshots, pad
from tkg_jax.training.step import Hyperparameters, TrainState


class Plan(NamedTuple):
    """Which examples each step takes. A round is one step, or with a generator `critic_steps` of them."""

    example: Int[np.ndarray, "rounds steps batch"]
    weight: Float[np.ndarray, "rounds steps batch"]
    seed: Int[np.ndarray, " rounds"]

    def shared_out(self, devices: int) -> "Plan":
        """Stack each device's share of every batch along a new first axis."""
        example, weight = (np.stack(np.split(values, devices, axis=-1)) for values in (self.example, self.weight))
        return Plan(example, weight, np.tile(self.seed, (devices, 1)))


def plan_epoch(examples: Facts, settings: CompletionSettings, epoch: int, steps: int = 1) -> Plan:
    """A shuffled pass over the facts. The number of `steps` in a round changes only how its batches are grouped."""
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


def player(state: TrainState, name: str) -> TrainState:
    """Return the critic's or the generator's part of a run's state, whose fields are dictionaries by player."""
    return TrainState(state.params[name], state.optimizer[name])


def of_players(**players: TrainState) -> TrainState:
    """Join the players' states into that of a run."""
    params = {name: state.params for name, state in players.items()}
    return TrainState(params, {name: state.optimizer for name, state in players.items()})


def train_steps(
    state: TrainState,
    examples: Int[Array, "examples 4"],
    plan: Plan,
    hyperparameters: Hyperparameters,
    span: Int[Array, " 2"],
    *,
    critic: ScoringModel,
    logged: tuple[str, ...],
    axis_name: str | None,
) -> tuple[TrainState, Sums]:
    """Run the plan's steps from `span[0]` to `span[1]`, and sum the `logged` diagnostics."""
    settings, total_steps = hyperparameters
    model, optimizer = critic.clone(dropout=settings.dropout), critic_optimizer(settings, total_steps)
    frequencies = Frequencies.of(examples[:, OBJECT], model.sizes.entities)

    def step(index: Int[Array, ""], carry: tuple[TrainState, Sums]) -> tuple[TrainState, Sums]:
        state, sums = carry
        subject, relation, answer, time = examples[plan.example[index, 0]].T
        batch = Examples(subject, relation, answer, time, plan.weight[index, 0])
        key, negatives = jax.random.key(plan.seed[index]), None
        sampler = settings.sampler.function
        if isinstance(sampler, ByFrequency):  # The step would count all examples each time.
            key, draw_key = jax.random.split(key)
            sampling = Sampling(settings.negatives, model.bind(state.params), examples, settings, axis_name)
            negatives = sampler.draw_by(frequencies, draw_key, batch, sampling)
        state, info = sampled_step(
            state,
            key,
            batch,
            negatives,
            model=model,
            settings=settings,
            axis_name=axis_name,
            optimizer=optimizer,
            examples=examples,
        )
        return state, {name: sums[name] + info[name] for name in logged}

    start = player(state, "critic"), dict.fromkeys(logged, jnp.zeros(()))
    trained, sums = jax.lax.fori_loop(span[0], span[1], step, start)
    return of_players(critic=trained), sums
