import time

import numpy as np

from tkg_jax.benchmark import instruments

SIZE = 200_000_000


def test_the_peak_is_that_of_its_own_context():
    with instruments.peak_memory() as first:
        before, held = first.bytes, np.ones(SIZE, np.uint8)
        for _ in range(2_000):
            if first.bytes < before + SIZE / 2:
                time.sleep(0.005)
        del held
    with instruments.peak_memory() as second:
        pass
    assert first.bytes > second.bytes + SIZE / 3


def test_a_typical_time_is_the_median_of_the_attempts_that_begin_in_time(monkeypatch):
    for times, typical in ([9, 0.1, 0.2, 0.3, 0.1, 99], 0.2), ([4, 7, 99], 5.5):
        monkeypatch.setattr(instruments, "seconds_of", lambda _, times=iter(times): next(times))
        assert instruments.typical_seconds(list) == typical
