import jax
import numpy as np

from tests.helpers import randomised
from tkg_jax.training.optimizers import muon_and_adam

SHAPES = {"tall": (70, 12), "wide": (10, 33), "large": (66, 90), "square": (34, 34), "narrow": (40, 3)}


def newton_schulz(matrix):
    """The polynomial acts on each singular value alone."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    assert 0.68 < np.sort(values)[1] < values.max() < 1.21
    return left * values @ right


def test_two_steps_match_numpy():
    like = {name: {"kernel": np.zeros(shape), "rows": np.zeros(shape)} for name, shape in SHAPES.items()}
    params, first, second = (randomised(like, seed) for seed in range(3))
    optimizer = muon_and_adam(lambda step: 0.1, 0.05)
    update = jax.jit(optimizer.update)
    found, _ = update(second, update(first, optimizer.init(params), params)[1], params)

    for name, shape in SHAPES.items():
        for kind in "kernel", "rows":
            weights, g1, g2 = (np.float64(tree[name][kind]) for tree in (params, first, second))
            if kind == "kernel" and name != "narrow":
                move = 0.6 * np.sqrt(max(shape)) * newton_schulz(g2 + 0.9 * (g2 + 0.9 * g1))
            else:
                move = (0.9 * g1 + g2) / 1.9 / np.sqrt((0.999 * g1**2 + g2**2) / 1.999)
            np.testing.assert_allclose(found[name][kind], -0.1 * (move + 0.05 * weights), atol=1e-5)
