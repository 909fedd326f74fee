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

from tkg_jax._util.errors import require
from tkg_jax.completion.samplers import Examples, Negatives, correction, draw_uniform_share, is_corrected, query_keys
from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.step import StepInfo, Sums, init_sampled, sampled_step
from tkg_jax.completion.wgan.generator import (
    CandidateSample,
    GeneratorBatch,
    GeneratorModel,
    checked_log_prob,
    checked_sample,
    require_generator,
)
from tkg_jax.completion.wgan.gradients import GradientInput
from tkg_jax.completion.wgan.known import KnownAnswers
from tkg_jax.training.step import (
    SettingsState,
    TrainState,
    apply_gradients,
    gradient_over_devices,
    on_any_mesh,
    require_made_by,
    sum_over_devices,
)

_CANDIDATE_STREAM, _GENERATOR_STREAM = 3, 4
"""These are folded into a step's key for the candidates and for `batch.keys`. `draw_uniform_share` uses 0 to 2."""
_LONGEST_DENSE_STRIDE = 16
"""The most entities per candidate at which the generator still updates all its rows, since that costs little."""
_LOG_PROBABILITY_LIMIT = 30
"""Log probabilities are clipped to plus or minus this, so that the ratio of two probabilities fits float32."""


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
    key: Key[Array, ""], *, critic: ScoringModel, generator: GeneratorModel | None = None, settings: CompletionSettings
) -> WganState:
    """Return the first state of `wgan_round`. Give both the same keywords.

    Args:
        key: seeds the weights.
        critic: the scoring model.
        generator: by default, the one that the settings name.
        settings: those of the round. They name both optimizers, and the critic starts within their constraint.

    Returns:
        The state of both players.
    """
    generator, start = generator or make_generator(critic, settings), init_sampled(key, model=critic, settings=settings)
    require_generator(type(generator), "generator")
    # Unequal numbers of queries and samples show a wrong shape here, before any training.
    ids, keys = jnp.zeros(2, int), jax.random.split(key)
    batch = GeneratorBatch.of(ids, ids, ids, critic.bind(start.params), keys)

    def use(generator: GeneratorModel) -> None:
        checked_log_prob(generator, batch, checked_sample(generator, batch, keys, 3))

    params = generator.init(keys[1], method=use)
    optimizer_state = generator_optimizer_of(settings).init(params)
    return WganState(start, SettingsState.of(_maker_of_optimizer(settings), (params, optimizer_state)))


@on_any_mesh
def wgan_round(
    state: WganState,
    key: Key[Array, ""],
    batches: Examples,
    known: KnownAnswers,
    *,
    critic: ScoringModel,
    generator: GeneratorModel | None = None,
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
        generator: the module that proposes negatives. By default, the one that the settings name.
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

    with jax.named_scope("draw_negatives"):
        # The generator does not change between the batches.
        proposals = jax.lax.map(lambda step: this.propose(state, draw_keys[step], step), jnp.arange(len(draw_keys)))
    with jax.named_scope("update_critic"):
        trained_critic, sums = this.train_critic(state.critic, dropout_keys, proposals, optimizer)
    with jax.named_scope("update_generator"):
        trained_generator, entropy = this.train_generator(
            state.generator, generator_key, trained_critic.params, _at(proposals, 0), generator_optimizer
        )
    return WganState(trained_critic, trained_generator), WganInfo(sums | {"entropy": entropy * sums["queries"]})


def make_generator(critic: ScoringModel, settings: CompletionSettings) -> GeneratorModel:
    require_generator(settings.generator.function, "generator")
    return settings.generator.function.from_settings(critic, settings)


def generator_optimizer_of(settings: CompletionSettings) -> optax.GradientTransformation:
    return _maker_of_optimizer(settings)(settings.generator_learning_rate)


def _maker_of_optimizer(settings: CompletionSettings) -> Callable[..., optax.GradientTransformation]:
    return settings.generator_optimizer.function or settings.optimizer.function


class Proposal(NamedTuple):
    """The negatives that a generator proposes for a batch, and what they were drawn from."""

    drawn: Int[Array, "batch negatives"]
    """The generator's samples."""
    log_prob: Float[Array, "batch negatives"]
    negatives: Negatives
    """The negatives that the critic trains on: the samples, with a `uniform_share` replaced by uniform draws."""
    candidates: CandidateSample
    key: Key[Array, ""]


class _Round(NamedTuple):
    """The arguments that stay the same throughout a round."""

    critic: ScoringModel
    generator: GeneratorModel
    settings: CompletionSettings
    axis_name: str | None
    batches: Examples
    known: KnownAnswers

    def propose(self, state: WganState, key: Key[Array, ""], step: Int[Array, ""] | int) -> Proposal:
        """Draw the negatives of one batch."""
        settings, tables, size = self.settings, self.generator.candidate_tables, self.critic.sizes.entities
        most = settings.generator_candidates if tables else 0
        candidates = CandidateSample.draw(jax.random.fold_in(key, _CANDIDATE_STREAM), size, most)
        batch = self.generator_batch(step, key, state.critic.params, candidates)
        generator = self.generator.bind(candidates.take(state.generator.params, tables), mutable="cache")

        examples = _at(self.batches, step)
        is_uniform, others, keys = draw_uniform_share(key, examples, size, settings, self.axis_name)
        drawn = checked_sample(generator, batch, keys, settings.negatives)
        entities, weight = jnp.where(is_uniform, others, drawn), jnp.float32(is_uniform | batch.allows(drawn))
        if is_corrected(settings):
            # The answer and the uniform negatives need probabilities too, whether or not they are candidates.
            whole, among_all = generator, batch
            if candidates.stride > 1:
                whole = self.generator.bind(state.generator.params)
                among_all = batch._replace(candidates=CandidateSample.of_all(size))
            log_probs = checked_log_prob(whole, among_all, jnp.column_stack([examples.answer, entities]))
            probability = jnp.exp(log_probs.clip(-_LOG_PROBABILITY_LIMIT, _LOG_PROBABILITY_LIMIT))
            weight *= correction(probability, size, settings)
        # JAX silently clamps an id that is out of range. A NaN weight makes the loss show the mistake.
        negatives = Negatives(entities, jnp.where((entities >= 0) & (entities < size), weight, jnp.nan))
        return Proposal(drawn, checked_log_prob(generator, batch, drawn), negatives, candidates, key)

    def generator_batch(
        self, step: Int[Array, ""] | int, key: Key[Array, ""], critic_params: PyTree, candidates: CandidateSample
    ) -> GeneratorBatch:
        subject, relation, _, time, _ = _at(self.batches, step)
        critic, forbidden = self.critic.bind(stop_gradient(critic_params)), self.settings.mask(self.known.of(step))
        keys = query_keys(jax.random.fold_in(key, _GENERATOR_STREAM), len(subject), self.axis_name)
        return GeneratorBatch(subject, relation, time, critic, forbidden, candidates, keys)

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
        settings, axis_name, weight = self.settings, self.axis_name, self.batches.weight[0]
        batch = self.generator_batch(0, proposal.key, trained_critic, proposal.candidates)
        queries = sum_over_devices(weight.sum(), axis_name)
        share, bonus = weight / jnp.where(queries > 0, queries, 1), jnp.asarray(settings.entropy_bonus)
        if settings.standardise:
            bonus *= (math.log(self.critic.sizes.entities) + proposal.log_prob.mean(axis=1)).clip(min=0)

        def local_loss(params: PyTree) -> tuple[Float[Array, ""], Float[Array, ""]]:
            generator = self.generator.bind(params)
            log_prob = partial(checked_log_prob, generator, batch)
            logits = partial(checked_log_prob, generator, batch._replace(is_relative=True))
            given = GradientInput(log_prob, logits, *proposal[:2], batch, share, key, settings, axis_name)
            reward = settings.generator_gradient(given)
            shapes = [jnp.shape(term) for term in jax.tree.leaves(reward)]
            require(
                shapes == [share.shape] * 2,
                f"The generator_gradient must return a score and an entropy for each query, two arrays of shape "
                f"{share.shape}, not {', '.join(map(str, shapes)) or None}.",
            )
            score, entropy = reward
            return (-score - bonus * entropy) @ share, entropy @ share  # (2)

        if optimizer is None:
            optimizer = generator_optimizer_of(settings)
            require_made_by(state, _maker_of_optimizer(settings), "generator_optimizer")
        candidates, tables = proposal.candidates, self.generator.candidate_tables
        if candidates.stride <= _LONGEST_DENSE_STRIDE or not _mirrors_params(state):
            whole = gradient_over_devices(lambda params: local_loss(candidates.take(params, tables)), axis_name)
            return apply_gradients(optimizer, state, whole)
        # Only the candidates' rows are updated. Under Adam, the others' moments wait until they are candidates again.
        rows = candidates.take(state, tables)
        rows, entropy = apply_gradients(optimizer, rows, gradient_over_devices(local_loss, axis_name))
        return candidates.put(state, rows, tables), entropy


def _mirrors_params(state: TrainState) -> bool:
    """Return whether an optimizer's state has only numbers and copies of the parameters, and so can be cut by rows."""
    shapes = {(), *(leaf.shape for leaf in jax.tree.leaves(state.params))}
    return all(leaf.shape in shapes for leaf in jax.tree.leaves(state.optimizer))


def _at(arrays: PyTree, step: Int[Array, ""] | int) -> PyTree:
    return jax.tree.map(lambda values: values[step], arrays)
