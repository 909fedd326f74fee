"""Batch normalisation over the real queries of all devices."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tkg_jax.completion.scoring import WholeBatch

_MOMENTUM, _EPSILON = 0.9, 1e-5
"""The defaults of PyTorch's batch norm."""


class BatchNorm(nn.Module):
    """Normalises the last axis. Its result depends neither on padding nor on how a batch is split over devices.

    Flax's `BatchNorm` takes a mask, but weights all devices equally, and gives NaN if one of them has only padding.
    """

    @nn.compact
    def __call__(self, values: Float[Array, "batch ... features"], batch: WholeBatch | None) -> Float[Array, "..."]:
        """Normalise by the batch's statistics, or by the running statistics if `batch` is None."""
        features = values.shape[-1:]
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, features)
        running_variance = self.variable("batch_stats", "var", jnp.ones, features)
        mean, variance = running_mean.value, running_variance.value
        if batch is not None:
            mean, variance = _moments(values.reshape(len(values), -1, *features), batch)
            running_mean.value = _MOMENTUM * running_mean.value + (1 - _MOMENTUM) * mean
            running_variance.value = _MOMENTUM * running_variance.value + (1 - _MOMENTUM) * variance
        scale = self.param("scale", nn.initializers.ones, features)
        bias = self.param("bias", nn.initializers.zeros, features)
        return (values - mean) * (jax.lax.rsqrt(variance + _EPSILON) * scale) + bias


def _moments(
    values: Float[Array, "batch places features"], batch: WholeBatch
) -> tuple[Float[Array, " features"], Float[Array, " features"]]:
    """Return the mean and the variance of each feature, over the real queries of all devices."""
    is_real = (batch.weight > 0)[:, None]
    sums = is_real.sum(), jnp.sum(is_real * values.mean(axis=1), 0), jnp.sum(is_real * (values**2).mean(axis=1), 0)
    count, summed, squares = sums if batch.axis_name is None else jax.lax.psum(sums, batch.axis_name)
    mean, mean_square = summed / count.clip(min=1), squares / count.clip(min=1)
    return mean, (mean_square - mean**2).clip(min=0)
