"""Tally's scorer, and its pure step. No weight belongs to an entity or a relation."""

from functools import partial
from typing import NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from tkg_jax._util.errors import require
from tkg_jax._util.settings import Parts
from tkg_jax.tally import columns as col
from tkg_jax.training.step import on_any_mesh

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
    Any added columns a enter the relu of h as W asinh(a). Its rows for a user's columns start at 0, so they
    change no pretrained score.

    Attributes:
        width: the number of features of h and of the context. The pretrained weights have 64.
    """

    width: int = 64

    @nn.compact
    def __call__(
        self, evidence: Float[ArrayLike, "queries 1+candidates columns"]
    ) -> tuple[Float[Array, "queries candidates"], Float[Array, " queries"]]:
        evidence = jnp.asarray(evidence)
        totals, counts, added = (
            evidence[:, 0, : col.COLUMNS],
            evidence[:, 1:, : col.COUNTS],
            evidence[:, 1:, col.COLUMNS :],
        )
        is_listed = counts[..., col.IS_LISTED] > 0
        rates = totals[:, col.REPEAT_RATES : col.REPEAT_RATES + col.RATES]
        context = nn.gelu(
            nn.Dense(self.width, name="context")(jnp.hstack([jnp.log1p(totals) / _TYPICAL_LOG, 2 * rates]))
        )

        # `log1p` is several times slower on a CPU, and more exact only for counts too small to matter.
        logs = jnp.log(1 + counts) / 2
        shares = 2 * jnp.sqrt(counts / (totals[:, None, : col.COUNTS] + _FEW))
        hidden = nn.Dense(self.width, use_bias=False, name="counts")(logs)
        hidden += nn.Dense(self.width, use_bias=False, name="shares")(shares)
        if added.size:
            layer = nn.Dense(self.width, use_bias=False, kernel_init=nn.initializers.zeros, name="added")
            hidden += layer(jnp.arcsinh(added))
        hidden = nn.relu(hidden + nn.Dense(self.width, name="shift")(context)[:, None])
        hidden *= 1 + nn.Dense(self.width, kernel_init=nn.initializers.zeros, name="gate")(context)[:, None]

        attention = nn.softmax(
            jnp.where(is_listed, nn.Dense(1, use_bias=False, name="attention")(hidden)[..., 0], ABSENT)
        )
        summary = jnp.hstack([jnp.einsum("qc,qcw->qw", attention, hidden), context])
        mixed = (
            nn.Dense(self.width, use_bias=False, name="mix")(hidden)
            + nn.Dense(self.width, name="field")(summary)[:, None]
        )
        logits = nn.Dense(1, use_bias=False, name="logit")(hidden + nn.relu(mixed))[..., 0]
        logits += jnp.log(counts[..., col.PRIOR] + _LEAST_PRIOR) / 2
        return jnp.where(is_listed, logits, ABSENT), nn.Dense(1, name="tail")(summary)[:, 0]


SCORERS = Parts("scorer", {"tally": TallyScorer()})


def register_scorer(name: str, scorer: nn.Module) -> None:
    """Add a network for Tally, as a value of the setting `scorer`.

    Args:
        name: what the setting calls it.
        scorer: an instance of a Flax module, such as `TallyScorer(width=128)`. It takes the evidence, and returns the
            candidates' logits, `[queries, candidates]`, and the logit that the answer is not listed, `[queries]`.
    """
    require(
        isinstance(scorer, nn.Module),
        f"What was given for the scorer {name!r} is no instance of a Linen module. Call the class, as in "
        f"`TallyScorer(width=128)`, or wrap an NNX class with `flax.nnx.bridge.to_linen`.",
    )
    require(callable(scorer), f"{type(scorer).__name__} lacks __call__(evidence). Add that to register it as {name!r}.")
    SCORERS.register(name, scorer)


def weight_shapes(scorer: nn.Module, columns: int) -> PyTree:
    """Return the shapes of a scorer's variables. Refuse a scorer whose results have the wrong shapes."""
    evidence = jax.ShapeDtypeStruct((2, 1 + col.CANDIDATES, columns), jnp.float32)
    results, variables = jax.eval_shape(lambda evidence: scorer.init_with_output(jax.random.key(0), evidence), evidence)
    name, found = type(scorer).__name__, [list(result.shape) for result in jax.tree.leaves(results)]
    require(
        isinstance(results, tuple | list) and found == [[2, col.CANDIDATES], [2]],
        f"For evidence of shape {list(evidence.shape)}, the scorer {name} must return the candidates' logits and the "
        f"tail's, of shapes [2, {col.CANDIDATES}] and [2], not {' and '.join(map(str, found)) or results}.",
    )
    require(
        variables.keys() == {"params"},
        f"The scorer {name} must have the collection 'params' and no other, not {sorted(variables)}. "
        f"In place of batch statistics, use a layer norm.",
    )
    return variables


class TallyOutput(NamedTuple):
    log_probabilities: Float[Array, "queries candidates"]
    """The log probability that each candidate is the answer."""
    log_tail: Float[Array, " queries"]
    """The log probability that no candidate is the answer."""
    loss: Float[Array, ""]


@partial(jax.jit, static_argnames="scorer")
@on_any_mesh
def tally_step(
    params: PyTree,
    evidence: Float[ArrayLike, "queries 1+candidates columns"],
    labels: Int[ArrayLike, "queries candidates"] | None = None,
    leniency: float = 0.15,
    *,
    scorer: nn.Module = SCORERS["tally"],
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
        scorer: the module that `params` belong to, by default `TallyScorer()`.

    Returns:
        The log probabilities of the candidates and of the tail, and the mean loss.
    """
    logits, tail = cast(tuple[Array, Array], scorer.apply(params, evidence))
    logits = jnp.where(jnp.asarray(evidence)[:, 1:, col.IS_LISTED] > 0, logits, ABSENT)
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
