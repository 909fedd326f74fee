"""The adversarial round: several updates of the critic, then one of the generator.

With f the critic's score, x a fact and x~ the generator's fake for its query, the two descend

    critic       mean f(x~) - mean f(x), and is then put back within its Lipschitz constraint     (1)
    generator    - mean f(x~) - entropy_bonus * its entropy                                       (2)

`proposals.py` draws the fakes, and `relaxations.py` gives (2) a gradient.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, Key, PyTree

from tkg_jax._util.meshes import on_any_mesh
from tkg_jax.completion.examples import Examples
from tkg_jax.completion.losses import Contrast, Loss
from tkg_jax.completion.proposals import Fakes, KnownAnswers, generate
from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.step import Learner, Totals, named_loss, update_against
from tkg_jax.completion.wgan import relaxations
from tkg_jax.completion.wgan.generator import Generator
from tkg_jax.completion.wgan.relaxations import Reward
from tkg_jax.training.optimizers import TrainState, descend, own_copy, total


class WganState(NamedTuple):
    critic: TrainState
    generator: TrainState


def critic_loss(scores: Contrast, settings: CompletionSettings) -> Loss:
    if settings.loss != "wasserstein":
        return named_loss(scores, settings)
    return scores.negative.mean(axis=1) - scores.positive  # (1)


def generator_loss(fake: Reward, settings: CompletionSettings) -> Loss:
    return -fake.score - settings.entropy_bonus * fake.entropy  # (2)


@on_any_mesh
def wgan_round(
    state: WganState,
    key: Key[Array, ""],
    batches: Examples,
    known: KnownAnswers,
    *,
    critic: ScoringModel,
    generator: Generator,
    settings: CompletionSettings,
    axis_name: str | None = None,
    optimizer: optax.GradientTransformation | None = None,
    generator_optimizer: optax.GradientTransformation | None = None,
) -> tuple[WganState, Totals]:
    """Update the critic on each batch, then the generator on the first.

    Args:
        state: the parameters and optimizer state of both players.
        key: seeds the fakes and the dropout.
        batches: queries with their answers, in arrays of [critic steps, batch]. A batch that is all padding changes
            nothing, but the first must not be one.
        known: `training_set(examples).known.of(rows)`, for the rows of `examples` that make up `batches`.
        critic: the scoring model.
        generator: the module that proposes fakes.
        settings: the loss, the constraint, the optimizers and the generator's options.
        axis_name: under `pmap` or `shard_map`, its axis. Every device gets the same state and key, and its share of
            each batch.
        optimizer: the one that made the critic's state. By default, the settings name it and give its rate.
        generator_optimizer: likewise, for the generator.

    Returns:
        The next state, and the diagnostics summed over the real queries.
    """
    if generator_optimizer is None:
        generator_optimizer = optimizer_of_generator(settings)
    game = _Game(critic, generator, settings, optimizer, generator_optimizer, axis_name, batches, known)
    critic_key, generator_key = jax.random.split(key)
    step_keys = jax.vmap(partial(jax.random.fold_in, critic_key))(jnp.arange(len(batches.weight)))
    draw_keys, dropout_keys = jax.vmap(jax.random.split, out_axes=1)(step_keys)

    fakes = game.draw_fakes(state, draw_keys)
    trained_critic, sums = game.train_critic(state.critic, dropout_keys, fakes)
    trained_generator, entropy = game.train_generator(state.generator, generator_key, trained_critic.params, fakes)
    return WganState(trained_critic, trained_generator), sums | {"entropy": entropy * sums["queries"]}


def optimizer_of_generator(settings: CompletionSettings) -> optax.GradientTransformation:
    make = settings.optimizer if settings.generator_optimizer == "same" else settings.generator_optimizer
    return make(settings.generator_learning_rate)


class _Game(NamedTuple):
    """What stays the same throughout a round."""

    critic: ScoringModel
    generator: Generator
    settings: CompletionSettings
    critic_optimizer: optax.GradientTransformation | None
    generator_optimizer: optax.GradientTransformation
    axis_name: str | None
    batches: Examples
    known: KnownAnswers

    def draw_fakes(self, state: WganState, keys: Key[Array, " steps"]) -> Fakes:
        """For all the batches, since the generator does not change between them."""

        def draw(step: Int[Array, ""]) -> Fakes:
            generator = self.generator.facing(state.generator.params, state.critic.params)
            batch, known = _at(self.batches, step), self.known.of(step)
            return generate(generator, keys[step], batch, known, self.settings, self.axis_name)

        return jax.lax.map(draw, jnp.arange(len(keys)))

    def train_critic(self, state: TrainState, keys: Key[Array, " steps"], fakes: Fakes) -> tuple[TrainState, Totals]:
        """One step on each batch."""
        learner = Learner(critic_loss, self.critic, self.settings, self.critic_optimizer, self.axis_name)

        def critic_step(state: TrainState, step: Int[Array, ""]) -> tuple[TrainState, Totals]:
            batch, negatives = _at(self.batches, step), _at(fakes.negatives, step)
            state, sums = update_against(learner, state, keys[step], batch, negatives)
            true_share = self.known.of(step).true_share(negatives.entities)
            return state, sums | {"false_negatives": total(true_share @ batch.weight, self.axis_name)}

        state, sums = jax.lax.scan(critic_step, state, jnp.arange(len(keys)))
        return state, jax.tree.map(jnp.sum, sums)

    def train_generator(
        self, state: TrainState, key: Key[Array, ""], trained_critic: PyTree, fakes: Fakes
    ) -> tuple[TrainState, Float[Array, ""]]:
        """One step on the first batch, against the trained critic. Also returns the mean entropy."""
        batch, settings = _at(self.batches, 0), self.settings
        share = batch.weight / total(batch.weight.sum(), self.axis_name)
        critic = self.critic.bind(trained_critic)

        def local_loss(params: PyTree) -> tuple[Float[Array, ""], Float[Array, ""]]:
            generator = self.generator.facing(params, trained_critic)
            if settings.relaxes_drawn:
                fake = relaxations.among_drawn(generator, critic, key, batch, _at(fakes, 0), settings, self.axis_name)
            else:
                fake = relaxations.among_all(generator, critic, key, batch, self.known.of(0), settings, self.axis_name)
            return generator_loss(fake, settings) @ share, fake.entropy @ share

        local = jax.grad(local_loss, has_aux=True)(own_copy(state.params, self.axis_name))
        gradients, entropy = total(local, self.axis_name)
        return descend(self.generator_optimizer, state, gradients), entropy


def _at(arrays: PyTree, step: Int[Array, ""] | int) -> PyTree:
    return jax.tree.map(lambda values: jnp.asarray(values)[step], arrays)
