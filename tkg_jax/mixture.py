"""A mixture of predictors, and the choice of its weights on validation.

    p(answer) = sum over members m of weight[m] * softmax(scale[m] * scores[m])[answer]

The scale turns any model's scores into calibrated probabilities, whether they are log probabilities or distances.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import combinations_with_replacement
from math import comb

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # Its parts are slow to import, and load on first use.
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from tkg_jax._util.compiler import jit
from tkg_jax._util.progress import Report
from tkg_jax.data.graph import OBJECT, SUBJECT, Facts, Side, orient
from tkg_jax.data.index import first_times
from tkg_jax.evaluation.evaluator import Evaluator
from tkg_jax.evaluation.protocol import Protocol, Queries
from tkg_jax.evaluation.ranks import mean_rank
from tkg_jax.evaluation.scores import as_array
from tkg_jax.predictor import Explanation, GivesProbabilities, Predictor
from tkg_jax.tasks import Task

_FACTS_FOR_WEIGHTS = 5000
_FACTS_FOR_SCALES, _SCORES_FOR_SCALES = 500, 4_000_000
"""A scale is fitted on whole rows of scores: those of so many facts, or of fewer if they would have more entries."""
_LOG_SCALES = np.log([1e-3, 1e3])
_MAX_LOG_PROBABILITY = 80
"""An entity that is not known yet may have a log probability above 0. Its exponential must still be finite."""
_FINEST_STEPS, _MOST_TRIALS = 20, 70
"""Weights are multiples of 1 / steps, with the most steps that give no more than so many trials."""


class Mixture(GivesProbabilities):
    """Predictors of one task and graph, mixed. Its evidence is that of the member with the largest weight."""

    def __init__(
        self, task: Task, members: Sequence[Predictor], scales: Sequence[float], weights: Sequence[float]
    ) -> None:
        super().__init__(task)
        used = np.flatnonzero(weights)
        self._members = [members[number] for number in used.tolist()]
        self._scales, self._weights = np.array(scales, np.float32)[used], np.array(weights, np.float32)[used]

    def score(self, queries: Queries) -> Float[Array, "queries entities"]:
        return _mix(self.of_members(queries), self._weights)

    def of_members(self, queries: Queries) -> Float[Array, "members queries entities"]:
        """Return each member's calibrated log probabilities.

        They sum to 1 over the entities that are known at the cutoff, so adding an entity changes no earlier forecast.
        """
        scores = [as_array(member.score(queries)) for member in self._members]
        return _calibrated(scores, self._scales, self._first_times < self.task.cutoff(queries.horizon))

    def explain(self, facts: Facts, side: Side, horizon: int) -> list[Explanation]:
        return self._members[self._weights.argmax()].explain(facts, side, horizon)

    @cached_property
    def _first_times(self) -> Int[np.ndarray, " entities"]:
        first = first_times(self.task.readable_facts, [SUBJECT, OBJECT], len(self.graph.entities))
        return np.where(first == first.min(), -1, first)  # Even the earliest query needs some entity to sum over.


@jit
def _calibrated(
    scores: list[Float[Array, "queries entities"]],
    scales: Float[ArrayLike, " members"],
    is_known: Bool[ArrayLike, " entities"],
) -> Float[Array, "members queries entities"]:
    scaled = jnp.stack(scores) * jnp.asarray(scales)[:, None, None]
    return scaled - jax.nn.logsumexp(scaled, axis=-1, keepdims=True, where=is_known)


@jit
def _mix(
    log_probabilities: Float[Array, "members queries entities"], weights: Float[ArrayLike, " members"]
) -> Float[Array, "queries entities"]:
    return jax.nn.logsumexp(log_probabilities + jnp.log(weights)[:, None, None], axis=0)


def choose_mixture(
    task: Task, members: Sequence[Predictor], protocol: Protocol, report: Report
) -> tuple[list[float], list[float]]:
    """Return each member's scale and each member's weight, chosen on samples of the protocol's split."""
    sample = max(min(_FACTS_FOR_SCALES, _SCORES_FOR_SCALES // (2 * len(task.graph.entities))), 1)
    for_scales, for_weights = (Evaluator(task.graph, protocol, sample=size) for size in (sample, _FACTS_FOR_WEIGHTS))
    scales = [_choose_scale(member, for_scales) for member in members]
    return scales, _choose_weights(
        Mixture(task, members, scales, [1] * len(members)), len(members), for_weights, report
    )


def _choose_scale(member: Predictor, evaluator: Evaluator) -> float:
    """Return the factor for a model's scores under which the evaluator's answers are likeliest."""
    rows, answers = [], []
    for side, number in evaluator.order:
        queries, facts, row = evaluator.batches[side][number]
        facts, unpadded = np.unique(facts, return_index=True)
        rows.append(np.asarray(member.score(queries), np.float32)[row[unpadded]])
        answers.append(orient(evaluator.facts[facts], side)[:, OBJECT])
    scores = np.vstack(rows)
    scores -= scores[np.arange(len(scores)), np.concatenate(answers), None]

    def loss(log_scale: float) -> float:
        return scipy.special.logsumexp(np.float32(np.exp(log_scale)) * scores, axis=1).mean(dtype=float)

    best = scipy.optimize.minimize_scalar(loss, bounds=_LOG_SCALES, options={"xatol": 0.01})
    return float(f"{np.exp(best.x):.3g}")


def _choose_weights(everyone: Mixture, members: int, evaluator: Evaluator, report: Report) -> list[float]:
    """Return the weights, of those on a grid, with the best MRR. The grid includes each member alone."""
    trials = _trials(members)
    totals = np.zeros(len(trials))
    for done, (side, number) in enumerate(evaluator.order, 1):
        queries, facts, _ = evaluator.batches[side][number]
        probabilities, unpadded = (
            jnp.exp(everyone.of_members(queries).clip(max=_MAX_LOG_PROBABILITY)),
            np.unique(facts, return_index=True)[1],
        )
        for trial, weights in enumerate(trials):
            counts = evaluator.rank_batch(partial(_weighted_sum, probabilities, weights), side, number)
            totals[trial] += np.sum(1 / mean_rank(*jax.device_get(counts[:2]))[unpadded], dtype=float)
        report(done / len(evaluator.order))
    return trials[totals.argmax()].astype(float).round(4).tolist()


def _weighted_sum(probabilities: Array, weights: np.ndarray, queries: Queries) -> Float[Array, "queries entities"]:
    """Return scores that rank as those of `_mix` do, without an exponential for each trial."""
    return jnp.einsum("m,mqe->qe", weights, probabilities, precision="highest")


def _trials(members: int) -> Float[np.ndarray, "trials members"]:
    """Return weights that sum to 1: equal ones, and then a grid. The more even come first, and so win a tie."""
    fitting = [steps for steps in range(1, _FINEST_STEPS + 1) if comb(steps + members - 1, steps) <= _MOST_TRIALS]
    steps = max(fitting, default=1)
    grid = [
        np.bincount(parts, minlength=members) / steps for parts in combinations_with_replacement(range(members), steps)
    ]
    return np.array([np.full(members, 1 / members), *sorted(grid, key=np.var)], np.float32)
