"""One update of a scoring model against negatives, whoever drew them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, Key, PyTree

from tkg_jax._util.errors import require
from tkg_jax._util.meshes import on_any_mesh
from tkg_jax._util.norms import WholeBatch
from tkg_jax._util.settings import is_zero
from tkg_jax.completion.constraints import constrain
from tkg_jax.completion.examples import Examples, Negatives
from tkg_jax.completion.losses import LOSSES, Contrast, Loss
from tkg_jax.completion.proposals import Frequencies
from tkg_jax.completion.registry import OWN_SAMPLERS, Sampling
from tkg_jax.completion.sampling import draw_others, query_keys
from tkg_jax.completion.scoring import ScoringModel
from tkg_jax.completion.settings import CompletionSettings
from tkg_jax.completion.sparse import TouchedRows, suits_sparse_updates
from tkg_jax.data.graph import OBJECT
from tkg_jax.training.optimizers import TrainState, descend, own_copy, total

_STATISTICS = "batch_stats"


Totals = dict[str, Float[Array, ""]]
"""Diagnostics, each summed over the real queries of all devices; `queries` counts those."""

Objective = Callable[[Contrast, CompletionSettings], Loss]


class Learner(NamedTuple):
    """What stays the same from one update of a scoring model to the next."""

    objective: Objective
    model: ScoringModel
    settings: CompletionSettings
    optimizer: optax.GradientTransformation | None
    """None stands for the one that the settings name."""
    axis_name: str | None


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
) -> tuple[TrainState, Totals]:
    """Descend the loss, then apply the constraint.

    Args:
        state: the parameters and the optimizer's state.
        key: seeds the negatives and the dropout.
        batch: queries with their answers.
        negatives: by default, the settings' sampler draws them.
        model: the scoring model.
        settings: the loss, the sampler and the rest. `settings.with_rates(...)` takes traced numbers.
        axis_name: under `pmap` or `shard_map`, its axis. Every device gets the same state and key, and its share of
            the batch.
        optimizer: the one that made the state. By default, the settings name it and give its rate.
        examples: the training facts and their inverses, for a sampler that reads them. Without them, the frequency
            sampler counts the answers of this batch.

    Returns:
        The next state, and the diagnostics summed over the real queries.
    """
    learner = Learner(named_loss, model, settings, optimizer, axis_name)
    if negatives is None and settings.sampler in OWN_SAMPLERS:
        bound = model.bind(state.params)
        sampling = Sampling(settings.negatives, bound, None if examples is None else jnp.asarray(examples))
        negatives = _drawn_by_user(
            settings.sampler, query_keys(jax.random.split(key)[1], 1, axis_name)[0], batch, sampling
        )
    elif negatives is None and settings.sampler == "frequency":
        answers = _whole_batch(batch.answer, axis_name) if examples is None else jnp.asarray(examples)[:, OBJECT]
        frequencies = Frequencies.of(answers, model.sizes.entities)
        negatives = frequencies.draw(jax.random.split(key)[1], batch, settings, axis_name)
    elif negatives is None and settings.sampler != "none":
        keys = query_keys(jax.random.split(key)[1], len(batch.answer), axis_name)
        entities = draw_others(keys, batch.answer, settings.negatives, model.sizes.entities)
        negatives = Negatives(entities, jnp.ones(entities.shape))
    return update_against(learner, state, key, batch, negatives)


def _whole_batch(share: Int[Array, " share"], axis_name: str | None) -> Int[Array, " batch"]:
    return share if axis_name is None else jax.lax.all_gather(share, axis_name, tiled=True)


def _drawn_by_user(sampler: str, key: Key[Array, ""], batch: Examples, sampling: Sampling) -> Negatives:
    drawn, shape = OWN_SAMPLERS[sampler](key, batch, sampling), (len(batch.answer), sampling.count)
    entities, weight = map(jnp.asarray, drawn if isinstance(drawn, Negatives) else (drawn, jnp.ones(shape)))
    require(
        entities.shape == weight.shape == shape and jnp.issubdtype(entities.dtype, jnp.integer),
        f"The sampler {sampler!r} must return whole numbers of shape {shape}, not {entities.dtype} {entities.shape}.",
    )
    # JAX would clamp an id that is out of range in silence, so make the loss say so.
    exists = (entities >= 0) & (entities < sampling.model.sizes.entities)
    return Negatives(entities, jnp.where(exists, weight, jnp.nan))


def named_loss(scores: Contrast, settings: CompletionSettings) -> Loss:
    losses = LOSSES[settings.loss](scores, settings.margin)
    require(
        jnp.shape(losses) == scores.positive.shape,
        f"The loss {settings.loss!r} must return a number per fact, shape {scores.positive.shape}, "
        f"not {jnp.shape(losses)}.",
    )
    return losses


def update_against(
    learner: Learner, state: TrainState, key: Key[Array, ""], batch: Examples, negatives: Negatives | None
) -> tuple[TrainState, Totals]:
    """Descend the objective and the regularisers, then apply the constraint. None stands for all other entities."""
    _, model, settings, optimizer, axis_name = learner
    dropout_key = query_keys(jax.random.split(key)[0], 1, axis_name)[0]
    if negatives is not None and optimizer is None:
        ids = jnp.column_stack([batch.subject, batch.answer, negatives.entities])
        if suits_sparse_updates(model, state.params, settings, ids.size * total(1, axis_name)):
            rows = TouchedRows.of(ids, model.sizes.entities, axis_name)
            small = learner._replace(model=model.clone(sizes=replace(model.sizes, entities=len(rows.entities))))
            batch = batch._replace(subject=rows.row_of[batch.subject], answer=rows.row_of[batch.answer])
            negatives = negatives._replace(entities=rows.row_of[negatives.entities])
            updated, sums = _update(small, rows.take(state), dropout_key, batch, negatives)
            return rows.put(state, updated), sums
    return _update(learner, state, dropout_key, batch, negatives)


def _update(
    learner: Learner, state: TrainState, dropout_key: Key[Array, ""], batch: Examples, negatives: Negatives | None
) -> tuple[TrainState, Totals]:
    objective, model, settings, optimizer, axis_name = learner
    queries = total(batch.weight.sum(), axis_name)
    of_step = {"step": {"batch": WholeBatch(batch.weight, axis_name)}}

    def local_loss(params: PyTree) -> tuple[Float[Array, ""], tuple[Totals, PyTree]]:
        bound = model.bind(params | of_step, rngs={"dropout": dropout_key}, mutable=_STATISTICS)
        losses, diagnostics = _losses(objective, bound, batch, negatives, settings)
        sums = {name: values @ batch.weight for name, values in (diagnostics | {"loss": losses}).items()}
        statistics = {name: tree for name, tree in bound.variables.items() if name == _STATISTICS}
        return sums["loss"] / jnp.where(queries > 0, queries, 1), (sums, statistics)

    local = jax.grad(local_loss, has_aux=True)(own_copy(state.params, axis_name))
    gradients, (sums, statistics) = total(local, axis_name)
    updated = descend(optimizer or critic_optimizer(settings), state, gradients)
    statistics = jax.tree.map(lambda summed: summed / total(1, axis_name), statistics)
    updated = updated._replace(params=constrain(updated.params, settings) | statistics)
    # A batch that is all padding changes nothing.
    return jax.tree.map(partial(jnp.where, queries > 0), updated, state), sums | {"queries": queries}


def _losses(
    objective: Objective,
    model: ScoringModel,
    batch: Examples,
    negatives: Negatives | None,
    settings: CompletionSettings,
) -> tuple[Float[Array, " batch"], dict[str, Float[Array, " batch"]]]:
    # One look-up for all rows, because each look-up costs a table of gradients.
    ids = [batch.subject, batch.answer] + ([] if negatives is None else [negatives.entities])
    rows = model.lookup(jnp.column_stack(ids))
    subject, answer, diagnostics = rows[:, 0], rows[:, 1], {}
    if negatives is None:
        losses = _against_all(objective, score_all(model, subject, batch, settings), batch.answer, settings)
    else:
        scores = model.score(subject, batch.relation, batch.time, rows[:, 1:])
        positive, negative, weight = scores[:, 0], scores[:, 1:], negatives.weight
        if settings.sampler == "self-adversarial":
            weight *= negative.shape[1] * jax.nn.softmax(settings.adversarial_scale * jax.lax.stop_gradient(negative))
        losses = objective(Contrast(positive, negative, weight), settings)
        diagnostics["wasserstein"] = positive - negative.mean(axis=1)
    if not is_zero(settings.n3):
        losses += settings.n3 * model.n3(subject, batch.relation, batch.time, answer)
    if not is_zero(settings.smoothness) and (roughness := model.roughness()) is not None:
        losses += settings.smoothness * roughness
    return losses, diagnostics


def _against_all(
    objective: Objective,
    scores: Float[Array, "batch entities"],
    answer: Int[Array, " batch"],
    settings: CompletionSettings,
) -> Float[Array, " batch"]:
    positive = jnp.take_along_axis(scores, answer[:, None], axis=1)[:, 0]
    if settings.loss == "softmax":
        return jax.nn.logsumexp(scores, axis=1) - positive
    others = 1 - jax.nn.one_hot(answer, scores.shape[1])
    return objective(Contrast(positive, scores, others), settings)


def score_all(
    model: ScoringModel, subject: Float[Array, "batch width"], batch: Examples, settings: CompletionSettings
) -> Float[Array, "batch entities"]:
    return model.score_all(subject, batch.relation, batch.time[0] if settings.batch_by_time else batch.time)


def critic_optimizer(
    settings: CompletionSettings, steps: Int[ArrayLike, ""] | None = None
) -> optax.GradientTransformation:
    """`steps` is the length of the whole training."""
    require(
        steps is not None or settings.schedule == "constant",
        "A single step does not know the training's length. Leave the setting schedule out, and pass an optimizer.",
    )
    return settings.optimizer(settings.schedule(settings.learning_rate, 1 if steps is None else steps))
