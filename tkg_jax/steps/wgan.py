"""The adversarial round: several updates of the critic, then one of the generator."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from tkg_jax.history.expand import dense_rows
from tkg_jax.history.index import Slices
from tkg_jax.models.generator import Generator
from tkg_jax.models.scoring import ScoringModel
from tkg_jax.steps.completion_settings import CompletionSettings
from tkg_jax.steps.optimizers import OPTIMIZERS, TrainState, descend, total
from tkg_jax.steps.sampled import Examples, Negatives, Totals, sampled_step, score_all
from tkg_jax.steps.sampling import draw_others, draw_weighted, query_keys, straight_through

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

    def masked(self, logits: Float[Array, "batch entities"], known: KnownAnswers) -> Float[Array, "batch entities"]:
        if self.settings.mask == "none":
            return logits
        slices = known.same_time if self.settings.mask == "same-time" else known.any_time
        return jnp.where(self.marks(known.answers, slices), _MASKED, logits)

    def marks(self, answers: Int[Array, " index"], slices: Slices) -> Bool[Array, "batch entities"]:
        return dense_rows(answers, slices, self.critic.sizes.entities)

    def propose(
        self, params: PyTree, key: Key[Array, ""], batch: Examples, known: KnownAnswers
    ) -> tuple[Negatives, Float[Array, " batch"]]:
        """Hard samples, as the Gumbel-Softmax's forward pass gives, and the share of them that is true."""
        count, share, size = self.settings.negatives, self.settings.uniform_share, self.critic.sizes.entities
        keys = [query_keys(part, len(batch.answer), self.axis_name) for part in jax.random.split(key, 3)]
        logits = self.generator.bind(params)(batch.subject, batch.relation, batch.time)
        allowed = self.masked(logits, known)
        peak = allowed.max(axis=1, keepdims=True)
        weights = jnp.exp(allowed - peak)
        uniform = jax.vmap(lambda key: jax.random.bernoulli(key, share, (count,)))(keys[0])
        entities = jnp.where(
            uniform, draw_others(keys[1], batch.answer, count, size), draw_weighted(keys[2], weights, count)
        )

        weight = jnp.ones(entities.shape)
        if self.settings.correct_proposal and self.settings.loss == "softmax":
            # Chances ignore the mask: the answer needs one, and a true fact drawn uniformly then counts less.
            relative = jnp.take_along_axis(logits, jnp.column_stack([batch.answer, entities]), axis=1) - peak
            chance = (1 - share) * jnp.exp(relative.clip(-30, 30)) / weights.sum(axis=1, keepdims=True) + share / size
            weight = chance[:, :1] / chance[:, 1:]
        is_true = jnp.take_along_axis(self.marks(known.answers, known.same_time), entities, axis=1)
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
        """This device's part of minus the mean score of the fakes, less the entropy bonus; and of the entropy."""
        logits = self.masked(self.generator.bind(params)(batch.subject, batch.relation, batch.time), known)
        log_chances = logits - jax.nn.logsumexp(logits, axis=1, keepdims=True)
        chances = jnp.exp(log_chances)
        entropy = -jnp.sum(chances * log_chances, axis=1)
        critic = self.critic.bind(critic_params)
        subject = critic.lookup(batch.subject)
        if self.settings.generator_gradient == "exact":
            reward = jnp.sum(chances * score_all(critic, subject, batch, self.settings), axis=1)
        else:
            fake = straight_through(query_keys(key, len(logits), self.axis_name), logits, self.settings.temperature)
            reward = critic.score(subject, batch.relation, batch.time, critic.lookup(fake)[:, None])[:, 0]
        share = batch.weight / queries
        return -(reward + self.settings.entropy_bonus * entropy) @ share, entropy @ share
