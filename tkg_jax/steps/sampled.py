"""One update of a scoring model against negatives, whoever drew them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, Key, PyTree

from tkg_jax.errors import require
from tkg_jax.models.scoring import ScoringModel
from tkg_jax.settings import is_zero
from tkg_jax.steps.completion_settings import CompletionSettings
from tkg_jax.steps.constraints import constrain
from tkg_jax.steps.losses import LOSSES, Contrast, Loss
from tkg_jax.steps.optimizers import OPTIMIZERS, TrainState, descend, total
from tkg_jax.steps.sampling import draw_others, query_keys
from tkg_jax.steps.sparse import TouchedRows, suits_sparse_updates

_STATISTICS = "batch_stats"


class Examples(NamedTuple):
    """Queries with their answers. A subject is asked for by the inverse relation. Padding has weight 0."""

    subject: Int[Array, " batch"]
    relation: Int[Array, " batch"]
    answer: Int[Array, " batch"]
    time: Int[Array, " batch"]
    weight: Float[Array, " batch"]


class Negatives(NamedTuple):
    entities: Int[Array, "batch negatives"]
    weight: Float[Array, "batch negatives"]
    """See `Contrast.weight`."""


Totals = dict[str, Float[Array, ""]]
"""Diagnostics, each summed over the real queries of all devices; `queries` counts those."""

Objective = Callable[[Contrast, CompletionSettings], Loss]


def sampled_step(
    state: TrainState,
    key: Key[Array, ""],
    batch: Examples,
    negatives: Negatives | None = None,
    *,
    model: ScoringModel,
    settings: CompletionSettings,
    axis_name: str | None = None,
) -> tuple[TrainState, Totals]:
    """Descend the loss, then apply the constraint. Without `negatives`, the sampler supplies them."""
    if negatives is None and settings.sampler != "none":
        require(
            settings.sampler != "frequency",
            "The frequency sampler needs the training answers. Pass negatives from `Frequencies.of(...).draw(...)`.",
        )
        keys = query_keys(jax.random.split(key)[1], len(batch.answer), axis_name)
        entities = draw_others(keys, batch.answer, settings.negatives, model.sizes.entities)
        negatives = Negatives(entities, jnp.ones(entities.shape))
    return update_against(_named_loss, state, key, batch, negatives, model, settings, axis_name)


def _named_loss(scores: Contrast, settings: CompletionSettings) -> Loss:
    return LOSSES[settings.loss](scores, settings.margin)


def update_against(
    objective: Objective,
    state: TrainState,
    key: Key[Array, ""],
    batch: Examples,
    negatives: Negatives | None,
    model: ScoringModel,
    settings: CompletionSettings,
    axis_name: str | None,
) -> tuple[TrainState, Totals]:
    """Descend the objective and the regularisers, then apply the constraint. None stands for all other entities."""
    dropout_key = query_keys(jax.random.split(key)[0], 1, axis_name)[0]
    if negatives is not None:
        ids = jnp.column_stack([batch.subject, batch.answer, negatives.entities])
        if suits_sparse_updates(model, state.params, settings, ids.size * total(1, axis_name)):
            rows = TouchedRows.of(ids, model.sizes.entities, axis_name)
            model = model.clone(sizes=replace(model.sizes, entities=len(rows.entities)))
            batch = batch._replace(subject=rows.row_of[batch.subject], answer=rows.row_of[batch.answer])
            negatives = negatives._replace(entities=rows.row_of[negatives.entities])
            updated, sums = _update(
                objective, rows.take(state), dropout_key, batch, negatives, model, settings, axis_name
            )
            return rows.put(state, updated), sums
    return _update(objective, state, dropout_key, batch, negatives, model, settings, axis_name)


def _update(
    objective: Objective,
    state: TrainState,
    dropout_key: Key[Array, ""],
    batch: Examples,
    negatives: Negatives | None,
    model: ScoringModel,
    settings: CompletionSettings,
    axis_name: str | None,
) -> tuple[TrainState, Totals]:
    queries = total(batch.weight.sum(), axis_name)

    def local_loss(params: PyTree) -> tuple[Float[Array, ""], tuple[Totals, PyTree]]:
        bound = model.bind(params, rngs={"dropout": dropout_key}, mutable=_STATISTICS)
        losses, diagnostics = _losses(objective, bound, batch, negatives, settings)
        sums = {name: values @ batch.weight for name, values in (diagnostics | {"loss": losses}).items()}
        statistics = {name: tree for name, tree in bound.variables.items() if name == _STATISTICS}
        return sums["loss"] / jnp.where(queries > 0, queries, 1), (sums, statistics)

    gradients, (sums, statistics) = total(jax.grad(local_loss, has_aux=True)(state.params), axis_name)
    updated = descend(critic_optimizer(settings), state, gradients)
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


def critic_optimizer(settings: CompletionSettings) -> optax.GradientTransformation:
    return OPTIMIZERS[settings.optimizer](settings.learning_rate)
