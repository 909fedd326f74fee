"""The adversarial round: several updates of the critic, then one of the generator."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, Key, PyTree

from tkg_jax.history.expand import dense_rows, fill_entries
from tkg_jax.history.index import Slices
from tkg_jax.models.generator import Generator
from tkg_jax.models.maths import against
from tkg_jax.models.scoring import ScoringModel
from tkg_jax.steps.completion_settings import CompletionSettings
from tkg_jax.steps.optimizers import OPTIMIZERS, TrainState, descend, total
from tkg_jax.steps.sampled import Examples, Negatives, Totals, sampled_step, score_all
from tkg_jax.steps.sampling import draw_from_softmax, draw_others, query_keys, straight_through, whole_blocks

_MASKED = -1e4


class WganState(NamedTuple):
    critic: TrainState
    generator: TrainState


class KnownAnswers(NamedTuple):
    """Each query's answers among the training facts, as slices of `answers`."""

    answers: Int[Array, " index"]
    same_time: Slices
    any_time: Slices

    def of(self, queries: Int[Array, "..."] | int) -> "KnownAnswers":
        return KnownAnswers(self.answers, *jax.tree.map(lambda values: values[queries], self[1:]))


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
) -> tuple[WganState, Totals]:
    """Update the critic on each batch, then the generator on the first.

    The arrays of `batches` and the slices of `known` are [critic steps, batch]. Trailing batches that are all
    padding are skipped. Under `pmap`, every device gets the same state and key, and its share of each batch.
    """
    players = _Players(critic, generator, settings, axis_name)
    critic_key, generator_key = jax.random.split(key)

    def batch(step: Int[Array, ""] | int) -> tuple[Examples, KnownAnswers]:
        return jax.tree.map(lambda values: values[step], batches), known.of(step)

    def critic_step(step: Int[Array, ""], carry: tuple[TrainState, Totals]) -> tuple[TrainState, Totals]:
        draw_key, step_key = jax.random.split(jax.random.fold_in(critic_key, step))
        examples, answers = batch(step)
        negatives, false_share = players.propose(state.generator.params, draw_key, examples, answers)
        updated, sums = sampled_step(
            carry[0], step_key, examples, negatives, model=critic, settings=settings, axis_name=axis_name
        )
        sums["false_negatives"] = total(false_share @ examples.weight, axis_name)
        return updated, jax.tree.map(jnp.add, carry[1], sums)

    counts = total(batches.weight.sum(axis=1), axis_name)
    zeros = dict.fromkeys(("loss", "wasserstein", "false_negatives", "queries"), jnp.zeros(()))
    trained, sums = jax.lax.fori_loop(0, jnp.sum(counts > 0), critic_step, (state.critic, zeros))

    gradients, entropy = total(
        jax.grad(players.generator_loss, has_aux=True)(
            state.generator.params, trained.params, generator_key, *batch(0), counts[0]
        ),
        axis_name,
    )
    fooling = descend(generator_optimizer(settings), state.generator, gradients)
    return WganState(trained, fooling), sums | {"entropy": entropy * sums["queries"]}


def generator_optimizer(settings: CompletionSettings) -> optax.GradientTransformation:
    return OPTIMIZERS[settings.optimizer](settings.generator_learning_rate)


class _Players(NamedTuple):
    critic: ScoringModel
    generator: Generator
    settings: CompletionSettings
    axis_name: str | None

    def forbidden(self, known: KnownAnswers) -> Slices:
        if self.settings.mask == "none":
            return known.same_time._replace(length=jnp.zeros_like(known.same_time.length))
        return known.same_time if self.settings.mask == "same-time" else known.any_time

    def propose(
        self, params: PyTree, key: Key[Array, ""], batch: Examples, known: KnownAnswers
    ) -> tuple[Negatives, Float[Array, " batch"]]:
        """Hard samples, as the Gumbel-Softmax's forward pass gives, and the share of them that is true."""
        count, share, size = self.settings.negatives, self.settings.uniform_share, self.critic.sizes.entities
        keys = [query_keys(part, len(batch.answer), self.axis_name) for part in jax.random.split(key, 3)]
        inputs, table = self.generator.bind(params).factors(batch.subject, batch.relation, batch.time)
        padded = jnp.pad(table, ((0, whole_blocks(size) - size), (0, 0))).at[size:, -1].set(10 * _MASKED)
        logits, others = against(inputs, padded), draw_others(keys[1], batch.answer, count, size)
        # Chances ignore the mask: the answer needs one, and a true fact drawn uniformly then counts less.
        unmasked = jnp.take_along_axis(logits, jnp.column_stack([batch.answer, others]), axis=1)
        logits = fill_entries(logits, known.answers, self.forbidden(known), _MASKED)
        drawn, log_total = draw_from_softmax(keys[2], logits, count)
        uniform = jax.vmap(lambda key: jax.random.bernoulli(key, share, (count,)))(keys[0])
        entities = jnp.where(uniform, others, drawn.clip(max=size - 1))

        weight = jnp.ones(entities.shape)
        if self.settings.correct_proposal and self.settings.loss == "softmax":
            of_negatives = jnp.where(uniform, unmasked[:, 1:], jnp.take_along_axis(logits, drawn, axis=1))
            log_chance = jnp.column_stack([unmasked[:, 0], of_negatives]) - log_total
            chance = (1 - share) * jnp.exp(log_chance.clip(-30, 30)) + share / size
            weight = chance[:, :1] / chance[:, 1:]
        is_true = jnp.take_along_axis(dense_rows(known.answers, known.same_time, size), entities, axis=1)
        return Negatives(entities, weight), is_true.mean(axis=1)

    def generator_loss(
        self,
        params: PyTree,
        critic_params: PyTree,
        key: Key[Array, ""],
        batch: Examples,
        known: KnownAnswers,
        queries: Float[Array, ""],
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """A loss for its gradient alone, and the entropy; of each, this device's part of the mean.

        The generator climbs the fakes' mean score plus the entropy bonus. Both are means of some v under the softmax
        p, whose gradient in the logits is p (v - mean v). Written out, that takes half the passes over all entities.
        """
        raw = self.generator.bind(params)(batch.subject, batch.relation, batch.time)
        forbidden = dense_rows(known.answers, self.forbidden(known), raw.shape[1])
        logits = jnp.where(forbidden, _MASKED, raw)
        log_chances = logits - jax.nn.logsumexp(logits, axis=1, keepdims=True)
        chances, values, reward = jnp.exp(log_chances), -self.settings.entropy_bonus * log_chances, jnp.zeros(())
        critic = self.critic.bind(critic_params)
        subject = critic.lookup(batch.subject)
        if self.settings.generator_gradient == "exact":
            # The `where` also keeps XLA from fusing the product with the sum below, which is slow on a CPU.
            values += jnp.where(forbidden, 0, score_all(critic, subject, batch, self.settings))
        else:
            fake = straight_through(query_keys(key, len(logits), self.axis_name), logits, self.settings.temperature)
            reward = critic.score(subject, batch.relation, batch.time, critic.lookup(fake)[:, None])[:, 0]
        slope = jax.lax.stop_gradient(chances * (values - jnp.sum(chances * values, axis=1, keepdims=True)))
        share, entropy = batch.weight / queries, -jnp.sum(chances * log_chances, axis=1)
        return -(reward + jnp.sum(slope * raw, axis=1)) @ share, entropy @ share
