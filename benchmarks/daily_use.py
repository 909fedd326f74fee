"""A year of daily `observe` and `predict` on one small Echo run, in one process.

python benchmarks/daily_use.py
"""

import tempfile
import time

import numpy as np
import pandas as pd
import psutil
from generated import generate_facts
from machine import compilations
from tables import named

import tkg_jax
from tkg_jax._util.hardware import describe_machine

TRAINED_DAYS, QUARTER_DAYS, FACTS_PER_DAY = 30, 91, 40


def use_for_a_day(run: tkg_jax.Run, events: pd.DataFrame) -> float:
    """Returns the seconds of CPU."""
    started = time.process_time()
    tkg_jax.observe(run, events)
    tkg_jax.predict(run, subject=events["subject"].iloc[0], relation=events["relation"].iloc[0])
    return time.process_time() - started


def main() -> None:
    print(describe_machine())
    length = TRAINED_DAYS + 4 * QUARTER_DAYS
    facts = generate_facts(FACTS_PER_DAY * length, 1_000, 10, length)
    days = [events for _, events in named(facts, "entity {}", "relation {}").astype(str).groupby("time")]
    with tempfile.TemporaryDirectory() as folder:
        run = tkg_jax.train(days[:TRAINED_DAYS], "echo", out=folder, epochs=1, dim=8, progress=False)
        for first in range(TRAINED_DAYS, length, QUARTER_DAYS):
            with compilations() as compiled:
                seconds = [use_for_a_day(run, events) for events in days[first : first + QUARTER_DAYS]]
            print(
                f"{len(run.graph.facts):,} facts, {len(run.graph.entities):,} entities: {compiled.count} compilations, "
                f"a median of {np.median(seconds):.3f} s of CPU a day and a mean of {np.mean(seconds):.3f} s, "
                f"{psutil.Process().memory_info().rss / 1e9:.2f} GB in use",
                flush=True,
            )


if __name__ == "__main__":
    main()
