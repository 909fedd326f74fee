"""Muon (Jordan et al., 2024): a linear layer moves equally far in all the directions of its momentum.

Optax's own treats each layer apart, which costs some twenty kernels a layer. Here layers of a like size share them.
"""

from collections import defaultdict

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

_MOMENTUM = 0.9
_STEP = 0.6
"""The root mean square of a layer's step, over the learning rate."""
_POLYNOMIAL, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
"""The authors' Newton-Schulz iteration. It brings all but the tiniest singular values to between 0.7 and 1.2."""
_NARROWEST = 10
"""A layer with fewer inputs or outputs has too few directions to gain."""
_TILE = 64
"""Layers are padded to a multiple of this. Padding with zeros leaves the result as it is."""
_TINY = 1e-8


def muon_and_adam(learning_rate: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
    """Muon for the linear layers, and Adam for tables and biases. Both decay the weights as AdamW does."""
    muon = optax.chain(optax.trace(_MOMENTUM, nesterov=True), optax.stateless(lambda moves, _: orthogonalised(moves)))
    return optax.chain(
        optax.multi_transform({"muon": muon, "adam": optax.scale_by_adam()}, _optimizer_of_each),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )


def orthogonalised(matrices: PyTree) -> PyTree:
    """Each matrix with its singular values about equal, and with entries of about the size `_STEP`."""
    leaves, tree = jax.tree.flatten(matrices)
    wide = [leaf if _is_wide(leaf) else leaf.T for leaf in leaves]
    by_height = defaultdict(list)
    for number, matrix in enumerate(wide):
        by_height[len(matrix) + -len(matrix) % _TILE].append(number)
    for height, numbers in by_height.items():
        width = max(wide[number].shape[1] for number in numbers)
        stack = _newton_schulz(jnp.stack([_padded(wide[number], height, width) for number in numbers]))
        for number, padded in zip(numbers, stack, strict=True):
            rows, columns = wide[number].shape
            wide[number] = _STEP * columns**0.5 * padded[:rows, :columns]
    upright = [matrix if _is_wide(leaf) else matrix.T for matrix, leaf in zip(wide, leaves, strict=True)]
    return jax.tree.unflatten(tree, upright)


def _newton_schulz(stack: Float[Array, "layers rows columns"]) -> Float[Array, "layers rows columns"]:
    linear, cubic, quintic = _POLYNOMIAL
    stack /= jnp.linalg.norm(stack, axis=(1, 2), keepdims=True) + _TINY
    for _ in range(_ITERATIONS):
        gram = stack @ stack.mT
        stack = linear * stack + (cubic * gram + quintic * gram @ gram) @ stack
    return stack


def _optimizer_of_each(params: PyTree) -> PyTree:
    def choose(path: jax.tree_util.KeyPath, leaf: Array) -> str:
        return "muon" if path[-1].key == "kernel" and min(leaf.shape) >= _NARROWEST else "adam"

    return jax.tree.map_with_path(choose, params)


def _is_wide(matrix: Float[Array, "rows columns"]) -> bool:
    return matrix.shape[0] <= matrix.shape[1]


def _padded(matrix: Float[Array, "rows columns"], height: int, width: int) -> Float[Array, "height width"]:
    return jnp.pad(matrix, ((0, height - matrix.shape[0]), (0, width - matrix.shape[1])))
