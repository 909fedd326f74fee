"""Reading large tables, and answering a large table of queries.

python benchmarks/tables.py [--only-loading]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from generated import generate_facts, generate_graph
from machine import in_own_process, peak_host_bytes, timed

import tkg_jax
from tkg_jax._util.hardware import describe_machine
from tkg_jax.data.graph import Facts


def named(facts: Facts, entity: str = "{}", relation: str = "{}") -> pd.DataFrame:
    def names(pattern: str, ids: np.ndarray) -> pd.Categorical:
        return pd.Categorical.from_codes(ids, [pattern.format(i) for i in range(ids.max() + 1)])

    days = pd.Categorical.from_codes(
        facts[:, 3], (np.datetime64("2000") + np.arange(10_000, dtype="m8[D]")).astype(str)
    )
    columns = names(entity, facts[:, 0]), names(relation, facts[:, 1]), names(entity, facts[:, 2]), days
    return pd.DataFrame(dict(zip(("subject", "relation", "object", "time"), columns, strict=True)))


def write(path: Path, rows: int) -> None:
    facts = generate_facts(rows, rows // 25, 250, 3_650)
    named(facts, "Ministry of Trade (Region {})", "Express intent to cooperate {}").to_csv(path, index=False)


def load(path: Path) -> str:
    """Loading uses one core, so its CPU time is its duration, less what other programs take."""
    loader, started = tkg_jax.load, time.process_time()  # The name's first use imports the readers.
    graph = loader(path)
    seconds = time.process_time() - started
    size, peak = path.stat().st_size / 1e6, peak_host_bytes() / 1e9
    return f"{graph.rows['read']:,} rows, {size:.0f} MB: {seconds:.2f} s of CPU, {peak:.2f} GB at the peak"


def ask(folder: Path, model: str) -> str:
    """Both sides of 50,000 test facts, by name and for the top ten, beside evaluating them. Each is warmed up."""
    graph = generate_graph(125_000, 2_000, 50, 250, held_out=0.4)
    run = tkg_jax.train(graph, model, out=folder, epochs=1, dim=32, progress=False)
    facts = named(graph.test).astype(str)
    queries = pd.concat([facts.assign(object="?"), facts.assign(subject="?")], ignore_index=True)
    jobs = (lambda: tkg_jax.evaluate(run)), (lambda: tkg_jax.predict(run, queries))
    evaluating, predicting = ([timed(job)[1] for _ in range(2)][-1] for job in jobs)
    ratio = predicting / evaluating
    return f"{model}: {len(queries):,} queries in {predicting:.1f} s, {ratio:.2f} x evaluating ({evaluating:.1f} s)"


def main() -> None:
    print(in_own_process(describe_machine))
    with tempfile.TemporaryDirectory() as folder:
        for rows in 500_000, 5_000_000:
            in_own_process(write, Path(folder, "events.csv"), rows)
            print(in_own_process(load, Path(folder, "events.csv")), flush=True)
        for model in () if "--only-loading" in sys.argv else ("echo", "cygnet"):
            print(in_own_process(ask, Path(folder, model), model), flush=True)


if __name__ == "__main__":
    main()
