"""Echo's training loss. Equation numbers are those of `docs/echo.md`."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from tkg_jax.forecasting.forecaster import Batch


def lenient_loss(
    logits: Float[Array, "queries answers"], log_weight: Float[Array, " *answers"], batch: Batch, leniency: float
) -> Float[Array, ""]:
    """Equation 21: the generalised cross-entropy of Zhang and Sabuncu (2018).

    An answer that no history foretells has a bounded loss, so the weights go to those that can be ranked well. The
    loss is least at probabilities that are too sharp by the power 1 / (1 - leniency). It therefore gets logits that
    are sharpened by as much, and the model's own stay calibrated.

    `log_weight` says how many entities each column stands for.
    """
    if not leniency:
        return batch.cross_entropy(logits + log_weight)
    surprise = batch.surprise(logits / (1 - leniency) + log_weight)
    return jnp.average(-jnp.expm1(-leniency * surprise) / leniency, weights=batch.weight)
