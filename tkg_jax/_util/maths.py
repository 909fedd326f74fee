"""Initialisers, products and norms that several models share."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

xavier = nn.initializers.xavier_uniform()
relu_xavier = nn.initializers.variance_scaling(2.0, "fan_avg", "uniform")
"""Xavier's uniform initialiser with a gain of sqrt(2)."""
as_pytorch = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform", in_axis=-1, out_axis=-2)
"""PyTorch's initialiser for a linear layer's weights, which have a row per output."""
small = nn.initializers.normal(0.01)


def score_entities(
    rows: Float[Array, "rows dim"], table: Float[Array, "entities dim"]
) -> Float[Array, "rows entities"]:
    """Return the product with all entities, where most of the time goes. It follows the setting `precision`.

    On a CPU or GPU, JAX's own setting permits bfloat16 but does not use it, hence the casts. The sums stay in
    float32, or a row would have too few distinct logits.
    """
    if jax.default_matmul_precision.value == "bfloat16":
        return jnp.matmul(rows.astype(jnp.bfloat16), table.astype(jnp.bfloat16).T, preferred_element_type=rows.dtype)
    return rows @ table.T


def cubed(*components: Float[Array, "*n dim"]) -> Float[Array, "*n"]:
    """Return the summed cubes of the moduli."""
    squares = sum((component**2 for component in components[1:]), components[0] ** 2)
    return jnp.sum(squares * root(squares), axis=-1)


def multiply(a: Float[Array, "*n 2*dim"], b: Float[Array, "*n 2*dim"]) -> Float[Array, "*n 2*dim"]:
    """Return the product of complex rows, which hold their real parts and then their imaginary parts."""
    (a_re, a_im), (b_re, b_im) = jnp.split(a, 2, axis=-1), jnp.split(b, 2, axis=-1)
    return jnp.concatenate([a_re * b_re - a_im * b_im, a_re * b_im + a_im * b_re], axis=-1)


def cubed_moduli(rows: Float[Array, "*n 2*dim"]) -> Float[Array, "*n"]:
    return cubed(*jnp.split(rows, 2, axis=-1))


def root(squares: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """Return a square root whose gradient at zero is zero, not NaN."""
    return jnp.sqrt(jnp.maximum(squares, 1e-12))


def mean_step(steps: Float[Array, " steps"]) -> Float[Array, ""]:
    """Return the mean over neighbouring times, of which there may be none."""
    return steps.sum() / max(len(steps), 1)


def uniform(bound: float) -> nn.initializers.Initializer:
    return lambda key, shape, dtype=jnp.float32: jax.random.uniform(key, shape, dtype, -bound, bound)


def unit_rows(key: Array, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Float[Array, "rows dim"]:
    rows = xavier(key, shape, dtype)
    return rows / jnp.linalg.norm(rows, axis=1, keepdims=True)
