from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from tkg_jax._util.compile_time import Compilations, count_compilations


def test_a_program_counts_once_and_only_in_its_own_thread_and_context():
    @jax.jit
    def doubled(values):
        return 2 * values

    with count_compilations() as own, count_compilations(all_threads=True) as everyone, ThreadPoolExecutor() as pool:
        doubled(np.ones(1)), doubled(np.ones(1))
        pool.submit(doubled, np.ones(2)).result()
    doubled(np.ones(3))
    assert (own.names, everyone.count) == (["jit(doubled)"], 2)
    assert 0 < own.seconds < everyone.seconds


def test_nested_and_overlapping_spans_count_once():
    assert Compilations(spans=[(2, 3), (1, 5), (4, 6), (8, 9)]).seconds == 6
