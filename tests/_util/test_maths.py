import jax
import jax.numpy as jnp
import numpy as np

from tkg_jax._util.maths import score_entities


def test_bfloat16_rounds_the_factors_and_not_the_logits():
    rows, table = (np.random.default_rng(size).normal(size=(size, 16)).astype(np.float32) for size in (2, 5000))
    exact_rows, exact_table = (factor.astype(jnp.bfloat16).astype(np.float64) for factor in (rows, table))
    with jax.default_matmul_precision("bfloat16"):
        logits, pull_back = jax.vjp(score_entities, rows, table)
        gradient = pull_back(jnp.ones_like(logits))[1]
    np.testing.assert_allclose(logits, exact_rows @ exact_table.T, atol=1e-5)
    np.testing.assert_allclose(gradient[0], exact_rows.sum(axis=0), rtol=0.01)
    assert logits.dtype == gradient.dtype == np.float32
