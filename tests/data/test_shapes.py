import numpy as np
import pytest

from tkg_jax.data.shapes import choose_shapes, cut_snapshots


@pytest.mark.parametrize("seed", range(5))
def test_every_batch_fits_one_of_few_shapes_with_little_waste(seed):
    needs = np.random.default_rng(seed).integers(0, 1000, (500, 2))
    shapes, shape_of = choose_shapes(needs, (10, 1), 5)
    padded = np.array(shapes)[shape_of]
    assert len(shapes) <= 5
    assert (padded >= needs).all()
    assert padded[:, 0].sum() < 1.35 * needs[:, 0].sum()


def test_snapshots_come_in_order_and_keep_their_rows_in_order():
    batches = cut_snapshots(np.array([5, 2, 5, 5, 2, 9]), 2)
    assert [rows.tolist() for rows in batches] == [[1, 4], [0, 2], [3], [5]]
