"""The adversarial round of Dai, Guo and Eickhoff, 2024: several updates of the critic, then one of the generator.

With f the critic's score, x a fact and x~ the generator's negative for its query, the two descend

    critic       mean f(x~) - mean f(x) + mean max(0, f(x) - f(x~) - lipschitz)     (1)
    generator    - mean f(x~) - entropy_bonus * its entropy                         (2)

(1) is `sampled_step` with the Wasserstein loss. Its last term, and the clipping of the weights after it, keep the
critic Lipschitz. With `standardise`, f in (2) is in units of its spread over a query's negatives, and the bonus grows
with the generator's divergence from uniform. `gradients.py` gives (2) its gradient.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.lax import stop_gradient
from jaxtyping import Array, Float, Int, Key, PyTree

from tkg_jax._util.settings import is_zero
from tkg_jax.completion.samplers import Examples
from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.step import StepInfo, Sums, init_sampled, sampled_step
from tkg_jax.completion.wgan.generator import Follower, Generator, KnownAnswers, Proposal, generate
from tkg_jax.completion.wgan.gradients import reward_among_all, reward_among_drawn
from tkg_jax.training.step import (
    SettingsState,
    TrainState,
    apply_gradients,
    gradient_over_devices,
    on_any_mesh,
    require_made_by,
    sum_over_devices,
)

_INPUT_LENGTH = 8.0
"""The L2 norm of a standardised generator's input. With less, it learns more slowly than the critic."""


class WganState(NamedTuple):
    """The parameters and the optimizer's state of each player."""

    critic: TrainState
    generator: TrainState


@struct.dataclass
class WganInfo(StepInfo):
    """A round's diagnostics: those of the critic's steps, and two of the generator."""

    @property
    def entropy(self) -> Float[Array, ""]:
        """The entropy of the generator's distribution, in nats."""
        return self["entropy"] / self.queries

    @property
    def false_negatives(self) -> Float[Array, ""]:
        """The share of the negatives that are training facts at the query's time."""
        return self["false_negatives"] / self.queries


def init_wgan(
    key: Key[Array, ""], *, critic: ScoringModel, generator: Generator | None = None, settings: CompletionSettings
) -> WganState:
    """Return the first state of `wgan_round`. Give both the same keywords.

    Args:
        key: seeds the weights.
        critic: the scoring model.
        generator: by default, the settings' backbone makes it.
        settings: those of the round. They name both optimizers, and the critic starts within their constraint.

    Returns:
        The state of both players.
    """
    generator, one = generator or make_generator(critic, settings), jnp.zeros(1, int)
    params = generator.trained_part(generator.init(jax.random.split(key)[1], one, one, one))
    return WganState(
        init_sampled(key, model=critic, settings=settings),
        SettingsState.of(_maker_of_optimizer(settings), (params, generator_optimizer_of(settings).init(params))),
    )


@on_any_mesh
def wgan_round(
    state: WganState,
    key: Key[Array, ""],
    batches: Examples,
    known: KnownAnswers,
    *,
    critic: ScoringModel,
    generator: Generator | None = None,
    settings: CompletionSettings,
    axis_name: str | None = None,
    optimizer: optax.GradientTransformation | None = None,
    generator_optimizer: optax.GradientTransformation | None = None,
) -> tuple[WganState, WganInfo]:
    """Update the critic on each batch, then the generator on the first.

    From "Wasserstein Adversarial Learning based Temporal Knowledge Graph Embedding": https://arxiv.org/abs/2205.01873

    Args:
        state: the state of both players, as from `init_wgan`.
        key: seeds the negatives and the dropout.
        batches: queries with their answers, in arrays of [critic steps, batch]. A batch that is all padding leaves
            the critic as it is, and gives the generator no gradient.
        known: `training_set(examples).known.of(rows)`, for the rows of `examples` that make up `batches`.
        critic: the scoring model.
        generator: the module that proposes negatives. By default, the settings' backbone makes it.
        settings: the loss, the constraint, the optimizers and the generator's options.
        axis_name: under `pmap` or `shard_map`, its axis. Every device gets the same state and key, and its share of
            each batch.
        optimizer: for a critic's state that you made with an Optax optimizer's `init`, that optimizer.
        generator_optimizer: likewise, for the generator.

    Returns:
        The next state, and the diagnostics.
    """
    state, batches = jax.tree.map(jnp.asarray, (state, batches))
    this = _Round(critic, generator or make_generator(critic, settings), settings, axis_name, batches, known)
    critic_key, generator_key = jax.random.split(key)
    step_keys = jax.vmap(partial(jax.random.fold_in, critic_key))(jnp.arange(len(batches.weight)))
    draw_keys, dropout_keys = jax.vmap(jax.random.split, out_axes=1)(step_keys)

    proposals = this.propose(state, draw_keys)
    trained_critic, sums = this.train_critic(state.critic, dropout_keys, proposals, optimizer)
    trained_generator, entropy = this.train_generator(
        state.generator, generator_key, trained_critic.params, _at(proposals, 0), generator_optimizer
    )
    return WganState(trained_critic, trained_generator), WganInfo(sums | {"entropy": entropy * sums["queries"]})


def make_generator(critic: ScoringModel, settings: CompletionSettings) -> Generator:
    if settings.backbone.function is not None:
        return Generator(settings.backbone(critic.sizes, dim=settings.generator_dim))
    if settings.standardise:
        return Follower(critic, gain=_INPUT_LENGTH, normalised=True)
    return Follower(critic, gain=1 if is_zero(settings.entropy_bonus) else 1 / settings.entropy_bonus)


def generator_optimizer_of(settings: CompletionSettings) -> optax.GradientTransformation:
    return _maker_of_optimizer(settings)(settings.generator_learning_rate)


def _maker_of_optimizer(settings: CompletionSettings) -> Callable[..., optax.GradientTransformation]:
    return settings.generator_optimizer.function or settings.optimizer.function


class _Round(NamedTuple):
    """The arguments that stay the same throughout a round."""

    critic: ScoringModel
    generator: Generator
    settings: CompletionSettings
    axis_name: str | None
    batches: Examples
    known: KnownAnswers

    def propose(self, state: WganState, keys: Key[Array, " steps"]) -> Proposal:
        """Draw the negatives of all batches at once, since the generator does not change between them."""

        def draw(step: Int[Array, ""]) -> Proposal:
            generator = self.generator.facing(state.generator.params, state.critic.params)
            batch, known = _at(self.batches, step), self.known.of(step)
            return generate(generator, keys[step], batch, known, self.settings, self.axis_name)

        return jax.lax.map(draw, jnp.arange(len(keys)))

    def train_critic(
        self,
        state: TrainState,
        keys: Key[Array, " steps"],
        proposals: Proposal,
        optimizer: optax.GradientTransformation | None,
    ) -> tuple[TrainState, Sums]:
        """Update the critic once on each batch."""
        update = partial(
            sampled_step, model=self.critic, settings=self.settings, axis_name=self.axis_name, optimizer=optimizer
        )

        def critic_step(state: TrainState, step: Int[Array, ""]) -> tuple[TrainState, Sums]:
            batch, negatives = _at(self.batches, step), _at(proposals.negatives, step)
            state, info = update(state, keys[step], batch, negatives)  # (1)
            true_share = self.known.of(step).true_share(negatives.entities)
            return state, info.sums | {"false_negatives": sum_over_devices(true_share @ batch.weight, self.axis_name)}

        state, sums = jax.lax.scan(critic_step, state, jnp.arange(len(keys)))
        return state, jax.tree.map(jnp.sum, sums)

    def train_generator(
        self,
        state: TrainState,
        key: Key[Array, ""],
        trained_critic: PyTree,
        proposal: Proposal,
        optimizer: optax.GradientTransformation | None,
    ) -> tuple[TrainState, Float[Array, ""]]:
        """Update the generator on the first batch, against the trained critic. Also return its mean entropy."""
        batch, settings, axis_name = _at(self.batches, 0), self.settings, self.axis_name
        queries = sum_over_devices(batch.weight.sum(), axis_name)
        share = batch.weight / jnp.where(queries > 0, queries, 1)
        critic, uniform_entropy = self.critic.bind(trained_critic), math.log(self.critic.sizes.entities)

        def local_loss(params: PyTree) -> tuple[Float[Array, ""], Float[Array, ""]]:
            generator = self.generator.facing(params, trained_critic)
            if settings.relaxation == "drawn" and settings.generator_gradient == "straight-through":
                reward = reward_among_drawn(generator, critic, key, batch, proposal, settings, axis_name)
            else:
                reward = reward_among_all(generator, critic, key, batch, self.known.of(0), settings, axis_name)
            bonus = jnp.asarray(settings.entropy_bonus)
            if settings.standardise:
                bonus *= stop_gradient(uniform_entropy + proposal.log_probability.mean(axis=1)).clip(min=0)
            losses = -reward.score - bonus * reward.entropy  # (2)
            return losses @ share, reward.entropy @ share

        if optimizer is None:
            optimizer = generator_optimizer_of(settings)
            require_made_by(state, _maker_of_optimizer(settings), "generator_optimizer")
        return apply_gradients(optimizer, state, gradient_over_devices(local_loss, axis_name))


def _at(arrays: PyTree, step: Int[Array, ""] | int) -> PyTree:
    return jax.tree.map(lambda values: values[step], arrays)
