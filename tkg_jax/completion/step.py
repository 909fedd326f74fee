"""One update of a scoring model against negatives, which a sampler draws or the caller gives."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Float, Int, Key, PyTree

from tkg_jax._util.errors import require
from tkg_jax._util.settings import is_zero
from tkg_jax.completion.objective import Contrast, Loss, constrain, lipschitz_penalty, softmax, wasserstein
from tkg_jax.completion.samplers import Examples, Negatives, Sampling, as_sampler, query_keys
from tkg_jax.completion.scoring import ScoringModel, WholeBatch
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.sparse import RowwiseOptimizer, TouchedRows, suits_sparse_updates
from tkg_jax.training.optimizers import adagrad, constant
from tkg_jax.training.step import (
    SettingsState,
    TrainState,
    apply_gradients,
    gradient_over_devices,
    on_any_mesh,
    require_made_by,
    sum_over_devices,
)

_STATISTICS = "batch_stats"

Sums = dict[str, Float[Array, ""]]


@struct.dataclass
class StepInfo:
    """A step's diagnostics, as means over the real queries of all devices.

    `info["loss"]` is the sum behind `info.loss`. The record stores those sums, so the records of several steps add
    up under `jax.tree.map`.
    """

    sums: Sums

    def __getitem__(self, name: str) -> Float[Array, ""]:
        return self.sums[name]

    @property
    def queries(self) -> Float[Array, ""]:
        """The number of queries, each counted by its weight."""
        return self["queries"]

    @property
    def loss(self) -> Float[Array, ""]:
        """The loss with its regularisers, before the update."""
        return self["loss"] / self.queries

    @property
    def wasserstein(self) -> Float[Array, ""]:
        """The score of a fact minus the mean score of its negatives."""
        return self["wasserstein"] / self.queries


def init_sampled(key: Key[Array, ""], *, model: ScoringModel, settings: CompletionSettings) -> TrainState:
    """Return the first state of `sampled_step`.

    Args:
        key: seeds the weights.
        model: the scoring model.
        settings: those of the step. They name the optimizer, and the weights start within their constraint.

    Returns:
        The parameters and the optimizer's state.
    """
    one = jnp.zeros(1, int)
    params = model.init(jax.random.split(key)[0], one, one, one, one[None])
    params = constrain(params, settings.constraint, settings.bound, settings.bounds)
    return SettingsState.of(settings.optimizer.function, (params, critic_optimizer(settings, steps=1).init(params)))


@on_any_mesh
def sampled_step(
    state: TrainState,
    key: Key[Array, ""],
    batch: Examples,
    negatives: Negatives | None = None,
    *,
    model: ScoringModel,
    settings: CompletionSettings,
    axis_name: str | None = None,
    optimizer: optax.GradientTransformation | None = None,
    examples: Int[ArrayLike, "examples 4"] | None = None,
) -> tuple[TrainState, StepInfo]:
    """Take one gradient step on the loss and the regularisers, then apply the constraint.

    Args:
        state: the parameters and the optimizer's state, as from `init_sampled`.
        key: seeds the negatives and the dropout.
        batch: queries with their answers.
        negatives: by default, the settings' sampler draws them.
        model: the scoring model.
        settings: the loss, the sampler and the rest. `settings.with_rates(...)` takes traced numbers.
        axis_name: under `pmap` or `shard_map`, its axis. Every device gets the same state and key, and its share of
            the batch.
        optimizer: for a state that you made with an Optax optimizer's `init`, that optimizer. It takes the place of
            the settings' optimizer and rate.
        examples: the training facts and their inverses, for a sampler that reads them. Without them, the frequency
            sampler counts the answers of this batch.

    Returns:
        The next state, and the diagnostics.
    """
    state, batch, negatives, examples = jax.tree.map(jnp.asarray, (state, batch, negatives, examples))
    if optimizer is None:
        optimizer = critic_optimizer(settings)
        require_made_by(state, settings.optimizer.function, "optimizer")
    dropout_key, draw_key = jax.random.split(key)
    if negatives is None:
        sampling = Sampling(settings.negatives, model.bind(state.params), examples, settings, axis_name)
        negatives = as_sampler(settings.sampler).draw(draw_key, batch, sampling)
    update = partial(_update, key=dropout_key, settings=settings, optimizer=optimizer, axis_name=axis_name)
    if negatives is None:
        return update(model, state, batch, None)

    ids = jnp.column_stack([batch.subject, batch.answer, negatives.entities])
    # Only compiled code writes rows in place.
    is_compiled = any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves((ids, state)))
    touches_few_rows = is_compiled and 2 * ids.size * sum_over_devices(1, axis_name) <= model.sizes.entities
    if not (touches_few_rows and suits_sparse_updates(model, state, optimizer, settings.constraint.function)):
        return update(model, state, batch, negatives)

    rows = TouchedRows.of(ids, model.sizes.entities, axis_name)
    small = model.clone(sizes=replace(model.sizes, entities=len(rows.entities)))
    batch = batch._replace(subject=rows.row_of[batch.subject], answer=rows.row_of[batch.answer])
    negatives = negatives._replace(entities=rows.row_of[negatives.entities])
    updated, info = update(small, rows.take(state), batch, negatives)
    return rows.put(state, updated), info


def critic_optimizer(
    settings: CompletionSettings, steps: Int[ArrayLike, ""] | None = None
) -> optax.GradientTransformation:
    """Return the scoring model's optimizer. A schedule needs `steps`, the length of the whole training."""
    require(
        steps is not None or settings.schedule.function is constant,
        "A single step does not know the training's length. Leave the setting schedule out, and pass an optimizer.",
    )
    optimizer = settings.optimizer(settings.schedule(settings.learning_rate, steps))
    return RowwiseOptimizer(*optimizer) if settings.optimizer.function in (adagrad, optax.sgd) else optimizer


def _update(
    model: ScoringModel,
    state: TrainState,
    batch: Examples,
    negatives: Negatives | None,
    key: Key[Array, ""],
    settings: CompletionSettings,
    optimizer: optax.GradientTransformation,
    axis_name: str | None,
) -> tuple[TrainState, StepInfo]:
    queries = sum_over_devices(batch.weight.sum(), axis_name)
    step_variables = {"step": {"batch": WholeBatch(batch.weight, axis_name)}}
    rngs = {"dropout": query_keys(key, 1, axis_name)[0]}

    def local_loss(params: PyTree) -> tuple[Float[Array, ""], tuple[Sums, PyTree]]:
        bound = model.bind(params | step_variables, rngs=rngs, mutable=_STATISTICS)
        losses, gaps = _losses(bound, batch, negatives, settings)
        sums = {"loss": losses @ batch.weight, "wasserstein": gaps @ batch.weight}
        statistics = {name: tree for name, tree in bound.variables.items() if name == _STATISTICS}
        return sums["loss"] / jnp.where(queries > 0, queries, 1), (sums, statistics)

    updated, (sums, statistics) = apply_gradients(optimizer, state, gradient_over_devices(local_loss, axis_name))
    statistics = jax.tree.map(lambda summed: summed / sum_over_devices(1, axis_name), statistics)
    params = constrain(updated.params, settings.constraint, settings.bound, settings.bounds)
    updated = updated._replace(params=params | statistics)
    # A batch that is all padding changes nothing.
    return jax.tree.map(partial(jnp.where, queries > 0), updated, state), StepInfo(sums | {"queries": queries})


def _losses(
    model: ScoringModel, batch: Examples, negatives: Negatives | None, settings: CompletionSettings
) -> tuple[Loss, Float[Array, " batch"]]:
    """Return each fact's loss, and its score minus its negatives' mean. With None, all other entities are negatives."""
    # One look-up for all rows, because the gradient of each look-up is as large as the whole table.
    ids = [batch.subject, batch.answer] + ([] if negatives is None else [negatives.entities])
    rows = model.lookup(jnp.column_stack(ids))
    subject, answer = rows[:, 0], rows[:, 1]
    if negatives is None:
        scores = model.score_all(subject, batch.relation, batch.time[0] if settings.batch_by_time else batch.time)
        positive = jnp.take_along_axis(scores, batch.answer[:, None], axis=1)[:, 0]
        contrast = Contrast(positive, scores, 1 - jax.nn.one_hot(batch.answer, scores.shape[1]))
        gaps = positive - contrast.mean(scores)
    else:
        scores = model.score(subject, batch.relation, batch.time, rows[:, 1:])
        positive, negative = scores[:, 0], scores[:, 1:]
        factor = as_sampler(settings.sampler).weigh(negative, settings.adversarial_scale)
        contrast = Contrast(positive, negative, negatives.weight * factor)
        gaps = positive - negative.mean(axis=1)

    if negatives is None and settings.loss.function is softmax:
        losses = jax.nn.logsumexp(scores, axis=1) - positive  # The same, in fewer passes over all entities.
    else:
        losses = settings.loss(contrast, settings.margin)
    require(
        jnp.shape(losses) == positive.shape,
        f"The loss {settings.loss!r} must return a number per fact, shape {positive.shape}, not {jnp.shape(losses)}.",
    )

    if settings.loss.function is wasserstein and not is_zero(settings.lipschitz):
        losses += lipschitz_penalty(contrast, settings.lipschitz)
    if not is_zero(settings.n3):
        losses += settings.n3 * model.n3(subject, batch.relation, batch.time, answer)
    if not is_zero(settings.smoothness) and (temporal_regulariser := model.roughness()) is not None:
        losses += settings.smoothness * temporal_regulariser
    return losses, gaps
