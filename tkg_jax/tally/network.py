"""Tally's scorer, and its pure step. No weight belongs to an entity or a relation."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from tkg_jax.tally import columns as col
from tkg_jax.training.step import on_any_mesh

WIDTH = 64
ABSENT = -1e9
"""The logit of padding."""

_TYPICAL_LOG = 3
"""Logs of counts are divided by their rough size."""
_FEW = 0.05
"""This is added to a total, so that a share of a total near 0 is small."""
_LEAST_PRIOR = 1e-4
_TAIL_WEIGHT = 0.1


class TallyScorer(nn.Module):
    """Compares a query's candidates by their counts x and their shares of the totals X:

        context = gelu(W log(1 + X))
        h = relu(W [log(1 + x); sqrt(x / X)] + W context) * (1 + W context)
        field = the mean of h over the candidates, weighted by softmax(w h)
        logit = w (h + relu(W h + W [field; context])) + log(prior) / 2

    Each W and w is its own linear layer. The logit that the answer is not listed is a layer over [field; context].
    """

    @nn.compact
    def __call__(
        self, evidence: Float[ArrayLike, "queries 1+candidates columns"]
    ) -> tuple[Float[Array, "queries candidates"], Float[Array, " queries"]]:
        evidence = jnp.asarray(evidence)
        totals, counts = evidence[:, 0], evidence[:, 1:, : col.COUNTS]
        is_listed = counts[..., col.IS_LISTED] > 0
        rates = totals[:, col.REPEAT_RATES : col.REPEAT_RATES + col.RATES]
        context = nn.gelu(nn.Dense(WIDTH, name="context")(jnp.hstack([jnp.log1p(totals) / _TYPICAL_LOG, 2 * rates])))

        # `log1p` is several times slower on a CPU, and more exact only for counts too small to matter.
        logs = jnp.log(1 + counts) / 2
        shares = 2 * jnp.sqrt(counts / (totals[:, None, : col.COUNTS] + _FEW))
        hidden = nn.Dense(WIDTH, use_bias=False, name="counts")(logs)
        hidden += nn.Dense(WIDTH, use_bias=False, name="shares")(shares)
        hidden = nn.relu(hidden + nn.Dense(WIDTH, name="shift")(context)[:, None])
        hidden *= 1 + nn.Dense(WIDTH, kernel_init=nn.initializers.zeros, name="gate")(context)[:, None]

        attention = nn.softmax(
            jnp.where(is_listed, nn.Dense(1, use_bias=False, name="attention")(hidden)[..., 0], ABSENT)
        )
        summary = jnp.hstack([jnp.einsum("qc,qcw->qw", attention, hidden), context])
        mixed = nn.Dense(WIDTH, use_bias=False, name="mix")(hidden) + nn.Dense(WIDTH, name="field")(summary)[:, None]
        logits = nn.Dense(1, use_bias=False, name="logit")(hidden + nn.relu(mixed))[..., 0]
        logits += jnp.log(counts[..., col.PRIOR] + _LEAST_PRIOR) / 2
        return jnp.where(is_listed, logits, ABSENT), nn.Dense(1, name="tail")(summary)[:, 0]


class TallyOutput(NamedTuple):
    log_probabilities: Float[Array, "queries candidates"]
    """The log probability that each candidate is the answer."""
    log_tail: Float[Array, " queries"]
    """The log probability that no candidate is the answer."""
    loss: Float[Array, ""]


@jax.jit
@on_any_mesh
def tally_step(
    params: PyTree,
    evidence: Float[ArrayLike, "queries 1+candidates columns"],
    labels: Int[ArrayLike, "queries candidates"] | None = None,
    leniency: float = 0.15,
) -> TallyOutput:
    """Compute Tally's probabilities and its loss, from one dense array of evidence.

    Where the answer is listed, with probability p among the candidates that are not other true answers, the loss is the
    generalised cross-entropy (1 - p^q) / q of Zhang and Sabuncu (2018), with q the leniency. It is least at
    probabilities that are too sharp by the power 1 / (1 - q), so it gets logits that are sharpened by as much. To that
    is added a tenth of the cross-entropy of whether the answer is listed.

    Args:
        params: the scorer's variables, from `TallyScorer().init` or from a run.
        evidence: from `tally_batches`.
        labels: 1 for the answer, -1 for other true answers, and else 0. Without them the loss is NaN.
        leniency: above 0. How much less the loss minds answers that the evidence cannot predict.

    Returns:
        The log probabilities of the candidates and of the tail, and the mean loss.
    """
    logits, tail = TallyScorer().bind(params)(evidence)
    loss = jnp.array(jnp.nan) if labels is None else _loss(logits, tail, jnp.asarray(labels), leniency)
    return TallyOutput(nn.log_softmax(logits) + nn.log_sigmoid(-tail)[:, None], nn.log_sigmoid(tail), loss)


def _loss(
    logits: Float[Array, "queries candidates"],
    tail: Float[Array, " queries"],
    labels: Int[Array, "queries candidates"],
    leniency: float,
) -> Float[Array, ""]:
    is_answer = labels > 0
    log_probabilities = nn.log_softmax(jnp.where(labels < 0, ABSENT, logits / (1 - leniency)))
    of_answer = jnp.where(is_answer, log_probabilities, 0).sum(axis=1)
    of_list = -jnp.expm1(leniency * of_answer) / leniency
    of_tail = optax.sigmoid_binary_cross_entropy(tail, ~is_answer.any(axis=1))
    return jnp.mean(of_list + _TAIL_WEIGHT * of_tail)
