"""The layers that RE-GCN, TiRGN and CEN share. Equation numbers are those of `docs/sequence-models.md`."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ops import segment_sum
from jaxtyping import Array, Float

from tkg_jax._util.maths import as_pytorch, relu_xavier
from tkg_jax.forecasting.baselines.layers import drop
from tkg_jax.forecasting.history.window import Snapshots
from tkg_jax.training.step import sum_over_devices

SLOPE = 11 / 48
"""The leaky ReLU's slope below zero. The authors' RReLU never draws a random slope, and always uses this mean."""

_KERNEL_WIDTH = 3
_AUTHORS_DIM = 200
"""The width of the authors' models."""
_MOMENTUM, _EPSILON = 0.9, 1e-5
"""The defaults of PyTorch's batch norm."""


class GraphLayer(nn.Module):
    """RE-GCN's graph layer, on one snapshot.

        (3) X_v = act(lin(mean over edges (u, r, v) of X_u + Q_r) + lin(X_v)),  or act(lin(X_v)) if v has no edge

    Attributes:
        dropout: the rate of dropout on its outputs.
    """

    dropout: float = 0

    @nn.compact
    def __call__(
        self,
        entities: Float[Array, "entities *copies dim"],
        relations: Float[Array, "relations dim"],
        snapshot: Snapshots,
    ) -> Float[Array, "entities *copies dim"]:
        """Return the entities' new vectors. To save work, messages are averaged before the linear layer is applied.

        `copies` holds independent states of an entity, such as CEN's one for each length of history.
        """
        shape, copies = (entities.shape[-1],) * 2, range(1, entities.ndim - 1)
        # `idle_loop` is the self-loop weight of the entities that have no edge in this snapshot.
        from_edges, loop, idle_loop = (self.param(name, relu_xavier, shape) for name in ("edges", "loop", "idle_loop"))
        active = entities[snapshot.entity]
        messages = active[snapshot.source] + jnp.expand_dims(relations[snapshot.relation], copies)
        means = segment_sum(messages * jnp.expand_dims(snapshot.weight[:, None], copies), snapshot.target, len(active))
        output = (entities @ idle_loop).at[snapshot.entity].set(means @ from_edges + active @ loop, mode="drop")
        return drop(self, nn.leaky_relu(output, SLOPE), self.dropout)


class ConvDecoder(nn.Module):
    """ConvTransE: two vectors are the channels of a convolution of width 3.

        (5) decode(a, b) = relu(norm(lin(relu(norm(conv(norm([a, b])))))))

    Attributes:
        filters: the number of the convolution's output channels.
        dropout: the rate of dropout on the inputs, the feature maps and the linear layer's outputs.
        axis_name: the forecaster's `axis_name`, so that batch norm covers all devices.
    """

    filters: int
    dropout: float = 0
    axis_name: str | None = None

    @nn.compact
    def __call__(
        self,
        first: Float[Array, "rows dim"],
        second: Float[Array, "rows dim"],
        facts: Float[Array, " rows"] | None,
        *,
        common: Float[Array, "channels dim"] | None = None,
        linear: Float[Array, "dim filters*dim"] | None = None,
    ) -> Float[Array, "rows dim"]:
        """Decode each row.

        Args:
            first: the first channel, such as the subjects' vectors.
            second: the second channel, such as the relations' vectors.
            facts: in training, how many facts each row stands for in batch norm. None uses the running statistics.
            common: further channels, the same for all rows. They join after the first batch norm.
            linear: the weights of the linear layer, if it is shared with other decoders.
        """
        rows, dim = first.shape
        # The rows are the last axis, so that no product or gradient has to transpose the large feature maps.
        channels = WeightedBatchNorm(self.axis_name, name="input_norm")(jnp.stack([first.T, second.T]), facts)
        if common is not None:
            channels = jnp.concatenate([channels, jnp.broadcast_to(common[..., None], (*common.shape, rows))])
        padded = jnp.pad(drop(self, channels, self.dropout), ((0, 0), (_KERNEL_WIDTH // 2,) * 2, (0, 0)))
        patches = jnp.concatenate([padded[:, shift : shift + dim] for shift in range(_KERNEL_WIDTH)])
        # Neither layer has a bias, which the batch norm after it would remove.
        kernel = self.param("kernel", as_pytorch, (self.filters, len(patches)))
        if linear is None:
            linear = self.param("linear", as_pytorch, (dim, self.filters * dim))
        map_norm = WeightedBatchNorm(self.axis_name, name="map_norm")
        maps = drop(self, nn.relu(map_norm(patches, facts, kernel)), self.dropout)
        hidden = drop(self, linear @ maps.reshape(-1, rows), self.dropout)
        # Candidates have a length of about 1, so a narrower query must start larger to give logits of the same size.
        output_norm = WeightedBatchNorm(self.axis_name, init_scale=math.sqrt(_AUTHORS_DIM / dim), name="output_norm")
        return nn.relu(output_norm(hidden[:, None], facts))[:, 0].T


class WeightedBatchNorm(nn.Module):
    """Batch norm in which a row counts once for each of its facts, and padding not at all.

    Without `facts` it uses its running statistics, so a score does not depend on the other queries.
    """

    axis_name: str | None = None
    init_scale: float = 1

    @nn.compact
    def __call__(
        self,
        values: Float[Array, "inputs width rows"],
        facts: Float[Array, " rows"] | None,
        kernel: Float[Array, "features inputs"] | None = None,
    ) -> Float[Array, "features width rows"]:
        """Return `kernel @ values`, normalised. Its statistics are derived from those of the much smaller `values`."""
        inputs, width, rows = values.shape
        kernel = jnp.eye(inputs) if kernel is None else kernel
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, len(kernel))
        running_variance = self.variable("batch_stats", "var", jnp.ones, len(kernel))
        columns = values.reshape(inputs, -1)
        mean, variance = running_mean.value, running_variance.value
        if facts is not None:
            shares = jnp.tile(facts / (width * sum_over_devices(facts.sum(), self.axis_name)), width)
            centre = sum_over_devices(columns @ shares, self.axis_name)
            deviations = columns - centre[:, None]
            covariance = sum_over_devices((deviations * shares) @ deviations.T, self.axis_name)
            mean = kernel @ centre
            variance = jnp.sum((kernel @ covariance) * kernel, axis=1)
            if not self.is_initializing():
                running_mean.value = _MOMENTUM * running_mean.value + (1 - _MOMENTUM) * mean
                running_variance.value = _MOMENTUM * running_variance.value + (1 - _MOMENTUM) * variance
        scale = self.param("scale", nn.initializers.constant(self.init_scale), len(kernel))
        gain = scale * jax.lax.rsqrt(variance + _EPSILON)
        shift = self.param("bias", nn.initializers.zeros, len(kernel)) - gain * mean
        return ((gain[:, None] * kernel) @ columns + shift[:, None]).reshape(-1, width, rows)
